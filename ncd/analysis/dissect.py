"""`dissect`: the whole method in one call."""

from concurrent.futures import Executor
from typing import Any

from ncd._version import __version__
from ncd.analysis.chance import FAMILIES_AT_ONCE, evidence
from ncd.analysis.dissection import Dissection, layer_runs
from ncd.analysis.scores import Scoring, lined_up, resolve_score, score_array
from ncd.concepts import as_concepts
from ncd.core import budget
from ncd.core.checks import non_negative, share, whole_number
from ncd.core.errors import NcdError
from ncd.core.specs import describe
from ncd.reduce.profile import profile
from ncd.reduce.reducers import Histogram
from ncd.store.activations import Activations, require_activations

MAX_PERMUTATIONS = 100_000
_UNASKED_HISTOGRAM_BYTES = 64_000_000


def dissect(
    acts: Activations,
    concepts: Any,
    *,
    threshold: float = 0.25,
    fdr: float | None = None,
    method: Any = "median_contrast",
    scale: Any = "max",
    min_count: int = 5,
    permutations: int = 999,
    seed: int = 0,
    histograms: bool | None = None,
    executor: Executor | None = None,
) -> Dissection:
    """Find the neurons that detect each concept, and set their number beside chance.

    Args:
        acts: The reference activations.
        concepts: `Concepts`, or what it can be read from: a file, a DataFrame, a plugin's name.
        threshold: A neuron detects a concept if `abs(score)` exceeds it.
        fdr: Replaces `threshold` with the lowest one, per layer and family, at which random
            concepts get at most this share of the detectors found.
        method: `"median_contrast"` (the paper's), `"auroc"`, `"pearson"`, or a plugin.
        scale: `"max"` (the paper's), `"quantile"` (robust to outliers), or a plugin.
        min_count: Classes with fewer samples are left out, and named in the result.
        permutations: How many random tables give the chance level. If there are no more than
            that, all are used. 0 turns the test off.
        seed: Seeds the random tables.
        histograms: Whether the profile keeps histograms. By default, if they take under 64 MB.
        executor: Runs the blocks of units. By default, a thread per core.
    """
    require_activations(acts)
    table, scorer = as_concepts(concepts), resolve_score(method)
    settings = {
        "threshold": non_negative("threshold", threshold),
        "fdr": None if fdr is None else share("fdr", fdr),
        "method": describe(method),
        "scale": describe(scale),
        "min_count": whole_number("min_count", min_count, 1),
        "permutations": whole_number("permutations", permutations, 0, MAX_PERMUTATIONS),
        "seed": whole_number("seed", seed, 0),
        "ncd": __version__,
    }
    if fdr and permutations + 1 < 1 / fdr:
        raise NcdError(f"fdr={fdr} needs at least {round(1 / fdr)} permutations.")
    lined_up(table, acts.classes)  # a wrong table is refused before the long part
    neurons = sum(acts.source(layer).units for layer in acts.layers)
    per_table = (
        16 * len(table.names) + (16 + 2 * FAMILIES_AT_ONCE) * len(acts.classes) + 80_000 * bool(fdr)
    )
    budget.require(
        8 * neurons * (len(acts.classes) + 4 * len(table.names)) + permutations * per_table,
        f"Scoring {neurons:,} neurons in {len(acts.classes):,} classes for "
        f"{len(table.names):,} concepts",
        "use fewer layers, concepts or permutations",
    )
    if histograms is None:
        room = min(_UNASKED_HISTOGRAM_BYTES, budget.budget() / 8)
        histograms = 4 * Histogram.bins * neurons * len(acts.classes) <= room
    reducers = ["median", "outliers", *["histogram"] * histograms, *scorer.reducers]
    statistics = profile(
        acts, reducers=reducers, min_count=min_count, scale=scale, executor=executor
    )
    scoring = Scoring(statistics, table, method)
    if not len(scoring.sides(scoring.usable)[1]):
        raise NcdError(
            f"No concept has a class with at least {min_count} samples on both of its sides. "
            "Record more samples, check the class names, or lower `min_count`."
        )
    scores = score_array(statistics, scoring)
    chance = evidence(scoring, scores.values, layer_runs(statistics), settings)
    objects = {"method": method, "scale": scale}
    return Dissection(statistics, table, scores, chance, settings, acts.provenance, objects)
