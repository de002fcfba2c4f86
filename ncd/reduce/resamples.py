"""Lets reducers serve many resamples of the same rows, for the price of a few passes.

A reducer that declares a `summary` gives the same result on a few rows per class as on all of
them. Those rows are made for every resample at once:

- `"ranks"`: the lowest, the two middle and the highest value, from one sort of each unit;
- `"moments"`: two values with the class's mean and variance, from weighted sums.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ncd.reduce.block import Block, with_slack
from ncd.reduce.midranks import sorted_units, sorting_needs
from ncd.reduce.plan import Needs
from ncd.reduce.readings import Readings
from ncd.reduce.subsets import ROUNDING, WeightedRows
from ncd.store.sources import TILE

_LONGEST_STRIDE = 16


@dataclass(frozen=True)
class Resamples:
    """Weights on the rows of a block, whose order is by class.

    Attributes:
        counts: `resample × class`: how many rows it has. Where labels are permuted, the block has
            one class, and there is a weighting for each of these cells.
        flat: For ranks: `row × resample` bytes, followed by the slack that the kernels may read.
        stride: So many of those in a row add up to a byte at most.
        weighted: For moments: the rows, with a level for each class that has any.
    """

    counts: np.ndarray
    flat: np.ndarray
    stride: int
    weighted: WeightedRows | None

    @classmethod
    def of(
        cls, weighted: WeightedRows, counts: np.ndarray, kinds: Collection[str | None]
    ) -> "Resamples":
        """Keep what some `kinds` of summary need. The block has the weighted rows in order."""
        clusters = weighted.clusters[: None if "ranks" in kinds else 0]
        weightings = weighted.times.shape[1]
        flat = np.zeros(len(clusters) * weightings + TILE, np.uint8)
        weighted.times.take(clusters, 0, flat[:-TILE].reshape(-1, weightings), "clip")
        stride = min(_LONGEST_STRIDE, 255 // max(int(weighted.times.max()), 1))
        in_order = replace(weighted, rows=np.arange(len(weighted.rows), dtype=np.int32))
        return cls(counts, flat, stride, in_order if "moments" in kinds else None)

    def needs(self, sizes: np.ndarray, *, quantiles: bool) -> Needs:
        """The memory of the weights and of sorting, for classes of these sizes."""
        largest, rows = int(sizes.max()), int(sizes.sum())
        strides = (rows if quantiles else largest) // self.stride + 2
        # The scale's `row_bytes` cover the rest of what its sort takes.
        sorting = sorting_needs(rows).scratch_per_unit * quantiles
        return Needs(
            scratch=4 * strides * (self.counts.size // sizes.size + TILE),
            scratch_per_unit=8 * largest + 96 * self.counts.size + sorting,
            work=self.flat.nbytes
            + self.counts.nbytes
            + (self.weighted.nbytes if self.weighted else 0),
        )

    def summary(self, kind: str | None, block: Block) -> Block:
        """A block with a class for each class of each resample."""
        counts = self.counts.reshape(-1, len(block.counts))
        found = self._order_statistics(block, counts) if kind == "ranks" else self._moments(block)
        bounds = np.append(0, found.shape[2] * np.cumsum(counts > 0))
        return replace(block, flat=with_slack(found[counts > 0]), bounds=bounds)

    def quantiles(self, block: Block, level: float) -> np.ndarray:
        """`resample × 2 × unit`: the quantiles `1 - level` and `level`, as NumPy defines them."""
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

    def _order_statistics(self, block: Block, counts: np.ndarray) -> np.ndarray:
        from ncd.reduce.kernels.ranks import sort_rows

        draws, classes = counts.shape
        found = np.empty((classes, block.units, draws, 4), block.flat.dtype)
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

    def _moments(self, block: Block) -> np.ndarray:
        assert self.weighted
        readings = Readings.of_values(block, self.weighted.rows)
        sums = self.weighted.sums(readings._replace(scale=np.ones(block.units)))
        # A resample may have nothing but the zeros of a unit whose typical value is another.
        means = sums.means * (np.abs(sums.means) > ROUNDING * np.abs(sums.shifts))
        spreads = np.sqrt(sums.squares / np.maximum(self.weighted.sizes, 1)[..., None])
        found = np.empty((*self.counts.shape, 2, block.units))
        found[:, block.counts > 0] = np.stack([means - spreads, means + spreads], 2).swapaxes(0, 1)
        return found
