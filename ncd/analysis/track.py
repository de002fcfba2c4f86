"""Detector sets across checkpoints or models."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from ncd.analysis.compatibility import Allow, allowed
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.concepts import Annotations
from ncd.core.checks import as_list
from ncd.core.errors import NcdError
from ncd.printing.containers import Dataset, summarised
from ncd.printing.summaries import of_series
from ncd.stats.overlap import Overlap

_OVERLAPS = ("dice", "concept_dice", "dice_chance")


def track(
    dissections: Sequence[Dissection] | Mapping[Any, Dissection], *, allow: Allow = ()
) -> xr.Dataset:
    """Line up dissections, such as a training run's checkpoints, to watch concepts emerge.

    Overlaps match neurons by their place, so they mean something only where one model descends
    from the other. They are NaN for a layer that one lacks, or whose width differs.

    Args:
        dissections: A list, or `{name: dissection}`, with the same concept table.
        allow: Any of `"settings"`, `"views"` and `"bases"`, to accept dissections that differ so.
            `attrs["allowed"]` records it.

    Returns:
        `detectors`, `chance`, `p_value` and `p_adjusted (run, layer, family)`; the same per
        `(run, layer, concept)`, prefixed `concept_`; and `dice`, `concept_dice` and
        `dice_chance (run, other_run, layer, family)`. p is corrected within each run.

    Example:
        >>> runs = {
        ...     name: ncd.testing.simulate(strength=strength)
        ...     for name, strength in {"early": 0, "late": 6}.items()
        ... }
        >>> found = {name: ncd.dissect(run.acts, run.concepts) for name, run in runs.items()}
        >>> ncd.track(found)["detectors"].values.ravel().tolist()
        [0, 12]
    """
    named = (
        dissections.items() if isinstance(dissections, Mapping) else enumerate(as_list(dissections))
    )
    runs = {name if np.isscalar(name) else str(name): found for name, found in named}
    if not runs:
        raise NcdError("`track` needs at least one dissection.")
    for found in runs.values():
        require_dissection(found)
    first = next(iter(runs.values()))
    faults: dict[str, str] = {}
    for name, found in runs.items():
        if not _same_concepts(found, first):
            raise NcdError(f"Run {name!r} has another concept table than the first. Use one table.")
        faults |= _faults(name, found, first)
    record = {"allowed": allowed(faults, allow)}
    layers = list(dict.fromkeys(layer for found in runs.values() for layer in found.layers))
    counts = xr.concat([_counts(found).reindex(layer=layers) for found in runs.values()], "run")

    shape = (len(runs), len(runs), len(layers), first.evidence.sizes["family"])
    overlaps = {name: np.full(shape, np.nan) for name in _OVERLAPS}
    for row, layer in enumerate(layers):
        sets = [
            (run, found._detected.of_neurons(neurons), ~found.profile["dead"].values[neurons])
            for run, found in enumerate(runs.values())
            if (neurons := found.layers.get(layer))
        ]
        for (i, a, live_a), (j, b, live_b) in product(sets, sets):
            if len(live_a) == len(live_b):
                # Each set is drawn from its own live neurons, and they can meet only in both.
                pool = live_a.sum() * live_b.sum() / max((live_a & live_b).sum(), 1e-30)
                measures = Overlap.of(a, b).measures(a.families, pool)
                for name, values in overlaps.items():
                    values[i, j, row] = measures[name]
    dims = ("run", "other_run", "layer", "family")
    result = counts.assign({name: (dims, values) for name, values in overlaps.items()})
    result = result.assign_coords(run=list(runs), other_run=list(runs))
    return summarised(Dataset(result.data_vars, result.coords, record), of_series)


def _same_concepts(found: Dissection, first: Dissection) -> bool:
    if isinstance(found.concepts, Annotations) and isinstance(first.concepts, Annotations):
        return found._families == first._families
    return found.concepts == first.concepts


def _faults(name: Any, found: Dissection, first: Dissection) -> dict[str, str]:
    """How a run differs from the first, beside its weights and its data."""
    ours, theirs = found.settings, first.settings
    uses_threshold = not ours["fdr"] or isinstance(found.concepts, Annotations)
    other = [
        k for k in ("fdr", "min_count", "by", "within", "exempt") if ours.get(k) != theirs.get(k)
    ]
    other += ["threshold"] * (uses_threshold and ours["threshold"] != theirs["threshold"])
    for key in ("method", "scale", "null"):
        a, b = found.plugins.get(key), first.plugins.get(key)
        if a and b and not a.agrees_with(b) and (key != "scale" or ours["uses_scale"]):
            other.append(key)
    faults = {}
    if other:
        faults["settings"] = (
            f"Run {name!r} has {other[0]}={ours.get(other[0])!r}, and the first has "
            f"{theirs.get(other[0])!r}, so their counts cannot be compared. Dissect them alike."
        )
    for kind in first.provenance.differences(found.provenance, found.layers.keys() & first.layers):
        if kind != "weights":
            faults[kind] = f"Run {name!r} was made with other {kind} than the first."
    return faults


def _counts(found: Dissection) -> xr.Dataset:
    counts = found.evidence[["layer", "family", "concept"]]
    for by, prefix in (("family", ""), ("concept", "concept_")):
        table = found.summary(by)
        for name in ("detectors", "chance", "p_value", "p_adjusted"):
            values = table[name].to_numpy().reshape(len(found.layers), -1)
            counts[prefix + name] = (("layer", by), values)
    return counts
