"""Scores held-out predictions, with an interval and a p-value that rest on whole units.

Predictions are compared only within a stratum. Pooled over folds they would fall below chance,
because a training set leans away from what it lacks. Within one, chance is exactly 0.5 or 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ncd.probing.folds import centred

# Predictions have a variance of 1 in training. Those that differ only by rounding are ties.
_STEPS, _RANGE = 2.0**14, 2**40
_CLIP, _NORMAL = 4.0, 1.96


class Verdict(NamedTuple):
    """A probe's score with its 95% interval, and the p-value before `Judge.least_p` bounds it."""

    score: float
    low: float
    high: float
    tail: float


class Judge:
    """Scores predictions of one concept.

    Both scores are slopes of a regression on the concept, within strata: AUROC less 0.5 is that of
    the predictions' ranks, and r that of the standardised predictions.

    Args:
        values: The concept, on the tested samples.
        strata: Their strata.
        weights: Their weights.
        units: One or more ways to group them into independent units. The least favourable counts.
        real: Whether the score is r, and not AUROC.

    Attributes:
        can_tell: Whether the concept varies within strata, in enough units to be tested.
        least_p: The share of the ways to deal the concept to the units that the true one is.
    """

    def __init__(
        self,
        values: np.ndarray,
        strata: np.ndarray,
        weights: np.ndarray,
        units: Sequence[np.ndarray],
        real: bool,
    ) -> None:
        self.real, self.chance = real, 0.0 if real else 0.5
        self._strata, self._weights = np.unique(strata, return_inverse=True)[1], weights
        self._totals = np.bincount(self._strata, weights)
        self._target = centred(values, self._strata, weights)
        self._squares = weights @ self._target**2
        self.can_tell = bool(self._squares > 0)
        if not self.can_tell:
            return
        # A cell's share of a mask counts as present, and the rest of it as absent.
        self._pairs = self._squares + (0 if real else weights @ (values * (1 - values)))
        self._units = [_Units(each, values, self._target, self._strata, weights) for each in units]
        self.can_tell = all(each.count > 1 for each in self._units)
        self.least_p = max(each.least_p for each in self._units)

    def __call__(self, predictions: np.ndarray, choices: float) -> Verdict:
        """Score a probe, each of whose neurons was chosen among so many."""
        steps = np.rint(np.clip(predictions.astype(float) * _STEPS, 1 - _RANGE, _RANGE - 1))
        # Ranks would hide how far apart a few classes lie, and so the test takes the values.
        slope, errors = self._slope(self._centred(np.clip(steps / _STEPS, -_CLIP, _CLIP)))
        tail = 0.0
        for units, error in zip(self._units, errors, strict=True):
            t = slope / max(np.sqrt(error), 1e-9)
            tail = max(tail, special.stdtr(units.freedom, -t / np.sqrt(units.dependence)))
            if choices > 1:
                # All folds choose a neuron that fits all units by luck, and it then tests well.
                tail = max(tail, min(2 * choices * special.stdtr(units.freedom, -t), 1))
        if self.real:
            values = self._centred(steps)
            values *= np.sqrt(self._squares / max(self._weights @ values**2, 1e-9))
        else:
            values = self._ranks(steps) * (self._squares / self._pairs)
        slope, errors = self._slope(values)
        score = float(np.clip(self.chance + slope, -1 if self.real else 0, 1))
        ends = [
            self._interval(score, error, each)
            for each, error in zip(self._units, errors, strict=True)
        ]
        low, high = min(score, *(each[0] for each in ends)), max(score, *(each[1] for each in ends))
        tail = tail if slope > 1e-9 else max(tail, 0.5)
        # An interval must not claim what the test does not.
        low = min(low, self.chance) if max(tail, self.least_p) > 0.025 else low
        return Verdict(score, low, high, tail)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        means = np.bincount(self._strata, self._weights * values) / self._totals
        return np.asarray(values - means[self._strata])

    def _slope(self, values: np.ndarray) -> tuple[float, list[float]]:
        """The slope of centred values, and its variance by each kind of unit."""
        slope = (self._weights * values) @ self._target / self._squares
        left = values - slope * self._target
        return slope, [each.variance(left) / self._squares**2 for each in self._units]

    def _ranks(self, steps: np.ndarray) -> np.ndarray:
        """The share of its stratum that lies below each sample, less a half."""
        keys = self._strata * (2 * _RANGE) + steps.astype(np.int64)
        order = np.argsort(keys)
        ties = np.empty(len(keys), int)
        ties[order] = np.append(0, np.cumsum(np.diff(keys[order]) > 0))
        weights = np.bincount(ties, self._weights)
        middles = np.cumsum(self._totals) - self._totals / 2
        below = (np.cumsum(weights) - weights / 2)[ties]
        return np.asarray((below - middles[self._strata]) / self._totals[self._strata])

    def _interval(self, score: float, variance: float, units: "_Units") -> tuple[float, float]:
        """Fisher's interval for r. Wilson's for AUROC, which stays wide where a few units agree."""
        quantile = special.stdtrit(units.freedom, 0.975)
        if self.real:
            inner = np.clip(score, -1 + 1e-9, 1 - 1e-9)
            reach = quantile * np.sqrt(units.dependence * variance / (1 - inner**2))
            return np.tanh(np.arctanh(inner) - reach), np.tanh(np.arctanh(inner) + reach)
        spread, doubt = score * (1 - score), 1 / (4 * units.pieces)
        # No mean of shares varies more than this. Ranks do, as they differ within a side too.
        variance = units.dependence * min(variance, spread / min(units.pieces, units.freedom))
        pull = (quantile**2 * variance + _NORMAL**2 * doubt / units.pieces) / (spread + doubt)
        reach = np.sqrt(pull * spread + pull**2 / 4)
        return (score + pull / 2 - reach) / (1 + pull), (score + pull / 2 + reach) / (1 + pull)


class _Units:
    """What the variance of a sum over independent units needs of a concept."""

    def __init__(
        self,
        units: np.ndarray,
        values: np.ndarray,
        target: np.ndarray,
        strata: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self._units = units = np.unique(units, return_inverse=True)[1]
        self._weights, self._weighted = weights, weights * target
        self._sizes, squares = np.bincount(units, weights), np.bincount(units, weights * target**2)
        self.count = np.count_nonzero(squares)
        # A stratum's mean takes a share of each unit's variance: half, if it has two units.
        keys, cells = np.unique(strata * len(squares) + units, return_inverse=True)
        owners, totals = keys % len(squares), np.bincount(strata, weights)[keys // len(squares)]
        taken = np.bincount(owners, np.bincount(cells, self._weighted) ** 2 / totals)
        self._kept = np.maximum(1 - taken / np.where(squares, squares, 1), 1e-6)
        # Satterthwaite's count of the units that carry the concept, less the strata's means.
        carrying = squares.sum() ** 2 / (squares @ squares)
        kept = squares @ self._kept / squares.sum()
        self.freedom = max(carrying * kept - 1, 1)
        # Each pair of units meets twice, as either trains the probe that tests the other. That
        # doubles the score's variance. In simulations, a few units need a little more.
        self.dependence = 2 + 2 / max(self.freedom, 2)
        self._fitted = (self.freedom + 1) / self.freedom
        sums = np.bincount(units, self._weighted)
        self._between = sums @ sums / (self._sizes.sum() * kept)
        self._within = np.sum((self._weighted - weights * (sums / self._sizes)[units]) ** 2)
        self._within /= weights.sum()
        self.least_p, pieces = 0.0, values
        if not centred(values, units).any():
            pieces = np.zeros(len(squares))
            pieces[units] = values
            alike = np.unique(pieces, return_counts=True)[1]
            ways = special.gammaln(len(pieces) + 1) - special.gammaln(alike + 1).sum()
            # A probe finds the opposite of a split just as well.
            self.least_p = min(np.exp(-ways) * (1 + (alike == alike[::-1]).all()), 1)
        # The units, or the samples, on the smaller side: one of them could always go wrong.
        self.pieces = max(min(pieces.sum(), (1 - pieces).sum()), 1)

    def variance(self, left: np.ndarray) -> float:
        """The variance of the weighted products of the concept and some residuals.

        It is the larger of two estimates. One takes each unit's own product. The other pools the
        residuals of all units, since the few that have a rare concept may agree by luck.
        """
        own = np.bincount(self._units, self._weighted * left) ** 2 @ (1 / self._kept)
        weighted = self._weights * left
        between = np.bincount(self._units, weighted) ** 2 @ (1 / self._sizes)
        pooled = self._between * between + self._within * max(weighted @ left - between, 0)
        return float(max(own, pooled) * self._fitted)
