"""Reads some neurons' activations on a given scale."""

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core import budget
from ncd.reduce.block import span_of
from ncd.store.activations import Activations
from ncd.store.sources import read_cells

# So many rows stay in the cache while they are normalised.
_ROWS_AT_ONCE = 1024


def embed(acts: Activations, scales: xr.Dataset) -> xr.DataArray:
    """`sample × neuron`, for the neurons that `scales` lists in order, with `low` and `high`."""
    layers, units, low, high = (scales[name].values for name in ("layer", "unit", "low", "high"))
    itemsize = max((acts.source(layer).itemsize for layer in set(layers)), default=4)
    budget.require(
        itemsize * len(acts) * (len(units) + 192),
        f"Embedding {len(acts):,} samples in {len(units):,} detectors",
        "embed a selection at a time",
    )
    values, rows = np.empty((len(acts), len(units)), f"f{itemsize}"), acts.source_rows()
    for layer in pd.unique(layers):
        source, places = acts.source(layer), np.flatnonzero(layers == layer)
        tiles = units[places] // source.tile
        for own in (places[tiles == tile] for tile in np.unique(tiles)):
            raw = read_cells(source, rows, units[own])
            acts.require_finite(layer, raw, rows)
            columns, span = slice(own[0], own[-1] + 1), span_of(low[own], high[own])
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                some = slice(first, first + _ROWS_AT_ONCE)
                values[some, columns] = (raw[some] - low[own]) / span
    labels = {"layer": ("neuron", layers), "unit": ("neuron", units)}
    return xr.DataArray(values, labels, ("sample", "neuron"), "embedding")
