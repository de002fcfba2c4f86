"""`dissect`: the whole method in one call."""

import math
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ncd._version import __version__
from ncd.analysis.annotation_scorer import sample_score
from ncd.analysis.best_neurons import BestNeurons, default_draws
from ncd.analysis.compatibility import fingerprints
from ncd.analysis.dissection import Dissection
from ncd.analysis.evidence import ChanceTest, RandomConcepts
from ncd.analysis.grouping import Asked, Names, coarsest, groupings
from ncd.analysis.inputs import annotated, grouped, read_concepts, stray_samples
from ncd.analysis.layers import Layers, matching_layers, only_layers
from ncd.analysis.notes import possible_codes
from ncd.analysis.random_annotations import RandomAnnotations
from ncd.analysis.random_traits import RandomTraits, best_for_traits
from ncd.analysis.steps import score_array
from ncd.analysis.trait_scorer import TraitScorer, stored_pieces
from ncd.concepts import Annotations, Concepts
from ncd.concepts.annotations import STORED_ROW
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, non_negative, share, whole_number
from ncd.core.errors import NcdError, listing
from ncd.core.specs import Spec, describe
from ncd.reduce.block import Reducer
from ncd.reduce.engine import neuron_count
from ncd.reduce.profile import profile, usable_classes
from ncd.reduce.reducers import Histogram
from ncd.reduce.reduction import Job
from ncd.stats import constants, curves
from ncd.stats.class_nulls import family_draws, resolve_null
from ncd.stats.counts import NullCounts
from ncd.stats.scores import (
    THRESHOLD,
    Score,
    compares_medians,
    resolve_sample_score,
    resolve_score,
    scores_classes,
)
from ncd.stats.settings import Settings
from ncd.stats.targets import Traits
from ncd.store.activations import Activations, require_activations
from ncd.store.joining import as_annotations, joined
from ncd.store.sources import read_cells

_UNASKED_HISTOGRAM_BYTES = 64_000_000
_ANNOTATIONS_FDR = 0.05


class _Given(NamedTuple):
    """The arguments of `dissect` that may be None, which leaves the choice to ncd."""

    asked: Asked
    method: object
    scale: object
    null: object
    permutations: int | None
    threshold: float | None
    histograms: bool | None
    executor: Executor | None


class _Prepared(NamedTuple):
    """What is to be tested, and what was chosen for it.

    Attributes:
        acts: The activations, without the `extreme` samples.
        settings: Those that depend on the kind of concept or on the data.
        tested: The real concepts and their draws, whose detectors are counted.
        test: That of their best neurons.
    """

    acts: Activations
    concepts: Concepts | Annotations
    method: object
    extreme: list[int]
    settings: Settings
    tested: RandomConcepts
    test: BestNeurons


def dissect(
    acts: Activations,
    concepts: object,
    *,
    by: str | None = None,
    within: Names = None,
    exempt: Names = None,
    layers: Layers = None,
    threshold: float | None = None,
    fdr: float | None = None,
    method: object = None,
    scale: object = None,
    null: object = None,
    min_count: int = 5,
    permutations: int | None = None,
    seed: int = 0,
    histograms: bool | None = None,
    executor: Executor | None = None,
) -> Dissection:
    """Find the neurons that detect each concept, and test them against chance.

    Args:
        acts: The reference activations.
        concepts: Traits of classes, as `Concepts`, a file, a DataFrame or a plugin's name. Or
            concepts per sample, as `Annotations` or a list of columns of `acts.samples`.
        by: An independent unit, such as `"speaker"`, which tests, controls and bands move whole.
            It is rarely needed: every recorded group is either held fixed by the test or, if a
            concept hardly varies inside its levels, moved whole. `notes` says which.
        within: Columns, such as `"label"` or `"age"`, that the scores hold fixed too. The means of
            their levels, or a smooth curve of a measurement, are removed from neurons and concepts.
            Traits of classes are then taken as annotations.
        exempt: Groups that the test is to ignore, such as one that the concept causes. `"copies"`
            and `"runs"` stand for the repeated rows and the series that ncd finds in the data.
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
            The result names them. But if that would leave most samples out and `method` is not
            given, all classes are kept, and scored by `"pearson"`.
        permutations: How many random concepts give the chance level. The default is 999, or as
            few as 99 for a huge set of annotations. 0 turns the test off, and so `fdr` too.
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
    settings = Settings(
        threshold=THRESHOLD if threshold is None else non_negative("threshold", threshold),
        fdr=None if fdr is None else share("fdr", fdr),
        min_count=whole_number("min_count", min_count, 1, max(len(acts), 5)),
        permutations=constants.DRAWS
        if permutations is None
        else whole_number("permutations", permutations, 0, MAX_DRAWS),
        seed=whole_number("seed", seed, 0),
    )
    asked = Asked.of(by, within, exempt)
    given = _Given(asked, method, scale, null, permutations, threshold, histograms, executor)
    table = read_concepts(concepts, acts)
    if asked.within or (method is not None and not scores_classes(method)):
        table = as_annotations(table, acts)
    if isinstance(table, Annotations) and settings["permutations"]:
        settings["fdr"] = settings["fdr"] or _ANNOTATIONS_FDR
    if (rate := settings["fdr"]) and settings["permutations"] + 1 < 1 / rate:
        raise NcdError(
            f"The false-discovery rate fdr={rate} needs at least {math.ceil(1 / rate) - 1} "
            "permutations. Raise `permutations`."
        )

    if isinstance(table, Annotations):
        made = _of_annotations(acts, table, given, settings)
    else:
        made = _of_traits(acts, table, given, settings)
    settings |= made.settings
    families = made.tested.families
    thresholds = np.full((len(acts.layers), len(families.runs)), settings["threshold"])
    # Annotations get their scores and their profile only now, from the same passes as the draws.
    test = made.test if made.test.draws else None
    evidence, curve = ChanceTest(made.tested, thresholds, settings["fdr"], test).run()
    statistics = made.tested.profile().assign_attrs(extreme_samples=made.extreme)
    if np.isnan(made.tested.scores).all():
        place = f" within {listing(asked.within)}" * bool(asked.within)
        raise NcdError(
            f"No concept can be scored: none of {listing(families.concepts)} varies{place}, "
            f"with at least {min_count} samples on each side. Record more samples, or lower "
            "`min_count`."
        )

    objects = {"method": made.method, "scale": "max" if scale is None else scale}
    specs = {
        "method": Spec.of("scores", made.method),
        "scale": Spec.of("reducers", objects["scale"]),
    }
    if null is not None and isinstance(table, Concepts):
        specs["null"] = Spec.of("nulls", null)
    open_choices = {"by": by, "method": method, "scale": scale, "null": null}
    clusters = coarsest(made.acts, made.test.groupings.values(), by)
    settings |= Settings(
        method=str(specs["method"]),
        scale=str(specs["scale"]),
        null=str(specs["null"]) if "null" in specs else None,
        automatic=[name for name, value in open_choices.items() if value is None],
        by=clusters.name,
        exempt=list(asked.exempt),
        units=len(clusters.values),
        ncd=__version__,
    )
    return Dissection(
        profile=statistics,
        concepts=made.concepts,
        scores=score_array(made.tested.scores, statistics, families, specs["method"]),
        evidence=evidence,
        settings=settings,
        provenance=acts.provenance,
        plugins=specs,
        extreme_samples=acts.rows_of_samples(made.extreme),
        _curve=curve,
        _fingerprints=fingerprints(made.acts, statistics, clusters),
        _objects=objects | {"bases": acts._bases},
    )


def _of_traits(
    acts: Activations, concepts: Concepts, given: _Given, settings: Settings
) -> _Prepared:
    """Profile the classes, and score them."""
    traits, draws = Traits.of(concepts, acts.classes), settings["permutations"]
    given.asked.check(acts)
    null = None if given.null is None else resolve_null(given.null)
    _check_sides(traits, acts.class_counts() > 0, 1)
    _check_memory(acts, traits, draws)
    method, statistics = _profiled(acts, traits, given, settings["min_count"])
    extreme, min_count = statistics.attrs["extreme_samples"], statistics.attrs["min_count"]
    acts, usable = acts.without(extreme), usable_classes(statistics)
    _check_sides(traits, usable, min_count)

    scorer = TraitScorer(acts, statistics, method, traits, given.executor)
    pieces = stored_pieces(statistics) if scorer.is_stored else scorer.rescore([scorer.picks()], 1)
    scores = scorer.joined_scores(pieces)
    seed = settings["seed"]
    test = best_for_traits(scorer, given.asked, null, draws, seed)
    clusters = coarsest(acts, test.groupings.values(), given.asked.by)
    # Chance detectors are counted among what the test moves.
    moved = {k: "classes" if own.unit == "label" else "units" for k, own in test.groupings.items()}
    tests = family_draws(traits, usable, acts.codes, clusters, given.null or moved, draws, seed)
    tested = RandomTraits(
        scorer.scoring, statistics, scores, tests if draws else (), scorer, bool(settings["fdr"])
    )
    uses_scale = bool(getattr(scorer.scoring.score, "uses_scale", True))
    chosen = Settings(min_count=min_count, uses_scale=uses_scale)
    return _Prepared(acts, concepts, method, extreme, chosen, tested, test)


def _of_annotations(
    acts: Activations, annotations: Annotations, given: _Given, settings: Settings
) -> _Prepared:
    """Join the annotations to the samples. They are scored as they are tested."""
    if given.null not in (None, "units"):
        raise NcdError(
            f"The null {describe(given.null)} shuffles classes, and annotations have none. "
            "They are shuffled among independent units: leave `null` out, and name those with `by`."
        )
    if given.scale not in (None, "max"):
        raise NcdError(
            "No score of annotations depends on the scale. Leave `scale` out, or pass 'max' to "
            "keep the samples that are extreme for most neurons."
        )
    method = "pearson" if given.method is None else given.method
    values = joined(annotations, acts)
    acts = grouped(acts, annotations, values, given.asked)
    annotations = _keyed_by_item(annotations, acts, values)
    extreme = np.zeros(0, int)
    if resolve_sample_score(method).reads == "values" and given.scale is None:
        extreme = stray_samples(acts, values, acts.codes, given.executor)
    if len(extreme):
        acts, values = acts.without(extreme), values[np.delete(np.arange(len(acts)), extreme)]
    targets = annotated(acts, annotations, values, given.asked.within)
    score, draws = sample_score(method, targets), settings["permutations"]
    if given.permutations is None:
        draws = default_draws(acts, targets, math.ceil(1 / (settings["fdr"] or 1)) - 1)
    chosen = Settings(
        threshold=float(score.threshold) if given.threshold is None else settings["threshold"],
        permutations=draws,
        within=given.asked.stored_within,
        uses_scale=False,
        whole_numbers=possible_codes(annotations),
    )
    grouping = groupings(acts, targets, given.asked)
    test = BestNeurons(acts, targets, grouping, draws, settings["seed"], score.signed)
    tested = RandomAnnotations(acts, test, score, given.executor, settings["min_count"])
    return _Prepared(acts, annotations, method, extreme.tolist(), chosen, tested, test)


def _keyed_by_item(
    annotations: Annotations, acts: Activations, values: sparse.csc_array
) -> Annotations:
    """Key a table by item and position, which another run of the same batches has too."""
    is_by_row = annotations.on == (STORED_ROW,) and annotations.origin == "table"
    if not (is_by_row and acts.provenance.model):
        return annotations
    on = ("item", "position")
    keys = pd.MultiIndex.from_arrays([acts.column(name) for name in on], names=on)
    if not keys.is_unique:
        return annotations
    return annotations.changed(keys=keys, on=on, values=values)


def _profiled(
    acts: Activations, traits: Traits, given: _Given, min_count: int
) -> tuple[object, xr.Dataset]:
    """The score, which the data choose unless it is given, and a profile that serves it."""

    def run(score: object, least: int = min_count) -> tuple[object, xr.Dataset]:
        reducers = _reducers(resolve_score(score), acts, given.histograms)
        scale, executor = given.scale, given.executor
        return score, profile(
            acts, reducers=reducers, min_count=least, scale=scale, executor=executor
        )

    if given.method is not None:
        return run(given.method)
    if not _medians_apply(acts, traits, min_count):
        return run("pearson", 1)
    if any(basis.sparse for basis in acts.provenance.bases.values()):
        return run("pearson")
    # The first rows nearly always tell, which saves a second pass.
    guess, statistics = run("pearson" if _starts_below_zero(acts) else "median_contrast")
    right = "pearson" if (statistics["low"].values < 0).any() else "median_contrast"
    return (right, statistics) if right == guess else run(right)


def _check_sides(traits: Traits, usable: np.ndarray, min_count: int) -> None:
    classes, scored = traits.in_play(usable)
    if not len(scored):
        enough = f"a class with at least {min_count} samples" if min_count > 1 else "samples"
        unlisted = np.flatnonzero(np.isnan(traits.table).all(axis=1))
        kept, lacking = (listing(traits.classes[i] for i in each) for each in (classes, unlisted))
        mend = "Record more samples, or lower `min_count`" if min_count > 1 else "Check the names"
        raise NcdError(
            f"No concept has {enough} on both of its sides. The classes that can be scored are: "
            f"{kept}. Those that the concept table does not cover are: {lacking}. {mend}."
        )


def _check_memory(acts: Activations, traits: Traits, permutations: int) -> None:
    neurons, (classes, concepts) = neuron_count(acts), traits.table.shape
    budget.require(
        8 * neurons * (classes + 4 * concepts)
        + 2 * len(acts.layers) * NullCounts.bytes_needed(permutations + 1, concepts, curves.DRAWS)
        + 32 * permutations * classes,
        f"Scoring {neurons:,} neurons in {classes:,} classes for {concepts:,} concepts",
        "use fewer layers, concepts or permutations",
    )


def _medians_apply(acts: Activations, traits: Traits, min_count: int) -> bool:
    """Whether the classes with `min_count` samples hold half the data, and a concept's sides."""
    counts = acts.class_counts() * ~np.isnan(traits.table).all(axis=1)
    usable = counts >= min_count
    return 2 * counts[usable].sum() >= counts.sum() and len(traits.in_play(usable)[1]) > 0


def _starts_below_zero(acts: Activations) -> bool:
    rows = acts.source_rows(np.arange(min(len(acts), 16)))
    sources = map(acts.source, acts.layers)
    return any((read_cells(s, rows, np.arange(min(s.units, s.tile))) < 0).any() for s in sources)


def _reducers(score: Score, acts: Activations, histograms: bool | None) -> list[Reducer]:
    """What the profile keeps. A score's statistics that are too large are used as they stream."""
    neurons, classes = neuron_count(acts), len(acts.classes)
    if histograms is None:
        room = min(_UNASKED_HISTOGRAM_BYTES, budget.budget() / 8)
        histograms = 4 * Histogram.bins * neurons * classes <= room
    extras = ["median", "outliers", "histogram"] if histograms else ["median", "outliers"]
    extras += [] if compares_medians(score) else ["moments"]
    fits = Job.of(score.reducers).unit_bytes(classes) * neurons <= budget.budget() / 2
    return list(Job.of(score.reducers if fits else (), extras=extras).reducers)
