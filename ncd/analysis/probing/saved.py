"""Saved probes: one `.npz` archive of plain arrays and a JSON manifest."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.errors import StoreError
from ncd.core.files import FilePath, write_file
from ncd.core.provenance import Provenance
from ncd.store.folders import reported

FORMAT = 1
_MANIFEST = "ncd_probes"
_TABLES = ("_table", "concepts", "neurons")
_DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, EOFError)


def write(path: FilePath, parts: dict[str, Any], *, overwrite: bool) -> None:
    """Write the fields of `Probes`, whole or not at all."""
    target = Path(path).expanduser()
    if overwrite and target.is_file() and target.stat().st_size and not _is_probes(target):
        raise StoreError(f"{path} is not saved probes, so it is not replaced. Name another file.")
    arrays: dict[str, Any] = {}
    # For each table's columns, the names that their numbers stand for, if they are text.
    tables: dict[str, dict[str, list[str] | None]] = {name: {} for name in _TABLES}
    for name, columns in tables.items():
        for column, values in parts[name].items():
            array, columns[column] = values.to_numpy(), None
            if array.dtype.kind == "O":
                array, names = pd.factorize(array)
                columns[column] = list(names)
            arrays[f"{name}.{column}"] = array
    directions = parts["directions"]
    arrays |= {f"directions.{i}": each.to_numpy() for i, each in enumerate(directions.values())}
    manifest = {"format": FORMAT, "tables": tables, "settings": parts["settings"]}
    manifest["directions"] = {layer: list(each.columns) for layer, each in directions.items()}
    manifest["provenance"] = dict(parts["provenance"])
    file = io.BytesIO()
    text: Any = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez_compressed(file, **{_MANIFEST: text}, **arrays)
    write_file(path, file.getvalue(), overwrite=overwrite)


def read(path: FilePath) -> dict[str, Any]:
    """Read the fields of `Probes`."""
    with reported("read", path), Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _parts(path, archive)
        except (*_DAMAGE, RuntimeError) as error:
            raise StoreError(f"{path} is damaged, or is not saved probes: {error}") from error


def _parts(path: FilePath, archive: zipfile.ZipFile) -> dict[str, Any]:
    def array(key: str, names: list[str] | None = None) -> Any:
        # Reading the member whole is what makes zipfile check its CRC.
        values = np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)
        return values if names is None else np.array(names, object)[values]

    manifest = json.loads(array(_MANIFEST).tobytes())
    if manifest["format"] != FORMAT:
        raise StoreError(
            f"{path} has format {manifest['format']}, which is newer than this release of ncd "
            f"reads (up to {FORMAT}). Upgrade ncd."
        )
    parts: dict[str, Any] = {
        name: pd.DataFrame(
            {key: array(f"{name}.{key}", names) for key, names in manifest["tables"][name].items()}
        )
        for name in _TABLES
    }
    parts["directions"] = {
        layer: pd.DataFrame(array(f"directions.{index}"), columns=names).rename_axis(
            index="unit", columns="concept"
        )
        for index, (layer, names) in enumerate(manifest["directions"].items())
    }
    provenance = Provenance.from_stored(manifest["provenance"])
    return parts | {"settings": manifest["settings"], "provenance": provenance}


def _is_probes(path: Path) -> bool:
    """The manifest comes first, so that even a truncated file is known."""
    with reported("read", path), path.open("rb") as file:
        start = file.read(64)
    return start.startswith(b"PK") and _MANIFEST.encode() in start
