"""Probes' held-out scores as lines: against depth, and against the number of neurons."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.core.errors import unknown
from ncd.plot import canvas
from ncd.plot.names import fitted, layer_names
from ncd.plot.selection import Names, pick
from ncd.probing.result import METRICS, Probes, require_probes
from ncd.stats.significance import LEVEL

_MOST_CONCEPTS, _MOST_BANDS = 14, 4


def probe_depth(
    probes: Probes,
    *,
    concept: Names = None,
    layer: Names = None,
    size: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each concept's held-out score against depth, with its 95% interval and chance.

    Args:
        probes: The result of `ncd.probe`.
        concept: A concept or several. By default all, or the best if there are many.
        layer: Some layers. By default, all.
        size: The probes' number of neurons. By default all, as in any layer that has fewer.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16, layers=2)
        >>> probes = ncd.probe(made.acts, made.concepts, sizes=[1, 4])
        >>> ncd.plot.probe_depth(probes, size=4).get_title()
        'Probes on the best 4 neurons, by depth'
    """
    require_probes(probes)
    table, layers = probes.summary(), pick("layer", layer, probes.layers)
    if size is not None:
        if size not in table["size"].to_numpy():
            raise unknown("size", size, np.unique(table["size"]))
        widths = table.groupby("layer")["size"].transform("max")
        table = table[table["size"] == np.minimum(size, widths)]
    table = table[table["layer"].isin(layers)].drop_duplicates(["layer", "concept"], keep="last")
    table = table.assign(x=table["layer"].map({name: i for i, name in enumerate(layers)}))
    names, left_out = _some_concepts(probes, table, concept)
    own, depth = layer_names(probes.layers)
    ticks = [own[name] for name in layers]
    longest = max(map(len, ticks))
    ax = canvas.axes(ax, np.clip(4 + 0.25 * len(layers), 7.5, 11), 4.6 + 0.05 * longest)
    if not names:
        return canvas.nothing(ax, "Too few independent units for a probe")
    y = _draw(ax, table, dict(zip(names, fitted(names), strict=True)))
    ax.set_xlim(-0.5, len(layers) - 0.5)
    canvas.name_ticks(ax, "x", ticks)
    neurons = "all neurons" if size is None else f"the best {size:,} neuron{'s' * (size > 1)}"
    return canvas.describe(ax, f"Probes on {neurons}, by depth{left_out}", depth, y)


def probe_sizes(
    probes: Probes, *, concept: Names = None, layer: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each concept's held-out score against the number of neurons, with its interval and chance.

    Args:
        probes: The result of `ncd.probe`.
        concept: A concept or several. By default all, or the best if there are many.
        layer: One layer. By default, each concept is shown in its best.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> probes = ncd.probe(made.acts, made.concepts, sizes=[1, 4])
        >>> ncd.plot.probe_sizes(probes).get_ylabel()
        'held-out AUROC'
    """
    require_probes(probes)
    best = probes.summary("concept")[["layer", "concept"]]
    if layer is not None:
        if layer not in probes.layers:
            raise unknown("layer", layer, probes.layers)
        best["layer"] = layer
    table = probes.summary().merge(best)
    table = table.assign(x=np.log2(table["size"]))
    names, left_out = _some_concepts(probes, table, concept)
    table, layers = table[table["concept"].isin(names)], best.set_index("concept")["layer"][names]
    labels, parts = dict(zip(names, fitted(names), strict=True)), layer_names(probes.layers)[0]
    if layers.nunique() > 1:
        labels = {name: f"{text} · layer {parts[layers[name]]}" for name, text in labels.items()}
    ax = canvas.axes(ax, 6.5 + 0.07 * max(map(len, labels.values()), default=0), 4.6)
    if not names:
        return canvas.nothing(ax, "Too few independent units for a probe")
    y, sizes = _draw(ax, table, labels), np.unique(table["size"])
    ax.set_xlim(np.log2(sizes[0]) - 0.5, np.log2(sizes[-1]) + 0.5)
    canvas.name_ticks(ax, "x", (f"{each:,}" for each in sizes), np.log2(sizes))
    place = (
        "each concept's best layer" if layers.nunique() > 1 else f"layer {parts[layers.iloc[0]]}"
    )
    return canvas.describe(ax, f"Probes in {place}{left_out}", "neurons", y)


def _some_concepts(probes: Probes, table: pd.DataFrame, concept: Names) -> tuple[list[str], str]:
    """The concepts that have scores, the best of them if need be, and what a title admits."""
    asked = pick("concept", concept, probes.concepts["concept"])
    leads = (table["score"] - table["chance"]) / (1 - table["chance"])
    best = leads.groupby(table["concept"]).max()[asked].dropna().nlargest(_MOST_CONCEPTS)
    return [name for name in asked if name in best], canvas.part(len(best), len(asked), "concepts")


def _draw(ax: Axes, table: pd.DataFrame, labels: Mapping[str, str]) -> str:
    """Draw a line per concept against the column `x`, and return the name of the other axis."""
    table = table[table["concept"].isin(labels)].sort_values("x")
    chances = table.groupby("metric")["chance"].first()
    banded = len(labels) <= _MOST_BANDS and table.groupby("concept").size().min() > 1
    entries: list[tuple[str, Artist]] = []
    for index, (name, label) in enumerate(labels.items()):
        own, (colour, marker) = table[table["concept"] == name], canvas.style(index)
        # Many bands would hide each other, so their intervals stand side by side.
        x = own["x"] + (not banded) * 0.6 * ((index + 0.5) / len(labels) - 0.5)
        ends, shade = (x, own["low"], own["high"]), {"color": colour, "gid": "interval"}
        if banded:
            ax.fill_between(*ends, alpha=0.13, linewidth=0, **shade)  # type: ignore[arg-type]
        else:
            ax.vlines(*ends, alpha=0.4, linewidth=0.8, **shade)  # type: ignore[arg-type]
        line = "-" if index < len(canvas.COLOURS) else "-."
        ax.plot(x, own["score"], line, color=colour, linewidth=1.2, gid="score")
        faces = np.where(own["p_adjusted"] <= LEVEL, colour, "white")
        ax.scatter(x, own["score"], 16, faces, marker=marker, edgecolors=colour, zorder=3)
        metric = f" ({METRICS[own['metric'].iloc[0]]})" * (len(chances) > 1)
        entries.append((label + metric, canvas.key(colour, marker, line, markersize=4)))
    for (metric_name, chance), line in zip(chances.items(), ("--", ":"), strict=False):
        ax.axhline(chance, color=canvas.GREY, linestyle=line, linewidth=1, zorder=1, gid="chance")
        label = "chance" + f" ({METRICS[str(metric_name)]})" * (len(chances) > 1)
        entries.append((label, canvas.key(canvas.GREY, line=line)))
    bar = canvas.key(canvas.GREY, "|", markersize=10)
    entries.append(("95% interval", Patch(color=canvas.FAINT) if banded else bar))
    if (table["p_adjusted"] > LEVEL).any():
        hollow = canvas.key(canvas.GREY, "o", markerfacecolor="white", markersize=4)
        entries.append((f"corrected p > {LEVEL}", hollow))
    canvas.legend(ax, entries)
    ax.set_ylim(min(table["low"].min(), chances.min()) - 0.03, 1.02)
    return "held-out " + " or ".join(METRICS[name] for name in chances.index)
