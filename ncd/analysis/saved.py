"""A saved dissection: one `.npz` archive of plain arrays and a JSON manifest."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ncd.concepts import Annotations, Concepts
from ncd.concepts.columns import Concept
from ncd.core.errors import StoreError
from ncd.core.files import FilePath, write_file
from ncd.core.names import class_name
from ncd.core.provenance import Provenance
from ncd.core.specs import Spec
from ncd.store.folders import reported

FORMAT = 2
_MANIFEST = "ncd_dissection"
_OPTIONAL = ("curve", "fingerprints")


def write(path: FilePath, parts: dict[str, Any], *, overwrite: bool) -> None:
    """Write a dissection's fields, whole or not at all."""
    target = Path(path).expanduser()
    if overwrite and target.is_file() and target.stat().st_size and not _is_dissection(target):
        raise StoreError(
            f"{path} is not a saved dissection, so it is not replaced. Name another file."
        )
    concepts = parts["concepts"]
    datasets = {
        "profile": parts["profile"],
        "scores": parts["scores"].to_dataset(),
        "evidence": parts["evidence"],
        "extreme_samples": parts["extreme_samples"].to_xarray(),
    }
    datasets |= {name: parts[f"_{name}"] for name in _OPTIONAL if parts[f"_{name}"] is not None}
    arrays: dict[str, Any] = {}
    if isinstance(concepts, Annotations):
        table, datasets["annotations"], datasets["keys"] = _of_annotations(concepts)
    else:
        table = {"classes": concepts.classes, "names": concepts.names}
        arrays["concepts"] = concepts.matrix
    described: dict[str, Any] = {}
    for group, dataset in datasets.items():
        variables: dict[Any, Any] = {}
        for name, variable in dataset.variables.items():
            key = f"{group}_{len(variables)}"
            variables[name] = {
                "array": key,
                "dims": variable.dims,
                "coordinate": name in dataset.coords,
            }
            arrays[key] = variable.values
            if arrays[key].dtype.kind in "OUT":
                arrays[key], names = pd.factorize(arrays[key])
                variables[name]["names"] = list(names)
        described[group] = {"variables": variables, "attributes": dataset.attrs}
    manifest = {"format": FORMAT, "datasets": described, "concepts": table}
    manifest |= {"settings": parts["settings"], "provenance": dict(parts["provenance"])}
    manifest["plugins"] = {name: asdict(spec) for name, spec in parts["plugins"].items()}
    file = io.BytesIO()
    text: Any = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez_compressed(file, **{_MANIFEST: text}, **arrays)
    write_file(path, file.getvalue(), overwrite=overwrite)


def read(path: FilePath) -> tuple[int, dict[str, Any]]:
    """Read the file's format, and the fields that it holds."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise StoreError(f"{path} is a folder, not a saved dissection. ncd.open reads a recording.")
    with reported("read", path), source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:

                def array(key: str) -> np.ndarray:
                    # Reading the member whole is what makes zipfile check its CRC.
                    return np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)

                manifest = json.loads(array(_MANIFEST).tobytes())
                if manifest["format"] not in range(1, FORMAT + 1):
                    raise StoreError(
                        f"{path} has format {manifest['format']}, which is newer than this release "
                        f"of ncd reads (up to {FORMAT}). Upgrade ncd."
                    )
                return manifest["format"], _parts(manifest, array)
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            EOFError,
            RuntimeError,
        ) as error:
            raise StoreError(f"{path} is damaged, or is not a saved dissection: {error}") from error


def _parts(manifest: dict[str, Any], array: Any) -> dict[str, Any]:
    datasets = {name: _dataset(each, array) for name, each in manifest["datasets"].items()}
    table, settings = manifest["concepts"], manifest["settings"]
    return {
        "profile": datasets["profile"],
        "concepts": _annotations(table, datasets["annotations"], datasets["keys"])
        if "annotations" in datasets
        else Concepts(table["classes"], table["names"], array("concepts")),
        "scores": datasets["scores"]["score"].assign_attrs(method=settings["method"]),
        "evidence": datasets["evidence"],
        "settings": settings,
        "provenance": Provenance.from_stored(manifest["provenance"]),
        "plugins": {name: Spec(**spec) for name, spec in manifest.get("plugins", {}).items()},
        "extreme_samples": pd.DataFrame(
            {name: each.values for name, each in datasets.get("extreme_samples", {}).items()}
        ),
    } | {f"_{name}": datasets.get(name) for name in _OPTIONAL}


def _of_annotations(annotations: Annotations) -> tuple[dict[str, Any], xr.Dataset, xr.Dataset]:
    """Their description, values and keys. What a recording holds is not saved a second time."""
    rows = len(annotations) if annotations.origin == "table" else 0
    values, keys = annotations.values[:rows], annotations.keys[:rows]
    described = {
        name: getattr(annotations, name) for name in ("concepts", "on", "origin", "recording")
    }
    parts = {"values": ("entry", values.data), "rows": ("entry", values.indices)}
    levels = (keys.get_level_values(level) for level in range(keys.nlevels))
    columns = {
        f"key_{index}": (
            "row",
            np.asarray(key if key.dtype.kind in "iufb" else key.map(class_name)),
        )
        for index, key in enumerate(levels)
    }
    return described, xr.Dataset(parts | {"starts": ("start", values.indptr)}), xr.Dataset(columns)


def _annotations(
    described: dict[str, Any], entries: xr.Dataset, columns: xr.Dataset
) -> Annotations:
    concepts = [Concept(*each) for each in described["concepts"]]
    keys = pd.MultiIndex.from_arrays(
        [each.values for each in columns.values()], names=described["on"]
    )
    parts = tuple(entries[name].values for name in ("values", "rows", "starts"))
    values = sparse.csc_array(parts, shape=(len(keys), len(concepts)))
    values.check_format()  # the kernels trust its indices
    return Annotations.of_parts(
        *(
            concepts,
            values,
            keys if keys.nlevels > 1 else keys.get_level_values(0),
            described["on"],
        ),
        origin=described["origin"],
        recording=described["recording"],
    )


def _dataset(described: dict[str, Any], array: Any) -> xr.Dataset:
    data: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for name, variable in described["variables"].items():
        values = array(variable["array"])
        if "names" in variable:
            values = np.array(variable["names"], object)[values]
        (coordinates if variable["coordinate"] else data)[name] = (variable["dims"], values)
    return xr.Dataset(data, coordinates, described["attributes"])


def _is_dissection(path: Path) -> bool:
    """The manifest comes first, so that even a truncated file is known."""
    with reported("read", path), path.open("rb") as file:
        start = file.read(64)
    return start.startswith(b"PK") and _MANIFEST.encode() in start
