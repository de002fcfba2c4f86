"""`Archive`: a saved result, as one `.npz` file of plain arrays and a JSON manifest."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.errors import StoreError
from ncd.core.files import FilePath, write_file
from ncd.store.folders import reported

Parts = TypeVar("Parts")
Datasets = dict[str, xr.Dataset]
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    LookupError,
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
)


@dataclass(frozen=True)
class Archive:
    """One kind of saved result.

    Attributes:
        kind: What it is called in messages.
        member: The name of its manifest.
        format: The newest format, which is the one that is written.
    """

    kind: str
    member: str
    format: int

    def write(
        self,
        path: FilePath,
        facts: dict[str, Any],
        datasets: Datasets,
        overwrite: bool,
        **arrays: Any,
    ) -> None:
        """Write it whole or not at all. `overwrite` replaces only a file of this kind."""
        target = Path(path).expanduser()
        if overwrite and target.is_file() and target.stat().st_size and not self.is_at(target):
            raise StoreError(
                f"{path} is not {self.kind}, so it is not replaced. Name another file."
            )
        described: dict[str, Any] = {}
        for group, dataset in datasets.items():
            variables: dict[Any, Any] = {}
            for name, variable in dataset.variables.items():
                key = f"{group}_{len(variables)}"
                arrays[key] = variable.values
                is_coordinate = name in dataset.coords
                variables[name] = {"array": key, "dims": variable.dims, "coordinate": is_coordinate}
                if arrays[key].dtype.kind in "OUT":
                    arrays[key], names = pd.factorize(arrays[key])
                    variables[name]["names"] = list(names)
            described[group] = {"variables": variables, "attributes": dataset.attrs}
        manifest = {"format": self.format, "datasets": described, **facts}
        text: Any = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        file = io.BytesIO()
        np.savez_compressed(file, **{self.member: text}, **arrays)
        write_file(path, file.getvalue(), overwrite=overwrite)

    def read(
        self,
        path: FilePath,
        build: Callable[[dict[str, Any], Datasets, Callable[[str], Any]], Parts],
    ) -> Parts:
        """What `build` makes of the manifest, the datasets, and a reader of any other array."""
        source = Path(path).expanduser()
        if source.is_dir():
            raise StoreError(f"{path} is a folder, not {self.kind}. ncd.open reads a recording.")
        with reported("read", path), source.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:

                    def array(key: str) -> np.ndarray:
                        # Reading the member whole is what makes zipfile check its CRC.
                        return np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)

                    manifest = json.loads(array(self.member).tobytes())
                    if manifest["format"] not in range(1, self.format + 1):
                        raise StoreError(
                            f"{path} has format {manifest['format']}, which is newer than this "
                            f"release of ncd reads (up to {self.format}). Upgrade ncd."
                        )
                    datasets = {k: _dataset(v, array) for k, v in manifest["datasets"].items()}
                    return build(manifest, datasets, array)
            except _DAMAGE as error:
                raise StoreError(f"{path} is damaged, or is not {self.kind}: {error}") from error

    def is_at(self, path: FilePath) -> bool:
        """Whether a file is of this kind. The manifest comes first, so a truncated one is known."""
        with reported("read", path), Path(path).expanduser().open("rb") as file:
            start = file.read(64)
        return start.startswith(b"PK") and self.member.encode() in start


def frame_of(dataset: xr.Dataset) -> pd.DataFrame:
    """A table that was saved by `to_xarray`, without its index."""
    return pd.DataFrame({name: each.values for name, each in dataset.items()})


def _dataset(described: dict[str, Any], array: Callable[[str], np.ndarray]) -> xr.Dataset:
    data: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for name, variable in described["variables"].items():
        values = array(variable["array"])
        if "names" in variable:
            values = np.array(variable["names"], object)[values]
        (coordinates if variable["coordinate"] else data)[name] = (variable["dims"], values)
    return xr.Dataset(data, coordinates, described["attributes"])
