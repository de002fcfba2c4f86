"""`dissect` on annotations, against NumPy's bare scores, and as the job grows."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race

_GRID, _MASKS = (14, 20), 59


def run(setup: Setup) -> Iterator[Row]:
    """All of ncd's times include the join and the test against chance, and NumPy's have neither."""
    yield from _correlations(setup)
    yield from _overlaps(setup)


def growth(setup: Setup) -> Iterator[Row]:
    """Ten times the samples, from a store and in the default budget; and many sparse concepts."""
    random, first = np.random.default_rng(0), None
    values = data.layer(setup.samples(data.SAMPLES), 1024)[0]
    for times, count in ((1, 100), (10, 100), (1, 10_000)):
        batches = [({"layer": each},) for each in np.array_split(values, 40)] * times
        acts = ncd.write_arrays(batches, store=setup.folder / f"{times}-{count}.zarr")
        if count == 100:
            table = _mixed(random, len(acts))
        else:
            table = sparse.random_array((len(acts), count), density=5e-4, rng=random) > 0
        annotations, seconds = ncd.Annotations(table), []
        for _ in range(min(3, setup.rounds)):
            started = time.perf_counter()
            ncd.dissect(acts, annotations)
            seconds.append(time.perf_counter() - started)
        tracemalloc.start()
        ncd.dissect(acts, annotations)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        first = first or np.median(seconds)
        yield {
            "work": "dissect annotations, 1,024 neurons",
            "rival": f"{len(acts):,} samples, {count:,} concepts",
            "seconds": np.median(seconds),
            "ratio": np.median(seconds) / first,
            "peak MB": peak / 1e6,
        }


def _mixed(random: np.random.Generator, samples: int) -> np.ndarray:
    """80 concepts that from 0.1% to half of the samples have, and 20 real ones."""
    table = random.random((samples, 100), np.float32)
    table[:, :80] = table[:, :80] < np.geomspace(0.001, 0.5, 80)
    return table


def _correlations(setup: Setup) -> Iterator[Row]:
    random = np.random.default_rng(0)
    values = data.layer(setup.samples(data.SAMPLES), 3072)[0]
    speakers = np.arange(len(values)) * 60 // len(values)
    acts = ncd.from_arrays({"layer": values}, groups={"speaker": speakers})
    for name, table in (
        ("80 binary and 20 real concepts", _mixed(random, len(values))),
        ("100 real concepts", random.standard_normal((len(values), 100), np.float32)),
        ("100 attributes of 60 speakers", (random.random((60, 100)) < 0.4)[speakers].astype("f4")),
    ):
        values[:, :100] += table
        expected = _correlation(values, table)
        rivals: dict[str, Callable[[], Any]] = {
            "NumPy's correlation matrix": lambda table=table: _correlation(values, table),  # type: ignore[misc]
            "ncd": lambda table=table: ncd.dissect(acts, ncd.Annotations(table)),  # type: ignore[misc]
        }
        yield from race(f"Pearson, {name}", rivals, setup.rounds, check=_agreeing(expected))


def _correlation(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    standard = (table - table.mean(axis=0)) / table.std(axis=0)
    return values.T @ standard / (len(values) * values.std(axis=0)[:, None])


def _overlaps(setup: Setup) -> Iterator[Row]:
    """Masks are rectangles, in from one image to all of them, as those of clothes are."""
    random = np.random.default_rng(0)
    images = -(-setup.samples(280_000) // np.prod(_GRID))
    masks = np.zeros((images, *_GRID, _MASKS), np.float32)
    for mask, count in enumerate(np.geomspace(2, images, _MASKS).astype(int)):
        for image in random.permutation(images)[:count]:
            top, left, height, width = random.integers((0, 0, 2, 2), (*_GRID, 7, 7))
            masks[image, top : top + height, left : left + width, mask] = 1
    table = masks.reshape(-1, _MASKS)
    values = data.layer(len(table), 1024)[0]
    values[:, :_MASKS] += 2 * table
    acts = ncd.from_arrays({"layer": values}, items=np.arange(images).repeat(np.prod(_GRID)))
    annotations = ncd.Annotations(table, on="sample")

    def plain() -> np.ndarray:
        tops = (values > np.quantile(values, 0.995, axis=0)).astype(np.float32)
        both = tops.T @ table
        return both / (tops.sum(axis=0)[:, None] + table.sum(axis=0) - both)

    rivals: dict[str, Callable[[], Any]] = {
        "ncd": lambda: ncd.dissect(acts, annotations, method="iou"),
        "np.quantile and a matrix product": plain,
    }
    yield from race(f"IoU, {_MASKS} masks", rivals, setup.rounds, check=_agreeing(plain()))


def _agreeing(expected: np.ndarray) -> Callable[[str, Any], None]:
    def check(_name: str, result: Any) -> None:
        if isinstance(result, ncd.Dissection):
            result = result.scores.sel(concept=list(result.concepts.names))
        np.testing.assert_allclose(result, expected, atol=2e-3)

    return check
