"""`dissect` and `compare` from disk, at the paper's size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race
from ncd.core.threads import cores


def run(setup: Setup) -> Iterator[Row]:
    """Against the obvious NumPy script, without the chance level, and against one profile."""
    values, labels = data.layer(setup.samples(data.SAMPLES), 3072)
    speakers = np.arange(len(labels)) * data.GROUPS // len(labels)
    parts = [np.array_split(each, 40) for each in (values, labels, speakers)]
    batches = [(x, y, {"speaker": s}) for x, y, s in zip(*parts, strict=True)]
    acts, concepts = data.record(batches, setup.folder / "analysis.zarr"), data.concepts()
    found = ncd.dissect(acts, concepts)

    def same_scores(_name: str, result: Any) -> None:
        scores = (
            result.scores.sel(concept=list(concepts.names))
            if isinstance(result, ncd.Dissection)
            else result
        )
        np.testing.assert_allclose(
            scores, found.scores.sel(concept=list(concepts.names)), atol=1e-5
        )

    rivals: dict[str, Callable[[], Any]] = {
        "ncd": lambda: ncd.dissect(acts, concepts),
        "NumPy script, data in RAM": lambda: _script(values, labels, concepts.matrix),
    }
    yield from race("dissect from disk", rivals, setup.rounds, check=same_scores)
    rivals = {"without": lambda: ncd.dissect(acts, concepts, permutations=0), "with": rivals["ncd"]}
    yield from race("dissect's chance level", rivals, 3 * setup.rounds, check=same_scores)

    def all_samples(_name: str, result: Any) -> None:
        np.testing.assert_equal(result["counts"].sum().item(), len(labels))

    rivals = {
        "profile": lambda: ncd.profile(acts),
        "compare": lambda: ncd.compare(found, acts, "speaker"),
    }
    yield from race(f"compare, {data.GROUPS} groups", rivals, 3 * setup.rounds, check=all_samples)


def _script(values: np.ndarray, labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Normalise, take medians, apply Eq. 1; on as many threads as ncd has."""
    highest = values.max(axis=0)
    with ThreadPoolExecutor(cores()) as pool:
        per_class = pool.map(
            lambda k: np.median(values[labels == k] / highest, axis=0), range(len(table))
        )
        medians = np.stack(list(per_class))
    return np.stack(
        [medians[c == 1].mean(axis=0) - medians[c == 0].mean(axis=0) for c in table.T], 1
    )
