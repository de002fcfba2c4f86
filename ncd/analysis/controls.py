"""Controls: the detectors that shuffled labels give, and those of another model's activations."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.annotated.evidence import AnnotationTest
from ncd.analysis.annotated.reference import AnnotatedReference
from ncd.analysis.chance import family_tests
from ncd.analysis.clusters import Units
from ncd.analysis.dissection import Dissection
from ncd.analysis.evidence import ChanceTest
from ncd.analysis.ledger import MEASURES
from ncd.analysis.reference import Reference, as_dissected
from ncd.analysis.references import beside, dissected
from ncd.analysis.tally import bytes_needed
from ncd.core import budget
from ncd.core.checks import MAX_DRAWS, whole_number
from ncd.core.errors import NcdError
from ncd.store.activations import Activations


def shuffled_control(
    dissection: Dissection,
    acts: Activations,
    *,
    repeats: int = 39,
    seed: int = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Count the detectors that sampling noise alone gives, by dealing labels to other units.

    This is the null `"units"`, with the dissection's independent unit, scales and thresholds.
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
    reference = dissected(dissection, acts, executor)
    repeats, seed = whole_number("repeats", repeats, 1, MAX_DRAWS), whole_number("seed", seed, 0)
    if isinstance(reference, AnnotatedReference):
        name, evidence = "shuffled annotations", _moved_units(reference, repeats, seed)
    else:
        name, evidence = "shuffled labels", _dealt_labels(reference, repeats, seed)
    columns = {key.replace("chance", "control"): evidence[key].values for key in MEASURES}
    settings = {
        "control": name,
        "by": dissection.settings["by"],
        "repeats": repeats,
        "seed": seed,
    }
    return control_table(dissection, columns, settings)


def _dealt_labels(reference: Reference, repeats: int, seed: int) -> xr.Dataset:
    dissection = reference.found
    layers, concepts = len(dissection.layers), dissection.scores.sizes["concept"]
    budget.require(2 * bytes_needed(layers, concepts, repeats), f"Shuffling {repeats:,} times")
    scoring, subsets = reference.scoring, reference.subsets
    units = Units.of(reference.acts, dissection.settings["by"])
    tests = family_tests(
        scoring.traits, reference.usable, subsets.codes, units, "units", repeats, seed
    )
    thresholds, fdr = reference.rule.thresholds, dissection.settings["fdr"]
    test = ChanceTest(
        scoring, dissection.profile, subsets, dissection.scores.values.T, thresholds, fdr
    )
    return test.run(tests).table


def _moved_units(reference: AnnotatedReference, repeats: int, seed: int) -> xr.Dataset:
    """A row without a threshold, which lists nothing, is counted at the lowest one."""
    found, thresholds = reference.found, reference.rule.thresholds
    units = found.evidence["null"].values
    units = np.where(units == "", found.settings["by"], units)
    thresholds = np.where(np.isinf(thresholds), found.settings["threshold"], thresholds)
    return AnnotationTest(reference.annotated, units, thresholds, None, repeats, seed).run().table


def detector_counts(dissection: Dissection, acts: Activations) -> np.ndarray:
    """Per layer and family, the detectors of another model on the samples that were dissected."""
    acts = as_dissected(dissection, acts)
    reference = beside(dissection, acts, None, "weights", own_scale=True, same_samples=True)
    if not reference.has_dissected_counts():
        raise NcdError(
            "These batches have other class counts than the dissection, and detector counts "
            "depend on those. Pass the very samples that were dissected."
        )
    counts = np.zeros(reference.rule.thresholds.shape, int)
    for piece in reference.pieces("Detecting", [reference.subsets.of()]):
        found = reference.detect(piece.statistics, reference.usable, piece.layer)[0]
        counts[piece.layer] += found.families.totals(found.counts())
    return counts


def control_table(
    dissection: Dissection, columns: dict[str, np.ndarray], settings: dict[Any, Any]
) -> pd.DataFrame:
    """Set the real counts beside a control's `layer × family` columns."""
    table = dissection.summary()[["layer", "family", "detectors"]]
    table = table.assign(**{name: values.ravel() for name, values in columns.items()})
    table.attrs = {**settings, "dissection": dissection.fingerprint}
    return table
