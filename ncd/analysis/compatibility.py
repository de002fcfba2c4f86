"""Refuses results and activations that do not belong together, unless the caller allows it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.clusters import clusters_of
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing
from ncd.core.names import folded_name
from ncd.core.provenance import Provenance
from ncd.reduce.profile import layer_runs
from ncd.stats.design import Clusters
from ncd.store.activations import Activations, require_activations
from ncd.store.sources import read_cells

Allow = str | Sequence[str]

_KINDS = ("weights", "views", "bases", "settings", "overlap")
_MOST_FINGERPRINTS = 2**16
_FINGERPRINTED_NEURONS = 32
# A neuron whose normalised mean is above this is often active.
_OFTEN = 0.03
# Real data sets repeat a few inputs, even between their training and test parts.
_TOLERATED_SHARE = 0.01


def allowed(faults: Mapping[str, str], allow: Allow) -> str:
    """Refuse each kind of fault that `allow` does not name. Returns the others, for the record."""
    if strangers := [kind for kind in as_list(allow) if kind not in _KINDS]:
        raise NcdError(f"`allow` takes any of {listing(_KINDS)}, and not {strangers[0]!r}.")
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
        raise NcdError(
            f"The activations lack the dissected layers {listing(missing)}. Record those too, or "
            "dissect only the layers that both have, with `layers`."
        )
    differences = made.differences(acts.provenance, layers)
    for layer, run in layers.items():
        if (units := acts.source(layer).units) != run.stop - run.start:
            raise NcdError(
                f"Layer {layer!r} has {units} units here, and {run.stop - run.start} in the "
                "dissection." + " Project both by the same basis." * ("bases" in differences)
            )
    return {
        kind: f"These activations were made with other {kind} than the dissection's, so a "
        "difference between them need not come from the inputs."
        for kind in differences
    }


def relabelled_like(made: Provenance, acts: Activations) -> Activations:
    """Give the dissection's merges to the classes that the caller has not merged so already."""
    own = acts.provenance.relabelled or {name: name for name in acts.classes}
    final, targets = set(made.relabelled.values()), defaultdict(set)
    for first, now in own.items():
        if now and first in made.relabelled and (now == first or now not in final):
            targets[now].add(made.relabelled[first])
    merges = {now: new for now, (new, *others) in targets.items() if not others and new != now}
    return acts.relabel(merges) if merges else acts


def fingerprints(acts: Activations, profile: xr.Dataset, clusters: Clusters) -> xr.Dataset:
    """Checksums of some of the samples and clusters, by which other data are told from them."""
    known = xr.Dataset(attrs={"share": min(_MOST_FINGERPRINTS / len(acts), 1), **_telling(profile)})
    rows, times = np.unique(_row_keys(known, acts), return_counts=True)
    known.attrs["twins"] = float(times[times > 1].sum() / max(times.sum(), 1))
    keys = np.sort(_cluster_keys(clusters))[:_MOST_FINGERPRINTS]
    return known.assign(rows=("row", rows), units=("unit", keys))


def matching_rows(known: xr.Dataset, acts: Activations) -> np.ndarray:
    """For a share of the samples, whether each is among those that were fingerprinted."""
    return np.isin(_row_keys(known, acts), known["rows"].values)


def overlap_faults(
    known: xr.Dataset, made: Provenance, by: str, acts: Activations
) -> dict[str, str]:
    """Whether held-out activations share clusters or samples with the fingerprinted ones."""
    if by in ("item", *acts.groups):
        clusters = clusters_of(acts, by)
        # Every recording numbers its items from 0.
        numbered = by == "item" and clusters.values.dtype.kind == "i"
        comparable = not numbered or made.recording == acts.provenance.recording
        if comparable and (both := np.isin(_cluster_keys(clusters), known["units"].values)).any():
            return {
                "overlap": f"The held-out data share the {by} "
                f"{listing(clusters.values[both], 4)} with the dissected data, and so would "
                "confirm detectors that new data may not."
            }
    matches = matching_rows(known, acts)
    # Fresh samples equal a dissected one as often as the dissected ones equal each other.
    twins, tried = known.attrs["twins"], len(matches)
    standard_error = np.sqrt(tried * twins * (1 - twins))
    if matches.sum() > tried * (twins + _TOLERATED_SHARE) + 4 * standard_error:
        return {
            "overlap": f"About {matches.mean():.0%} of the held-out samples are among those that "
            "were dissected, and so would confirm detectors that new data may not."
        }
    return {}


def _cluster_keys(clusters: Clusters) -> np.ndarray:
    values: Any = clusters.values
    if clusters.name != "item" or values.dtype.kind != "i":
        values = np.array(list(map(folded_name, values)), object)
    return pd.util.hash_array(values)


def _telling(profile: xr.Dataset) -> dict[str, Any]:
    """Neighbouring neurons that are often active, in the last layer that has the most of them."""
    often = (
        (profile["medians"] > 0).any("label") if "medians" in profile else profile["means"] > _OFTEN
    )
    active = 2.0 * often.values + ~profile["dead"].values
    best: tuple[float, str, list[int]] = (-1, "", [])
    for layer, run in layer_runs(profile).items():
        starts = np.arange(0, run.stop - run.start, _FINGERPRINTED_NEURONS)
        sums = np.add.reduceat(active[run], starts)
        if sums.max() >= best[0]:
            first = int(starts[sums.argmax()])
            stop = min(first + _FINGERPRINTED_NEURONS, run.stop - run.start)
            best = (sums.max(), layer, list(range(first, stop)))
    return {"layer": best[1], "neurons": best[2]}


def _row_keys(known: xr.Dataset, acts: Activations) -> np.ndarray:
    """A checksum of each sample's telling neurons, where it falls in the lowest share of all."""
    source, units = acts.source(known.attrs["layer"]), np.array(known.attrs["neurons"])
    # Another batch size rounds otherwise, so only as many bits count as tell samples apart.
    dropped = 23 - int(np.clip(64 // len(units), 8, 23))
    weights = pd.util.hash_array(np.arange(1, len(units) + 1)) | np.uint64(1)
    keys = []
    for rows in np.split(np.sort(acts.source_rows()), range(8192, len(acts), 8192)):
        with np.errstate(over="ignore"):
            values = read_cells(source, rows, units).astype(np.float32) + np.float32(0)
        rounded = (values.view(np.uint32) + ((1 << dropped) >> 1)) >> dropped
        own = pd.util.hash_array(rounded @ weights)
        keys.append(own[own / 2**64 <= known.attrs["share"]])
    return np.concatenate(keys)
