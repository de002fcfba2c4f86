"""`Reference`: detects again, as a dissection did, on subsets of some activations."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.compatibility import Allow, allowed, matching_rows, model_faults, relabelled_like
from ncd.analysis.dissection import Dissection
from ncd.analysis.layers import only_layers
from ncd.analysis.steps import usable_classes
from ncd.analysis.subsets import Piece, Subset, Subsets, stored_statistics
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.reduce.block import span_of
from ncd.reduce.extremes import extreme_samples
from ncd.reduce.job import Job
from ncd.stats.detectors import DetectorSet
from ncd.stats.overlap import Response, Slopes
from ncd.stats.scores import compares_medians
from ncd.stats.stack import Arrays, Stack
from ncd.store.activations import Activations, require_activations
from ncd.store.sources import read_cells


class Options(NamedTuple):
    """How subsets are scored.

    Attributes:
        own_scale: Each is normalised as if it were the reference.
        compares: They will be set beside the reference, by Dice and ANPS.
        annotations: Those of the activations, if they are not where the dissected ones came from.
        same_samples: The activations are meant to be of the dissected samples.
        stands_in: They are the stand-ins of a healthy band.
    """

    own_scale: bool = False
    compares: bool = False
    annotations: Any = None
    same_samples: bool = False
    stands_in: bool = False


class Reference:
    """A dissection's score, rule and detectors, beside activations that belong with it.

    Attributes:
        acts: The activations, with the dissection's layers and its merges of classes.
        usable: The classes that the dissection used.
        faults: How they differ from the dissected ones, which was allowed.
        record: What a result notes of where it came from.
        is_ranked: Whether resamples are scored by `ncd.analysis.ranked`, and not from `subsets`.
    """

    subsets: Any
    is_ranked = False

    def __init__(
        self,
        found: Dissection,
        acts: Activations,
        executor: Executor | None,
        allow: Allow,
        options: Options,
    ) -> None:
        self.faults = model_faults(found.provenance, found.layers, acts)
        differences = allowed(self.faults, allow)
        self.record: dict[Any, Any] = {"dissection": found.fingerprint, "allowed": differences}
        self.found = found
        self.acts = relabelled_like(found.provenance, only_layers(acts, found.layers))
        self.rule, self.detectors = found._rule, found._detected
        self.usable = usable_classes(found.profile)
        self._prepare(executor, options)

    def _prepare(self, executor: Executor | None, options: Options) -> None:
        found, self.scoring = self.found, self.found._scoring
        if options.annotations is not None:
            raise NcdError("This dissection is of traits of classes, so it takes no `annotations`.")
        # Format 1 kept no means beside the AUROC.
        by_means = "means" in found.profile and not compares_medians(self.scoring.score)
        self._centre = "means" if by_means else "medians"
        low, high = found.profile["low"].values, found.profile["high"].values
        # Only neurons that never go below 0 respond by their medians under any score.
        by_medians = not by_means or bool(((low == 0) & (high > 0)).any())
        extras = [*["median"] * by_medians, *["moments"] * by_means] * options.compares
        scale = found._plugin("scale", "reducers") if options.own_scale else None
        self.is_ranked = self.scoring.shares_sorts
        reducers = () if self.is_ranked and options.stands_in else self.scoring.score.reducers
        job = Job.of(reducers, scale, extras)
        self.subsets = Subsets(self.acts, found.profile, job, executor)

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
        if "scale" in self.found.settings["automatic"]:
            cells = groups.astype(np.int64) * len(self.acts.classes) + self.acts.codes
            keep[self._extreme_samples(pd.factorize(cells)[0])] = False
        return keep

    def _extreme_samples(self, cells: np.ndarray) -> Any:
        if compares_medians(self.scoring.score):
            return []
        return extreme_samples(self.acts, self.acts.layers, cells, self.subsets.executor)

    def usable_in(self, counts: np.ndarray) -> np.ndarray:
        """The classes of which both a subset and the dissection have enough samples."""
        return (counts >= self.found.settings["min_count"]) & self.usable

    def progress(self, title: str, draws: int, neurons: int | None = None) -> Any:
        """A bar for so many draws of so many neurons, or of all."""
        neurons = self.found.profile.sizes["neuron"] if neurons is None else neurons
        return progress_bar(title, draws * neurons, "neurons")

    def watched(
        self, title: str, pieces: Iterable[Piece], draws: int = 1, neurons: int | None = None
    ) -> Iterator[Piece]:
        """The pieces of so many draws, with a progress bar."""
        with self.progress(title, draws, neurons) as bar:
            for piece in pieces:
                yield piece
                bar.update(len(piece.draws) * (piece.neurons.stop - piece.neurons.start))

    def pieces(self, title: str, subsets: Sequence[Subset]) -> Iterator[Piece]:
        """Reduce some subsets in one pass, with a progress bar."""
        return self.watched(title, self.subsets.reduce([subsets]))

    def stored(self, neurons: slice) -> Arrays:
        """The dissection's own statistics, for a run of neurons."""
        return stored_statistics(self.found.profile, neurons)

    def scores(self, statistics: Stack, usable: np.ndarray) -> np.ndarray:
        """`subset × concept × neuron`, for some subsets of a piece, on their `usable` classes."""
        return self.scoring.of_subsets(statistics, usable)

    def detect(self, statistics: Stack, usable: np.ndarray, layer: int) -> DetectorSet:
        """The detectors of some subsets of a piece, stacked, on the `usable` classes."""
        return self.rule.detect(self.scores(statistics, usable), layer)

    def expected(
        self,
        theirs: Arrays,
        whole: DetectorSet | None,
        scores: np.ndarray,
        usable: np.ndarray,
        layer: int,
    ) -> DetectorSet:
        """The detectors of `theirs`, to set beside subsets with these `scores` and classes.

        What the subsets lack must not look like damage, so the reference loses it too. `whole` are
        its detectors if no class is lost.
        """
        if whole is not None:
            return whole
        alike = (usable == usable[0]).all()
        return self.detect(Stack.single(theirs), usable[:1] if alike else usable, layer)

    def response(self, detectors: DetectorSet, theirs: Arrays) -> Response | Slopes:
        """What measures the response of the detectors of `theirs`."""
        return Response(detectors, self.scoring.traits.cells, theirs, self._centre)


def as_dissected(found: Dissection, acts: Activations) -> Activations:
    """Merge classes and leave out extreme samples, as was done for a dissection."""
    require_activations(acts)
    acts, extreme = relabelled_like(found.provenance, acts), found.extreme_samples["sample"]
    whole = len(acts) == found.profile["counts"].sum() + len(extreme)
    return acts.without(extreme) if whole else acts


def _counted(counts: pd.Series) -> dict[Any, int]:
    return counts[counts > 0].to_dict()
