"""Whether detectors hold still: under resampling, and on held-out samples."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ncd.analysis.detectors import choices
from ncd.analysis.dissection import Dissection
from ncd.analysis.parts import Part, Parts, groups_of
from ncd.core.checks import whole_number
from ncd.core.errors import NcdError, NcdWarning
from ncd.core.progress import progress_bar
from ncd.store.activations import Activations


def stability(
    dissection: Dissection,
    acts: Activations,
    by: str = "item",
    *,
    resamples: int = 100,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """How often each detector is chosen again when whole groups are resampled with replacement.

    Each resample is normalised and scored anew, and meets the dissection's thresholds.

    Args:
        dissection: The detectors.
        acts: The activations that were dissected.
        by: The group whose members are drawn together, such as `"speaker"`. By default, items.
        resamples: How many resamples to draw.
        seed: Seeds them.
        executor: Runs the blocks of units.

    Returns:
        The detectors, with `stability`: the share of resamples in which the neuron detects the
        same concept with the same sign.
    """
    parts = Parts(dissection, acts, executor, own_scale=True)
    parts.require_reference()
    settings = {
        "by": by,
        "resamples": whole_number("resamples", resamples, 1),
        "seed": whole_number("seed", seed, 0),
    }
    index, names = groups_of(acts, by)
    if len(names) < 2:
        raise NcdError(f"There is only one {by!r}, so there is nothing to resample.")
    random = np.random.default_rng(seed)

    def draws() -> Iterator[list[Part]]:
        for _ in range(resamples):
            times = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
            samples = np.repeat(np.arange(len(acts)), times[index])
            yield [(samples, parts.codes[samples])]

    families = parts.scoring.families
    original = np.ascontiguousarray(dissection.scores.values.T)
    again = np.zeros((len(families), original.shape[1]), int)
    with progress_bar("Resampling", resamples, "resamples") as bar:
        for counts, slabs in parts.reduce_draws(draws()):
            for slab in slabs:
                neurons, thresholds = parts.neurons(slab), parts.thresholds[slab.layer]
                first = choices(original[:, neurons].copy(), families.values(), thresholds)
                for part, usable in enumerate(parts.usable(counts)):
                    scores = parts.scoring.scores(parts.statistics(slab, part, counts), usable)
                    again[:, neurons] += choices(scores, families.values(), thresholds) == first
            bar.update(len(counts))
    table = dissection.detectors
    family = pd.Index(list(families)).get_indexer(pd.Index(table["family"]))
    table["stability"] = again[family, _neurons(dissection)] / resamples
    table.attrs.update(settings.items())
    return table


def confirm(
    dissection: Dissection, held_out: Activations, *, executor: Executor | None = None
) -> pd.DataFrame:
    """Score the detectors on samples that played no part in choosing them.

    Returns:
        The detectors, with their `held_out_score` on the reference's scale, and whether they are
        `confirmed`: past the same threshold, with the same sign. The score is NaN, and nothing
        is confirmed, where the held-out samples lack a whole side of the concept.
    """
    from ncd.reduce.kernels.choice import TIE

    parts = Parts(dissection, held_out, executor)
    if parts.is_reference():
        message = "These look like the very samples that were dissected, which confirm nothing."
        warnings.warn(message, NcdWarning, stacklevel=2)
    counts, slabs = parts.reduce(np.zeros(len(held_out), np.int8), 1)
    usable = parts.usable(counts[0])
    scores = np.hstack(
        [parts.scoring.scores(parts.statistics(s, 0, counts), usable) for s in slabs]
    )
    table = dissection.detectors
    concept = pd.Index(parts.scoring.names).get_indexer(pd.Index(table["concept"]))
    table["held_out_score"] = scores[concept, _neurons(dissection)]
    thresholds = dissection.evidence["threshold"].to_series()
    limit = thresholds.reindex(pd.MultiIndex.from_frame(table[["layer", "family"]])).to_numpy()
    table["confirmed"] = table["held_out_score"] * table["sign"] - TIE > limit
    return table


def _neurons(dissection: Dissection) -> np.ndarray:
    """Each detector's place on the `neuron` dimension."""
    table = dissection.detectors
    firsts = [dissection.layers[layer].start for layer in table["layer"]]
    return np.array(firsts, int) + table["unit"].to_numpy()
