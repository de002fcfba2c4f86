"""The figures of both papers, from `ncd.plot` where it has them."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import ncd

from .traits import headline, signed

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
COLOURS = (BLUE, ORANGE, GREEN)


def save(figure: Figure, path: Path) -> None:
    """Write a figure as PNG."""
    figure.savefig(path, dpi=110, bbox_inches="tight")


def data_url(figure: Figure) -> str:
    """A figure as the `src` of an image, so that a page is one file."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def confusion(counts: pd.DataFrame) -> Figure:
    """Where the frames of each phone go."""
    figure = Figure(figsize=(8.5, 7.5), layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts.div(counts.sum(axis=1), axis=0)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    names = list(map(_plain, counts.index))
    axes.set_xticks(range(len(names)), names, rotation=90 if len(names) > 35 else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="Aligned", title="Test speakers")
    figure.colorbar(image, label="% of the aligned phone's frames", shrink=0.6)
    return figure


def trait_maps(found: ncd.Dissection, family: str) -> Figure:
    """Fig. 2 of the 2022 paper: t-SNE maps of the last two layers, and counts of detectors."""
    figure = Figure(figsize=(13, 8), layout="constrained")
    grid = figure.subplots(2, 2, width_ratios=[1.3, 1])
    for (left, right), layer in zip(grid, list(found.layers)[-2:], strict=True):
        ncd.plot.tsne(found, layer, family=family, ax=left)
        ncd.plot.detectors(found, layer=layer, family=family, ax=right)
    return figure


def trait_heat_map(comparison: xr.Dataset, rating: pd.Series | None = None) -> Figure:
    """The heat map of Fig. 6 in the 2024 paper: ANPS, with speakers sorted by rating."""
    width = min(13, 5.5 + 0.5 * comparison.sizes["group"])
    figure = Figure(figsize=(width, 6.5), layout="constrained")
    axes = ncd.plot.anps(comparison, order=rating, ax=figure.subplots())
    # ncd writes "+ consonant:nasal". Tables and pages have the phonologists' way, so this does too.
    names = [each.get_text().partition(" ") for each in axes.get_yticklabels()]
    spelled = [signed(concept, 1 if sign == "+" else -1) for sign, _, concept in names]
    axes.set_yticks(axes.get_yticks(), spelled, parse_math=False)
    if rating is not None and len(axes.get_xticks()) == len(rating) == comparison.sizes["group"]:
        top = axes.secondary_xaxis("top")
        top.set_ticks(range(len(rating)), [f"{each:.1f}" for each in sorted(rating)], size=8)
    if "anps_healthy_low" in comparison:
        title = axes.get_title().replace("healthy 95% band", "healthy range")
        axes.set_title(title, fontsize="medium")
    return figure


def dice_beside_range(
    comparison: xr.Dataset, judged: pd.DataFrame, rating: pd.Series | None = None
) -> Figure:
    """Each speaker's Dice in the last layer, beside healthy speech of the same length."""
    names, measures = pd.Index(comparison["group"].values), headline(comparison)
    if rating is not None:
        names = rating.reindex(names).sort_values(kind="stable").index
    width, places = min(13, 6 + 0.2 * len(names)), np.arange(len(names))
    figure = Figure(figsize=(width, 1.2 + 2.4 * len(measures)), layout="constrained")
    column = figure.subplots(len(measures), sharex=True, squeeze=False)[:, 0]
    for axes, measure in zip(column, measures, strict=True):
        own, (_, layer, family) = (
            judged.xs(measure, level="measure").loc[names],
            measure.split(" ", 2),
        )
        for low, high, colour, label in (
            ("low", "high", GREEN, "healthy speakers"),
            ("poor_recording_low", "low", GREY, "healthy speakers in simulated poor recordings"),
        ):
            axes.bar(
                places, own[high] - own[low], 0.8, own[low], color=colour, alpha=0.3, label=label
            )
        axes.plot(places, own["value"], "o", color=BLUE, markersize=4, label="the speaker")
        axes.set(ylim=(0, 1), ylabel=f"Dice: {_plain(family)}, {layer}")
        axes.spines[["top", "right"]].set_visible(False)
    step = len(names) // 60 + 1
    axes.set_xticks(
        places[::step], [_plain(name)[:24] for name in names[::step]], rotation=90, size=8
    )
    axes.set_xlabel("Speaker" + ("" if rating is None else f", by rising {_plain(rating.name)}"))
    figure.legend(
        *axes.get_legend_handles_labels(),
        frameon=False,
        loc="outside upper center",
        ncols=3,
        fontsize=9,
    )
    return figure


def dice_against_rating(comparison: xr.Dataset, rating: pd.Series, persons: pd.Series) -> Figure:
    """The points behind Table 1 of the 2022 paper, for the last layer."""
    families, layer = comparison["family"].values, comparison["layer"].values[-1]
    figure = Figure(figsize=(5 * len(families), 4), layout="constrained")
    for axes, family in zip(
        figure.subplots(1, len(families), squeeze=False)[0], families, strict=True
    ):
        dice = comparison["dice"].sel(layer=layer, family=family).to_series()[rating.index]
        if dice.notna().any():
            named = dice.rename(f"Dice: {family} detectors in {layer}")
            ncd.plot.ratings(named, rating, by=persons, ax=axes)
    return figure


def predicted_against_rated(rated: pd.Series, panels: Mapping[str, pd.Series]) -> Figure:
    """Figs. 4 and 5 of the 2024 paper: a point per speaker, the fitted line and the diagonal."""
    figure = Figure(figsize=(3.7 * len(panels), 4.1), layout="constrained")
    for axes, (title, predicted) in zip(_row(figure, len(panels)), panels.items(), strict=True):
        axes.plot([0, 10], [0, 10], color=GREY, linestyle=":", label="predicted = rated")
        axes.scatter(rated, predicted[rated.index], s=14, color=BLUE, alpha=0.7)
        slope, intercept = np.polyfit(rated, predicted[rated.index], 1)
        ends = np.array([rated.min(), rated.max()])
        axes.plot(ends, slope * ends + intercept, color=ORANGE, label=f"fit, slope {slope:.2f}")
        error = (predicted - rated).abs().mean()
        axes.set_title(f"{title}\nr = {rated.corr(predicted):.2f}, MAE = {error:.2f}", fontsize=10)
        axes.set(xlim=(0, 10), ylim=(0, 10), xlabel=f"Rated: {_plain(rated.name)}", aspect=1)
        axes.legend(frameon=False, loc="lower right", fontsize=9)
    figure.axes[0].set_ylabel("Predicted")
    return figure


def scores_over_time(
    seconds: Mapping[str, np.ndarray], levels: Mapping[str, float], level_name: str
) -> Figure:
    """The insets of Fig. 5: each speaker's score per second, about a level."""
    figure = Figure(figsize=(9, 1.9 * len(seconds) + 0.3), layout="constrained")
    column = figure.subplots(len(seconds), squeeze=False)[:, 0]
    for axes, (name, scores) in zip(column, seconds.items(), strict=True):
        times = np.arange(len(scores)) + 0.5
        axes.vlines(times, levels[name], scores, color="#bbbbbb", linewidth=0.8)
        axes.scatter(times, scores, s=12, color=BLUE, zorder=3, clip_on=False)
        axes.axhline(levels[name], color=ORANGE)
        axes.set(ylim=(0, 10), xlim=(0, len(scores)), ylabel="Score")
        title = f"{_plain(name)} (line: {level_name}, {levels[name]:.1f})"
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set_xlabel("Seconds of speech, recordings end to end")
    return figure


def attributions(points: pd.DataFrame) -> Figure:
    """Shapley values (speaker × trait) of one or two speakers, as bars."""
    points = points[points.mean().sort_values(ascending=False).index]
    figure = Figure(figsize=(7, 0.28 * points.shape[1] + 1.1), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(points)
    for number, (name, row) in enumerate(points.iterrows()):
        places = np.arange(len(row)) + 0.4 - height * (number + 0.5)
        axes.barh(places, row, height, color=COLOURS[number], label=" " + _plain(name))
    axes.set_yticks(range(points.shape[1]), list(map(_plain, points)))
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.margins(y=0.01)
    axes.set_xlabel("Points of the score")
    axes.spines[["top", "right"]].set_visible(False)
    if len(points) > 1:
        figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def dice_by_strength(cases: pd.DataFrame, layer: str) -> Figure:
    """Dice under each simulated disorder, beside a mere change of microphone: a line per voice."""
    disorders = cases[cases["strength"].notna()].groupby("condition", sort=False)
    clean = cases[cases["strength"] == 0].drop_duplicates("voice").assign(condition="as recorded")
    heard = pd.concat([clean, cases[cases["strength"].isna()]])
    microphones = heard["condition"].unique()
    figure = Figure(figsize=(2.2 * len(disorders) + 4.2, 5.2), layout="constrained")
    widths = [1] * len(disorders) + [1.9]
    grid = figure.subplots(2, len(widths), sharex="col", sharey=True, width_ratios=widths)
    measures = {"dice": "Dice (Eq. 2)", "concept_dice": "Concept Dice"}
    for (*panels, last), (measure, label) in zip(grid, measures.items(), strict=True):
        for axes, (_, rows) in zip(panels, disorders, strict=True):
            lines = rows.pivot(index="strength", columns="voice", values=measure)
            axes.plot(lines, color=BLUE, alpha=0.5, marker=".")
        lines = heard.pivot(index="condition", columns="voice", values=measure).loc[microphones]
        last.plot(lines.to_numpy(), color=GREY, alpha=0.5, marker=".")
        panels[0].set(ylabel=label, ylim=(0, 1))
    for (top, bottom), (name, _) in zip(grid.T, disorders, strict=False):
        top.set_title(str(name), fontsize=10)
        bottom.set_xlabel("Strength")
    grid[0, -1].set_title("no disorder", fontsize=10)
    names = [name.replace(" ", "\n") for name in microphones]
    grid[1, -1].set_xticks(range(len(names)), names, size=8)
    figure.suptitle(f"Simulated disorders: consonant detectors in {layer}")
    return figure


def _row(figure: Figure, count: int) -> list[Axes]:
    return list(figure.subplots(1, count, sharey=True, squeeze=False)[0])


def _plain(text: object) -> str:
    """Users' text as matplotlib must get it: a pair of dollars would start a formula."""
    return str(text).replace("$", r"\$")
