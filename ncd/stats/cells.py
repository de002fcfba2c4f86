"""`Cells`: samples grouped by independent unit and class, from which like subsets are drawn."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cells:
    """Each cell holds the samples that one unit has of one class. Cells are sorted by unit.

    Attributes:
        samples: The samples, cell after cell, each cell's in their own order.
        starts: Where each cell begins in `samples`.
        shuffled: Whether each cell's runs are in a random order already.
    """

    samples: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray
    units: np.ndarray
    shuffled: bool = False

    @classmethod
    def of(cls, labels: np.ndarray, units: np.ndarray, names: np.ndarray | None = None) -> "Cells":
        """Group samples by their class and unit, both numbered from 0. `names` number them."""
        order = np.argsort(units.astype(np.int64) * (int(labels.max()) + 1) + labels, kind="stable")
        return cls._cut(order if names is None else names[order], labels[order], units[order])

    @classmethod
    def of_runs(cls, labels: np.ndarray, units: np.ndarray) -> "Cells":
        """Make a cell of each run of one class among a unit's samples."""
        order = np.argsort(units, kind="stable")
        return cls._cut(order, labels[order], units[order])

    @classmethod
    def _cut(cls, samples: np.ndarray, labels: np.ndarray, units: np.ndarray) -> "Cells":
        starts = np.flatnonzero(
            np.r_[True, (labels[1:] != labels[:-1]) | (units[1:] != units[:-1])]
        )
        return cls(
            samples, starts, np.diff(starts, append=len(samples)), labels[starts], units[starts]
        )

    @property
    def unit_starts(self) -> np.ndarray:
        """The first cell of each unit."""
        return np.flatnonzero(np.diff(self.units, prepend=-1))

    def common_size(self) -> int:
        """The size that half of the cells reach in every class."""
        counts = np.bincount(self.labels)
        ordered = self.sizes[np.lexsort((self.sizes, self.labels))]
        return int(ordered[np.cumsum(counts) - counts + (counts - 1) // 2].min())

    def explained(self, table: np.ndarray) -> float:
        """The largest share of a concept's variance that the units explain, beyond chance."""
        best = 0.0
        for column in table.T:
            present, absent = (
                np.add.reduceat(self.sizes * (column == side)[self.labels], self.unit_starts)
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
        """The cells by class and then by their unit's `priority`, and each one's rank in class."""
        order = np.lexsort((priority[self.units], self.labels))
        return order, ranks_within(np.bincount(self.labels))

    def shared_first(self, random: np.random.Generator) -> np.ndarray:
        """A random priority of the units, in which those that have the most classes come first."""
        classes = np.bincount(self.units)
        return random.random(len(classes)) - classes

    def stretches(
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


def ranks_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of some runs: sizes 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)
