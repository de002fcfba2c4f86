"""What neurons do on each class: one neuron's histograms, and many neurons' medians."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core.checks import whole_number
from ncd.plot import canvas
from ncd.plot.selection import Names, detectors_in, pick, sides

_MOST_OUTLINES = 60
_MOST_ROWS = 2000
_SIDES = (("present", canvas.PRESENT), ("absent", canvas.ABSENT), ("not applicable", canvas.GREY))


def neuron(
    found: Dissection, layer: str, unit: int, *, concept: str | None = None, ax: Axes | None = None
) -> Axes:
    """A neuron's histogram and median per class (the 2022 paper's Fig. 1), by side of a concept.

    Each histogram is scaled to its own fullest bin. Past 60 classes they become shaded strips.
    If the dissection kept no histograms, the medians are drawn alone.

    Args:
        found: The dissection.
        layer: The neuron's layer.
        unit: Its index in the layer.
        concept: The concept whose sides to mark. By default, the neuron's top one.
        ax: Where to draw.
    """
    require_dissection(found)
    (layer,) = pick("layer", [layer], found.layers)
    run = found.layers[layer]
    index = run.start + whole_number("unit", unit, 0, run.stop - run.start - 1)
    scores = found.scores.isel(neuron=index).to_series()
    wanted = scores.abs().idxmax() if concept is None else concept
    (concept,) = pick("concept", [wanted], scores.index)
    profile, cells = found.profile.isel(neuron=index), sides(found)[concept]
    side = cells.map({1: 0, 0: 1}).fillna(2).to_numpy(int)
    order = np.lexsort((-profile["medians"].values[cells.index], side))
    profile, side = profile.isel(label=cells.index[order]), side[order]
    middles, x = profile["medians"].values, np.arange(len(side))
    colours = to_rgba_array([colour for _, colour in _SIDES])[side]

    ax = canvas.axes(ax, float(np.clip(3.5 + 0.22 * len(x), 7.5, 11)), 3.8)
    if "histograms" in profile:
        _histograms(ax, profile["histograms"].values, colours)
    size = 14 if len(x) <= _MOST_OUTLINES else 2
    dots = canvas.INK if "histograms" in profile else colours
    ax.scatter(x, middles, size, dots, linewidths=0, zorder=3, clip_on=False, gid="medians")
    entries: list[tuple[str, Artist]] = []
    for place, (name, colour) in enumerate(_SIDES):
        if len(own := x[side == place]):
            entries.append((name, Patch(color=colour)))
            if place < 2:
                span = [own[0] - 0.5, own[-1] + 0.5]
                level = [middles[own].mean()] * 2
                ax.plot(span, level, "--", color=canvas.INK, linewidth=1, gid=name)
    entries.append(("class median", canvas.key(marker="o", markersize=3.5)))
    entries.append(("mean of a side", canvas.key(line="--", linewidth=1)))
    canvas.legend(ax, entries)
    ax.set(xlim=(-0.6, len(x) - 0.4), ylim=(min(0, middles.min()), max(1, middles.max())))
    canvas.name_ticks(ax, "x", profile["label"].values)
    score = (
        "not scored"
        if np.isnan(scores[concept])
        else f"score {scores[concept]:+.2f}".replace("-", "−")
    )
    title = f"Layer {canvas.short(layer)}, unit {unit}: {canvas.short(concept)}, {score}"
    title += " (dead)" * bool(profile["dead"])
    return canvas.describe(ax, title, "class", "normalised activation")


def _histograms(ax: Axes, counts: np.ndarray, colours: np.ndarray) -> None:
    """Draw `class × bin` counts, each class mirrored about its own place."""
    heights = counts / np.maximum(counts.max(axis=1, keepdims=True), 1)
    classes, bins = counts.shape
    if classes > _MOST_OUTLINES:
        pixels = np.tile(colours, (bins, 1, 1))
        pixels[..., 3] = heights.T
        ax.imshow(pixels, origin="lower", extent=(-0.5, classes - 0.5, 0, 1), aspect="auto")
        return
    y = np.linspace(0, 1, bins + 1).repeat(2)[1:-1]
    outlines = [
        np.column_stack([np.r_[place + half, place - half[::-1]], np.r_[y, y[::-1]]])
        for place, half in enumerate(0.45 * heights.repeat(2, axis=1))
    ]
    ax.add_collection(
        PolyCollection(outlines, facecolors=colours, linewidths=0, alpha=0.8, gid="histograms")
    )


def medians(
    found: Dissection, *, layer: Names = None, family: Names = None, ax: Axes | None = None
) -> Axes:
    """Detectors × classes, as a heat map of medians.

    Rows are grouped by concept and sign, strongest first, and are taller in small groups. Classes
    with the same concepts stand together. Of more than 2,000 detectors, evenly spaced rows are
    shown.

    Args:
        found: The dissection.
        layer: A layer or several. By default, all.
        family: A family or several, on whose classes to draw. By default, all.
        ax: Where to draw.
    """
    require_dissection(found)
    table = detectors_in(found, layer, family)
    if table.empty:
        return canvas.nothing(canvas.axes(ax, 7, 2), "No detectors")
    table = table.assign(strength=table["score"].abs()).sort_values(
        ["family", "concept", "sign", "strength"], ascending=[True, True, False, False]
    )
    rows = table.iloc[canvas.spread(len(table), _MOST_ROWS)]
    cells = sides(found)[list(rows["concept"].unique())].dropna(how="all")
    classes = cells.sort_values(list(cells.columns), ascending=False, kind="stable").index

    blocks = rows.groupby(["concept", "sign"], sort=False).size()
    sizes = blocks.to_numpy()
    # A small block's rows are drawn taller, so that there is room for its name.
    stretch = np.ceil(0.7 * sizes.mean() / sizes).astype(int)
    neurons = rows["neuron"].to_numpy().repeat(stretch.repeat(sizes))
    values = found.profile["medians"].values[np.ix_(neurons, classes.to_numpy())]
    ends = (sizes * stretch).cumsum() - 0.5
    width = float(np.clip(4 + 0.18 * len(classes), 7, 11))
    ax = canvas.axes(ax, width, float(np.clip(1.5 + 0.33 * len(blocks), 4, 9)))
    canvas.heat_map(ax, values, "median of the normalised activation")
    if len(blocks) <= _MOST_OUTLINES:
        ax.hlines(ends[:-1], -0.5, len(classes) - 0.5, "white", linewidth=1)
    canvas.name_ticks(ax, "x", found.profile["label"].values[classes])
    totals = table.groupby(["concept", "sign"]).size()
    names = [f"{canvas.signed(*block)} ({totals[block]:,})" for block in blocks.index]
    canvas.name_ticks(ax, "y", names, ends - sizes * stretch / 2)
    layers = rows["layer"].unique()
    where = f"layer {canvas.short(layers[0])}" if len(layers) == 1 else f"{len(layers)} layers"
    title = f"Detectors in {where}, one per row" + canvas.part(len(rows), len(table), "shown")
    return canvas.describe(ax, title, "class")
