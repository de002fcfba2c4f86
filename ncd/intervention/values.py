"""The real concepts' values on the samples of the batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.analysis.annotation_scorer import sample_scores
from ncd.analysis.clusters import groups_of
from ncd.analysis.dissection import Dissection
from ncd.analysis.inputs import values_on
from ncd.analysis.study import as_dissected
from ncd.concepts import Annotations
from ncd.concepts.columns import Concept, with_unknowns
from ncd.core.errors import NcdError, unknown
from ncd.intervention.subject import Subject
from ncd.reduce.engine import neuron_runs
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined


class Values(NamedTuple):
    """Some concepts, and their sparse `sample × concept` values."""

    concepts: tuple[Concept, ...]
    matrix: sparse.csc_array

    def of(self, name: str) -> tuple[np.ndarray, bool]:
        """One concept's values, with NaN for unknown, and whether it is a quantity."""
        names = [each.name for each in self.concepts]
        if name not in names:
            raise unknown("concept in the annotations", name, names)
        place = names.index(name)
        values = with_unknowns(self.matrix, self.concepts, [place])[0]
        return values, self.concepts[place].kind == "real"


def values_of(subject: Subject, acts: Activations, given: Any) -> Values | None:
    """The values from where the dissected ones came, unless they are `given`. None if unknown."""
    # A mapping names keys of the batches, which have been recorded.
    if isinstance(given, Mapping) and (given := acts.annotations) is None:
        raise NcdError("The batches lack a key that `annotations` names. Add it to each.")
    if (found := subject.found) is None:
        if given is None:
            names = {each.concept for each in subject.targets}
            columns = names | {name.partition(":")[0] for name in names}
            if not (given := [group for group in acts.groups if group in columns]):
                return None
        annotations = as_annotations(given, acts)
        return Values(annotations.concepts, joined(annotations, acts))
    ours = found.concepts
    assert isinstance(ours, Annotations)
    columns = {each.column for each in ours.concepts} - {"label", "item", "position", *acts.groups}
    if given is None and ours.origin == "columns" and columns:
        raise NcdError(
            f"The batches lack the group {min(columns)!r}, which says where the concept is. Add it "
            "to them, as when they were recorded, or pass `annotations`."
        )
    same = given is None and _are_dissected(found, acts)
    return Values(ours.concepts, values_on(ours, found.provenance, acts, given, same))


def scores_of(
    acts: Activations, values: np.ndarray, method: object, levels: np.ndarray
) -> dict[str, np.ndarray]:
    """Per layer, the `draw × unit` scores of some `draw × sample` values of a concept."""
    scores = sample_scores(acts, Annotated.of_draws(values, levels), method)
    return {layer: scores[:, run] for layer, run in neuron_runs(acts).items()}


def _are_dissected(found: Dissection, acts: Activations) -> bool:
    """Whether a table that is joined by number gives the dissected scores on these samples."""
    ours, acts = found.concepts, as_dissected(found, acts)
    assert isinstance(ours, Annotations)
    if ours.origin != "table" or len(acts) != found.profile["counts"].item():
        return False
    detectors = found.detectors
    name = detectors["concept"][detectors["layer"].isin(acts.layers)].iloc[0]
    try:
        values = Values(
            ours.concepts, values_on(ours, found.provenance, acts, same_samples=True)
        ).of(name)[0]
        method, within = found._plugin("method", "scores"), found.settings["within"]
        levels = groups_of(acts, within)[0] if within else np.zeros(len(acts), int)
        scores = scores_of(acts, values[None], method, levels)
    except NcdError:  # such as items that the table lacks
        return False
    stored = found.scores.values[:, pd.Index(found.scores["concept"].values).get_loc(name)]
    return all(
        np.allclose(own[0], stored[found.layers[layer]], 0, 2e-3, equal_nan=True)
        for layer, own in scores.items()
    )
