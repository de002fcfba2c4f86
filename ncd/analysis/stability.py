"""Whether detectors hold still: under resampling, and on held-out samples."""

from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ncd.analysis.clusters import groups_of
from ncd.analysis.compatibility import Allow, allowed, overlap_faults
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.analysis.study import Study
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError
from ncd.reduce.subsets import Weights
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
    require_dissection(dissection)
    # A resample's own scale costs a sort, so it gets one only where that changes its scores.
    rescales = dissection.settings["uses_scale"] or "cutoffs" in dissection.profile
    study = Study.of_dissected(dissection, acts, executor, own_scale=rescales)
    by = dissection.settings["by"] if by is None else by
    resamples = whole_number("resamples", resamples, 1, MAX_DRAWS)
    seed = whole_number("seed", seed, 0)
    clusters, names = groups_of(study.acts, by)
    if len(names) < 2:
        raise NcdError(
            f"There is only one {by!r}, so there is nothing to resample. Pass a finer `by`."
        )
    # Only the detectors are scored again.
    neuron, family, _, _ = study.detectors.members()
    chosen, place = np.unique(neuron, return_inverse=True)
    first, layers = study.detectors.choices[:, chosen], dissection._layer_numbers[chosen]
    again = np.zeros(first.shape, int)
    if len(chosen):
        scorer = study.scorer.of_neurons(chosen)
        batches = budget.batched(_bootstrap(clusters, resamples, seed), scorer.load)
        pieces = (piece for batch in batches for piece in scorer.rescore(batch, study.min_count))
        for piece in study.watched("Resampling", pieces, resamples, len(chosen)):
            for _, scores in scorer.in_runs(piece):
                choices = study.rule.detect(scores, layers[piece.neurons.start]).choices
                again[:, piece.neurons] += (choices == first[:, piece.neurons]).sum(axis=0)
    table = dissection.detectors.assign(stability=again[family, place] / resamples)
    table.attrs = {"by": by, "resamples": resamples, "seed": seed, **study.record}
    return table


def _bootstrap(clusters: np.ndarray, resamples: int, seed: int) -> Iterator[Weights]:
    random, size = np.random.default_rng(seed), clusters.max() + 1
    for _ in range(resamples):
        times = np.bincount(random.integers(size, size=size), minlength=size)
        yield Weights(clusters, times.astype(np.uint8))  # 256 times has a chance below 1e-500


def confirm(
    dissection: Dissection,
    held_out: Activations,
    *,
    annotations: object = None,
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
    study = Study(dissection, held_out, executor, allow, annotations=annotations)
    acts, known, faults = study.acts, dissection._fingerprints, dict(study.faults)
    if known is not None:
        faults |= overlap_faults(known, dissection.provenance, dissection.settings["by"], acts)
    elif study.is_dissected():
        faults["overlap"] = "These are the very samples that were dissected, which confirm nothing."
    record = study.record | {"allowed": allowed(faults, allow)}

    kept = np.flatnonzero(~study.are_extreme(np.zeros(len(acts), int)))
    scores = study.scores("Confirming", kept)

    # With the other concepts left out, a detector's own concept passes the rule or nothing does.
    neuron, family, concept, _ = study.detectors.members()
    alone = np.full(scores.shape, np.nan)
    alone[concept, neuron] = scores[concept, neuron]
    again = study.rule.detect(alone, dissection._layer_numbers).choices
    confirmed = (again == study.detectors.choices)[family, neuron]
    table = dissection.detectors.assign(held_out_score=alone[concept, neuron], confirmed=confirmed)
    table.attrs = record
    return table
