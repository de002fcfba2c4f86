"""Nulls: the ways of making random concepts, against which the real ones are tested."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ncd.core import budget
from ncd.stats.design import LARGE_CLASS, Design
from ncd.stats.significance import LEVEL

_FEWEST_TABLES, _ENOUGH_TABLES = 30, 1000
# Dealing labels reduces the data again for each draw, so the draws share this many samples.
_DEALT_SAMPLES = 2**21
_FEWEST_DEALT = 2048
_FEWEST_DEALT_PER_CLASS = 8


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

    def smallest_p(self, table: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of draws that split the data as the real ones do: all concepts, and each."""
        weights = np.random.default_rng(0).integers(2**30, size=self.rows.shape[1]).astype(float)
        sums = np.array([np.bincount(rows, weights, len(table)) for rows in self.rows])
        # A split and its complement give sums of opposite sign, and the same detectors.
        splits = np.abs(sums @ signs(table))
        together = np.sort(splits, axis=1)
        return float((together == together[0]).all(axis=1).mean()), (splits == splits[0]).mean(
            axis=0
        )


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
    cells = design.cells
    quota = max(_DEALT_SAMPLES // (draws + 1), _FEWEST_DEALT) // len(design.table)
    quota = max(quota, _FEWEST_DEALT_PER_CLASS)
    order, ranks = cells.by_class(cells.shared_first(random))
    chosen = np.sort(order[ranks < quota])
    _, firsts, unit, classes = np.unique(cells.units[chosen], True, True, True)
    # Short cells are noisier, so no class may have mostly shorter ones than another. The cells of
    # one unit must be equal, or its offset would count for more on one side.
    lengths = np.minimum(
        np.minimum.reduceat(cells.sizes[chosen], firsts)[unit], cells.common_size()
    )
    most = max(quota // (ranks.max() + 1), 1)
    samples = cells.stretches(chosen, lengths, random, most)
    budget.require(24 * draws * len(samples), f"Dealing labels {draws:,} times", "use fewer draws")

    rows = np.tile(cells.labels[chosen].astype(np.int16), (draws + 1, 1))
    for count in np.unique(classes):
        own = np.flatnonzero(classes[unit] == count)
        labels = rows[0, own].reshape(-1, count)
        givers = random.permuted(np.tile(np.arange(len(labels)), (draws, 1)), axis=1)
        dealt = labels[givers] if count == 1 else random.permuted(labels[givers], axis=2)
        rows[1:, own] = dealt.reshape(draws, -1)
    return Draws(design.unit, samples, rows.repeat(np.minimum(lengths, most), 1), per_sample=True)


def default_null(
    design: Design, draws: int, random: np.random.Generator, families: int = 1
) -> Draws:
    """Permute the classes, unless that could not reach p ≤ 0.05 among so many families, or too
    few units have taken sides."""
    found = permute_classes(design, draws, random)
    # The choice must not hang on the luck of a few draws.
    ample = found.exact or len(found.rows) >= _ENOUGH_TABLES
    tried = found if ample else permute_classes(design, _ENOUGH_TABLES - 1, random)
    repeats = tried.smallest_p(design.table)[0] - (0 if tried.exact else 1 / len(tried.rows))
    if repeats * families <= LEVEL and not design.units_take_sides(found.samples):
        return found
    return permute_units(design, draws, random)


def signs(table: np.ndarray) -> np.ndarray:
    """A table as 1 for present, -1 for absent and 0 for not applicable."""
    return np.nan_to_num(2 * table - 1)


def _tested_classes(design: Design) -> np.ndarray:
    """All classes, less a few rare ones that would make the others be cut down far more."""
    sizes = np.bincount(design.cells.labels)
    order = np.argsort(sizes, kind="stable")
    sides = np.hstack([design.table == 1, design.table == 0])[order]
    within_a_third = (3 * np.cumsum(sides, axis=0) <= sides.sum(axis=0)).all(axis=1)
    most = min(int(within_a_third.sum()), len(order) // 4)
    _, kinds = _kinds(design.table[order])
    fewest = np.clip(
        _log_arrangements(kinds) - math.log(5), *np.log([_FEWEST_TABLES, _ENOUGH_TABLES])
    )
    while most and _log_arrangements(kinds[most:]) < fewest:
        most -= 1
    return np.flatnonzero(sizes >= min(LARGE_CLASS, sizes[order[most]] / 2))


def _kinds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind, and each row's kind."""
    _, examples, kinds = np.unique(signs(table), axis=0, return_index=True, return_inverse=True)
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
