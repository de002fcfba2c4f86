"""The manifest: what a store's root `zarr.json` says about it. See docs/format.md."""

import json
import re
from collections.abc import Iterable
from typing import Any

from fastcrc import crc64

from ncd.core.errors import StoreError
from ncd.core.files import is_draft
from ncd.store.folders import TRY_AGAIN, Folder, reported

FORMAT = 1
ROOT = "zarr.json"
PROGRESS = "progress"
# The drafts of ncd 0.1 were named after their file, with `.tmp` added.
_LITTER = {ROOT + ".tmp", ".DS_Store", "Thumbs.db", "desktop.ini"}

_OURS = re.compile(
    r"(\d+(x\d+)*/|items/)?(rank-\d+/)?"
    r"(([^/]+/)?zarr\.json|[^/]+/(c/\d+(/0)?|checksums)|progress/(\d+|tail|writer))(\.tmp)?"
)

Manifest = dict[str, Any]


def checksum(data: Any) -> str:
    """A checksum of bytes, as text."""
    return f"{crc64.xz(data):016x}"


def attributes(manifest: Manifest) -> dict[str, Any]:
    """The root group's attributes for a manifest."""
    stamped = json.loads(json.dumps({**manifest, "format": FORMAT}))
    return {"ncd": stamped, "ncd_checksum": _seal(stamped)}


def write(folder: Folder, manifest: Manifest) -> None:
    """Write a root group that holds only the manifest."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes(manifest)}
    folder.write(ROOT, json.dumps(group, indent=1).encode())


def read(folder: Folder) -> Manifest | None:
    """The store's manifest, or None where there is nothing yet. Anything else is refused."""
    if found := find(folder):
        return found
    with reported("read", folder, TRY_AGAIN):
        names = [name for name in folder.names() if not is_litter(name)]
        if ROOT in names:  # another writer has just begun, or the server is unreliable
            raise OSError(f"{ROOT} is listed, but was not found")
    if names:
        raise _foreign(folder)
    return None


def find(folder: Folder) -> Manifest | None:
    """The manifest, or None if the folder has no root file, whatever else it holds."""
    with reported("read", folder, TRY_AGAIN):
        try:
            text = folder.read(ROOT)
        except (FileNotFoundError, NotADirectoryError):
            return None
    damaged = StoreError(f"{folder}/{ROOT} is damaged. Restore it, or record to another path.")
    try:
        found = json.loads(text).get("attributes", {})
        manifest = found.get("ncd")
    except (ValueError, AttributeError) as error:
        raise damaged from error
    if not isinstance(manifest, dict):
        raise _foreign(folder)
    if isinstance(version := manifest.get("format"), int) and version > FORMAT:
        raise StoreError(
            f"{folder} has format {version}, which is newer than this release of ncd reads "
            f"(up to {FORMAT}). Upgrade ncd."
        )
    if found.get("ncd_checksum") != _seal(manifest):
        raise damaged
    return manifest


def is_litter(key: str) -> bool:
    """Whether a killed writer or a file browser left this file behind."""
    name = key.rpartition("/")[2]
    return name in _LITTER or is_draft(name) or name.endswith(".ncd-lock")


def foreign_files(keys: Iterable[str]) -> list[str]:
    """Those of a store's files that no recording would have written."""
    return sorted(key for key in keys if not _OURS.fullmatch(key) and not is_litter(key))


def widths(manifest: Manifest) -> list[tuple[str, int]]:
    """Each layer's name and number of units."""
    return [(layer["name"], layer["units"]) for layer in manifest["layers"]]


def check_resumable(folder: Folder, manifest: Manifest) -> None:
    """Refuse an unfinished run of ncd 0.1, whose journal lacks the checksums of its chunks."""
    layers = manifest.get("layers", [])
    if not manifest["finished"] and not all("checksums" in layer for layer in layers):
        raise StoreError(
            f"Cannot resume {folder}: ncd 0.1 began it, and only that release can finish it. It is "
            "left as it is. Finish it with ncd 0.1, after which this release opens it; or start "
            "again, with overwrite=True and without resume."
        )


def _foreign(folder: Folder) -> StoreError:
    return StoreError(
        f"{folder} is not an ncd store: it has no {ROOT} written by ncd. "
        "It is left as it is. Name another path."
    )


def _seal(manifest: Manifest) -> str:
    return checksum(json.dumps(manifest, sort_keys=True).encode())
