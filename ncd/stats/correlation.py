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


def pearson(
    x: np.ndarray, y: np.ndarray, units: np.ndarray, confidence: float
) -> tuple[Correlation, float]:
    """Pearson's r, and the p-value that agrees with its interval.

    `units` numbers the independent units from 0. Fisher's interval assumes normal data, and is far
    too narrow where a few groups lie far out. The jackknife's is taken where it is wider.
    """
    (r, p), n = stats.pearsonr(x, y), units.max() + 1
    reach, cautious = _widest(r, 1 / math.sqrt(n - 3), x, y, units, confidence)
    return _within(r, reach, p if n == len(x) else max(p, cautious)), max(p, cautious)


def spearman(x: np.ndarray, y: np.ndarray, units: np.ndarray, confidence: float) -> Correlation:
    """Spearman's rho, with Bonett and Wright's interval. p is exact for up to eight groups."""
    (r, p), n = stats.spearmanr(x, y), units.max() + 1
    a, b = (stats.rankdata(each) - (len(x) + 1) / 2 for each in (x, y))
    error = math.sqrt((1 + r**2 / 2) / (n - 3))
    reach = stats.norm.ppf(0.5 + confidence / 2) * error
    if n < len(x):
        reach, p = _widest(r, error, a, b, units, confidence)
    elif n <= _ENUMERATED:
        p = np.mean(_all_products(tuple(np.sort(a)), tuple(np.sort(b))) >= abs(a @ b))
    reach = reach if abs(r) < 1 - 1e-12 else np.nan  # Fisher's z is infinite there
    return _within(r, reach, max(p, 2 / math.factorial(min(n, 100))))


def _widest(
    r: float, error: float, x: np.ndarray, y: np.ndarray, units: np.ndarray, confidence: float
) -> tuple[float, float]:
    """The half-width on Fisher's z and the p-value, by a normal `error` or by the jackknife.

    The jackknife leaves out each unit in turn. It has fewer degrees of freedom the more it hangs
    on a few of them.
    """
    x, y, n = x - x.mean(), y - y.mean(), units.max() + 1
    rest = len(x) - np.bincount(units)
    xy, xx, yy = (
        a @ b - np.bincount(units, a * b) - np.bincount(units, a) * np.bincount(units, b) / rest
        for a, b in ((x, y), (x, x), (y, y))
    )
    if (xx <= 1e-12 * xx.max()).any() or (yy <= 1e-12 * yy.max()).any():
        return np.inf, 1  # one unit holds all the spread
    errors, without = [(stats.norm(), error)], _fisher(xy / np.sqrt(xx * yy))
    if (squares := (without - without.mean()) ** 2).any():
        freedom = 2 * n / max(np.mean(squares**2) / squares.mean() ** 2 - 1, 1)
        errors.append((stats.t(min(freedom, n - 2)), math.sqrt((n - 1) * squares.mean())))
    reach = max(law.ppf(0.5 + confidence / 2) * size for law, size in errors)
    return reach, max(2 * law.sf(abs(_fisher(r)) / size) for law, size in errors)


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
