"""A comparison's groups: Dice and ANPS."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.answering.compatibility import require_result
from ncd.core.errors import unknown
from ncd.plot import canvas
from ncd.plot.names import layer_names
from ncd.plot.selection import (
    Names,
    Order,
    cell_names,
    concepts_in,
    largest,
    narrow,
    ordered,
)
from ncd.printing.words import signed

_DICE = {"dice": "Dice", "concept_dice": "Concept Dice"}
_MOST_SERIES = 4
_MOST_POINTS = 160
_MOST_NUMBERS = 12
_BELOW = "\ndot: below the healthy 95% band"


def dice(
    comparison: xr.Dataset,
    *,
    layer: Names = None,
    family: Names = None,
    measure: str = "dice",
    order: Order = None,
    ax: Axes | None = None,
) -> Axes:
    """Each group's Dice with the reference, beside chance and, if there is one, the healthy band.

    More than four layers and families, or more than 160 points in several of them, become a heat
    map whose rows run along the depth, with a dot where a group is below the band. Of several
    families, it has the 80 rows with the most detectors in the reference.

    Args:
        comparison: The result of `ncd.compare`.
        layer: A layer or several. By default, all.
        family: A family or several. By default, all.
        measure: `"dice"` or `"concept_dice"`.
        order: The groups to show, in order; or a rating per group to sort them by.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=480, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> comparison = ncd.compare(found, made.acts, by="group")
        >>> ncd.plot.dice(comparison).get_ylabel()
        'Dice'
    """
    if measure not in _DICE:
        raise unknown("measure", measure, _DICE)
    require_result(comparison, "ncd.compare", "group", measure, f"{measure}_chance")
    data, label = ordered(narrow(comparison, layer=layer, family=family), order)
    cells = product(data["family"].values, data["layer"].values)
    names = cell_names(comparison, (cell[::-1] for cell in cells))
    values, chance, low, high = (
        _rows(data, measure + end, "family", "layer")
        for end in ("", "_chance", "_healthy_low", "_healthy_high")
    )
    if np.isnan(values).all():
        return canvas.nothing(canvas.axes(ax, 7, 2), "No detectors to compare")
    title = f"{_DICE[measure]} with the reference's detectors"
    several, room = data.sizes["family"] > 1, canvas.rows_for(ax)
    if several and len(names) > _MOST_SERIES:
        sizes = np.nan_to_num(_rows(data, "reference_detectors", "family", "layer")).max(axis=1)
        kept = np.flatnonzero(np.isfinite(values).any(axis=1))
        kept = kept[largest(sizes[kept], room)]
        title += canvas.part(len(kept), len(names), "shown")
        names = [names[row] for row in kept]
        values, chance, low, high = (each[kept] for each in (values, chance, low, high))
    if len(names) > _MOST_SERIES or (len(names) > 1 and values.size > _MOST_POINTS):
        ax = _group_map(ax, values, low, data["group"].values, _DICE[measure])
        own, depth = layer_names(comparison["layer"].values)
        if several:
            canvas.name_rows(ax, names)
        else:
            canvas.name_ticks(ax, "y", [own[name] for name in data["layer"].values])
        label += f"\nrows: {depth}" * (depth != "layer")  # too long to stand beside a low map
        return canvas.describe(ax, title + _BELOW * int(np.isfinite(low).any()), label, "layer")

    ax = canvas.axes(ax, float(np.clip(4 + 0.14 * values.size, 7.5, 11)))
    step = 0.7 / len(names)
    entries: list[tuple[str, Artist]] = []
    for row, name in enumerate(names):
        colour, marker = canvas.style(row)
        x = np.arange(values.shape[1]) + step * (row - (len(names) - 1) / 2)
        if np.isfinite(low[row]).any():
            # The edge keeps a band of no height in sight.
            look: dict[str, Any] = {"color": colour, "edgecolor": colour, "alpha": 0.22}
            ax.bar(x, high[row] - low[row], step * 0.85, low[row], gid="band", **look)
        ax.plot(x, chance[row], "x", color=colour, markersize=4, alpha=0.7, gid="chance")
        (points,) = ax.plot(x, values[row], marker, color=colour, markersize=5, gid=measure)
        entries.append((name, points))
    if np.isfinite(low).any():
        entries.append(("healthy 95% band", Patch(color=canvas.GREY, alpha=0.35)))
    canvas.legend(ax, [*entries, ("chance", canvas.key(canvas.GREY, "x", markersize=4))])
    ax.set(xlim=(-0.6, values.shape[1] - 0.4), ylim=(-0.03, 1.03))
    canvas.name_ticks(ax, "x", data["group"].values)
    return canvas.describe(ax, title, label, _DICE[measure])


def anps(
    comparison: xr.Dataset,
    *,
    family: Names = None,
    sign: int | None = None,
    order: Order = None,
    ax: Axes | None = None,
) -> Axes:
    """Signed concepts × groups, as a heat map of local ANPS. Darker is more lost.

    A dot marks a value below the healthy band, if there is one. Grey cells have no value, and
    signed concepts without any are left out. Of more than 80, or than `ax` has room to name, those
    with the lowest values are shown.

    Args:
        comparison: The result of `ncd.compare`.
        family: A family or several. By default, all.
        sign: 1 for detectors of presence only, -1 for those of absence.
        order: The groups to show, in order; or a rating per group to sort them by.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=480, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> comparison = ncd.compare(found, made.acts, by="group")
        >>> ncd.plot.anps(comparison, order={0: 7.5, 1: 2, 2: 9, 3: 4}).get_xlabel()
        'group, by rising rating'
    """
    require_result(comparison, "ncd.compare", "group", "anps")
    data, label = ordered(narrow(comparison, family=family, sign=sign), order)
    data = data.isel(concept=concepts_in(comparison, family))
    names = [signed(*row) for row in product(data["concept"].values, data["sign"].values)]
    values, low = (_rows(data, name, "concept", "sign") for name in ("anps", "anps_healthy_low"))
    kept = np.flatnonzero(np.isfinite(values).any(axis=1))
    if not len(kept):
        return canvas.nothing(canvas.axes(ax, 7, 2), "No detectors to compare")
    total, kept = len(kept), kept[largest(-np.nanmin(values[kept], axis=1), canvas.rows_for(ax))]
    ax = _group_map(ax, values[kept], low[kept], data["group"].values, "ANPS")
    canvas.name_rows(ax, [names[row] for row in kept])
    title = "ANPS: the share of its detectors' response that a concept keeps"
    title += f"\nthe lowest {len(kept)} of {total:,} signed concepts" * (len(kept) < total)
    title += _BELOW * int(np.isfinite(low).any())
    label += "\ngrey: the group's samples give no value" * int(np.isnan(values[kept]).any())
    return canvas.describe(ax, title, label)


def _rows(data: xr.Dataset, name: str, *dims: str) -> np.ndarray:
    """A variable as `cell × group`; all NaN if the comparison lacks it."""
    shape = (data.sizes[dims[0]] * data.sizes[dims[1]], data.sizes["group"])
    if name not in data:
        return np.full(shape, np.nan)
    return data[name].transpose(*dims, "group").values.reshape(shape)


def _group_map(
    ax: Axes | None, values: np.ndarray, low: np.ndarray, names: np.ndarray, label: str
) -> Axes:
    rows, groups = values.shape
    height = canvas.map_height(min(rows, canvas.MOST_ROWS))
    ax = canvas.axes(ax, float(np.clip(4 + 0.55 * groups, 7, 11)), height)
    canvas.heat_map(ax, values, label, colours="YlGnBu_r")
    numbered = groups <= _MOST_NUMBERS and rows <= 32 and ax.bbox.width / ax.figure.dpi > groups / 2
    canvas.dot_cells(ax, values < low, shift=0.36 * numbered)
    if numbered:
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            ink = "white" if value < 0.45 else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink, size="small")
    canvas.name_ticks(ax, "x", names)
    return ax
