"""Times rivals in turn, so that whatever else the machine does falls on them all alike."""

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What every benchmark is told. `size` scales the number of samples."""

    folder: Path
    rounds: int
    size: float
    device: str

    def samples(self, full: int) -> int:
        """A benchmark's number of samples at this size."""
        return max(400, round(full * self.size))


def race(
    work: str,
    rivals: Mapping[str, Callable[[], Any]],
    rounds: int,
    *,
    check: Callable[[str, Any], None],
    tidy: Callable[[], None] = lambda: None,
    rates: Callable[[float], Row] = lambda _seconds: {},
) -> list[Row]:
    """Check each rival's answer, then time them. Ratios are to the first, round by round.

    `tidy` runs, untimed, after each. `rates` turns a median time into further figures.
    """
    for name, rival in rivals.items():
        check(name, rival())
        tidy()
    seconds = np.empty((len(rivals), rounds))
    for turn in range(rounds):
        for index, rival in enumerate(rivals.values()):
            gc.collect()
            started = time.perf_counter()
            result = rival()
            seconds[index, turn] = time.perf_counter() - started
            del result
            tidy()
    rows = []
    for name, own in zip(rivals, seconds, strict=True):
        low, ratio, high = np.quantile(own / seconds[0], (0.25, 0.5, 0.75))
        typical = float(np.median(own))
        row = {
            "work": work,
            "rival": name,
            "seconds": typical,
            "ratio": ratio,
            "low": low,
            "high": high,
        }
        rows.append(row | rates(typical))
    return rows
