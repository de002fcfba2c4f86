"""What an unfinished recording has done so far, kept in its `progress` folder.

A band's entry is written after its shards, so the entries say which rows are safe. The rows of
a band that is not full yet are saved now and then as the tail.
"""

import io
import uuid
import zipfile
from dataclasses import dataclass, field

import numpy as np

from ncd.errors import StoreError
from ncd.store.folders import Folder, RemoteFolder
from ncd.store.manifest import PROGRESS

Columns = dict[str, np.ndarray]


@dataclass
class Entry:
    """A band's sample columns, and each batch that ended with it: (fingerprint, rows so far)."""

    band: int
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
            self.folder.write("writer", [self._mark])

    def check_sole_writer(self) -> None:
        """Stop if another writer has taken the store over."""
        if self._mark and (
            "writer" not in self.folder.names() or self.folder.read("writer") != self._mark
        ):
            raise StoreError(f"Another writer has taken over {self.folder}. This one stops.")

    def write(self, entry: Entry) -> None:
        """Save an entry, as the tail if it holds values."""
        file = io.BytesIO()
        batches = np.array(entry.batches, np.uint64).reshape(-1, 2)
        columns = [entry.columns[name] for name in self.columns]
        np.savez(file, entry.band, batches, *columns, *entry.values)
        self.folder.write("tail.npz" if entry.values else f"{entry.band}.npz", [file.getbuffer()])

    def read(self, band: int, *, tail: bool = False) -> Entry | None:
        """A band's entry, or None if it is missing or damaged."""
        try:
            data = self.folder.read("tail.npz" if tail else f"{band}.npz")
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                stored_band, batches, *arrays = (file[name] for name in file.files)
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
            return None
        if stored_band != band:
            return None
        columns = dict(zip(self.columns, arrays, strict=False))
        return Entry(band, columns, list(map(tuple, batches.tolist())), arrays[len(columns) :])

    def forget_from(self, band: int) -> None:
        """Delete the entries from `band` on, whose shards are to be written again."""
        for name in self.folder.names():
            if name.removesuffix(".npz").isdigit() and int(name.removesuffix(".npz")) >= band:
                self.folder.child(name).remove()


def joined(pieces: list[Columns]) -> Columns:
    """Join the columns of several batches or bands."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
