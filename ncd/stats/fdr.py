"""Chooses the threshold that keeps a false-discovery rate, in one layer and family."""

from typing import NamedTuple

import numpy as np

from ncd.stats.curves import count_above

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
    """Gathers the draws' top scores in one layer and family, given the `real` ones.

    A random concept that resembles the real one takes a share of a true detector's score. Strong
    detectors would so raise chance, and hide weaker ones. The neurons that beat their own draws
    are therefore represented by those that do not.

    Attributes:
        result: The choice, once all draws of all neurons have been added.
    """

    result: Calibration

    def __init__(self, real: np.ndarray, draws: int, fdr: float) -> None:
        self._real, self._fdr, self._shape = real, fdr, (draws, len(real))
        self._missing = draws * len(real)
        self._tested = np.empty(len(real))
        self._drawn: np.ndarray | None = None

    def add(self, sizes: np.ndarray, draws: slice, neurons: slice) -> None:
        """Take the top scores of some draws and some of the layer's neurons."""
        if self._drawn is None:
            self._drawn = np.empty(self._shape, np.float32)
        self._drawn[draws, neurons] = sizes
        if draws.start == 0:
            self._tested[neurons] = sizes[0]
        self._missing -= sizes.size
        if not self._missing:
            self.result, self._drawn = self._calibrate(self._drawn), None

    def _calibrate(self, drawn: np.ndarray) -> Calibration:
        thresholds = _candidates(self._real)
        if not len(thresholds):
            return Calibration(np.inf, np.nan, np.nan)
        whole, tested = (count_above(each, thresholds) for each in (self._real, self._tested))
        quiet = (drawn >= drawn[0] * (1 - 1e-6)).mean(axis=0) > self._fdr
        if quiet.any():
            pieces = np.array_split(drawn[1:], 1 + drawn.size // 2**20)
            others = sum(count_above(each[:, quiet], thresholds) for each in pieces) / quiet.mean()
        else:  # nothing says how far below the weakest neuron a threshold could go
            others = np.where(thresholds < self._real.min() - 2 * _JUST_BELOW, np.inf, 0)
        # What the tested samples do not show counts as false.
        rates = ((tested + others) / len(drawn) + np.maximum(whole - tested, 0)) / whole
        return calibrated(thresholds, rates, self._fdr)


def calibrated(thresholds: np.ndarray, rates: np.ndarray, fdr: float) -> Calibration:
    """Choose among rising thresholds, given the share of false detectors to expect at each."""
    best = int(rates.argmin())
    lowest = thresholds[np.argmax(rates <= fdr)] if rates[best] <= fdr else np.inf
    return Calibration(lowest, rates[best], thresholds[best])


def _candidates(real: np.ndarray) -> np.ndarray:
    """Just below a real score, chance gets the least for the same detectors."""
    tops = np.unique(real[real > _JUST_BELOW]) - _JUST_BELOW
    if len(tops) > _CANDIDATES:
        tops = tops[np.unique(len(tops) - np.geomspace(1, len(tops), _CANDIDATES).astype(int))]
    return np.union1d(tops, _GRID[real.max() > _GRID])
