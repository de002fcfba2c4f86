"""The report's plots, as images inside the page."""

import base64
import io
import warnings
from typing import NamedTuple, cast

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ncd import plot
from ncd.analysis.dissection import Dissection
from ncd.plot.canvas import detached
from ncd.plot.selection import Order
from ncd.report.extras import Extras

_MOST_SVG_BYTES = 300_000
_STYLE = {
    # The browser sets the text, so names in any script render.
    "svg.fonttype": "none",
    "svg.hashsalt": "ncd",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
}


class Picture(NamedTuple):
    """An image as a data URI, with its title and its size in CSS pixels."""

    source: str
    title: str
    width: int
    height: int


def figures(found: Dissection, extras: Extras, order: Order) -> dict[str, Picture]:
    """Draw every plot, whatever the user's backend and style, and leave both as they were."""
    with matplotlib.style.context(["default", _STYLE]), detached(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        drawn: dict[str, Axes] = {}
        if len(found.detectors):
            drawn |= {"detectors": plot.detectors(found), "medians": plot.medians(found)}
        drawn["thresholds"] = plot.thresholds(found)
        if extras.probes is not None:
            drawn["probe_depth"] = plot.probe_depth(extras.probes)
            drawn["probe_sizes"] = plot.probe_sizes(extras.probes)
        if extras.comparison is not None:
            for measure in ("dice", "concept_dice"):
                drawn[measure] = plot.dice(extras.comparison, measure=measure, order=order)
            drawn["anps"] = plot.anps(extras.comparison, order=order)
        if extras.ablation is not None:
            drawn["ablation"] = plot.ablation(extras.ablation)
        return {name: _picture(ax) for name, ax in drawn.items()}


def _picture(ax: Axes) -> Picture:
    figure, file, kind = cast(Figure, ax.figure), io.BytesIO(), "svg+xml"
    figure.savefig(file, format="svg", dpi=130, metadata={"Date": None, "Creator": None})
    if file.tell() > _MOST_SVG_BYTES:
        file, kind = io.BytesIO(), "webp"
        figure.savefig(file, format="webp", dpi=130)
    width, height = (round(96 * inches) for inches in figure.get_size_inches())
    source = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return Picture(source, ax.get_title() or "Nothing to draw", width, height)
