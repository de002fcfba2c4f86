"""Fits and scores one layer's probes, in three passes: sums, Gram matrices and predictions."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from ncd.core import budget
from ncd.core.threads import cores, one_blas_thread, thread_pool
from ncd.probing.folds import CrossValidation, Folds, SharedFolds
from ncd.probing.ridge import CentredSums, RidgeFit, add_gram, fit_folds, preselected
from ncd.probing.scoring import Estimate
from ncd.stats.fixed import indicators
from ncd.store.activations import Activations
from ncd.store.sources import BAND_ROWS, TILE, Source, read_cells

# These are fixed, and not shares of the budget, so that no result depends on it.
MOST_UNITS, _GRAM_BYTES, _CONCEPTS_AT_ONCE = 4096, 300_000_000, 16
_DEFAULT_SIZES = [2**power for power in range(11)]
# Threads pay only on layers of about this width.
_THREADED, _MOST_THREADS = 512, 4
# For the folds, and for each thread that scores predictions.
_BYTES_PER_SAMPLE, _BYTES_PER_TESTED = 250, 80
# What centring leaves of a constant is far below this share of its squares.
_ROUNDING = 1e-12


class Probed(NamedTuple):
    """One concept's probes in one layer.

    Attributes:
        estimates: By size.
        ranking: The best units, in order, on all samples.
        direction: The weights of the widest probe on all samples, for the raw activations.
        offered: How many units the widest probe had, which is all unless they were preselected.
    """

    estimates: dict[int, Estimate]
    least_p: float
    ranking: np.ndarray
    direction: np.ndarray
    offered: int


def sizes_of(width: int, sizes: list[int] | None) -> list[int]:
    """The sizes that a layer gets. The last is always its width."""
    asked = _DEFAULT_SIZES if sizes is None else sizes
    return [*(size for size in asked if size < width), width]


def probe_layer(
    acts: Activations,
    layer: str,
    validation: CrossValidation,
    shared: SharedFolds,
    asked: list[int] | None,
) -> dict[int, Probed]:
    """Probe a layer for those of some concepts that can be tested."""
    source, folds = acts.source(layer), shared.folds
    most = min(MOST_UNITS, math.isqrt(_GRAM_BYTES // (2 * len(folds.sizes))))
    sizes = sizes_of(source.units, asked)
    threaded = source.units >= _THREADED
    threads = min(cores(), _MOST_THREADS) if threaded else 1
    at_once = _check_memory(acts, layer, shared, most, sizes, threads)
    with (
        thread_pool(threads, "ncd-probe") as pool,
        nullcontext() if threaded else one_blas_thread(),
    ):
        rows, units = acts.source_rows(shared.samples), np.arange(source.units)
        passes = _Passes(source, rows, units, folds, pool.map if threaded else map)
        allowed = np.ones((folds.count + 1, source.units), bool)
        if source.units > most:
            allowed = preselected(passes.sums(validation.targets(shared), means=False), folds, most)
            units = np.flatnonzero(allowed.any(axis=0))
            passes = replace(passes, units=units)
        offered = int(allowed[-1].sum())
        sizes = [*(size for size in sizes[:-1] if size < offered), source.units]
        choices = [source.units / min(size, offered) for size in sizes]
        sums = passes.sums(validation.targets(shared))
        *fits, final = fit_folds(passes.grams(sums), sums, folds, allowed[:, units], sizes[:-1])
        held_out = passes.predictions(sums, fits, at_once)
        probed = {}
        each = zip(shared.concepts, final, held_out, validation.scorers(shared), strict=True)
        for concept, fit, predictions, scorer in each:
            if not scorer.can_tell:
                continue
            with one_blas_thread():
                estimates = dict(zip(sizes, passes.map(scorer, predictions, choices), strict=True))
            used, weights = fit.probes[-1]
            direction = np.zeros(source.units)
            direction[units[used]] = weights * sums.scale[used]
            ranking = units[fit.ranking]
            probed[concept] = Probed(estimates, scorer.least_p, ranking, direction, offered)
    return probed


@dataclass(frozen=True)
class _Passes:
    """Reads some sorted `units` of a layer, on the stored `rows` of the folds' samples.

    Attributes:
        map: Runs a function on each of some items, perhaps on threads.
    """

    source: Source
    rows: np.ndarray
    units: np.ndarray
    folds: Folds
    map: Callable[..., Iterable[Any]]

    def sums(self, targets: np.ndarray, *, means: bool = True) -> CentredSums:
        """Sum in float64. The `sample × concept` targets are centred in place."""
        folds, width = self.folds, len(self.units)
        subsets, sizes = len(folds.sizes), folds.stratum_sizes[:, None]
        found = CentredSums(
            np.zeros((subsets, width)),
            np.zeros((subsets, targets.shape[1], width)),
            np.zeros((len(sizes) if means else 0, width)),
            np.array([np.bincount(folds.strata, each) for each in targets.T]).T / sizes,
        )
        for own_target, own_means in zip(targets.T, found.target_means.T, strict=True):
            own_target -= own_means[folds.strata]
        bands = []
        for band, runs in folds.bands(np.arange(len(targets))):
            strata, numbers = np.unique(folds.strata[band], return_inverse=True)
            bands.append((band, runs, strata, indicators(numbers).T.tocsr()))
        by_subset = indicators(folds.stratum_subsets, subsets).T

        def add(own: slice) -> None:
            first = self._read(slice(9), own)
            # A common value, so that a large offset costs no precision.
            shift = np.median(first.astype(float), axis=0)
            squares, sums = found.squares[:, own], np.zeros((len(sizes), len(shift)))
            for band, runs, strata, members in bands:
                values = self._read(band, own).astype(float, copy=False)
                values -= shift
                sums[strata] += members @ values
                for subset, run in runs:
                    squares[subset] += np.einsum("ij,ij->j", values[run], values[run])
                    found.products[subset, :, own] += targets[band[run]].T @ values[run]
            centred = squares - by_subset @ (sums**2 / sizes)
            least = _ROUNDING * squares + float(np.finfo(first.dtype).tiny) ** 2
            squares[:] = np.where(centred > least, centred, 0)
            if means:
                found.means[:, own] = sums / sizes + shift

        with one_blas_thread():
            self._each_block(add)
        found.products[:] *= found.squares[:, None] > 0
        return found

    def grams(self, sums: CentredSums) -> list[np.ndarray]:
        """Each subset's packed Gram matrix of the centred and scaled units."""
        width = len(self.units)
        packed = [np.zeros(width * (width + 1) // 2, np.float32) for _ in self.folds.sizes]
        for subset, _, values in self._standardised(sums, np.arange(len(self.rows))):
            add_gram(packed[subset], values)
        return packed

    def predictions(
        self, sums: CentredSums, fits: list[list[RidgeFit]], at_once: int
    ) -> Iterator[np.ndarray]:
        """Each concept's `size × tested sample` predictions, with a pass for `at_once` of them."""
        sizes = len(fits[0][0].probes)
        for start in range(0, len(fits[0]), _CONCEPTS_AT_ONCE):
            some = [each[start : start + _CONCEPTS_AT_ONCE] for each in fits]
            weights = _dense(some, len(self.units))
            for first in range(0, weights.shape[1], at_once * sizes):
                found = self._predicted(sums, weights, slice(first, first + at_once * sizes))
                yield from found.reshape(-1, sizes, found.shape[1])

    def _predicted(self, sums: CentredSums, weights: np.ndarray, kept: slice) -> np.ndarray:
        """`probe × tested sample`, for the `kept` probes of some `fold × probe × unit` weights."""
        tested = self.folds.tested
        found = np.empty((len(weights[0, kept]), len(tested)), np.float32)
        for fold, places, values in self._standardised(sums, tested):
            # All probes are multiplied, as rounding may differ with the shape of a product.
            found[:, np.searchsorted(tested, places)] = (weights[fold] @ values.T)[kept]
        return found

    def _standardised(
        self, sums: CentredSums, places: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Runs of rows: their subset, their places, and their values until the next band."""
        buffer = np.empty((min(len(places), BAND_ROWS), len(self.units)), np.float32)
        scale = sums.scale

        def fill(band: np.ndarray, own: slice) -> None:
            values = self._read(band, own)
            values -= sums.means[:, own].astype(values.dtype)[self.folds.strata[band]]
            np.multiply(values, scale[own].astype(values.dtype), out=buffer[: len(band), own])

        for band, runs in self.folds.bands(places):
            self._each_block(partial(fill, band))
            for subset, run in runs:
                yield subset, band[run], buffer[run]

    def _read(self, places: np.ndarray | slice, own: slice) -> np.ndarray:
        return read_cells(self.source, self.rows[places], self.units[own])

    def _each_block(self, work: Callable[[slice], None]) -> None:
        """Do some work on runs of `units` that share no tile, and are under two tiles long."""
        starts = np.unique(self.units // self.source.tile, return_index=True)[1]
        starts = starts[np.unique(starts // self.source.tile, return_index=True)[1]]
        list(self.map(work, starmap(slice, pairwise([*starts, len(self.units)]))))


def _dense(fits: list[list[RidgeFit]], width: int) -> np.ndarray:
    """The weights, as `fold × (concept, size) × unit`."""
    probes = [[probe for fit in fold for probe in fit.probes] for fold in fits]
    weights = np.zeros((len(probes), len(probes[0]), width), np.float32)
    for fold, own in zip(weights, probes, strict=True):
        for row, (units, values) in zip(fold, own, strict=True):
            row[units] = values
    return weights


def _check_memory(
    acts: Activations, layer: str, shared: SharedFolds, most: int, sizes: list[int], threads: int
) -> int:
    """Refuse what does not fit. Return how many concepts' predictions fit at once."""
    source, folds, concepts = acts.source(layer), shared.folds, len(shared.concepts)
    width, subsets, samples = min(source.units, most), len(folds.sizes), len(shared.samples)
    rows, probes = min(samples, BAND_ROWS), min(concepts, _CONCEPTS_AT_ONCE) * len(sizes)
    held = (
        threads * (source.buffer_bytes + 20 * rows * min(width, 2 * TILE))
        + _BYTES_PER_SAMPLE * len(acts)
        + 32 * len(folds.stratum_sizes) * (width + concepts + TILE)
        + 16 * concepts * (subsets * width + (folds.count + 1) * sum(np.minimum(sizes, width)))
    )
    band = 4 * rows * width
    summing = 8 * concepts * (samples + (2 * subsets + 3) * source.units)
    fitting = 2 * subsets * width**2 + max(band, 14 * width**2 + 80 * concepts * width)
    predicting = band + 4 * probes * (folds.count * width + rows)
    predicting += threads * _BYTES_PER_TESTED * len(folds.tested)
    # One pass's predictions are still held while the next pass runs.
    each = 8 * len(sizes) * len(folds.tested)
    budget.require(
        held + max(summing, fitting, predicting + each),
        f"Probing the {source.units:,} units of {layer!r} on {samples:,} samples",
        "use fewer samples, folds, concepts or levels of `within`",
    )
    return max(1, int(budget.budget() - acts.nbytes - held - predicting) // each)
