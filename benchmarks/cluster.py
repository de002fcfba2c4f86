"""The memory of Dask's workers and of their client, at ten million samples."""

import threading
from collections.abc import Iterator

import numpy as np
import psutil

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, measured

_BUDGET, _UNITS, _BATCH = "500MB", 32, 50_000


def run(setup: Setup) -> Iterator[Row]:
    """Two worker processes of one thread, on this machine. Each may add the budget to itself."""
    import distributed

    values, _ = data.layer(_BATCH, _UNITS)
    random, count = np.random.default_rng(0), max(1, setup.samples(10_000_000) // _BATCH)
    batches = (
        ({"a": values}, random.integers(data.CLASSES, size=_BATCH), {"speaker": number % 50})
        for number in range(count)
    )
    acts, concepts = ncd.write_arrays(batches, setup.folder / "long.zarr"), data.concepts()
    few, found = acts.select(np.arange(len(acts)) < _BATCH), ncd.dissect(acts, concepts)
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **local) as cluster,
        distributed.Client(cluster) as client,
        ncd.memory_budget(_BUDGET),
    ):
        executor = client.get_executor(pure=False)
        client.run(ncd.profile, few)  # so that libraries and kernels are loaded
        before = client.run(_watch)
        for name, call in {
            "profile": lambda: ncd.profile(acts, executor=executor),
            "compare": lambda: ncd.compare(found, acts, "speaker", executor=executor),
        }.items():
            own = measured(call, children=False)
            added = max(peak - before[worker] for worker, peak in client.run(_highest).items())
            yield {"work": f"Dask, {_BUDGET}", "rival": name, **own, "worker MB": added / 1e6}


_seen: list[int] = []


def _watch() -> int:
    """Start to note this worker's memory, and return what it has now."""
    process, never = psutil.Process(), threading.Event()

    def note() -> None:
        while not never.wait(0.005):
            _seen[0] = max(_seen[0], process.memory_info().rss)

    _seen.append(process.memory_info().rss)
    threading.Thread(target=note, daemon=True).start()
    return _seen[0]


def _highest() -> int:
    return _seen[0]
