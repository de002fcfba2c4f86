"""Detectors: the neurons whose top score passes a threshold, and the overlap of two sets."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core.checks import non_negative
from ncd.core.errors import NcdError


def detect(scores: xr.DataArray, threshold: float | xr.DataArray = 0.25) -> pd.DataFrame:
    """List the neurons with `abs(score) > threshold`, each under its top concept per family.

    Args:
        scores: From `ncd.score`. Ties go to the first concept in sorted order.
        threshold: One number, or a DataArray over `layer`, `family` or both.

    Returns:
        A row per detector: `layer, unit, family, concept, sign, score`. `sign` is +1 for a
        detector of the concept's presence, and -1 for one of its absence.
    """
    from ncd.reduce.kernels.choice import top_concepts

    if (
        not isinstance(scores, xr.DataArray)
        or set(scores.dims) != {"neuron", "concept"}
        or not scores.sizes["concept"]
    ):
        raise NcdError("`detect` takes the (neuron, concept) DataArray that ncd.score returns.")
    values = scores.transpose("concept", "neuron").values
    names, families, layers = (scores[key].values for key in ("concept", "family", "layer"))
    top, best = np.empty(len(layers), np.int64), np.empty(len(layers))
    neurons, concepts = [], []
    for family in sorted(set(families)):
        own = np.flatnonzero(families == family)
        own = own[np.argsort(names[own])]
        top_concepts(np.ascontiguousarray(values[own], float), top, best)
        if isinstance(threshold, xr.DataArray):
            cells = threshold.sel(family=family) if "family" in threshold.dims else threshold
            limit = cells.sel(layer=layers).values if "layer" in cells.dims else cells.values
        else:
            limit = np.full(len(layers), non_negative("threshold", threshold))
        neurons.append(np.flatnonzero(best > limit))
        concepts.append(own[top[neurons[-1]]])
    order = np.argsort(np.concatenate(neurons), kind="stable")
    neuron, concept = np.concatenate(neurons)[order], np.concatenate(concepts)[order]
    return pd.DataFrame(
        {
            "layer": layers[neuron].astype(str),
            "unit": scores["unit"].values[neuron],
            "family": families[concept].astype(str),
            "concept": names[concept].astype(str),
            "sign": np.where(values[concept, neuron] > 0, 1, -1),
            "score": values[concept, neuron],
        }
    )


def dice(a: pd.DataFrame, b: pd.DataFrame, *, by_concept: bool = False) -> float:
    """The Dice overlap of two detector tables, as sets of neurons. NaN if both are empty.

    The paper takes it per layer and family: filter the tables first for that. With `by_concept`,
    a neuron matches only if its concept and sign do too.
    """
    keys = ["layer", "unit", "concept", "sign"] if by_concept else ["layer", "unit"]
    first, second = _members(a, keys), _members(b, keys)
    return float(dice_of(len(first & second), len(first), len(second)))


def dice_of(shared: Any, first: Any, second: Any) -> Any:
    """The paper's Eq. 2, from the sizes of two sets and of their intersection."""
    return ratio(2 * shared, first + second)


def chance_dice(first: Any, second: Any, pool: Any) -> Any:
    """The expected Dice of two random sets of these sizes, drawn from `pool` neurons."""
    return dice_of(ratio(first * second, pool), first, second)


def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, and NaN where `bottom` is 0."""
    return top / np.where(bottom == 0, np.nan, bottom)


def choices(scores: np.ndarray, families: Iterable[slice], thresholds: np.ndarray) -> np.ndarray:
    """From `concept × neuron` scores to `family × neuron`: 0, or ±(1 + the concept's place)."""
    from ncd.reduce.kernels.choice import signed_choices

    chosen = np.empty((len(thresholds), scores.shape[1]), np.int32)
    for row, concepts, threshold in zip(chosen, families, thresholds, strict=True):
        signed_choices(scores[concepts], threshold, row)
    return chosen


def _members(table: pd.DataFrame, keys: list[str]) -> set[tuple[Any, ...]]:
    if not isinstance(table, pd.DataFrame) or not set(keys) <= set(table.columns):
        raise NcdError(f"`dice` takes two tables with the columns {keys}, such as `.detectors`.")
    return set(table[keys].itertuples(index=False, name=None))
