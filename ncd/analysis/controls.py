"""Controls: the detectors that shuffled labels give, and those of another model's activations."""

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ncd.analysis.annotation_scorer import AnnotationScorer
from ncd.analysis.best_neurons import BestNeurons
from ncd.analysis.clusters import clusters_of
from ncd.analysis.dissection import Dissection
from ncd.analysis.evidence import MEASURES, ChanceTest, RandomConcepts
from ncd.analysis.grouping import Asked, groupings
from ncd.analysis.inputs import grouped
from ncd.analysis.random_annotations import RandomAnnotations
from ncd.analysis.random_traits import RandomTraits, best_for_traits
from ncd.analysis.study import Study, as_dissected
from ncd.analysis.trait_scorer import TraitScorer
from ncd.concepts import Annotations
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError
from ncd.stats.class_nulls import family_draws, permute_units
from ncd.stats.counts import NullCounts
from ncd.store.activations import Activations


def shuffled_control(
    dissection: Dissection,
    acts: Activations,
    *,
    repeats: int = 39,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Count the detectors that sampling noise alone gives, by permuting labels among the units.

    This is the null `"units"`, with the dissection's groups, scales and thresholds.
    For annotations, it is the dissection's own null, with other draws.

    Returns:
        Per `layer` and `family`: the real `detectors`, the mean `control` count, its 95% band
        from `control_low` to `control_high`, and `p_value` and `p_adjusted` as in `summary()`.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> found = ncd.dissect(simulation.acts, simulation.concepts)
        >>> control = ncd.shuffled_control(found, simulation.acts)
        >>> control[["detectors", "control"]].to_dict("records")
        [{'detectors': 12, 'control': 0.0}]
    """
    study, used = Study.of_dissected(dissection, acts, executor), dissection.settings
    repeats, seed = whole_number("repeats", repeats, 1, MAX_DRAWS), whole_number("seed", seed, 0)
    scorer, thresholds = study.scorer, study.rule.thresholds
    drawn: RandomConcepts
    by = None if "by" in used["automatic"] else used["by"]
    asked = Asked.of(by, used.get("within"), used["exempt"])
    if isinstance(scorer, TraitScorer):
        name, clusters = "shuffled labels", clusters_of(study.acts, used["by"])
        traits, scores = scorer.scoring.traits, dissection.scores.values.T
        needed = len(dissection.layers) * NullCounts.bytes_needed(repeats + 1, len(scores), 0)
        budget.require(2 * needed, f"Shuffling {repeats:,} times")
        test = best_for_traits(scorer, asked, permute_units, repeats, seed)
        tests = family_draws(traits, scorer.usable, scorer.codes, clusters, "units", repeats, seed)
        drawn = RandomTraits(scorer.scoring, dissection.profile, scores, tests, scorer)
    else:
        assert isinstance(scorer, AnnotationScorer)
        assert isinstance(dissection.concepts, Annotations)
        name, targets = "shuffled annotations", scorer.targets
        acts = grouped(study.acts, dissection.concepts, targets.values, asked)
        grouping = groupings(acts, targets, asked)
        test = BestNeurons(acts, targets, grouping, repeats, seed, scorer.score.signed)
        drawn = RandomAnnotations(acts, test, scorer.score, executor, study.min_count)
        # A row without a threshold, which lists nothing, is counted at the lowest one.
        thresholds = np.where(np.isinf(thresholds), used["threshold"], thresholds)
    evidence, _ = ChanceTest(drawn, thresholds, used["fdr"], test, is_control=True).run()
    columns = {key.replace("chance", "control"): evidence[key].values for key in MEASURES}
    settings = {"control": name, "by": used["by"], "repeats": repeats, "seed": seed}
    return control_table(dissection, columns, settings)


def detector_counts(dissection: Dissection, acts: Activations) -> np.ndarray:
    """Per layer and family, the detectors of another model on the samples that were dissected."""
    acts = as_dissected(dissection, acts)
    study = Study(dissection, acts, None, "weights", own_scale=True, same_samples=True)
    if not study.has_dissected_counts():
        raise NcdError(
            "These batches have other class counts than the dissection, and detector counts "
            "depend on those. Pass the very samples that were dissected."
        )
    found = study.rule.detect(study.scores("Detecting"), dissection._layer_numbers)
    counts = [found.of_neurons(run).counts() for run in dissection.layers.values()]
    return found.families.totals(np.array(counts))


def control_table(
    dissection: Dissection, columns: dict[str, np.ndarray], settings: Mapping[str, object]
) -> pd.DataFrame:
    """Set the real counts beside a control's `layer × family` columns."""
    table = dissection.summary()[["layer", "family", "detectors"]]
    table = table.assign(**{name: values.ravel() for name, values in columns.items()})
    table.attrs.clear()
    table.attrs.update(settings, dissection=dissection.fingerprint)
    return table
