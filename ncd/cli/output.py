"""Results as tables for people, and as JSON or CSV for scripts."""

import io
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import ncd
from ncd.core.errors import NcdError, unknown
from ncd.core.names import printable
from ncd.tables import write_csv, write_file

_TABLES = ("family", "concept", "detectors")
_PICTURES = (".png", ".pdf", ".svg")
_COMPARISON = {
    "dice": ("group", "layer", "family"),
    "anps_global": ("group", "family"),
    "anps": ("group", "concept", "sign"),
}


def check_choice(
    table: str | None, as_json: bool, as_csv: bool, tables: tuple[str, ...] = _TABLES
) -> None:
    """Refuse output options that cannot be met."""
    if as_json and as_csv:
        raise NcdError("Choose one of --json and --csv.")
    if table not in (None, *tables):
        raise unknown("table", table, tables)


def check_pictures(*paths: Path | None) -> None:
    """Refuse, before the work, a picture of a kind that cannot be written."""
    for path in filter(None, paths):
        if path.suffix.lower() not in _PICTURES:
            raise NcdError(f"{path} must end in one of {', '.join(_PICTURES)}.")


def write_plot(name: str, result: Any, path: Path, overwrite: bool) -> None:
    """Draw a result with one of `ncd.plot`'s functions, without any window."""
    from ncd.plot.canvas import detached

    with detached():
        figure, file = getattr(ncd.plot, name)(result).figure, io.BytesIO()
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    write_file(path, file.getvalue(), overwrite=overwrite)


def show(table: pd.DataFrame, as_json: bool, as_csv: bool) -> None:
    """Print one table."""
    check_choice(None, as_json, as_csv)
    if as_json:
        print_json(table)
    elif as_csv:
        write_csv(table, sys.stdout)
    elif table.empty:
        print("(none)")
    else:
        text = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
        print(text.to_string(index=False, float_format="%.3f", na_rep="-"))


def print_json(value: Any) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_plain(value), indent=1, allow_nan=False))


def show_recordings(recordings: list["ncd.Activations"], as_json: bool) -> None:
    """Print what each grid's recording holds, and how it was made."""
    if as_json:
        print_json(_one_or_all(list(map(_facts, recordings))))
        return
    for acts in recordings:
        made, counts = acts.provenance, acts.class_counts()
        print(acts)
        if made.labelled:
            print(f"  samples per class: {counts.min():,} to {counts.max():,}")
        print(f"\n{made}\n")


def _facts(acts: "ncd.Activations") -> dict[str, Any]:
    layers = {layer: acts.source(layer).units for layer in acts.layers}
    classes = dict(zip(acts.classes, acts.class_counts(), strict=True))
    facts = {"samples": len(acts), "layers": layers, "classes": classes, "groups": acts.groups}
    return facts | {"provenance": dict(acts.provenance)}


def show_dissections(
    results: list["ncd.Dissection"], table: str | None, as_json: bool, as_csv: bool
) -> None:
    """Print each grid's dissection, or one of their tables."""
    if not (table or as_json or as_csv):
        print(*results, sep="\n\n")
    elif as_json and not table:
        print_json(_one_or_all(list(map(_whole, results))))
    else:
        tables = [
            f.detectors if table == "detectors" else f.summary(table or "family") for f in results
        ]
        show_with_notes(tables, [each.notes for each in results], as_json, as_csv)


def show_probes(
    results: list["ncd.Probes"], table: str | None, as_json: bool, as_csv: bool
) -> None:
    """Print each grid's probes, or one of their tables."""
    if table or as_json or as_csv:
        tables = [each.summary(table or "size") for each in results]
        show_with_notes(tables, [each.notes for each in results], as_json, as_csv)
    else:
        print(*results, sep="\n\n")


def _whole(found: "ncd.Dissection") -> dict[str, Any]:
    facts = {"settings": found.settings, "notes": found.notes, "summary": found.summary()}
    return facts | {"concepts": found.summary("concept"), "detectors": found.detectors}


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def show_with_notes(
    tables: list[pd.DataFrame], notes: list[list[str]], as_json: bool, as_csv: bool
) -> None:
    """Print some tables as one, and their notes on standard error."""
    show(pd.concat(tables, ignore_index=True), as_json, as_csv)
    for note in dict.fromkeys(note for own in notes for note in own):
        print(f"ncd: note: {printable(note)}", file=sys.stderr)


def show_comparison(result: xr.Dataset, as_json: bool, as_csv: bool) -> None:
    """Print Dice, global ANPS and local ANPS. As CSV they share one table, a value per row."""
    tables = {
        title: result[[name for name in result if result[name].dims == dims]].to_dataframe(
            list(dims)
        )
        for title, dims in _COMPARISON.items()
    }
    if as_json:
        print_json({k: t.reset_index() for k, t in tables.items()} | {"settings": result.attrs})
    elif as_csv:
        long = [
            t.melt(var_name="measure", ignore_index=False).reset_index() for t in tables.values()
        ]
        columns = ["group", "measure", "layer", "family", "concept", "sign", "value"]
        write_csv(pd.concat(long)[columns].astype({"sign": "Int64"}), sys.stdout)
    else:
        for title, table in tables.items():
            names = {name: name for name in (title, "concept_dice", "dice_chance", "contrast")}
            names |= {f"{title}_{end}": end for end in ("healthy_low", "healthy_high")}
            kept = table[[name for name in names if name in table]].rename(columns=names)
            kept = kept.dropna(how="all") if title == "anps" else kept
            show(kept.reset_index(), False, False)
            print()


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is pd.NA:
        return None
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
