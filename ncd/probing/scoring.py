"""Scores held-out predictions, with an interval and a p-value that rest on whole clusters.

Predictions are compared only within a stratum. Pooled over folds they would fall below chance,
because a training set leans away from what it lacks. Within one, chance is exactly 0.5 or 0.
The test is a one-sided t-test of a regression slope, with cluster-robust standard errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ncd.stats import constants
from ncd.stats.fixed import FixedEffects
from ncd.stats.significance import arrangements

# Predictions have a variance of 1 in training. Those that differ only by rounding are ties.
_STEPS, _RANGE = 2.0**14, 2**40
_CLIP, _NORMAL = 4.0, 1.96


class Estimate(NamedTuple):
    """A probe's score with its 95% interval, and the p-value before `least_p` bounds it."""

    score: float
    low: float
    high: float
    tail: float


def centred(values: np.ndarray, groups: np.ndarray, weights: np.ndarray | float = 1) -> np.ndarray:
    """The values less their group's mean. A group that is constant gives exactly 0."""
    first = np.zeros(groups.max() + 1)
    first[groups] = values
    values, weights = values - first[groups], np.broadcast_to(weights, len(groups))
    totals = np.bincount(groups, weights)
    return values - (np.bincount(groups, weights * values) / np.where(totals, totals, 1))[groups]


class ProbeScorer:
    """Scores predictions of one concept.

    Both scores are slopes of a regression on the concept, within strata: AUROC less 0.5 is that of
    the predictions' ranks, and r that of the standardised predictions.

    Args:
        values: The concept, on the tested samples.
        strata: Their strata.
        weights: Their weights.
        clusters: One or more ways to group them into clusters. The least favourable counts.
        real: Whether the score is r, and not AUROC.
        others: The fit on the strata and on other fixed groups, if there are any.
        inflation: See `Grouping`.

    Attributes:
        can_tell: Whether the concept varies within strata, in enough clusters to be tested.
        least_p: The share of the permutations of the concept among the clusters that give it again.
    """

    def __init__(
        self,
        values: np.ndarray,
        strata: np.ndarray,
        weights: np.ndarray,
        clusters: Sequence[np.ndarray],
        real: bool,
        others: FixedEffects | None = None,
        inflation: float = 1,
    ) -> None:
        self.real, self.chance = real, 0.0 if real else 0.5
        self._strata = strata = np.unique(strata, return_inverse=True)[1]
        self._weights = weights
        self._totals = np.bincount(strata, weights)
        self._others, self._inflation = others, inflation
        self._target = centred(values, strata, weights)
        least = constants.NOTHING_LEFT * weights @ self._target**2
        if others:
            self._target = self._centred(others.residuals(self._target[:, None])[:, 0])
            self._inflation /= max(1 - others.terms.shape[1] / len(values), 0.1)
        self._squares = weights @ self._target**2
        self.can_tell = bool(self._squares > least)
        if not self.can_tell:
            return
        # A cell's share of a mask counts as present, and the rest of it as absent.
        self._pairs = self._squares + (0 if real else weights @ (values * (1 - values)))
        self._clusters = [
            _ClusterVariance(each, values, self._target, strata, weights) for each in clusters
        ]
        self.can_tell = all(each.count > 1 for each in self._clusters)
        self.least_p = max(each.least_p for each in self._clusters)

    def __call__(self, predictions: np.ndarray, choices: float) -> Estimate:
        """Score a probe, each of whose neurons was chosen among so many."""
        if self._others:
            predictions = self._others.residuals(predictions[:, None].astype(float))[:, 0]
        steps = np.rint(np.clip(predictions.astype(float) * _STEPS, 1 - _RANGE, _RANGE - 1))
        # Ranks would hide how far apart a few classes lie, and so the test takes the values.
        tail = self._test(np.clip(steps / _STEPS, -_CLIP, _CLIP), choices)
        if self.real:
            values = self._centred(steps)
            values *= np.sqrt(self._squares / max(self._weights @ values**2, 1e-9))
        else:
            values = self._ranks(steps) * (self._squares / self._pairs)
        slope, variances = self._slope(values)
        score = low = high = float(np.clip(self.chance + slope, -1 if self.real else 0, 1))
        for clusters, variance in zip(self._clusters, variances, strict=True):
            ends = self._interval(score, variance, clusters)
            low, high = min(low, ends[0]), max(high, ends[1])
        tail = tail if slope > 1e-9 else max(tail, 0.5)
        # An interval must not claim what the test does not.
        low = min(low, self.chance) if max(tail, self.least_p) > 0.025 else low
        return Estimate(score, low, high, tail)

    def _test(self, values: np.ndarray, choices: float) -> float:
        slope, variances = self._slope(self._centred(values))
        tail = 0.0
        for clusters, variance in zip(self._clusters, variances, strict=True):
            t = slope / max(np.sqrt(variance), 1e-9)
            tail = max(tail, special.stdtr(clusters.freedom, -t / np.sqrt(clusters.dependence)))
            if choices > 1:
                # Bonferroni: all folds choose a neuron that fits by luck, and it then tests well.
                tail = max(tail, min(2 * choices * special.stdtr(clusters.freedom, -t), 1))
        return tail

    def _centred(self, values: np.ndarray) -> np.ndarray:
        means = np.bincount(self._strata, self._weights * values) / self._totals
        return np.asarray(values - means[self._strata])

    def _slope(self, values: np.ndarray) -> tuple[float, list[float]]:
        """The slope of centred values, and its variance by each kind of cluster."""
        slope = (self._weights * values) @ self._target / self._squares
        residuals = values - slope * self._target
        scale = self._inflation / self._squares**2
        return slope, [each.variance(residuals) * scale for each in self._clusters]

    def _ranks(self, steps: np.ndarray) -> np.ndarray:
        """Weighted midranks: the share of its stratum that lies below each sample, less a half."""
        keys = self._strata * (2 * _RANGE) + steps.astype(np.int64)
        ties = np.unique(keys, return_inverse=True)[1]
        weights = np.bincount(ties, self._weights)
        middles = np.cumsum(self._totals) - self._totals / 2
        below = (np.cumsum(weights) - weights / 2)[ties]
        return np.asarray((below - middles[self._strata]) / self._totals[self._strata])

    def _interval(
        self, score: float, variance: float, clusters: "_ClusterVariance"
    ) -> tuple[float, float]:
        """Fisher's interval for r. Wilson's for AUROC, which stays wide if a few clusters agree."""
        quantile = special.stdtrit(clusters.freedom, 0.975)
        if self.real:
            inner = np.clip(score, -1 + 1e-9, 1 - 1e-9)
            reach = quantile * np.sqrt(clusters.dependence * variance / (1 - inner**2))
            return np.tanh(np.arctanh(inner) - reach), np.tanh(np.arctanh(inner) + reach)
        spread, doubt = score * (1 - score), 1 / (4 * clusters.minority)
        # No mean of shares varies more than this. Ranks do, as they differ within a side too.
        most = spread / min(clusters.minority, clusters.freedom)
        variance = clusters.dependence * min(variance, most)
        pull = (quantile**2 * variance + _NORMAL**2 * doubt / clusters.minority) / (spread + doubt)
        reach = np.sqrt(pull * spread + pull**2 / 4)
        return (score + pull / 2 - reach) / (1 + pull), (score + pull / 2 + reach) / (1 + pull)


class _ClusterVariance:
    """What the variance of a sum over clusters needs of a concept."""

    def __init__(
        self,
        clusters: np.ndarray,
        values: np.ndarray,
        target: np.ndarray,
        strata: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self._clusters = clusters = np.unique(clusters, return_inverse=True)[1]
        self._weights, self._weighted = weights, weights * target
        self._sizes = np.bincount(clusters, weights)
        squares = np.bincount(clusters, weights * target**2)
        self.count = np.count_nonzero(squares)
        # A stratum's mean takes a share of each cluster's variance: half, if it has two clusters.
        keys, cells = np.unique(strata * len(squares) + clusters, return_inverse=True)
        owners, totals = keys % len(squares), np.bincount(strata, weights)[keys // len(squares)]
        taken = np.bincount(owners, np.bincount(cells, self._weighted) ** 2 / totals)
        self._kept = np.maximum(1 - taken / np.where(squares, squares, 1), 1e-6)
        # Satterthwaite's count of the clusters that carry the concept, less the strata's means.
        carrying = squares.sum() ** 2 / (squares @ squares)
        kept = squares @ self._kept / squares.sum()
        self.freedom = max(carrying * kept - 1, 1)
        # Each pair of clusters meets twice, as either trains the probe that tests the other. That
        # doubles the score's variance. In simulations, a few clusters need a little more.
        self.dependence = 2 + 2 / max(self.freedom, 2)
        self._fitted = (self.freedom + 1) / self.freedom
        sums = np.bincount(clusters, self._weighted)
        self._between = sums @ sums / (self._sizes.sum() * kept)
        self._within = np.sum((self._weighted - weights * (sums / self._sizes)[clusters]) ** 2)
        self._within /= weights.sum()
        self.least_p = 0.0
        independent = values
        if not centred(values, clusters).any():
            independent = np.zeros(len(squares))
            independent[clusters] = values
            alike = np.unique(independent, return_counts=True)[1]
            # A probe finds the opposite of a split just as well.
            self.least_p = min((1 + (alike == alike[::-1]).all()) / arrangements(alike), 1)
        # The clusters, or the samples, on the smaller side: one of them could always go wrong.
        self.minority = max(min(independent.sum(), (1 - independent).sum()), 1)

    def variance(self, residuals: np.ndarray) -> float:
        """The variance of the weighted products of the concept and some residuals.

        It is the larger of two estimates. The sandwich takes each cluster's own product. The other
        pools the residuals of all, since the few that have a rare concept may agree by luck.
        """
        own = np.bincount(self._clusters, self._weighted * residuals) ** 2 @ (1 / self._kept)
        weighted = self._weights * residuals
        between = np.bincount(self._clusters, weighted) ** 2 @ (1 / self._sizes)
        pooled = self._between * between + self._within * max(weighted @ residuals - between, 0)
        return float(max(own, pooled) * self._fitted)
