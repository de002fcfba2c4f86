"""Detector counts as lines: against the threshold, and over checkpoints."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.answering.compatibility import require_result
from ncd.core.errors import unknown
from ncd.plot import canvas
from ncd.plot.names import fitted
from ncd.plot.selection import (
    Names,
    cell_names,
    concepts_in,
    is_annotated,
    largest,
    narrow,
)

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

    For annotations, a line counts all neurons past the threshold, whatever their rate of false
    discoveries.

    Args:
        found: The dissection.
        layer: A layer or several. By default all, or evenly spaced ones if there are many.
        family: A family or several. By default all, or the seven with the most detectors.
        values: The thresholds to count at, as for `Dissection.threshold_curve`.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.plot.thresholds(found, values=[0.1, 0.25, 0.5]).get_ylabel()
        'detectors'
    """
    require_dissection(found)
    evidence = narrow(found.evidence, layer=layer, family=family)
    curve, counts = found.threshold_curve(values), found.summary().set_index(["layer", "family"])
    sizes = counts["detectors"].to_xarray()
    cells, left_out = _some_cells(sizes.sel(layer=evidence["layer"], family=evidence["family"]))
    ax = canvas.axes(ax, 7.5)
    entries: list[tuple[str, Artist]] = []
    labels = cell_names(found.evidence, cells)
    for (name, kind), label, colour in zip(cells, labels, canvas.COLOURS, strict=False):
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
        entries.append((label, line))
    if any(np.isfinite(curve["chance"].loc[cell]).any() for cell in cells):
        entries.append(("chance: mean", canvas.key(canvas.GREY, line="--")))
        if len(cells) <= 4:
            entries.append(("chance: 95% band", Patch(color=canvas.FAINT)))
    if any(np.isfinite(evidence["threshold"].loc[cell]) for cell in cells):
        entries.append(("threshold in use", canvas.key(canvas.GREY, "o")))
    canvas.legend(ax, entries)
    _count_axis(ax)
    ax.margins(x=0)
    title, counted = "Detectors against the threshold", "detectors"
    if is_annotated(found):
        title, counted = "Neurons past the threshold", "neurons"
        # All neurons pass near 0, which would flatten the few that matter.
        ax.set_yscale("symlog", linthresh=1, linscale=0.4)
        ax.set_ylim(0, 1.3 * ax.get_ylim()[1])
        ax.yaxis.set_major_formatter("{x:,.0f}")
    return canvas.describe(ax, title + left_out, "threshold on |score|", counted)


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

    Example:
        >>> runs = {step: ncd.testing.simulate(samples=240, strength=step) for step in (1, 6)}
        >>> found = {step: ncd.dissect(run.acts, run.concepts) for step, run in runs.items()}
        >>> ncd.plot.track(ncd.track(found)).get_title()
        'Detectors over runs'
    """
    require_result(tracked, "ncd.track", "run", "detectors", "concept_detectors")
    if by not in ("concept", "family"):
        raise unknown("way to count", by, ("concept", "family"))
    data = narrow(tracked, layer=layer, family=family)
    numbered = data["run"].dtype.kind in "iuf"
    data = data.sortby("run") if numbered else data
    if by == "family":
        cells, left_out = _some_cells(data["detectors"].sum("run"))
        lines = [
            (label, *(data[v].loc[:, *cell] for v in ("detectors", "chance")))
            for cell, label in zip(cells, cell_names(tracked, cells), strict=True)
        ]
    else:
        real, chance = (
            data[name].sum("layer", skipna=False)
            for name in ("concept_detectors", "concept_chance")
        )
        totals = real.sum("run").to_series()[concepts_in(tracked, family)]
        top = totals.sort_values(ascending=False, kind="stable").index[:_MOST_CONCEPTS]
        lines = [
            (label, real.sel(concept=c), chance.sel(concept=c))
            for c, label in zip(top, fitted(top), strict=True)
        ]
        left_out = canvas.part(len(top), len(totals), "concepts")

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


def _some_cells(counts: xr.DataArray) -> tuple[list[tuple[str, str]], str]:
    """As many layers and families as there are colours, and what a title says of the rest."""
    layers, families = counts["layer"].values, counts["family"].values
    sizes = counts.transpose("layer", "family").values
    kept = largest(sizes.sum(axis=0), len(canvas.COLOURS))
    left_out = canvas.part(len(kept), len(families), "families")
    if len(canvas.COLOURS) // len(kept) == 1 and len(layers) > 1:
        cells = zip(layers[sizes[:, kept].argmax(axis=0)], families[kept], strict=True)
        return list(cells), left_out + "\neach family in its layer with the most detectors"
    some = layers[::-1][canvas.spread(len(layers), len(canvas.COLOURS) // len(kept))][::-1]
    left_out = canvas.part(len(some), len(layers), "layers") + left_out
    return list(product(some, families[kept])), left_out


def _count_axis(ax: Axes) -> None:
    ax.set_ylim(0, max(ax.get_ylim()[1], 1))
    ax.yaxis.set_major_locator(canvas.whole_numbers())
