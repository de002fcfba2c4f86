"""Subsets of the samples: the ways to name them, and the one form in which they are summed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ncd.reduce.block import with_slack
from ncd.reduce.midranks import sorting_needs
from ncd.reduce.readings import Readings
from ncd.store.sources import TILE

# With more in one pass, one block of units would keep Ctrl-C waiting.
MOST_WEIGHTINGS = 256
# What is left of a constant, once its sum is taken from its squares, is far below this share.
ROUNDING = 1e-12


class Weights(NamedTuple):
    """A large subset, such as a resample. Those of one pass have the same clusters.

    Attributes:
        clusters: Each sample's cluster.
        times: How often it takes each cluster, as bytes.
    """

    clusters: np.ndarray
    times: np.ndarray


class Relabelled(NamedTuple):
    """Some `samples` with other `labels` than their own. Those of a pass have the same samples."""

    samples: np.ndarray
    labels: np.ndarray


class Picks(NamedTuple):
    """Subsets that each take the first so many samples of every class from one queue.

    A group is one such subset, and the stand-ins of a draw are many.

    Attributes:
        queue: The samples that any of them takes, class after class.
        counts: `subset × class`.
    """

    queue: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray, labels: np.ndarray, classes: int) -> "Picks":
        """One subset, of some samples with their classes. Those of the class -1 are left out."""
        order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
        counts = np.bincount(labels[order], minlength=classes)
        return cls(samples[order].astype(np.int32, copy=False), counts[None])

    @property
    def starts(self) -> np.ndarray:
        """Where each class begins in the queue."""
        return np.cumsum(most := self.counts.max(axis=0)) - most

    def taken(self, counts: np.ndarray) -> np.ndarray:
        """The samples of subsets with these class counts, one after the other."""
        if len(counts) == 1:
            return self.queue
        return self.queue[stretches(np.tile(self.starts, len(counts)), counts.ravel())]

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The queue's clusters, which end wherever a subset does; and `cluster × subset` bytes."""
        starts, stops = self.starts, self.starts + self.counts
        edges = np.unique(np.append(stops, 0))
        times = edges[:-1, None] < stops.T[np.searchsorted(starts, edges[:-1], "right") - 1]
        return np.arange(len(times)).repeat(np.diff(edges)), times.view(np.uint8)

    def times(self, samples: int) -> np.ndarray:
        """`sample × subset` bytes, for all of so many samples: how often it is taken."""
        clusters, times = self.weights()
        every = np.zeros((samples, len(self.counts)), np.uint8)
        np.add.at(every, self.queue, times[clusters])
        return every


# One pass takes a list of one kind.
Subsets = Weights | Picks | Relabelled


class WeightedSums(NamedTuple):
    """What `WeightedRows.sums` finds. All are on the readings' scale.

    Attributes:
        products: `slot × weighting × unit`, about the origins.
        shifts: `level × weighting × unit`: the means, less the origins.
        means: The means themselves.
        squares: The sums of squares about those means. They are 0 for a constant.
    """

    products: np.ndarray
    shifts: np.ndarray
    means: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True)
class WeightedRows:
    """Rows of a block, in runs. There is a subset for each weighting of each run, run after run.

    Attributes:
        edges: The bounds of the runs.
        levels: Each row's level, within which it is centred and ranked. No level spans two runs.
        clusters: Each row's cluster.
        times: `cluster × weighting` bytes. Without any cluster, each row is taken once.
    """

    rows: np.ndarray
    edges: np.ndarray
    levels: np.ndarray
    clusters: np.ndarray
    times: np.ndarray

    @classmethod
    def once(cls, rows: np.ndarray, edges: np.ndarray, levels: np.ndarray) -> "WeightedRows":
        """A subset for each run."""
        return cls(rows, edges, levels, np.zeros(0, np.int32), np.zeros((0, 1), np.uint8))

    @classmethod
    def of(
        cls, subsets: Sequence[Any], levels: np.ndarray, are_ranked: bool = False
    ) -> "WeightedRows":
        """Lay `Weights` or `Picks` out as samples. Each has one of `levels`, or -1 to stay out."""
        if isinstance(subsets[0], Weights):
            queues = [np.arange(len(levels))]
            weights = [(subsets[0].clusters, np.column_stack([each.times for each in subsets]))]
        elif are_ranked and _share_a_sort(subsets, len(levels)):
            times = np.hstack([each.times(len(levels)) for each in subsets])
            queues = [np.flatnonzero(times.any(axis=1))]
            weights = [(queues[0], times)]
        else:
            queues = [each.queue for each in subsets]
            weights = [each.weights() for each in subsets if len(each.counts) > 1]
        rows, runs = np.concatenate(queues), np.arange(len(queues)).repeat(list(map(len, queues)))
        firsts = np.cumsum([0, *(len(times) for _, times in weights)])
        clusters = [own + first for (own, _), first in zip(weights, firsts, strict=False)]
        keys = [np.concatenate(clusters)] if weights else []
        order = np.lexsort([*keys, levels[rows], runs])
        order = order[levels[rows[order]] >= 0]
        rows, runs = rows[order].astype(np.int32), runs[order]
        opens = (np.diff(runs, prepend=-1) != 0) | (np.diff(levels[rows], prepend=-1) != 0)
        edges = np.searchsorted(runs, np.arange(len(queues) + 1))
        made = cls.once(rows, edges, np.cumsum(opens, dtype=np.int32) - 1)
        if not weights:
            return made
        times = np.vstack([times for _, times in weights])
        return replace(made, clusters=keys[0][order].astype(np.int32), times=times)

    @classmethod
    def of_labels(cls, subsets: Sequence[Relabelled], classes: int) -> "WeightedRows":
        """One level, with a weighting for each class of each subset."""
        rows, places = np.unique(subsets[0].samples, return_inverse=True)
        cells, size = places * classes, len(rows) * classes
        times = np.empty((len(rows), len(subsets), classes), np.uint8)
        for index, each in enumerate(subsets):
            times[:, index] = np.bincount(cells + each.labels, minlength=size).reshape(-1, classes)
        return cls.each_alone(rows, times.reshape(len(rows), -1))

    @classmethod
    def each_alone(cls, rows: np.ndarray, times: np.ndarray) -> "WeightedRows":
        """One run and one level, in which each row is a cluster."""
        every = np.arange(len(rows), dtype=np.int32)
        return cls(rows, np.array([0, len(rows)]), 0 * every, every, times)

    @property
    def runs(self) -> np.ndarray:
        """Each row's run."""
        return np.arange(len(self.edges) - 1, dtype=np.int32).repeat(np.diff(self.edges))

    @property
    def is_weighted(self) -> bool:
        """Whether rows are taken as often as `times` says, or else once."""
        return self.times.size > 0

    @property
    def subsets(self) -> int:
        """How many subsets there are."""
        return (len(self.edges) - 1) * self.times.shape[1]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return 12 * len(self.rows) + self.times.nbytes + self.sizes.nbytes

    @cached_property
    def sizes(self) -> np.ndarray:
        """`level × weighting`: how many rows are taken."""
        if not self.is_weighted:
            return np.bincount(self.levels)[:, None]
        return self.totals(self.levels, self.clusters, np.ones(len(self.rows)))

    def totals(self, groups: np.ndarray, clusters: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`group × weighting`: the sums of some values, each taken as often as its cluster is."""
        from ncd.reduce.kernels.sums import weighted_totals

        totals = np.zeros((groups.max(initial=-1) + 1, self.times.shape[1]))
        weighted_totals(groups, clusters, values, self.times, totals)
        return totals

    def sums(
        self,
        readings: Readings,
        means: np.ndarray | None = None,
        columns: tuple[np.ndarray, ...] | None = None,
    ) -> WeightedSums:
        """Sum the readings of these rows by level, and under each of some sparse `columns`.

        Those are the starts, rows and weights of a matrix, the bounds of each column's slots, and
        some edges. A column has one slot, or one for the rows between each two edges. Rows that are
        taken once need their levels' `means`, about which single precision is enough.
        """
        from ncd.reduce.kernels.sums import TILE_ROWS, weighted_sums

        scale, sizes = readings.scale, self.sizes[..., None]
        origins = self._typical(readings) if means is None else means
        none = np.zeros(1, np.int64), self.rows[:0], np.zeros(0), np.zeros(1, np.int64), self.edges
        columns, shape = columns or none, (sizes.shape[1], len(scale))
        tile = np.zeros(TILE_ROWS * TILE, float if means is None else readings.flat.dtype)
        products, powers = np.zeros((columns[3][-1], *shape)), np.zeros((2, len(sizes), *shape))
        values, subsets = (
            (*readings[:3], with_slack(scale)),
            (self.levels, self.clusters, self.times),
        )
        weighted_sums(values, subsets, columns, with_slack(origins), tile, (products, powers))
        shifts = powers[0] / np.maximum(sizes, 1)
        squares = powers[1] - powers[0] * shifts
        squares *= squares > ROUNDING * powers[1]
        means = shifts + (origins * scale)[:, None]
        return WeightedSums(products, shifts, means, squares)

    def _typical(self, readings: Readings) -> np.ndarray:
        """`level × unit`: the median of five readings, from which the others are measured.

        A mean would not do. An outlier can take it so far from a subset that only rounding is left.
        """
        counts, units = np.bincount(self.levels)[:, None], len(readings.scale)
        if readings.marks.size:
            return np.zeros((len(counts), units))
        places = counts.cumsum(axis=0) - 1 - counts * np.arange(1, 10, 2) // 10
        some = readings.flat[readings.rows[places, None].astype(int) * units + np.arange(units)]
        return np.sort(some, axis=1)[:, 2].astype(float)


def _share_a_sort(subsets: Sequence[Picks], samples: int) -> bool:
    """Whether the queues overlap so much that to sort all samples once is less work."""
    apart = sum(sorting_needs(len(each.queue), len(each.counts)).effort for each in subsets)
    return sorting_needs(samples, sum(len(each.counts) for each in subsets)).effort < apart


def ranks_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of some runs: sizes 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)


def stretches(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """So many numbers from each start on: starts 0 and 7 with sizes 1 and 2 give 0, 7, 8."""
    return starts.repeat(sizes) + ranks_within(sizes)
