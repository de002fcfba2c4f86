"""Whether detectors hold still: under resampling, and on held-out samples."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from ncd.analysis.clusters import groups_of
from ncd.analysis.compatibility import Allow, allowed, overlap_faults
from ncd.analysis.dissection import Dissection
from ncd.analysis.ranked import resampled
from ncd.analysis.reference import Reference
from ncd.analysis.references import beside, dissected
from ncd.concepts import Annotations
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError
from ncd.store.activations import Activations


def stability(
    dissection: Dissection,
    acts: Activations,
    by: str | None = None,
    *,
    resamples: int = 100,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """How often each detector is chosen again when whole units are resampled with replacement.

    Each resample is scored as a dissection of it would be, and meets the dissection's thresholds.

    Args:
        dissection: The detectors.
        acts: The activations that were dissected.
        by: The group whose members are drawn together, such as `"speaker"`. By default, the
            dissection's independent unit.
        resamples: How many resamples to draw.
        seed: Seeds them.
        executor: Runs the blocks of units.

    Returns:
        The detectors, with `stability`: the share of resamples in which the neuron detects the
        same concept with the same sign.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> ncd.stability(found, simulation.acts, resamples=20)["stability"].min().item()
        1.0
    """
    # A resample's own scale costs a sort. For annotations, it also sets the cutoffs of IoU.
    rescales = dissection.settings["uses_scale"] or isinstance(dissection.concepts, Annotations)
    reference = dissected(dissection, acts, executor, own_scale=rescales)
    by = dissection.settings["by"] if by is None else by
    resamples = whole_number("resamples", resamples, 1, MAX_DRAWS)
    seed = whole_number("seed", seed, 0)
    index, names = groups_of(reference.acts, by)
    if len(names) < 2:
        raise NcdError(
            f"There is only one {by!r}, so there is nothing to resample. Pass a finer `by`."
        )
    random = np.random.default_rng(seed)

    def draws() -> Iterator[np.ndarray]:
        for _ in range(resamples):
            times = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
            yield times.astype(np.uint8)[index]  # 256 times has a chance below 1e-500

    neuron, family, _, _ = reference.detectors.members()
    chosen, place = np.unique(neuron, return_inverse=True)
    again = _chosen_again(reference, chosen, draws(), resamples)
    table = dissection.detectors.assign(stability=again[family, place] / resamples)
    table.attrs = {"by": by, "resamples": resamples, "seed": seed, **reference.record}
    return table


def _chosen_again(
    reference: Reference, neurons: np.ndarray, draws: Iterator[np.ndarray], count: int
) -> np.ndarray:
    """`family × neuron`: in how many of `count` draws some neurons detect what they did."""
    found, first = reference.found, reference.detectors.choices[:, neurons]
    again, layers = np.zeros(first.shape, int), found._layer_numbers[neurons]
    if not len(neurons):
        return again
    subsets = reference.subsets.of_neurons(neurons)
    if reference.is_ranked:
        pieces = resampled(subsets, reference.scoring.traits.cells, reference.usable_in, draws)
    else:
        pieces = subsets.resample(draws)
    for whole in reference.watched("Resampling", pieces, count, len(neurons)):
        for _, _, own, stack in whole.in_runs(found.scores.sizes["concept"]):
            if reference.is_ranked:
                scores = stack.take("scores")
            else:
                scores = reference.scores(stack, reference.usable_in(stack.take("counts")))
            choices = reference.rule.detect(scores, layers[own.start]).choices
            again[:, own] += (choices == first[:, own]).sum(axis=0)
    return again


def confirm(
    dissection: Dissection,
    held_out: Activations,
    *,
    annotations: Any = None,
    allow: Allow = (),
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Score the detectors on samples that played no part in choosing them.

    Held-out data that share samples or independent units with the dissected data are refused,
    unless `allow` has `"overlap"`. For `"weights"`, `"views"` and `annotations`, see `ncd.compare`.

    Returns:
        The detectors, with their `held_out_score` on the reference's scale, and whether they are
        `confirmed`: past the same threshold, with the same sign. The score is NaN, and nothing
        is confirmed, where the held-out samples lack a whole side of the concept.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> acts, first = simulation.acts, simulation.acts.column("group") < 2
        >>> found = ncd.dissect(acts.select(first), simulation.concepts)
        >>> ncd.confirm(found, acts.select(~first))["confirmed"].sum().item()
        12
    """
    reference = beside(dissection, held_out, executor, allow, annotations=annotations)
    acts, known, faults = reference.acts, dissection._fingerprints, dict(reference.faults)
    if known is not None:
        faults |= overlap_faults(known, dissection.provenance, dissection.settings["by"], acts)
    elif reference.is_dissected():
        faults["overlap"] = "These are the very samples that were dissected, which confirm nothing."
    record = reference.record | {"allowed": allowed(faults, allow)}

    subset = reference.subsets.of(np.flatnonzero(reference.ordinary(np.zeros(len(acts), int))))
    usable = reference.usable_in(np.bincount(subset.labels, minlength=len(reference.usable)))
    pieces = reference.pieces("Confirming", [subset])
    scores = np.hstack([reference.scores(each.statistics, usable)[0] for each in pieces])
    # With its rivals set aside, a detector's own concept passes the rule or nothing does.
    neuron, family, concept, _ = reference.detectors.members()
    alone = np.full(scores.shape, np.nan)
    alone[concept, neuron] = scores[concept, neuron]
    again = reference.rule.detect(alone, dissection._layer_numbers).choices
    confirmed = (again == reference.detectors.choices)[family, neuron]
    table = dissection.detectors.assign(held_out_score=alone[concept, neuron], confirmed=confirmed)
    table.attrs = record
    return table
