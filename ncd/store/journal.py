"""What an unfinished recording has done so far, kept in its `progress` folder.

An entry follows the layers' shards of its rows, so the entries say which rows are safe. The rows of
a shard that is not full yet are saved now and then as the tail. An entry is a checksum, a line of
JSON that describes its arrays, and their bytes.
"""

import json
import math
import uuid
from dataclasses import dataclass, field

import numpy as np

from ncd.core.errors import StoreError
from ncd.store.folders import Folder, RemoteFolder, reported
from ncd.store.manifest import PROGRESS, checksum, foreign_files

Columns = dict[str, np.ndarray]


@dataclass
class Entry:
    """A shard's sample columns, and each batch that ended with it: (fingerprint, rows so far)."""

    shard: int
    columns: Columns
    batches: list[tuple[int, int]]
    # The tail alone holds its layers' values.
    values: list[np.ndarray] = field(default_factory=list)


class Journal:
    """Reads and writes the entries of one recording."""

    def __init__(self, store: Folder, columns: list[str]) -> None:
        self.folder, self.columns = store.child(PROGRESS), columns
        # A URL has no lock: the latest writer leaves its mark, and an earlier one then stops.
        self._mark = uuid.uuid4().hex.encode() if isinstance(store, RemoteFolder) else None
        if self._mark:
            self.folder.write("writer", self._mark)

    def check_sole_writer(self) -> None:
        """Stop if another writer has taken the store over."""
        if self._mark and (
            "writer" not in self.folder.names() or self.folder.read("writer") != self._mark
        ):
            raise StoreError(f"Another writer has taken over {self.folder}. This one stops.")

    def write(self, entry: Entry) -> None:
        """Save an entry, as the tail if it holds values."""
        batches = np.array(entry.batches, "<u8").reshape(-1, 2)
        arrays = [batches, *(entry.columns[name] for name in self.columns), *entry.values]
        header = json.dumps([entry.shard, [(each.dtype.str, each.shape) for each in arrays]])
        body = b"".join([header.encode(), b"\n", *(each.tobytes() for each in arrays)])
        self.folder.write(
            "tail" if entry.values else str(entry.shard), checksum(body).encode() + body
        )

    def read(self, shard: int, *, tail: bool = False) -> Entry | None:
        """A shard's entry, or None if it is missing or damaged."""
        try:
            data = self.folder.read("tail" if tail else str(shard))
        except FileNotFoundError:
            return None
        if data[:16] != checksum(memoryview(data)[16:]).encode():
            return None
        offset = data.index(b"\n") + 1
        stored_shard, layout = json.loads(data[16:offset])
        arrays = []
        for dtype, shape in layout:
            arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        batches, *rest = arrays
        columns = dict(zip(self.columns, rest, strict=False))
        entry = Entry(shard, columns, list(map(tuple, batches.tolist())), rest[len(columns) :])
        return entry if stored_shard == shard else None

    def forget_from(self, shard: int) -> None:
        """Delete the entries from `shard` on, whose rows are to be written again."""
        for name in self.folder.names():
            if name.isdigit() and int(name) >= shard:
                self.folder.child(name).remove()


def remove_progress(store: Folder) -> None:
    """Delete a finished store's journal, unless someone has put other files in its folder."""
    with reported("tidy", store, "The recording is whole. Pass resume=True to tidy it."):
        if PROGRESS in store.names() and not any(
            key.startswith(f"{PROGRESS}/") for key in foreign_files(store)
        ):
            store.child(PROGRESS).remove()


def joined(pieces: list[Columns]) -> Columns:
    """Join the columns of several batches or shards."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
