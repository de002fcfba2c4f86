"""AUROC of class traits in many resamples, without a statistic for each pair of classes.

Let every class weigh 1. A class's standing is the mean, over its samples, of the weight below them
less that above them, among the classes to which a concept applies. Pairs within one side cancel, so
the score is the sum of the standings of the present classes, over the number of pairs of classes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.ranking import Weighting, effort, sorted_units, sorting_bytes
from ncd.stats.overlap import ratio


@dataclass(frozen=True)
class RankedParts:
    """Parts that are made of the same rows of a block.

    Attributes:
        table: `class × concept`, as 1, 0 or NaN.
        labels: Each row's class, or None where `times` deals the labels.
        times: See `Weighting`.
        counts: `part × class`: how many rows it has, or 0 if it is scored without that class.
    """

    table: np.ndarray
    rows: np.ndarray
    labels: np.ndarray | None
    times: np.ndarray
    counts: np.ndarray

    @cached_property
    def _walks(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each walk through the values: each class's level or -1, its concepts, and theirs.

        A level is the classes to which some concepts apply. Levels with no class in common, such as
        vowels and consonants, share a walk, unless the labels are dealt.
        """
        scopes, owners = np.unique(~np.isnan(self.table.T), axis=0, return_inverse=True)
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

    @property
    def needs(self) -> Needs:
        """What `scores` takes."""
        rows, parts, is_dealt = len(self.rows), len(self.counts), self.labels is None
        scores, weighting = 8 * parts * self.table.shape[1], 4 * rows + 8 * self.counts.size
        fixed, each = sorting_bytes(rows)
        return Needs(
            per_unit=scores,
            scratch=fixed + (len(self._walks) + 4) * weighting,
            scratch_per_unit=each + 16 * self.counts.size + 3 * scores,
            work=self.times.nbytes + 8 * rows + self.counts.nbytes,
            effort=effort(rows, parts * (1 + 3 * is_dealt)),
        )

    def scores(self, block: Block) -> np.ndarray:
        """`part × concept × unit`, with NaN where a side has no class."""
        found = np.zeros((block.units, self.table.shape[1], len(self.counts)))
        used = self.counts.T > 0
        present, absent = (1.0 * (self.table == side).T for side in (1, 0))
        sizes, weightings = present @ used, [self._weighting(each[0]) for each in self._walks]
        for ranked in sorted_units(block, self.rows) if len(self.rows) else ():
            for weighting, (_, own, levels) in zip(weightings, self._walks, strict=True):
                lifts, sums = weighting.sums(ranked)
                found[ranked.units, own] = present[own] @ sums - sizes[own] * lifts[:, levels]
        found[block.high <= block.low] = 0
        return np.ascontiguousarray(ratio(found, sizes * (absent @ used)).T)

    def standings(self, block: Block) -> np.ndarray:
        """`part × class × unit`, among all the classes that a part is scored on."""
        weighting = self._weighting(np.zeros(len(self.table), np.int32))
        found = (weighting.sums(ranked) for ranked in sorted_units(block, self.rows))
        return np.vstack([sums - lifts * (self.counts.T > 0) for lifts, sums in found]).T

    def _weighting(self, levels: np.ndarray) -> Weighting:
        counts = np.ascontiguousarray(self.counts.T * (levels >= 0)[:, None])
        cells = np.zeros(len(self.rows), np.int32)
        if self.labels is not None:
            cells[:] = np.where(levels >= 0, np.arange(len(levels)), -1)[self.labels]
        # A level without classes, of concepts that apply to none, comes first.
        totals = 1.0 * (np.arange(max(levels.max(), 0) + 1)[:, None] == levels) @ (counts > 0)
        factors = (counts > 0) / np.maximum(counts, 1)
        return Weighting(cells, levels.clip(0), factors, totals, self.times)
