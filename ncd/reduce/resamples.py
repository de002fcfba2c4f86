"""Many resamples of the same rows, for the price of a few passes.

A reducer that declares a `summary` gives the same result on a few rows per class as on all of
them. Those rows are made for every resample at once:

- `"ranks"`: the lowest, the two middle and the highest value, from one sort of each unit;
- `"moments"`: two values with the class's mean and variance, from one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.task import on_own_extent, read_only
from ncd.store.sources import TILE

_ROWS_PER_PRODUCT = 2048
_LONGEST_STRIDE = 16


@dataclass(frozen=True)
class Resamples:
    """Weights on the rows of a block, whose order is by class.

    Where labels are dealt, the block has one class, and each class of a part has its own weights.

    Attributes:
        flat: `row × part` bytes, followed by the slack that the kernels may read.
        counts: `part × class`: the sums of those weights.
        stride: So many weights in a row add up to a byte at most.
    """

    flat: np.ndarray
    counts: np.ndarray
    stride: int

    @classmethod
    def of(cls, arrangement: Arrangement, times: Sequence[np.ndarray]) -> "Resamples":
        """From how often each part has each row of the block."""
        flat = np.zeros(len(times) * arrangement.rows.size + TILE, np.uint8)
        np.stack(times, axis=1, out=flat[:-TILE].reshape(-1, len(times)))
        sizes, counts = arrangement.counts[0], np.zeros((len(times), arrangement.classes), int)
        starts = (np.cumsum(sizes) - sizes)[sizes > 0]
        counts[:, sizes > 0] = [np.add.reduceat(each, starts, dtype=int) for each in times]
        return cls(flat, counts, min(_LONGEST_STRIDE, 255 // max(int(flat.max()), 1)))

    @classmethod
    def dealing(cls, labels: np.ndarray, classes: int) -> "Resamples":
        """From the label that each part gives each row of the block."""
        flat = np.zeros(labels.size * classes + TILE, np.uint8)
        weights = flat[:-TILE].reshape(*labels.T.shape, classes)
        np.put_along_axis(weights, labels.T[..., None], 1, axis=2)
        return cls(flat, weights.sum(axis=0, dtype=int), _LONGEST_STRIDE)

    def added_to(self, needs: Needs, arrangement: Arrangement) -> Needs:
        """The memory of a reduction, with that of the weights and of sorting the largest class."""
        largest = int(arrangement.counts.max())
        parts = self.counts.size // arrangement.classes
        product = 8 * min(largest, _ROWS_PER_PRODUCT)
        totals = 4 * (largest // self.stride + 2) * (parts + TILE)
        return needs._replace(
            work=needs.work + self.flat.nbytes + self.counts.nbytes,
            scratch=needs.scratch + totals + product * parts,
            scratch_per_unit=needs.scratch_per_unit
            + (8 * largest + 2 * product + 96 * self.counts.size),
        )

    def summary(self, kind: str, block: Block) -> Block:
        """A block with a class for each class of each part."""
        counts = self.counts.reshape(-1, len(block.counts))
        found = (self._ranks if kind == "ranks" else self._moments)(block, counts)
        flat = np.append(found[counts > 0], np.zeros(TILE, found.dtype))
        bounds = np.append(0, found.shape[2] * np.cumsum(counts > 0))
        return replace(block, flat=read_only(flat), bounds=bounds)

    def _ranks(self, block: Block, counts: np.ndarray) -> np.ndarray:
        from ncd.reduce.kernels.ranks import sort_rows, weighted_ranks

        parts, classes = counts.shape
        found = np.empty((classes, block.units, parts, 4), block.flat.dtype)
        floors, counts = on_own_extent(block).low.astype(block.flat.dtype), counts.T.copy()
        room = np.empty(block.units * block.counts.max(), np.int64)
        for label in np.flatnonzero(block.counts).tolist():
            values = block.of_classes(label, label + 1).values
            order = room[: values.size].reshape(block.units, -1)
            sort_rows(values, floors, order)
            weights = self.flat[block.bounds[label] * parts :]
            totals = np.zeros((len(values) // self.stride + 2, parts + TILE), np.int32)
            weighted_ranks(values, order, weights, counts[label], self.stride, totals, found[label])
        return found.transpose(2, 0, 3, 1)

    def _moments(self, block: Block, counts: np.ndarray) -> np.ndarray:
        parts, classes = counts.shape
        weights, found = (
            self.flat[:-TILE].reshape(-1, parts),
            np.empty((parts, classes, 2, block.units)),
        )
        for label in np.flatnonzero(block.counts):
            first, stop = block.bounds[label : label + 2]
            # Measuring from the first row keeps a constant unit's variance at exactly 0.
            origin, sums = block.values[first].astype(float), np.zeros((2, parts, block.units))
            for start in range(first, stop, _ROWS_PER_PRODUCT):
                rows = slice(start, min(start + _ROWS_PER_PRODUCT, stop))
                steps, own = block.values[rows] - origin, weights[rows].astype(float).T
                sums[0] += own @ steps
                sums[1] += own @ np.square(steps, out=steps)
            mean, square = sums / np.maximum(counts[:, label, None], 1)
            spread = np.sqrt(np.maximum(square - mean**2, 0))
            found[:, label, 0], found[:, label, 1] = origin + mean - spread, origin + mean + spread
        return found
