"""`Design`: a family's table and samples, and the subsets on which its concepts are comparable."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ncd.reduce.subsets import ranks_within
from ncd.stats import constants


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

    def common_size(self) -> int:
        """The size that half of the cells reach in every class."""
        counts = np.bincount(self.labels)
        ordered = self.sizes[np.lexsort((self.sizes, self.labels))]
        return int(ordered[np.cumsum(counts) - counts + (counts - 1) // 2].min())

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
        a large one.
        """
        cells, random = self.cells, np.random.default_rng(self.seed)
        classes = np.arange(len(self.table)) if classes is None else classes
        own = np.flatnonzero(np.isin(cells.labels, classes))
        units, samples = (np.bincount(cells.labels, w)[classes] for w in (None, cells.sizes))
        if _alike(units) and _alike(samples) and units.min() >= constants.LARGE_CLASS:
            return np.sort(cells.sample_runs(own, cells.sizes[own], random))
        order, ranks = cells.by_class(cells.shared_first(random))
        chosen = order[np.isin(cells.labels[order], classes) & (ranks < units.min())]
        return self._of_equal_sizes(chosen.reshape(len(classes), -1), random)

    def _of_equal_sizes(self, chosen: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The samples of `class × cell` cells, cut so that every class has the same sizes."""
        sizes = self.cells.sizes
        chosen = np.take_along_axis(chosen, np.argsort(sizes[chosen], 1, "stable"), axis=1)
        lengths = np.tile(sizes[chosen].min(axis=0), len(chosen))
        return np.sort(self.cells.sample_runs(chosen.ravel(), lengths, random))


def _alike(sizes: np.ndarray) -> bool:
    return bool(sizes.max() <= constants.NEARLY_EQUAL * sizes.min())
