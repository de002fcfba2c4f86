"""Chooses the round values at which a real concept is cut."""

import math

import numpy as np

_TAILS = (0.02, 0.1, 0.25, 0.5)
# For a rounder value, a cut may move by this part of the tail that it cuts off.
_LEEWAY = 0.2


def round_cuts(entries: np.ndarray, zeros: int, top: float) -> list[float]:
    """Cuts near some quantiles of `entries` and so many zeros. Each has values on both sides."""
    values, counts = np.unique(np.append(entries, [0.0] * min(zeros, 1)), return_counts=True)
    if len(values) < 2:
        return []
    counts[values == 0] += max(zeros - 1, 0)
    tails = np.array([top, *_TAILS])[:, None] * [1 - _LEEWAY, 1 + _LEEWAY]
    levels = np.vstack([tails, 1 - tails[:, ::-1]])
    spans = np.searchsorted(np.cumsum(counts), levels * counts.sum()).clip(max=len(values) - 2)
    lows, highs = values[spans[:, 0]].tolist(), values[spans[:, 1] + 1].tolist()
    return sorted(set(map(_roundest, lows, highs)))


def _roundest(low: float, high: float) -> float:
    """A number with few digits, from `low` on and below `high`."""
    coarsest = -math.ceil(math.log10(max(abs(low), abs(high))))
    for digits in range(max(coarsest - 1, -307), coarsest + 17):
        for near in (low / 2 + high / 2, low):
            if low <= (cut := round(near, digits)) < high:
                return cut + 0.0  # not -0.0
    return low
