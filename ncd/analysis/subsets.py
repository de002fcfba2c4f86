"""The statistics of many subsets of a recording (groups, resamples, draws), in few passes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ncd.core import budget
from ncd.core.errors import NcdError, listing
from ncd.core.names import unmatched
from ncd.method.scores import Arrays
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.job import Job
from ncd.reduce.profile import layer_runs
from ncd.reduce.reduction import Reduction
from ncd.store.activations import Activations

# One pass takes draws until it has this many classes of subsets, or samples per byte of budget.
_CELLS_PER_PASS = 8192
_SAMPLES_PER_BYTE = 1 / 250
# With more, one block of units would keep Ctrl-C waiting.
_MOST_SAMPLES = 10_000_000
_STORED_NEURONS = 1024


class Subset(NamedTuple):
    """Some samples, and the class that each is counted in."""

    samples: np.ndarray
    labels: np.ndarray


class Piece(NamedTuple):
    """The statistics of one draw's subsets, for a run of neurons that lie in one layer."""

    draw: int
    layer: int
    neurons: slice
    statistics: list[Arrays]


def stored_statistics(profile: xr.Dataset, neurons: slice) -> Arrays:
    """A profile's own statistics, for a run of neurons."""
    return {
        str(name): each.values[neurons] if "neuron" in each.dims else each.values
        for name, each in profile.variables.items()
        if name not in profile.coords
    }


def stored_pieces(profile: xr.Dataset) -> Iterator[Piece]:
    """A profile, as the one subset of one draw."""
    for layer, run in enumerate(layer_runs(profile).values()):
        for start in range(run.start, run.stop, _STORED_NEURONS):
            neurons = slice(start, min(start + _STORED_NEURONS, run.stop))
            yield Piece(0, layer, neurons, [stored_statistics(profile, neurons)])


class Subsets:
    """Reduces subsets of some activations, with the layers and classes of a profile.

    They are on the profile's scale, unless the job has a scale for each to get its own.

    Attributes:
        codes: Each sample's class in the profile, or -1 if the profile lacks it.
        is_stored: Whether the profile holds all that the job gives.
    """

    def __init__(
        self, acts: Activations, profile: xr.Dataset, job: Job, executor: Executor | None
    ) -> None:
        self.acts, self.profile, self.job, self.executor = acts, profile, job, executor
        self.layers, labels = layer_runs(profile), list(map(str, profile["label"].values))
        lacking, _ = unmatched(acts.classes, labels, ("these activations", "the reference"))
        if len(lacking) == len(acts.classes):
            raise NcdError(
                f"These activations ({listing(acts.classes, 5)}) share no class with the reference "
                f"({listing(labels, 5)}). Record both with the same `classes`."
            )
        places = pd.Index(labels).get_indexer(pd.Index(acts.classes))
        self.codes = places.astype(np.int16)[acts.codes]
        self.dims = {name: dims for name, (dims, _) in job.probe(len(labels)).items()}
        self.is_stored = all(name in profile for name in self.dims)

    def of(self, samples: np.ndarray | None = None) -> Subset:
        """Some samples (by default, all) in their own classes, if the profile has those."""
        samples = np.arange(len(self.codes), dtype=np.int32) if samples is None else samples
        samples = samples[self.codes[samples] >= 0]
        return Subset(samples, self.codes[samples])

    def reduce(self, draws: Iterable[Sequence[Subset]]) -> Iterator[Piece]:
        """Reduce draws of some subsets each, as many in a pass as the budget has room for."""
        waiting: list[Sequence[Subset]] = []
        done = samples = cells = 0
        room = min(budget.budget() * _SAMPLES_PER_BYTE, _MOST_SAMPLES)
        classes = self.profile.sizes["label"]
        for draw in draws:
            waiting.append(draw)
            samples += sum(len(subset.samples) for subset in draw)
            cells += len(draw) * classes
            if samples > room or cells > _CELLS_PER_PASS:
                yield from self._one_pass(waiting, done)
                done, waiting, samples, cells = done + len(waiting), [], 0, 0
        if waiting:
            yield from self._one_pass(waiting, done)

    def _one_pass(self, draws: list[Sequence[Subset]], first_draw: int) -> Iterator[Piece]:
        subsets = [subset for draw in draws for subset in draw]
        shape = (len(subsets), self.profile.sizes["label"])
        budget.require(
            80 * shape[0] * shape[1], f"Counting {shape[0]:,} groups in {shape[1]:,} classes"
        )
        samples, labels = (np.concatenate(each) for each in zip(*subsets, strict=True))
        if not len(samples):
            raise NcdError("No sample has a class that the reference has.")
        firsts = np.arange(0, shape[0] * shape[1], shape[1], dtype=np.int32)
        cells = firsts.repeat([len(subset.samples) for subset in subsets]) + labels
        arrangement = Arrangement.of(self.acts, cells, shape, samples)
        del samples, labels, cells
        low, high = self.profile["low"].values, self.profile["high"].values
        scales = {layer: (low[run], high[run]) for layer, run in self.layers.items()}
        reduction = Reduction(self.acts, list(self.layers), self.job, arrangement)
        numbers = {layer: number for number, layer in enumerate(self.layers)}
        for result in reduction.run(self.executor, None if self.job.scale else scales):
            start = self.layers[result.layer].start
            neurons = slice(start + result.units.start, start + result.units.stop)
            parts = iter(enumerate(arrangement.counts))
            for number, draw in enumerate(draws, first_draw):
                statistics: list[Arrays] = []
                for _, (part, counts) in zip(draw, parts, strict=False):
                    own = {"low": low[neurons], "high": high[neurons], "counts": counts}
                    own |= {name: array[part] for name, array in result.statistics.items()}
                    statistics.append(own | {"dead": own["high"] <= own["low"]})
                yield Piece(number, numbers[result.layer], neurons, statistics)
