"""Time and peak memory as the job grows, each case in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, measured

# Samples, neurons, classes, and the memory budget.
CASES = {
    "the paper's size": (85_000, 3072, 31, "1GB"),
    "ten times that": (850_000, 3072, 31, "1GB"),
    "20 million rows, a class of 1.2 GB": (20_000_000, 16, 4, "700MB"),
    "1,000 classes": (100_000, 3072, 1000, "250MB"),
    "100,000 neurons": (5000, 100_000, 31, "250MB"),
}
_FIRST_USE = "import ncd; s = ncd.testing.simulate(); ncd.dissect(s.acts, s.concepts)"


def run(setup: Setup) -> Iterator[Row]:
    """Record and dissect each case."""
    first = None
    for name, (samples, *rest) in CASES.items():
        store = setup.folder / "growth.zarr"
        arguments = json.dumps([str(store), setup.samples(samples), *rest])
        command = [sys.executable, "-m", "benchmarks.growth", arguments]
        runs = []
        for _ in range(min(3, setup.rounds)):
            runs.append(
                json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            )
            shutil.rmtree(store)
        row = {key: float(np.median([each[key] for each in runs])) for key in runs[0]}
        first = first or row["seconds"]
        yield {
            "work": "Record and dissect",
            "rival": f"{name} ({rest[-1]})",
            "ratio": row["seconds"] / first,
            **row,
        }


def startup(setup: Setup) -> Iterator[Row]:
    """The time of a new process: to import, to compile the kernels, and with them cached."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(setup.folder / "kernels")}
    for name, code in (
        ("import ncd", "import ncd"),
        ("first dissect, compiling", _FIRST_USE),
        ("first dissect, cached", _FIRST_USE),
    ):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True, env=environment)
        yield {"work": "A new process", "rival": name, "seconds": time.perf_counter() - started}


def _measure(store: str, samples: int, neurons: int, classes: int, budget: str) -> Row:
    random = np.random.default_rng(0)
    size = min(samples, 2**20 // neurons)
    values = np.maximum(random.standard_normal((size * 2, neurons), np.float32), 0)
    shares = [0.94, 0.02, 0.02, 0.02] if classes == 4 else None
    table = ncd.Concepts.from_sets({"even": range(0, classes, 2)}, range(classes))
    concepts = data.concepts() if classes == data.CLASSES else table

    def batches(total: int) -> Iterator[Any]:
        for start in range(0, total, size):
            count, offset = min(size, total - start), random.integers(size)
            yield values[offset : offset + count], random.choice(classes, count, p=shares)

    # Libraries and kernels load first, so that the peak is the job's own.
    warm = data.record([(values[:1, :3].repeat(40, 0), np.arange(40) % 2)], Path(f"{store}-warm"))
    ncd.dissect(warm, ncd.Concepts.from_sets({"t": [0]}, range(2)))
    shutil.rmtree(f"{store}-warm")

    def record() -> None:
        data.record(batches(samples), Path(store), layers=3 if neurons == 3072 else 1)

    def dissect() -> None:
        ncd.dissect(ncd.open(store), concepts, min_count=1)

    files = partial(Path(store).glob, "*/c/*/0")
    with ncd.memory_budget(budget):
        recording = measured(record)
        os.sync()  # or writing the store out would slow the dissection
        dissect()  # much of a large store has left the page cache by now
        cached = measured(dissect)
        _evict(files())
        cold = measured(dissect)
    _evict(files())
    read = measured(lambda: sum(len(file.read_bytes()) for file in files()))
    return {
        "seconds": recording["seconds"] + cached["seconds"],
        "dissect s": cached["seconds"],
        "cold dissect s": cold["seconds"],
        "cold read s": read["seconds"],
        "peak MB": max(recording["peak MB"], cached["peak MB"]),
    }


def _evict(files: Iterable[Path]) -> None:
    """Take files out of the page cache."""
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
