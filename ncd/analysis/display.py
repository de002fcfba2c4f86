"""A dissection as a table that a person can read."""

import html
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ncd.core.names import printable

if TYPE_CHECKING:
    from ncd.analysis.dissection import Dissection

_MOST_ROWS = 80


def as_text(found: "Dissection") -> str:
    """For a terminal."""
    table = _table(found)
    rows = [list(table.columns), *table.to_numpy().tolist()]
    widths = [max(len(row[column]) for row in rows) for column in range(table.shape[1])]
    lines = [
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    remarks = [
        textwrap.fill(printable(note), 96, subsequent_indent="  ") for note in _remarks(found)
    ]
    return "\n".join([*_heading(found), "", *lines, "", *remarks])


def as_html(found: "Dissection") -> str:
    """For a notebook."""
    table = _table(found).replace({"^  ": "\N{EM SPACE}"}, regex=True)
    heading = "<br>".join(map(html.escape, _heading(found)))
    remarks = "".join(f"<li>{html.escape(note)}</li>" for note in _remarks(found))
    body = table.to_html(index=False, border=0)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>{body}<ul>{remarks}</ul></div>'
    )


def _heading(found: "Dissection") -> list[str]:
    sizes, settings = found.profile.sizes, found.settings
    rule = f"FDR {settings['fdr']:g}" if settings["fdr"] else f"|score| > {settings['threshold']:g}"
    layers = f"{len(found.layers)} layer{'s' * (len(found.layers) != 1)}"
    return [
        f"Dissection of {sizes['neuron']:,} neurons in {layers}, on "
        f"{int(found.profile['counts'].sum()):,} samples of {sizes['label']:,} classes",
        printable(f"Detectors by {settings['method']} on the {settings['scale']} scale, {rule}"),
    ]


def _remarks(found: "Dissection") -> list[str]:
    if not found.settings["permutations"]:
        return ["The counts were not tested against chance.", *found.notes]
    return [
        "chance: the mean count under random concepts (the table's rows permuted in each family). "
        "p: the share of them that do as well, not corrected for the number of rows.",
        *found.notes,
    ]


def _table(found: "Dissection") -> pd.DataFrame:
    families, concepts = found.summary(), found.summary("concept")
    if len(families) + len(concepts) > _MOST_ROWS:
        concepts = concepts[concepts["detectors"] > 0]
    if len(families) + len(concepts) > _MOST_ROWS:
        concepts = concepts.iloc[:0]
    within = dict(list(concepts.groupby(["layer", "family"])))
    rows = []
    for total in families.to_dict("records"):
        rows.append({"layer": total["layer"], "family / concept": total["family"], **_cells(total)})
        for row in within.get((total["layer"], total["family"]), concepts.iloc[:0]).to_dict(
            "records"
        ):
            name = row["concept"].removeprefix(f"{row['family']}:")
            rows.append({"layer": "", "family / concept": f"  {name}", **_cells(row)})
    order = [
        "layer",
        "family / concept",
        "detectors",
        "presence",
        "absence",
        "chance",
        "p",
        "threshold",
    ]
    table = pd.DataFrame(rows).fillna("").map(printable)
    return table[[column for column in order if column in table]]


def _cells(row: dict[Any, Any]) -> dict[str, str]:
    cells = {name: f"{row[name]:,}" for name in ("detectors", "presence", "absence") if name in row}
    cells["chance"] = "-" if np.isnan(row["chance"]) else f"{row['chance']:,.1f}"
    p_value = row["p_value"]
    cells["p"] = (
        "-" if np.isnan(p_value) else f"{p_value:.3f}" if p_value >= 0.001 else f"{p_value:.0e}"
    )
    if "threshold" in row:
        cells["threshold"] = f"{row['threshold']:.3g}" if np.isfinite(row["threshold"]) else "none"
    return cells
