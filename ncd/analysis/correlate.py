"""Correlates group measures with outside ratings, as in Table 1 of the 2022 paper."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.checks import as_list, share
from ncd.core.errors import NcdError, NcdWarning, listing, unknown
from ncd.core.names import class_name, folded_name
from ncd.printing.containers import Frame, summarised
from ncd.printing.summaries import of_correlations
from ncd.stats.significance import holm

_STATISTICS = [
    f"{kind}{part}" for kind in ("pearson", "spearman") for part in ("", "_low", "_high", "_p")
]


def correlate(
    comparison: xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series,
    ratings: pd.DataFrame | pd.Series | Mapping[Any, float],
    *,
    measures: Sequence[str] = ("dice", "concept_dice", "anps", "anps_global"),
    confidence: float = 0.95,
    by: pd.Series | Mapping[Any, Any] | None = None,
) -> pd.DataFrame:
    """Correlate per-group measures with ratings.

    Args:
        comparison: The result of `ncd.compare`, one of its variables, or a table of your own
            measures indexed by group.
        ratings: Numbers per group, with a column per rating. The groups' names are in the index,
            or in a column named as `by` was in `compare`. They are matched by name, whatever
            their letter case and leading zeros, and never by row number.
        measures: Which variables of a `compare` result to use.
        confidence: The level of the intervals.
        by: For each group, the independent unit that it belongs to, such as the person behind
            each of several visits. Intervals and p-values then count and resample those units.

    Returns:
        A row per measure, cell (`layer`, `family`, `concept`, `sign`) and rating: the number `n`
        of groups with both values (with `by`, also that of their `units`), then `pearson` and
        `spearman`, each with `_low`, `_high` and `_p`. `pearson_p_adjusted` is corrected for all
        rows. With fewer than four units, or a constant, all are NaN. Pearson's interval allows for
        skewed data, and Spearman's p is exact for up to eight groups.

    Example:
        >>> dice = {"ann": 0.9, "bob": 0.7, "cem": 0.6, "dee": 0.4, "eva": 0.1}
        >>> severity = {"ann": 1, "bob": 2, "cem": 4, "dee": 7, "eva": 8}
        >>> ncd.correlate(dice, severity)["spearman"].round(2).tolist()
        [-1.0]
    """
    confidence = share("confidence", confidence)
    series = list(_measures(comparison, measures))
    groups = series[0][1].index if series else pd.Index([])
    table = ratings_for(groups, ratings, grouped_by(comparison), "The ratings")
    numeric = table.select_dtypes(["number", "bool"]).astype(float)
    if others := [column for column in table if column not in numeric]:
        raise NcdError(f"These ratings are not numbers: {listing(others)}. Convert or drop them.")
    is_rated = numeric.notna().any(axis=1).to_numpy()
    if len(unrated := groups[~is_rated]):
        warnings.warn(f"These groups have no rating: {listing(unrated)}.", NcdWarning, stacklevel=2)
    clusters = np.arange(len(groups))
    if by is not None:
        clusters = _clusters(groups, by, grouped_by(comparison), is_rated)
    rows = [
        {**keys, "rating": rating}
        | _correlations(values.to_numpy(float), rated.to_numpy(), clusters, confidence)
        for keys, values in series
        for rating, rated in numeric.items()
    ]
    keys = list(dict.fromkeys(key for each, _ in series for key in each))
    counts = ["n"] if by is None else ["n", "units"]
    columns = [*keys, "rating", *counts, *_STATISTICS, "pearson_p_adjusted"]
    result = Frame(rows, columns=columns)
    if "sign" in result:
        result["sign"] = result["sign"].astype("Int64")
    result["pearson_p_adjusted"] = holm(result["pearson_p_adjusted"].to_numpy(float))
    result.attrs = {k: v for k, v in getattr(comparison, "attrs", {}).items() if k == "dissection"}
    return summarised(result, of_correlations)


def grouped_by(comparison: Any) -> str:
    """The column by which a comparison, or a part of it, was split."""
    if isinstance(comparison, xr.Dataset | xr.DataArray) and "group" in comparison.coords:
        return str(comparison.attrs.get("by") or comparison["group"].attrs.get("by") or "group")
    return str(getattr(getattr(comparison, "index", None), "name", None) or "group")


def ratings_for(groups: pd.Index, ratings: Any, by: str, what: str) -> pd.DataFrame:
    """A row of ratings for each group, in order, and NaN for a group that has none."""
    if isinstance(ratings, pd.DataFrame):
        named = [column for column in ratings if folded_name(column) == folded_name(by)]
        table = ratings.set_index(named[0]) if named else ratings
    else:
        table = pd.Series(ratings).to_frame(getattr(ratings, "name", None) or "rating")
    same_table = isinstance(ratings, pd.DataFrame | pd.Series) and ratings.index.is_(groups)
    if not (isinstance(ratings, Mapping) or same_table) and _counts_rows(table.index, groups):
        raise NcdError(
            f"{what} are indexed by what may be row numbers. Give them a column {by!r}; or, if the "
            f"index does name the groups, say so with rename_axis({by!r})."
        )
    ours, theirs = ([class_name(name) for name in each] for each in (groups, table.index))
    # Groups such as "e" and "E" are told apart only if both are there.
    if len(set(map(folded_name, ours))) == len(set(ours)):
        ours, theirs = list(map(folded_name, ours)), list(map(folded_name, theirs))
    for names, index, owner in ((ours, groups, "The measures"), (theirs, table.index, what)):
        if (twice := pd.Index(names).duplicated(keep=False)).any():
            repeated = listing(index[twice].unique())
            raise NcdError(f"{owner} have several rows for {repeated}. Average them first.")
    if len(ours) and not set(ours) & set(theirs):
        raise NcdError(
            f"{what} ({listing(table.index, 4)}) name no group ({listing(groups, 4)}). "
            "Index them by the groups' names."
        )
    return table.set_axis(theirs).reindex(ours).set_axis(groups)


def _clusters(groups: pd.Index, by: Any, grouping: str, rated: np.ndarray) -> np.ndarray:
    """A number for each group's cluster. Names that differ in letter case alone are one."""
    if not isinstance(by, pd.Series | Mapping):
        raise NcdError('`by` gives each group\'s unit, as a Series such as table["person"].')
    names = ratings_for(groups, by, grouping, "The units in `by`").iloc[:, 0]
    folded = np.array(["" if pd.isna(name) else folded_name(name) for name in names], object)
    if len(lacking := groups[(folded == "") & rated]):
        raise NcdError(f"`by` names no unit for the groups {listing(lacking)}. Add them to it.")
    return pd.factorize(folded)[0]


def _counts_rows(index: pd.Index, groups: pd.Index) -> bool:
    """Whether an index may be the row numbers of pandas or `read_table`, in any order."""
    if index.dtype.kind != "i" or index.name not in (None, "row") or index.empty:
        return False
    has_every_group = set(map(folded_name, groups)) <= set(map(str, index))
    return index.name == "row" or 0 in index or not (has_every_group or index.min() > len(index))


def _measures(comparison: Any, names: Sequence[str]) -> Iterator[tuple[dict[Any, Any], pd.Series]]:
    if isinstance(comparison, pd.DataFrame):
        yield from (({"measure": name}, values) for name, values in comparison.items())
        return
    if not isinstance(comparison, xr.Dataset | xr.DataArray):
        values = pd.Series(comparison)
        yield {"measure": values.name or 0}, values
        return
    if isinstance(comparison, xr.DataArray):
        arrays = {comparison.name or "measure": comparison}
    else:
        names = as_list(names)
        if missing := [name for name in names if name not in comparison]:
            raise unknown("measure", missing[0], comparison.data_vars)
        arrays = {name: comparison[name] for name in names}
    for name, array in arrays.items():
        if "group" not in array.dims:
            raise NcdError(
                f"The measure {name!r} has no dimension 'group'. Pass a value for each group, as "
                "ncd.compare gives them."
            )
        array = array.transpose(..., "group")
        for place in np.ndindex(array.shape[:-1]):
            keys = {dim: array[dim].values[i] for dim, i in zip(array.dims, place, strict=False)}
            yield {"measure": name, **keys}, pd.Series(array.values[place], array["group"].values)


def _correlations(
    measure: np.ndarray, rating: np.ndarray, clusters: np.ndarray, confidence: float
) -> dict[str, Any]:
    """Pearson's and Spearman's correlation, over the groups that have both values."""
    from ncd.stats import correlation

    known = np.isfinite(measure) & np.isfinite(rating)
    x, y = measure[known], rating[known]
    clusters, distinct = pd.factorize(clusters[known])
    counts = {"n": len(x), "units": len(distinct)}
    if len(distinct) < correlation.FEWEST or np.ptp(x) == 0 or np.ptp(y) == 0:
        return counts
    linear, cautious_p = correlation.pearson(x, y, clusters, confidence)
    ranked = correlation.spearman(x, y, clusters, confidence)
    values = dict(zip(_STATISTICS, [*linear, *ranked], strict=True))
    return {**counts, **values, "pearson_p_adjusted": cautious_p}
