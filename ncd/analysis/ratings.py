"""Correlates group measures with outside ratings, as in Table 1 of the 2022 paper."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import permutations
from math import factorial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.checks import share
from ncd.core.errors import NcdError, NcdWarning, listing, unknown
from ncd.core.names import class_name

_FEWEST = 4
_ENUMERATED = 8
_STATISTICS = [
    f"{kind}{part}" for kind in ("pearson", "spearman") for part in ("", "_low", "_high", "_p")
]


def correlate(
    comparison: xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series,
    ratings: pd.DataFrame | pd.Series | Mapping[Any, float],
    *,
    measures: Sequence[str] = ("dice", "concept_dice", "anps", "anps_global"),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Correlate per-group measures with ratings.

    Args:
        comparison: The result of `ncd.compare`, one of its variables, or a table of your own
            measures indexed by group.
        ratings: Numbers indexed by group, a column per rating. Groups are matched by name.
        measures: Which variables of a `compare` result to use.
        confidence: The level of the intervals.

    Returns:
        A row per measure, cell (`layer`, `family`, `concept`, `sign`) and rating: the number `n`
        of groups with both values, then `pearson` and `spearman`, each with `_low`, `_high` and
        `_p`. Intervals come from Fisher's z, with Bonett and Wright's variance for Spearman.
        Spearman's p is exact for up to eight groups. With fewer than four groups, or a constant,
        all are NaN.
    """
    confidence = share("confidence", confidence)
    by = comparison.attrs.get("by") if isinstance(comparison, xr.Dataset) else None
    if isinstance(ratings, pd.DataFrame) and by in ratings.columns:
        ratings = ratings.set_index(by)
    if not isinstance(ratings, pd.DataFrame):
        ratings = pd.Series(ratings).to_frame(getattr(ratings, "name", None) or "rating")
    table = _by_name(ratings, "The ratings")
    numeric = table.select_dtypes(["number", "bool"]).astype(float)
    if others := [column for column in table if column not in numeric]:
        raise NcdError(f"These ratings are not numbers: {listing(others)}. Convert or drop them.")
    series = [
        (keys, _by_name(values, "The measures")) for keys, values in _measures(comparison, measures)
    ]
    groups = series[0][1].index if series else pd.Index([])
    if unrated := [name for name in groups if name not in numeric.index]:
        if len(unrated) == len(groups):
            raise NcdError(
                f"No group ({listing(groups, 4)}) is in the ratings' index "
                f"({listing(numeric.index, 4)}). Index the ratings by the groups' names."
            )
        warnings.warn(f"These groups have no rating: {listing(unrated)}.", NcdWarning, stacklevel=2)
    numeric = numeric.reindex(groups)
    rows = [
        {
            **keys,
            "rating": rating,
            **_both(values.to_numpy(float), numeric[rating].to_numpy(), confidence),
        }
        for keys, values in series
        for rating in numeric
    ]
    keys = list(dict.fromkeys(key for each, _ in series for key in each))
    result = pd.DataFrame(rows, columns=[*keys, "rating", "n", *_STATISTICS])
    return result.astype({"sign": "Int64"}) if "sign" in result else result


def _measures(comparison: Any, names: Sequence[str]) -> Iterator[tuple[dict[Any, Any], pd.Series]]:
    if not isinstance(comparison, xr.Dataset | xr.DataArray):
        comparison = comparison if isinstance(comparison, pd.DataFrame) else pd.Series(comparison)
        for name, values in pd.DataFrame(comparison).items():
            yield {"measure": name}, values
        return
    if isinstance(comparison, xr.DataArray):
        arrays = {comparison.name or "measure": comparison}
    else:
        names = [names] if isinstance(names, str) else names
        if missing := [name for name in names if name not in comparison]:
            raise unknown("measure", missing[0], comparison.data_vars)
        arrays = {name: comparison[name] for name in names}
    for name, array in arrays.items():
        if "group" not in array.dims:
            raise NcdError(f"The measure {name!r} has no dimension 'group'.")
        array = array.transpose(..., "group")
        for place in np.ndindex(array.shape[:-1]):
            keys = {dim: array[dim].values[i] for dim, i in zip(array.dims, place, strict=False)}
            yield {"measure": name, **keys}, pd.Series(array.values[place], array["group"].values)


def _by_name(table: Any, what: str) -> Any:
    named = table.set_axis([class_name(group) for group in table.index])
    if named.index.has_duplicates:
        twice = named.index[named.index.duplicated()].unique()
        raise NcdError(f"{what} have several rows for {listing(twice)}. Average them first.")
    return named


def _both(measure: np.ndarray, rating: np.ndarray, confidence: float) -> dict[str, float]:
    from scipy import stats

    known = np.isfinite(measure) & np.isfinite(rating)
    x, y, n = measure[known], rating[known], int(known.sum())
    if n < _FEWEST or np.ptp(x) == 0 or np.ptp(y) == 0:
        return {"n": n}
    values = []
    for ranked, test in enumerate((stats.pearsonr, stats.spearmanr)):
        r, p_value = test(x, y)
        error = stats.norm.ppf(0.5 + confidence / 2) * np.sqrt((1 + ranked * r**2 / 2) / (n - 3))
        z = np.arctanh(np.clip(r, -1 + 1e-15, 1 - 1e-15))
        if ranked:
            p_value = (
                _exact_spearman_p(x, y)
                if n <= _ENUMERATED
                else max(p_value, 2 / factorial(min(n, 100)))
            )
            error = error if abs(r) < 1 - 1e-12 else np.nan  # Fisher's z is infinite there
        values += [r, np.tanh(z - error), np.tanh(z + error), p_value]
    return {"n": n, **dict(zip(_STATISTICS, values, strict=True))}


def _exact_spearman_p(x: np.ndarray, y: np.ndarray) -> float:
    a, b = (pd.Series(values).rank().to_numpy() - (len(x) + 1) / 2 for values in (x, y))
    return float((np.abs(a[_orders(len(x))] @ b) >= abs(a @ b)).mean())


@cache
def _orders(count: int) -> np.ndarray:
    return np.array(list(permutations(range(count))))
