"""Detector counts beside chance."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core.errors import unknown
from ncd.plot import canvas
from ncd.plot.names import layer_names
from ncd.plot.selection import Names, detectors_in, is_annotated, is_signed, narrow

_MOST_ROWS = 40
_MOST_COLUMNS = 6


def detectors(
    found: Dissection,
    *,
    layer: Names = None,
    family: Names = None,
    by: str = "concept",
    ax: Axes | None = None,
) -> Axes:
    """Detectors per layer and concept, beside the 95% band of random concepts.

    One layer gives the sorted counts of the 2022 paper's Fig. 2. Up to six are columns of bars on
    one scale. More are a heat map along the depth, with a dot where a count is above its band. Of
    more than 40 concepts, those with the most detectors are shown.

    Args:
        found: The dissection.
        layer: A layer or several. By default, all.
        family: A family or several. By default, all.
        by: `"concept"`, or `"family"` for each family's total.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.plot.detectors(found).get_title()
        'Detectors per concept in layer layer0'
    """
    require_dissection(found)
    if by not in ("concept", "family"):
        raise unknown("way to count", by, ("concept", "family"))
    evidence = narrow(found.evidence, layer=layer, family=family)
    table, layers = detectors_in(found, layer, family), list(evidence["layer"].values)
    families = evidence["family"].values
    owners = (
        found.scores["family"].to_series() if by == "concept" else pd.Series(families, families)
    )
    rows = owners[owners.isin(families)].to_frame("family").sort_index()
    rows["total"] = table[by].value_counts().reindex(rows.index, fill_value=0)
    top = rows.sort_values("total", ascending=False, kind="stable")
    top = top.head(canvas.rows_for(ax, _MOST_ROWS))
    if is_annotated(found) and len(top) < len(rows) and top["total"].any():
        top = top[top["total"] > 0]
    grouped = len(layers) > 1 and (by == "family" or not top["family"].is_unique)
    names = list((top.sort_values("family", kind="stable") if grouped else top).index)

    cells = pd.MultiIndex.from_product([names, layers])
    presence, absence = (
        own.groupby([by, "layer"]).size().reindex(cells, fill_value=0).to_numpy()
        for own in (table[table["sign"] > 0], table[table["sign"] < 0])
    )
    counts = np.reshape([presence, absence], (2, len(names), len(layers)))
    prefix = "concept_" if by == "concept" else ""
    chance = np.array(
        [
            evidence[f"{prefix}chance{end}"].sel({by: names}).transpose(by, "layer").values
            for end in ("", "_low", "_high")
        ]
    )
    title = f"Detectors per {by}" + canvas.part(len(names), len(rows), "shown")
    own, depth = layer_names(found.layers)
    layers = [own[name] for name in layers]
    slant = 0.05 * max(map(len, layers)) * (len(layers) > 1)  # inches for slanted names
    if len(layers) > _MOST_COLUMNS:
        ax = canvas.axes(ax, 9, canvas.map_height(len(names)) + slant)
        total = counts.sum(axis=0)
        canvas.heat_map(ax, total, "detectors", colours="Blues", top=max(total.max(), 1))
        canvas.dot_cells(ax, total > chance[2])
        canvas.name_ticks(ax, "x", layers)
        tested = "\ndot: above the 95% band of random concepts" * int(np.isfinite(chance).any())
        canvas.describe(ax, title + tested, depth)
    else:
        ax = canvas.axes(
            ax, max(7.5, 4.2 + 1.2 * len(layers)), max(2.2, 1.3 + 0.3 * len(names)) + slant
        )
        width = _bars(ax, counts, chance, layers, is_signed(found))
        if len(layers) == 1:
            canvas.describe(ax, f"{title} in layer {layers[0]}", "detectors")
        else:
            span = f"{width:.1f}" if width < 10 else f"{width:,.0f}"
            canvas.describe(ax, title, f"{depth}\neach column spans 0 to {span} detectors")
    canvas.name_rows(ax, names)
    return ax


def _bars(
    ax: Axes, counts: np.ndarray, chance: np.ndarray, layers: list[str], signed: bool
) -> float:
    """Draw a column of bars per layer, and return how many detectors one spans.

    `counts` is side × row × layer, and `chance` is level × the same.
    """
    total = counts.sum(axis=0)
    reach = np.fmax(total, chance[2])
    column = max(reach.max(), 1) * (1.1 + 0.06 * len(layers))
    rows, lefts = np.indices(total.shape).astype(float)
    lefts *= column
    y, x = rows.ravel(), lefts.ravel()
    ax.barh(y - 0.1, counts[0].ravel(), 0.52, x, color=canvas.PRESENT, gid="presence")
    ax.barh(
        y - 0.1, counts[1].ravel(), 0.52, x + counts[0].ravel(), color=canvas.ABSENT, gid="absence"
    )
    for row, end, count in zip(y, x + total.ravel(), total.ravel(), strict=True):
        ax.text(end + column * 0.015, row - 0.08, f"{count:,}", va="center", fontsize="small")
    entries = [("presence", Patch(color=canvas.PRESENT)), ("absence", Patch(color=canvas.ABSENT))]
    if not signed:
        entries = [("detectors", Patch(color=canvas.PRESENT))]
    keys = []
    if np.isfinite(chance).any():
        mean, low, high = (x + level.ravel() for level in chance)
        ax.hlines(y + 0.3, low, high, canvas.GREY, linewidth=2, gid="band")
        ax.plot(mean, y + 0.3, "o", color=canvas.INK, markersize=3, gid="chance")
        keys = [
            ("chance: mean", canvas.key(marker="o", markersize=3)),
            ("chance: 95% band", canvas.key(canvas.GREY, line="-", linewidth=2)),
        ]
    canvas.legend(ax, [*entries, *keys])
    ax.set(xlim=(0, column * len(layers)), ylim=(len(total) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    if len(layers) == 1:
        ax.xaxis.set_major_locator(canvas.whole_numbers())
        return float(column)
    ax.vlines(lefts[0, 1:], -0.6, len(total) - 0.4, canvas.GREY, linewidth=0.8)
    canvas.name_ticks(ax, "x", layers, lefts[0] + column / 2)
    ax.tick_params(axis="x", length=0)
    return float(column)
