"""AUROC of class traits in many resamples, without a statistic for each pair of classes.

Let every class weigh 1. A class's standing is the mean, over its samples, of the weight below them
less that above them, among the classes to which a concept applies. Pairs within one side cancel, so
the score is the sum of the standings of the present classes, over the number of pairs of classes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ncd.method.overlap import ratio
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.ranking import Weighting, effort, sorted_units, sorting_bytes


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
    def _scopes(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each distinct set of the classes to which concepts apply, and those concepts."""
        scopes, owner = np.unique(~np.isnan(self.table.T), axis=0, return_inverse=True)
        return [(own, np.flatnonzero(owner.ravel() == at)) for at, own in enumerate(scopes)]

    @property
    def needs(self) -> Needs:
        """What `scores` takes."""
        rows, parts, is_dealt = len(self.rows), len(self.counts), self.labels is None
        scores, weighting = 8 * parts * self.table.shape[1], 4 * rows + 8 * self.counts.size
        fixed, each = sorting_bytes(rows)
        return Needs(
            per_unit=scores,
            scratch=fixed + (len(self._scopes) + 4) * weighting,
            scratch_per_unit=each + 16 * self.counts.size + 3 * scores,
            work=self.times.nbytes + 8 * rows + self.counts.nbytes,
            effort=effort(rows, parts * (1 + 3 * is_dealt)),
        )

    def scores(self, block: Block) -> np.ndarray:
        """`part × concept × unit`, with NaN where a side has no class."""
        found, used = (
            np.zeros((block.units, self.table.shape[1], len(self.counts))),
            self.counts.T > 0,
        )
        present, absent = (1.0 * (self.table == side).T for side in (1, 0))
        sizes, weightings = present @ used, [self._weighting(own) for own, _ in self._scopes]
        for ranked in sorted_units(block, self.rows) if len(self.rows) else ():
            for weighting, (_, concepts) in zip(weightings, self._scopes, strict=True):
                lifts, sums = weighting.sums(ranked)
                found[ranked.units, concepts] = present[concepts] @ sums - sizes[concepts] * lifts
        found[block.high <= block.low] = 0
        return np.ascontiguousarray(ratio(found, sizes * (absent @ used)).T)

    def _weighting(self, scope: np.ndarray) -> Weighting:
        counts = np.ascontiguousarray(self.counts.T * scope[:, None])
        cells = np.zeros(len(self.rows), np.int32)
        if self.labels is not None:
            cells[:] = np.where(scope, np.arange(len(scope)), -1)[self.labels]
        factors, totals = (counts > 0) / np.maximum(counts, 1), (counts > 0).sum(0, float)[None]
        return Weighting(cells, np.zeros(len(scope), np.int32), factors, totals, self.times)
