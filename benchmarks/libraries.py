"""Could zarrs or tensorstore replace ncd's own shard code?

The real `record` and `dissect` run with only the writing of a shard and the reading of a chunk
swapped. "+ CRC" adds the pass that ties each chunk to its recording and place, as neither library
gives out the checksums that it computes. zarrs does not even verify them when it reads part of a
shard, so only "zarrs + CRC" notices damage. Each library runs with the best of a few settings.
"""

import json
import shutil
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import zarr
from torch import nn

import ncd
from benchmarks import data
from benchmarks.recording import _BATCH, _LAYERS, _papers_cnn
from benchmarks.timing import Row, Setup, race
from ncd.core.threads import cores
from ncd.store import writer
from ncd.store.layers import StoredArray
from ncd.store.shards import FLOAT, Geometry, crc
from ncd.store.sources import MAX_SAMPLES


def _metadata(geometry: Geometry) -> dict[str, Any]:
    """ncd's layout, for an array whose length is not known yet."""
    height, width = geometry.shard_rows, geometry.tiles * geometry.tile
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    inner = {"chunk_shape": [height, geometry.tile], "codecs": codecs, "index_codecs": codecs}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [MAX_SAMPLES, width],
        "data_type": "float32",
        "fill_value": "NaN",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [height, width]}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [
            {"name": "sharding_indexed", "configuration": inner | {"index_location": "end"}}
        ],
    }


class _Zarrs:
    """The Rust pipeline, called directly: through zarr's own API it is slower."""

    def __init__(self, folder: Path, geometry: Geometry, threads: int) -> None:
        from zarrs._internal import ChunkItem, CodecPipelineImpl

        folder.mkdir(parents=True, exist_ok=True)
        self.item, self.shard = ChunkItem, (geometry.shard_rows, geometry.tiles * geometry.tile)
        self.pipeline = CodecPipelineImpl(
            json.dumps(_metadata(geometry)),
            zarr.storage.LocalStore(folder),
            validate_checksums=True,
            num_threads=threads,
        )

    def write(self, shard: int, values: np.ndarray) -> None:
        self.pipeline.store_chunks_with_indices(self._items(shard, 0, values), values, True)

    def read(self, shard: int, unit: int, out: np.ndarray) -> None:
        self.pipeline.retrieve_chunks_and_apply_index(self._items(shard, unit, out), out)

    def _items(self, first: int, unit: int, values: np.ndarray) -> list[Any]:
        height, width = self.shard[0], values.shape[1]
        stored = [slice(0, height), slice(unit, unit + width)]
        return [
            self.item(
                f"c/{first + row // height}/0",
                stored,
                self.shard,
                [slice(row, row + height), slice(0, width)],
                values.shape,
            )
            for row in range(0, len(values), height)
        ]


class _Tensorstore:
    """Without fsync or lock files, as ncd's own code has neither."""

    def __init__(self, folder: Path, geometry: Geometry, threads: int) -> None:
        import tensorstore

        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{folder}/"},
            "metadata": _metadata(geometry),
            "store_data_equal_to_fill_value": True,
            "context": {
                "file_io_sync": False,
                "file_io_locking": {"mode": "none"},
                "data_copy_concurrency": {"limit": threads},
                "file_io_concurrency": {"limit": max(threads, 2)},
            },
        }
        self.wrap, self.height = tensorstore.array, geometry.shard_rows
        self.array = tensorstore.open(spec, open=True, assume_metadata=True).result()

    def write(self, shard: int, values: np.ndarray) -> None:
        rows = self.array[shard * self.height : (shard + 1) * self.height]
        rows.write(values, can_reference_source_data_indefinitely=True).result()

    def read(self, shard: int, unit: int, out: np.ndarray) -> None:
        row = shard * self.height
        part = self.array[row : row + len(out), unit : unit + out.shape[1]]
        self.wrap(out, copy=False, write=True).write(part.translate_to[0]).result()


_LIBRARIES = {"zarrs": _Zarrs, "tensorstore": _Tensorstore}


def _swapped(
    library: str, work: Callable[[], Any], threads: int, shards_per_read: int, *, tied: bool
) -> Any:
    """Do some work with a library in the place of ncd's shard code."""

    @cache
    def opened(folder: Any, geometry: Geometry) -> Any:
        return _LIBRARIES[library](folder.path / geometry.array, geometry, threads)

    class RowMajorBuffer(writer._LayerBuffer):
        def _use(self, buffer: np.ndarray) -> None:
            shape = self.geometry.shard_rows, self.geometry.tiles, self.geometry.tile
            self.buffer, self.tiles = buffer, np.ndarray(shape, FLOAT, buffer).swapaxes(0, 1)

        def _write(self, shard: int, buffer: np.ndarray, checksums: np.ndarray) -> None:
            geometry = self.geometry
            values = np.ndarray(
                (geometry.shard_rows, geometry.tiles * geometry.tile), FLOAT, buffer
            )
            opened(self.writer.folder, geometry).write(shard, values)
            if tied:
                checksums[:] = [_crc(each) for each in np.hsplit(values, geometry.tiles)]

    def chunks(array: StoredArray, tile: int, shards: list[int]) -> Iterator[np.ndarray]:
        geometry, step = array.geometry, shards_per_read
        expected = array._checksums(tile) if tied else None
        buffer = np.empty((min(step, len(shards)), geometry.shard_rows, geometry.tile), FLOAT)
        # These dissections read every row, so the shards are consecutive.
        for first in shards[::step]:
            out = buffer[: shards[-1] + 1 - first]
            opened(array.folder, geometry).read(
                first, tile * geometry.tile, out.reshape(-1, geometry.tile)
            )
            for shard, chunk in enumerate(out, first):
                assert expected is None or _crc(chunk) == expected[shard]
                yield chunk

    with (
        patch.object(writer, "_LayerBuffer", RowMajorBuffer),
        patch.object(StoredArray, "chunks", chunks),
    ):
        result = work()
    if not opened.cache_info().currsize:
        raise RuntimeError("ncd's own code ran. Bring `_swapped` up to date with ncd.store.")
    return result


def _crc(chunk: np.ndarray) -> int:
    return crc(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8))


def run(setup: Setup) -> Iterator[Row]:
    """`record` with a real model and with none, and `dissect` from disk at two sizes."""
    torch.set_num_threads(cores())
    torch.manual_seed(0)
    model = _papers_cnn().to(setup.device).eval().requires_grad_(False)
    frames = torch.randn(setup.samples(4096), 1, 11, 120)
    yield from _record(setup, "the papers' CNN", model, frames, _LAYERS)
    torch.set_num_threads(1)
    for width in (256, 1024, 4096):
        values = torch.rand(setup.samples(2**26 // width), width)
        yield from _record(setup, f"no model, {width} units", nn.Sequential(nn.Identity()), values)
    yield from _dissect(setup, setup.samples(data.SAMPLES), 3072)
    yield from _dissect(setup, setup.samples(5000), 768)


def _record(
    setup: Setup, title: str, model: nn.Module, inputs: torch.Tensor, layers: Any = "0"
) -> list[Row]:
    batches = [(x, torch.zeros(len(x), dtype=torch.int64)) for x in inputs.split(_BATCH)]
    store, expected = setup.folder / "libraries.zarr", dict[str, Any]()

    def same_values(_name: str, acts: ncd.Activations) -> None:
        # Read by plain zarr, as ncd's reader expects its own order of chunks in a shard.
        for layer in acts.layers:
            values = zarr.open_array(store / layer, mode="r")[:]
            assert np.array_equal(values, expected.setdefault(layer, values))

    work = partial(ncd.record, model, batches, layers, store=store)
    tidy = partial(shutil.rmtree, store, ignore_errors=True)
    return _race(f"record, {title}", work, setup.rounds, same_values, tidy=tidy)


def _dissect(setup: Setup, samples: int, units: int) -> list[Row]:
    parts = [np.array_split(each, 40) for each in data.layer(samples, units)]
    acts = data.record(list(zip(*parts, strict=True)), setup.folder / f"libraries-{units}.zarr")
    del parts
    work = partial(ncd.dissect, acts, data.concepts())
    expected = work()

    def same_result(_name: str, found: ncd.Dissection) -> None:
        assert found.profile.equals(expected.profile)

    title = f"dissect, {samples:,} × {units:,}"
    return _race(title, work, setup.rounds, same_result, shards_per_read=(1, 8, 64))


def _race(
    title: str,
    work: Callable[[], Any],
    rounds: int,
    check: Callable[[str, Any], None],
    *,
    tidy: Callable[[], None] = lambda: None,
    shards_per_read: tuple[int, ...] = (1,),
) -> list[Row]:
    """Race ncd's own code against each library. `cpu ratio` counts the time of all threads."""

    def trial(library: str, setting: tuple[int, int]) -> float:
        run = partial(_swapped, library, work, *setting, tied=False)
        return min(timeit.repeat(run, tidy, repeat=2, number=1))

    rivals, chosen = {"ncd": work}, {}
    for library in filter(find_spec, _LIBRARIES):
        best = min(product({1, cores()}, shards_per_read), key=partial(trial, library))
        for name, tied in ((library, False), (f"{library} + CRC", True)):
            rivals[name] = partial(_swapped, library, work, *best, tied=tied)
            chosen[name] = {"threads": best[0], "shards per read": best[1]}
    tidy()
    cpu = defaultdict(list)

    def clocked(name: str) -> Any:
        started = time.process_time()
        result = rivals[name]()
        cpu[name].append(time.process_time() - started)
        return result

    clocks = {name: partial(clocked, name) for name in rivals}
    rows = race(title, clocks, rounds, check=check, tidy=tidy)
    for row, name in zip(rows, rivals, strict=True):
        row["cpu ratio"] = np.median(np.divide(cpu[name], cpu["ncd"])[-rounds:])
        row |= chosen.get(name, {})
    return rows
