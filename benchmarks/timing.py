"""Times rivals in turn, so that whatever else the machine does falls on them all alike."""

import ctypes
import gc
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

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


def measured(work: Callable[[], Any], children: bool = True) -> Row:
    """One call's time, the memory that it adds, and the longest that a signal had to wait.

    The memory is that of this process and, unless `children` is False, of those that it starts.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the call would reuse freed memory unseen
    process, done, heard = psutil.Process(), threading.Event(), [time.perf_counter()]
    peak = before = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        turns, family = 0, [process]
        while not done.wait(0.005):
            with suppress(psutil.Error):
                if children and (turns := turns + 1) % 50 == 0:  # listing them is slow
                    family = [process, *process.children()]
                peak = max(peak, sum(each.memory_info().rss for each in family))

    (watcher := threading.Thread(target=watch)).start()
    earlier = signal.signal(signal.SIGALRM, lambda *_: heard.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        work()
        heard.append(ended := time.perf_counter())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        done.set()
        watcher.join()
    wait = float(np.diff(heard).max())
    return {"seconds": ended - heard[0], "peak MB": (peak - before) / 1e6, "longest wait": wait}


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
