"""Refuses results and activations that do not belong together, unless the caller allows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.independence import Units
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import folded_name
from ncd.core.provenance import Provenance
from ncd.store.activations import Activations, require_activations

Allow = str | Sequence[str]

_KINDS = ("weights", "views", "settings", "overlap")
_MOST_FINGERPRINTS = 2**16
_FINGERPRINTED_UNITS = 32
# Real data sets repeat a few inputs, even between their training and test parts.
_TOLERATED_SHARE = 0.01


def allowed(faults: Mapping[str, str], allow: Allow) -> str:
    """Refuse each kind of fault that `allow` does not name. Returns the others, for the record."""
    if strangers := [kind for kind in as_list(allow) if kind not in _KINDS]:
        raise unknown("difference to allow", strangers[0], _KINDS)
    for kind, fault in faults.items():
        if kind not in as_list(allow):
            raise NcdError(f"{fault} If you mean that, pass allow={kind!r}.")
    return ", ".join(faults)


def model_faults(
    made: Provenance, layers: Mapping[str, slice], acts: Activations
) -> dict[str, str]:
    """How activations differ from those that were dissected. Other layers are refused outright."""
    require_activations(acts)
    if missing := [layer for layer in layers if layer not in acts.layers]:
        raise NcdError(f"The activations lack the dissected layers {listing(missing)}.")
    for layer, run in layers.items():
        if (units := acts.source(layer).units) != run.stop - run.start:
            raise NcdError(
                f"Layer {layer!r} has {units} units here, and {run.stop - run.start} in the "
                "dissection."
            )
    return {
        kind: f"These activations were recorded with other {kind} than the dissection's, so a "
        "difference between them need not come from the inputs."
        for kind in made.differences(acts.provenance, layers)
    }


def relabelled_like(made: Provenance, acts: Activations) -> Activations:
    """Give the dissection's merges to the classes that the caller has not renamed already."""
    own = acts.provenance.relabelled or {name: name for name in acts.classes}
    merges = {
        old: new for old, new in made.relabelled.items() if old != new and own.get(old) == old
    }
    return acts.relabel(merges) if merges else acts


def fingerprints(acts: Activations, units: Units) -> xr.Dataset:
    """Checksums of some of the samples and units, by which held-out data are told from them."""
    share = min(_MOST_FINGERPRINTS / len(acts), 1)
    rows, times = np.unique(_row_keys(acts, acts.layers[-1], share), return_counts=True)
    twins = float(times[times > 1].sum() / max(times.sum(), 1))
    keys = np.sort(_unit_keys(units))[:_MOST_FINGERPRINTS]
    facts = {"share": share, "twins": twins}
    return xr.Dataset({"rows": ("row", rows), "units": ("unit", keys)}, attrs=facts)


def overlap_faults(
    known: xr.Dataset, made: Provenance, layer: str, unit: str, acts: Activations
) -> dict[str, str]:
    """Whether held-out activations share units or samples with those that were fingerprinted."""
    if unit in ("item", *acts.groups):
        units = Units.of(acts, unit)
        # Every recording numbers its items from 0.
        numbered = unit == "item" and units.values.dtype.kind == "i"
        comparable = not numbered or made.recording == acts.provenance.recording
        if comparable and (both := np.isin(_unit_keys(units), known["units"].values)).any():
            return {
                "overlap": f"The held-out data share the {unit} {listing(units.values[both], 4)} "
                "with the dissected data, and so would confirm too much."
            }
    matches = np.isin(_row_keys(acts, layer, known.attrs["share"]), known["rows"].values)
    # Fresh samples equal a dissected one as often as the dissected ones equal each other.
    twins, tried = known.attrs["twins"], len(matches)
    if matches.sum() > tried * (twins + _TOLERATED_SHARE) + 4 * np.sqrt(
        tried * twins * (1 - twins)
    ):
        return {
            "overlap": f"About {matches.mean():.0%} of the held-out samples are among those that "
            "were dissected, and so would confirm too much."
        }
    return {}


def _unit_keys(units: Units) -> np.ndarray:
    values: Any = units.values
    if units.name != "item" or values.dtype.kind != "i":
        values = np.array(list(map(folded_name, values)), object)
    return pd.util.hash_array(values)


def _row_keys(acts: Activations, layer: str, share: float) -> np.ndarray:
    """A checksum of each sample's first units, where it falls in the lowest `share` of all."""
    source, rows = acts.source(layer), np.sort(acts.source_rows())
    width = min(source.units, _FINGERPRINTED_UNITS)
    # Another batch size rounds otherwise, so only as many bits count as tell samples apart.
    dropped = 23 - int(np.clip(64 // width, 8, 23))
    weights = pd.util.hash_array(np.arange(1, width + 1)) | np.uint64(1)
    keys = []
    for first, band, wanted in source.bands(0, width, rows):
        with np.errstate(over="ignore"):
            values = band[rows[wanted] - first].astype(np.float32) + np.float32(0)
        rounded = (values.view(np.uint32) + ((1 << dropped) >> 1)) >> dropped
        own = pd.util.hash_array(rounded @ weights)
        keys.append(own[own / 2**64 <= share])
    return np.concatenate(keys)
