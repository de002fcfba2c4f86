"""`Design`: a family's table and samples, and the subsets on which its concepts are comparable."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ncd.stats.cells import Cells

# A class with this many units is large enough for its noise to hardly matter.
LARGE_CLASS = 100
_NEARLY_EQUAL, _FAR = 1.1, 1.25
# Whether units take sides is judged on this many cells, against this many random tables.
_JUDGED_CELLS, _JUDGED_TABLES = 20_000, 200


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
        kept = runs.stretches(order, np.minimum(runs.sizes[order], runs.common_size()), random)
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
        if _alike(units) and _alike(samples) and units.min() >= LARGE_CLASS:
            found = np.sort(cells.stretches(own, cells.sizes[own], random))
        else:
            order, ranks = cells.by_class(cells.shared_first(random))
            chosen = order[np.isin(cells.labels[order], classes) & (ranks < units.min())]
            found = self._of_equal_sizes(chosen.reshape(len(classes), -1), random)
        leans = any(
            real > max(np.quantile(others, 0.98), _NEARLY_EQUAL * others.mean())
            for real, others in self._unit_noise(found)
        )
        if leans and (apart := self._apart(classes, random)).size:
            return self._of_equal_sizes(apart, random)
        return found

    def units_take_sides(self, samples: np.ndarray) -> bool:
        """Whether, on some samples, the units go with a real concept far beyond chance."""
        return any(real > _FAR * others.max() for real, others in self._unit_noise(samples))

    def _unit_noise(self, samples: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """How much the units' own offsets would move each concept's score, and other splits'."""
        cells = Cells.of(self.labels[samples], self.units[samples])
        if len(cells.unit_starts) == len(cells.units):
            return
        starts = cells.unit_starts[cells.unit_starts < _JUDGED_CELLS]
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
        return np.sort(self.cells.stretches(chosen.ravel(), lengths, random))

    def _apart(self, classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """`class × cell` cells, no two of one unit. The rarest classes choose first."""
        cells = self.cells
        order = np.lexsort((random.random(len(cells.sizes)), -cells.sizes, cells.labels))
        offers = np.split(order, np.cumsum(np.bincount(cells.labels))[:-1])
        offers = sorted((offers[label] for label in classes), key=len)
        quota = min(len(offers[0]), len(cells.unit_starts) // len(classes))
        while quota:
            free, chosen = np.ones(cells.units.max() + 1, bool), []
            for own in offers:
                chosen.append(own[free[cells.units[own]]][:quota])
                free[cells.units[chosen[-1]]] = False
            if min(map(len, chosen)) == quota:
                return np.array(chosen)
            quota = 3 * quota // 4
        return np.empty(0, int)


def _alike(sizes: np.ndarray) -> bool:
    return bool(sizes.max() <= _NEARLY_EQUAL * sizes.min())
