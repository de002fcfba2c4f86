"""Run the benchmarks, print their ratios, and write JSON and a plot."""

import json
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import typer
from matplotlib.figure import Figure

from benchmarks import (
    ablating,
    analysing,
    annotating,
    cluster,
    evidence,
    explaining,
    growth,
    labels,
    libraries,
    probing,
    recording,
    reducing,
)
from benchmarks.timing import Setup
from ncd.core.threads import cores

SUITES = {
    "recording": recording.run,
    "checks": recording.checks,
    "throughput": recording.throughput,
    "reducing": reducing.run,
    "analysing": analysing.run,
    "evidence": evidence.run,
    "labels": labels.run,
    "annotating": annotating.run,
    "annotating-growth": annotating.growth,
    "explaining": explaining.run,
    "probing": probing.run,
    "ablating": ablating.run,
    "libraries": libraries.run,
    "growth": growth.run,
    "cluster": cluster.run,
    "startup": growth.startup,
}


def main(
    only: list[str] = typer.Option(list(SUITES), help="The suites to run."),
    rounds: int = typer.Option(5, min=1, help="How often each rival is timed."),
    size: float = typer.Option(1.0, help="Scales the number of samples."),
    device: str = typer.Option("cpu", help="Where the recorded models run, such as cuda."),
    out: Path = typer.Option(Path("runs/benchmarks"), help="Gets a numbered folder per run."),
) -> None:
    """A ratio is a rival's time over the first one's: the median over rounds, and its quartiles."""
    if strangers := set(only) - set(SUITES):
        raise typer.BadParameter(f"{sorted(strangers)} is not among {list(SUITES)}")
    rows = []
    with tempfile.TemporaryDirectory(prefix="ncd-benchmarks-") as scratch:
        for name in only:
            own = list(SUITES[name](Setup(Path(scratch), rounds, size, device)))
            print(
                pd.DataFrame(own).to_string(index=False, float_format="%.3g", na_rep=""),
                "\n",
                flush=True,
            )
            rows += own
    numbers = [int(path.name) for path in out.glob("*") if path.name.isdigit()]
    folder = out / str(max(numbers, default=0) + 1)
    folder.mkdir(parents=True)
    machine = {"platform": platform.platform(), "cores": cores(), "device": device, "size": size}
    machine |= {name: version(name) for name in ("ncd", "numpy", "numba", "torch", "zarr")}
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "results": rows}, indent=1)
    )
    if raced := [row for row in rows if "low" in row]:
        _plot(pd.DataFrame(raced)).savefig(folder / "ratios.png", dpi=110)
    print(f"Wrote {folder}")


def _plot(table: pd.DataFrame) -> Figure:
    first = table.groupby("work")["rival"].transform("first")
    table = table.assign(name=table["work"] + ": " + table["rival"] + " / " + first)[
        table["rival"] != first
    ]
    figure = Figure(figsize=(10, 1.2 + 0.28 * len(table)), layout="constrained")
    axes = figure.subplots()
    spread = (table["ratio"] - table["low"], table["high"] - table["ratio"])
    axes.errorbar(table["ratio"], table["name"], xerr=spread, fmt="o", color="#0072B2")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(
        xscale="log", xlabel="ratio of times (median and quartiles)", ylim=(len(table) - 0.5, -0.5)
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", alpha=0.3)
    return figure


if __name__ == "__main__":
    typer.run(main)
