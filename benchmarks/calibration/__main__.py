"""Print the calibration tables: `python -m benchmarks.calibration`."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial

import pandas as pd
import typer

import ncd
from benchmarks.calibration import annotations
from benchmarks.calibration import runs as measured

_PARTS = ("alarms", "power", "bands", "intervals", "visits", "annotations", "weak-annotations")
_STRENGTHS = (1.5, 3, 6, 24)


def main(
    runs: int = typer.Option(500, min=1, help="Runs per cell. Power gets a tenth as many."),
    only: list[str] = typer.Option(list(_PARTS), help="The tables to print."),
    first_seed: int = typer.Option(1000, help="The tests use the seeds below 1,000."),
) -> None:
    """Each figure is a percentage of the runs."""
    if strangers := set(only) - set(_PARTS):
        raise typer.BadParameter(f"{sorted(strangers)} is not among {list(_PARTS)}")
    error = 196 * math.sqrt(0.05 * 0.95 / runs)
    tables: dict[str, tuple[str, int, dict[str, Callable[[int], dict[str, float]]]]] = {
        "alarms": (
            f"False alarms without detectors: 5 is nominal, and shows as up to {5 + error:.1f}",
            runs,
            {k: partial(measured.without_detectors, s) for k, s in measured.SCENARIOS.items()},
        ),
        "power": (
            "Power by the planted strength, and the false share of what fdr=0.05 lists",
            math.ceil(runs / 10),
            {
                f"{name}, {strength:g}": partial(measured.with_detectors, each, strength=strength)
                for name, each in measured.SCENARIOS.items()
                for strength in _STRENGTHS
            },
        ),
        "bands": (
            "Groups below the healthy band: 2.5 is nominal, unless they keep a part of the signal",
            runs,
            {name: partial(measured.against_the_band, name) for name in measured.BANDS},
        ),
        "annotations": (
            f"Annotations, without detectors (up to {5 + error:.1f} is nominal) and with",
            runs,
            {kind: partial(annotations.alarms_and_power, kind) for kind in annotations.KINDS},
        ),
        "weak-annotations": (
            "Annotations, with weak detectors",
            max(runs // 10, 1),
            {kind: partial(annotations.weak_power, kind) for kind in annotations.KINDS},
        ),
        "intervals": (
            "Pearson's 95% interval in correlate",
            4 * runs,
            {
                f"{kind}, {groups} groups": partial(measured.interval_covers, kind, groups)
                for kind in ("normal", "lognormal")
                for groups in (12, 30, 114)
            },
        ),
        "visits": (
            "Pearson's 95% interval in correlate, where people have several visits",
            4 * runs,
            {
                f"{name}, {shared:.0%} of the variance by person": partial(
                    measured.interval_covers_visits, visits, shared
                )
                for name, visits in {
                    "21 visits of 13": [7, 2, 2] + [1] * 10,
                    "60 visits of 20": [3] * 20,
                }.items()
                for shared in (0.3, 0.9)
            },
        ),
    }
    with ProcessPoolExecutor(initializer=_quiet) as pool:
        for title, count, cells in (tables[part] for part in only):
            seeds = range(first_seed, first_seed + count)
            rows = {name: _mean(pool, run, seeds) for name, run in cells.items()}
            text = (100 * pd.DataFrame(rows).T).to_string(float_format="%.1f", na_rep="-")
            print(f"{title}\n{text}\n", flush=True)


def _mean(pool: Executor, run: Callable[[int], dict[str, float]], seeds: range) -> pd.Series:
    return pd.DataFrame(pool.map(run, seeds, chunksize=5)).astype(float).mean()


def _quiet() -> None:
    warnings.simplefilter("ignore", ncd.NcdWarning)  # a missing band is counted, in "has a band"


if __name__ == "__main__":
    typer.run(main)
