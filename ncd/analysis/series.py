"""Detector sets across checkpoints or models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.detectors import chance_dice, dice_of
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core.checks import as_list
from ncd.core.errors import NcdError


def track(dissections: Sequence[Dissection] | Mapping[Any, Dissection]) -> xr.Dataset:
    """Line up dissections, such as a training run's checkpoints, to watch concepts emerge.

    Overlaps match neurons by their place, so they mean something only where one model descends
    from the other. They are NaN for a layer that one lacks, or whose width differs.

    Args:
        dissections: A list, or `{name: dissection}`, with the same concept table.

    Returns:
        `detectors`, `chance` and `p_value (run, layer, family)`; the same per
        `(run, layer, concept)`, prefixed `concept_`; and `dice`, `concept_dice` and
        `dice_chance (run, other_run, layer, family)`.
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
    table = first.concepts.to_frame().sort_index().sort_index(axis=1)
    for name, found in runs.items():
        if not found.concepts.to_frame().sort_index().sort_index(axis=1).equals(table):
            raise NcdError(f"Run {name!r} has another concept table than the first. Use one table.")
    layers = list(dict.fromkeys(layer for found in runs.values() for layer in found.layers))
    families = list(first.evidence["family"].values)
    counts = xr.concat([_counts(found).reindex(layer=layers) for found in runs.values()], "run")

    shape = (len(runs), len(runs), len(layers), len(families))
    overlaps = {name: np.full(shape, np.nan) for name in ("dice", "concept_dice", "dice_chance")}
    for row, layer in enumerate(layers):
        for column, family in enumerate(families):
            sets = {
                i: _chosen(f, layer, family)
                for i, f in enumerate(runs.values())
                if layer in f.layers
            }
            for i, (a, live_a) in sets.items():
                for j, (b, live_b) in sets.items():
                    if len(a) == len(b):
                        sizes, both = (
                            (np.count_nonzero(a), np.count_nonzero(b)),
                            (a != 0) & (b != 0),
                        )
                        pool = live_a.sum() * live_b.sum() / max((live_a & live_b).sum(), 1e-30)
                        overlaps["dice"][i, j, row, column] = dice_of(both.sum(), *sizes)
                        overlaps["concept_dice"][i, j, row, column] = dice_of(
                            (a == b)[both].sum(), *sizes
                        )
                        overlaps["dice_chance"][i, j, row, column] = chance_dice(*sizes, pool)
    dims = ("run", "other_run", "layer", "family")
    result = counts.assign({name: (dims, values) for name, values in overlaps.items()})
    return result.assign_coords(run=list(runs), other_run=list(runs))


def _counts(found: Dissection) -> xr.Dataset:
    counts = found.evidence[["chance", "p_value", "concept_chance", "concept_p_value"]].copy()
    for by, name in (("family", "detectors"), ("concept", "concept_detectors")):
        values = found.summary(by)["detectors"].to_numpy().reshape(len(found.layers), -1)
        counts[name] = (("layer", by), values)
    return counts


def _chosen(found: Dissection, layer: str, family: str) -> tuple[np.ndarray, np.ndarray]:
    """Per unit, its signed concept or 0; and whether it is live."""
    live = ~found.profile["dead"].values[found.layers[layer]]
    rows = found.detectors[
        (found.detectors["layer"] == layer) & (found.detectors["family"] == family)
    ]
    chosen = np.zeros(len(live), int)
    concept = found.evidence.indexes["concept"].get_indexer(pd.Index(rows["concept"]))
    chosen[rows["unit"]] = rows["sign"] * (concept + 1)
    return chosen, live
