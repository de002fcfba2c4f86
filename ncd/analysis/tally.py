"""Counts what the draws of one family's test get, as their scores come in."""

import numpy as np

from ncd.analysis.chance import FamilyTest, Tops
from ncd.stats import curves
from ncd.stats.detectors import rival_scores
from ncd.stats.fdr import Calibrator


def bytes_needed(layers: int, concepts: int, draws: int) -> int:
    """The memory for a `Tally`."""
    return layers * (12 * concepts * (draws + 1) + 4 * curves.STEPS * min(draws + 1, curves.DRAWS))


class Tally:
    """Each draw's detectors and statistics. The limits and `steps` are given per layer.

    Attributes:
        counts: `layer × draw × concept`: the detectors past `thresholds`.
        squares: `layer × draw`: the summed squared excess of the top scores over `levels`.
        concept_squares: The same per concept. Its draws compete for neurons with the other real
            concepts, and not with their draws, which would hand it a stronger concept's neurons.
        histograms: `layer × draw × step`: the top scores, for the curve.
    """

    def __init__(
        self,
        test: FamilyTest,
        scores: np.ndarray,
        thresholds: np.ndarray,
        levels: np.ndarray,
        steps: np.ndarray,
    ) -> None:
        self._thresholds, self._levels, self._steps = thresholds, levels, steps
        self._rivals = rival_scores(scores[test.concepts])
        layers, draws = len(thresholds), len(test.draws.rows)
        self.counts = np.zeros((layers, draws, len(test.concepts)), np.int32)
        self.squares, self.concept_squares = np.zeros((layers, draws)), np.zeros(self.counts.shape)
        self.histograms = np.zeros((layers, min(draws, curves.DRAWS), curves.STEPS), np.int32)

    def add(self, tops: Tops) -> None:
        """Count some draws of some neurons."""
        from ncd.stats.kernels import count_steps, sum_squares, tally_tops

        place, level = (tops.layer, tops.draws), self._levels[tops.layer]
        totals = self.counts[place], self.squares[place]
        tally_tops(tops.concepts, tops.sizes, self._thresholds[tops.layer], level, *totals)
        rivals = np.ascontiguousarray(self._rivals[:, tops.neurons])
        sum_squares(tops.scores, tops.sizes, rivals, level, self.concept_squares[place])
        count_steps(tops.sizes, self._steps[tops.layer], self.histograms[place])


class Survey:
    """A first look at the draws, where a false-discovery rate takes the threshold's place.

    `real` has every neuron's top score, and `layers` their runs.

    Attributes:
        calibrators: One per layer, if there is an `fdr` to choose thresholds for.
    """

    def __init__(
        self, test: FamilyTest, real: np.ndarray, layers: list[slice], fdr: float | None
    ) -> None:
        draws, self._starts = len(test.draws.rows), [run.start for run in layers]
        self.calibrators = [Calibrator(real[run], draws, fdr) for run in layers] if fdr else []
        self._highest = np.zeros((len(layers), draws))

    def add(self, tops: Tops) -> None:
        """Take in some draws of some neurons."""
        own = self._highest[tops.layer, tops.draws]
        np.maximum(own, tops.sizes.max(axis=1), out=own)
        if self.calibrators:
            start = self._starts[tops.layer]
            units = slice(tops.neurons.start - start, tops.neurons.stop - start)
            self.calibrators[tops.layer].add(tops.sizes, tops.draws, units)

    def levels(self) -> np.ndarray:
        """Per layer, the best score of a typical draw, over which draws are ranked.

        Unlike a threshold that was fitted to the real table, it treats all draws alike.
        """
        return np.median(self._highest, axis=1)
