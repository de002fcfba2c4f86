"""From what the draws of a null get to chance levels and p-values; and prediction limits.

Arrays have the draws on their first axis, and draw 0 is the real one.
"""

import math
from collections.abc import Sequence

import numpy as np

from ncd.stats.constants import FEWEST_STAND_INS, STATISTIC_TIE

LEVEL = 0.05
BAND = (0.025, 0.975)
# With fewer stand-ins, more than 1 healthy group in 40 falls below them all.
FEWEST_DRAWS = 39
# The quantile of a row's draws that sets its scale, and the share within which draws tie.
_TAIL, _SAME_DRAW = 0.99, 1e-3


def p_values(statistics: np.ndarray) -> np.ndarray:
    """The share of draws, the real one included, that do as well as the real one."""
    return (statistics >= statistics[0] * (1 - STATISTIC_TIE)).mean(axis=0)


def arrangements(counts: np.ndarray, strata: np.ndarray | None = None) -> float:
    """The distinct orders of things with so many of each kind, within `strata` of these sizes.

    Its inverse is the smallest p of a permutation test. It is infinite past about 1e300.
    """
    sizes = [counts.sum()] if strata is None else strata
    log = sum(math.lgamma(n + 1) for n in sizes) - sum(math.lgamma(n + 1) for n in counts)
    return float(round(math.exp(log))) if log < 700 else math.inf


def chance_levels(counts: np.ndarray, whole: np.ndarray, exact: bool) -> dict[str, np.ndarray]:
    """The mean and the 95% band of the draws' detector counts.

    `whole` is the real count on all samples. If the draws were scored on fewer, chance keeps the
    share of the real count that it had there.
    """
    random, carried = counts if exact else counts[1:], (whole + 1) / (counts[0] + 1)
    low, high = np.quantile(random, BAND, axis=0) * carried
    return {"chance": random.mean(axis=0) * carried, "chance_low": low, "chance_high": high}


def adjusted_p_values(families: Sequence[np.ndarray], same_unit: bool = False) -> list[np.ndarray]:
    """Westfall and Young's step-down p-values, over the rows of some `draw × row` statistics.

    A row is set against the best of all rows that are no stronger, draw by draw. Unlike Holm's
    method, this needs no more draws for more rows. Families have draws of their own. Where
    all rows have the `same_unit`, as damages do, a larger value counts for more.
    """
    strengths = [(_by_spread if same_unit else _by_tail)(each) for each in families]
    real = np.concatenate([each[0] for each in strengths])
    order = np.argsort(-real, kind="stable")
    levels = real[order] - STATISTIC_TIE * np.abs(real[order])
    ranks = np.split(np.argsort(order), np.cumsum([each.shape[1] for each in families])[:-1])
    unbeaten = np.ones(len(real))
    for each, own in zip(strengths, ranks, strict=True):
        weakest_first = np.argsort(-own)
        best = np.sort(np.maximum.accumulate(each[:, weakest_first], axis=1), axis=0)
        stops = own[weakest_first] + 1
        for column, (start, stop) in enumerate(zip([*stops[1:], 0], stops, strict=False)):
            unbeaten[start:stop] *= np.searchsorted(best[:, column], levels[start:stop]) / len(best)
    adjusted = np.maximum.accumulate(1 - unbeaten).round(12)
    return [
        np.maximum(adjusted[own], p_values(each)) for own, each in zip(ranks, families, strict=True)
    ]


def _by_spread(statistics: np.ndarray) -> np.ndarray:
    """Even out half of the rows' spreads, or one in which nearly nothing happens would lead."""
    sizes = np.sqrt(statistics)
    spread = sizes.std(axis=0)
    varies = spread > STATISTIC_TIE * sizes.max(axis=0, initial=0)
    return (sizes - sizes.mean(axis=0)) / np.sqrt(np.where(varies, spread, np.inf))


def _by_tail(statistics: np.ndarray) -> np.ndarray:
    """Put rows on the scale of their own upper tails, so that no noisy one hides a clean one.

    The draws that tie for a row's top do not set its scale, as they may be the real concept. If
    they are too many for the row to be significant, it takes no part.
    """
    sizes = np.sqrt(statistics)
    top = sizes.max(axis=0, initial=0)
    are_top = sizes >= (1 - _SAME_DRAW) * top
    scale = np.maximum(np.quantile(sizes * ~are_top, _TAIL, axis=0), top / len(sizes))
    return np.asarray(sizes / np.where(are_top.mean(axis=0) <= LEVEL, scale, np.inf))


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's adjusted p-values, which hold however the tests depend on each other. NaN stays."""
    tested = np.flatnonzero(np.isfinite(p_values))
    order = tested[np.argsort(p_values[tested])]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    # Rounded, so that 50 × 0.001 is not above 0.05. A tiny p stays as it is.
    return np.where(adjusted > 1e-6, np.minimum(adjusted, 1).round(12), adjusted)


def benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """The false-discovery rate at which each p-value would be a finding. NaN stays."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()][::-1]
    adjusted = np.full(len(p_values), np.nan)
    ranks = np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / ranks)
    return adjusted


def healthy_range(values: np.ndarray, clusters: int) -> np.ndarray:
    """The median, low and high of `stand-in × ...` values in [0, 1]; NaN where too few are known.

    Order statistics hold for any shape of distribution, but hang on the luck of one or two
    stand-ins. Student's prediction interval (Crawford and Howell's test) is steadier, so the wider
    of the two is taken. It counts no more stand-ins than the `clusters` that they are made of.
    """
    from scipy.special import stdtrit

    known = np.isfinite(values).sum(axis=0)
    enough = known >= FEWEST_STAND_INS
    values, known = np.where(enough, values, 0), np.where(enough, known, len(values))
    ordered, outside = np.sort(values, axis=0), np.maximum((known + 1) // (FEWEST_DRAWS + 1), 1)
    low, high = np.take_along_axis(ordered, np.stack([outside - 1, known - outside]), axis=0)
    mean, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0, ddof=1)
    known = np.minimum(known, clusters)
    half_width = stdtrit(known - 1, BAND[1]) * spread * np.sqrt(1 + 1 / known)
    band = [
        np.nanmedian(values, axis=0),
        np.fmin(low, mean - half_width),
        np.fmax(high, mean + half_width),
    ]
    return np.where(enough, np.clip(band, 0, 1), np.nan)
