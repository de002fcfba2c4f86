"""A per-group measure against a rating."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ncd.analysis.correlate import correlate, grouped_by
from ncd.plot import canvas
from ncd.plot.names import short
from ncd.plot.selection import by_group


def ratings(
    measure: xr.DataArray | pd.Series | Mapping[Any, float],
    ratings: pd.Series | Mapping[Any, float],
    *,
    identity: bool = False,
    annotate: bool = False,
    by: pd.Series | Mapping[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A point per group, with the least-squares line, Pearson's r and its 95% interval.

    Args:
        measure: One number per group, such as `comparison["dice"].sel(layer=..., family=...)`.
        ratings: One number per group. Groups are matched by name.
        identity: Draw the line y = x in place of the fit, for a measure that predicts the rating.
        annotate: Write each group's name beside its point.
        by: Each group's independent unit, which the interval counts, as in `ncd.correlate`.
        ax: Where to draw.

    Example:
        >>> dice = {"Ann": 0.9, "Bo": 0.7, "Cy": 0.6, "Di": 0.3, "Ed": 0.2}
        >>> severity = {"Ann": 1, "Bo": 2, "Cy": 5, "Di": 6, "Ed": 9}
        >>> ncd.plot.ratings(dice, severity).get_title()[:9]
        'r = −0.95'
    """
    values = by_group(measure, "`measure`")
    rated = by_group(ratings, "`ratings`", values.index, grouped_by(measure))
    pairs = pd.DataFrame({"x": rated, "y": values}).rename_axis("group")
    result = correlate(pairs["y"], pairs["x"], by=by).iloc[0]
    pairs = pairs.loc[np.isfinite(pairs.to_numpy()).all(axis=1)]
    x, y = pairs["x"].to_numpy(), pairs["y"].to_numpy()
    ax = canvas.axes(ax, 5.2, 4.4)
    if pairs.empty:
        return canvas.nothing(ax, "No group has both values")
    ax.scatter(x, y, 26, canvas.PRESENT, edgecolors="white", linewidths=0.5, zorder=3, gid="groups")
    if annotate:
        for name, *point in pairs.itertuples():
            look = {"textcoords": "offset points", "fontsize": "x-small", **canvas.plain()}
            ax.annotate(short(name), tuple(point), (4, 3), **look)
    if identity:
        ends = np.array([min(x.min(), y.min()), max(x.max(), y.max())])
        ax.plot(ends, ends, "--", color=canvas.GREY, linewidth=1, gid="identity")
    elif np.isfinite(result["pearson"]):
        ends = np.array([x.min(), x.max()])
        ax.plot(ends, np.polynomial.Polynomial.fit(x, y, 1)(ends), color=canvas.GREY, gid="fit")
    title = "r is undefined"
    if np.isfinite(result["pearson"]):
        title = "r = {pearson:.2f} (95% CI {pearson_low:.2f} to {pearson_high:.2f})".format(
            **result
        )
    return canvas.describe(
        ax,
        f"{title}, n = {result['n']}".replace("-", "−"),
        short(rated.name or "rating"),
        short(values.name or "measure"),
    )
