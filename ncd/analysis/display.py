"""A dissection as a table and notes that a person can read."""

import html
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ncd.errors import listing
from ncd.names import printable

if TYPE_CHECKING:
    from ncd.analysis.dissection import Dissection

LEVEL = 0.05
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


def notes(found: "Dissection") -> list[str]:
    """What was left out, and what limits the evidence."""
    profile, settings, evidence = found.profile, found.settings, found.evidence
    counts = dict(zip(profile["label"].values, profile["counts"].values, strict=True))
    table = set(found.concepts.classes)
    lists = {
        f"Classes left out for having fewer than {settings['min_count']} samples": [
            name for name, count in counts.items() if 0 < count < settings["min_count"]
        ],
        "Classes in the concept table but not in the data": sorted(
            name for name in table if not counts.get(name)
        ),
        "Classes in the data but not in the concept table": [
            name for name, count in counts.items() if count and name not in table
        ],
        "Concepts not scored, as one side has no class left": list(
            found.scores["concept"].values[np.isnan(found.scores.values).all(axis=0)]
        ),
    }
    said = [f"{title}: {listing(names, 30)}." for title, names in lists.items() if names]
    said += _twins(
        found, [name for name, count in counts.items() if count >= settings["min_count"]]
    )
    if dead := int(profile["dead"].sum()):
        said.append(f"Dead neurons, which are always 0: {dead:,}.")
    if flagged := int(profile["outlier_scaled"].sum()):
        matters = settings["method"] == "median_contrast" and settings["scale"] == "max"
        said += [
            f"Neurons whose scale a few outliers set, which shrinks their scores: {flagged:,} "
            '(profile["outlier_scaled"]). scale="quantile" and method="auroc" resist that.'
        ] * matters
    for family, least in evidence["smallest_p"].to_series().items():
        if least > LEVEL and settings["permutations"]:
            said.append(
                f"Family {family!r} is too small for significance: {least:.0%} of the random "
                f"tables split its classes as the real one does, so p cannot fall below {least:.2g}."
            )
    if settings["fdr"]:
        cells = evidence[["threshold", "best_fdr", "best_threshold"]].to_dataframe(
            ["layer", "family"]
        )
        missed = cells[np.isinf(cells["threshold"])]
        for (layer, family), _, rate, threshold in missed.head(12).itertuples():
            best = f" The best is {rate:.2g}, at {threshold:.3f}." if np.isfinite(rate) else ""
            said.append(
                f"No threshold reaches FDR {settings['fdr']:g} in layer {layer!r}, family {family!r}.{best}"
            )
        if len(missed) > 12:
            said.append(f"Nor does one in {len(missed) - 12} more: summary() lists them.")
    return said


def _twins(found: "Dissection", usable: list[str]) -> list[str]:
    """Concepts can also become twins through the classes that the data lack."""
    concepts, kept = found.concepts, set(usable)
    cells = np.nan_to_num(2 * concepts.matrix[[name in kept for name in concepts.classes]] - 1)
    seen: dict[tuple[str, bytes], str] = {}
    said = []
    for name, family, column in sorted(
        zip(concepts.names, concepts.families, cells.T.astype(np.int8), strict=True),
        key=lambda c: c[0],
    ):
        for kind, split in (("identical", column), ("complementary", -column)):
            if (first := seen.get((family, split.tobytes()))) and {1, -1} <= set(column):
                said.append(
                    f"{first!r} and {name!r} are {kind} on these classes: the first hides the second."
                )
        seen.setdefault((family, column.tobytes()), name)
    return said[:12]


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
        cells["threshold"] = f"{row['threshold']:.3f}" if np.isfinite(row["threshold"]) else "none"
    return cells
