"""A stored layer as a `Source`. It holds no more than a few names and sizes, to pickle small."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ncd.core.errors import StoreError
from ncd.store.checksums import read_row
from ncd.store.damage import DamageError, failed_read
from ncd.store.folders import Folder
from ncd.store.manifest import ROOT
from ncd.store.shards import CRC, FLOAT, Geometry
from ncd.store.sources import Band, occupied_bands


@dataclass(frozen=True)
class StoredArray:
    """One writer's rows of a layer. Those that ncd 0.1 wrote have no table of checksums."""

    folder: Folder
    recording: str
    geometry: Geometry
    rows: int
    has_table: bool

    @property
    def shards(self) -> int:
        """The number of shards."""
        return math.ceil(self.rows / self.geometry.shard_rows)

    def chunks(self, tile: int, shards: list[int]) -> Iterator[np.ndarray]:
        """Read and check a tile of some shards. Each chunk is valid until the next."""
        try:
            buffer, row = self.geometry.new_buffer(), self._checksums(tile)
            for shard in shards:
                expected = None if row is None else row[shard]
                yield self.geometry.read(self.folder, shard, tile, buffer, expected)
        except DamageError:
            self.check_not_replaced()
            raise
        if not self.has_table:
            self.check_not_replaced()

    def check_shards(self) -> Iterator[None]:
        """Read and check every shard, yielding after each."""
        table = np.array([self._checksums(tile) for tile in range(self.geometry.tiles)])
        for shard in range(self.shards):
            self.geometry.check(self.folder, shard, table[:, shard] if self.has_table else None)
            yield

    def check_not_replaced(self) -> None:
        """Refuse to read another recording's values under this one's labels."""
        start = np.zeros(512, np.uint8)  # the id is the manifest's first key
        try:
            self.folder.read_into(ROOT, 0, start)
        except FileNotFoundError as error:
            raise StoreError(
                f"{self.folder} is no longer there. It was moved or deleted after it was opened, "
                "or its disk is not mounted."
            ) from error
        except OSError as error:
            raise failed_read(self.folder, ROOT, error) from error
        if self.recording.encode() not in start.tobytes():
            raise StoreError(f"{self.folder} was replaced after it was opened. Open it again.")

    def _checksums(self, tile: int) -> np.ndarray | None:
        if not self.has_table:
            return None
        return read_row(self.folder, self.recording, self.geometry, tile, self.shards)


@dataclass(frozen=True)
class StoredLayer:
    """A `Source` that reads a store. The arrays of several ranks follow one another."""

    arrays: tuple[StoredArray, ...]
    start: int
    units: int
    itemsize: int = FLOAT.itemsize
    nbytes: int = 0

    @property
    def tile(self) -> int:
        """See `Source`."""
        return self.arrays[0].geometry.tile

    @property
    def buffer_bytes(self) -> int:
        """See `Source`."""
        return max(each.geometry.chunk_bytes + each.shards * CRC.itemsize for each in self.arrays)

    def of_units(self, units: slice) -> "StoredLayer":
        """See `Source`."""
        return replace(self, start=self.start + units.start, units=units.stop - units.start)

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        tile, within = divmod(self.start + start, self.tile)
        offset = 0
        for array in self.arrays:
            height = array.geometry.shard_rows
            if occupied := occupied_bands(rows, offset, offset + array.rows, height):
                chunks = array.chunks(tile, [(first - offset) // height for first, _ in occupied])
                for values, (first, wanted) in zip(chunks, occupied, strict=True):
                    yield first, values[:, within : within + stop - start], wanted
            offset += array.rows
