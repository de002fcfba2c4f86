"""Correlations of a few groups' values, with intervals that hold for skewed data too."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

FEWEST = 4
_ENUMERATED = 8


class Correlation(NamedTuple):
    """A coefficient, its interval, and the p-value against independence."""

    value: float
    low: float
    high: float
    p: float


def pearson(x: np.ndarray, y: np.ndarray, confidence: float) -> tuple[Correlation, float]:
    """Pearson's r, and the p-value that agrees with its interval.

    Fisher's interval assumes normal data, and is far too narrow where a few groups lie far out.
    The jackknife's is taken where it is wider, with fewer degrees of freedom the more it hangs on
    a few groups.
    """
    (r, p), n = stats.pearsonr(x, y), len(x)
    x, y = x - x.mean(), y - y.mean()
    xy, xx, yy = (each.sum() - each * n / (n - 1) for each in (x * y, x * x, y * y))
    errors, quantile = [(stats.norm(), 1 / math.sqrt(n - 3))], 0.5 + confidence / 2
    if (xx <= 1e-12 * xx.max()).any() or (yy <= 1e-12 * yy.max()).any():
        return Correlation(r, -1, 1, p), 1  # one group holds all the spread
    without = _fisher(xy / np.sqrt(xx * yy))
    if (squares := (without - without.mean()) ** 2).any():
        freedom = 2 * n / max(np.mean(squares**2) / squares.mean() ** 2 - 1, 1)
        errors.append((stats.t(min(freedom, n - 2)), math.sqrt((n - 1) * squares.mean())))
    reach = max(law.ppf(quantile) * error for law, error in errors)
    cautious = max(2 * law.sf(abs(_fisher(r)) / error) for law, error in errors)
    return _within(r, reach, p), max(p, cautious)


def spearman(x: np.ndarray, y: np.ndarray, confidence: float) -> Correlation:
    """Spearman's rho, with Bonett and Wright's interval. p is exact for up to eight groups."""
    (r, p), n = stats.spearmanr(x, y), len(x)
    if n <= _ENUMERATED:
        a, b = (stats.rankdata(each) - (n + 1) / 2 for each in (x, y))
        p = np.mean(_all_products(tuple(np.sort(a)), tuple(np.sort(b))) >= abs(a @ b))
    reach = stats.norm.ppf(0.5 + confidence / 2) * math.sqrt((1 + r**2 / 2) / (n - 3))
    reach = reach if abs(r) < 1 - 1e-12 else np.nan  # Fisher's z is infinite there
    return _within(r, reach, max(p, 2 / math.factorial(min(n, 100))))


def _within(r: float, reach: float, p: float) -> Correlation:
    return Correlation(r, np.tanh(_fisher(r) - reach), np.tanh(_fisher(r) + reach), p)


def _fisher(r: Any) -> Any:
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


@lru_cache(64)
def _all_products(first: tuple[float, ...], second: tuple[float, ...]) -> np.ndarray:
    return stats.permutation_test(
        [first],
        lambda each, axis: abs(each @ second),
        permutation_type="pairings",
        n_resamples=np.inf,
    ).null_distribution
