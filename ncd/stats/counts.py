"""`NullCounts`: what one family's random concepts get in a layer, and the threshold for a rate."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ncd.stats import constants, curves
from ncd.stats.detectors import top_scores

# A score's bin is the leading bits of its double. That gives 256 bins to each power of two, at any
# scale, of which those below `_SMALLEST` are one.
_SHIFT, _SMALLEST = 44, 2.0**-30


class Limits(NamedTuple):
    """What is counted in one layer and family. Nothing passes a limit that is infinite.

    Attributes:
        threshold: Detectors are counted past it.
        step: That of the curve of chance against the threshold, or 0 for none.
        fdr: The rate for which a threshold is sought, or 0 for none.
    """

    threshold: float
    step: float = 0
    fdr: float = 0

    @classmethod
    def table(cls, threshold: ArrayLike, step: ArrayLike = 0, fdr: float = 0) -> np.ndarray:
        """Those of each `layer × family`, as a structured array."""
        fields = np.stack(np.broadcast_arrays(threshold, step, fdr), axis=-1, dtype=float)
        return fields.view([(name, float) for name in cls._fields])[..., 0]


class Calibration(NamedTuple):
    """The lowest threshold that keeps the rate, and the best rate in reach."""

    threshold: float
    best_fdr: float
    best_threshold: float


class NullCounts:
    """The detectors of `draw × concept` concepts, of which draw 0 is the real one.

    Attributes:
        counts: `draw × concept`: the detectors past the threshold.
        best: `draw × concept`: the best score among the neurons whose top concept it is.
        curve: `draw × step`: how many top scores end in each step, for the first `curve_draws`.
    """

    def __init__(self, shape: tuple[int, int], limits: Limits, curve_draws: int) -> None:
        self.limits, self._floor = limits, np.nan_to_num(limits.threshold, posinf=0)
        self.counts, self.best = np.zeros(shape, np.int32), np.zeros(shape)
        curve_draws = min(curve_draws, shape[0]) if limits.step else 0
        self.curve = np.zeros((curve_draws, curves.STEPS), np.int32)
        # For the rate: the real top scores past the floor, how many of those do not beat their own
        # draws, and the random top scores by bin. A neuron whose draws are not made beats them.
        self._tested: list[np.ndarray] = []
        self._beaten, self._pooled = 0, np.zeros(1, np.int64)
        self._missing = 0

    @staticmethod
    def bytes_needed(draws: int, concepts: int, curve_draws: int) -> int:
        """About the memory that it takes."""
        return 12 * concepts * draws + 4 * curves.STEPS * min(curve_draws, draws) + 8200

    def add(
        self, first: int, scores: np.ndarray, lock: AbstractContextManager[object] | None = None
    ) -> np.ndarray:
        """Count `draw × concept × neuron` scores from draw `first` on, and return their tops.

        Threads that share the counts pass a `lock`.
        """
        from ncd.stats.kernels import count_tops

        draws, (top, sizes) = slice(first, first + len(scores)), top_scores(scores)
        with lock or nullcontext():
            count_tops(top, sizes, self.limits.threshold, self.counts[draws], self.best[draws])
            if not first:
                self._tested.append(sizes[0][sizes[0] > self._floor])
        return sizes

    def add_to_curve(self, first: int, sizes: np.ndarray) -> None:
        """Count `draw × neuron` top scores from draw `first` on."""
        from ncd.stats.kernels import count_steps

        count_steps(sizes, self.limits.step, self.curve[first : first + len(sizes)])

    def pool(self, real: np.ndarray, drawn: np.ndarray) -> None:
        """Keep for the rate some neurons' top scores in all random draws, given the real ones.

        A random concept that resembles the real one takes a share of a true detector's score.
        Strong detectors would so raise chance, and hide weaker ones. The neurons that beat their
        own draws are therefore represented by those that do not.
        """
        from ncd.stats.kernels import count_bins

        if self.limits.fdr:
            p_values = (1 + (drawn >= real * (1 - constants.POOLED_TIE)).sum(axis=0)) / (
                1 + len(drawn)
            )
            beating = (real > self._floor) & (p_values <= self.limits.fdr)
            first = _bin(self._floor)
            self._pooled = _padded(self._pooled, _bin(drawn.max(initial=0)) - first + 1)
            count_bins(drawn, ~beating, self._floor, _SHIFT, first, self._pooled)
            self._beaten += int(np.count_nonzero(real[~beating] > self._floor))

    def pool_piece(self, first: int, units: slice, sizes: np.ndarray, width: int) -> None:
        """The same for some draws of some of a layer's `width` units. They wait for all others."""
        if self.limits.fdr:
            if not self._missing:
                self._waiting = np.empty((len(self.counts), width), np.float32)
                self._missing = self._waiting.size
            self._waiting[first : first + len(sizes), units] = sizes
            self._missing -= sizes.size
            if not self._missing:
                self.pool(self._waiting[0], self._waiting[1:])
                del self._waiting

    def merge(self, other: "NullCounts") -> None:
        """Add the counts of other neurons."""
        self._pooled = _padded(self._pooled, len(other._pooled))
        self._pooled[: len(other._pooled)] += other._pooled
        for name in ("counts", "curve", "_tested", "_beaten"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.best = np.maximum(self.best, other.best)

    def calibrate(self, real: np.ndarray) -> Calibration | None:
        """The lowest threshold that keeps the rate, given the layer's top scores on all samples.

        The rate is the permutation plug-in estimate: the mean count of all draws over the real
        count. There is none if no neuron passes the lowest threshold.
        """
        if not real.max() > self._floor:
            return None
        bins = np.arange(_bin(self._floor), _bin(np.nextafter(real.max(), 0)) + 1)
        thresholds = np.append(self._floor, (bins[1:] << _SHIFT).view(float))
        others = _padded(self._pooled, len(bins))[::-1].cumsum()[::-1][: len(bins)]
        beating = sum(map(len, self._tested)) - self._beaten
        others = others * len(real) / max(len(real) - beating, 1)
        if beating == len(real) and np.isinf(self.limits.threshold):
            # Nothing says how far below the weakest neuron a threshold could go.
            others[bins < _bin(np.nextafter(real.min(), 0))] = np.inf
        whole, tested = (curves.count_above(a, thresholds) for a in (real, np.hstack(self._tested)))
        # What the tested samples do not show counts as false.
        false = (tested + others) / len(self.counts) + np.maximum(whole - tested, 0)
        rates = np.minimum(false / whole, 1)
        best, keeps = rates.argmin(), rates <= self.limits.fdr
        lowest = thresholds[keeps.argmax()] if keeps.any() else np.inf
        return Calibration(lowest, rates[best], thresholds[best])


def _bin(size: float) -> int:
    return int(np.float64(max(size, _SMALLEST)).view(np.int64) >> _SHIFT)


def _padded(counts: np.ndarray, size: int) -> np.ndarray:
    return np.append(counts, np.zeros(size - len(counts), int)) if size > len(counts) else counts
