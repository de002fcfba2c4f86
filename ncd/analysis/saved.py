"""A saved dissection: one `.npz` archive of plain arrays and a JSON manifest."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.concepts import Concepts
from ncd.core.errors import StoreError
from ncd.core.files import write_file
from ncd.store.folders import reported
from ncd.store.manifest import FORMAT, check_format

_MANIFEST = "ncd_dissection"


def write(
    path: str | os.PathLike[str],
    datasets: dict[str, xr.Dataset],
    concepts: Concepts,
    facts: dict[str, Any],
    *,
    overwrite: bool,
) -> None:
    """Write the file whole or not at all."""
    target = Path(path).expanduser()
    if overwrite and target.is_file() and target.stat().st_size and not _is_dissection(target):
        raise StoreError(
            f"{path} is not a saved dissection, so it is not replaced. Name another file."
        )
    arrays: dict[str, Any] = {"concepts": concepts.matrix}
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
    table = {"classes": concepts.classes, "names": concepts.names}
    manifest = {"format": FORMAT, "datasets": described, "concepts": table, **facts}
    file = io.BytesIO()
    text: Any = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez_compressed(file, **{_MANIFEST: text}, **arrays)
    write_file(path, file.getvalue(), overwrite=overwrite)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, xr.Dataset], Concepts, dict[str, Any]]:
    """Read the datasets, the concept table and the other facts."""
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
                check_format(manifest["format"], path)
                datasets = {
                    k: _dataset(each, array) for k, each in manifest.pop("datasets").items()
                }
                table = manifest.pop("concepts")
                return (
                    datasets,
                    Concepts(table["classes"], table["names"], array("concepts")),
                    manifest,
                )
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            EOFError,
            RuntimeError,
        ) as error:
            raise StoreError(f"{path} is damaged, or is not a saved dissection: {error}") from error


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
