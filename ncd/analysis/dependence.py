"""`Dependence`: rows that the activations themselves show to be dependent."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import fft, sparse

from ncd.stats import constants
from ncd.stats.fixed import FixedEffects, Grouping, indicators, joint, renumbered
from ncd.store.activations import Activations
from ncd.store.sources import TILE, read_cells

_NEURONS, _ROWS_AT_ONCE = 32, 8192
# Another batch size rounds otherwise, so values are compared to this share of their spread.
_STEP = 2.0**-10
# Rows with fewer values beside a first, such as those of a binary layer, agree by chance. One less
# will do in a layer that shows so many distinct rows.
_TELLING_VALUES, _MANY_ROWS = 3, 64
# More neurons are read, up to so many, while more than this share of the rows may agree by chance.
_MOST_NEURONS, _FEW_ROWS = 2048, 0.02
# Rows of different inputs are copies if this share of the distinct ones repeats, as words do. A few
# patches of one colour do not make photographs dependent.
_REPEATED = 0.1
# A series is looked for in so many rows at most, and so many items at least.
_MOST_ROWS, _FEWEST_ITEMS = 2**15, 10
# Residuals are cut off at so many standard deviations, and count as alike from so many errors.
_CUT, _CLEAR = 3, 3.5


class Runs(NamedTuple):
    """Some families, the run of each of their samples, and the `Grouping.inflation` of those."""

    families: np.ndarray
    numbers: np.ndarray
    inflation: float


class Dependence:
    """Looks at some neurons of the last layer, where only the same input gives the same row."""

    def __init__(self, acts: Activations, items: np.ndarray) -> None:
        self._acts, self._items = acts, items
        layer = max(acts.layers[::-1], key=lambda name: min(acts.source(name).units, _NEURONS))
        self._source = acts.source(layer)

    def copies(self) -> list[np.ndarray]:
        """Ways to number the samples so that copies agree: as whole items, and as single rows."""
        samples = np.arange(len(self._acts))
        rows, values = np.zeros((2, len(samples)), np.int32)
        # A sparse layer needs many neurons to tell a copy from a row that agrees by chance.
        for first in range(0, min(self._source.units, _MOST_NEURONS), TILE):
            unsettled = samples[np.bincount(rows)[rows] > 1]
            if first and (values[unsettled] < _TELLING_VALUES).sum() <= _FEW_ROWS * len(samples):
                break
            keys, found = np.zeros((2, len(samples)), np.int32)
            keys[unsettled], found[unsettled] = self._compared(unsettled, first)
            rows, values = joint([rows, keys]), values + found
        is_copy = (np.bincount(rows)[rows] > 1) & (
            values + (rows.max() >= _MANY_ROWS) >= _TELLING_VALUES
        )
        if not is_copy.any():
            return []
        rows = renumbered(np.where(is_copy, rows, len(samples) + samples))
        contents = np.bincount(self._items, pd.util.hash_array(rows) >> np.uint64(24))
        inputs = pd.factorize(contents)[0][self._items].astype(np.int32)
        return [inputs, rows] if (np.bincount(rows) > 1).mean() >= _REPEATED else [inputs]

    def _compared(self, samples: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """On a tile of neurons: numbers that equal rows share, and those rows' further values."""
        some = self._read(samples[:: 1 + len(samples) // _ROWS_AT_ONCE], first, TILE)
        centre, spread = some.mean(axis=0), np.abs(some - some.mean(axis=0)).mean(axis=0)
        scale = 1 / np.where(spread > 0, _STEP * spread, np.inf)
        # Whole numbers of this size add up exactly, in any order.
        weights = np.random.default_rng(0).integers(2**32, size=len(scale)).astype(float)
        keys = [
            np.rint((self._read(a, first, TILE) - centre) * scale) @ weights
            for a in _pieces(samples)
        ]
        rows = pd.factorize(np.concatenate(keys), use_na_sentinel=False)[0]
        examples, values = np.zeros((2, len(samples)), int)
        examples[rows] = samples
        for own in _pieces(np.flatnonzero(np.bincount(rows) > 1)):
            steps = np.diff(np.sort(self._read(examples[own], first, TILE)))
            values[own] = np.count_nonzero(steps, axis=1)
        return rows, values[rows]

    def runs(
        self, grouping: Grouping, weights: sparse.csc_array, families: np.ndarray
    ) -> Iterator[Runs]:
        """Runs of neighbours, for those families whose products with the neurons are alike in them.

        A run is long enough to hold most of the variance of those products, by their
        autocorrelation. `weights` are the concepts on the samples, and `families` has each one's.
        """
        order = np.argsort(self._ranks[grouping.samples], kind="stable")
        steps = np.cumsum(np.diff(grouping.clusters[grouping.unit][order], prepend=-1) != 0) - 1
        seen = order[: np.searchsorted(steps, _MOST_ROWS)]
        seen = seen[: _MOST_ROWS * max(1, min(len(seen) // (steps[len(seen) - 1] + 1) // 8, 8))]
        if (count := steps[len(seen) - 1] + 1) < _FEWEST_ITEMS:
            return
        looked = grouping.of_rows(seen)
        fixed = FixedEffects(len(seen), looked.fixed.values())
        averaging = indicators(steps[: len(seen)]).T / np.bincount(steps[: len(seen)])[:, None]
        # Data that are sorted by class have runs of alike items, because of the class.
        columns = [*looked.fixed.values(), renumbered(self._acts.codes[looked.samples])]
        columns = columns if 2 * columns[-1].max() < len(seen) else columns[:-1]
        plain = FixedEffects(len(seen), columns)
        neurons = averaging @ plain.residuals(self._read(looked.samples))
        if not _serial(neurons).size:
            return
        # A fit spreads each row over others, and so makes neighbours less alike.
        kept = max(1 - plain.design.shape[1] / len(seen), 0.5)
        found: dict[int, list[tuple[int, float]]] = {}
        weights = weights.tocsr()[seen].tocsc()
        for family in np.unique(families):
            own = weights[:, families == family][:, :_NEURONS].toarray().astype(float)
            # The concept is given, so its own autocorrelation counts however it came about.
            concepts, own = (
                _standard(averaging @ fixed.residuals(own)),
                averaging @ plain.residuals(own),
            )
            left = _serial(neurons - own @ np.linalg.lstsq(own, neurons, 1e-6)[0])
            if concepts.size and left.size:
                length, inflation = _length(
                    _alikeness(concepts) * _unbiased(_alikeness(left) / kept)
                )
                if length > 1:
                    found.setdefault(min(length, count), []).append((family, inflation))
        for size, alike in found.items():
            numbers = np.empty(len(order), np.int32)
            numbers[order] = steps * max(round((steps[-1] + 1) / size), 1) // (steps[-1] + 1)
            members, inflations = zip(*alike, strict=True)
            # The fewer the runs, the more of a long memory the estimate misses.
            yield Runs(np.array(members), numbers, max(inflations) * (1 + size / count))

    @cached_property
    def _ranks(self) -> np.ndarray:
        """Each sample's item in the order of the data set, which a loader may have shuffled."""
        items = self._acts.column("item")
        return items if items.dtype.kind in "iu" else self._items

    def _read(self, samples: np.ndarray, first: int = 0, count: int = _NEURONS) -> np.ndarray:
        units = np.arange(first, min(self._source.units, first + count))
        values = read_cells(self._source, self._acts.source_rows(samples), units).astype(float)
        # What is not finite is refused later, with its place.
        return values if abs(values.sum()) < 1e150 else np.nan_to_num(values).clip(-1e100, 1e100)


def _pieces(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))


def _standard(values: np.ndarray) -> np.ndarray:
    """The columns that vary, standardised, and without their far tails."""
    spread = values.std(axis=0)
    values = (values[:, spread > 1e-9] / spread[spread > 1e-9]).clip(-_CUT, _CUT)
    return np.asarray((values - values.mean(axis=0)) / values.std(axis=0))


def _serial(values: np.ndarray) -> np.ndarray:
    """The standardised columns whose neighbours are clearly alike; or all, if they are jointly."""
    values = _standard(values)
    lagged = np.einsum("ij,ij->j", values[1:], values[:-1]) / np.sqrt(len(values))
    if (lagged > _CLEAR).any():
        return np.asarray(values[:, lagged > _CLEAR])
    together = lagged.sum() > _CLEAR * np.linalg.norm(values.T @ values / len(values))
    return values if together else values[:, :0]


def _alikeness(values: np.ndarray) -> np.ndarray:
    """The columns' mean autocorrelation at the lags from 1 on, until it first falls to 0."""
    power = (np.abs(fft.rfft(values, 2 * len(values), axis=0)) ** 2).sum(axis=1)
    sums = fft.irfft(power)[: len(values)]
    return np.asarray(sums[1:] / sums[0] * np.minimum.accumulate(sums[1:] > 0))


def _unbiased(alikeness: np.ndarray) -> np.ndarray:
    """Put back the share of each lag that went with the mean and the concept."""
    taken = min(2 * (1 + 2 * alikeness.sum()) / len(alikeness), 0.5)
    return np.asarray((alikeness + taken * (1 - alikeness) * (alikeness > 0)).clip(max=1))


def _length(alikeness: np.ndarray) -> tuple[int, float]:
    """For terms with this autocorrelation: how many make a run, and the inflation that is left."""
    lags, whole, length = np.arange(1, len(alikeness) + 1), 1 + 2 * alikeness.sum(), 1.0
    while True:
        held = 1 + 2 * alikeness @ np.maximum(1 - lags / round(length), 0)
        if whole < (constants.RUN_INFLATION if length > 1 else constants.NO_RUNS) * held:
            return round(length), float(whole / held)
        length *= 2**0.5
