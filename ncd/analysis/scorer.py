"""`Scorer`: scores subsets of the samples again, by whichever way is the fastest for them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from ncd.analysis.layers import only_neurons
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass, Result
from ncd.reduce.profile import usable_classes
from ncd.reduce.subsets import Picks, Subsets
from ncd.reduce.task import Work
from ncd.stats.detectors import DetectorSet
from ncd.stats.scoring import SubsetStatistics
from ncd.store.activations import Activations

_SCORES_AT_ONCE = 700_000


class Piece(NamedTuple):
    """The statistics of some subsets, for a run of neurons in one layer."""

    layer: int
    neurons: slice
    statistics: SubsetStatistics

    def runs(self, concepts: int) -> Iterator[slice]:
        """Runs of the subsets, of so few that their scores stay in the cache."""
        step = max(1, _SCORES_AT_ONCE // (concepts * (self.neurons.stop - self.neurons.start)))
        return (slice(first, first + step) for first in range(0, len(self.statistics), step))

    def some(self, subsets: slice | np.ndarray) -> "Piece":
        """Some of the subsets."""
        return self._replace(statistics=self.statistics.some(subsets))


class Scorer(ABC):
    """Scores subsets of some activations that have the layers of a profile.

    They are on the profile's scale, unless each is to get its `own_scale`. With `compares`, they
    will be set beside the profile, by Dice and ANPS.

    Attributes:
        codes: Each sample's class in the profile, or -1. Annotations have only one class.
        concepts: How many concepts are scored.
        usable: The classes that the profile has enough samples of.
    """

    codes: np.ndarray
    concepts: int

    def __init__(
        self,
        acts: Activations,
        profile: xr.Dataset,
        executor: Executor | None,
        own_scale: bool,
        compares: bool,
    ) -> None:
        self.acts, self.profile, self.executor = acts, profile, executor
        self.usable, self._own_scale, self._compares = usable_classes(profile), own_scale, compares

    @abstractmethod
    def rescore(
        self, subsets: Sequence[Subsets], least: int, held: int = 0, any_classes: bool = False
    ) -> Iterator[Piece]:
        """Go through some subsets in one pass, while the caller holds so many bytes.

        Each is scored on the usable classes of which it has at `least` so many samples. With
        `any_classes`, its statistics must serve other classes and tables too.
        """

    @abstractmethod
    def load(self, subsets: Subsets, any_classes: bool = False) -> float:
        """The share of one pass that these fill. For `Weights`, it includes their kept results."""

    def scores(self, statistics: SubsetStatistics) -> np.ndarray:
        """`subset × concept × neuron`."""
        assert statistics.scores is not None
        return statistics.scores

    @abstractmethod
    def matched_scores(self, reference: SubsetStatistics, others: SubsetStatistics) -> np.ndarray:
        """The scores of a reference, less what each of the others lacks. One row may serve all.

        What a group lacks must not look like damage, so the reference loses it too.
        """

    @abstractmethod
    def responses(
        self, detectors: DetectorSet, own: SubsetStatistics, reference: SubsetStatistics
    ) -> np.ndarray:
        """How strongly a reference's detectors respond. See `class_responses`."""

    @abstractmethod
    def extreme_samples(self, cells: np.ndarray) -> Sequence[int] | np.ndarray:
        """The samples that are extreme within their cells, if such samples change the score."""

    def joined_scores(self, pieces: Iterable[Piece]) -> np.ndarray:
        """`concept × neuron`, from all pieces of one subset."""
        return np.hstack([self.scores(piece.statistics)[0] for piece in pieces])

    def in_runs(self, piece: Piece, first: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The scores of a piece's subsets, which count from `first`, in runs that fit the cache."""
        for run in piece.runs(self.concepts):
            yield first + run.start, self.scores(piece.statistics.some(run))

    def picks(self, samples: np.ndarray | None = None) -> Picks:
        """One subset, of some samples or of all."""
        samples = np.arange(len(self.codes), dtype=np.int32) if samples is None else samples
        return Picks.of(samples, self.codes[samples], len(self.usable))

    def of_neurons(self, neurons: np.ndarray) -> Self:
        """What scores just these sorted neurons. Its pieces count them, and their layers, anew."""
        made = copy(self)
        made.acts, made.profile = only_neurons(self.acts, self.profile, neurons)
        return made

    def _run(self, arrangement: Arrangement, works: Sequence[Work], held: int) -> Iterator[Result]:
        scale = np.array([self.profile["low"].values, self.profile["high"].values])
        walk = BlockPass(self.acts, arrangement, works, held)
        return walk.run(self.executor, None if self._own_scale else scale)


def stored(profile: xr.Dataset) -> SubsetStatistics:
    """A profile's own statistics, as those of one subset."""
    arrays = {str(k): v.values for k, v in profile.items() if "neuron" in v.dims or k == "counts"}
    return SubsetStatistics.single(arrays, usable_classes(profile))
