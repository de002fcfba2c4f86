"""Ablation beside random concepts and random neurons."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ncd.answering.compatibility import require_result
from ncd.plot import canvas
from ncd.plot.names import short
from ncd.plot.selection import Names, pick
from ncd.printing.words import scale_of, signed

_MOST_ROWS = 40
_COLUMNS = ("damage_on", "damage_off", "chance_on_low", "chance_on_high", "random_on")


def ablation(table: pd.DataFrame, *, mode: Names = None, ax: Axes | None = None) -> Axes:
    """The damage without each signed concept's units, beside random concepts and random neurons.

    Rows are sorted by damage; of more than 40, the most damaging are shown.

    Args:
        table: The result of `ncd.ablate`.
        mode: `"zero"` or `"mean"`. By default, all that the table has.
        ax: Where to draw.

    Example:
        >>> import torch
        >>> inputs, labels = torch.eye(2).repeat(20, 1), torch.arange(40) % 2
        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> table = ncd.ablate(model, [(inputs, labels)], {"0": [1]})
        >>> ncd.plot.ablation(table).get_xlabel()
        'accuracy lost (percentage points)'
    """
    require_result(table, "ncd.ablate", "concept", "sign", "mode", *_COLUMNS)
    factor, meaning = scale_of(table)
    modes = pick("mode", mode, table["mode"].unique())
    table = table[table["mode"].isin(modes)]
    if table.empty:
        return canvas.nothing(canvas.axes(ax, 7, 2), "Nothing was ablated")
    worst = table.groupby(["concept", "sign"])["damage_on"].max()
    rows = worst.sort_values(ascending=False, kind="stable").index[
        : canvas.rows_for(ax, _MOST_ROWS)
    ]
    ax = canvas.axes(ax, 8, max(2.6, 1.3 + (0.16 + 0.1 * len(modes)) * len(rows)))
    step = 0.76 / len(modes)
    entries: list[tuple[str, Artist]] = []
    for index, name in enumerate(modes):
        own = table[table["mode"] == name].set_index(["concept", "sign"]).reindex(rows)
        on, off, low, high, neurons = (factor * own[name].to_numpy(float) for name in _COLUMNS)
        colour, marker = canvas.style(index)
        y = np.arange(len(rows)) + step * (index - (len(modes) - 1) / 2)
        ax.barh(y, high - low, step * 0.85, low, color=colour, alpha=0.25, gid="band")
        ax.plot(off, y, "|", color=colour, markersize=7, markeredgewidth=1.4, gid="damage_off")
        ax.plot(neurons, y, "x", color=colour, markersize=4.5, gid="random_on")
        (points,) = ax.plot(on, y, marker, color=colour, markersize=5.5, gid="damage_on")
        entries.append((f"set to {short(name)}", points))
    entries += [
        ("on the detectors' side", canvas.key(canvas.GREY, "o")),
        ("on the other side", canvas.key(canvas.GREY, "|", markeredgewidth=1.4)),
        ("random neurons: mean", canvas.key(canvas.GREY, "x", markeredgewidth=1)),
        ("random concepts, on their\nown sides: 95% band", Patch(color=canvas.GREY, alpha=0.35)),
    ]
    canvas.legend(ax, entries)
    ax.use_sticky_edges = False
    ax.axvline(0, color=canvas.GREY, linewidth=0.8, zorder=0)
    for between in np.arange(len(rows) - 1) + 0.5:
        ax.axhline(between, color=canvas.FAINT, linewidth=0.6, zorder=0)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    canvas.name_rows(ax, [signed(*row) for row in rows])
    title = "Removing a concept's detectors" + canvas.part(len(rows), len(worst), "shown")
    return canvas.describe(ax, title, meaning)
