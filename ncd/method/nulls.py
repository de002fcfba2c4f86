"""Nulls: the ways of making random concepts, against which the real ones are tested."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ncd.core import budget
from ncd.method.cells import Cells
from ncd.method.significance import LEVEL

# A class with this many units is large enough for its noise to hardly matter.
_LARGE_CLASS = 100
_NEARLY_EQUAL = 1.1
_ENOUGH_TABLES = 1000
# Dealing labels reduces the data again for each draw, so the draws share this many samples.
_DEALT_SAMPLES = 2**21
_FEWEST_DEALT = 2048
_FEWEST_DEALT_PER_CLASS = 8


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
    def _cells(self) -> Cells:
        return Cells.of(self.labels, self.units)

    def equal_classes(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Random samples in which some classes (by default, all) are equally large.

        Each has as many units, with as many samples in them. A null that exchanges classes needs
        that, as a small class is noisier than a large one.
        """
        cells, random = self._cells, np.random.default_rng(self.seed)
        classes = np.arange(len(self.table)) if classes is None else classes
        units, samples = np.bincount(cells.labels)[classes], np.bincount(self.labels)[classes]
        alike = all(each.max() <= _NEARLY_EQUAL * each.min() for each in (units, samples))
        if alike and units.min() >= _LARGE_CLASS:
            return np.flatnonzero(np.isin(self.labels, classes))
        order, ranks = cells.by_class(cells.shared_first(random))
        chosen = order[np.isin(cells.labels[order], classes) & (ranks < units.min())]
        chosen = chosen.reshape(len(classes), -1)
        chosen = np.take_along_axis(chosen, np.argsort(cells.sizes[chosen], 1, "stable"), axis=1)
        lengths = np.tile(cells.sizes[chosen].min(axis=0), len(classes))
        return np.sort(cells.stretches(chosen.ravel(), lengths, random))


@dataclass(frozen=True)
class Draws:
    """Random concepts, each of which deals the table's rows out anew. Draw 0 is the real one.

    Attributes:
        name: What is dealt to, for the column `null`.
        samples: The samples of the design on which all draws are scored.
        rows: `draw × class`: the row of the table that each class gets. Classes that have none of
            `samples` take no part. With `per_sample`, it is `draw × sample`, over `samples`.
        per_sample: Whether the rows are dealt to samples. That is slower.
        exact: Whether these are all possible draws, each once.
    """

    name: str
    samples: np.ndarray
    rows: np.ndarray
    per_sample: bool = False
    exact: bool = False

    def smallest_p(self, table: np.ndarray) -> float:
        """The share of draws that split the data just as the real concepts do."""
        draws, takers = self.rows.shape
        weights = np.random.default_rng(0).integers(2**30, size=takers).astype(float)
        cells = (self.rows + len(table) * np.arange(draws)[:, None]).ravel()
        sums = np.bincount(cells, np.tile(weights, draws), draws * len(table)).reshape(draws, -1)
        # A split and its complement give sums of opposite sign, and the same detectors.
        splits = np.sort(np.abs(sums @ np.nan_to_num(2 * table - 1)), axis=1)
        return float((splits == splits[0]).all(axis=1).mean())


Null = Callable[[Design, int, np.random.Generator], Draws]


def permute_classes(design: Design, draws: int, random: np.random.Generator) -> Draws:
    """Deal the table's rows out to other classes: would any split of the classes do as well?"""
    classes = _tested_classes(design)
    examples, kinds = _kinds(design.table[classes])
    if exact := _log_arrangements(kinds) < math.log(draws + 1.5):
        others = [each for each in _arrangements(kinds.tolist()) if each != kinds.tolist()]
        orders = np.vstack([np.arange(len(kinds)), *examples[np.array(others, int)]])
    else:
        orders = np.tile(np.arange(len(kinds), dtype=np.int16), (draws + 1, 1))
        random.permuted(orders[1:], axis=1, out=orders[1:])
    rows = np.tile(np.arange(len(design.table), dtype=np.int16), (len(orders), 1))
    rows[:, classes] = classes[orders]
    return Draws("classes", design.equal_classes(classes), rows, exact=exact)


def permute_units(design: Design, draws: int, random: np.random.Generator) -> Draws:
    """Deal the labels out to other units: would sampling noise do as well?

    A unit's samples of one class stay together. Units that have as many classes exchange them,
    in a random order. Rare classes stay rare.
    """
    cells = design._cells
    quota = max(_DEALT_SAMPLES // (draws + 1), _FEWEST_DEALT) // len(design.table)
    quota = max(quota, _FEWEST_DEALT_PER_CLASS)
    order, ranks = cells.by_class(cells.shared_first(random))
    per_class = np.split(cells.sizes[order], np.flatnonzero(ranks == 0)[1:])
    # Short cells are noisier, so all are cut to a length that most cells of every class reach.
    length = min(int(np.quantile(sizes, 0.25, method="lower")) for sizes in per_class)
    chosen = np.sort(order[ranks < quota])
    lengths = np.minimum(cells.sizes[chosen], length)
    most = max(quota // max(map(len, per_class)), 1)
    samples = cells.stretches(chosen, lengths, random, most)
    budget.require(24 * draws * len(samples), f"Dealing labels {draws:,} times", "use fewer draws")

    rows = np.tile(cells.labels[chosen].astype(np.int16), (draws + 1, 1))
    classes_of_unit = np.bincount(cells.units[chosen])[cells.units[chosen]]
    for count in np.unique(classes_of_unit):
        own = np.flatnonzero(classes_of_unit == count)
        labels = rows[0, own].reshape(-1, count)
        givers = random.permuted(np.tile(np.arange(len(labels)), (draws, 1)), axis=1)
        dealt = labels[givers] if count == 1 else random.permuted(labels[givers], axis=2)
        rows[1:, own] = dealt.reshape(draws, -1)
    return Draws(design.unit, samples, rows.repeat(np.minimum(lengths, most), 1), per_sample=True)


def default_null(design: Design, draws: int, random: np.random.Generator) -> Draws:
    """Permute the classes, unless that could not reach p ≤ 0.05, or would split up units."""
    cells = design._cells
    if len(cells.unit_starts) == len(cells.units) or not cells.fix_a_concept(design.table):
        found = permute_classes(design, draws, random)
        # The choice must not hang on the luck of a few draws.
        ample = found.exact or len(found.rows) >= _ENOUGH_TABLES
        tried = found if ample else permute_classes(design, _ENOUGH_TABLES - 1, random)
        if tried.smallest_p(design.table) <= LEVEL:
            return found
    return permute_units(design, draws, random)


def _tested_classes(design: Design) -> np.ndarray:
    """All classes, less a few rare ones that would make the others be cut down far more."""
    sizes = np.bincount(design._cells.labels)
    order = np.argsort(sizes, kind="stable")
    sides = np.hstack([design.table == 1, design.table == 0])[order]
    within_a_third = (3 * np.cumsum(sides, axis=0) <= sides.sum(axis=0)).all(axis=1)
    most = min(int(within_a_third.sum()), len(order) // 4)
    _, kinds = _kinds(design.table[order])
    while most and _log_arrangements(kinds[most:]) < math.log(_ENOUGH_TABLES):
        most -= 1
    return np.flatnonzero(sizes >= min(_LARGE_CLASS, sizes[order[most]] / 2))


def _kinds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind, and each row's kind."""
    signs = np.nan_to_num(2 * table - 1)
    _, examples, kinds = np.unique(signs, axis=0, return_index=True, return_inverse=True)
    return examples, kinds.ravel()


def _log_arrangements(kinds: np.ndarray) -> float:
    return math.lgamma(len(kinds) + 1) - sum(math.lgamma(n + 1) for n in np.bincount(kinds))


def _arrangements(kinds: list[int]) -> Iterator[list[int]]:
    """Every distinct order of a list with repeats, by the next-permutation rule."""
    order = sorted(kinds)
    while True:
        yield list(order)
        rise = next((i for i in range(len(order) - 2, -1, -1) if order[i] < order[i + 1]), None)
        if rise is None:
            return
        swap = max(i for i in range(rise + 1, len(order)) if order[i] > order[rise])
        order[rise], order[swap] = order[swap], order[rise]
        order[rise + 1 :] = reversed(order[rise + 1 :])
