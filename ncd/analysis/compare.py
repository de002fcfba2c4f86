"""`compare`: how much of a reference's detectors each group of other inputs keeps."""

import warnings
from concurrent.futures import Executor
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xarray as xr

from ncd.analysis.band import HealthyBand
from ncd.analysis.clusters import groups_of
from ncd.analysis.compatibility import Allow
from ncd.analysis.dissection import Dissection
from ncd.analysis.group_overlap import DIMS, GroupOverlap
from ncd.analysis.individuals import individuals_of
from ncd.analysis.limit import HealthyLimit
from ncd.analysis.study import Study
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError, NcdWarning, listing
from ncd.printing.containers import Dataset, summarised
from ncd.printing.summaries import of_comparison
from ncd.stats.significance import FEWEST_DRAWS
from ncd.store.activations import Activations
from ncd.store.columns import count_codes


@runtime_checkable
class FrozenProbes(Protocol):
    """`Probes`, which are built on this folder and so cannot be imported here."""

    def _compare(
        self, acts: Activations, by: str | None, annotations: object, allow: Allow
    ) -> xr.Dataset: ...


def compare(
    dissection: Dissection | FrozenProbes,
    acts: Activations,
    by: str | None = None,
    *,
    reference: Activations | None = None,
    stand_ins: str | None = None,
    draws: int = 100,
    seed: int = 0,
    annotations: object = None,
    allow: Allow = (),
    executor: Executor | None = None,
) -> xr.Dataset:
    """Compare groups of samples with a dissection, in one pass however many groups there are.

    Each group is normalised on the reference's scale, and both are scored on the classes that
    both have. For annotations, both are scored on the concepts that vary in the group, as if those
    were as common there as in the reference.

    Args:
        dissection: The reference. Or `Probes`, which are then scored on each group as they are.
            That serves concepts without detectors, and takes no `reference`.
        acts: The same layers of the same model, on other inputs. They get the dissection's
            `relabel`.
        by: The group to split by, such as `"speaker"`. By default there is one, named `"all"`.
        reference: The activations that were dissected. With them, the result gains the band that
            healthy stand-ins for each group get, and the test of losses that `ncd.answers` reads.
        stand_ins: The column that names the reference's individuals, of which stand-ins are made.
            By default it is `by`, if the reference has that column, and else a group of the
            reference that gathers whole items, such as its speakers.
        draws: How many stand-ins make the band. At least 39 are used. With 0 there is no band,
            which saves most of the time, and losses are judged all the same.
        seed: Seeds the stand-ins.
        annotations: Those of `acts`, for a dissection of a table that does not cover them. Columns
            and recorded annotations are taken from `acts` itself.
        allow: `"weights"`, `"views"` or both, to accept activations that differ so from the
            dissected ones, as a fine-tuned model's do. `attrs["allowed"]` records it.
        executor: Runs the blocks of units. By default, a thread per core.

    Returns:
        An xarray Dataset, which prints as a row per group. It has
        `dice` and `concept_dice (group, layer, family)`, with `dice_chance` and
        `concept_dice_chance` for random sets of the sizes `detectors` and `reference_detectors`;
        `anps` and `anps_uncapped (group, concept, sign)`; `anps_global` and
        `anps_global_uncapped (group, family)`; `counts (group, label)`, and `samples` and
        `extreme_samples (group)`, which count those that were used and left out.

        With `reference`, each of `dice`, `concept_dice`, `anps` and `anps_global` also comes as
        `_healthy` (the median), `_healthy_low` and `_healthy_high` (the 95% band). Where there can
        be no band they are NaN, and `attrs["no_band"]` says why. `contrast (group, concept, sign)`
        is the share of their contrast between the concept's sides that the detectors keep, and
        `contrast_healthy` what a healthy group is expected to keep. `contrast_p` is the uncorrected
        chance that a healthy group is so low, and `contrast_least_p` the same for a total loss.
        `contrast_joint_p (group, concept)` tests the detectors of both signs together.
        `attrs["limit"]` says what they all rest on.

        For probes, it has `score`, its 95% interval from `low` to `high`, each
        `(group, layer, concept)`; `chance (concept)`; and `samples (group)`.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> ncd.compare(found, simulation.acts, by="group")["dice"].mean().item()
        1.0
    """
    if isinstance(dissection, FrozenProbes):
        if reference is not None or stand_ins is not None:
            raise NcdError(
                "Probes are compared without `reference` and `stand_ins`. Leave them out."
            )
        return dissection._compare(acts, by, annotations, allow)
    study = Study(dissection, acts, executor, allow, compares=True, annotations=annotations)
    draws = whole_number("draws", draws, 0, MAX_DRAWS) and max(draws, FEWEST_DRAWS)
    seed = whole_number("seed", seed, 0)
    acts, scorer = study.acts, study.scorer
    if reference is None and stand_ins is not None:
        raise NcdError("`stand_ins` are taken from `reference`. Pass that too.")
    healthy = None
    if reference is not None:
        healthy = Study.of_dissected(dissection, reference, executor, compares=True)
    index, names = np.zeros(len(acts), int), np.array(["all"], object)
    if by is not None:
        index, names = groups_of(acts, by, judged=True)
    _check_memory(dissection, len(names), draws if healthy else 0)
    if len(strangers := np.unique(acts.codes[scorer.codes < 0])):
        lacking = listing(acts.classes[code] for code in strangers)
        message = f"The reference lacks these classes, so they are left out: {lacking}."
        warnings.warn(message, NcdWarning, stacklevel=2)

    is_extreme = study.are_extreme(index)
    extreme = np.bincount(index[is_extreme], minlength=len(names))
    settings: dict[str, object] = {"by": by or "", **study.record}
    contrasts, column = {}, stand_ins
    if healthy:
        individuals = individuals_of(healthy, acts, index, by, stand_ins)
        limit = HealthyLimit(healthy, study, index, is_extreme, individuals, seed)
        contrasts, column = limit.run(), stand_ins or next(iter(individuals.columns), None)
        settings |= {"limit": limit.sentence(), "seed": seed}
        del individuals, limit
    order = np.argsort(index, kind="stable").astype(np.int32)
    edges = np.cumsum(count_codes(index, len(names)))[:-1]
    groups = [scorer.picks(samples[~is_extreme[samples]]) for samples in np.split(order, edges)]
    del index, order, is_extreme  # which the budget does not count

    overlap = GroupOverlap(study, len(groups))
    for piece in study.watched("Comparing", scorer.rescore(groups, study.min_count), len(groups)):
        overlap.add(piece, study.reference)
    measures, counts = overlap.measures(), np.vstack([group.counts for group in groups])
    variables: dict[str, Any] = {name: (dims, measures[name]) for name, dims in DIMS.items()}
    variables["counts"] = (("group", "label"), counts)
    variables["samples"] = ("group", counts.sum(axis=1))
    variables["extreme_samples"] = ("group", extreme)
    variables |= contrasts
    if healthy and draws:
        band = HealthyBand(healthy, acts, groups, column or "item", draws, seed)
        variables |= band.run()
        settings |= {"stand_ins": band.column, "draws": band.draws}
        settings["no_band"] = reasons = " ".join(sorted(band.reasons))
        if reasons:
            warnings.warn(reasons, NcdWarning, stacklevel=2)

    coordinates = {
        "group": ("group", names, {"by": by or ""}),
        "sign": [1, -1],
        "label": dissection.profile["label"],
        **{dim: dissection.evidence[dim] for dim in ("layer", "family", "concept")},
    }
    return summarised(Dataset(variables, coordinates, settings), of_comparison)


def _check_memory(found: Dissection, groups: int, draws: int) -> None:
    layers, families, concepts = (found.evidence.sizes[d] for d in ("layer", "family", "concept"))
    per_group = 32 * concepts * (2 * layers + found.profile.sizes["label"])
    per_group += 32 * draws * (concepts + layers * families)
    budget.require(groups * per_group, f"Comparing {groups:,} groups", "compare fewer at a time")
