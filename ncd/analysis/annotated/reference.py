"""`AnnotatedReference`: detects again, as a dissection of annotations did."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.analysis.annotated.passes import Annotated, stray_samples
from ncd.analysis.annotated.subsets import AnnotatedSubsets
from ncd.analysis.compatibility import matching_rows
from ncd.analysis.dissection import Dissection
from ncd.analysis.reference import Options, Reference
from ncd.concepts import Annotations
from ncd.concepts.annotations import STORED_ROW
from ncd.core.errors import NcdError, listing
from ncd.reduce.block import span_of
from ncd.stats.detectors import DetectorSet
from ncd.stats.overlap import Slopes
from ncd.stats.stack import Arrays, Stack
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined, of_columns
from ncd.store.sources import read_cells


class AnnotatedReference(Reference):
    """A `Reference` whose statistics are `scores` and `contrasts`, each `neuron × concept`."""

    subsets: AnnotatedSubsets

    def _prepare(self, executor: Executor | None, options: Options) -> None:
        found, settings = self.found, self.found.settings
        assert isinstance(found.concepts, Annotations)
        self._values = values_on(found, self.acts, options.annotations, options.same_samples)
        concepts, method = found.concepts.concepts, found._plugin("method", "scores")
        within, least = settings["within"], settings["min_count"]
        self.annotated = Annotated(
            self.acts, concepts, self._values, method, within, least, executor
        )
        self.subsets = AnnotatedSubsets(
            self.annotated, found.profile, options.own_scale, options.compares
        )

    def has_dissected_counts(self) -> bool:
        """Whether there are as many samples as in the dissection."""
        return len(self.acts) == self.found.profile["counts"].item()

    def is_dissected(self) -> bool:
        """Whether these are the dissected activations, by their number and some of their rows."""
        known, profile = self.found._fingerprints, self.found.profile
        assert known is not None
        if not self.has_dissected_counts():
            return False
        layer, units = known.attrs["layer"], np.array(known.attrs["neurons"])
        own = profile.isel(neuron=self.found.layers[layer].start + units[:4])
        raw = read_cells(self.acts.source(layer), self.acts.source_rows(), units[:4])
        low, high = own["low"].values, own["high"].values
        means = (raw.mean(0, float) - low) / span_of(low, high)
        matches = matching_rows(known, self.acts)
        return (
            np.allclose(means, own["means"], 0, 1e-3)
            and matches.mean() >= (1 + known.attrs["twins"]) / 2
        )

    def _extreme_samples(self, cells: np.ndarray) -> Any:
        if self.annotated.score.reads != "values":
            return []
        return stray_samples(
            self.acts, self.acts.layers, self._values, cells, self.subsets.executor
        )

    def stored(self, neurons: slice) -> Arrays:
        """See `Reference`."""
        contrasts = self.found.profile["contrasts"].values[neurons]
        return {"scores": self.found.scores.values[neurons], "contrasts": contrasts}

    def scores(self, statistics: Stack, usable: np.ndarray) -> np.ndarray:
        """See `Reference`."""
        return statistics.take("scores").mT

    def expected(
        self,
        theirs: Arrays,
        whole: DetectorSet | None,
        scores: np.ndarray,
        usable: np.ndarray,
        layer: int,
    ) -> DetectorSet:
        """The reference's detectors, less the concepts that each subset has no score for."""
        return self.rule.detect(np.where(np.isnan(scores), np.nan, theirs["scores"].T), layer)

    def response(self, detectors: DetectorSet, theirs: Arrays) -> Slopes:
        """See `Reference`."""
        return Slopes(detectors, theirs)


def values_on(
    found: Dissection, acts: Activations, given: Any = None, same_samples: bool = False
) -> sparse.csc_array:
    """A dissection's concepts on the samples of some activations.

    They are those that are `given`, or else come from where the dissected ones came. With
    `same_samples`, the caller sees to it that the items are the dissected ones.
    """
    ours = found.concepts
    assert isinstance(ours, Annotations)
    if given is not None:
        theirs = as_annotations(given, acts)
    elif ours.origin == "columns":
        names = list(dict.fromkeys(each.column for each in ours.concepts))
        theirs = of_columns(
            acts, names, [each.column for each in ours.concepts if each.kind == "level"]
        )
    elif ours.origin == "recorded":
        if acts.annotations is None:
            raise NcdError(
                "The dissection is of recorded annotations, and these activations were recorded "
                "without `annotations`. Record them with the same ones, or pass a table of them."
            )
        theirs = acts.annotations
    else:
        theirs = ours.changed(recording=acts.provenance.recording)
        if not same_samples and _counts_other_items(ours, found, acts):
            raise NcdError(
                "The dissection's annotations are joined by number, and this is another recording, "
                "whose items are numbered from 0 again. Pass its own as `annotations`, or the same "
                "table if the items are the same."
            )
    return _as_concepts_of(ours, theirs, joined(theirs, acts))


def _counts_other_items(annotations: Annotations, found: Dissection, acts: Activations) -> bool:
    if acts.provenance.recording == found.provenance.recording:
        return False
    if "item" not in annotations.on:
        return annotations.on == (STORED_ROW,)
    # Items that users number themselves need not begin at 0. A selection may hide the first ones.
    items = acts.stored_column("item")
    return items.dtype.kind == "i" and (bool(acts.provenance.model) or items.min() == 0)


def _as_concepts_of(
    ours: Annotations, theirs: Annotations, values: sparse.csc_array
) -> sparse.csc_array:
    """Put `values` in our columns. Levels that we lack count as none of ours."""
    if ours.names == theirs.names:
        return values
    names, columns = set(theirs.names), {(each.column, each.kind) for each in theirs.concepts}
    if lacking := [
        each.column
        for each in ours.concepts
        if each.name not in names
        and (each.kind not in ("level", "tag") or (each.column, each.kind) not in columns)
    ]:
        raise NcdError(
            f"These annotations lack the dissected {listing(dict.fromkeys(lacking))}, or have "
            f"another kind of value there. They have {listing(theirs.names)}."
        )
    firsts = {family: index for index, family in reversed(list(enumerate(ours.families)))}
    of_name = pd.Index(ours.names).get_indexer(pd.Index(theirs.names))
    of_family = np.array([firsts.get(family, -1) for family in theirs.families])
    entries = values.tocoo()
    targets = np.where(np.isnan(entries.data), of_family[entries.col], of_name[entries.col])
    kept = targets >= 0
    shape = (values.shape[0], len(ours.names))
    return sparse.csc_array((entries.data[kept], (entries.row[kept], targets[kept])), shape=shape)
