"""What the small examples share: their command line, and printing their results."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import typer

import ncd


def command(*commands: Callable[..., None]) -> None:
    """Run a command, or the one that is named among several, in which a mistake gets one line."""
    app = typer.Typer(add_completion=False)
    for each in commands:
        app.command()(each)
    try:
        app()
    except ncd.NcdError as error:
        sys.exit(f"error: {error}")


def check_empty(out: Path) -> None:
    """Refuse, before the long work, a folder whose files would be in the way."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ncd.NcdError(f"{out} is not an empty folder. Name another with --out.")


def pretrained(kind: Any, name: str) -> Any:
    """Load a model or a tokenizer from Hugging Face or from a folder."""
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        raise ncd.NcdError(f"Cannot load the model {name}: {error}") from error


def show(title: str, table: pd.DataFrame) -> None:
    """Print a titled table."""
    print(f"\n{title}\n{table.to_string(index=False, float_format='%.3g', na_rep='-')}")


def save(axes: Any, path: Path) -> None:
    """Write a plot."""
    axes.figure.savefig(path, dpi=120)


def evidence(
    found: ncd.Dissection,
    controls: Sequence[pd.DataFrame],
    stability: pd.DataFrame,
    confirmation: pd.DataFrame,
) -> pd.DataFrame:
    """A row per layer and family: the count, the controls, and how many detectors hold."""
    keys = ["layer", "family"]
    table = found.summary().set_index(keys)[["detectors", "chance", "p_adjusted"]]
    for control in controls:
        table[control.attrs["control"]] = control.set_index(keys)["control"]
    stable = stability.assign(stable=stability["stability"] >= 0.9)
    for name, rows in (("stable", stable), ("confirmed", confirmation)):
        table[name] = rows.groupby(keys)[name].sum().reindex(table.index, fill_value=0)
    return table.reset_index()
