"""Streams rows to a store: whole shards, written once, beside the forward pass."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ncd.core import budget
from ncd.core.errors import LimitError, NcdError, StoreError
from ncd.store import manifest
from ncd.store.columns import NO_SAMPLES, Columns, concatenated
from ncd.store.damage import DamageError
from ncd.store.finish import finish_store
from ncd.store.folders import Folder, reported
from ncd.store.journal import Entry, Journal, remove_progress
from ncd.store.locks import WriterMark
from ncd.store.manifest import Manifest
from ncd.store.planning import BUFFERS
from ncd.store.shards import CRC, Geometry
from ncd.store.sources import MAX_SAMPLES

_KEPT_BYTES = 32_000_000
_CHECKPOINT_SECONDS = 5
_RESUME = "Mend that, then pass resume=True: finished work is kept."
_TEMPORARY = (
    "The values outgrew the memory budget, and went to this temporary folder. Set TMPDIR to a "
    "disk with more room, raise ncd.memory_budget, or name a `store` to record to."
)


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
        done = 0
        while done < len(values):
            part = values[done : done + height - self.filled]
            rows = slice(self.filled, self.filled + len(part))
            done, self.filled = done + len(part), rows.stop
            if rest:
                last = self.tiles[whole, rows]
                last[:, :rest], last[:, rest:], part = part[:, -rest:], np.nan, part[:, :-rest]
            self.tiles[:whole, rows] = part.reshape(-1, whole, tile).swapaxes(0, 1)
            if self.filled == height:
                self.flush()

    def flush(self) -> None:
        self.tiles[:, self.filled :] = np.nan
        checksums = self.writer.checksums[self.shard][self.chunks]
        written = self.writer.submit(self._write, self.shard, self.buffer, checksums)
        self.writing.append((written, self.buffer))
        self.shard, self.filled = self.shard + 1, 0
        # A recording that moves out of memory still holds half of the budget.
        most = BUFFERS if self.writer.resumable else BUFFERS - 1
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
        resumable: Whether the folder is a store of the user's, and not a temporary one.
        rows: How many rows are in, those of an earlier run included.
        batches: For each batch so far, its fingerprint and the number of rows at its end.
        checksums: For each shard, those of all layers' chunks, filled in as they are written.
    """

    def __init__(self, folder: Folder, plan: Manifest, *, resumable: bool, resume: bool) -> None:
        self.folder, self.plan, self.resumable = folder, plan, resumable
        self._mend = _RESUME if resumable else _TEMPORARY
        self.shard_rows: int = plan["band_rows"]
        self.layers: dict[str, _LayerBuffer] = {}
        chunks = 0
        for each in plan["layers"]:
            geometry = Geometry.of(each, self.shard_rows)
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
        with reported("resume" if resume else "write", folder, self._mend):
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
                    raise StoreError(
                        f"The journal in {self.journal.folder} was damaged during the recording. "
                        + ("Pass resume=True to mend it." if self.resumable else "Record again.")
                    )
            if self.rows % self.shard_rows:
                yield concatenated(self._columns)

        tables = (
            np.column_stack([row[layer.chunks] for _, row in sorted(self.checksums.items())])
            for layer in self.layers.values()
        )
        data = data_checksum(mark for mark, _ in self.batches)
        done = self.plan | {"band_rows": height, "rows": self.rows, "data": data}
        with reported("write", self.folder, self._mend):
            self._mark.check()
            finish_store(self.folder, done, pieces, tables)
            self.resumable = False
        remove_progress(self.folder)

    def _commit_shards(self) -> None:
        columns = concatenated(self._columns)
        while self.rows // self.shard_rows > self._shard:
            full = {name: values[: self.shard_rows] for name, values in columns.items()}
            columns = {name: values[self.shard_rows :] for name, values in columns.items()}
            if self._room > 0:
                self._kept[self._shard] = full
                self._room -= sum(values.nbytes for values in full.values())
            ended = self.batches[self._journalled :]
            entry = Entry(self._shard, full, ended, self.checksums[self._shard])
            self.submit(self.journal.write, entry, after=list(self._jobs))
            self._shard += 1
            self._journalled, self._columns = len(self.batches), [columns]
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> None:
        count = self.rows - self._shard * self.shard_rows
        # After an error, some layers may be a shard ahead, and no longer hold these rows.
        if 0 < count < self.shard_rows and all(
            each.shard == self._shard for each in self.layers.values()
        ):
            values = [layer.rows(count) for layer in self.layers.values()]
            ended = self.batches[self._journalled :]
            tail = Entry(self._shard, concatenated(self._columns), ended, np.empty(0, CRC), values)
            self._wait()
            self.submit(self.journal.write, tail)
        self._saved_at = time.monotonic()

    def submit(self, action: Any, *args: Any, after: Iterable[Future[None]] = ()) -> Future[None]:
        """Write in the background, once the jobs `after` have succeeded."""

        def run() -> None:
            for earlier in after:
                earlier.result()
            with reported("write", self.folder, self._mend):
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
