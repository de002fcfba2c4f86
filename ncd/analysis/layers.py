"""Chooses some of a recording's layers or neurons."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import xarray as xr

from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.reduce.profile import neuron_coordinates
from ncd.store.activations import Activations
from ncd.store.sparse_sources import SomeUnits

Layers = str | Sequence[str] | None


def matching_layers(recorded: list[str], layers: Layers) -> list[str]:
    """The recorded layers that some names or globs match, in their own order. None is for all."""
    if layers is None:
        return recorded
    matched = set()
    for text in as_list(layers):
        if text in recorded:
            matched.add(text)
        elif isinstance(text, str) and (found := {n for n in recorded if fnmatchcase(n, text)}):
            matched |= found
        else:
            raise unknown("recorded layer", text, recorded)
    if not matched:
        raise NcdError(f"The list of layers is empty. Choose from: {listing(recorded, 12)}.")
    return [name for name in recorded if name in matched]


def only_layers(acts: Activations, names: Collection[str]) -> Activations:
    """The activations as if just these layers had been recorded, in this order."""
    if list(names) == acts.layers:
        return acts
    made = acts.provenance
    views = {name: made.views[name] for name in names if name in made.views}
    bases = {name: made.bases[name] for name in names if name in made.bases}
    left_out = sum(acts.source(name).nbytes for name in acts.layers if name not in names)
    return replace(
        acts,
        _sources={name: acts.source(name) for name in names},
        provenance=replace(made, views=views, bases=bases),
        _bases={name: acts._bases[name] for name in names if name in acts._bases},
        _other_bytes=acts._other_bytes + left_out,
    )


def only_neurons(
    acts: Activations, profile: xr.Dataset, neurons: np.ndarray
) -> tuple[Activations, xr.Dataset]:
    """Activations and their profile, as if just these sorted neurons had been recorded."""
    profile = profile.isel(neuron=neurons)
    layers, units = profile["layer"].values, profile["unit"].values
    acts = only_layers(acts, dict.fromkeys(layers))
    sources = {name: SomeUnits(acts.source(name), units[layers == name]) for name in acts.layers}
    acts = replace(acts, _sources=sources)
    return acts, profile.assign_coords(neuron_coordinates(acts))
