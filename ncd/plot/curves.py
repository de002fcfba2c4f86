"""Detector counts as lines: against the threshold, and over checkpoints."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.concepts.grid import family_of
from ncd.core.errors import unknown
from ncd.plot import canvas
from ncd.plot.selection import Names, cell_name, narrow, require_result

_MOST_CONCEPTS = 14


def thresholds(
    found: Dissection,
    *,
    layer: Names = None,
    family: Names = None,
    values: Sequence[float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Detector counts against the threshold, beside chance. A dot marks the threshold in use.

    Args:
        found: The dissection.
        layer: A layer or several. By default all, or evenly spaced ones if there are many.
        family: A family or several. By default, all.
        values: The thresholds to count at, as for `Dissection.threshold_curve`.
        ax: Where to draw.
    """
    require_dissection(found)
    evidence = narrow(found.evidence, layer=layer, family=family)
    cells, left_out = _some_cells(evidence)
    curve, counts = found.threshold_curve(values), found.summary().set_index(["layer", "family"])
    ax = canvas.axes(ax, 7.5)
    entries: list[tuple[str, Artist]] = []
    for (name, kind), colour in zip(cells, canvas.COLOURS, strict=False):
        own, x = curve.sel(layer=name, family=kind), curve["threshold"].values
        (line,) = ax.plot(x, own["detectors"], color=colour, gid="detectors")
        ax.plot(x, own["chance"], "--", color=colour, linewidth=1, gid="chance")
        if len(cells) <= 4:
            low, high = own["chance_low"], own["chance_high"]
            ax.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0, gid="band")
        used = float(evidence["threshold"].sel(layer=name, family=kind))
        if np.isfinite(used):
            count = counts["detectors"][name, kind]
            ax.plot(used, count, "o", color=colour, markeredgecolor="white", zorder=3, gid="used")
        entries.append((cell_name(found.evidence, name, kind), line))
    entries.append(("chance: mean", canvas.key(canvas.GREY, line="--")))
    if len(cells) <= 4:
        entries.append(("chance: 95% band", Patch(color=canvas.FAINT)))
    if np.isfinite(evidence["threshold"]).any():
        entries.append(("threshold in use", canvas.key(canvas.GREY, "o")))
    canvas.legend(ax, entries)
    _count_axis(ax)
    ax.margins(x=0)
    title = "Detectors against the threshold" + left_out
    return canvas.describe(ax, title, "threshold on |score|", "detectors")


def track(
    tracked: xr.Dataset,
    *,
    layer: Names = None,
    family: Names = None,
    by: str = "family",
    ax: Axes | None = None,
) -> Axes:
    """Detector counts over checkpoints, beside chance. Numbered runs are placed by their number.

    Args:
        tracked: The result of `ncd.track`.
        layer: A layer or several. By default all, or evenly spaced ones if there are many.
        family: A family or several. By default, all.
        by: `"family"` for a line per layer and family, or `"concept"` for a line per concept,
            summed over the layers.
        ax: Where to draw.
    """
    require_result(tracked, "ncd.track", "run", "detectors", "concept_detectors")
    if by not in ("concept", "family"):
        raise unknown("way to count", by, ("concept", "family"))
    data = narrow(tracked, layer=layer, family=family)
    numbered = data["run"].dtype.kind in "iuf"
    data = data.sortby("run") if numbered else data
    if by == "family":
        cells, left_out = _some_cells(data)
        lines = [
            (cell_name(tracked, *cell), *(data[v].loc[:, *cell] for v in ("detectors", "chance")))
            for cell in cells
        ]
    else:
        real, chance = (
            data[name].sum("layer", skipna=False)
            for name in ("concept_detectors", "concept_chance")
        )
        names = [c for c in data["concept"].values if family_of(c) in data["family"].values]
        top = sorted(names, key=lambda name: -float(real.sel(concept=name).sum()))[:_MOST_CONCEPTS]
        lines = [(canvas.short(c), real.sel(concept=c), chance.sel(concept=c)) for c in top]
        left_out = canvas.part(len(top), len(names), "concepts")

    ax = canvas.axes(ax, 7.5)
    x = data["run"].values if numbered else np.arange(data.sizes["run"])
    entries: list[tuple[str, Artist]] = []
    for index, (name, count, expected) in enumerate(lines):
        colour, marker = canvas.style(index)
        (line,) = ax.plot(x, count, color=colour, marker=marker, markersize=4, gid="detectors")
        ax.plot(x, expected, "--", color=colour, linewidth=1, alpha=0.7, gid="chance")
        entries.append((name, line))
    if np.isfinite(data["chance"]).any():
        entries.append(("chance: mean", canvas.key(canvas.GREY, line="--")))
    canvas.legend(ax, entries)
    _count_axis(ax)
    if not numbered:
        canvas.name_ticks(ax, "x", data["run"].values)
    elif x.dtype.kind != "f":
        ax.xaxis.set_major_locator(canvas.whole_numbers())
    return canvas.describe(ax, "Detectors over runs" + left_out, "run", "detectors")


def _some_cells(data: xr.Dataset) -> tuple[list[tuple[str, str]], str]:
    """As many layers and families as there are colours, and what a title says of the rest."""
    layers, families = data["layer"].values, data["family"].values
    kinds = families[: len(canvas.COLOURS)]
    # Counted from the end, so that a single layer is the last one.
    some = layers[::-1][canvas.spread(len(layers), len(canvas.COLOURS) // len(kinds))][::-1]
    left_out = canvas.part(len(some), len(layers), "layers")
    return list(product(some, kinds)), left_out + canvas.part(len(kinds), len(families), "families")


def _count_axis(ax: Axes) -> None:
    ax.set_ylim(0, max(ax.get_ylim()[1], 1))
    ax.yaxis.set_major_locator(canvas.whole_numbers())
