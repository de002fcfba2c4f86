"""What all plots share: colours, axes, and text that stays text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ncd.plot.names import fitted

# Okabe and Ito's palette for colour-blind readers, without its faint yellow.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
PRESENT, ABSENT = COLOURS[:2]
INK, GREY, NOTHING, FAINT = "#222222", "#8a8f98", "#c6c9ce", "#e3e5e8"

_LINE_INCHES, _LETTER_INCHES = 0.16, 0.08
# Both sides of 40 concepts.
MOST_ROWS = 80
_DETACHED = ContextVar("detached", default=False)


@contextmanager
def detached() -> Iterator[None]:
    """Make new figures outside pyplot, so that no backend is involved."""
    token = _DETACHED.set(True)
    try:
        yield
    finally:
        _DETACHED.reset(token)


def axes(ax: Axes | None, width: float = 7, height: float = 4.2) -> Axes:
    """The user's axes, or new ones on a figure of this many inches."""
    if ax is None:
        if _DETACHED.get():
            ax = Figure((width, height), layout="constrained").subplots()
        else:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain() -> dict[str, Any]:
    """Text properties that turn TeX off, and fall back on matplotlib's own font, which has IPA."""
    families = [*mpl.rcParams["font.family"], "DejaVu Sans"]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def describe(ax: Axes, title: str, x: str = "", y: str = "") -> Axes:
    """Set the title and the axis labels."""
    ax.set_title(title, fontsize="medium", **plain())
    ax.set_xlabel(x, **plain())
    ax.set_ylabel(y, **plain())
    return ax


def nothing(ax: Axes, why: str) -> Axes:
    """Say why there is nothing to draw."""
    ax.text(0.5, 0.5, why, ha="center", va="center", transform=ax.transAxes, **plain())
    ax.set_axis_off()
    return ax


def name_ticks(ax: Axes, axis: str, names: Iterable[object], places: Any = None) -> None:
    """Name the ascending `places` (by default 0, 1, ...), skipping names that would collide."""
    labels = fitted(names)
    places = np.arange(len(labels)) if places is None else np.asarray(places)
    box, limits = ax.get_position(), ax.get_xlim() if axis == "x" else ax.get_ylim()
    width, height = np.multiply(ax.figure.bbox.size, box.size) / ax.figure.dpi
    inches = places * (width if axis == "x" else height) / abs(limits[1] - limits[0])
    kept: list[int] = []
    for index, inch in enumerate(inches):
        if not kept or inch - inches[kept[-1]] >= _LINE_INCHES:
            kept.append(index)
    style = {"fontsize": "small", **plain()}
    longest = max((len(labels[index]) for index in kept), default=0)
    # The layout is yet to take room from the axes, for a legend and the other axis's names.
    if axis == "x" and longest * _LETTER_INCHES > 0.7 * np.diff(inches[kept]).min(initial=width):
        style |= {"rotation": 55, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    getattr(ax, f"{axis}axis").set_ticks(places[kept], [labels[i] for i in kept], **style)


def rows_for(ax: Axes | None, most: int = MOST_ROWS) -> int:
    """How many rows can each have a name: `most` on a new figure, which grows to hold them."""
    inches = np.inf if ax is None else ax.bbox.height / ax.figure.dpi
    return int(np.clip(inches / _LINE_INCHES, 1, most))


def name_rows(ax: Axes, names: Iterable[object], places: Any = None) -> None:
    """Name every row. `rows_for` tells how many there is room for."""
    labels = fitted(names)
    ax.set_yticks(range(len(labels)) if places is None else places, labels, size="small", **plain())


def map_height(rows: int) -> float:
    """The inches that a figure needs for a heat map with so many named rows."""
    return max(3, 1.8 + min(0.26 * rows, 2 + _LINE_INCHES * rows))


def whole_numbers() -> MaxNLocator:
    """Round ticks for an axis of counts."""
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10])


def key(colour: str = INK, marker: str = "", line: Any = "", **style: Any) -> Line2D:
    """A symbol for a legend."""
    return Line2D([], [], color=colour, marker=marker, linestyle=line, **style)


def legend(ax: Axes, entries: Sequence[tuple[str, Artist]]) -> None:
    """Put a legend to the right of the axes."""
    # Matplotlib drops labels that start with an underscore, so they go in afterwards.
    box = ax.legend(
        [handle for _, handle in entries],
        [" "] * len(entries),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
    )
    for text, (label, _) in zip(box.get_texts(), entries, strict=True):
        text.set(text=label, **plain())


def heat_map(
    ax: Axes,
    values: np.ndarray,
    label: str,
    *,
    colours: str = "viridis",
    bottom: float = 0,
    top: float = 1,
) -> AxesImage:
    """Draw a matrix from `bottom` to `top`, with NaN in grey, and its colour bar."""
    palette = mpl.colormaps[colours].with_extremes(bad=NOTHING)
    # Nearest-neighbour sampling would drop columns once they are thinner than a pixel.
    sampling = "nearest" if values.shape[1] <= 500 else "antialiased"
    image = ax.imshow(values, palette, vmin=bottom, vmax=top, aspect="auto", interpolation=sampling)
    shrink = min(1, 4 * ax.figure.dpi / ax.bbox.height)  # a tall map needs no taller key
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.04, pad=0.02, aspect=25, shrink=shrink)
    if values.dtype.kind == "i":
        bar.locator = whole_numbers()
    bar.set_label(label, fontsize="small")
    bar.ax.tick_params(labelsize="small")
    bar.ax.spines[:].set_visible(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=2)
    ax.grid(False)
    return image


def dot_cells(ax: Axes, marked: np.ndarray, shift: float = 0) -> None:
    """Mark cells of a heat map with a dot that shows on any colour."""
    rows, columns = np.nonzero(marked)
    size = float(np.clip(250 / max(marked.shape), 2, 5)) ** 2
    ax.scatter(columns + shift, rows, size, "white", edgecolors=INK, linewidths=0.5, gid="marked")


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def part(shown: int, total: int, what: str) -> str:
    """The end of a title that admits what is left out, such as " (7 of 100 layers)"."""
    return f" ({shown:,} of {total:,} {what})" if shown < total else ""


def style(index: int) -> tuple[str, str]:
    """A colour and a marker for the series at this index. The pair repeats only after 42."""
    return COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
