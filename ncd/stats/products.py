"""`CrossProducts`: the sums over some samples from which every score of annotations follows."""

from functools import cached_property

import numpy as np
from scipy import sparse

from ncd.reduce.block import Block
from ncd.reduce.midranks import RankWeights, sorted_units, sorting_needs
from ncd.reduce.plan import Needs
from ncd.reduce.readings import Readings
from ncd.reduce.subsets import ROUNDING, WeightedRows, WeightedSums
from ncd.stats.fixed import indicators
from ncd.stats.scores import SampleScore, Sums
from ncd.stats.targets import Annotated, Totals, arrays_of

# What is left of a constant after centring is rounding, far below these shares of its square.
_UNIT_ROUNDING, _CONCEPT_ROUNDING = 1e-26, 1e-11


class CrossProducts:
    """Some `concepts` of whole families, on subsets of the samples where they are known.

    Each weighting of the rows has all of their levels, so that a level here is one of each.

    Attributes:
        weights: `row × concept`. See `Annotated`.
        level_sums: `(subset, concept) × level`: the sums of the weights.
        scored: `subset × concept`: whether it varies, with at least `min_count` samples on a side.
        mirrors: Subsets and concepts that are just the opposite of another, and that other.
    """

    def __init__(
        self,
        targets: Annotated,
        concepts: np.ndarray,
        weighted: WeightedRows,
        itemsize: int,
        min_count: int,
    ) -> None:
        self.concepts, self.weighted = concepts, weighted
        self.weights = targets.weights(concepts, weighted.rows, itemsize)
        self.scales, self._shifts = targets.scales[concepts], targets.shifts[concepts]
        (levels, draws), shape = weighted.sizes.shape, (weighted.subsets, len(concepts))
        self._slots = np.arange(shape[1] + 1) * (shape[0] // draws)  # a slot for each run
        runs = np.zeros(levels, int)
        runs[weighted.levels] = weighted.runs
        subsets, totals = (runs[:, None] * draws + np.arange(draws)).ravel(), self._totals()
        self.level_sizes, self._by_subset = weighted.sizes.ravel(), indicators(subsets, shape[0]).T
        places = subsets[totals.groups] * shape[1] + totals.columns
        self.level_sums = sparse.csr_array(
            (totals.sums, (places, totals.groups)), shape=(shape[0] * shape[1], len(subsets))
        )

        def summed(values: np.ndarray) -> np.ndarray:
            return np.bincount(places, values, shape[0] * shape[1]).astype(float).reshape(shape)

        self.samples, own = self._per_subset(self.level_sizes), self.level_sizes[totals.groups]
        squares, others = summed(totals.squares - totals.sums**2 / own), summed(totals.counts)
        two_sided = np.array([targets.concepts[i].kind not in ("real", "share") for i in concepts])
        fewest = np.where(two_sided, np.minimum(others, self.samples - others), others)
        squares *= targets.kept[concepts]
        self.scored = (fewest >= min_count) & (squares > _CONCEPT_ROUNDING * summed(totals.squares))
        self.squares = np.where(self.scored, squares * self.scales**2, np.nan)
        self.totals = summed(totals.sums) * self.scales + self._shifts * self.samples
        # The sum over levels of present × absent, written so that levels without weights drop out.
        shifts, sums = self._shifts, totals.sums * self.scales[totals.columns]
        self._pairs = summed((1 - 2 * shifts[totals.columns]) * own * sums - sums**2)
        self._pairs += shifts * (1 - shifts) * self._per_subset(self.level_sizes.astype(float) ** 2)
        self.mirrors = self._mirrors(targets.family_of[concepts])

    def needs(self, score: SampleScore) -> Needs:
        """About the memory that it takes."""
        (rows, draws), entries = (
            (len(self.weighted.rows), self.weighted.times.shape[1]),
            self.weights.nnz,
        )
        itemsize, levels = self.weights.dtype.itemsize, len(self.level_sizes)
        sums = self._slots[-1] * draws + 4 * levels + 3 * self.scored.size
        kept = entries * (4 + itemsize) + 24 * self.level_sums.nnz + 16 * rows
        own = Needs(scratch_per_unit=int(24 * sums), work=kept + self.weighted.nbytes)
        if score.reads != "ranks":
            return own
        if not self.weighted.is_weighted:
            return Needs.together([own, Needs(scratch_per_unit=3 * rows * itemsize)])
        ranks = Needs(scratch=24 * (levels + self.scored.size), work=12 * entries + 16 * levels)
        return Needs.together([own, ranks, sorting_needs(rows, draws * (2 + entries // rows // 2))])

    def of(self, readings: Readings) -> Sums:
        """Sum some readings of the rows."""
        weighted, means = self.weighted, None
        if not weighted.is_weighted:
            means = readings.sums(weighted.levels, len(weighted.sizes)) / weighted.sizes
        columns = (*arrays_of(self.weights), self._slots, weighted.edges)
        return self._sums(weighted.sums(readings, means, columns))

    def of_ranks(self, block: Block) -> Sums:
        """The same for the midranks of weighted rows, within their levels."""
        (weights, entries), sizes = self._rank_weights, self.weighted.sizes[..., None]
        found = (
            weights.sums(ranked, entries, self._slots[-1])
            for ranked in sorted_units(block, self.weighted.rows)
        )
        offsets, sums = (np.vstack(each).transpose(1, 2, 0) for each in zip(*found, strict=True))
        powers, products = np.split(sums, [len(sizes)])
        squares = powers - sizes * offsets**2
        squares *= squares > ROUNDING * powers
        # A midrank lies half of such a rank above the mean of its level.
        means = np.broadcast_to(sizes / 2, offsets.shape)
        return self._sums(WeightedSums(products / 2, offsets / 2, means, squares / 4))

    def scores(self, score: SampleScore, sums: Sums) -> np.ndarray:
        """`subset × concept × unit`, with NaN where a concept is not scored."""
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.where(self.scored[..., None], score.of_sums(sums), np.nan)
        if score.signed:
            subset, mirror, original = self.mirrors
            scores[subset, mirror] = -scores[subset, original]
        return scores

    @cached_property
    def _rank_weights(self) -> tuple[RankWeights, tuple[np.ndarray, ...]]:
        """With the weights by row, in a column for each slot."""
        weighted, sizes = self.weighted, self.weighted.sizes
        starts, columns, values = arrays_of(self.weights.tocsr().astype(float))
        slots = self._slots[columns].astype(np.int32) + weighted.runs.repeat(np.diff(starts))
        levels = weighted.levels, np.arange(len(sizes), dtype=np.int32)
        weights = RankWeights(
            *levels, np.ones_like(sizes), sizes, weighted.clusters, weighted.times
        )
        return weights, (starts, slots, values)

    def _totals(self) -> Totals:
        """The totals of the weights in each level."""
        weighted, (starts, rows, values) = self.weighted, arrays_of(self.weights)
        if not weighted.is_weighted:
            return Totals.of(self.weights, weighted.levels)
        columns, levels = np.arange(len(starts) - 1).repeat(np.diff(starts)), weighted.levels[rows]
        opens = (np.diff(columns, prepend=-1) != 0) | (np.diff(levels, prepend=-1) != 0)
        cells, clusters = np.cumsum(opens, dtype=np.int32) - 1, weighted.clusters[rows]
        sums = [weighted.totals(cells, clusters, values.astype(float) ** k) for k in range(3)]
        cell, draw = np.nonzero(sums[0])
        groups = levels[opens][cell].astype(int) * weighted.times.shape[1] + draw
        return Totals(columns[opens][cell], groups, *(each[cell, draw] for each in sums))

    def _per_subset(self, per_level: np.ndarray) -> np.ndarray:
        return np.asarray((self._by_subset @ per_level)[:, None])

    def _sums(self, found: WeightedSums) -> Sums:
        units, sizes = found.means.shape[-1], self.level_sizes[:, None]
        shifts, means, squares = (each.reshape(-1, units) for each in found[1:4])
        products = found.products.reshape(len(self.concepts), -1, units).swapaxes(0, 1)
        if self.weighted.is_weighted:
            products = products - (self.level_sums @ shifts).reshape(products.shape)
        totals, spread = self._per_subset(means * sizes), self._per_subset(squares)
        varies = spread > _UNIT_ROUNDING * self._per_subset(means**2 * sizes)
        expected = (self.level_sums @ means).reshape(products.shape) * self.scales[:, None]
        return Sums(
            products=products * self.scales[:, None] * varies,
            expected=expected + self._shifts[:, None] * totals,
            unit_totals=totals,
            unit_squares=spread * varies,
            concept_totals=self.totals[..., None],
            concept_squares=self.squares[..., None],
            pairs=self._pairs[..., None],
            samples=self.samples[..., None],
        )

    def _mirrors(self, families: np.ndarray) -> np.ndarray:
        """Two levels that share all samples between them are each other's opposite."""
        found = []
        starts = np.flatnonzero(np.r_[True, families[1:] != families[:-1]])
        pairs = np.add.reduceat(self.scored, starts, axis=1, dtype=int) == 2
        covered = np.add.reduceat(self.totals * self.scored, starts, axis=1) == self.samples
        for subset, start in np.argwhere(pairs & covered):
            first, second = starts[start] + np.flatnonzero(self.scored[subset, starts[start] :])[:2]
            found.append((subset, second, first))
        return np.array(found, int).reshape(-1, 3).T
