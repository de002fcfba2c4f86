"""Labels as text, in Python and in a file, and long lists of top samples."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race


def run(setup: Setup) -> Iterator[Row]:
    """A million samples of 16 units."""
    values, labels = data.layer(setup.samples(1_000_000), 16)
    names = np.char.add("class ", labels.astype(str))
    counts = np.sort(np.bincount(labels))

    def same_counts(_name: str, acts: ncd.Activations) -> None:
        np.testing.assert_array_equal(np.sort(acts.class_counts()), counts)

    forms = {"integers": labels, "NumPy text": names, "a list of text": names.tolist()}
    rivals: dict[str, Callable[[], Any]] = {
        name: partial(ncd.from_arrays, {"a": values}, own) for name, own in forms.items()
    }
    yield from race("from_arrays", rivals, setup.rounds, check=same_counts)
    model, starts = torch.nn.Sequential(torch.nn.Identity()), range(0, len(values), 1024)
    for name, own in forms.items():
        batches = [(torch.from_numpy(values[i : i + 1024]), own[i : i + 1024]) for i in starts]
        rivals[name] = partial(ncd.record, model, batches, "0")
    yield from race("record", rivals, setup.rounds, check=same_counts)
    yield from _command(setup, values, labels)

    def top(size: int) -> Any:
        acts = ncd.from_arrays({"a": values[:size]}, labels[:size])
        return size, ncd.top_samples(acts, "a", 0, size // 10)["activation"]

    def same_values(_name: str, result: Any) -> None:
        size, found = result
        np.testing.assert_array_equal(found, np.sort(values[:size, 0])[::-1][: size // 10])

    rivals = {f"{size:,} rows": partial(top, size) for size in (len(values) // 10, len(values))}
    yield from race("top_samples, a tenth of the rows", rivals, setup.rounds, check=same_values)


def _command(setup: Setup, values: np.ndarray, labels: np.ndarray) -> list[Row]:
    folder = setup.folder
    np.save(folder / "values.npy", values)
    np.save(folder / "labels.npy", labels)
    np.savetxt(folder / "labels.csv", labels, "%d", header="label", comments="")
    ncd.tables.write_csv(data.concepts().to_frame().rename_axis("class"), folder / "traits.csv")

    def dissect(file: str) -> bytes:
        arguments = ["dissect", "values.npy", "traits.csv", "--labels", file]
        command = [sys.executable, "-m", "ncd", *arguments]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout

    expected = dissect("labels.npy")
    return race(
        "ncd dissect",
        {file: partial(dissect, file) for file in ("labels.npy", "labels.csv")},
        setup.rounds,
        check=lambda _name, output: np.testing.assert_equal(output, expected),
    )
