"""A dissection as a table that a person can read."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.names import printable
from ncd.method.significance import LEVEL

_MOST_ROWS = 80
_COLUMNS = ["layer", "family / concept", "detectors", "presence", "absence", "chance", "p"]
_COLUMNS += ["p adjusted", "threshold", "best unit"]


@dataclass(frozen=True)
class Display:
    """What is shown of a dissection. `families` and `concepts` are its two summaries."""

    profile: xr.Dataset
    settings: dict[str, Any]
    families: pd.DataFrame
    concepts: pd.DataFrame

    def as_text(self) -> str:
        """For a terminal."""
        table = self._table()
        rows = [list(table.columns), *table.to_numpy().tolist()]
        widths = [max(len(row[column]) for row in rows) for column in range(table.shape[1])]
        lines = [
            "  ".join(
                cell.ljust(width) if column < 2 else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        remarks = [textwrap.fill(printable(r), 96, subsequent_indent="  ") for r in self._remarks()]
        return "\n".join([*self._heading(), "", *lines, "", *remarks])

    def as_html(self) -> str:
        """For a notebook."""
        table = self._table().replace({"^  ": "\N{EM SPACE}"}, regex=True)
        heading = "<br>".join(map(html.escape, self._heading()))
        remarks = "".join(f"<li>{html.escape(note)}</li>" for note in self._remarks())
        body = f"<p>{heading}</p>{table.to_html(index=False, border=0)}<ul>{remarks}</ul>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _heading(self) -> list[str]:
        sizes, used, layers = self.profile.sizes, self.settings, self.families["layer"].nunique()
        rule = f"FDR {used['fdr']:g}" if used["fdr"] else f"|score| > {used['threshold']:g}"
        scale = f" on the {used['scale']} scale" * used["uses_scale"]
        return [
            f"Dissection of {sizes['neuron']:,} neurons in {layers} layer{'s' * (layers != 1)}, on "
            f"{int(self.profile['counts'].sum()):,} samples of {sizes['label']:,} classes",
            printable(f"Detectors by {used['method']}{scale}, {rule}"),
        ]

    def _remarks(self) -> list[str]:
        notes = self.families.attrs["notes"]
        if not self.settings["permutations"]:
            return ["The counts were not tested against chance.", *notes]
        return [
            "chance: the mean count for random concepts. p: the share of them whose detectors are "
            "as strong. p adjusted: p corrected for all families, or all concepts, in all layers. "
            f"A star marks what beats chance by it (at most {LEVEL}).",
            *notes,
        ]

    def _table(self) -> pd.DataFrame:
        families, concepts = self.families, self.concepts
        if len(families) + len(concepts) > _MOST_ROWS:
            concepts = concepts[concepts["detectors"] > 0]
        if len(families) + len(concepts) > _MOST_ROWS:
            concepts = concepts.iloc[:0]
        within: dict[tuple[str, str], list[dict[Any, Any]]] = {}
        for row in concepts.to_dict("records"):
            within.setdefault((row["layer"], row["family"]), []).append(row)
        rows = []
        for total in families.to_dict("records"):
            rows.append({"layer": total["layer"], _COLUMNS[1]: total["family"], **_cells(total)})
            for row in within.get((total["layer"], total["family"]), ()):
                name = row["concept"].removeprefix(f"{row['family']}:")
                rows.append({"layer": "", _COLUMNS[1]: f"  {name}", **_cells(row)})
        table = pd.DataFrame(rows).fillna("").map(printable)
        return table[[column for column in _COLUMNS if column in table]]


def _cells(row: dict[Any, Any]) -> dict[str, str]:
    cells = {name: f"{row[name]:,}" for name in ("detectors", "presence", "absence") if name in row}
    cells["chance"] = "-" if np.isnan(row["chance"]) else f"{row['chance']:,.1f}"
    for title, p in (("p", row["p_value"]), ("p adjusted", row["p_adjusted"])):
        cells[title] = "-" if np.isnan(p) else f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"
    cells["p adjusted"] += "*" if row["p_adjusted"] <= LEVEL and row["detectors"] else " "
    if "threshold" in row:
        cells["threshold"] = f"{row['threshold']:.3g}" if np.isfinite(row["threshold"]) else "none"
    if np.isfinite(row.get("best_score", np.nan)):
        cells["best unit"] = f"{row['best_unit']} ({row['best_score']:+.2f})"
    return cells
