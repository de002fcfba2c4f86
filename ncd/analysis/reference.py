"""`Reference`: detects again, as a dissection did, on subsets of some activations."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from ncd.analysis.belonging import Allow, allowed, matching_rows, model_faults, relabelled_like
from ncd.analysis.dissection import Dissection, require_dissection
from ncd.analysis.steps import usable_classes
from ncd.analysis.subsets import Piece, Subset, Subsets
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.method.detectors import DetectorSet
from ncd.method.scores import Arrays, compares_medians
from ncd.reduce.block import span_of
from ncd.reduce.extremes import extreme_samples
from ncd.reduce.job import Job
from ncd.store.activations import Activations, require_activations
from ncd.store.sources import read_cells


class Reference:
    """A dissection's score, rule and detectors, beside activations that belong with it.

    Subsets are on the dissection's scale, or with `own_scale` each is normalised as if it were the
    reference. `extras` are further reducers.

    Attributes:
        acts: The activations, with the dissection's merges of classes.
        usable: The classes that the dissection used.
        faults: How they differ from the dissected ones, which was allowed.
        record: What a result notes of where it came from.
    """

    def __init__(
        self,
        found: Dissection,
        acts: Activations,
        executor: Executor | None,
        *,
        allow: Allow = (),
        extras: Sequence[str] = (),
        own_scale: bool = False,
    ) -> None:
        require_dissection(found)
        self.faults = model_faults(found.provenance, found.layers, acts)
        differences = allowed(self.faults, allow)
        self.record: dict[Any, Any] = {"dissection": found.fingerprint, "allowed": differences}
        self.found, self.acts = found, relabelled_like(found.provenance, acts)
        self.scoring, self.rule, self.detectors = found._scoring, found._rule, found._detected
        self.usable = usable_classes(found.profile)
        scale = found._plugin("scale", "reducers") if own_scale else None
        job = Job.of(self.scoring.score.reducers, scale, extras)
        self.subsets = Subsets(self.acts, found.profile, job, executor)

    @classmethod
    def dissected(
        cls, found: Dissection, acts: Activations, executor: Executor | None, **options: Any
    ) -> "Reference":
        """Take the activations that were dissected, and refuse any others."""
        require_dissection(found)
        made = cls(found, as_dissected(found, acts), executor, **options)
        if not made.is_dissected():
            raise NcdError(
                "This needs the activations that were dissected, and these have other class "
                "counts or values. Pass those, with the same `select`."
            )
        return made

    def has_dissected_counts(self) -> bool:
        """Whether each class has as many samples as in the dissection."""
        own, theirs = self.acts.class_counts(), self.found.profile["counts"].to_series()
        return _counted(pd.Series(own, self.acts.classes)) == _counted(theirs)

    def is_dissected(self) -> bool:
        """Whether these are the dissected activations, by their counts and a few medians."""
        if not self.has_dissected_counts():
            return False
        layer, neurons = list(self.found.layers.items())[-1]
        stored = self.found.profile[["medians", "low", "high"]].isel(neuron=neurons)
        medians, low, high = (each.values for each in stored.values())
        for unit in np.argsort(-np.nanstd(medians, axis=1))[:3]:
            raw = read_cells(self.acts.source(layer), self.acts.source_rows(), unit[None])[:, 0]
            own = (
                pd.Series(raw).groupby(self.subsets.codes).median().reindex(range(len(self.usable)))
            )
            # Another batch size or processor rounds otherwise.
            if (
                abs((own - low[unit]) / span_of(low[unit], high[unit]) - medians[unit]) > 1e-3
            ).any():
                return False
        # Medians that repeat, as those of sparse units and of counts do, prove nothing.
        known, telling = self.found._fingerprints, medians[unit][self.usable]
        if known is None or len(np.unique(telling)) == len(telling) > 2:
            return True
        matches = matching_rows(known, self.acts)
        return bool(matches.sum() >= len(matches) * (1 + known.attrs["twins"]) / 2)

    def ordinary(self, groups: np.ndarray) -> np.ndarray:
        """Which samples are not extreme within their group, where that would change a score."""
        keep = np.ones(len(self.acts), bool)
        if "scale" in self.found.settings["automatic"] and not compares_medians(self.scoring.score):
            cells, _ = pd.factorize(
                groups.astype(np.int64) * len(self.acts.classes) + self.acts.codes
            )
            layers = list(self.found.layers)
            keep[extreme_samples(self.acts, layers, cells, self.subsets.executor)] = False
        return keep

    def usable_in(self, counts: np.ndarray) -> np.ndarray:
        """The classes of which both a subset and the dissection have enough samples."""
        return (counts >= self.found.settings["min_count"]) & self.usable

    def pieces(self, title: str, draws: Iterable[Sequence[Subset]], count: int) -> Iterator[Piece]:
        """Reduce `count` draws of some subsets each, with a progress bar."""
        with progress_bar(title, count * self.found.profile.sizes["neuron"], "neurons") as bar:
            for piece in self.subsets.reduce(draws):
                yield piece
                bar.update(piece.neurons.stop - piece.neurons.start)

    def detect(self, statistics: Sequence[Arrays], usable: np.ndarray, layer: int) -> DetectorSet:
        """The detectors of some subsets of a piece, stacked, on the `usable` classes."""
        return self.rule.detect(self.scoring.of_subsets(statistics, usable), layer)


def as_dissected(found: Dissection, acts: Activations) -> Activations:
    """Merge classes and leave out extreme samples, as was done for a dissection."""
    require_activations(acts)
    acts, extreme = relabelled_like(found.provenance, acts), found.extreme_samples["sample"]
    whole = len(acts) == found.profile["counts"].sum() + len(extreme)
    return acts.without(extreme) if whole else acts


def _counted(counts: pd.Series) -> dict[Any, int]:
    return counts[counts > 0].to_dict()
