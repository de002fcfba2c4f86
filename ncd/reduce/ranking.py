"""Ranks in many resamples of the same rows, from one sort of each unit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ncd.core.threads import end_if_stopped
from ncd.reduce.block import Block

# So many values are sorted together, for each unit of the block. They then stay in the cache.
_VALUES_PER_UNIT = 11_000
# Sorting a row takes as long as weighing it for so many parts.
_PARTS_PER_SORT = 64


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


def sorting_bytes(rows: int) -> tuple[int, int]:
    """The memory that `sorted_units` takes for any block, and for each of its units."""
    return 72 * rows, 32 * min(rows, _VALUES_PER_UNIT)


def effort(rows: Any, parts: Any) -> Any:
    """What it takes to sort a unit and weigh it for some parts. See `Needs`."""
    return rows * (_PARTS_PER_SORT + parts) // 8


class Weighting(NamedTuple):
    """How some parts weigh some rows. A row's height is the weight below it, less that above it.

    Attributes:
        cells: Each row's cell, or -1 to leave it out.
        levels: Each cell's level. Rows are compared within levels.
        factors: `cell × part`: the weight of a row.
        totals: `level × part`: the weight of all rows.
        times: `row × part` bytes: how often a part has the row. Or 16-bit integers, where labels
            are dealt: a part then has the row once, in this cell of the one level.
    """

    cells: np.ndarray
    levels: np.ndarray
    factors: np.ndarray
    totals: np.ndarray
    times: np.ndarray

    def sums(
        self, ranked: Sorted, entries: tuple[np.ndarray, ...] | None = None, columns: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sum weight × height, with heights that are counted from that of the unit's lowest rows.

        Returns `unit × level × part` lifts, by which those heights are too great, and the sums as
        `unit × cell × part`. `entries` are the starts, columns and values of a sparse matrix with
        the same rows. The sums are then of weight × height² per level, followed by those of
        weight × height × value per column.
        """
        from ncd.reduce.kernels.rank_sums import sum_heights

        (levels, parts), units = self.totals.shape, len(ranked.keys)
        lines = len(self.factors) if entries is None else levels + columns
        room = map(np.zeros, [(levels, parts), (levels, parts), (lines, parts), (1, parts)])
        lifts, sums = np.zeros((units, levels, parts)), np.zeros((units, lines, parts))
        stretch = max(2 * math.isqrt(len(self.cells)), 16 * lines)
        sum_heights(
            *(ranked.keys, ranked.above, tuple(self), self.times.itemsize > 1 or None, entries),
            *(stretch, np.zeros(self.factors.shape, np.int32), tuple(room), lifts, sums),
        )
        return lifts, sums


@dataclass(frozen=True)
class Asides:
    """Parts that each lack some of the rows of a block.

    Attributes:
        labels: Each row's class.
        members: For each row, a bit for each part that lacks it, and a last one that is always set.
        counts: `bit × class`: how many rows have it set.
    """

    labels: np.ndarray
    members: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, classes: int, lacking: Sequence[np.ndarray]) -> "Asides":
        """From a mask of the rows that each part lacks."""
        masks = [*lacking, np.ones(len(labels), bool)]
        members = np.zeros((len(labels), len(lacking) // 64 + 1), np.int64)
        for bit, mask in enumerate(masks):
            members[:, bit // 64] |= mask.astype(np.int64) << bit % 64
        counts = [np.bincount(labels[mask], minlength=classes) for mask in masks]
        return cls(labels, members, np.array(counts, float))

    @property
    def left(self) -> np.ndarray:
        """`part × class`: how many rows it has."""
        return self.counts[-1] - self.counts[:-1]

    def dominance(self, block: Block) -> np.ndarray:
        """What `Dominance` would give for each part, with the parts on a first axis."""
        from ncd.reduce.kernels.rank_sums import dominance_without

        bits, classes = self.counts.shape
        found = np.empty((block.units, bits - 1, classes, classes))
        room = np.empty((bits, classes)), np.zeros((bits, classes, classes))
        for units, keys, above in sorted_units(block, np.arange(len(self.labels))):
            dominance_without(
                keys, above, self.labels, self.members, self.counts, room, found[units]
            )
        return found.swapaxes(0, 1)
