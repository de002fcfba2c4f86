"""Scores frozen probes in each group of other samples."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.clusters import groups_of
from ncd.analysis.compatibility import Allow, allowed, model_faults, relabelled_like
from ncd.analysis.individuals import coarser_columns, numbered
from ncd.analysis.inputs import annotated, read_concepts, values_on
from ncd.analysis.readouts import add_readouts, readout_runs
from ncd.concepts import Annotations, Concepts
from ncd.core import budget
from ncd.core.checks import as_list
from ncd.core.display import series
from ncd.core.errors import NcdError, listing
from ncd.core.progress import progress_bar
from ncd.core.provenance import Provenance
from ncd.printing.containers import Dataset, summarised
from ncd.printing.summaries import of_probed_groups
from ncd.probing.scoring import ProbeScorer
from ncd.stats.constants import FEWEST_CONTROLS
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined


class Fitted(NamedTuple):
    """What is needed of some `Probes`. By concept, `facts` has `metric`, `by` and best `layer`."""

    directions: dict[str, pd.DataFrame]
    facts: pd.DataFrame
    concepts: Concepts | Annotations | None
    within: Any
    provenance: Provenance


def scores_by_group(
    fitted: Fitted, acts: Activations, by: str | None, annotations: object, allow: Allow
) -> xr.Dataset:
    """See `ncd.compare`."""
    widths = {layer: slice(0, len(frame)) for layer, frame in fitted.directions.items()}
    differences = allowed(model_faults(fitted.provenance, widths, acts), allow)
    acts, facts = relabelled_like(fitted.provenance, acts), fitted.facts
    concepts, targets = _targets(fitted, acts, annotations)
    index, names = np.zeros(len(acts), int), np.array(["all"], object)
    if by is not None:
        index, names = groups_of(acts, by, judged=True)
    members = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
    units = coarser_columns(acts, concepts, by, set(facts["by"]))
    units = {
        name: each
        for name, each in units.items()
        if name in set(facts["by"]) or each.max() + 1 >= FEWEST_CONTROLS
    }
    units["item"] = numbered(acts, "item")

    shape = 3, len(names), len(widths), len(facts)
    budget.require(
        8 * math.prod(shape), f"Comparing {len(names):,} groups", "compare fewer at a time"
    )
    found = np.full(shape, np.nan)
    with progress_bar("Scoring the probes", len(widths) * len(facts), "concepts") as bar:
        for layer, (name, frame) in enumerate(fitted.directions.items()):
            for run in readout_runs(frame.shape[1], len(acts)):
                weights = frame.to_numpy().T[run]
                used = np.flatnonzero(weights.any(axis=0))
                predictions = np.zeros((len(weights), len(acts)))
                add_readouts(predictions, acts, name, used, weights[:, used])
                for concept, own in zip(frame.columns[run], predictions, strict=True):
                    values = targets.values_of(targets.families.concepts.index(concept))
                    classes = acts.codes if isinstance(concepts, Concepts) else None
                    real = facts["metric"][concept] == "r"
                    for group, rows in enumerate(members):
                        rows = rows[~np.isnan(values[rows])]
                        found[:, group, layer, facts.index.get_loc(concept)] = _score(
                            rows, own, values, targets.levels, classes, list(units.values()), real
                        )
                    bar.update(1)

    dims = ("group", "layer", "concept")
    variables: dict[str, Any] = {
        k: (dims, found[i]) for i, k in enumerate(("score", "low", "high"))
    }
    variables["chance"] = ("concept", np.where(facts["metric"] == "r", 0, 0.5))
    variables["samples"] = ("group", np.bincount(index))
    coordinates = {
        "group": ("group", names, {"by": by or ""}),
        "layer": list(widths),
        "concept": facts.index.to_numpy(object),
        "metric": ("concept", facts["metric"].to_numpy(object)),
        "best_layer": ("concept", facts["layer"].to_numpy(object)),
    }
    said = f"Intervals count {series(map(repr, units))} inside each group"
    said += ", and the widest is given" * (len(units) > 1)
    said += f", with {listing(as_list(fitted.within))} held fixed." if fitted.within else "."
    settings = {"by": by or "", "allowed": differences, "intervals": said}
    return summarised(Dataset(variables, coordinates, settings), of_probed_groups)


def _targets(
    fitted: Fitted, acts: Activations, given: object
) -> tuple[Concepts | Annotations, Annotated]:
    """The probed concepts, and their values on these samples."""
    concepts = fitted.concepts
    if concepts is None and given is None:
        raise NcdError(
            "These probes were saved without their concepts, by an earlier version. Pass the "
            "concepts of these samples as `annotations`, or probe again."
        )
    if isinstance(concepts, Concepts) and given is not None:
        raise NcdError("These probes are of traits of classes, so they take no `annotations`.")
    if isinstance(concepts, Annotations):
        table, values = concepts, values_on(concepts, fitted.provenance, acts, given)
    else:
        concepts = read_concepts(given, acts) if concepts is None else concepts
        table = as_annotations(concepts, acts)
        values = joined(table, acts)
    if lacking := [name for name in fitted.facts.index if name not in table.names]:
        raise NcdError(f"The `annotations` lack the probed {listing(lacking)}.")
    return concepts, annotated(acts, table, values, fitted.within)


def _score(
    rows: np.ndarray,
    predictions: np.ndarray,
    values: np.ndarray,
    levels: np.ndarray,
    classes: np.ndarray | None,
    units: list[np.ndarray],
    real: bool,
) -> tuple[float, float, float]:
    """A score and its interval on some rows. Any `classes` weigh the same, as in `probe`."""
    if not len(rows) or not np.ptp(values := values[rows]):
        return np.nan, np.nan, np.nan
    weights = np.ones(len(rows))
    if classes is not None:
        weights /= np.bincount(classes[rows])[classes[rows]]
    values, own = values / np.ptp(values) if real else values, predictions[rows]
    # The scorer rounds to a fixed step, and a few wild samples must not set the scale.
    own = own - np.median(own)
    own /= np.quantile(abs(own), 0.9) or abs(own).max() or 1
    # A group that is one speaker is judged as that speaker. One item has a score and no interval.
    clusters = [each[rows] for each in units if np.ptp(each[rows])]
    for tried in filter(None, [clusters, [rows]]):
        if (scorer := ProbeScorer(values, levels[rows], weights, tried, real)).can_tell:
            score, low, high, _ = scorer(own, 1)
            return (score, low, high) if tried is clusters else (score, np.nan, np.nan)
    return np.nan, np.nan, np.nan
