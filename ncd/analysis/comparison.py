"""`compare`: how much of a reference's detectors each group of other inputs keeps."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from ncd import budget
from ncd.analysis.chance import BAND
from ncd.analysis.dissection import Dissection
from ncd.analysis.overlap import DIMS, SIGNS, Overlap
from ncd.analysis.parts import Part, Parts, groups_of
from ncd.checks import whole_number
from ncd.errors import NcdWarning, listing
from ncd.progress import progress_bar
from ncd.store.activations import Activations

_BANDED = ("dice", "concept_dice", "anps", "anps_global")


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
    overlap = Overlap(parts, counts, slice(0, len(names)))
    with progress_bar("Comparing", dissection.profile.sizes["neuron"], "neurons") as bar:
        for slab in slabs:
            overlap.add(slab, scoring.of_neurons(parts.neurons(slab)))
            bar.update(slab.units.stop - slab.units.start)
    variables: dict[str, Any] = {name: (DIMS[name], v) for name, v in overlap.measures().items()}
    variables["counts"] = (("group", "label"), counts)
    variables["samples"] = ("group", counts.sum(axis=1))
    if healthy:
        variables |= _healthy_band(healthy, counts * overlap.usable, draws, seed)
    coordinates = {
        "group": names,
        "sign": list(SIGNS),
        "label": dissection.profile["label"],
        **{dim: dissection.evidence[dim] for dim in ("layer", "family", "concept")},
    }
    return xr.Dataset(variables, coordinates, settings)


def _healthy_band(parts: Parts, wanted: np.ndarray, draws: int, seed: int) -> dict[str, Any]:
    """Resample the reference to each group's class counts, and compare that with the reference.

    A real group is independent of the reference, which has sampling noise of its own. So each
    draw is compared with a resampled reference too. Against the reference itself, the band would
    be too high, and large healthy groups would look damaged.
    """
    random = np.random.default_rng(seed)
    by_class = np.argsort(parts.codes, kind="stable")
    available = parts.found.profile["counts"].values
    starts = np.cumsum(available) - available

    def resample(counts: np.ndarray) -> Part:
        codes = np.repeat(np.arange(len(counts), dtype=np.int16), counts)
        return by_class[starts[codes] + random.integers(available[codes])], codes

    def samples() -> Iterator[list[Part]]:
        for _ in range(draws):
            yield [resample(counts) for counts in (available, *wanted)]

    measured, size = [], len(wanted) + 1
    with progress_bar("Drawing healthy samples", draws, "draws") as bar:
        for counts, slabs in parts.reduce_draws(samples()):
            firsts = range(0, len(counts), size)
            overlaps = [Overlap(parts, counts, slice(first + 1, first + size)) for first in firsts]
            for slab in slabs:
                for first, overlap in zip(firsts, overlaps, strict=True):
                    overlap.add(slab, parts.statistics(slab, first, counts))
            for measures in (overlap.measures() for overlap in overlaps):
                measured.append({name: measures[name] for name in _BANDED})
            bar.update(len(overlaps))
    band = {}
    for name in _BANDED:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN slice")  # no detectors in any draw
            levels = np.nanquantile(
                [each[name] for each in measured], (0.5, *BAND), axis=0, method="weibull"
            )
        for suffix, values in zip(("", "_low", "_high"), levels, strict=True):
            band[f"{name}_healthy{suffix}"] = (DIMS[name], values)
    return band
