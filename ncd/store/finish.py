"""The last step of a recording: the sample columns, zarr's metadata and the manifest."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ncd.store import columns, manifest
from ncd.store.checksums import encode_table
from ncd.store.folders import Folder
from ncd.store.journal import Columns, joined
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
    for piece in pieces():
        if given is None:
            labels.update(pd.unique(piece["label"]).tolist())
            columns.check_class_count(len(labels))
        dtypes = {key: np.result_type(dtypes.get(key, v), v) for key, v in piece.items()}
    classes = list(given or columns.found_classes(labels))
    dtypes["label"] = np.dtype(np.int16)

    # zarr builds the files in memory, and they reach the folder the way that shards do.
    files: dict[str, Any] = {}
    root = zarr.create_group(zarr.storage.MemoryStore(files), zarr_format=3)
    rows, height = plan["rows"], plan["band_rows"]
    for layer in plan["layers"]:
        geometry = Geometry(layer["array"], layer["units"], layer["tile"], height)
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
    arrays = {
        name: root.create_array(
            array,
            shape=(rows,),
            dtype=str if dtypes[name].kind == "U" else dtypes[name],
            chunks=(min(rows, shards_per_chunk * height),),
            compressors=(ZstdCodec(level=1), Crc32cCodec()),
            dimension_names=("sample",),
            attributes={"classes": classes} if name == "label" else {},
            config={"write_empty_chunks": True},
        )
        for name, array in plan["columns"].items()
    }

    checksums = {}

    def write(key: str, data: bytes) -> None:
        folder.write(key, data)
        checksums[key] = manifest.checksum(data)

    def write_out(keys: list[str]) -> None:
        for key in keys:
            write(key, files[key].to_bytes())

    for layer, table in zip(plan["layers"], chunk_checksums, strict=True):
        write(layer["checksums"], encode_table(plan["id"], layer["array"], table))
    write_out([key for key in files if key != ROOT])
    start = 0
    for chunk in _in_chunks(pieces(), shards_per_chunk):
        chunk["label"] = columns.class_codes(chunk["label"], classes, indexed=given is not None)
        for name, values in chunk.items():
            arrays[name][start : start + len(values)] = values.astype(dtypes[name], copy=False)
        start += len(chunk["label"])
        write_out(written := [key for key in files if not key.endswith(ROOT)])
        for key in written:
            del files[key]

    done = plan | {"finished": True, "classes": classes, "files": checksums}
    root.update_attributes(manifest.attributes(done))
    with warnings.catch_warnings():
        # Without consolidated metadata xarray warns on every open. A finished store never
        # changes, so it cannot go stale.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(root.store, zarr_format=3)
    folder.write(ROOT, files[ROOT].to_bytes())


def _in_chunks(pieces: Iterable[Columns], count: int) -> Iterator[Columns]:
    waiting = []
    for piece in pieces:
        waiting.append(piece)
        if len(waiting) == count:
            yield joined(waiting)
            waiting = []
    if waiting:
        yield joined(waiting)
