"""A layer's values on disk: zarr v3 shards, read and written without zarr's copies.

A shard is a run of rows. Its inner chunks are tiles of up to 64 units: little-endian float32,
uncompressed, each followed by its CRC-32C. The shard's index comes last.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from fastcrc import crc32

from ncd.store.damage import damaged, read_range
from ncd.store.folders import Folder

FLOAT, CRC = np.dtype("<f4"), np.dtype("<u4")


@dataclass(frozen=True)
class Geometry:
    """How one layer's array is cut up."""

    array: str
    units: int
    tile: int
    shard_rows: int

    @classmethod
    def of(cls, layer: Mapping[str, Any], shard_rows: int) -> "Geometry":
        """That of one of a manifest's layers."""
        return cls(layer["array"], layer["units"], layer["tile"], shard_rows)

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
        return table + crc(table).to_bytes(4, "little")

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

    def write(self, folder: Folder, shard: int, buffer: np.ndarray) -> np.ndarray:
        """Add checksums and the index to a shard's values, write it, and return the checksums."""
        chunks = buffer[: -len(self.index)].reshape(self.tiles, self.chunk_bytes)
        checksums = np.array([crc(chunk[:-4]) for chunk in chunks], CRC)
        chunks[:, -4:] = checksums.view(np.uint8).reshape(-1, 4)
        buffer.data[-len(self.index) :] = self.index
        folder.write(self.key(shard), buffer.data)
        return checksums

    def new_buffer(self) -> np.ndarray:
        """Room for `read`: a chunk, the index, and a byte that shows a file to be too long."""
        return np.empty(self.chunk_bytes + len(self.index) + 1, np.uint8)

    def read(
        self, folder: Folder, shard: int, tile: int, buffer: np.ndarray, expected: int | None
    ) -> np.ndarray:
        """Read one chunk, and check it against its own checksum and the `expected` one."""
        size, key, last = self.chunk_bytes, self.key(shard), tile == self.tiles - 1
        ending = self.index if last else b""
        data = read_range(folder, key, tile * size, size + len(ending), buffer, last=last)
        found = crc(values := data[: size - 4])
        if data[size - 4 :].tobytes() != found.to_bytes(4, "little") + ending:
            raise damaged(folder, key, "fails its checksum")
        if expected is not None and found != expected:
            raise damaged(folder, key, "belongs to another recording, or to another place in it")
        return values.view(FLOAT).reshape(self.shard_rows, self.tile)

    def check(self, folder: Folder, shard: int, expected: np.ndarray | None) -> None:
        """Read every chunk of a shard."""
        buffer = self.new_buffer()
        for tile in range(self.tiles):
            self.read(folder, shard, tile, buffer, None if expected is None else expected[tile])


def crc(data: Any) -> int:
    """The CRC-32C of bytes."""
    return int(crc32.iscsi(data))
