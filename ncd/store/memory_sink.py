"""The sink that keeps a stream in memory, and moves it to a temporary store if it outgrows that."""

import json
import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ncd.core import budget
from ncd.core.errors import NcdError
from ncd.core.provenance import Provenance
from ncd.store import columns
from ncd.store.activations import Activations
from ncd.store.annotations import by_name, taken_apart
from ncd.store.columns import NO_SAMPLES, Columns, stacked
from ncd.store.disk_sink import write_rows
from ncd.store.folders import LocalFolder
from ncd.store.manifest import Manifest, widths
from ncd.store.planning import check_disk
from ncd.store.reader import open_folder
from ncd.store.shards import FLOAT
from ncd.store.sources import ArraySource
from ncd.store.stream import Rows, Stream
from ncd.store.writer import Writer

# What Python and NumPy take for each array, which outweighs the values of a small batch.
_ARRAY_BYTES = 256


def keep(stream: Stream) -> Activations:
    """Hold the rows in up to half of the budget. The other half is for working on them."""
    room = budget.budget() // 2
    row_bytes = FLOAT.itemsize * sum(units for _, units in widths(stream.plan))
    if stream.expected_rows * row_bytes > room:
        check_disk(LocalFolder(Path(tempfile.gettempdir())), stream.plan, stream.expected_rows)
    held = _Held(stream.plan, int(stream.expected_rows), room // row_bytes)
    with stream.progress("memory or a temporary folder"):
        batches = stream.computed(stream.steps)
        for _, rows in batches:
            arrays = [*rows.layers.values(), *rows.columns.values()]
            if columns.ANNOTATIONS in rows.columns:  # the last of them
                arrays += taken_apart(arrays.pop())
            room -= sum([array.nbytes for array in arrays]) + _ARRAY_BYTES * len(arrays)
            if room < 0:
                return _spilled(chain(held.given_up(), [(0, rows)], batches), stream.plan)
            held.add(rows)
    held.resize(held.filled)
    return _in_memory(held.layers, held.batches, stream.plan)


class _Held:
    """Each layer in one array that grows in place, up to `most` rows, and the batches' columns."""

    def __init__(self, plan: Manifest, expected: int, most: int) -> None:
        self._most, self._height, self.filled = most, min(expected, most), 0
        self.layers = {name: np.empty((self._height, units), FLOAT) for name, units in widths(plan)}
        self.batches: deque[Rows] = deque()

    def add(self, rows: Rows) -> None:
        start, self.filled = self.filled, self.filled + len(rows.columns["label"])
        if self.filled > self._height:
            self.resize(min(self.filled * 9 // 8, self._most))
        for name, values in rows.layers.items():
            self.layers[name][start : self.filled] = values
        self.batches.append(rows._replace(layers={}))

    def resize(self, height: int) -> None:
        self._height = height
        for array in self.layers.values():
            array.resize((height, array.shape[1]), refcheck=False)  # no view of it is kept

    def given_up(self) -> Iterator[tuple[int, Rows]]:
        """The batches again, which are then no longer held."""
        layers, self.layers, stop = self.layers, {}, 0
        while self.batches:
            rows = self.batches.popleft()
            start, stop = stop, stop + len(rows.columns["label"])
            yield 0, rows._replace(layers={k: v[start:stop].copy() for k, v in layers.items()})


def _in_memory(layers: dict[str, np.ndarray], held: deque[Rows], plan: Manifest) -> Activations:
    """What `open_folder` would give for a store of these rows."""
    made = json.loads(json.dumps(plan["provenance"]))
    if any(rows.grid != held[0].grid for rows in held):
        made["grid"] = None
    provenance = Provenance.from_stored(made | {"recording": plan["id"]})
    sources = {k: ArraySource(v, 0, v.shape[1], owned=True) for k, v in layers.items()}
    table = {name: _taken([rows.columns for rows in held], name) for name in plan["columns"]}
    if not len(labels := table.pop("label")):
        raise NcdError(NO_SAMPLES)
    classes, codes = columns.classes_and_codes(labels, provenance.classes)
    for name, values in table.items():
        if values.dtype.kind == "U":
            where, distinct = pd.factorize(values)
            table[name] = distinct.astype(object)[where]
    read = None
    if names := provenance.annotations:
        read = partial(by_name, _taken([rows.columns for rows in held], columns.ANNOTATIONS), names)
    return Activations(
        sources, codes, classes, provenance.groups, table.__getitem__, None, provenance, read
    )


def _taken(pieces: list[Columns], name: str) -> Any:
    """Join one array and free its pieces, so that no more than one is ever held twice."""
    return stacked([piece.pop(name) for piece in pieces])


def _spilled(batches: Iterable[tuple[int, Rows]], plan: Manifest) -> Activations:
    temporary = _Temporary()
    folder = LocalFolder(temporary.path)
    try:
        with Writer(folder, plan, resumable=False, resume=False) as writer:
            write_rows(writer, batches)
    except BaseException:
        temporary.remove()
        raise
    return open_folder(folder, owner=temporary)


class _Temporary:
    """A folder that lasts as long as this object, and that a forked worker does not delete."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ncd-"))
        self.remove = weakref.finalize(self, self._remove, self.path, os.getpid())

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    @staticmethod
    def _remove(path: Path, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)
