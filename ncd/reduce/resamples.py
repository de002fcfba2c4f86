"""Medians of many resamples of the same rows, for the price of one sort.

A reducer that declares `by_rank` gives the same result on four rows per class (the lowest, the
two middle and the highest values) as on all of them. Those four are found for every resample in
one walk through each unit's sorted values.
"""

from dataclasses import dataclass, replace

import numpy as np

from ncd.reduce.arrangement import GATHERED_ROWS, Arrangement
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.store.sources import TILE

ROWS = 4
# One sort costs as much as this many medians. A part counts if it has this share of the rows.
_FEWEST_PARTS, _LEAST_SHARE = 12, 1 / 4


@dataclass(frozen=True)
class Resamples:
    """The large parts of an arrangement, as weights on the rows of a block.

    Attributes:
        parts: Their numbers in the arrangement.
        rows: The block's rows, by class.
        bounds: Where each class starts in `rows`.
        weights: `row × part`: how often each of `rows` is in each part.
        counts: `class × part`: the sums of those weights.
    """

    parts: np.ndarray
    rows: np.ndarray
    bounds: np.ndarray
    weights: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, arrangement: Arrangement) -> "Resamples | None":
        """None where sorting would not pay, or where a row changes its class."""
        picks, size, sizes = (
            arrangement.picks,
            arrangement.rows.size,
            arrangement.counts.sum(axis=1),
        )
        parts = np.flatnonzero(sizes >= max(_LEAST_SHARE * size, GATHERED_ROWS))
        if picks is None or len(parts) < _FEWEST_PARTS:
            return None
        ends, classes = np.cumsum(sizes), np.arange(arrangement.classes, dtype=np.int16)
        labels, weights = np.full(size, -1, np.int16), np.empty((len(parts), size), np.uint8)
        for part, own in zip(parts, weights, strict=True):
            rows = picks[ends[part] - sizes[part] : ends[part]]
            given, times = (
                classes.repeat(arrangement.counts[part]),
                np.bincount(rows, minlength=size),
            )
            labels[rows] = np.where(labels[rows] < 0, given, labels[rows])
            if (labels[rows] != given).any() or times.max() > 255:
                return None
            own[:] = times
        order = np.argsort(labels, kind="stable").astype(np.int32)
        bounds = np.searchsorted(labels[order], np.arange(len(classes) + 1))
        return cls(parts, order, bounds, weights.T[order], arrangement.counts[parts].T.copy())

    def added_to(self, needs: Needs) -> Needs:
        """The memory of a reduction, with that of the weights and of sorting one class."""
        largest = int(np.diff(self.bounds).max())
        return needs._replace(
            work=needs.work + self.rows.nbytes + self.weights.nbytes + self.counts.nbytes,
            scratch=needs.scratch + largest * (8 + len(self.parts) // 4),
            scratch_per_unit=needs.scratch_per_unit + 16 * (largest + ROWS * self.counts.size),
        )

    def blocks(self, block: Block) -> dict[int, Block]:
        """For each of the parts, a block with the four rows of each class that it has."""
        from ncd.reduce.kernels.ranks import weighted_ranks

        shape = (len(self.parts), len(self.counts), ROWS, block.units)
        found = np.empty(shape, block.flat.dtype)
        for label in np.flatnonzero(np.diff(self.bounds)):
            own = slice(*self.bounds[label : label + 2])
            values = np.ascontiguousarray(block.values[self.rows[own]].T)
            weights, counts = self.weights[own], self.counts[label]
            for unit, column in enumerate(values):
                weighted_ranks(
                    column, np.argsort(column), weights, counts, found[:, label, :, unit]
                )
        blocks, slack = {}, np.zeros(TILE, found.dtype)
        for part, rows, present in zip(self.parts.tolist(), found, self.counts.T > 0, strict=True):
            flat = np.append(rows[present], slack)
            flat.flags.writeable = False
            blocks[part] = replace(block, flat=flat, bounds=np.append(0, ROWS * np.cumsum(present)))
        return blocks
