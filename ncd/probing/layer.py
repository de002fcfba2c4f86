"""Fits and scores the probes of one layer, for concepts that share their folds."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ncd.core import budget
from ncd.core.threads import cores, one_blas_thread, thread_pool
from ncd.probing import passes
from ncd.probing.fitting import Fit, fit_folds, preselected
from ncd.probing.folds import BAND_ROWS, Split
from ncd.probing.judging import Verdict
from ncd.probing.passes import Columns, Moments
from ncd.probing.plan import Batch, Plan
from ncd.store.activations import Activations
from ncd.store.sources import TILE, read_cells

# These are fixed, and not shares of the budget, so that no result depends on it.
MOST_UNITS, _GRAM_BYTES, _CONCEPTS_AT_ONCE = 4096, 300_000_000, 16
_DEFAULT_SIZES = [2**power for power in range(11)]
# Threads pay only on layers of about this width.
_THREADED, _MOST_THREADS = 512, 4
# For the plan, and for each thread that scores predictions.
_BYTES_PER_SAMPLE, _BYTES_PER_TESTED = 250, 80


class Probed(NamedTuple):
    """One concept's probes in one layer.

    Attributes:
        verdicts: By size.
        ranking: The best units, in order, on all samples.
        direction: The weights of the widest probe on all samples, for the raw activations.
        offered: How many units the widest probe had, which is all unless they were preselected.
    """

    concept: int
    verdicts: dict[int, Verdict]
    least_p: float
    ranking: np.ndarray
    direction: np.ndarray
    offered: int


def sizes_of(width: int, sizes: list[int] | None) -> list[int]:
    """The sizes that a layer gets. The last is always its width."""
    asked = _DEFAULT_SIZES if sizes is None else sizes
    return [*(size for size in asked if size < width), width]


def probe_layer(
    acts: Activations, layer: str, plan: Plan, batch: Batch, asked: list[int] | None
) -> list[Probed]:
    """Probe a layer for those of a batch's concepts that can be tested."""
    source, split, rows = acts.source(layer), batch.split, acts.source_rows(batch.samples)
    most = min(MOST_UNITS, math.isqrt(_GRAM_BYTES // (2 * len(split.sizes))))
    sizes, threaded = sizes_of(source.units, asked), source.units >= _THREADED
    threads = min(cores(), _MOST_THREADS) if threaded else 1
    at_once = _check_memory(acts, layer, batch, most, sizes, threads)

    def read(places: np.ndarray, units: np.ndarray) -> np.ndarray:
        if not np.isfinite(values := read_cells(source, rows[places], units)).all():
            acts.require_finite(layer, values, rows[places])
        return values

    with (
        thread_pool(threads, "ncd-probe") as pool,
        nullcontext() if threaded else one_blas_thread(),
    ):
        columns = Columns(read, np.arange(source.units), source.tile, pool.map if threaded else map)
        allowed = np.ones((split.count + 1, source.units), bool)
        if source.units > most:
            sums = passes.moments(columns, split, plan.targets(batch), means=False)
            allowed = preselected(sums, split, most)
            columns = columns._replace(units=np.flatnonzero(allowed.any(axis=0)))
        units, offered = columns.units, int(allowed[-1].sum())
        sizes = [*(size for size in sizes[:-1] if size < offered), source.units]
        sums = passes.moments(columns, split, plan.targets(batch))
        *fits, final = fit_folds(
            passes.grams(columns, split, sums), sums, split, allowed[:, units], sizes[:-1]
        )
        choices, probed = [source.units / min(size, offered) for size in sizes], []
        held_out = _held_out(columns, split, sums, fits, at_once)
        for concept, fit, predictions in zip(batch.concepts, final, held_out, strict=True):
            with one_blas_thread():
                if not (judge := plan.judge(batch, concept)).can_tell:
                    continue
                verdicts = dict(zip(sizes, columns.map(judge, predictions, choices), strict=True))
            direction, (used, weights) = np.zeros(source.units), fit.probes[-1]
            direction[units[used]] = weights * sums.scale[used]
            probed.append(
                Probed(concept, verdicts, judge.least_p, units[fit.ranking], direction, offered)
            )
    return probed


def _held_out(
    columns: Columns, split: Split, sums: Moments, fits: list[list[Fit]], at_once: int
) -> Iterator[np.ndarray]:
    """Each concept's `size × tested sample` predictions, with a pass for `at_once` of them."""
    sizes = len(fits[0][0].probes)
    for start in range(0, len(fits[0]), _CONCEPTS_AT_ONCE):
        some = [each[start : start + _CONCEPTS_AT_ONCE] for each in fits]
        weights = _dense(some, len(columns.units))
        for first in range(0, len(some[0]), at_once):
            kept = slice(first * sizes, min(first + at_once, len(some[0])) * sizes)
            found = passes.predictions(columns, split, sums, weights, kept)
            yield from found.reshape(-1, sizes, found.shape[1])


def _dense(fits: list[list[Fit]], width: int) -> np.ndarray:
    """`fold × (concept, size) × unit`."""
    probes = [[probe for fit in fold for probe in fit.probes] for fold in fits]
    weights = np.zeros((len(probes), len(probes[0]), width), np.float32)
    for fold, own in zip(weights, probes, strict=True):
        for row, (units, values) in zip(fold, own, strict=True):
            row[units] = values
    return weights


def _check_memory(
    acts: Activations, layer: str, batch: Batch, most: int, sizes: list[int], threads: int
) -> int:
    """Refuse what does not fit. Return how many concepts' predictions fit at once."""
    source, split, concepts = acts.source(layer), batch.split, len(batch.concepts)
    width, parts, samples = min(source.units, most), len(split.sizes), len(batch.samples)
    rows, probes = min(samples, BAND_ROWS), min(concepts, _CONCEPTS_AT_ONCE) * len(sizes)
    held = (
        threads * (source.buffer_bytes + 20 * rows * min(width, 2 * TILE))
        + _BYTES_PER_SAMPLE * len(acts)
        + 32 * len(split.stratum_sizes) * (width + concepts + TILE)
        + 8 * concepts * (2 * parts * width + 2 * (split.count + 1) * sum(np.minimum(sizes, width)))
    )
    band = 4 * rows * width
    summing = 8 * concepts * (samples + (2 * parts + 3) * source.units)
    fitting = 2 * parts * width**2 + max(band, 14 * width**2 + 80 * concepts * width)
    predicting = band + 4 * probes * (split.count * width + rows)
    predicting += threads * _BYTES_PER_TESTED * len(split.tested)
    # One pass's predictions are still held while the next pass runs.
    each = 8 * len(sizes) * len(split.tested)
    budget.require(
        held + max(summing, fitting, predicting + each),
        f"Probing the {source.units:,} units of {layer!r} on {samples:,} samples",
        "use fewer samples, folds, concepts or levels of `within`",
    )
    return max(1, int(budget.budget() - acts.nbytes - held - predicting) // each)
