"""`Readings`: what a score reads of a block. It is the values, their ranks, or the top ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ncd.reduce.block import Block, with_slack
from ncd.reduce.reducers import quantile_of
from ncd.reduce.task import on_own_extent
from ncd.store.sources import TILE

_NO_MARKS = np.zeros(0, np.int64)
# Rows become columns several times as fast, if so few at a time stay in the cache.
_TURNED_ROWS = 512
# So many rows show a unit's usual spread, which nine in ten of its deviations stay within.
_SAMPLED_ROWS, _TENTH = 256, 10
# Outliers lie so many such spreads out, and count if they make up this share of the variance.
_OUTLYING, _DOMINANT = 6, 0.75


class Readings(NamedTuple):
    """Some rows of a block, as the kernels that sum them take them.

    Attributes:
        flat: All rows, as in a `Block`.
        marks: If there are any, they are read instead: a bit per unit, for each of `rows`.
        rows: Which rows are read, in order.
        scale: Per unit, the factor that the readings get.
    """

    flat: np.ndarray
    marks: np.ndarray
    rows: np.ndarray
    scale: np.ndarray

    @classmethod
    def of_values(cls, block: Block, rows: np.ndarray) -> "Readings":
        """The activations, on the block's scale."""
        span = np.where(block.span > np.finfo(block.flat.dtype).tiny, block.span, np.inf)
        return cls(block.flat, _NO_MARKS, rows, 1 / span)

    @classmethod
    def of_ranks(cls, block: Block, rows: np.ndarray, levels: np.ndarray) -> "Readings":
        """Each row's midrank among the rows of its level."""
        from ncd.reduce.kernels.ranks import in_single, rank_in_levels, sort_rows

        values, size = np.empty((block.units, len(rows)), block.flat.dtype), int(levels.max()) + 1
        for first in range(0, len(rows), _TURNED_ROWS):
            some = slice(first, first + _TURNED_ROWS)
            values[:, some] = block.values[rows[some]].T
        keys = np.empty((1, len(rows)), np.int64)
        for own in values:
            sort_rows(in_single(own)[:, None], keys)
            rank_in_levels(keys[0], levels, size, own)
        places = np.arange(len(rows), dtype=np.int32)
        return cls(with_slack(values.T), _NO_MARKS, places, np.ones(block.units))

    def in_order(self, places: np.ndarray) -> "Readings":
        """The same rows, taken in another order."""
        marks = self.marks[places] if self.marks.size else self.marks
        return self._replace(marks=marks, rows=self.rows[places])

    def are_sparse(self, most_active: float) -> np.ndarray:
        """Whether each unit rests at its lowest value in all but this share of the rows."""
        if self.marks.size:
            return np.zeros(len(self.scale), bool)
        some = self._sampled()[1]
        return np.asarray(some[int((1 - most_active) * len(some))] == some[0])

    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """All values as `row × unit`, and those of some of the rows, sorted in each unit."""
        width, count = len(self.scale), len(self.rows)
        values = self.flat[: (int(self.rows.max()) + 1) * width].reshape(-1, width)
        places = np.random.default_rng(0).choice(count, min(count, _SAMPLED_ROWS), replace=False)
        return values, np.sort(values[self.rows[places]].T).T

    def without_outliers(self) -> "Readings":
        """The same, but clipped in any unit whose few far values would hide all others."""
        if self.marks.size:
            return self
        width, count, (values, some) = len(self.scale), len(self.rows), self._sampled()
        centre = some[len(some) // 2]
        apart = np.sort(abs(some - centre.astype(float)).T).T * self.scale
        # A sparse unit's spread is that of the rows in which it is active.
        far = np.count_nonzero(apart, axis=0) // _TENTH
        reach = _OUTLYING * apart[-1 - far, np.arange(width)]
        # On this scale a unit's range is 1, which shows an outlier that the sample has missed.
        whole = np.maximum((apart**2).mean(axis=0), 1 / count)
        usual = (np.minimum(apart, reach) ** 2).mean(axis=0)
        is_loud = (far > 0) & (2 * reach < 1) & (usual < (1 - _DOMINANT) * whole)
        if not is_loud.any():
            return self
        reach = np.divide(reach, self.scale, np.full(width, np.inf), where=is_loud)
        limits = np.array([centre - reach, centre + reach], values.dtype)
        scale = np.where(is_loud, 0.5 / reach, self.scale)
        return self._replace(flat=with_slack(values.clip(*limits)), scale=scale)

    def sums(self, groups: np.ndarray, size: int) -> np.ndarray:
        """`group × unit`: the unscaled sums of the rows of each group."""
        from ncd.reduce.kernels.sums import group_sums

        sums = np.zeros((size, len(self.scale)))
        group_sums(self.flat, self.marks, self.rows, groups, sums)
        return sums


def means_of(block: Block, levels: np.ndarray) -> np.ndarray:
    """`level × unit`: the means of a block's values."""
    sizes, every = np.bincount(levels)[:, None], np.arange(len(levels), dtype=np.int32)
    return Readings.of_values(block, every).sums(levels, len(sizes)) / np.maximum(sizes, 1)


def top_marks(
    block: Block, top: float, levels: np.ndarray | None = None, cutoffs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Per row, a bit for each unit that exceeds its cutoff; and the cutoffs.

    Unless it is given, a cutoff is the quantile `1 - top`. Where that is the unit's maximum, as
    when it saturates, the samples that reach it are the top ones. With `levels`, each level's mean
    is removed first.
    """
    from ncd.reduce.kernels.sums import mark_tops

    if levels is not None and levels.any():
        centred = block.values - means_of(block, levels).astype(block.flat.dtype)[levels]
        block = on_own_extent(replace(block, flat=with_slack(centred)))
    if cutoffs is None:
        cutoffs = quantile_of(block, 1 - top)
        for unit in np.flatnonzero((cutoffs == block.high) & (block.high > block.low)):
            values = block.values[:, unit]
            if len(lower := values[values < cutoffs[unit]]):
                cutoffs[unit] = lower.max()
    limits, marks = np.full(TILE, np.inf, block.flat.dtype), np.empty(block.bounds[-1], np.int64)
    own = limits[: block.units]
    own[:] = cutoffs
    np.nextafter(own, -np.inf, out=own, where=own > cutoffs)  # rounding up would lose a sample
    mark_tops(block.flat, block.units, limits, marks)
    return marks, cutoffs
