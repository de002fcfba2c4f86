"""What an unfinished recording has done so far, kept in its `progress` folder.

An entry follows the layers' shards of its rows, so the entries say which rows are safe. The rows of
a shard that is not full yet are saved now and then as the tail. An entry is a series of arrays in
NumPy's format, followed by its checksum.
"""

import io
from dataclasses import dataclass, field

import numpy as np

from ncd.core.files import is_draft
from ncd.store.annotations import PARTS, put_together, taken_apart
from ncd.store.columns import ANNOTATIONS, Columns
from ncd.store.folders import Folder, reported
from ncd.store.manifest import PROGRESS, Manifest, checksum, foreign_files

_TIDY = "The recording is whole and can be opened. Pass resume=True to remove its working files."


@dataclass
class Entry:
    """A shard's sample columns, and each batch that ended with it: (fingerprint, rows so far)."""

    shard: int
    columns: Columns
    batches: list[tuple[int, int]]
    # Of the shard's chunks, layer after layer. The tail has none yet.
    checksums: np.ndarray
    # The tail alone holds its layers' values.
    values: list[np.ndarray] = field(default_factory=list)


class Journal:
    """Reads and writes the entries of one recording."""

    def __init__(self, store: Folder, plan: Manifest) -> None:
        self.folder = store.child(PROGRESS)
        self._recording, self._columns = plan["id"], list(plan["columns"])
        self._annotations = plan["provenance"].get("annotations")

    def write(self, entry: Entry) -> None:
        """Save an entry, as the tail if it holds values."""
        arrays = [
            np.array(f"{self._recording}/{entry.shard}"),
            np.array(entry.batches, np.uint64).reshape(-1, 2),
            entry.checksums,
            *(entry.columns[name] for name in self._columns),
            *(taken_apart(entry.columns[ANNOTATIONS]) if self._annotations else ()),
            *entry.values,
        ]
        file = io.BytesIO()
        for array in arrays:
            np.save(file, array, allow_pickle=False)
        file.write(checksum(file.getbuffer()).encode())
        self.folder.write("tail" if entry.values else str(entry.shard), file.getbuffer())

    def read(self, shard: int, *, tail: bool = False) -> Entry | None:
        """A shard's entry, or None if it is missing, damaged, or not this shard's."""
        try:
            data = self.folder.read("tail" if tail else str(shard))
        except FileNotFoundError:
            return None
        if data[-16:] != checksum(memoryview(data)[:-16]).encode():
            return None
        file, arrays = io.BytesIO(data), []
        while file.tell() < len(data) - 16:
            arrays.append(np.load(file, allow_pickle=False))
        place, batches, checksums, *rest = arrays
        count = len(self._columns)
        end = count + (len(PARTS) if self._annotations else 0)
        if place != f"{self._recording}/{shard}" or tail != (len(rest) > end):
            return None
        columns = dict(zip(self._columns, rest, strict=False))
        if self._annotations:
            columns[ANNOTATIONS] = put_together(rest[count:end], self._annotations)
        return Entry(shard, columns, list(map(tuple, batches.tolist())), checksums, rest[end:])

    def forget_from(self, shard: int) -> None:
        """Delete the entries from `shard` on, whose rows are to be written again."""
        for name in self.folder.names():
            if name.isdigit() and int(name) >= shard:
                self.folder.child(name).remove()


def remove_progress(store: Folder) -> None:
    """Delete a finished store's drafts, and its journal unless other files are in its folder."""
    with reported("tidy", store, _TIDY):
        if PROGRESS not in store.names():
            return
        for key in (keys := store.keys()):
            if is_draft(key.rpartition("/")[2]):
                store.child(key).remove()
        if not any(key.startswith(f"{PROGRESS}/") for key in foreign_files(keys)):
            store.child(PROGRESS).remove()
