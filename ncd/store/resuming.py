"""Whether a run is the same as the earlier one that it resumes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ncd.core.errors import StoreError
from ncd.store.folders import Folder
from ncd.store.manifest import Manifest, widths

Signature = list[list[float]]

_SAME_DATA = (
    "The loader must give the same batches in the same order: no shuffling or random "
    "augmentation unless it is seeded, and the same batch size"
)


def signature(layers: Mapping[str, Any], weights: str | None = None) -> Signature:
    """A few sums of each layer, which show whether a resumed run computes what the first did."""
    # Without a checksum of the weights, these sums alone must tell two checkpoints apart.
    frequencies = range(1, 2 if weights else 17)
    found = []
    for rows in layers.values():
        values = np.nan_to_num(np.asarray(rows).flat[:65536].astype(float), posinf=0, neginf=0)
        sums = [np.sum(values * np.cos(each * np.arange(values.size))) for each in frequencies]
        found.append([float(each) for each in (np.sqrt(np.sum(values**2)), *sums)])
    return found


def alike(first: Signature, second: Signature) -> bool:
    """Whether signatures agree. Another processor rounds otherwise, so they need only be close."""
    return all(
        np.allclose(a, b, rtol=0, atol=0.01 * a[0]) for a, b in zip(first, second, strict=True)
    )


def setup(plan: Manifest) -> dict[str, Any]:
    """What all parts of one recording must share, be they ranks or runs."""
    keys = ("views", "classes", "groups", "check_rows")
    made = plan["provenance"]
    return {
        "weights": made["weights"],
        "layers": widths(plan),
        "labels": made.get("labelled", True),
        "annotations": list(made.get("annotations", {}).items()),
    } | {key: made.get(key) for key in keys}


def check_same_run(folder: Folder, earlier: Manifest, plan: Manifest) -> None:
    """Refuse to resume with another model, other settings, or another first batch."""
    if "grids" in earlier:
        raise _other(folder, "ncd.record_by_grid", "Use that call again")
    if "provenance" not in earlier:
        raise _other(folder, "another number of ranks", "Use as many ranks as before")
    then, now = (setup(each) | {"ranks": each["provenance"]["rank"]} for each in (earlier, plan))
    if then["check_rows"] is None:  # the earlier run does not say
        del then["check_rows"]
    for what, value in then.items():
        if value != now[what]:
            hint = " (seed torch, if loading the model leaves some of them random)" * (
                what == "weights"
            )
            raise _other(folder, f"other {what}", f"Pass the same {what} as before{hint}")
    counts = {each["provenance"]["batches"] for each in (earlier, plan)}
    if len(counts - {None}) > 1:
        raise other_data(folder, " (the number of batches differs)")
    if not alike(earlier["signature"], plan["signature"]):
        function = "forward" if now["weights"] else "compute"
        raise other_data(
            folder, f" or another `{function}` (the first batch gives other activations)"
        )


def other_data(folder: Folder, detail: str = "") -> StoreError:
    """The error for batches that are not those of the earlier run."""
    return _other(folder, f"other data{detail}", _SAME_DATA)


def _other(folder: Folder, what: str, mend: str) -> StoreError:
    return StoreError(
        f"Cannot resume {folder}: it was recorded with {what}. {mend}; or start again, "
        "with overwrite=True and without resume."
    )
