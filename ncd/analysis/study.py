"""`Study`: a dissection beside activations that belong with it, which it can score again."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ncd.analysis.annotation_scorer import AnnotationScorer, sample_scores
from ncd.analysis.compatibility import Allow, allowed, matching_rows, model_faults, relabelled_like
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.analysis.inputs import annotated, counts_other_items, values_on, with_columns
from ncd.analysis.layers import only_layers, only_neurons
from ncd.analysis.scorer import Piece, Scorer, stored
from ncd.analysis.trait_scorer import TraitScorer
from ncd.concepts import Annotations
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.reduce.block import span_of
from ncd.store.activations import Activations, require_activations
from ncd.store.joining import read_like
from ncd.store.sources import read_cells

# So many neurons, and one in each layer at least, must have the dissected class centres. Another
# batch size may move those by this share of the scale.
_CHECKED_NEURONS, _BATCH_ROUNDING = 3, 1e-3


class Study:
    """A dissection's rule and detectors, with a `Scorer` for some activations.

    Args:
        own_scale: Each subset is normalised as if it were the reference.
        compares: Subsets will be set beside the reference, by Dice and ANPS.
        annotations: Those of the activations, if they are not where the dissected ones came from.
        same_samples: The activations are meant to be of the dissected samples.

    Attributes:
        acts: The activations, with the dissection's layers and its merges of classes.
        reference: The dissection's own statistics and scores.
        faults: How the activations differ from the dissected ones, which was allowed.
        record: What a result notes of where it came from.
    """

    def __init__(
        self,
        found: Dissection,
        acts: Activations,
        executor: Executor | None,
        allow: Allow = (),
        *,
        own_scale: bool = False,
        compares: bool = False,
        annotations: object = None,
        same_samples: bool = False,
    ) -> None:
        require_dissection(found)
        self.found = found
        self.faults = model_faults(found.provenance, found.layers, acts)
        differences = allowed(self.faults, allow)
        self.record: dict[Any, str] = {"dissection": found.fingerprint, "allowed": differences}
        self.acts = acts = relabelled_like(found.provenance, only_layers(acts, found.layers))
        self.rule, self.detectors = found._rule, found._detected
        self.min_count = found.settings["min_count"]
        self.reference = replace(stored(found.profile), scores=found.scores.values.T[None])
        self.scorer: Scorer
        if isinstance(found.concepts, Annotations):
            given = read_like(found.concepts, annotations, acts)
            values = values_on(found.concepts, found.provenance, acts, given, same_samples)
            self.acts = acts = with_columns(acts, found.concepts, values, [found.settings["by"]])
            targets = annotated(acts, found.concepts, values, found.settings["within"])
            method = found._plugin("method", "scores")
            self.scorer = AnnotationScorer(
                acts, found.profile, method, targets, executor, own_scale, compares
            )
        elif annotations is not None:
            raise NcdError("This dissection is of traits of classes, so it takes no `annotations`.")
        else:
            scale = found._plugin("scale", "reducers") if own_scale else None
            method, traits = found._scoring.score, found._traits
            self.scorer = TraitScorer(
                acts, found.profile, method, traits, executor, scale, compares
            )

    @classmethod
    def of_dissected(
        cls,
        found: Dissection,
        acts: Activations,
        executor: Executor | None,
        *,
        own_scale: bool = False,
        compares: bool = False,
    ) -> Self:
        """Take the activations that were dissected, and refuse any others."""
        acts = as_dissected(found, acts)
        made = cls(found, acts, executor, own_scale=own_scale, compares=compares, same_samples=True)
        if not made.is_dissected():
            raise NcdError(
                "This needs the activations that were dissected, and these have other class "
                "counts or values. Pass those, with the same `select`."
            )
        if not is_numbered_alike(found, made.acts):
            raise NcdError(
                "The dissection's annotations are joined by number, and these samples are in "
                "another order than those that were dissected. Record them in the same order."
            )
        return made

    def has_dissected_counts(self) -> bool:
        """Whether each class has as many samples as in the dissection."""
        counts = np.bincount(self.scorer.codes + 1, minlength=len(self.scorer.usable) + 1)
        return np.array_equal(counts, np.append(0, self.found.profile["counts"]))

    def is_dissected(self) -> bool:
        """Whether these are the dissected activations: by their counts, a few neurons and rows."""
        if not self.has_dissected_counts():
            return False
        arrays = self.reference.arrays
        centre = "median" if "medians" in arrays else "mean"
        for layer, run in self.found.layers.items():
            low, high = arrays["low"][0, run], arrays["high"][0, run]
            centres = arrays[f"{centre}s"][0, run].reshape(len(low), -1)
            most_varied = np.lexsort((high <= low, -np.nanstd(centres, axis=1)))
            for unit in most_varied[: max(_CHECKED_NEURONS // len(self.found.layers), 1)]:
                raw = read_cells(self.acts.source(layer), self.acts.source_rows(), unit[None])
                given = pd.Series(raw[:, 0], dtype=float).groupby(self.scorer.codes).agg(centre)
                given = (given - low[unit]) / span_of(low[unit], high[unit])
                if (abs(given - centres[unit, given.index]) > _BATCH_ROUNDING).any():
                    return False
        # Values that repeat, as the medians of sparse units and of counts do, prove nothing.
        known, checked = self.found._fingerprints, centres[unit][self.scorer.usable]
        if known is None or len(np.unique(checked)) == len(checked) > 2:
            return True
        matches = matching_rows(known, self.acts)
        return bool(matches.sum() >= len(matches) * (1 + known.attrs["twins"]) / 2)

    def are_extreme(self, groups: np.ndarray) -> np.ndarray:
        """Which samples are extreme within their group, where that would change a score."""
        extreme = np.zeros(len(self.acts), bool)
        if "scale" in self.found.settings["automatic"]:
            cells = groups.astype(np.int64) * len(self.acts.classes) + self.acts.codes
            extreme[self.scorer.extreme_samples(pd.factorize(cells)[0])] = True
        return extreme

    def watched(
        self, title: str, pieces: Iterable[Piece], subsets: int, neurons: int = 0
    ) -> Iterator[Piece]:
        """The pieces of so many subsets of so many neurons, or of all, with a progress bar."""
        neurons = neurons or self.found.profile.sizes["neuron"]
        with progress_bar(title, subsets * neurons, "neurons") as bar:
            for piece in pieces:
                yield piece
                bar.update(len(piece.statistics) * (piece.neurons.stop - piece.neurons.start))

    def scores(self, title: str, samples: np.ndarray | None = None) -> np.ndarray:
        """`concept × neuron`, on some samples or on all."""
        pieces = self.scorer.rescore([self.scorer.picks(samples)], self.min_count)
        return self.scorer.joined_scores(self.watched(title, pieces, 1))


def as_dissected(found: Dissection, acts: Activations) -> Activations:
    """Merge classes and leave out extreme samples, as was done for a dissection."""
    require_dissection(found)
    require_activations(acts)
    acts, extreme = relabelled_like(found.provenance, acts), found.extreme_samples["sample"]
    whole = len(acts) == found.profile["counts"].sum() + len(extreme)
    return acts.without(extreme) if whole else acts


def is_numbered_alike(found: Dissection, acts: Activations) -> bool:
    """Whether the dissected annotations fit these samples, which they do not in another order.

    A table that is joined by number must give the best few neurons their dissected scores.
    """
    table, made = found.concepts, found.provenance
    if not isinstance(table, Annotations) or not counts_other_items(table, made, acts):
        return True
    if len(acts) != found.profile["counts"].item():
        return False
    try:
        values = values_on(table, made, acts, same_samples=True)
    except NcdError:  # such as items that the table lacks
        return False
    dissected = found.scores.values.T
    sizes = np.nan_to_num(abs(dissected)).max(axis=0)
    recorded = np.flatnonzero(found.profile["layer"].isin(acts.layers))
    neurons = np.sort(recorded[np.argsort(-sizes[recorded])[:_CHECKED_NEURONS]])
    targets = annotated(acts, table, values, found.settings["within"])
    method = found._plugin("method", "scores")
    scores = sample_scores(only_neurons(acts, found.profile, neurons)[0], targets, method)
    return not (abs(np.nan_to_num(scores) - dissected[:, neurons]) > 2 * _BATCH_ROUNDING).any()
