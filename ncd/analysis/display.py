"""A dissection as a table that a person can read."""

import html
import textwrap
from dataclasses import dataclass
from functools import cached_property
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
        annotated, rate = "concept" in sizes, f"FDR {used['fdr']:g}" if used["fdr"] else ""
        rule = f"|score| > {used['threshold']:g}" * (annotated or not rate)
        rule, classes = " and ".join(filter(None, [rule, rate])), f" of {sizes['label']:,} classes"
        scale = f" on the {used['scale']} scale" * used["uses_scale"]
        scale += f" within {used['within']}" if used.get("within") else ""
        return [
            f"Dissection of {sizes['neuron']:,} neurons in {layers} layer{'s' * (layers != 1)}, on "
            f"{int(self.profile['counts'].sum()):,} samples{classes * (not annotated)}",
            printable(f"Detectors by {used['method']}{scale}, {rule}"),
        ]

    def _remarks(self) -> list[str]:
        notes = self.families.attrs["notes"]
        if hidden := len(self.families) - len(self._shown[0]):
            notes = [f"{hidden:,} rows with fewer detectors or none are in `summary()`.", *notes]
        if not self.settings["permutations"]:
            return ["The counts were not tested against chance.", *notes]
        return [
            "chance: the mean count for random concepts. p: the share of them whose detectors are "
            "as strong. p adjusted: p corrected for all families, or all concepts, in all layers. "
            f"A star marks what beats chance by it (at most {LEVEL}).",
            *notes,
        ]

    @cached_property
    def _shown(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows of both summaries that there is room for."""
        families, concepts = self.families, self.concepts
        alone = concepts["concept"] == concepts["family"]
        if "concept" in self.profile.dims and len(families) > _MOST_ROWS:
            families = (
                families[families["detectors"] > 0].nlargest(_MOST_ROWS, "detectors").sort_index()
            )
        if len(families) + (~alone).sum() > _MOST_ROWS:
            concepts = concepts[alone | (concepts["detectors"] > 0)]
        if len(families) + (~alone[concepts.index]).sum() > _MOST_ROWS:
            concepts = concepts[alone[concepts.index]]
        return families, concepts.merge(families[["layer", "family"]])

    def _table(self) -> pd.DataFrame:
        families, concepts = self._shown
        within: dict[tuple[str, str], list[dict[Any, Any]]] = {}
        for row in concepts.to_dict("records"):
            within.setdefault((row["layer"], row["family"]), []).append(row)
        rows = []
        for total in families.to_dict("records"):
            rows.append({"layer": total["layer"], _COLUMNS[1]: total["family"], **_cells(total)})
            for row in within.get((total["layer"], total["family"]), ()):
                if row["concept"] == row["family"]:  # a family of one needs no second line
                    rows[-1] = _cells(row) | rows[-1]
                    continue
                name = row["concept"].removeprefix(f"{row['family']}:")
                rows.append({"layer": "", _COLUMNS[1]: f"  {name}", **_cells(row)})
        table = (
            pd.DataFrame(rows or None, columns=None if rows else _COLUMNS[:3])
            .fillna("")
            .map(printable)
        )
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
