"""Results as tables for people, and as JSON or CSV for scripts."""

import json
import math
import sys
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import ncd
from ncd.core.errors import NcdError, unknown
from ncd.core.names import printable
from ncd.tables import write_csv

_TABLES = ("family", "concept", "detectors")
_COMPARISON = {
    "dice": ("group", "layer", "family"),
    "anps_global": ("group", "family"),
    "anps": ("group", "concept", "sign"),
}


def check_choice(table: str | None, as_json: bool, as_csv: bool) -> None:
    """Refuse output options that cannot be met."""
    if as_json and as_csv:
        raise NcdError("Choose one of --json and --csv.")
    if table not in (None, *_TABLES):
        raise unknown("table", table, _TABLES)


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


def show_recording(acts: "ncd.Activations", as_json: bool) -> None:
    """Print what a recording holds, and how it was made."""
    counts = acts.class_counts()
    if as_json:
        layers = {layer: acts.source(layer).units for layer in acts.layers}
        classes = dict(zip(acts.classes, counts, strict=True))
        facts = {"samples": len(acts), "layers": layers, "classes": classes, "groups": acts.groups}
        print_json(facts | {"provenance": dict(acts.provenance)})
        return
    made = acts.provenance
    print(acts)
    print(f"  samples per class: {counts.min():,} to {counts.max():,}")
    print(printable(f"  views: {', '.join(dict.fromkeys(map(str, made.views.values())))}"))
    print(printable(f"  model: {made.model}, weights {made.weights}"))
    print(printable(f"  recorded: {made.created}, by ncd {made.ncd}, torch {made.torch}"))


def show_dissection(
    found: "ncd.Dissection", table: str | None, as_json: bool, as_csv: bool
) -> None:
    """Print a dissection, or one of its tables."""
    if not (table or as_json or as_csv):
        print(found)
        return
    tables = {by: found.summary(by) for by in _TABLES[:2]} | {"detectors": found.detectors}
    if as_json and not table:
        facts = {"settings": found.settings, "notes": found.notes}
        print_json(
            facts
            | {
                "summary": tables["family"],
                "concepts": tables["concept"],
                "detectors": found.detectors,
            }
        )
        return
    show(tables[table or "family"], as_json, as_csv)
    for note in found.notes:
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
            brief = (
                title,
                "concept_dice",
                "dice_chance",
                f"{title}_healthy_low",
                f"{title}_healthy_high",
            )
            kept = table[[name for name in brief if name in table]]
            kept = kept.dropna(how="all") if title == "anps" else kept
            show(
                kept.rename(
                    columns=lambda name: (
                        name[name.rfind("healthy") :] if "healthy" in name else name
                    )
                ).reset_index(),
                False,
                False,
            )
            print()


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
