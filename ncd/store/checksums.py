"""A layer's table of checksums, which ties each chunk to its recording and its place.

A chunk's own checksum cannot say whose chunk it is. The table has a row per tile, with the
checksum of that tile's chunk in each shard. A row ends in a checksum that also covers the
recording's id and the row's place, so a reader needs one row, and nothing but the id to trust it.
"""

import numpy as np

from ncd.store.damage import damaged, read_range
from ncd.store.folders import Folder
from ncd.store.shards import CRC, Geometry, crc


def table_key(array: str) -> str:
    """The table's file. zarr passes over it, as it does not list an array's folder."""
    return f"{array}/checksums"


def encode_table(recording: str, array: str, checksums: np.ndarray) -> bytes:
    """The file for `checksums`, which are `tile × shard`."""
    seals = [_seal(recording, array, tile, row) for tile, row in enumerate(checksums)]
    return np.column_stack([checksums, np.array(seals, CRC)]).astype(CRC).tobytes()


def read_row(
    folder: Folder, recording: str, geometry: Geometry, tile: int, shards: int
) -> np.ndarray:
    """The checksum of a tile's chunk in each shard."""
    key, size = table_key(geometry.array), (shards + 1) * CRC.itemsize
    buffer, last = np.empty(size + 1, np.uint8), tile == geometry.tiles - 1
    row = read_range(folder, key, tile * size, size, buffer, last=last).view(CRC)
    if row[-1] != _seal(recording, geometry.array, tile, row[:-1]):
        raise damaged(folder, key, "fails its checksum, or belongs to another recording or layer")
    return row[:-1]


def _seal(recording: str, array: str, tile: int, row: np.ndarray) -> int:
    return crc(f"{recording}/{array}/{tile}".encode() + row.astype(CRC).tobytes())
