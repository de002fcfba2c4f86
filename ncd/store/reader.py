"""Opens a finished store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncd.core.errors import StoreError, listing
from ncd.core.progress import progress_bar
from ncd.core.provenance import Provenance
from ncd.store import columns, manifest
from ncd.store.activations import Activations, Recordings
from ncd.store.annotations import PARTS, by_name, put_together
from ncd.store.damage import damaged, failed_read
from ncd.store.folders import Folder, Location, folder_at
from ncd.store.layers import StoredArray, StoredLayer
from ncd.store.manifest import Manifest
from ncd.store.shards import Geometry

_RESUME = "Call ncd.record or ncd.write_arrays again as before, with resume=True, to finish it."


def open(store: Location, *, storage_options: Mapping[str, Any] | None = None) -> Activations:
    """Open a recording, at a path or an fsspec URL. Values are read, and checked, on demand.

    Example:
        >>> written = ncd.write_arrays([({"fc": [[0.5], [1.5]]}, ["cat", "dog"])], "run.zarr")
        >>> ncd.open("run.zarr")["fc"].values.tolist()
        [[0.5], [1.5]]
    """
    return open_folder(folder_at(store, storage_options))


def open_by_grid(
    store: Location, *, storage_options: Mapping[str, Any] | None = None
) -> list[Activations]:
    """Open what `ncd.record_by_grid` stored, in the same order. Any other store gives one.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), torch.nn.MaxPool2d(2))
        >>> batches = [torch.rand(2, 1, 4, 4)]
        >>> made = ncd.record_by_grid(model, batches, "*", view="positions", store="grids.zarr")
        >>> [acts.provenance.grid for acts in ncd.open_by_grid("grids.zarr")]
        [(4, 4), (2, 2)]
    """
    return Recordings(map(open_folder, _grids(folder_at(store, storage_options))))


def verify(store: Location, *, storage_options: Mapping[str, Any] | None = None) -> int:
    """Check every file of a store against its checksum, and return how many there are.

    A damaged or missing file raises a `StoreError` that names it.

    Example:
        >>> written = ncd.write_arrays([({"fc": [[0.5], [1.5]]}, [0, 1])], "checked.zarr")
        >>> ncd.verify("checked.zarr")
        9
    """
    ranks = [
        rank for each in _grids(folder_at(store, storage_options)) for rank in _recordings(each)
    ]
    arrays = [array for each in ranks for array in each.layers().values()]
    shards = sum(array.shards for array in arrays)
    with progress_bar("Verifying", shards, "shards") as bar:
        for array in arrays:
            for _ in array.check_shards():
                bar.update()
    others = sum(1 for each in ranks for key in each.manifest["files"] if each.file(key))
    return shards + others


def open_folder(folder: Folder, owner: object = None) -> Activations:
    """Open a store. `owner` is kept alive for as long as the activations are."""
    ranks = _recordings(folder)
    first, layers = ranks[0].manifest, [each.layers() for each in ranks]
    sources = {
        name: StoredLayer(tuple(each[name] for each in layers), 0, layer.geometry.units)
        for name, layer in layers[0].items()
    }
    classes = first["provenance"]["classes"] or columns.found_classes(
        name for each in ranks for name in each.manifest["classes"]
    )
    index = {name: code for code, name in enumerate(classes)}
    codes = np.concatenate([each.codes(index) for each in ranks])
    read_column = _Columns(ranks, owner)
    rows = None
    if ranks[0].folder != folder:  # written by several ranks
        rows = np.argsort(read_column("item"), kind="stable").astype(np.int32)
        codes = codes[rows]
    groups = tuple(name for name in first["columns"] if name not in columns.OWN_COLUMNS)
    made = {**first["provenance"], "recording": first["id"]}
    if any(each.manifest["provenance"].get("grid") != made.get("grid") for each in ranks):
        made["grid"] = None
    provenance = Provenance.from_stored(made)
    read = read_column.annotations if "annotations" in first else None
    return Activations(sources, codes, tuple(classes), groups, read_column, rows, provenance, read)


@dataclass(frozen=True)
class _Recording:
    """What one writer stored."""

    folder: Folder
    manifest: Manifest

    def layers(self) -> dict[str, StoredArray]:
        found, height = self.manifest, self.manifest["band_rows"]
        return {
            each["name"]: StoredArray(
                self.folder,
                found["id"],
                Geometry.of(each, height),
                found["rows"],
                has_table="checksums" in each,
            )
            for each in found["layers"]
        }

    def file(self, key: str) -> bytes:
        try:
            data = self.folder.read(key)
        except OSError as error:
            raise failed_read(self.folder, key, error) from error
        if manifest.checksum(data) != self.manifest["files"][key]:
            next(iter(self.layers().values())).check_not_replaced()
            raise damaged(self.folder, key, "fails its checksum")
        return data

    def codes(self, index: Mapping[str, int]) -> np.ndarray:
        """Each sample's class, as `index` numbers the classes of all ranks."""
        own = np.array([index[name] for name in self.manifest["classes"]], np.int16)
        return np.asarray(own[self.column("label")])

    def column(self, name: str) -> np.ndarray:
        return self.vector(self.manifest["columns"][name])

    def vector(self, array: str) -> np.ndarray:
        import zarr
        from zarr.buffer.cpu import Buffer

        prefix = array + "/"
        files: dict[str, Any] = {
            key.removeprefix(prefix): Buffer.from_bytes(self.file(key))
            for key in self.manifest["files"]
            if key.startswith(prefix)
        }
        values = np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), zarr_format=3)[:])
        return values.astype(object) if values.dtype.kind == "T" else values


@dataclass(frozen=True)
class _Columns:
    ranks: list[_Recording]
    owner: object

    def __call__(self, name: str) -> np.ndarray:
        return np.concatenate([each.column(name) for each in self.ranks])

    def annotations(self) -> tuple[tuple[str, ...], Any]:
        first = self.ranks[0].manifest
        arrays = first["annotations"]
        names = {key: first["provenance"]["annotations"][key] for key in arrays["keys"]}
        parts = [np.concatenate([each.vector(arrays[p]) for each in self.ranks]) for p in PARTS]
        return by_name(put_together(parts, names), names)


def _grids(folder: Folder) -> list[Folder]:
    """The folder of each of a store's recordings."""
    found = manifest.read(folder) or {}
    if "grids" not in found:
        return [folder]
    if not found["finished"]:
        raise StoreError(
            f"The recordings at {folder} are unfinished. Call ncd.record_by_grid again as before, "
            "with resume=True, to finish them."
        )
    return [folder.child(name) for name in found["entries"]]


def _recordings(folder: Folder) -> list[_Recording]:
    found = manifest.read(folder)
    if found is None:
        raise StoreError(
            f"There is no store at {folder}. Check the path. If a run there is unfinished because "
            "it was killed at its very start or end, run it again with resume=True."
        )
    if "grids" in found:
        raise StoreError(
            f"{folder} holds a recording for each of the grids {listing(found['entries'])}. Open "
            f"them with ncd.open_by_grid, or name one, as in {folder.child(found['entries'][0])}."
        )
    if "ranks" not in found:
        if not found["finished"]:
            raise StoreError(f"The recording at {folder} is unfinished. {_RESUME}")
        return [_Recording(folder, found)]
    children = [folder.child(name) for name in found["entries"]]
    ranks = [_Recording(each, manifest.find(each) or {}) for each in children]
    missing = [
        str(int(name.removeprefix("rank-")))
        for name, each in zip(found["entries"], ranks, strict=True)
        if not each.manifest.get("finished")
    ]
    if missing or not found["finished"]:
        lacking = f": it lacks rank {', '.join(missing)} of {found['ranks']}" if missing else ""
        raise StoreError(f"The recording at {folder} is unfinished{lacking}. {_RESUME}")
    if [each.manifest["id"] for each in ranks] != found["parts"]:
        raise StoreError(f"{folder} holds parts of different runs. Record it again.")
    return ranks
