"""The statistics of many subsets of a recording (groups, resamples, draws), in few passes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.layers import only_neurons
from ncd.core import budget
from ncd.core.errors import NcdError, listing
from ncd.core.names import unmatched
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass
from ncd.reduce.job import Job
from ncd.reduce.plan import Needs
from ncd.reduce.profile import layer_runs
from ncd.reduce.reduction import Reduction
from ncd.reduce.resamples import Resamples
from ncd.reduce.task import Work
from ncd.stats.stack import Arrays, Stack
from ncd.store.activations import Activations

# One pass takes draws until it has this many classes of subsets, or samples per byte of budget.
_CELLS_PER_PASS = 8192
_SAMPLES_PER_BYTE = 1 / 250
# With more, one block of units would keep Ctrl-C waiting.
_MOST_SAMPLES = 10_000_000
_RESAMPLED_CELLS, MOST_RESAMPLES = 32_768, 256
# Dealt labels are quicker as resamples, if there are few classes and enough draws share a pass.
_DEALT_CELLS, _MOST_DEALT_CLASSES, _FEWEST_DEALT = 4096, 4, 32
_STORED_NEURONS = 1024
_SCORES_AT_ONCE = 700_000


class Subset(NamedTuple):
    """Some samples, and the class that each is counted in."""

    samples: np.ndarray
    labels: np.ndarray


class Piece(NamedTuple):
    """The statistics of some draws' subsets, end to end, for a run of neurons in one layer."""

    draws: range
    layer: int
    neurons: slice
    statistics: Stack

    def in_runs(self, concepts: int) -> Iterator["Piece"]:
        """Draws of one subset each, so few at a time that their scores stay in the cache."""
        step = subsets_at_once(concepts, self.neurons)
        for first in range(0, len(self.draws), step):
            own = slice(first, first + step)
            yield self._replace(draws=self.draws[own], statistics=self.statistics.some(own))


def subsets_at_once(concepts: int, neurons: slice) -> int:
    """How many subsets to score together."""
    return max(1, _SCORES_AT_ONCE // (concepts * (neurons.stop - neurons.start)))


def repeated(times: np.ndarray) -> np.ndarray:
    """Each sample so many times."""
    return np.arange(len(times), dtype=np.int32).repeat(times)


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
            yield Piece(range(1), layer, neurons, Stack.single(stored_statistics(profile, neurons)))


class Subsets:
    """Reduces subsets of some activations, with the layers and classes of a profile.

    They are on the profile's scale, unless the job has a scale for each to get its own.

    Attributes:
        codes: Each sample's class in the profile, or -1 if the profile lacks it.
        is_stored: Whether the profile holds all that the job gives.
        classwise: Whether subsets can take each class from another one.
        resample_bytes: The size of one subset's statistics, if `resample` is quicker than `reduce`.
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
        if (self.codes < 0).all():
            raise NcdError(
                f"No sample has a class that the reference has ({listing(labels, 5)}). Check the "
                "labels, and any `select`."
            )
        outputs, self.classwise = job.probe(len(labels)), job.classwise
        self.dims = {name: dims for name, (dims, _) in outputs.items()}
        size = profile.sizes["neuron"] * sum(array.nbytes for _, array in outputs.values())
        self.resample_bytes = size if all(job.summaries) else None
        self.is_stored = all(name in profile for name in self.dims)

    def of(self, samples: np.ndarray | None = None) -> Subset:
        """Some samples (by default, all) in their own classes, if the profile has those."""
        samples = np.arange(len(self.codes), dtype=np.int32) if samples is None else samples
        samples = samples[self.codes[samples] >= 0]
        return Subset(samples, self.codes[samples])

    def of_neurons(self, neurons: np.ndarray) -> "Subsets":
        """What reduces just these sorted neurons. Its pieces count them, and their layers, anew."""
        return Subsets(*only_neurons(self.acts, self.profile, neurons), self.job, self.executor)

    def reduce(self, draws: Iterable[Sequence[Subset]], held: int = 0) -> Iterator[Piece]:
        """Reduce draws of some subsets each, as many in a pass as the budget has room for.

        `held` counts the bytes that the caller holds meanwhile.
        """
        waiting: list[Sequence[Subset]] = []
        done = samples = cells = 0
        room = min(budget.budget() * _SAMPLES_PER_BYTE, _MOST_SAMPLES)
        classes = self.profile.sizes["label"]
        for draw in draws:
            waiting.append(draw)
            samples += sum(len(subset.samples) for subset in draw)
            cells += len(draw) * classes
            if samples > room or cells > _CELLS_PER_PASS:
                yield from self._one_pass(waiting, done, held)
                done, waiting, samples, cells = done + len(waiting), [], 0, 0
        if waiting:
            yield from self._one_pass(waiting, done, held)

    # Stand-ins have classes in common, which `Stack.mixed` already has reduced only once.
    reduce_nested = reduce

    def resample(self, draws: Iterable[np.ndarray], held: int = 0) -> Iterator[Piece]:
        """Reduce draws that each say, in bytes, how often every sample is taken."""
        if self.resample_bytes is None:
            yield from self.reduce(([self.of(repeated(times))] for times in draws), held)
            return
        (samples, labels), classes = self.of(), self.profile.sizes["label"]
        arrangement = Arrangement.of(self.acts, labels, (1, classes), samples)
        samples, draws, done = samples[np.argsort(labels, kind="stable")], iter(draws), 0
        room = budget.budget() // 8 // len(samples), _RESAMPLED_CELLS // classes, MOST_RESAMPLES
        while times := [each[samples] for each in islice(draws, max(1, min(room)))]:
            resamples, numbers = Resamples.of(arrangement, times), range(done, done + len(times))
            del times
            yield from self._pieces(arrangement, numbers, held, resamples)
            done = numbers.stop

    def deal(self, samples: np.ndarray, labels: np.ndarray) -> Iterator[Piece]:
        """Reduce the same samples under each draw's labels, which are `draw × sample`."""
        classes = self.profile.sizes["label"]
        step = min(budget.budget() // 8 // len(samples), _DEALT_CELLS) // classes
        is_quick = classes <= _MOST_DEALT_CLASSES and min(step, len(labels)) >= _FEWEST_DEALT
        if not (is_quick and self.resample_bytes and len(np.unique(samples)) == len(samples)):
            yield from self.reduce([Subset(samples, own)] for own in labels)
            return
        arrangement = Arrangement.in_order(self.acts, samples)
        for first in range(0, len(labels), step):
            resamples = Resamples.dealing(own := labels[first : first + step], classes)
            yield from self._pieces(arrangement, range(first, first + len(own)), 0, resamples)

    def run(
        self, work: Work, samples: np.ndarray, needs: Needs
    ) -> Iterator[tuple[int, slice, Any]]:
        """Do other work, on blocks of some samples in order. Yields layers, neurons and results."""
        arrangement = Arrangement.in_order(self.acts, samples)
        return self._results(BlockPass(self.acts, list(self.layers), work, arrangement, needs))

    def _one_pass(self, draws: list[Sequence[Subset]], first: int, held: int) -> Iterator[Piece]:
        subsets = [subset for draw in draws for subset in draw]
        shape = (len(subsets), self.profile.sizes["label"])
        budget.require(
            80 * shape[0] * shape[1], f"Counting {shape[0]:,} groups in {shape[1]:,} classes"
        )
        samples, labels = (np.concatenate(each) for each in zip(*subsets, strict=True))
        firsts = np.arange(0, shape[0] * shape[1], shape[1], dtype=np.int32)
        cells = firsts.repeat([len(subset.samples) for subset in subsets]) + labels
        arrangement = Arrangement.of(self.acts, cells, shape, samples)
        del samples, labels, cells
        yield from self._pieces(arrangement, range(first, first + len(draws)), held)

    def _pieces(
        self, arrangement: Arrangement, draws: range, held: int, resamples: Resamples | None = None
    ) -> Iterator[Piece]:
        low, high = self.profile["low"].values, self.profile["high"].values
        reduction = Reduction(
            self.acts, list(self.layers), self.job, arrangement, resamples=resamples, held=held
        )
        for layer, neurons, statistics in self._results(reduction):
            shape = (len(reduction.counts), neurons.stop - neurons.start)
            own = {"low": low[neurons], "high": high[neurons]}
            own = {name: np.broadcast_to(each, shape) for name, each in own.items()}
            own |= statistics | {"counts": reduction.counts}
            stack = Stack.of(own | {"dead": own["high"] <= own["low"]})
            yield Piece(draws, layer, neurons, stack)

    def _results(self, walk: BlockPass) -> Iterator[tuple[int, slice, Any]]:
        low, high = self.profile["low"].values, self.profile["high"].values
        scales = {layer: (low[run], high[run]) for layer, run in self.layers.items()}
        numbers = {layer: number for number, layer in enumerate(self.layers)}
        for layer, units, result in walk.run(self.executor, None if self.job.scale else scales):
            start = self.layers[layer].start
            yield numbers[layer], slice(start + units.start, start + units.stop), result
