"""Sums of midranks under many weightings of the same rows, from one sort of each unit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ncd.core.threads import end_if_stopped
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs

# So many values are sorted together, for each unit of the block. They then stay in the cache.
_VALUES_PER_UNIT = 11_000
# Sorting a row takes as long as weighing it so many times.
_WEIGHTINGS_PER_SORT = 64


class Sorted(NamedTuple):
    """Some units of a block, with the keys and the counts that `sort_rows` gives for them."""

    units: slice
    keys: np.ndarray
    above: np.ndarray


def sorted_units(block: Block, rows: np.ndarray) -> Iterator[Sorted]:
    """Sort some rows of a block, a few units at a time. The keys count those rows from 0."""
    from ncd.reduce.kernels.ranks import in_single, sort_rows

    step = max(1, _VALUES_PER_UNIT * block.units // len(rows))
    for units in (slice(first, first + step) for first in range(0, block.units, step)):
        end_if_stopped()
        values = np.ascontiguousarray(block.values[rows, units])
        if values.dtype != np.float32:
            values = np.column_stack([in_single(each) for each in values.T])
        keys = np.empty(values.shape[::-1], np.int64)
        yield Sorted(units, keys, sort_rows(values, keys))


def sorting_needs(rows: int, weightings: int = 0) -> Needs:
    """What `sorted_units` takes, and the effort of weighing its rows so many times."""
    effort = rows * (_WEIGHTINGS_PER_SORT + weightings) // 8
    return Needs(
        scratch=72 * rows, scratch_per_unit=32 * min(rows, _VALUES_PER_UNIT), effort=effort
    )


class RankWeights(NamedTuple):
    """Some weightings of some rows. A row's rank is the weight below it, less that above it.

    Attributes:
        cells: Each row's cell, or -1 to leave it out.
        levels: Each cell's level. Rows are compared within levels.
        factors: `cell × weighting`: the weight of a row.
        totals: `level × weighting`: the weight of all rows.
        clusters: Each row's cluster.
        times: `cluster × weighting` bytes: how often its rows are taken.
        is_permuted: Whether labels are permuted. Each row is then taken once, and `times` has its
            cell of the one level.
    """

    cells: np.ndarray
    levels: np.ndarray
    factors: np.ndarray
    totals: np.ndarray
    clusters: np.ndarray
    times: np.ndarray
    is_permuted: bool = False

    def sums(
        self, ranked: Sorted, entries: tuple[np.ndarray, ...] | None = None, columns: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sum weight × rank, with ranks that are counted from that of the unit's lowest rows.

        Returns `unit × level × weighting` offsets, by which those ranks are too great, and the sums
        as `unit × cell × weighting`. `entries` are the starts, columns and values of a sparse
        matrix with the same rows. The sums are then of weight × rank² per level, followed by those
        of weight × rank × value per column.
        """
        from ncd.reduce.kernels.ranks import sum_midranks

        (levels, draws), units = self.totals.shape, len(ranked.keys)
        lines = len(self.factors) if entries is None else levels + columns
        room = tuple(np.zeros((size, draws)) for size in (levels, levels, lines, 1))
        offsets, sums = np.zeros((units, levels, draws)), np.zeros((units, lines, draws))
        stretch = max(2 * math.isqrt(len(self.cells)), 16 * lines)
        counts, permuted = np.zeros(self.factors.shape, np.int32), self.is_permuted or None
        keys, above = ranked.keys, ranked.above
        sum_midranks(keys, above, self[:6], permuted, entries, stretch, counts, room, offsets, sums)
        return offsets, sums
