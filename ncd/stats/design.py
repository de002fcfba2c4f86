"""`Design`: a family's table and samples, and the subsets on which its concepts are comparable."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ncd.reduce.subsets import ranks_within
from ncd.stats import constants

# Whether clusters go with a concept is judged on this many cells, against this many random tables.
_JUDGED_CELLS, _JUDGED_TABLES = 20_000, 200


class Clusters(NamedTuple):
    """The samples that tests draw on, each with its cluster, which is its independent unit.

    Attributes:
        name: The column of `acts.samples` that the clusters come from.
        samples: Rows of `acts.samples`: all of them, or evenly spaced ones of each huge class.
        numbers: The cluster of each of those, as an index into `values`.
        values: The clusters, as the column spells them.
    """

    name: str
    samples: np.ndarray
    numbers: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Cells:
    """Each cell holds the samples that one cluster has of one class. They are sorted by cluster.

    Attributes:
        samples: The samples, cell after cell, each cell's in their own order.
        starts: Where each cell begins in `samples`.
        shuffled: Whether each cell's runs are in a random order already.
    """

    samples: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray
    clusters: np.ndarray
    shuffled: bool = False

    @classmethod
    def of(
        cls, labels: np.ndarray, clusters: np.ndarray, names: np.ndarray | None = None
    ) -> "Cells":
        """Group samples by their class and cluster, both numbered from 0. `names` number them."""
        order = np.argsort(
            clusters.astype(np.int64) * (int(labels.max()) + 1) + labels, kind="stable"
        )
        return cls._cut(order if names is None else names[order], labels[order], clusters[order])

    @classmethod
    def of_runs(cls, labels: np.ndarray, clusters: np.ndarray) -> "Cells":
        """Make a cell of each run of one class among a cluster's samples."""
        order = np.argsort(clusters, kind="stable")
        return cls._cut(order, labels[order], clusters[order])

    @classmethod
    def _cut(cls, samples: np.ndarray, labels: np.ndarray, clusters: np.ndarray) -> "Cells":
        starts = np.flatnonzero(
            np.r_[True, (labels[1:] != labels[:-1]) | (clusters[1:] != clusters[:-1])]
        )
        return cls(
            samples, starts, np.diff(starts, append=len(samples)), labels[starts], clusters[starts]
        )

    @property
    def cluster_starts(self) -> np.ndarray:
        """The first cell of each cluster."""
        return np.flatnonzero(np.diff(self.clusters, prepend=-1))

    def common_size(self) -> int:
        """The size that half of the cells reach in every class."""
        counts = np.bincount(self.labels)
        ordered = self.sizes[np.lexsort((self.sizes, self.labels))]
        return int(ordered[np.cumsum(counts) - counts + (counts - 1) // 2].min())

    def explained(self, table: np.ndarray) -> float:
        """The largest share of a concept's variance that the clusters explain, beyond chance."""
        best = 0.0
        for column in table.T:
            present, absent = (
                np.add.reduceat(self.sizes * (column == side)[self.labels], self.cluster_starts)
                for side in (1, 0)
            )
            sizes = present + absent
            if (
                present.any()
                and absent.any()
                and (freedom := sizes.sum() - np.count_nonzero(sizes))
            ):
                within = (present * absent / np.maximum(sizes, 1)).sum() / freedom
                best = max(best, 1 - within * sizes.sum() ** 2 / present.sum() / absent.sum())
        return best

    def by_class(self, priority: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells by class and then by their cluster's `priority`, and their ranks in class."""
        order = np.lexsort((priority[self.clusters], self.labels))
        return order, ranks_within(np.bincount(self.labels))

    def shared_first(self, random: np.random.Generator) -> np.ndarray:
        """A random priority of the clusters, in which those with the most classes come first."""
        classes = np.bincount(self.clusters)
        return random.random(len(classes)) - classes

    def sample_runs(
        self,
        cells: np.ndarray,
        lengths: np.ndarray,
        random: np.random.Generator,
        most: int | None = None,
    ) -> np.ndarray:
        """Consecutive samples from each of some cells, thinned evenly to at `most` so many.

        Neighbours are alike, so a cell cut down at random would be less noisy than a short one.
        """
        kept = lengths if most is None else np.minimum(lengths, most)
        starts = self.starts[cells]
        if not self.shuffled:
            starts = starts + random.integers(self.sizes[cells] - lengths + 1)
        steps = ranks_within(kept) * lengths.repeat(kept) // kept.repeat(kept)
        return self.samples[starts.repeat(kept) + steps]


@dataclass(frozen=True)
class Design:
    """What a null is told about one family of concepts. It never sees the activations.

    Attributes:
        table: `class × concept`: 1 for present, 0 for absent, NaN for not applicable.
        classes: The names of those classes.
        labels: Each sample's class, as a row of `table`.
        units: Each sample's independent unit, as a number.
        unit: What those units are, such as `"speaker"`.
        seed: The seed of the dissection.
    """

    table: np.ndarray
    classes: tuple[str, ...]
    labels: np.ndarray
    units: np.ndarray
    unit: str
    seed: int = 0

    @cached_property
    def cells(self) -> Cells:
        """The samples by unit and class, with each run of one label cut to a common length.

        The frames of one long vowel are more alike than as many frames of several short stops.
        """
        runs = Cells.of_runs(self.labels, self.units)
        means = np.bincount(runs.labels, runs.sizes) / np.bincount(runs.labels)
        cells = Cells.of(self.labels, self.units)
        if len(runs.sizes) == len(cells.sizes) or _alike(means):
            return cells
        random = np.random.default_rng(self.seed)
        order = random.permutation(len(runs.sizes))
        kept = runs.sample_runs(order, np.minimum(runs.sizes[order], runs.common_size()), random)
        return replace(Cells.of(self.labels[kept], self.units[kept], kept), shuffled=True)

    def equal_classes(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Random samples on which some classes (by default, all) can be exchanged.

        Each has as many units, with as many samples in them, since a small class is noisier than
        a large one. If the classes on one side of a concept tend to share units, and so their
        noise, each unit serves one class only, provided that there are enough.
        """
        cells, random = self.cells, np.random.default_rng(self.seed)
        classes = np.arange(len(self.table)) if classes is None else classes
        own = np.flatnonzero(np.isin(cells.labels, classes))
        units, samples = (np.bincount(cells.labels, w)[classes] for w in (None, cells.sizes))
        if _alike(units) and _alike(samples) and units.min() >= constants.LARGE_CLASS:
            found = np.sort(cells.sample_runs(own, cells.sizes[own], random))
        else:
            order, ranks = cells.by_class(cells.shared_first(random))
            chosen = order[np.isin(cells.labels[order], classes) & (ranks < units.min())]
            found = self._of_equal_sizes(chosen.reshape(len(classes), -1), random)
        leans = any(
            real > max(np.quantile(others, 0.98), constants.NEARLY_EQUAL * others.mean())
            for real, others in self._cluster_noise(found)
        )
        if leans and (apart := self._apart(classes, random)).size:
            return self._of_equal_sizes(apart, random)
        return found

    def clusters_go_with_concepts(self, samples: np.ndarray) -> bool:
        """Whether, on some samples, the clusters go with a real concept far beyond chance."""
        return any(
            real > constants.TAKING_SIDES * others.max()
            for real, others in self._cluster_noise(samples)
        )

    def _cluster_noise(self, samples: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """How much the clusters' own offsets would move each concept's score, and other splits'."""
        cells = Cells.of(self.labels[samples], self.units[samples])
        if len(cells.cluster_starts) == len(cells.clusters):
            return
        starts = cells.cluster_starts[cells.cluster_starts < _JUDGED_CELLS]
        classes, labels = np.unique(cells.labels, return_inverse=True)
        shares = (cells.sizes / np.bincount(labels, cells.sizes)[labels])[:_JUDGED_CELLS, None]
        orders = np.tile(np.arange(len(classes)), (_JUDGED_TABLES, 1))
        np.random.default_rng([self.seed, 1]).permuted(orders[1:], axis=1, out=orders[1:])
        for column in self.table[classes].T:
            weights = (column == 1) / (column == 1).sum() - (column == 0) / (column == 0).sum()
            terms = weights[orders.T][labels[:_JUDGED_CELLS]] * shares
            # Where the offsets cancel, a little of the samples' own noise keeps the ratio steady.
            noise = (np.add.reduceat(terms, starts) ** 2).sum(axis=0) + (terms**2).sum(axis=0) / 10
            if len(others := noise[~np.isclose(noise, noise[0], 1e-9, 0)]):
                yield noise[0], others

    def _of_equal_sizes(self, chosen: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The samples of `class × cell` cells, cut so that every class has the same sizes."""
        sizes = self.cells.sizes
        chosen = np.take_along_axis(chosen, np.argsort(sizes[chosen], 1, "stable"), axis=1)
        lengths = np.tile(sizes[chosen].min(axis=0), len(chosen))
        return np.sort(self.cells.sample_runs(chosen.ravel(), lengths, random))

    def _apart(self, classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """`class × cell` cells, no two of one unit. The rarest classes choose first."""
        cells = self.cells
        order = np.lexsort((random.random(len(cells.sizes)), -cells.sizes, cells.labels))
        offers = np.split(order, np.cumsum(np.bincount(cells.labels))[:-1])
        offers = sorted((offers[label] for label in classes), key=len)
        quota = min(len(offers[0]), len(cells.cluster_starts) // len(classes))
        while quota:
            free, chosen = np.ones(cells.clusters.max() + 1, bool), []
            for own in offers:
                chosen.append(own[free[cells.clusters[own]]][:quota])
                free[cells.clusters[chosen[-1]]] = False
            if min(map(len, chosen)) == quota:
                return np.array(chosen)
            quota = 3 * quota // 4
        return np.empty(0, int)


def _alike(sizes: np.ndarray) -> bool:
    return bool(sizes.max() <= constants.NEARLY_EQUAL * sizes.min())
