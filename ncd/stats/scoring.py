"""`Scoring`: a score and a table of class traits, which turn statistics into scores."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ncd.concepts import Concepts
from ncd.concepts.grid import two_sided
from ncd.core.errors import NcdError, listing
from ncd.core.names import unmatched
from ncd.core.plugins import declared
from ncd.core.specs import describe
from ncd.stats.detectors import Families
from ncd.stats.scores import Auroc, resolve_score
from ncd.stats.stack import Arrays, Dims, Narrowed, Stack

# Scores are made about this many at a time, so that they stay in the cache.
SCORES_AT_ONCE = 200_000
_CELLS_AT_ONCE = 1_000_000
# From here on, the test against chance spends its time in the matrix product.
_MANY_CLASSES = 40
# Each set of classes to which some concepts apply takes a walk through the sorted values.
_MOST_SCOPES = 12


class Traits(NamedTuple):
    """A concept table lined up with some classes. Concepts are sorted by family and name.

    Attributes:
        cells: `class × concept`, as 1, 0 or NaN.
    """

    classes: list[str]
    cells: np.ndarray
    families: Families

    @classmethod
    def of(cls, concepts: Concepts, classes: Iterable[Any]) -> "Traits":
        """Line a table up. Its own order of rows and columns changes nothing."""
        labels = list(map(str, classes))
        missing, _ = unmatched(labels, concepts.classes, ("the data", "the concept table"))
        if len(missing) == len(labels):
            raise NcdError(
                f"No class of the data ({listing(labels, 5)}) is in the concept table "
                f"({listing(concepts.classes, 5)}). If the labels are integers, pass their names "
                "as `classes` when you record, or rename them with `relabel`."
            )
        families, order = Families.sorting(concepts.names, concepts.families)
        rows = {name: row for row, name in enumerate(concepts.classes)}
        cells = np.vstack([concepts.matrix[:, order], np.full(len(order), np.nan)])
        return cls(labels, cells[[rows.get(label, -1) for label in labels]], families)

    def in_play(
        self, usable: np.ndarray, concepts: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The usable classes to which some concepts apply, by name; and those with both sides."""
        cells = self.cells[:, concepts]
        classes = np.flatnonzero(usable & ~np.isnan(cells).all(axis=1))
        classes = np.array(sorted(classes.tolist(), key=self.classes.__getitem__), int)
        return classes, np.flatnonzero(two_sided(cells[classes]))


class Scoring:
    """A score and a table. `dims` names the dimensions of each statistic that it may be given.

    Attributes:
        shares_sorts: Whether the score is AUROC, and resamples are quicker as `RankedParts`.
    """

    def __init__(self, method: Any, traits: Traits, dims: Dims) -> None:
        self.name, self.score, self.traits = describe(method), resolve_score(method), traits
        self._dims = {"counts": ("label",), **dims}
        self.many, self.summed = (declared(self.score, name) for name in ("many", "summed"))
        self._classes = traits.in_play(np.ones(len(traits.classes), bool))[0]
        self.shares_sorts = type(self.score) is Auroc and (
            len({each.tobytes() for each in np.isnan(traits.cells.T)}) <= _MOST_SCOPES
        )

    def scores(self, statistics: Arrays, usable: np.ndarray) -> np.ndarray:
        """`concept × neuron` scores on the `usable` classes; NaN where a side has none."""
        return self.of_subsets(Stack.single(statistics), usable)[0]

    def of_subsets(self, stack: Stack, usable: np.ndarray) -> np.ndarray:
        """The scores of some subsets of the same neurons, as `subset × concept × neuron`.

        `usable` has one row of classes for all, or one for each. One subset may have several.
        """
        usable = np.atleast_2d(usable)
        usable = usable[:1] if len(stack) > 1 and (usable == usable[0]).all() else usable
        classes = self._classes[usable[:, self._classes].any(axis=0)]
        return self.of_table(stack, classes, self.traits.cells[classes], usable[:, classes])

    def of_table(
        self, stack: Stack, classes: np.ndarray, table: np.ndarray, usable: Any = True
    ) -> np.ndarray:
        """The same for any table of some classes, of which `usable` marks each subset's."""
        usable = np.atleast_2d(usable & np.ones(len(classes), bool))
        sides = [side & usable[..., None] for side in (table == 1, table == 0)]
        scored = sides[0].any(axis=1) & sides[1].any(axis=1)
        count, neurons = max(len(stack), len(usable)), stack.arrays["dead"].shape[1]
        # A copy of many subsets' pairs of classes would take more memory than it saves time.
        has_pairs = any("other_label" in self._dims.get(name, ()) for name in stack.arrays)
        if self.many and count > 1 and scored.any() and not (has_pairs and len(stack) > 1):
            # A class that a subset lacks has no statistics, so one that it has stands in.
            lacks = ~usable & (len(stack) > 1)
            classes = np.where(lacks, classes[usable.argmax(axis=1), None], classes)
            narrowed = Narrowed(stack, self._dims, classes if lacks.any() else classes[:1])
            with np.errstate(divide="ignore", invalid="ignore"):
                result = self.call(self.many, narrowed, *(side.astype(float) for side in sides))
        else:
            result = np.empty((count, table.shape[1], neurons))
            for index, own in enumerate(result):
                subset, row = stack.some([index % len(stack)]), index % len(usable)
                if scored[row].any():
                    narrowed = Narrowed(subset, self._dims, classes[usable[row]], 0)
                    cells = table[usable[row]][:, scored[row]]
                    own[scored[row]] = self.call(self.score, narrowed, *_sides_of(cells))
        unscored = ~np.broadcast_to(scored, result.shape[:2])
        result[unscored] = 0
        if not np.isfinite(result).all():
            raise NcdError(
                f"The score {self.name} gives NaN or infinity. A score and the statistics "
                "that it reads must be finite for every class with enough samples."
            )
        result[unscored] = np.nan
        return result

    def sums_over(self, table: np.ndarray) -> bool:
        """Whether random versions of a table are scored from one value per class."""
        return bool(self.summed) and len(table) >= _MANY_CLASSES and not np.isnan(table).any()

    def of_random_tables(
        self, statistics: Arrays, classes: np.ndarray, table: np.ndarray
    ) -> Callable[[np.ndarray], Iterator[tuple[int, np.ndarray]]]:
        """What scores the tables `table[rows[draw]]` on some classes, given the `rows`.

        It yields a few draws at a time: the first of them, and `draw × concept × neuron` scores.
        Under AUROC, the statistics may be just the `standings` of those classes.
        """
        neurons, sides = len(statistics["dead"]), _sides_of(table)
        if self.sums_over(table):
            if self.shares_sorts and "standings" in statistics:
                values, power = statistics["standings"], 1
            else:
                values, power = self.summed(self.on(statistics, classes))
            score = _by_sums(values * ~statistics["dead"][:, None], power)
            sides = ((2 * table - 1).astype(np.float32),)
        elif self.many:
            score = partial(self.call, self.many, self.on(statistics, classes, ...))
        else:
            score = partial(self.call, self.score, self.on(statistics, classes))
        columns = min(SCORES_AT_ONCE // neurons, _CELLS_AT_ONCE // len(classes))
        step = max(1, columns // table.shape[1])

        def scored(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            for first in range(0, len(rows), step):
                own = rows[first : first + step].T
                scores = score(*(side[own].reshape(len(own), -1) for side in sides))
                yield first, scores.reshape(own.shape[1], -1, neurons)

        return scored

    def on(self, statistics: Arrays, classes: np.ndarray, axis: Any = 0) -> Arrays:
        """Statistics narrowed to some classes. See `Narrowed`."""
        return Narrowed(Stack.single(statistics), self._dims, classes, axis)

    def call(self, score: Any, statistics: Arrays, *sides: np.ndarray) -> np.ndarray:
        """Call the score. Return `(..., concept, neuron)`, with 0 for dead neurons."""
        dead = statistics["dead"]
        sides = tuple(np.array(side, ndmin=dead.ndim + 1, copy=None) for side in sides)
        try:
            values = np.asarray(score(statistics, *sides))
        except KeyError as error:
            raise NcdError(
                f"The score {self.name} reads {error}, which this profile lacks. "
                f"Profile with reducers={list(self.score.reducers)}, or use ncd.dissect."
            ) from error
        subsets = np.broadcast_shapes(dead.shape[:-1], sides[0].shape[:-2])
        if values.shape != (*subsets, dead.shape[-1], sides[0].shape[-1]):
            raise NcdError(f"The score {self.name} must return a neuron × concept array.")
        values = np.ascontiguousarray(values.mT, float)
        if dead.any():
            values.mT[np.broadcast_to(dead, (*subsets, dead.shape[-1]))] = 0
        return values


def _sides_of(cells: np.ndarray) -> tuple[np.ndarray, ...]:
    return (cells == 1).astype(float), (cells == 0).astype(float)


def _by_sums(values: np.ndarray, power: float) -> Callable[[np.ndarray], np.ndarray]:
    """What scores `class × concept` signs in single precision, which is twice as fast.

    The values are first rounded to whole steps, of which a neuron has 2**23 over all classes. Sums
    of those are exact in any order, so equal splits tie, and the real table is treated as the
    random ones are.
    """
    step = np.abs(values).sum(axis=1) / 2**23
    whole = np.rint(values.T / np.where(step > 0, step, np.inf)).astype(np.float32)

    def score(signs: np.ndarray) -> np.ndarray:
        pairs = (len(signs) ** 2 - signs.sum(axis=0).astype(float) ** 2) / 4
        scores = (signs.T @ whole) * step
        scores *= (pairs**-power / 2)[:, None]
        return scores

    return score
