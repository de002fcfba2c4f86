"""A saved dissection: its fields as an `Archive` holds them."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ncd.analysis.archive import Archive, Datasets, frame_of
from ncd.concepts import Annotations, Concepts
from ncd.concepts.columns import Concept
from ncd.core.files import FilePath
from ncd.core.names import class_name
from ncd.core.provenance import Provenance
from ncd.core.specs import Spec

FORMAT = 2
_ARCHIVE = Archive("a saved dissection", "ncd_dissection", FORMAT)
_OPTIONAL = ("curve", "fingerprints")


def write(path: FilePath, parts: dict[str, Any], *, overwrite: bool) -> None:
    """Write a dissection's fields, whole or not at all."""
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
    facts = {
        "concepts": table,
        "settings": parts["settings"],
        "provenance": dict(parts["provenance"]),
    }
    facts["plugins"] = {name: asdict(spec) for name, spec in parts["plugins"].items()}
    _ARCHIVE.write(path, facts, datasets, overwrite, **arrays)


def read(path: FilePath) -> tuple[int, dict[str, Any]]:
    """Read the file's format, and the fields that it holds."""
    return _ARCHIVE.read(
        path, lambda manifest, *rest: (manifest["format"], _parts(manifest, *rest))
    )


def _parts(manifest: dict[str, Any], datasets: Datasets, array: Any) -> dict[str, Any]:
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
        "extreme_samples": frame_of(datasets.get("extreme_samples", xr.Dataset())),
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
    return Annotations._of_parts(
        concepts,
        values,
        keys if keys.nlevels > 1 else keys.get_level_values(0),
        described["on"],
        origin=described["origin"],
        recording=described["recording"],
    )
