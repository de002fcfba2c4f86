"""Chooses the threshold that keeps a false-discovery rate, in one layer and family."""

from typing import NamedTuple

import numpy as np

from ncd.method.curves import count_above
from ncd.method.significance import p_values

# A wider layer's threshold is chosen among this many of its scores, and a fixed grid.
_CANDIDATES = 4096
_GRID = np.r_[np.linspace(0, 1, 1001), np.geomspace(1e-8, 0.05, 500), np.geomspace(1, 1e6, 400)]
_JUST_BELOW = 3e-12


class Calibration(NamedTuple):
    """The lowest threshold that keeps the rate, and the best rate in reach."""

    threshold: float
    best_fdr: float
    best_threshold: float


class Calibrator:
    """Counts what the draws get at each candidate threshold, given the `real` top scores.

    Labels that are dealt to samples mix the two sides of a true detector. Its noise then grows
    with its strength, and would hide it and others. So with `per_sample`, the neurons that beat
    their own draws are represented by those that do not.
    """

    def __init__(self, real: np.ndarray, draws: int, per_sample: bool) -> None:
        # Just below a real score, chance gets the least for the same detectors.
        tops = np.unique(real[real > _JUST_BELOW]) - _JUST_BELOW
        if len(tops) > _CANDIDATES:
            tops = tops[np.unique(len(tops) - np.geomspace(1, len(tops), _CANDIDATES).astype(int))]
        self._thresholds = np.union1d(tops, _GRID[real.max() > _GRID])
        self._real, self._draws = real, draws
        self._drawn, self._tested = np.zeros((2, len(self._thresholds)), int)
        self._kept = np.empty((draws, len(real)), np.float32) if per_sample else None

    def add(self, sizes: np.ndarray, draws: slice, neurons: slice) -> None:
        """Count the top scores of some draws and some of the layer's neurons."""
        if draws.start == 0:
            self._tested += count_above(sizes[0], self._thresholds)
        if self._kept is None:
            self._drawn += count_above(sizes, self._thresholds)
        else:
            self._kept[draws, neurons] = sizes

    def calibrate(self, fdr: float) -> Calibration:
        """The choice, once all draws are in. What the tested samples lack counts as false."""
        if not len(self._thresholds):
            return Calibration(np.inf, np.nan, np.nan)
        whole = count_above(self._real, self._thresholds)
        rates = (self._chance(fdr) + np.maximum(whole - self._tested, 0)) / whole
        best = int(rates.argmin())
        lowest = self._thresholds[np.argmax(rates <= fdr)] if rates[best] <= fdr else np.inf
        return Calibration(lowest, rates[best], self._thresholds[best])

    def _chance(self, fdr: float) -> np.ndarray:
        """The mean count over the draws, the real one included."""
        if self._kept is None:
            return self._drawn / self._draws
        quiet = p_values(self._kept) > fdr
        if not quiet.any():
            # Every neuron stands out, so nothing says how far below them a threshold could go.
            below = self._thresholds < self._real.min() - 2 * _JUST_BELOW
            return np.where(below, np.inf, self._tested / self._draws)
        drawn = count_above(self._kept[1:, quiet], self._thresholds) / quiet.mean()
        return (self._tested + drawn) / self._draws
