"""Plans a store before it is written: its arrays, the height of its shards, and its size."""

import math
import re
import uuid
from collections.abc import Iterable, Mapping

from ncd.concepts.matrices import ENTRY_BYTES
from ncd.core import budget
from ncd.core.errors import LimitError
from ncd.store import manifest
from ncd.store.annotations import PARTS
from ncd.store.checksums import table_key
from ncd.store.columns import OWN_COLUMNS
from ncd.store.folders import Folder
from ncd.store.manifest import Manifest
from ncd.store.shards import FLOAT
from ncd.store.sources import MAX_NEURONS, tile_width

# How many shards of a layer a writer holds: one fills while the others are written.
BUFFERS = 3
# If the budget allows, a shard has at least so many bytes in all, bytes per layer, and rows.
_BAND_BYTES, _LAYER_BYTES, _BAND_ROWS = 16_000_000, 2_000_000, 2048
# Our dimensions, zarr's metadata, and Windows's devices, which an extension does not free.
_RESERVED = re.compile(r"(?i)unit_|zarr\.json|(con|prn|aux|nul|com\d|lpt\d)(\.|$)")


def plan_store(
    widths: Mapping[str, int], groups: list[str], provenance: Manifest, entries: int = 0
) -> Manifest:
    """The manifest of a new, unfinished recording, whose rows have about `entries` annotations."""
    if (neurons := sum(widths.values())) > MAX_NEURONS:
        raise LimitError(f"These layers have {neurons:,} neurons; the limit is {MAX_NEURONS:,}.")
    # Annotations count twice, as they are copied when they are joined and cut into shards.
    row_bytes = FLOAT.itemsize * neurons + 32 * (len(groups) + 1) + 2 * ENTRY_BYTES * entries
    # Beside the buffers, a checkpoint holds two copies of one, and the batch needs room.
    copies = BUFFERS + 3
    budget.require(copies * 16 * row_bytes, f"Recording {neurons:,} neurons", "record fewer layers")
    wanted = max(_BAND_BYTES, _LAYER_BYTES * len(widths), _BAND_ROWS * row_bytes)
    shard_rows = min(wanted, budget.budget() // copies) // row_bytes
    keys = list(provenance.get("annotations", ()))
    parts = [f"annotation_{part}" for part in PARTS if keys]
    arrays = _array_names([*OWN_COLUMNS, *groups, *widths, *parts])
    start = len(OWN_COLUMNS) + len(groups)
    column_arrays, layer_arrays = arrays[:start], arrays[start : start + len(widths)]
    annotations = {"keys": keys} | dict(zip(PARTS, arrays[start + len(widths) :], strict=False))
    return {
        "id": uuid.uuid4().hex,
        "finished": False,
        "band_rows": shard_rows,
        "layers": [
            {
                "name": name,
                "array": array,
                "units": units,
                "tile": tile_width(units),
                "checksums": table_key(array),
            }
            for (name, units), array in zip(widths.items(), layer_arrays, strict=True)
        ],
        "columns": dict(zip([*OWN_COLUMNS, *groups], column_arrays, strict=True)),
        **({"annotations": annotations} if keys else {}),
        "entries": arrays,
        "provenance": provenance,
    }


def _array_names(names: Iterable[str]) -> list[str]:
    """Folder names that are distinct and safe on any file system."""
    taken = {manifest.ROOT, manifest.PROGRESS, "sample", "annotation_entry"}
    arrays = []
    for name in names:
        array = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-80:].strip("._") or "layer"
        stem, copy = array, 1
        while array.lower() in taken or _RESERVED.match(array):
            copy += 1
            array = f"x{copy}_{stem}"
        taken.add(array.lower())
        arrays.append(array)
    return arrays


def disk_bytes(plan: Manifest, rows: float) -> float:
    """How much disk a recording of so many rows takes."""
    stored = rows if rows <= plan["band_rows"] else rows + -rows % plan["band_rows"]
    units = sum(math.ceil(each["units"] / each["tile"]) * each["tile"] for each in plan["layers"])
    return stored * units * FLOAT.itemsize + rows * 8 * len(plan["columns"])


def check_disk(folder: Folder, plan: Manifest, rows: float, rows_done: int = 0) -> None:
    """Refuse a store of so many rows if it cannot fit."""
    needed = disk_bytes(plan, rows)
    if needed - disk_bytes(plan, rows_done) > (free := folder.free_bytes()):
        raise LimitError(
            f"This recording needs about {budget.size_text(needed)} of disk space, and {folder} "
            f"has {budget.size_text(free)} free. Record fewer layers or samples, or name a `store` "
            "on a larger disk."
        )
