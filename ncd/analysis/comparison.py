"""`compare`: how much of a reference's detectors each group of other inputs keeps."""

import warnings
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from ncd.analysis.dissection import Dissection
from ncd.analysis.healthy import healthy_band
from ncd.analysis.overlap import DIMS, SIGNS, Overlap
from ncd.analysis.parts import Parts, groups_of
from ncd.core import budget
from ncd.core.checks import whole_number
from ncd.core.errors import NcdWarning, listing
from ncd.core.progress import progress_bar
from ncd.store.activations import Activations


def compare(
    dissection: Dissection,
    acts: Activations,
    by: str | None = None,
    *,
    reference: Activations | None = None,
    draws: int = 100,
    seed: int = 0,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Compare groups of samples with a dissection, in one pass however many groups there are.

    Each group is normalised on the reference's scale, and both are scored on the classes that
    both have.

    Args:
        dissection: The reference.
        acts: The same layers of the same model, on other inputs.
        by: The group to split by, such as `"speaker"`. By default there is one, named `"all"`.
        reference: The activations that were dissected. With them, the result gains the band that
            healthy samples of each group's size and class counts get.
        draws: How many healthy samples make the band.
        seed: Seeds those samples.
        executor: Runs the blocks of units. By default, a thread per core.

    Returns:
        `dice` and `concept_dice (group, layer, family)`, with `dice_chance` and
        `concept_dice_chance` for random sets of the sizes `detectors` and `reference_detectors`;
        `anps` and `anps_uncapped (group, concept, sign)`; `anps_global` and
        `anps_global_uncapped (group, family)`; `counts (group, label)` and `samples (group)`.
        With `reference`, each of `dice`, `concept_dice`, `anps` and `anps_global` also comes as
        `_healthy` (the median), `_healthy_low` and `_healthy_high` (the 95% band).
    """
    parts = Parts(dissection, acts, executor, medians=True)
    healthy = None if reference is None else Parts(dissection, reference, executor, medians=True)
    settings: dict[str, Any] = {"by": by or ""}
    if healthy:
        healthy.require_reference()
        settings |= {
            "draws": whole_number("draws", draws, 2),
            "seed": whole_number("seed", seed, 0),
        }
    if by is None:
        index, names = np.zeros(len(acts), np.int8), np.array(["all"], object)
    else:
        index, names = groups_of(acts, by)
    scoring = parts.scoring
    per_group = 32 * len(scoring.names) * (2 * len(dissection.layers) + len(parts.labels))
    if healthy:
        per_group += (
            32 * draws * (len(scoring.names) + len(dissection.layers) * len(scoring.families))
        )
    budget.require(
        len(names) * per_group, f"Comparing {len(names):,} groups", "compare fewer at a time"
    )
    if strangers := [c for c in parts.unknown if (acts.codes == acts.classes.index(c)).any()]:
        message = f"The reference lacks these classes, so they are left out: {listing(strangers)}."
        warnings.warn(message, NcdWarning, stacklevel=2)

    counts, slabs = parts.reduce(index, len(names))
    overlap = Overlap(parts, counts, slice(0, len(names)), parts.usable(counts))
    with progress_bar("Comparing", dissection.profile.sizes["neuron"], "neurons") as bar:
        for slab in slabs:
            overlap.add(slab, scoring.of_neurons(parts.neurons(slab)))
            bar.update(slab.units.stop - slab.units.start)
    variables: dict[str, Any] = {name: (DIMS[name], v) for name, v in overlap.measures().items()}
    variables["counts"] = (("group", "label"), counts)
    variables["samples"] = ("group", counts.sum(axis=1))
    if healthy:
        variables |= healthy_band(healthy, counts * overlap.usable, draws, seed)
    coordinates = {
        "group": names,
        "sign": list(SIGNS),
        "label": dissection.profile["label"],
        **{dim: dissection.evidence[dim] for dim in ("layer", "family", "concept")},
    }
    return xr.Dataset(variables, coordinates, settings)
