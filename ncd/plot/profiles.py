"""What neurons do on each class or annotation: one neuron in detail, and many as a heat map."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core.checks import whole_number
from ncd.core.errors import NcdError
from ncd.plot import annotated, canvas
from ncd.plot.names import short
from ncd.plot.selection import (
    Names,
    detectors_in,
    is_annotated,
    is_signed,
    largest,
    layer_name,
    pick,
    sides,
)
from ncd.plot.values import ConceptValues
from ncd.printing.words import signed
from ncd.store.activations import Activations

_MOST_OUTLINES = 60
_MOST_ROWS = 2000
_MOST_CONCEPTS = 40
_SIDES = (("present", canvas.PRESENT), ("absent", canvas.ABSENT), ("not applicable", canvas.GREY))


def neuron(
    found: Dissection,
    layer: str,
    unit: int,
    *,
    concept: str | None = None,
    acts: Activations | None = None,
    annotations: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A neuron's histogram and median per class (the 2022 paper's Fig. 1), by side of a concept.

    Each histogram is scaled to its own fullest bin. Past 60 classes they become shaded strips.
    If the dissection kept no histograms, the medians are drawn alone.

    For annotations, it draws the neuron's twelve strongest concepts, each with its threshold.

    Args:
        found: The dissection.
        layer: The neuron's layer.
        unit: Its index in the layer.
        concept: The concept whose sides to mark. By default, the neuron's top one.
        acts: For annotations, a recording of the model. The plot then shows the neuron's
            activations there, on each side of the concept or against its values.
        annotations: Those of `acts`, as for `ncd.compare`.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.plot.neuron(found, "layer0", 3, concept="concept0").get_xlabel()
        'class'
    """
    require_dissection(found)
    (layer,) = pick("layer", [layer], found.layers)
    run = found.layers[layer]
    index = run.start + whole_number("unit", unit, 0, run.stop - run.start - 1)
    scores = found.scores.isel(neuron=index).to_series()
    wanted = scores.abs().idxmax() if concept is None else concept
    (concept,) = pick("concept", [wanted], scores.index)
    score = (
        "not scored"
        if np.isnan(scores[concept])
        else f"score {scores[concept]:+.2f}".replace("-", "−")
    )
    where = f"Layer {layer_name(found, layer)}, unit {unit}"
    dead = " (dead)" * bool(found.profile["dead"][index])
    title = f"{where}: {short(concept)}, {score}{dead}"
    if acts is not None and is_annotated(found):
        values = ConceptValues(found, acts, annotations)
        return annotated.activations(ax, found, layer, unit, concept, title, values)
    if acts is not None or annotations is not None:
        raise NcdError(
            "`acts` is only for a dissection of annotations, and `annotations` needs `acts` beside "
            "it. Leave them out to draw what the dissection itself holds."
        )
    if is_annotated(found):
        return annotated.strongest_concepts(ax, found, layer, unit, concept, where + dead)
    return _by_class(ax, found, index, concept, title)


def _by_class(ax: Axes | None, found: Dissection, index: int, concept: str, title: str) -> Axes:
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

    Rows are grouped by concept and sign, strongest first, and every group is as tall. Classes with
    the same concepts stand together. Of more than 80 groups, or than `ax` has room to name, the
    largest are shown. They share 2,000 rows, for which a large group's are evenly spaced.

    For annotations, it is detectors × concepts, as a heat map of scores. Of more than 40 concepts,
    it has those with the most detectors, and then those on which these neurons score highest.

    Args:
        found: The dissection.
        layer: A layer or several. By default, all.
        family: A family or several, on whose classes to draw. By default, all.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.plot.medians(found).get_title()
        'Detectors in layer layer0, one per row'
    """
    require_dissection(found)
    table = detectors_in(found, layer, family)
    if table.empty:
        return canvas.nothing(canvas.axes(ax, 7, 2), "No detectors")
    table = table.assign(strength=table["score"].abs()).sort_values(
        ["family", "concept", "sign", "strength"], ascending=[True, True, False, False]
    )
    rows, look = table, dict[str, Any]()
    if is_annotated(found):
        sizes = table["concept"].value_counts()
        rows = table[table["concept"].isin(sizes.index[:_MOST_CONCEPTS])]
    blocks = [own for _, own in rows.groupby(["concept", "sign"], sort=False)]
    blocks = [blocks[k] for k in largest(np.array(list(map(len, blocks))), canvas.rows_for(ax))]
    height = _MOST_ROWS // len(blocks)
    drawn = pd.concat(own.iloc[np.arange(height) * len(own) // height] for own in blocks)
    rows = drawn.drop_duplicates()
    if is_annotated(found):
        source, columns = found.scores, _concepts_of(found, rows, family)
        label, axis = f"score: {short(found.settings['method'])}", "concept"
        axis += canvas.part(len(columns), source.sizes["concept"], "shown")
        look = {"top": rows["strength"].max(), "colours": "Blues"}
        if is_signed(found):
            look |= {"bottom": -look["top"], "colours": "RdBu"}
    else:
        cells = sides(found)[list(rows["concept"].unique())].dropna(how="all")
        cells = cells.sort_values(list(cells.columns), ascending=False, kind="stable")
        source, columns = found.profile["medians"], cells.index.to_numpy()
        label, axis = "median of the normalised activation", "class"

    values = source.values[np.ix_(drawn["neuron"].to_numpy(), columns)]
    ends = height * np.arange(1, len(blocks) + 1) - 0.5
    width = float(np.clip(4 + 0.18 * len(columns), 7, 11))
    ax = canvas.axes(ax, width, max(4, canvas.map_height(len(blocks))))
    canvas.heat_map(ax, values, label, **look)
    ax.hlines(ends[:-1], -0.5, len(columns) - 0.5, canvas.GREY if look else "white", linewidth=0.8)
    canvas.name_ticks(ax, "x", source[source.dims[1]].values[columns])
    names = [f"{signed(*own[['concept', 'sign']].iloc[0])} ({len(own):,})" for own in blocks]
    if not is_signed(found):
        names = [name.removeprefix("+ ") for name in names]
    canvas.name_rows(ax, names, ends - height / 2)
    layers = rows["layer"].unique()
    where = f"layer {layer_name(found, layers[0])}" if len(layers) == 1 else f"{len(layers)} layers"
    title = f"Detectors in {where}, one per row" + canvas.part(len(rows), len(table), "shown")
    return canvas.describe(ax, title, axis)


def _concepts_of(found: Dissection, rows: pd.DataFrame, family: Names) -> np.ndarray:
    """The places of some detectors' concepts, and then of the others on which they score best."""
    scores = found.scores
    own = scores.indexes["concept"].get_indexer(rows["concept"].unique())
    best = np.fmax.reduce(np.abs(scores.values[rows["neuron"].unique()]), axis=0)
    wanted = pd.Index(scores["family"].values).isin(
        pick("family", family, found.evidence["family"].values)
    )
    others = np.argsort(-best)
    others = others[(wanted & np.isfinite(best))[others] & ~np.isin(others, own)]
    return np.append(own, others)[:_MOST_CONCEPTS]
