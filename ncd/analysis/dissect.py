"""`dissect`: the whole method in one call."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from ncd.analysis.annotated.dissect import FDR, dissect_annotations
from ncd.analysis.chance import family_tests, resolve_null
from ncd.analysis.clusters import Units, check_unit
from ncd.analysis.compatibility import fingerprints
from ncd.analysis.dissection import Dissection
from ncd.analysis.evidence import ChanceTest
from ncd.analysis.layers import Layers, matching_layers, only_layers
from ncd.analysis.ranked import resampled
from ncd.analysis.settings import recorded_choices
from ncd.analysis.steps import score_array, usable_classes
from ncd.analysis.subsets import Subsets, stored_pieces
from ncd.analysis.tally import bytes_needed
from ncd.concepts import as_concepts
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, non_negative, share, whole_number
from ncd.core.errors import NcdError, listing
from ncd.core.specs import Spec
from ncd.reduce.job import Job
from ncd.reduce.profile import dims_of, profile
from ncd.reduce.reducers import Histogram
from ncd.stats.scores import THRESHOLD, Score, compares_medians, resolve_score, scores_classes
from ncd.stats.scoring import Scoring, Traits
from ncd.store.activations import Activations, require_activations
from ncd.store.joining import as_annotations, names_annotations
from ncd.store.sources import read_cells

_PAPERS, _GENERAL = "median_contrast", "pearson"
_UNASKED_HISTOGRAM_BYTES = 64_000_000


def dissect(
    acts: Activations,
    concepts: Any,
    *,
    by: str | None = None,
    within: str | None = None,
    layers: Layers = None,
    threshold: float | None = None,
    fdr: float | None = None,
    method: Any = None,
    scale: Any = None,
    null: Any = None,
    min_count: int = 5,
    permutations: int = 999,
    seed: int = 0,
    histograms: bool | None = None,
    executor: Executor | None = None,
) -> Dissection:
    """Find the neurons that detect each concept, and test them against chance.

    Args:
        acts: The reference activations.
        concepts: Traits of classes, as `Concepts`, a file, a DataFrame or a plugin's name. Or
            concepts per sample, as `Annotations` or a list of columns of `acts.samples`.
        by: The independent unit, such as `"speaker"`, which tests, controls and bands move whole.
            By default it is the item, or the coarsest group that fixes a concept.
        within: A column of `acts.samples`, such as `"label"`. Each of its levels' means is removed
            from neurons and concepts, so that only what it does not explain counts. Traits of
            classes are then taken as annotations.
        layers: The layers to dissect, as names or globs. By default, all. Later calls take the
            whole recording, and use these layers of it.
        threshold: A neuron detects a concept if `abs(score)` exceeds it. The default is 0.25, or
            0.04 for `"iou"`.
        fdr: The share of the detectors that may be expected to be false. For traits of classes,
            it replaces `threshold` with the lowest one that keeps it, per layer and family. For
            annotations it holds beside `threshold`, and is 0.05 by default.
        method: `"median_contrast"` (the paper's), `"pearson"`, `"auroc"`, `"iou"`, or a plugin.
            The default is the paper's where that applies. It is `"pearson"` for annotations, if a
            layer goes below 0 or has sparse features, or if the classes are too small for medians.
        scale: `"max"` (the paper's), `"quantile"`, or a plugin. The default is `"max"`, after
            leaving out the few samples, if any, that are extreme for most neurons at once.
        null: How random concepts are made: `"classes"`, `"units"`, or a plugin. The default is
            `"classes"`, or `"units"` for annotations and where there are too few classes.
        min_count: Classes with fewer samples, and annotations with fewer on a side, are left out.
            The result names them.
        permutations: How many random concepts give the chance level. If no more splits of the
            classes are possible, all are used. 0 turns the test off, and `fdr` with it.
        seed: Seeds the random concepts, and the samples on which they are scored.
        histograms: Whether the profile keeps histograms per class. By default, if they take under
            64 MB.
        executor: Runs the blocks of units. By default, a thread per core.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> ncd.dice(found.detectors, simulation.planted)
        1.0
    """
    require_activations(acts)
    acts = only_layers(acts, matching_layers(acts.layers, layers))
    settings: dict[str, Any] = {
        "threshold": None if threshold is None else non_negative("threshold", threshold),
        "fdr": None if fdr is None else share("fdr", fdr),
        "min_count": whole_number("min_count", min_count, 1, max(len(acts), 5)),
        "permutations": whole_number("permutations", permutations, 0, MAX_DRAWS),
        "seed": whole_number("seed", seed, 0),
    }
    check_unit(acts, by)
    given = {"by": by, "method": method, "scale": scale, "null": null}
    if not (per_sample := names_annotations(concepts, acts)):
        traits = Traits.of(concepts := as_concepts(concepts), acts.classes)
    per_sample |= within is not None
    per_sample |= method is not None and not scores_classes(method)
    if (rate := fdr or (FDR if per_sample and permutations else 0)) and permutations + 1 < 1 / rate:
        raise NcdError(
            f"The false-discovery rate fdr={rate} needs at least {round(1 / rate)} permutations. "
            "Raise `permutations`."
        )
    if per_sample:
        annotations, settings["within"] = as_annotations(concepts, acts), within
        return dissect_annotations(acts, annotations, given, settings, executor)
    settings["threshold"] = THRESHOLD if threshold is None else settings["threshold"]
    resolve_null(null)
    _check_sides(traits, acts.class_counts() > 0, 1)
    _check_memory(acts, traits, permutations)

    chosen, statistics = _profiled(acts, traits, method, scale, min_count, histograms, executor)
    settings["min_count"] = statistics.attrs["min_count"]
    extreme = acts.rows_of_samples(statistics.attrs["extreme_samples"])
    acts, used_scale = acts.without(extreme["sample"]), "max" if scale is None else scale
    usable = usable_classes(statistics)
    _check_sides(traits, usable, settings["min_count"])
    subsets = Subsets(acts, statistics, Job.of(resolve_score(chosen).reducers), executor)
    scoring = Scoring(chosen, traits, dims_of(statistics) | subsets.dims)
    scores = _scores(scoring, subsets, usable)

    units = Units.coarsest(acts, traits, usable) if by is None else Units.of(acts, by)
    tests = family_tests(traits, usable, acts.codes, units, null, permutations, seed)
    shape = (len(acts.layers), len(traits.families.runs))
    thresholds = None if fdr else np.full(shape, settings["threshold"])
    test = ChanceTest(scoring, statistics, subsets, scores, thresholds, fdr)
    evidence = test.run(tests if permutations else ())

    specs = {"method": Spec.of("scores", chosen), "scale": Spec.of("reducers", used_scale)}
    specs |= {} if null is None else {"null": Spec.of("nulls", null)}
    uses_scale = bool(getattr(scoring.score, "uses_scale", True))
    settings |= recorded_choices(given, specs, units, uses_scale=uses_scale)
    return Dissection(
        profile=statistics,
        concepts=concepts,
        scores=score_array(scores, statistics, traits.families, specs["method"]),
        evidence=evidence.table,
        settings=settings,
        provenance=acts.provenance,
        plugins=specs,
        extreme_samples=extreme,
        _curve=evidence.curve,
        _fingerprints=fingerprints(acts, statistics, units),
        _objects={"method": chosen, "scale": used_scale, "bases": acts._bases},
    )


def _profiled(
    acts: Activations,
    traits: Traits,
    method: Any,
    scale: Any,
    min_count: int,
    histograms: bool | None,
    executor: Executor | None,
) -> tuple[Any, xr.Dataset]:
    """The score, which the data choose if `method` is None, and a profile that serves it."""

    def run(score: Any, least: int = min_count) -> tuple[Any, xr.Dataset]:
        reducers = _reducers(resolve_score(score), acts, histograms)
        return score, profile(
            acts, reducers=reducers, min_count=least, scale=scale, executor=executor
        )

    if method is not None:
        return run(method)
    if not _medians_apply(acts, traits, min_count):
        return run(_GENERAL, 1)
    if any(basis.sparse for basis in acts.provenance.bases.values()):
        return run(_GENERAL)
    # The first rows nearly always tell, which saves a second pass.
    guess, statistics = run(_GENERAL if _starts_below_zero(acts) else _PAPERS)
    right = _GENERAL if (statistics["low"].values < 0).any() else _PAPERS
    return (right, statistics) if right == guess else run(right)


def _scores(scoring: Scoring, subsets: Subsets, usable: np.ndarray) -> np.ndarray:
    """`concept × neuron`, from the profile if that could keep what the score reads."""
    if subsets.is_stored:
        pieces = stored_pieces(subsets.profile)
    elif scoring.shares_sorts:
        once = iter([np.ones(len(subsets.codes), np.uint8)])
        pieces = resampled(subsets, scoring.traits.cells, lambda _counts: usable, once)
        return np.hstack([piece.statistics[0]["scores"] for piece in pieces])
    else:
        pieces = subsets.reduce([[subsets.of()]])
    return np.hstack([scoring.scores(piece.statistics[0], usable) for piece in pieces])


def _neurons(acts: Activations) -> int:
    return sum(acts.source(layer).units for layer in acts.layers)


def _check_sides(traits: Traits, usable: np.ndarray, min_count: int) -> None:
    classes, scored = traits.in_play(usable)
    if not len(scored):
        enough = f"a class with at least {min_count} samples" if min_count > 1 else "samples"
        unlisted = np.flatnonzero(np.isnan(traits.cells).all(axis=1))
        kept, lacking = (listing(traits.classes[i] for i in each) for each in (classes, unlisted))
        mend = "Record more samples, or lower `min_count`" if min_count > 1 else "Check the names"
        raise NcdError(
            f"No concept has {enough} on both of its sides. The classes that can be scored are: "
            f"{kept}. Those that the concept table does not cover are: {lacking}. {mend}."
        )


def _check_memory(acts: Activations, traits: Traits, permutations: int) -> None:
    neurons, (classes, concepts) = _neurons(acts), traits.cells.shape
    budget.require(
        8 * neurons * (classes + 4 * concepts)
        + 2 * bytes_needed(len(acts.layers), concepts, permutations)
        + 32 * permutations * classes,
        f"Scoring {neurons:,} neurons in {classes:,} classes for {concepts:,} concepts",
        "use fewer layers, concepts or permutations",
    )


def _medians_apply(acts: Activations, traits: Traits, min_count: int) -> bool:
    """Whether the classes with `min_count` samples hold half the data, and a concept's sides."""
    counts = acts.class_counts() * ~np.isnan(traits.cells).all(axis=1)
    usable = counts >= min_count
    return 2 * counts[usable].sum() >= counts.sum() and len(traits.in_play(usable)[1]) > 0


def _starts_below_zero(acts: Activations) -> bool:
    rows = acts.source_rows(np.arange(min(len(acts), 16)))
    sources = map(acts.source, acts.layers)
    return any((read_cells(s, rows, np.arange(min(s.units, s.tile))) < 0).any() for s in sources)


def _reducers(score: Score, acts: Activations, histograms: bool | None) -> list[Any]:
    """What the profile keeps. A score's statistics that are too large are used as they stream."""
    neurons, classes = _neurons(acts), len(acts.classes)
    if histograms is None:
        room = min(_UNASKED_HISTOGRAM_BYTES, budget.budget() / 8)
        histograms = 4 * Histogram.bins * neurons * classes <= room
    extras = ["median", "outliers", *["histogram"] * histograms]
    extras += [] if compares_medians(score) else ["moments"]
    size = sum(array.nbytes for _, array in Job.of(score.reducers).probe(classes).values())
    fits = size * neurons <= budget.budget() / 2
    return list(Job.of(score.reducers if fits else (), extras=extras).reducers)
