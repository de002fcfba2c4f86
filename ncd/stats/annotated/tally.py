"""Counts what one family's random concepts get in one layer, a block of units at a time."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from ncd.stats.curves import count_above
from ncd.stats.detectors import rival_scores, top_scores
from ncd.stats.fdr import Calibration, calibrated

_STEPS = 1024


class DrawTally:
    """The detectors and statistics of each draw, as in the test of class traits.

    Attributes:
        counts: `draw × concept`: the detectors past the threshold.
        squares: Per draw, the summed squared excess of the top scores over the level.
        concept_squares: The same per concept, against its real rivals.
        highest: Each draw's best score, or 0 where no draw near it passes the threshold.
    """

    def __init__(self, draws: int, concepts: int) -> None:
        self.counts = np.zeros((draws, concepts), np.int32)
        self.squares, self.highest = np.zeros((2, draws))
        self.concept_squares = np.zeros(self.counts.shape)
        self._pooled, self._beating = np.zeros(_STEPS + 1, np.int64), 0

    @classmethod
    def of_real(cls, scores: np.ndarray, limits: tuple[float, float]) -> "DrawTally":
        """Count the real `concept × neuron` scores, as one draw."""
        tally = cls(1, len(scores))
        tally.add(scores, [(slice(1), scores[None].copy())], np.arange(len(scores)), limits, 0)
        return tally

    def add(
        self,
        real: np.ndarray,
        drawn: Iterable[tuple[slice, np.ndarray]],
        own: np.ndarray,
        limits: tuple[float, float],
        fdr: float,
    ) -> None:
        """Count some neurons, given their `real` scores for all concepts.

        `drawn` has runs of draws, with `draw × concept × neuron` scores for the `own` concepts.
        What it leaves out does not pass. `limits` are the threshold and the level.
        """
        from ncd.stats.annotated.kernels import pool_tops
        from ncd.stats.kernels import sum_squares, tally_tops

        if (first := next(drawn := iter(drawn), None)) is None:
            return
        rivals, best = rival_scores(real)[own], np.zeros((len(self.squares), real.shape[1]))
        singles = np.zeros((len(best), len(own)))
        for draws, scores in chain([first], drawn):
            tops, best[draws] = top_scores(scores)
            tops = own[tops] if len(real) > 1 else tops
            tally_tops(tops, best[draws], *limits, self.counts[draws], self.squares[draws])
            if len(real) > 1:
                sum_squares(scores, best[draws], rivals, limits[1], singles[draws])
        self.concept_squares[:, own] += singles
        if len(real) == 1:
            self.concept_squares[:, 0] = self.squares
        np.maximum(self.highest, best.max(axis=1), out=self.highest)
        # As for class traits, the neurons that beat their own draws are represented by the others.
        sizes = top_scores(real[None])[1][0]
        beating = (sizes > limits[0]) & ((best >= sizes).mean(axis=0) <= fdr)
        pool_tops(best, ~beating, limits[0], self._pooled)
        self._beating += int(beating.sum())

    def merge(self, other: "DrawTally") -> None:
        """Add the tally of other neurons."""
        for name in ("counts", "squares", "concept_squares", "_pooled", "_beating"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.highest = np.maximum(self.highest, other.highest)

    def calibration(self, real: np.ndarray, threshold: float, fdr: float) -> Calibration:
        """The lowest threshold from `threshold` on that keeps the rate, given the top scores."""
        grid = np.linspace(0, 1, _STEPS + 1) ** 2
        above, higher = self._pooled[::-1].cumsum()[::-1], grid > threshold
        thresholds, others = np.append(threshold, grid[higher]), np.append(above[0], above[higher])
        found = count_above(real, thresholds)
        if not (own := found > 0).any():
            return Calibration(threshold, np.nan, np.nan)
        others = others * len(real) / max(len(real) - self._beating, 1)
        rates = (found + others)[own] / (len(self.squares) + 1) / found[own]
        return calibrated(thresholds[own], rates, fdr)
