"""AUROC of class traits in many subsets, without a statistic for each pair of classes.

Let every class weigh 1, and let a sample's rank be the weight below it less that above it, among
the classes to which a concept applies. Pairs within one side cancel, so the score is the sum of the
present classes' mean ranks, over the number of pairs of a present and an absent class.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ncd.reduce.block import Block
from ncd.reduce.midranks import RankWeights, sorted_units, sorting_needs
from ncd.reduce.plan import Needs
from ncd.reduce.subsets import WeightedRows
from ncd.stats.overlap import ratio


@dataclass(frozen=True)
class ClassRanks:
    """Some subsets of the rows of a block, which share one sort.

    Attributes:
        table: `class × concept`, as 1, 0 or NaN. With None, each class's mean rank is the result.
        labels: Each row's class. None where they are permuted, as `RankWeights` describes.
        counts: `subset × class`: how many rows it has, or 0 if it is scored without that class.
    """

    table: np.ndarray | None
    weighted: WeightedRows
    labels: np.ndarray | None
    counts: np.ndarray

    @cached_property
    def _walks(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each walk through the values: each class's level or -1, its concepts, and theirs.

        A level is the classes to which some concepts apply. Levels with no class in common, such as
        vowels and consonants, share a walk, unless the labels are permuted.
        """
        table = np.ones((self.counts.shape[1], 1)) if self.table is None else self.table
        scopes, owners = np.unique(~np.isnan(table.T), axis=0, return_inverse=True)
        walks: list[tuple[np.ndarray, np.ndarray]] = []
        for number, scope in enumerate(scopes):
            free = [
                each for each in walks if self.labels is not None and (each[0][scope] < 0).all()
            ]
            if not free:
                walks += (free := [(np.full(len(scope), -1, np.int32), np.full(owners.size, -1))])
            classes, concepts = free[0]
            classes[scope] = concepts[owners.ravel() == number] = concepts.max() + 1
        return [(classes, np.flatnonzero(own >= 0), own[own >= 0]) for classes, own in walks]

    def needs(self) -> Needs:
        """What `scores` takes."""
        rows, (subsets, classes) = len(self.weighted.rows), self.counts.shape
        scores = 8 * subsets * (classes if self.table is None else self.table.shape[1])
        own = Needs(
            per_unit=scores,
            scratch=(len(self._walks) + 4) * (4 * rows + 8 * self.counts.size),
            scratch_per_unit=16 * self.counts.size + 3 * scores,
            work=self.weighted.times.nbytes + 14 * rows + self.counts.nbytes,
        )
        weightings = self.weighted.times.shape[1] * (4 if self.labels is None else 1)
        return Needs.together([own, sorting_needs(rows, weightings)])

    def scores(self, block: Block) -> np.ndarray:
        """`subset × concept × unit`, with NaN where a side has no class."""
        used, weights = self._counts > 0, [self._weights(walk[0]) for walk in self._walks]
        (runs, _, draws), rows = used.shape, self.weighted.rows
        if self.table is None:
            found = (weights[0].sums(ranked) for ranked in sorted_units(block, rows))
            return np.vstack([sums - offsets * used[0] for offsets, sums in found]).T
        present, absent = (1.0 * (self.table == side).T for side in (1, 0))
        sizes, totals = present @ used, np.zeros((block.units, runs, len(present), draws))
        for ranked in sorted_units(block, rows) if len(rows) else ():
            for each, (_, own, levels) in zip(weights, self._walks, strict=True):
                offsets, sums = (a.reshape(len(a), runs, -1, draws) for a in each.sums(ranked))
                own_totals = present[own] @ sums - sizes[:, own] * offsets[:, :, levels]
                totals[ranked.units, :, own] = own_totals
        totals[block.high <= block.low] = 0
        scores = ratio(totals, sizes * (absent @ used)).transpose(1, 3, 2, 0)
        return scores.reshape(runs * draws, -1, block.units)

    @property
    def _counts(self) -> np.ndarray:
        """`run × class × weighting`."""
        return self.counts.reshape(len(self.weighted.edges) - 1, -1, self.counts.shape[1]).mT

    def _weights(self, levels: np.ndarray) -> RankWeights:
        """A cell for each class of each run, and the classes' `levels` again for each run."""
        counts, weighted = self._counts * (levels >= 0)[:, None], self.weighted
        (runs, classes, draws), size = counts.shape, max(levels.max(), 0) + 1
        cells = weighted.runs * classes
        if self.labels is not None:
            cells = np.where(levels[self.labels] >= 0, cells + self.labels, -1)
        # A level without classes, of concepts that apply to none, comes first.
        totals = (1.0 * (np.arange(size)[:, None] == levels) @ (counts > 0)).reshape(-1, draws)
        factors = np.ascontiguousarray((counts > 0) / np.maximum(counts, 1)).reshape(-1, draws)
        levels = (size * np.arange(runs, dtype=np.int32)[:, None] + levels.clip(0)).ravel()
        if not weighted.is_weighted:
            return RankWeights(cells, levels, factors, totals, 0 * cells, np.ones((1, 1), np.uint8))
        clusters, times = weighted.clusters, weighted.times
        return RankWeights(cells, levels, factors, totals, clusters, times, self.labels is None)
