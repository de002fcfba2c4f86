"""`Cells`: samples grouped by independent unit and class, from which like subsets are drawn."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cells:
    """Each cell holds the samples that one unit has of one class. Cells are sorted by unit.

    Attributes:
        samples: The samples, cell after cell, each cell's in their own order.
        starts: Where each cell begins in `samples`.
    """

    samples: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, units: np.ndarray) -> "Cells":
        """Group samples, given each one's class and unit as numbers from 0."""
        keys = units.astype(np.int64) * (int(labels.max()) + 1) + labels
        samples = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[samples], prepend=-1))
        firsts = samples[starts]
        return cls(
            samples, starts, np.diff(starts, append=len(keys)), labels[firsts], units[firsts]
        )

    @property
    def unit_starts(self) -> np.ndarray:
        """The first cell of each unit."""
        return np.flatnonzero(np.diff(self.units, prepend=-1))

    def fix_a_concept(self, table: np.ndarray) -> bool:
        """Whether, for some concept of a `class × concept` table, no unit has both sides."""
        starts = self.unit_starts
        for column in table.T:
            present, absent = (
                np.logical_or.reduceat((column == side)[self.labels], starts) for side in (1, 0)
            )
            if present.any() and absent.any() and not (present & absent).any():
                return True
        return False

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
        starts = self.starts[cells] + random.integers(self.sizes[cells] - lengths + 1)
        steps = ranks_within(kept) * lengths.repeat(kept) // kept.repeat(kept)
        return self.samples[starts.repeat(kept) + steps]


def ranks_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of some runs: sizes 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)
