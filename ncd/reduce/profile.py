"""Per-class statistics of every neuron, as an xarray Dataset."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from ncd.core.checks import as_list, whole_number
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.core.specs import Spec
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import CLASS_DIMS
from ncd.reduce.engine import BlockPass, itemsize_of, neuron_count
from ncd.reduce.extremes import Screen
from ncd.reduce.reducers import Histogram
from ncd.reduce.reduction import Job, Reduction
from ncd.reduce.task import Work
from ncd.store.activations import Activations, require_activations


def profile(
    acts: Activations,
    *,
    reducers: Sequence[Any] = ("median", "histogram"),
    bins: int = 20,
    min_count: int = 5,
    scale: Any = None,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Reduce activations to statistics per neuron and class.

    Args:
        acts: The activations.
        reducers: Names or objects of the `ncd.reducers` seam.
        bins: The number of bins of `"histogram"`.
        min_count: A class with fewer samples has NaN for its medians and other real values.
        scale: `"max"` (the paper's), `"quantile"`, or any reducer that gives `low` and `high`.
            The default is `"max"`, after leaving out the few samples, if there are any, that are
            extreme for most neurons at once.
        executor: Runs the blocks of units. By default, a thread per core.

    Returns:
        `medians (neuron, label)`, `histograms (neuron, label, bin)` or what else the reducers
        give; `counts (label)`; and `low`, `high` and `dead (neuron)`. `neuron` has the
        coordinates `layer` and `unit`. `attrs["extreme_samples"]` lists the rows of
        `acts.samples` that were left out.

    Example:
        >>> profile = ncd.profile(ncd.testing.simulate(units=64, classes=12).acts)
        >>> dict(profile["medians"].sizes)
        {'neuron': 64, 'label': 12}
    """
    require_activations(acts)
    min_count = whole_number("min_count", min_count, 1)
    listed = [Histogram(bins) if each == "histogram" else each for each in as_list(reducers)]
    job = Job.of(listed, "max" if scale is None else scale)
    screen = Screen(acts, acts.codes, len(acts.classes)) if scale is None else None
    found = _reduced(acts, job, min_count, executor, screen)
    extreme = screen.extreme_samples(executor) if screen else []
    if extreme:
        del found  # or the budget would have to hold two
        found = _reduced(acts.without(extreme), job, min_count, executor, None)
    name = str(Spec.of("reducers", "max" if scale is None else scale))
    return found.assign_attrs(min_count=min_count, scale=name, extreme_samples=extreme)


def _reduced(
    acts: Activations, job: Job, min_count: int, executor: Executor | None, screen: Screen | None
) -> xr.Dataset:
    classes = len(acts.classes)
    arrangement = screen.arrangement if screen else Arrangement.of(acts, acts.codes, (1, classes))
    works: list[Work] = [Reduction(job), screen.work] if screen else [Reduction(job)]
    neurons, itemsize = neuron_count(acts), itemsize_of(acts)
    walk = BlockPass(acts, arrangement, works, neurons * job.unit_bytes(classes, itemsize))
    outputs = job.outputs(classes, itemsize)
    arrays = {
        name: np.empty((neurons, *array.shape[1:]), array.dtype)
        for name, (_, array) in outputs.items()
    }
    with progress_bar("Profiling", neurons, "neurons") as bar:
        for result in walk.run(executor):
            for name, array in arrays.items():
                array[result.neurons] = result.statistics[name][0]
            if screen:
                screen.add(result)
            bar.update(result.neurons.stop - result.neurons.start)
    counts = arrangement.counts[0]
    variables: dict[str, Any] = {}
    for name, (dims, _) in outputs.items():
        for axis, dim in enumerate(dims):
            if dim in CLASS_DIMS and arrays[name].dtype.kind == "f":
                np.moveaxis(arrays[name], axis, 0)[counts < min_count] = np.nan
        variables[name] = (("neuron", *dims[1:]), arrays[name])
    variables["counts"] = ("label", counts)
    variables["dead"] = ("neuron", arrays["high"] <= arrays["low"])
    used = {dim for dims, _ in variables.values() for dim in dims} | {"label"}
    labels = {dim: np.array(acts.classes, object) for dim in CLASS_DIMS if dim in used}
    return xr.Dataset(variables, neuron_coordinates(acts) | labels)


def neuron_coordinates(acts: Activations) -> dict[str, Any]:
    """The `layer` and `unit` of each neuron."""
    widths = [acts.source(layer).units for layer in acts.layers]
    return {
        "layer": ("neuron", np.repeat(np.array(acts.layers, object), widths)),
        "unit": ("neuron", np.concatenate([np.arange(width) for width in widths])),
    }


def dims_of(profile: xr.Dataset) -> dict[Any, Any]:
    """The dimensions of each of a profile's statistics."""
    return {name: each.dims for name, each in profile.variables.items()}


def usable_classes(profile: xr.Dataset) -> np.ndarray:
    """Which of a profile's classes have enough samples."""
    return profile["counts"].values >= profile.attrs.get("min_count", 1)


def layer_runs(profile: xr.Dataset) -> dict[str, slice]:
    """For each layer, its run of a profile's neurons."""
    starts = np.flatnonzero(profile["unit"].values == 0).tolist()
    stops = [*starts[1:], profile.sizes["neuron"]]
    names = profile["layer"].values[starts]
    return {str(name): slice(*run) for name, *run in zip(names, starts, stops, strict=True)}


def representation_vectors(profile: xr.Dataset) -> xr.DataArray:
    """The paper's vector per neuron: its histograms, joined over the classes.

    Example:
        >>> profile = ncd.profile(ncd.testing.simulate(units=64, classes=12).acts, bins=10)
        >>> ncd.representation_vectors(profile).shape
        (64, 120)
    """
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
