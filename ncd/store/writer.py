"""Streams rows to a store: whole shards, written once, beside the forward pass."""

import math
import re
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ncd.concepts.matrices import ENTRY_BYTES
from ncd.core import budget
from ncd.core.errors import LimitError, NcdError, StoreError
from ncd.store import manifest
from ncd.store.annotations import PARTS
from ncd.store.checksums import table_key
from ncd.store.columns import OWN_COLUMNS
from ncd.store.damage import DamageError
from ncd.store.finish import finish_store
from ncd.store.folders import Folder, reported
from ncd.store.journal import Columns, Entry, Journal, joined, remove_progress
from ncd.store.locks import WriterMark
from ncd.store.manifest import Manifest
from ncd.store.shards import CRC, FLOAT, Geometry
from ncd.store.sources import MAX_NEURONS, MAX_SAMPLES, tile_width

_BUFFERS = 3
_BAND_BYTES = 16_000_000
_BAND_ROWS = 2048
_LAYER_BYTES = 2_000_000
_KEPT_BYTES = 32_000_000
_CHECKPOINT_SECONDS = 5
# Our dimensions, zarr's metadata, and Windows's devices, which an extension does not free.
_RESERVED = re.compile(r"(?i)unit_|zarr\.json|(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_RESUME = "Mend that, then pass resume=True: finished work is kept."
NO_SAMPLES = "There is no labelled sample: every label is negative or masked."


def plan_store(
    widths: Mapping[str, int], groups: list[str], provenance: Manifest, entries: int = 0
) -> Manifest:
    """The manifest of a new, unfinished recording, whose rows have about `entries` annotations."""
    if (neurons := sum(widths.values())) > MAX_NEURONS:
        raise LimitError(f"These layers have {neurons:,} neurons; the limit is {MAX_NEURONS:,}.")
    # Annotations count twice, as they are copied when they are joined and cut into shards.
    row_bytes = FLOAT.itemsize * neurons + 32 * (len(groups) + 1) + 2 * ENTRY_BYTES * entries
    # Beside the buffers, a checkpoint holds two copies of one, and the batch needs room.
    copies = _BUFFERS + 3
    budget.require(copies * 16 * row_bytes, f"Recording {neurons:,} neurons", "record fewer layers")
    wanted = max(_BAND_BYTES, _LAYER_BYTES * len(widths), _BAND_ROWS * row_bytes)
    shard_rows = min(wanted, budget.budget() // copies) // row_bytes
    keys = list(provenance.get("annotations", ()))
    parts = [f"annotation_{part}" for part in PARTS if keys]
    arrays = _array_names([*OWN_COLUMNS, *groups, *widths, *parts])
    start = len(OWN_COLUMNS) + len(groups)
    column_arrays, layer_arrays = arrays[:start], arrays[start : start + len(widths)]
    annotations = {"keys": keys} | dict(zip(PARTS, arrays[start + len(widths) :], strict=False))
    return {
        "id": uuid.uuid4().hex,
        "finished": False,
        "band_rows": shard_rows,
        "layers": [
            {
                "name": name,
                "array": array,
                "units": units,
                "tile": tile_width(units),
                "checksums": table_key(array),
            }
            for (name, units), array in zip(widths.items(), layer_arrays, strict=True)
        ],
        "columns": dict(zip([*OWN_COLUMNS, *groups], column_arrays, strict=True)),
        **({"annotations": annotations} if keys else {}),
        "entries": arrays,
        "provenance": provenance,
    }


def _array_names(names: Iterable[str]) -> list[str]:
    """Folder names that are distinct and safe on any file system."""
    taken = {manifest.ROOT, manifest.PROGRESS, "sample", "annotation_entry"}
    arrays = []
    for name in names:
        array = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-80:].strip("._") or "layer"
        stem, copy = array, 1
        while array.lower() in taken or _RESERVED.match(array):
            copy += 1
            array = f"x{copy}_{stem}"
        taken.add(array.lower())
        arrays.append(array)
    return arrays


class _LayerBuffer:
    """One layer's current shard, laid out as its file will be."""

    def __init__(self, writer: "Writer", geometry: Geometry, first_chunk: int) -> None:
        self.writer, self.geometry = writer, geometry
        # Where its chunks lie among those of all layers.
        self.chunks = slice(first_chunk, first_chunk + geometry.tiles)
        self.shard, self.filled = 0, 0
        self.writing: deque[tuple[Future[None], np.ndarray]] = deque()
        self._use(geometry.new_shard())

    def add(self, values: np.ndarray) -> None:
        tile, height = self.geometry.tile, self.geometry.shard_rows
        whole, rest = divmod(self.geometry.units, tile)
        while len(values):
            part, values = values[: height - self.filled], values[height - self.filled :]
            room = self.tiles[:, self.filled : self.filled + len(part)]
            room[:whole] = part[:, : whole * tile].reshape(-1, whole, tile).swapaxes(0, 1)
            if rest:
                room[whole, :, :rest], room[whole, :, rest:] = part[:, -rest:], np.nan
            self.filled += len(part)
            if self.filled == height:
                self.flush()

    def flush(self) -> None:
        self.tiles[:, self.filled :] = np.nan
        checksums = self.writer.checksums[self.shard][self.chunks]
        written = self.writer.submit(self._write, self.shard, self.buffer, checksums)
        self.writing.append((written, self.buffer))
        self.shard, self.filled = self.shard + 1, 0
        # A recording that moves out of memory still holds half of the budget.
        most = _BUFFERS if self.writer.resumable else _BUFFERS - 1
        if len(self.writing) == most or self.writing[0][0].done():
            written, free = self.writing.popleft()
            written.result()
            self._use(free)
        else:
            self._use(self.geometry.new_shard())

    def shrink(self) -> None:
        """Make the only shard of a small recording no taller than its rows."""
        values = self.tiles[:, : self.filled]
        self.geometry = replace(self.geometry, shard_rows=self.filled)
        self._use(self.geometry.new_shard())
        self.tiles[:] = values

    def rows(self, count: int) -> np.ndarray:
        return np.hstack(list(self.tiles[:, :count]))[:, : self.geometry.units]

    def _write(self, shard: int, buffer: np.ndarray, checksums: np.ndarray) -> None:
        checksums[:] = self.geometry.write(self.writer.folder, shard, buffer)

    def _use(self, buffer: np.ndarray) -> None:
        self.buffer, self.tiles = buffer, self.geometry.tiles_in(buffer)


class Writer:
    """Takes each batch's rows, layer by layer, and then its sample columns.

    Attributes:
        rows: How many rows are in, those of an earlier run included.
        batches: For each batch so far, its fingerprint and the number of rows at its end.
        checksums: For each shard, those of all layers' chunks, filled in as they are written.
    """

    def __init__(self, folder: Folder, plan: Manifest, *, resumable: bool, resume: bool) -> None:
        self.folder, self.plan, self.resumable = folder, plan, resumable
        self.shard_rows: int = plan["band_rows"]
        self.layers: dict[str, _LayerBuffer] = {}
        chunks = 0
        for each in plan["layers"]:
            geometry = Geometry(each["array"], each["units"], each["tile"], self.shard_rows)
            self.layers[each["name"]] = _LayerBuffer(self, geometry, chunks)
            chunks += geometry.tiles
        self.checksums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(chunks, CRC))
        self.rows = 0
        self.batches: list[tuple[int, int]] = []
        self._shard, self._journalled = 0, 0
        self._columns: list[Columns] = []
        # The columns of the first shards, which `finish` then need not read from the journal.
        self._kept: dict[int, Columns] = {}
        self._room = 0 if "annotations" in plan else min(_KEPT_BYTES, budget.budget() // 64)
        self._jobs: deque[Future[None]] = deque()
        self._saved_at = time.monotonic()
        self._pool = ThreadPoolExecutor(2, "ncd-write")
        with reported("resume" if resume else "write", folder, _RESUME):
            if not resume:
                manifest.write(folder, plan)
            self.journal = Journal(folder, plan)
            self._mark = WriterMark(self.journal.folder)
            if resume:
                self._recover()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind and self.resumable:
                with suppress(NcdError):  # the first error is the one to report
                    self._checkpoint()
        finally:
            self._pool.shutdown()

    def add(self, layer: str, values: np.ndarray) -> None:
        """Copy a layer's next rows."""
        self.layers[layer].add(values)

    def note_grid(self, grid: tuple[int, ...]) -> None:
        """Forget the recording's grid if a batch has another, before any of its rows are safe."""
        if self.plan["provenance"].get("grid") not in (None, list(grid)):
            self.plan = self.plan | {"provenance": self.plan["provenance"] | {"grid": None}}
            self.submit(manifest.write, self.folder, self.plan).result()

    def end_batch(self, index: int, fingerprint: int, columns: Columns) -> None:
        """Add the columns of the rows that every layer has just been given."""
        self._columns.append(columns)
        self.rows += len(columns["label"])
        if self.rows > MAX_SAMPLES:
            raise LimitError(f"A recording holds at most {MAX_SAMPLES:,} samples.")
        if index == len(self.batches):
            self.batches.append((fingerprint, self.rows))
        if self.rows // self.shard_rows > self._shard:
            self._commit_shards()
        elif self.resumable and time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
            self._checkpoint()

    def finish(self) -> None:
        """Write the last shard and the sample columns, and then mark the store as finished."""
        if not self.rows:
            raise NcdError(NO_SAMPLES)
        height = min(self.rows, self.shard_rows)
        for layer in self.layers.values():
            if height < self.shard_rows:
                layer.shrink()
            if layer.filled:
                layer.flush()
        self._wait()

        def pieces() -> Iterable[Columns]:
            for shard in range(self._shard):
                if shard in self._kept:
                    yield self._kept[shard]
                elif entry := self.journal.read(shard):
                    yield entry.columns
                else:
                    raise StoreError(f"{self.journal.folder} is damaged. {_RESUME}")
            if self.rows % self.shard_rows:
                yield joined(self._columns)

        tables = (
            np.column_stack([row[layer.chunks] for _, row in sorted(self.checksums.items())])
            for layer in self.layers.values()
        )
        data = data_checksum(mark for mark, _ in self.batches)
        done = self.plan | {"band_rows": height, "rows": self.rows, "data": data}
        with reported("write", self.folder, _RESUME):
            self._mark.check()
            finish_store(self.folder, done, pieces, tables)
            self.resumable = False
        remove_progress(self.folder)

    def _commit_shards(self) -> None:
        columns = joined(self._columns)
        while self.rows // self.shard_rows > self._shard:
            full = {name: values[: self.shard_rows] for name, values in columns.items()}
            columns = {name: values[self.shard_rows :] for name, values in columns.items()}
            if self._room > 0:
                self._kept[self._shard] = full
                self._room -= sum(values.nbytes for values in full.values())
            ended = self.batches[self._journalled :]
            entry = Entry(self._shard, full, ended, self.checksums[self._shard])
            self.submit(self.journal.write, entry, after=list(self._jobs))
            self._shard, self._journalled, self._columns = (
                self._shard + 1,
                len(self.batches),
                [columns],
            )
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> None:
        count = self.rows - self._shard * self.shard_rows
        # After an error, some layers may be a shard ahead, and no longer hold these rows.
        if 0 < count < self.shard_rows and all(
            each.shard == self._shard for each in self.layers.values()
        ):
            values = [layer.rows(count) for layer in self.layers.values()]
            ended = self.batches[self._journalled :]
            tail = Entry(self._shard, joined(self._columns), ended, np.empty(0, CRC), values)
            self._wait()
            self.submit(self.journal.write, tail)
        self._saved_at = time.monotonic()

    def submit(self, action: Any, *args: Any, after: Iterable[Future[None]] = ()) -> Future[None]:
        """Write in the background, once the jobs `after` have succeeded."""

        def run() -> None:
            for earlier in after:
                earlier.result()
            with reported("write", self.folder, _RESUME):
                self._mark.check()
                action(*args)

        while self._jobs and self._jobs[0].done():
            self._jobs[0].result()
            self._jobs.popleft()
        self._jobs.append(self._pool.submit(run))
        return self._jobs[-1]

    def _wait(self) -> None:
        for job in self._jobs:
            job.result()

    def _recover(self) -> None:
        """Take over the shards of an earlier run, up to the first one that is not intact."""
        while (entry := self.journal.read(self._shard)) and self._intact(entry):
            self.checksums[self._shard] = entry.checksums
            self.batches += entry.batches
            self._shard += 1
        self.journal.forget_from(self._shard)
        self.rows, self._journalled = self._shard * self.shard_rows, len(self.batches)
        for layer in self.layers.values():
            layer.shard = self._shard
        if tail := self.journal.read(self._shard, tail=True):
            for layer, values in zip(self.layers.values(), tail.values, strict=True):
                layer.add(values)
            self._columns, self.batches = [tail.columns], self.batches + tail.batches
            self.rows += len(tail.columns["label"])
        else:
            self.journal.folder.child("tail").remove()

    def _intact(self, entry: Entry) -> bool:
        try:
            for layer in self.layers.values():
                layer.geometry.check(self.folder, entry.shard, entry.checksums[layer.chunks])
        except DamageError:
            return False
        return True


def data_checksum(fingerprints: Iterable[int]) -> str:
    """One checksum of all the batches."""
    return manifest.checksum(np.fromiter(fingerprints, "<u8").tobytes())


def disk_bytes(plan: Manifest, rows: float) -> float:
    """How much disk a recording of so many rows takes."""
    stored = rows if rows <= plan["band_rows"] else rows + -rows % plan["band_rows"]
    units = sum(math.ceil(each["units"] / each["tile"]) * each["tile"] for each in plan["layers"])
    return stored * units * FLOAT.itemsize + rows * 8 * len(plan["columns"])
