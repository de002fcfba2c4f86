"""Many resamples of the same rows, for the price of a few passes.

A reducer that declares a `summary` gives the same result on a few rows per class as on all of
them. Those rows are made for every resample at once:

- `"ranks"`: the lowest, the two middle and the highest value, from one sort of each unit;
- `"moments"`: two values with the class's mean and variance, from one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.ranking import sorted_units, sorting_bytes
from ncd.reduce.task import read_only
from ncd.store.sources import TILE

_BUNCHES_PER_PRODUCT = 2048
_LONGEST_STRIDE = 16
_LEAST_VARIANCE = 1e-5


@dataclass(frozen=True)
class Resamples:
    """Weights on the rows of a block, whose order is by class.

    Where labels are dealt, the block has one class, and each class of a part has its own weights.

    Attributes:
        flat: `row × part` bytes, followed by the slack that the kernels may read.
        counts: `part × class`: the sums of those weights.
        sizes: How many rows each class of the block has.
        stride: So many weights in a row add up to a byte at most.
    """

    flat: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray
    stride: int

    @classmethod
    def of(cls, arrangement: Arrangement, times: Sequence[np.ndarray]) -> "Resamples":
        """From how often each part has each row of the block."""
        flat = np.zeros(len(times) * arrangement.rows.size + TILE, np.uint8)
        np.stack(times, axis=1, out=flat[:-TILE].reshape(-1, len(times)))
        sizes, counts = arrangement.counts[0], np.zeros((len(times), arrangement.classes), int)
        starts = (np.cumsum(sizes) - sizes)[sizes > 0]
        counts[:, sizes > 0] = [np.add.reduceat(each, starts, dtype=int) for each in times]
        return cls(flat, counts, sizes, min(_LONGEST_STRIDE, 255 // max(int(flat.max()), 1)))

    @classmethod
    def dealing(cls, labels: np.ndarray, classes: int) -> "Resamples":
        """From the label that each part gives each row of the block."""
        flat = np.zeros(labels.size * classes + TILE, np.uint8)
        weights = flat[:-TILE].reshape(*labels.T.shape, classes)
        np.put_along_axis(weights, labels.T[..., None], 1, axis=2)
        counts = weights.sum(axis=0, dtype=int)
        return cls(flat, counts, np.array(labels.shape[1:]), _LONGEST_STRIDE)

    def added_to(self, needs: Needs, arrangement: Arrangement, *, quantiles: bool) -> Needs:
        """The memory of a reduction, with that of the weights and of sorting."""
        largest, rows = int(arrangement.counts.max()), arrangement.rows.size
        parts = self.counts.size // arrangement.classes
        product = 8 * min(largest, _BUNCHES_PER_PRODUCT)
        totals = 4 * ((rows if quantiles else largest) // self.stride + 2) * (parts + TILE)
        return needs._replace(
            work=needs.work + self.flat.nbytes + self.counts.nbytes + 12 * rows,
            scratch=needs.scratch + totals + product * parts,
            scratch_per_unit=needs.scratch_per_unit
            + (8 * largest + 3 * product + 96 * self.counts.size)
            + sorting_bytes(rows)[1] * quantiles,  # the scale's `row_bytes` cover the rest
        )

    def summary(self, kind: str, block: Block) -> Block:
        """A block with a class for each class of each part."""
        counts = self.counts.reshape(-1, len(block.counts))
        found = (self._ranks if kind == "ranks" else self._moments)(block, counts)
        flat = np.append(found[counts > 0], np.zeros(TILE, found.dtype))
        bounds = np.append(0, found.shape[2] * np.cumsum(counts > 0))
        return replace(block, flat=read_only(flat), bounds=bounds)

    def quantiles(self, block: Block, level: float) -> np.ndarray:
        """`part × 2 × unit`: the quantiles `1 - level` and `level`, as NumPy defines them."""
        last = self.counts.sum(axis=1) - 1
        # Each counts from its own end, and is rounded as it is from the bottom.
        places = np.array([(1 - level) * last, last - level * last])
        ranks = np.dstack([np.floor(places), np.ceil(places)]).astype(int)
        found = np.zeros((2, block.units, len(last), 4), block.flat.dtype)
        for units, keys, _ in sorted_units(block, np.arange(len(block.values))):
            for order, own, out in zip((keys[:, ::-1].copy(), keys), ranks, found, strict=True):
                self._select(block.values[:, units], order, 0, own, out[units])
        outer, inner = found.T[1:3].astype(float)
        return (outer + (inner - outer) * (places.T % 1)[:, None]).mT

    def _ranks(self, block: Block, counts: np.ndarray) -> np.ndarray:
        from ncd.reduce.kernels.ranks import sort_rows

        parts, classes = counts.shape
        found = np.empty((classes, block.units, parts, 4), block.flat.dtype)
        middles = np.ascontiguousarray((counts.T[..., None] + [-1, 0]) // 2)
        room = np.empty(block.units * block.counts.max(), np.int64)
        for label in np.flatnonzero(block.counts).tolist():
            values = block.of_classes(label, label + 1).values
            order = room[: values.size].reshape(block.units, -1)
            if values.dtype == np.float32:
                sort_rows(values, order)
            else:
                for column, own in zip(values.T, order, strict=True):
                    own[:] = np.argsort(column)[::-1]
            self._select(values, order, block.bounds[label], middles[label], found[label])
        return found.transpose(2, 0, 3, 1)

    def _select(
        self, values: np.ndarray, order: np.ndarray, first: int, ranks: np.ndarray, out: np.ndarray
    ) -> None:
        """See `weighted_ranks`. The values are those of the block from the row `first` on."""
        from ncd.reduce.kernels.ranks import weighted_ranks

        totals = np.zeros((len(values) // self.stride + 2, len(ranks) + TILE), np.int32)
        weights = self.flat[first * len(ranks) :]
        weighted_ranks(values, order, weights, ranks, self.stride, totals, out)

    @cached_property
    def _bunches(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, bunch after bunch, and the bounds of the bunches among them."""
        levels = np.arange(len(self.sizes), dtype=np.int16).repeat(self.sizes)
        order, opens = bunched(self.flat[:-TILE].reshape(len(levels), -1), levels)
        return order.astype(np.int32), np.flatnonzero(np.append(opens, True))

    def _moments(self, block: Block, counts: np.ndarray) -> np.ndarray:
        parts, classes = counts.shape
        weights, (order, bounds) = self.flat[:-TILE].reshape(-1, parts), self._bunches
        found = np.empty((parts, classes, 2, block.units))
        firsts = bounds.searchsorted(block.bounds)
        for label in np.flatnonzero(block.counts):
            rows = np.arange(*block.bounds[label : label + 2], dtype=np.int32)
            # Measuring from the first row keeps a constant unit's variance at exactly 0.
            origin, sums = block.values[rows[0]].astype(float), np.zeros((2, parts, block.units))
            for start in range(firsts[label], firsts[label + 1], _BUNCHES_PER_PRODUCT):
                edges = bounds[start : min(start + _BUNCHES_PER_PRODUCT, firsts[label + 1]) + 1]
                steps, squares = own = _moments_of(block, order, edges, origin)
                squares += steps * steps
                own *= np.diff(edges)[:, None]
                sums += weights[order[edges[:-1]]].astype(float).T @ own
            step, square = sums / np.maximum(counts[:, label, None], 1)
            mean, variance = origin + step, square - step**2
            # A part that lacks the first row may lie so far from it that only rounding is left.
            lost = variance < _LEAST_VARIANCE * square
            for part in np.flatnonzero(lost.any(axis=1)):
                picks, units = rows.repeat(weights[rows, part]), lost[part]
                exact = _moments_of(block, picks, np.array([0, len(picks)]), 0 * origin)
                mean[part, units], variance[part, units] = exact[:, 0, units]
            spread = np.sqrt(variance)
            found[:, label, 0], found[:, label, 1] = mean - spread, mean + spread
        return found


def _moments_of(
    block: Block, picks: np.ndarray, bounds: np.ndarray, origin: np.ndarray
) -> np.ndarray:
    """The means less `origin`, and the variances, of runs of picked rows."""
    from ncd.reduce.kernels.rows import moments

    found = np.empty((2, len(bounds) - 1, block.units))
    moments(block.flat, picks, bounds, origin, np.ones(block.units), *found)
    return found


def bunched(times: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order `row × part` weights by level and then by bunch, and mark the rows that open a bunch.

    Rows of one level that every part takes equally often, as it does those of one speaker, are a
    bunch. A bunch need be summed only once, and the parts then weigh those sums.
    """
    keys = np.random.default_rng(0).integers(2**63, size=times.shape[1], dtype=np.uint64)
    order = np.lexsort((np.einsum("rp,p->r", times, keys), levels))
    opens = np.diff(levels[order], prepend=-1) != 0
    for start in range(1, len(order), _BUNCHES_PER_PRODUCT):  # so as not to copy all the weights
        own = times[order[start - 1 : start + _BUNCHES_PER_PRODUCT]]
        opens[start : start + _BUNCHES_PER_PRODUCT] |= (own[1:] != own[:-1]).any(axis=1)
    return order, opens
