"""The last step of a recording: the sample columns, zarr's metadata and the manifest."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.names import check_class_count
from ncd.store import columns, manifest
from ncd.store.annotations import PARTS, taken_apart
from ncd.store.checksums import encode_table
from ncd.store.columns import Columns, concatenated
from ncd.store.folders import Folder
from ncd.store.manifest import ROOT, Manifest
from ncd.store.shards import FLOAT, Geometry

_COLUMN_ROWS = 2**19


def finish_store(
    folder: Folder,
    plan: Manifest,
    pieces: Callable[[], Iterable[Columns]],
    chunk_checksums: Iterable[np.ndarray],
) -> None:
    """Complete a store whose shards are written.

    `pieces` yields the columns of each shard, and `chunk_checksums` each layer's `tile × shard`.
    """
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    given = plan["provenance"]["classes"]
    labels: set[Any] = set()
    dtypes: dict[str, np.dtype] = {}
    entries = 0
    for piece in pieces():
        if columns.ANNOTATIONS in piece:
            entries += piece[columns.ANNOTATIONS].nnz
        if given is None:
            labels.update(pd.unique(piece["label"]).tolist())
            check_class_count(len(labels))
        dtypes = {k: np.result_type(dtypes.get(k, piece[k]), piece[k]) for k in plan["columns"]}
    classes = list(given or columns.found_classes(labels))
    dtypes["label"] = np.dtype(np.int16)

    # zarr builds the files in memory, and they reach the folder the way that shards do.
    files: dict[str, Any] = {}
    root = zarr.create_group(zarr.storage.MemoryStore(files), zarr_format=3)
    rows, height = plan["rows"], plan["band_rows"]
    for layer in plan["layers"]:
        geometry = Geometry.of(layer, height)
        root.create_array(
            geometry.array,
            shape=(rows, geometry.units),
            dtype=FLOAT,
            chunks=(height, geometry.tile),
            shards=(height, geometry.tiles * geometry.tile),
            compressors=Crc32cCodec(),
            fill_value=np.nan,
            dimension_names=("sample", f"unit_{geometry.array}"),
            attributes={"layer": layer["name"]},
        )
    shards_per_chunk = max(1, _COLUMN_ROWS // height)

    def vector(array: str, dtype: Any, size: int, chunk: int, dimension: str, **stated: Any) -> Any:
        return root.create_array(
            array,
            shape=(size,),
            dtype=str if dtype.kind == "U" else dtype,
            chunks=(max(1, min(size, chunk)),),
            compressors=(ZstdCodec(level=1), Crc32cCodec()),
            dimension_names=(dimension,),
            attributes=stated,
            config={"write_empty_chunks": True},
        )

    arrays = {}
    for name, array in plan["columns"].items():
        stated = {"classes": classes} if name == "label" else {}
        chunk_rows = shards_per_chunk * height
        arrays[name] = vector(array, dtypes[name], rows, chunk_rows, "sample", **stated)
    parts = []
    for part, dtype in PARTS.items() if "annotations" in plan else ():
        size, dimension = (rows, "sample") if part == "counts" else (entries, "annotation_entry")
        parts.append(vector(plan["annotations"][part], dtype, size, _COLUMN_ROWS, dimension))

    checksums = {}

    def write(key: str, data: bytes) -> None:
        folder.write(key, data)
        checksums[key] = manifest.checksum(data)

    def write_out(keys: list[str]) -> None:
        for key in keys:
            write(key, files[key].to_bytes())

    def write_chunks() -> None:
        write_out(written := [key for key in files if not key.endswith(ROOT)])
        for key in written:
            del files[key]

    for layer, table in zip(plan["layers"], chunk_checksums, strict=True):
        write(layer["checksums"], encode_table(plan["id"], layer["array"], table))
    write_out([key for key in files if key != ROOT])
    start = 0
    plain = ({name: piece[name] for name in arrays} for piece in pieces())
    for chunk in _in_chunks(plain, shards_per_chunk):
        chunk["label"] = columns.class_codes(chunk["label"], classes, indexed=given is not None)
        for name, values in chunk.items():
            arrays[name][start : start + len(values)] = values.astype(dtypes[name], copy=False)
        start += len(chunk["label"])
        write_chunks()
    for index, array in enumerate(parts):
        own = (taken_apart(piece[columns.ANNOTATIONS])[index] for piece in pieces())
        for number, values in enumerate(_cut_anew(own, _COLUMN_ROWS)):
            array.blocks[number] = values
            write_chunks()

    done = plan | {"finished": True, "classes": classes, "files": checksums}
    root.update_attributes(manifest.attributes(done))
    with warnings.catch_warnings():
        # Without consolidated metadata xarray warns on every open. A finished store never
        # changes, so it cannot go stale.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(root.store, zarr_format=3)
    folder.write(ROOT, files[ROOT].to_bytes())


def _cut_anew(arrays: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same values in runs of one size, and then the rest."""
    waiting: list[np.ndarray] = []
    count = 0
    for array in arrays:
        waiting.append(array)
        if (count := count + len(array)) >= size:
            *whole, rest = np.split(np.concatenate(waiting), range(size, count + 1, size))
            yield from whole
            waiting, count = [rest], len(rest)
    if count:
        yield np.concatenate(waiting)


def _in_chunks(pieces: Iterable[Columns], count: int) -> Iterator[Columns]:
    waiting = []
    for piece in pieces:
        waiting.append(piece)
        if len(waiting) == count:
            yield concatenated(waiting)
            waiting = []
    if waiting:
        yield concatenated(waiting)
