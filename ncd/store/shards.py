"""A layer's values on disk: zarr v3 shards, read and written without zarr's copies.

A shard is a run of rows. Its inner chunks are tiles of up to 64 units: little-endian float32,
uncompressed, each followed by its CRC-32C. The shard's index comes last.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from fastcrc import crc32

from ncd.core.errors import StoreError
from ncd.store.damage import DamageError, damaged, failed_read
from ncd.store.folders import Folder
from ncd.store.manifest import ROOT
from ncd.store.sources import Band, occupied_bands

FLOAT = np.dtype("<f4")


@dataclass(frozen=True)
class Geometry:
    """How one layer's array is cut up."""

    array: str
    units: int
    tile: int
    shard_rows: int

    @cached_property
    def tiles(self) -> int:
        """The number of chunks in a shard."""
        return math.ceil(self.units / self.tile)

    @cached_property
    def chunk_bytes(self) -> int:
        """The size of a chunk, with its checksum."""
        return self.shard_rows * self.tile * FLOAT.itemsize + 4

    @cached_property
    def index(self) -> bytes:
        """The shard's index, which is the same for every shard."""
        sizes = [(tile * self.chunk_bytes, self.chunk_bytes) for tile in range(self.tiles)]
        table = np.array(sizes, "<u8").tobytes()
        return table + _crc(table)

    def key(self, shard: int) -> str:
        """The file of a shard."""
        return f"{self.array}/c/{shard}/0"

    def new_shard(self) -> np.ndarray:
        """Room for a shard's bytes."""
        return np.empty(self.tiles * self.chunk_bytes + len(self.index), np.uint8)

    def tiles_in(self, buffer: np.ndarray) -> np.ndarray:
        """A shard's values, as a view `(tile, row, unit)`."""
        strides = (self.chunk_bytes, self.tile * FLOAT.itemsize, FLOAT.itemsize)
        return np.ndarray((self.tiles, self.shard_rows, self.tile), FLOAT, buffer, 0, strides)

    def write(self, folder: Folder, shard: int, buffer: np.ndarray) -> None:
        """Add the checksums and the index to a shard's values, and write it."""
        data = buffer.data
        for end in range(self.chunk_bytes, (self.tiles + 1) * self.chunk_bytes, self.chunk_bytes):
            data[end - 4 : end] = _crc(data[end - self.chunk_bytes : end - 4])
        data[-len(self.index) :] = self.index
        folder.write(self.key(shard), data)

    def new_buffer(self) -> np.ndarray:
        """Room for `read`: a chunk, the index, and a byte that shows a file to be too long."""
        return np.empty(self.chunk_bytes + len(self.index) + 1, np.uint8)

    def read(self, folder: Folder, shard: int, tile: int, buffer: np.ndarray) -> np.ndarray:
        """Read and check one chunk. The last one of a shard is checked with the index."""
        size, key = self.chunk_bytes, self.key(shard)
        ending = self.index if tile == self.tiles - 1 else b""
        try:
            found = folder.read_into(key, tile * size, buffer if ending else buffer[:size])
        except OSError as error:
            raise failed_read(folder, key, error) from error
        if found != size + len(ending):
            raise damaged(
                folder, key, "is truncated" if found < size + len(ending) else "is too long"
            )
        data = buffer[: size - 4]
        if buffer[size - 4 : found].tobytes() != _crc(data) + ending:
            raise damaged(folder, key, "fails its checksum")
        return data.view(FLOAT).reshape(self.shard_rows, self.tile)

    def check(self, folder: Folder, shard: int) -> None:
        """Read every chunk of a shard."""
        buffer = self.new_buffer()
        for tile in range(self.tiles):
            self.read(folder, shard, tile, buffer)


@dataclass(frozen=True)
class StoredArray:
    """One writer's rows of a layer."""

    folder: Folder
    recording: str
    geometry: Geometry
    rows: int

    def check_not_replaced(self) -> None:
        """Refuse to read another recording's values under this one's labels."""
        start = np.zeros(512, np.uint8)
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


@dataclass(frozen=True)
class StoredLayer:
    """A `Source` that reads a store. The arrays of several ranks follow one another."""

    arrays: tuple[StoredArray, ...]
    start: int
    units: int
    itemsize: int = FLOAT.itemsize

    @property
    def tile(self) -> int:
        """See `Source`."""
        return self.arrays[0].geometry.tile

    @property
    def buffer_bytes(self) -> int:
        """See `Source`."""
        return max(array.geometry.chunk_bytes for array in self.arrays)

    def of_units(self, units: slice) -> "StoredLayer":
        """See `Source`."""
        return replace(self, start=self.start + units.start, units=units.stop - units.start)

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        tile, within = divmod(self.start + start, self.tile)
        offset = 0
        for array in self.arrays:
            height, buffer = array.geometry.shard_rows, array.geometry.new_buffer()
            for first, wanted in occupied_bands(rows, offset, offset + array.rows, height):
                try:
                    values = array.geometry.read(
                        array.folder, (first - offset) // height, tile, buffer
                    )
                except DamageError:
                    array.check_not_replaced()
                    raise
                yield first, values[:, within : within + stop - start], wanted
            array.check_not_replaced()
            offset += array.rows


def _crc(data: Any) -> bytes:
    return int(crc32.iscsi(data)).to_bytes(4, "little")
