"""Checks what a plot was given, and picks the part that was asked for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.correlate import grouped_by, ratings_for
from ncd.analysis.dissection import Dissection
from ncd.concepts import Annotations
from ncd.concepts.grid import family_of
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name
from ncd.plot.names import fitted, layer_names, short

Names = str | Sequence[str] | None
Order = Sequence[Any] | Mapping[Any, float] | pd.Series | None


def pick(kind: str, wanted: Any, known: Iterable[Any]) -> list[Any]:
    """One name, several, or with None all that are known."""
    names = {class_name(name): name for name in known}
    if wanted is None:
        return list(names.values())
    asked = [wanted] if np.isscalar(wanted) else list(wanted)
    if not asked:
        raise NcdError(f"The list of {kind} names is empty. Choose from: {listing(names, 12)}.")
    for name in asked:
        if class_name(name) not in names:
            raise unknown(kind, name, names)
    return list(dict.fromkeys(names[class_name(name)] for name in asked))


def narrow(data: xr.Dataset, **wanted: Any) -> xr.Dataset:
    """Select by name on some dimensions, and keep those dimensions."""
    return data.sel({dim: pick(dim, names, data[dim].values) for dim, names in wanted.items()})


def cell_names(data: xr.Dataset, cells: Iterable[tuple[str, str]]) -> list[str]:
    """Name some of the layers and families of `data`, without a family that goes without saying."""
    layers, every = layer_names(data["layer"].values)[0], data["family"].values
    families = dict(zip(every, fitted(every), strict=True))
    return [
        "layer " * layers[layer][:1].isdigit()
        + layers[layer]
        + f" · {families[family]}" * (len(every) > 1)
        for layer, family in cells
    ]


def layer_name(found: Dissection, layer: str) -> str:
    """One layer, by what tells it from the dissection's others."""
    return layer_names(found.layers)[0][layer]


def by_group(values: Any, what: str, groups: pd.Index | None = None, by: str = "") -> pd.Series:
    """One number per group. With `groups`, one for each of those, matched as `correlate` does."""
    if isinstance(values, xr.DataArray):
        if others := [d for d in values.dims if d != "group" and values.sizes[d] > 1]:
            raise NcdError(f"{what} must be one number per group: select one {listing(others)}.")
        values = values.squeeze([dim for dim in values.dims if dim != "group"]).to_series()
    if groups is not None and isinstance(values, pd.DataFrame | pd.Series | Mapping):
        values = ratings_for(groups, values, by, f"The values of {what}")
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if not isinstance(values, pd.Series | Mapping):
        raise NcdError(
            f"{what} must be one number per group, in a Series or a dict, "
            f"not a {type(values).__name__}."
        )
    try:
        return (values if isinstance(values, pd.Series) else pd.Series(values)).astype(float)
    except (TypeError, ValueError) as error:
        raise NcdError(f"{what} must be numbers: {error}.") from error


def ordered(comparison: xr.Dataset, order: Order) -> tuple[xr.Dataset, str]:
    """The groups as listed or by rising rating, unrated ones last; and a label for their axis."""
    label = short(comparison.attrs.get("by") or "group")
    if not isinstance(order, Mapping | pd.Series | pd.DataFrame | xr.DataArray):
        return narrow(comparison, group=order), label
    names = pd.Index(comparison["group"].values)
    rating = by_group(order, "`order`", names, grouped_by(comparison))
    values = rating.to_numpy()
    if np.isnan(values).all():
        raise NcdError(f"No group ({listing(names, 4)}) has a rating in `order`.")
    label += f", by rising {short(rating.name or 'rating')}"
    if unrated := np.isnan(values).sum():
        label += f" (the last {unrated} unrated)"
    return comparison.isel(group=np.argsort(values, kind="stable")), label


def detectors_in(found: Dissection, layer: Names, family: Names) -> pd.DataFrame:
    """These layers' and families' detectors, with each one's place on the `neuron` dimension."""
    chosen, table = narrow(found.evidence, layer=layer, family=family), found.detectors
    table = table[
        table["layer"].isin(chosen["layer"].values) & table["family"].isin(chosen["family"].values)
    ]
    starts = table["layer"].map({name: run.start for name, run in found.layers.items()})
    return table.assign(neuron=starts.astype(int) + table["unit"])


def concepts_in(data: xr.Dataset, family: Names) -> np.ndarray:
    """Which concepts of a comparison or a series are in some families. Only names tell."""
    names, families = data["concept"].values, set(data["family"].values)
    owners = [family_of(name) for name in names]
    if not families <= set(owners):
        # An annotation is its own family, or a level of a column, whose name may hold colons.
        owners = list(names)
        for place, name in enumerate(names):
            while name and name not in families:
                name = name.rpartition(":")[0]
            owners[place] = name
    return pd.Index(owners).isin(pick("family", family, data["family"].values))


def largest(sizes: np.ndarray, most: int) -> np.ndarray:
    """The places of the `most` largest sizes, in their own order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:most])


def is_annotated(found: Dissection) -> bool:
    """Whether the concepts are annotations of samples, and not traits of classes."""
    return isinstance(found.concepts, Annotations)


def is_signed(found: Dissection) -> bool:
    """Whether the score has a side of absence, which an overlap of top samples lacks."""
    return "cutoffs" not in found.profile or bool((found.scores.values < 0).any())


def kinds_of(found: Dissection) -> dict[str, str]:
    """Each concept's kind, as in `Annotations`. Traits of classes are `"binary"`."""
    if isinstance(found.concepts, Annotations):
        return {each.name: each.kind for each in found.concepts.concepts}
    return dict.fromkeys(found.concepts.names, "binary")


def cutoff_of(found: Dissection, layer: str, unit: int) -> float | None:
    """The activation over which samples are a neuron's top ones, if it is the same for all."""
    if "cutoffs" not in found.profile or found.settings["within"]:
        return None
    return float(found.profile["cutoffs"].values[found.layers[layer].start + unit])


def sides(found: Dissection) -> pd.DataFrame:
    """The concept table on the classes that have medians, by their place in the profile."""
    profile = found.profile
    usable = np.flatnonzero(profile["counts"].values >= found.settings["min_count"])
    return found.concepts.to_frame().reindex(profile["label"].values[usable]).set_axis(usable)
