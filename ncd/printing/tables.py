"""A dissection as tables that a person can read."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.display import MOST_ROWS, Display, Table, counted
from ncd.printing.words import own_parts, p_value
from ncd.stats.settings import Settings
from ncd.stats.significance import LEVEL

_Row = dict[Hashable, Any]
_Columns = Mapping[str, Iterable[Any]]
_MOST_NESTED, _LONG_NAME = 80, 30
_NAME = "family / concept"
_NUMERIC = ["detectors", "presence", "absence", "chance", "p", "p adjusted", "threshold"]
_NUMERIC += ["best unit", "starred", "neurons", "enough"]
STAR = f"A star marks a result that beats chance, with an adjusted p of {LEVEL} or less."


def of_dissection(
    profile: xr.Dataset,
    settings: Settings,
    families: pd.DataFrame,
    concepts: pd.DataFrame,
) -> Display:
    """`families` and `concepts` are the dissection's two summaries."""
    short, shortened = short_layers(families["layer"].unique().tolist())
    notes = families.attrs["notes"]
    families, concepts = (
        each.assign(layer=each["layer"].map(short)) for each in (families, concepts)
    )
    alone, remarks = concepts["concept"] == concepts["family"], []
    detected = concepts[alone | (concepts["detectors"] > 0)]
    if len(families) + (~alone).sum() <= _MOST_NESTED:
        tables = [_nested(families, concepts)]
    elif len(families) + len(detected) - alone.sum() <= _MOST_NESTED:
        tables = [_nested(families, detected)]
        remarks.append('Concepts without detectors in a layer are listed in summary("concept").')
    else:
        tables = [_nested(families, concepts[alone])] if len(families) <= _MOST_NESTED else []
        tables.append(_best_layers(concepts))
        remarks.append(_what_is_hidden(families, concepts))
    if settings["permutations"]:
        remarks.append(
            "chance: the mean number of detectors that random concepts get. p: the share of random "
            "concepts whose detectors are as strong. p adjusted: p corrected for all families, or "
            f"all concepts, in all layers. {STAR}"
        )
    else:
        remarks.append("The counts were not tested against chance, as `permutations` was 0.")
    return Display([*_heading(profile, settings, len(short)), *shortened], tables, remarks + notes)


def short_layers(layers: list[str]) -> tuple[dict[str, str], list[str]]:
    """Each layer's name for a column, and any line that says how long ones were shortened."""
    if max(map(len, layers), default=0) <= _LONG_NAME:
        return {name: name for name in layers}, []
    if len(layers) == 1:
        return {layers[0]: layers[0].rpartition(".")[2]}, [f"The layer's full name is {layers[0]}"]
    short, pattern = own_parts(layers)
    return short, [f"Layers are named by the * in {pattern}"] * bool(pattern)


def _heading(profile: xr.Dataset, used: Settings, layers: int) -> list[str]:
    sizes, annotated = profile.sizes, "concept" in profile.dims
    data = counted(int(profile["counts"].sum()), "sample")
    data += "" if annotated else f" of {sizes['label']:,} classes"
    rules = [f"|score| > {used['threshold']:g}"] if annotated or not used["fdr"] else []
    rules += [f"FDR {used['fdr']:g}"] if used["fdr"] else []
    scale = f" on the {used['scale']} scale" if used["uses_scale"] else ""
    within = f" within {used['within']}" if used.get("within") else ""
    neurons = f"{counted(sizes['neuron'], 'neuron')} in {counted(layers, 'layer')}"
    return [
        f"Dissection of {neurons}, on {data}",
        f"Detectors by {used['method']}{scale}{within}, {' and '.join(rules)}",
    ]


def _nested(families: pd.DataFrame, concepts: pd.DataFrame) -> Table:
    """Each family in each layer, with its concepts under it."""
    within: dict[tuple[str, str], list[_Row]] = {}
    for row in concepts.to_dict("records"):
        within.setdefault((row["layer"], row["family"]), []).append(row)
    rows = []
    for total in families.to_dict("records"):
        rows.append({"layer": total["layer"], _NAME: total["family"], **_cells(total)})
        for row in within.get((total["layer"], total["family"]), ()):
            if row["concept"] == row["family"]:  # a family of one needs no second line
                rows[-1] = _cells(row) | rows[-1]
            else:
                name = row["concept"].removeprefix(f"{row['family']}:")
                rows.append({_NAME: f"  {name}", **_cells(row)})
    return table_of(rows, ["layer", _NAME, *_NUMERIC])


def _best_layers(concepts: pd.DataFrame) -> Table:
    """A row per concept that has detectors, for results that have too many rows to print."""
    found = concepts[concepts["detectors"] > 0]
    found = found.assign(passes=found["p_adjusted"] <= LEVEL, size=found["best_score"].abs())
    ranked = found.sort_values(["passes", "detectors", "size"], ascending=False)
    starred = found.groupby("concept")["passes"].sum()
    rows = [
        {"concept": row["concept"], "layer": row["layer"], **_cells(row)}
        | ({} if np.isnan(row["p_adjusted"]) else {"starred": f"{starred[row['concept']]:,}"})
        for row in ranked.drop_duplicates("concept").head(MOST_ROWS).to_dict("records")
    ]
    caption = (
        "Each concept is shown in its best layer: the one with the most detectors, among those "
        "that beat chance if any do. starred: the number of layers in which it beats chance."
    )
    return table_of(rows, ["concept", "layer", *_NUMERIC])._replace(caption=caption)


def _what_is_hidden(families: pd.DataFrame, concepts: pd.DataFrame) -> str:
    """What `_best_layers` leaves out, and where it is."""
    names = concepts["concept"]
    detected = names[concepts["detectors"] > 0].nunique()
    text = f"Concepts with detectors: {detected:,} of {names.nunique():,}"
    text += f", of which the best {MOST_ROWS} are shown. " if detected > MOST_ROWS else ". "
    text += 'summary("concept") has every concept in every layer.'
    has_families = (names != concepts["family"]).any() and families["p_adjusted"].notna().any()
    if has_families and len(families) > _MOST_NESTED:
        starred = ((families["p_adjusted"] <= LEVEL) & (families["detectors"] > 0)).sum()
        text += (
            f" summary() has a row for each layer and family, and {starred:,} of those "
            f"{len(families):,} beat chance."
        )
    return text


def table_of(rows: list[dict[str, str]], columns: list[str]) -> Table:
    """A table of those `columns` that any row has."""
    header = [name for name in columns if any(name in row for row in rows)]
    return Table(header, [[row.get(name, "") for name in header] for row in rows], _NUMERIC)


def _cells(row: _Row) -> dict[str, str]:
    counts = ["detectors", "presence", "absence"]
    cells = {name: f"{row[name]:,}" for name in counts if name in row}
    cells["chance"] = "-" if np.isnan(row["chance"]) else f"{row['chance']:,.1f}"
    cells["p"] = p_text(row["p_value"])
    cells["p adjusted"] = starred_p(row["p_adjusted"], row["detectors"] > 0)
    if "threshold" in row:
        cells["threshold"] = f"{row['threshold']:.3g}" if np.isfinite(row["threshold"]) else "none"
    if np.isfinite(row.get("best_score", np.nan)):
        cells["best unit"] = f"{row['best_unit']} ({row['best_score']:+.2f})"
    return cells


def p_text(p: float) -> str:
    """A p-value for a table."""
    return "-" if np.isnan(p) else p_value(p)


def starred_p(p: float, above_chance: bool = True) -> str:
    """An adjusted p-value for a table, with a star if it marks a finding."""
    return p_text(p) + ("*" if p <= LEVEL and above_chance else " ")


def number_text(value: float, form: str = ".2f") -> str:
    """A number for a table."""
    return "-" if pd.isna(value) else format(value, "z" + form)


def columns_table(names: _Columns, numbers: _Columns) -> Table:
    """A table from its columns. The `numbers` follow the `names`, and are set to the right."""
    rows = zip(*names.values(), *numbers.values(), strict=True)
    return Table([*names, *numbers], [list(map(str, row)) for row in rows], list(numbers))


def first_rows(table: pd.DataFrame, **ascending: bool) -> pd.DataFrame:
    """A table that is short enough to print, or else its first rows when sorted by some columns."""
    if len(table) <= MOST_ROWS:
        return table
    ranked = table.sort_values(list(ascending), ascending=list(ascending.values()), kind="stable")
    return ranked.head(MOST_ROWS)


def about_frame(table: pd.DataFrame) -> str:
    """The remark under a summary that says what the table itself holds."""
    return (
        f"This is a DataFrame of {counted(len(table), 'row')}, and any selection from it prints as "
        f"one. Its columns are {', '.join(map(str, table))}."
    )


def about_dataset(arrays: xr.Dataset) -> str:
    """The remark under a summary that says what the Dataset itself holds."""
    sizes = ", ".join(f"{dim} ({size:,})" for dim, size in arrays.sizes.items())
    return (
        f"This is an xarray Dataset over {sizes}. Its variables are {', '.join(map(str, arrays))}."
    )
