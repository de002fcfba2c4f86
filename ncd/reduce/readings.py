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
