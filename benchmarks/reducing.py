"""Medians and histograms of data in memory, against other libraries."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race

BINS = 20


def run(setup: Setup) -> Iterator[Row]:
    """One thread each, and then two threads against one."""
    torch.set_num_threads(1)
    for kind in ("ReLU", "signed"):
        yield from _races(
            setup, kind, *data.layer(setup.samples(data.SAMPLES), 1024, signed=kind == "signed")
        )


def _races(setup: Setup, kind: str, values: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    acts = ncd.from_arrays({"x": values}, labels)

    def profile(threads: int, *reducers: str) -> Any:
        with ThreadPoolExecutor(threads) as pool:
            return ncd.profile(acts, reducers=reducers, min_count=1, executor=pool)

    def rates(seconds: float) -> Row:
        return {"ns/value": seconds * 1e9 / values.size}

    ours = profile(1, "median", "histogram")
    low, span = ours["low"].values, (ours["high"] - ours["low"]).values

    def same_medians(name: str, medians: np.ndarray) -> None:
        if name == "torch.median":  # it takes the lower of two middle values
            expected = _per_class(
                lambda x: np.quantile(x, 0.5, axis=0, method="lower"), values[:, :64], labels
            )
            np.testing.assert_array_equal(medians[:, :64], expected)
        elif name == "one read (np.sum)":
            np.testing.assert_allclose(medians, values.sum(dtype=float), 1e-3)
        elif name != "ncd":
            np.testing.assert_allclose(((medians - low) / span).T, ours["medians"], atol=1e-6)

    medians: dict[str, Callable[[], Any]] = {
        "ncd": partial(profile, 1, "median"),
        "one read (np.sum)": values.sum,
        "np.sort on tiles": partial(_tiled_sort, values, labels),
        "torch.median": partial(
            _per_class, lambda x: torch.from_numpy(x).median(0).values, values, labels
        ),
        "np.median": partial(_per_class, partial(np.median, axis=0), values, labels),
    }
    if find_spec("flox") and kind == "ReLU":
        import flox

        medians["flox"] = lambda: flox.groupby_reduce(values.T, labels, func="median")[0].T
    yield from race(f"Medians, {kind}", medians, setup.rounds, check=same_medians, rates=rates)

    def same_counts(name: str, counts: np.ndarray) -> None:
        # In float32 the peers put a few values that lie on an edge into the next bin.
        if name != "ncd" and np.abs(counts - ours["histograms"].values).sum() > 1e-5 * values.size:
            raise AssertionError(f"{name} gives other histograms")

    histograms: dict[str, Callable[[], Any]] = {
        "ncd": partial(profile, 1, "histogram"),
        "np.bincount": partial(_bincount, values, labels),
    }
    if find_spec("fast_histogram"):
        histograms["fast-histogram"] = partial(_fast_histogram, values, labels)
    yield from race(f"Histograms, {kind}", histograms, setup.rounds, check=same_counts, rates=rates)

    def identical(_name: str, result: Any) -> None:
        np.testing.assert_array_equal(result["medians"], ours["medians"])

    threads = {
        f"ncd, {n} thread{'s' * (n > 1)}": partial(profile, n, "median", "histogram")
        for n in (2, 1)
    }
    yield from race(
        f"Both reducers, {kind}", threads, 3 * setup.rounds, check=identical, rates=rates
    )


def _per_class(
    reduce: Callable[[np.ndarray], Any], values: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    return np.stack([reduce(values[labels == label]) for label in range(data.CLASSES)])


def _tiled_sort(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    medians = np.empty((data.CLASSES, values.shape[1]))
    for label in range(data.CLASSES):
        rows = np.flatnonzero(labels == label)
        middle = [(len(rows) - 1) // 2, len(rows) // 2]
        for start in range(0, values.shape[1], 64):
            tile = values[rows, start : start + 64].T.copy()
            tile.sort(axis=1)
            medians[label, start : start + 64] = tile[:, middle].mean(axis=1)
    return medians


def _scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low = np.minimum(values.min(axis=0), 0)
    return low, np.maximum(values.max(axis=0), 0) - low


def _bincount(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In pieces that stay in the cache, which is this method at its fastest."""
    (low, span), units = _scale(values), values.shape[1]
    counts, offsets = np.zeros((data.CLASSES, units * BINS), int), np.arange(units) * BINS
    for label in range(data.CLASSES):
        rows = np.flatnonzero(labels == label)
        for start in range(0, len(rows), 128):
            bins = np.minimum((values[rows[start : start + 128]] - low) * (BINS / span), BINS - 1)
            counts[label] += np.bincount(
                (bins.astype(int) + offsets).ravel(), minlength=units * BINS
            )
    return counts.reshape(-1, units, BINS).swapaxes(0, 1)


def _fast_histogram(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from fast_histogram import histogram1d

    low, span = _scale(values)
    ranges = list(zip(low.tolist(), ((low + span) + span * 2e-7).tolist(), strict=True))

    def of_class(rows: np.ndarray) -> list[np.ndarray]:
        return [
            histogram1d(unit, BINS, limits)
            for unit, limits in zip(rows.T.copy(), ranges, strict=True)
        ]

    return _per_class(of_class, values, labels).swapaxes(0, 1)
