"""Time every public call and command: `python -m benchmarks.calls`."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import typer
from tqdm import tqdm

import ncd
from benchmarks.calls.catalogue import COMMANDS, Calls, on_recordings, on_the_rest
from benchmarks.calls.lab import SAMPLES_VARIABLE, Lab
from benchmarks.timing import Row, measured

_SHOWN = ["seconds", "peak MB", "longest wait"]


def main(
    samples: list[int] = typer.Option([3_000, 30_000, 300_000], help="The sizes."),
    commands: bool = typer.Option(True, help="Time the commands too."),
    out: Path = typer.Option(
        Path("runs/benchmarks/calls.csv"), dir_okay=False, help="Gets every figure."
    ),
) -> None:
    """Each call runs once at each size. The longest wait is what Ctrl-C could have had."""
    warnings.simplefilter("ignore", ncd.NcdWarning)
    list(rows_of(min(*samples, 3000), commands=False))  # so that no figure includes compiling
    table = pd.DataFrame(row for size in samples for row in rows_of(size, commands))
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(out, index=False)
    wide = table.pivot_table("seconds", ["call", "from"], "samples", sort=False)
    wide["growth"] = wide.iloc[:, -1] / wide.iloc[:, -min(2, len(samples))]
    largest = table[table["samples"] == samples[-1]].set_index(["call", "from"])
    print(wide.join(largest[_SHOWN[1:]]).to_string(float_format="%.3g", na_rep=""))


def rows_of(samples: int, commands: bool) -> Iterator[Row]:
    """The figures of every call at one size."""
    for stored in (False, True):
        with tempfile.TemporaryDirectory(prefix="ncd-benchmarks-") as folder:
            lab = Lab(Path(folder), samples, stored)
            kinds = [("disk" if stored else "memory", on_recordings(lab))]
            kinds += [("", on_the_rest(lab))] * (not stored)
            kinds += [("disk", _commands(lab))] * (stored and commands)
            for source, calls in kinds:
                for name, call in tqdm(calls, f"{samples:,} samples", leave=False, disable=None):
                    yield {"call": name, "from": source, "samples": samples} | measured(call)


def _commands(lab: Lab) -> Calls:
    lab.concepts.write(lab.folder / "traits.csv")
    root = str(Path(__file__).parents[2])
    environment = os.environ | {SAMPLES_VARIABLE: str(lab.samples), "PYTHONPATH": root}
    run = partial(subprocess.run, cwd=lab.folder, env=environment, check=True, capture_output=True)
    for line in COMMANDS:
        yield f"ncd {line.split()[0]}", partial(run, [sys.executable, "-m", "ncd", *line.split()])


if __name__ == "__main__":
    typer.run(main)
