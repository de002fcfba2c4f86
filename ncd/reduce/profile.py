"""Per-class statistics of every neuron, as an xarray Dataset."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from ncd.core.checks import whole_number
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.core.specs import describe
from ncd.reduce.engine import Reduction
from ncd.reduce.reducers import Histogram
from ncd.reduce.task import Arrangement, Job
from ncd.store.activations import Activations, require_activations

CLASS_DIMS = ("label", "other_label")


def profile(
    acts: Activations,
    *,
    reducers: Sequence[Any] = ("median", "histogram"),
    bins: int = 20,
    min_count: int = 5,
    scale: Any = "max",
    executor: Executor | None = None,
) -> xr.Dataset:
    """Reduce activations to statistics per neuron and class.

    Args:
        acts: The activations.
        reducers: Names or objects of the `ncd.reducers` seam.
        bins: The number of bins of `"histogram"`.
        min_count: A class with fewer samples has NaN for its medians and other real values.
        scale: `"max"` (the paper's), `"quantile"`, or any reducer that gives `low` and `high`.
        executor: Runs the blocks of units. By default, a thread per core.

    Returns:
        `medians (neuron, label)`, `histograms (neuron, label, bin)` or what else the reducers
        give; `counts (label)`; and `low`, `high` and `dead (neuron)`. `neuron` has the
        coordinates `layer` and `unit`.
    """
    require_activations(acts)
    min_count = whole_number("min_count", min_count, 1)
    listed = [reducers] if isinstance(reducers, str) or callable(reducers) else reducers
    job = Job.of([Histogram(bins) if each == "histogram" else each for each in listed], scale or "")
    if not job.scale:
        raise NcdError(f'`scale` must be "max", "quantile" or a reducer, not {scale!r}.')
    arrangement = Arrangement.of(acts, acts.codes, (1, len(acts.classes)))
    reduction = Reduction(acts, acts.layers, job, arrangement, keeps_results=True)
    arrays = {
        name: np.empty((reduction.neurons, *array.shape[1:]), array.dtype)
        for name, (_, array) in reduction.outputs.items()
    }
    done = 0
    with progress_bar("Profiling", reduction.neurons, "neurons") as bar:
        for slab in reduction.slabs(executor):
            width = slab.units.stop - slab.units.start
            for name, array in slab.statistics.items():
                arrays[name][done : done + width] = array[0]
            done += width
            bar.update(width)

    counts = arrangement.counts[0]
    variables: dict[str, Any] = {}
    for name, (dims, _) in reduction.outputs.items():
        for axis, dim in enumerate(dims):
            if dim in CLASS_DIMS and arrays[name].dtype.kind == "f":
                np.moveaxis(arrays[name], axis, 0)[counts < min_count] = np.nan
        variables[name] = (("neuron", *dims[1:]), arrays[name])
    variables["counts"] = ("label", counts)
    variables["dead"] = ("neuron", arrays["high"] <= arrays["low"])
    widths = [source.units for source in reduction.sources.values()]
    used = {dim for dims, _ in variables.values() for dim in dims} | {"label"}
    coordinates: dict[str, Any] = {
        "layer": ("neuron", np.repeat(np.array(acts.layers, object), widths)),
        "unit": ("neuron", np.concatenate([np.arange(width) for width in widths])),
        **{dim: np.array(acts.classes, object) for dim in CLASS_DIMS if dim in used},
    }
    settings = {"min_count": min_count, "scale": describe(scale)}
    return xr.Dataset(variables, coordinates, settings)


def representation_vectors(profile: xr.Dataset) -> xr.DataArray:
    """The paper's vector per neuron: its histograms, joined over the classes."""
    if "histograms" not in profile:
        raise NcdError(
            "This profile has no histograms. Use ncd.profile(acts), or "
            "ncd.dissect(..., histograms=True)."
        )
    counts = profile["histograms"]
    _, classes, bins = counts.shape
    coordinates = {
        "layer": counts["layer"],
        "unit": counts["unit"],
        "label": ("feature", np.repeat(counts["label"].values, bins)),
        "bin": ("feature", np.tile(np.arange(bins), classes)),
    }
    vectors = counts.values.reshape(-1, classes * bins)
    return xr.DataArray(vectors, coordinates, ("neuron", "feature"), "representation")
