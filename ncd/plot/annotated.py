"""One neuron beside annotations: its strongest concepts, or its activations against one."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from ncd.analysis.dissection import Dissection
from ncd.plot import canvas
from ncd.plot.names import short
from ncd.plot.selection import cutoff_of, is_signed
from ncd.plot.values import ConceptValues
from ncd.printing.words import within_words

_MOST_CONCEPTS = 12
_BINS = 40


def strongest_concepts(
    ax: Axes | None, found: Dissection, layer: str, unit: int, concept: str, title: str
) -> Axes:
    """Bars of a neuron's highest scores and that of `concept`, each with its threshold."""
    own = found.scores.isel(neuron=found.layers[layer].start + unit)
    scores, families = own.to_series(), pd.Series(own["family"].values, own["concept"].values)
    ranked = scores.abs().sort_values(ascending=False, kind="stable").index
    names = [*ranked[: canvas.rows_for(ax, _MOST_CONCEPTS)]]
    names[-1] = names[-1] if concept in names else concept
    values, y = scores[names].to_numpy(), np.arange(len(names))
    limits = found.evidence["threshold"].sel(layer=layer, family=list(families[names])).values
    table = found.detectors
    listed = np.isin(names, table["concept"][(table["layer"] == layer) & (table["unit"] == unit)])

    ax = canvas.axes(ax, 7.5, max(2.2, 1.3 + 0.26 * len(names)))
    entries: list[tuple[str, Artist]] = []
    for name, colour, rows in (
        (
            "detects its presence" if is_signed(found) else "detects it",
            canvas.PRESENT,
            listed & (values > 0),
        ),
        ("detects its absence", canvas.ABSENT, listed & (values < 0)),
        ("not a detector", canvas.NOTHING, ~listed & np.isfinite(values)),
    ):
        if rows.any():
            ax.barh(y[rows], values[rows], 0.62, color=colour, gid=name)
            entries.append((name, Patch(color=colour)))
    # Where no threshold keeps the rate, the lowest one shows how far the neuron got.
    kept, sides = np.isfinite(limits), np.where(values < 0, -1, 1)
    limits = sides * np.where(kept, limits, found.settings["threshold"])
    for name, line, rows in (
        ("threshold", "-", kept),
        ("lowest threshold;\nno detector is listed", ":", ~kept),
    ):
        if rows.any():
            marks = ax.vlines(limits[rows], y[rows] - 0.42, y[rows] + 0.42, canvas.INK, gid=name)
            marks.set(linestyle=line)
            entries.append((name, canvas.key(line=line)))
    canvas.legend(ax, entries)
    if is_signed(found):
        ax.use_sticky_edges = False
        ax.axvline(0, color=canvas.GREY, linewidth=0.8)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    canvas.name_rows(ax, names)
    title += canvas.part(len(names), len(scores), "concepts")
    return canvas.describe(ax, title, f"score: {short(found.settings['method'])}")


def activations(
    ax: Axes | None,
    found: Dissection,
    layer: str,
    unit: int,
    concept: str,
    title: str,
    on: ConceptValues,
) -> Axes:
    """A histogram per side of a concept, or the density of samples against a real one."""
    raw = on.acts[layer][:, unit].values
    on.acts.require_finite(layer, raw[:, None], on.acts.source_rows())
    (values,) = on.of([concept], np.arange(len(raw)))
    raw, values = raw[~np.isnan(values)], values[~np.isnan(values)]
    ax = canvas.axes(ax, 7.5, 3.8)
    if not len(raw):
        return canvas.nothing(ax, f"{short(concept)} is known on none of these samples")
    entries: list[tuple[str, Artist]] = []
    if on.kinds[concept] in ("real", "share"):
        cells = ax.hexbin(raw, values, gridsize=_BINS, bins="log", mincnt=1, linewidths=0.2)
        key = ax.figure.colorbar(cells, ax=ax, location="bottom", fraction=0.05, label="samples")
        key.ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        key.ax.xaxis.set_major_formatter("{x:,g}")
        key.minorticks_off()
        label = short(concept) + ": share of the cell" * (on.kinds[concept] == "share")
    else:
        edges, label = np.histogram_bin_edges(raw, _BINS), "share of the side's samples"
        for name, side, colour in (("present", 1, canvas.PRESENT), ("absent", 0, canvas.ABSENT)):
            if len(own := raw[values == side]):
                shares = np.histogram(own, edges)[0] / len(own)
                steps = ax.stairs(shares, edges, fill=True, color=colour, alpha=0.6, gid=name)
                entries.append((f"{name} ({len(own):,})", steps))
    if (cutoff := cutoff_of(found, layer, unit)) is not None:
        line = ax.axvline(cutoff, color=canvas.INK, linestyle="--", linewidth=1, gid="cutoff")
        entries.append(("cutoff of the\ntop samples", line))
    if entries:
        canvas.legend(ax, entries)
    if within := within_words(found.settings, "{}"):
        title += f"\nscored within each {short(within)}, and drawn over all"
    return canvas.describe(ax, title, "activation", label)
