"""`ResampledSheet`: many resamples of the same samples, for the price of one matrix product."""

from functools import cached_property

import numpy as np
from scipy import sparse

from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.ranking import Weighting, effort, sorted_units, sorting_bytes
from ncd.reduce.resamples import bunched
from ncd.stats.annotated.aligned import Aligned, Totals, parts_of
from ncd.stats.annotated.sheet import Measured, Readings, Rows, Sheet, membership

_STRETCHES_PER_PRODUCT = 512
# What is left of a constant, once its sum is taken from its squares, is far below this share.
_ROUNDING = 1e-12


class ResampledSheet(Sheet):
    """A sheet whose parts take each of some samples so many `times`, as `sample × part` bytes."""

    def __init__(
        self,
        aligned: Aligned,
        concepts: np.ndarray,
        samples: np.ndarray,
        levels: np.ndarray,
        times: np.ndarray,
        itemsize: int,
        min_count: int,
    ) -> None:
        levels = np.unique(levels, return_inverse=True)[1].astype(np.int32)
        order, opens = bunched(times, levels)
        samples, levels = samples[order].astype(np.int32), levels[order]
        self._bunches, self._times = np.cumsum(opens, dtype=np.int32) - 1, times[order[opens]]
        self._bunch_levels = levels[opens]
        weights = aligned.weights(concepts, samples, itemsize)
        weights.sort_indices()
        members = membership(levels, levels[-1] + 1).T.astype(weights.dtype)
        self._members = _Columns(members, self._bunches)
        self._concepts = _Columns(weights, self._bunches)
        rows = Rows(samples, levels, np.array([0, len(samples)]))
        super().__init__(aligned, concepts, rows, weights, np.zeros(len(concepts), bool), min_count)

    @property
    def nbytes(self) -> int:
        """See `Sheet`."""
        return super().nbytes + self._times.nbytes + 32 * len(self._bunches) + 12 * self.weights.nnz

    @property
    def bytes_per_unit(self) -> int:
        """See `Sheet`."""
        levels = 56 * len(self.level_sizes) + 96 * (int(self._bunch_levels[-1]) + 1)
        return super().bytes_per_unit + levels + 24 * _STRETCHES_PER_PRODUCT

    def measure(self, readings: Readings) -> Measured:
        """Sum one block."""
        origins, scale = self._origins(readings), readings.scale
        sums, powers = self._weighed(self._members, readings, origins, 2)
        sums, powers = (each.reshape(-1, len(scale)) for each in (sums, powers))
        shifts = sums / np.maximum(self.level_sizes, 1)[:, None]
        squares = powers - sums * shifts
        squares *= squares > _ROUNDING * powers
        (products,) = self._weighed(self._concepts, readings, origins, 1)
        products -= (self.level_sums @ shifts).reshape(products.shape)
        means = shifts + np.tile(origins * scale, (len(products), 1))
        return self._measured(readings, products, means, squares)

    def measure_ranks(self, block: Block) -> Measured:
        """See `Sheet`. A rank lies half of the row's height above the mean of its level."""
        (weighting, entries), concepts = self._ranking, len(self.concepts)
        levels, parts = weighting.totals.shape
        lifted, sums = (
            np.empty((parts, size, block.units)) for size in (levels, levels + concepts)
        )
        for ranked in sorted_units(block, self.rows.samples):
            own = weighting.sums(ranked, entries, concepts)
            lifted[..., ranked.units], sums[..., ranked.units] = (each.T for each in own)
        lifts, powers = (each.reshape(-1, block.units) for each in (lifted, sums[:, :levels]))
        sizes = self.level_sizes[:, None]
        squares, means = powers - sizes * lifts**2, np.broadcast_to(sizes / 2, lifts.shape)
        squares *= (squares > _ROUNDING * powers) / 4
        products = sums[:, levels:] - (self.level_sums @ lifts).reshape(parts, concepts, -1)
        readings = Readings.of_values(block, self.rows.samples)  # only nulls would read them
        return self._measured(readings, products / 2, means, squares)

    def ranking_needs(self) -> Needs:
        """See `Sheet`."""
        (rows, parts), levels = (len(self._bunches), len(self.scored)), len(self.level_sizes)
        fixed, each = sorting_bytes(rows)
        return Needs(
            per_unit=0,
            scratch=fixed + 24 * (levels + self.scored.size),
            scratch_per_unit=each + 32 * levels,
            work=rows * (parts + 4) + 12 * self.weights.nnz + 16 * levels,
            effort=effort(rows, parts * (2 + self.weights.nnz // rows // 2)),
        )

    def _origins(self, readings: Readings) -> np.ndarray:
        """`level × unit`: typical readings, from which the others are measured.

        A mean would not do. An outlier can take it so far from a part that only rounding is left.
        """
        counts, units = np.bincount(self.rows.levels)[:, None], len(readings.scale)
        if readings.marks.size:
            return readings.sums(self.rows.levels, len(counts)) / counts
        places = counts.cumsum(axis=0) - 1 - counts * np.arange(1, 10, 2) // 10
        some = readings.flat[readings.rows[places, None].astype(int) * units + np.arange(units)]
        return np.sort(some, axis=1)[:, 2].astype(float)

    def _measured(
        self, readings: Readings, products: np.ndarray, means: np.ndarray, squares: np.ndarray
    ) -> Measured:
        found, peaks = self._sums(products, means, squares), np.full(means.shape[1], np.inf)
        return Measured(readings, found, products, means, squares, peaks)

    @cached_property
    def _ranking(self) -> tuple[Weighting, tuple[np.ndarray, ...]]:
        sizes = self.level_sizes.reshape(len(self.scored), -1).T.astype(float, order="C")
        levels, times = np.arange(len(sizes), dtype=np.int32), self._times[self._bunches]
        weighting = Weighting(self.rows.levels, levels, np.ones_like(sizes), sizes, times)
        return weighting, parts_of(self.weights.tocsr().astype(float))

    def _weighed(
        self, columns: "_Columns", readings: Readings, origins: np.ndarray, powers: int
    ) -> np.ndarray:
        """`power × part × column × unit`: the weighted sums of the readings, from `origins` on."""
        from ncd.stats.annotated.kernels import stretch_sums

        flat, marks, rows, scale = readings
        parts, shape = self._times.shape[1], (powers, len(scale))
        found = np.zeros((len(columns.firsts) - 1, parts, *shape))
        room = np.empty((_STRETCHES_PER_PRODUCT, *shape))
        for total, first, stop in zip(found, columns.firsts, columns.firsts[1:], strict=False):
            for start in range(first, stop, len(room)):
                sums = room[: stop - start]
                edges = columns.edges[start : start + len(sums) + 1]
                stretch_sums(
                    flat,
                    marks,
                    rows,
                    self.rows.levels,
                    origins,
                    scale,
                    columns.entries,
                    edges,
                    sums,
                )
                times = self._times[columns.bunches[start : start + len(sums)]].astype(float)
                total += (times.T @ sums.reshape(len(sums), -1)).reshape(total.shape)
        return np.ascontiguousarray(found.transpose(2, 1, 0, 3))

    def _levels(self) -> tuple[int, np.ndarray, np.ndarray, Totals]:
        """Each part has all the levels, some of which may be empty."""
        levels, parts = self._bunch_levels[-1] + 1, self._times.shape[1]
        summed, members = Totals.of(self.weights, self._bunches), np.bincount(self._bunches)
        cells, own = np.unique(
            summed.columns * levels + self._bunch_levels[summed.groups], return_inverse=True
        )
        sizes, totals = [], []
        for part, times in enumerate(np.ascontiguousarray(self._times.T)):
            sizes.append(np.bincount(self._bunch_levels, members * times).astype(int))
            taken = times[summed.groups]
            sums = [np.bincount(own, each * taken, len(cells)) for each in summed[2:]]
            found = (cells // levels, part * levels + cells % levels, *sums)
            totals.append([each[sums[0] > 0] for each in found])
        joined = Totals(*map(np.concatenate, zip(*totals, strict=True)))
        return parts, np.arange(parts).repeat(levels), np.concatenate(sizes), joined


class _Columns:
    """A sparse matrix, whose columns are cut into stretches of entries that lie in one bunch.

    Attributes:
        entries: Their rows and their values.
        edges: The bounds of the stretches among the entries.
        bunches: Each stretch's bunch.
        firsts: The bounds of the columns among the stretches.
    """

    def __init__(self, matrix: sparse.csc_array, bunches: np.ndarray) -> None:
        starts, places, values = parts_of(matrix)
        opens = np.diff(bunches[places], prepend=-1, append=-1) != 0
        opens[starts] = True
        self.entries, self.edges = (places, values), np.flatnonzero(opens)
        self.bunches = bunches[places[self.edges[:-1]]]
        self.firsts = np.searchsorted(self.edges, starts).tolist()
