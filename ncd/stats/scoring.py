"""`Scoring`: a score and a table of class traits, which turn per-class statistics into scores."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any, Self

import numpy as np

from ncd.core.errors import NcdError
from ncd.core.plugins import declared
from ncd.core.specs import describe
from ncd.reduce.block import CLASS_DIMS
from ncd.stats.scores import Arrays, resolve_score
from ncd.stats.targets import Traits

# Scores are made about this many at a time, so that they stay in the cache.
SCORES_AT_ONCE = 200_000
_CELLS_AT_ONCE = 1_000_000
# From here on, the test against chance spends its time in the matrix product.
_MANY_CLASSES = 40

Dims = Mapping[Hashable, Sequence[Hashable]]
# Given the rows of a table that the draws get from one on, yields runs of them with their first.
TableScores = Callable[[np.ndarray, int], Iterator[tuple[int, np.ndarray]]]


@dataclass(frozen=True)
class SubsetStatistics:
    """The statistics of some subsets of the samples, for the same neurons.

    Attributes:
        arrays: Each statistic, as `reduced subset × neuron × ...`.
        sources: `subset × 1`: each subset's row in those arrays. Or `subset × class`: the row for
            each of its classes, so that a class which subsets have in common is reduced only once.
        usable: `subset × class`: the classes on which each is scored.
        scores: `subset × concept × neuron`, if they are known already.
    """

    arrays: Arrays
    sources: np.ndarray
    usable: np.ndarray
    scores: np.ndarray | None = None

    @classmethod
    def single(cls, statistics: Arrays, usable: np.ndarray) -> Self:
        """The statistics of one subset."""
        arrays = {name: array[None] for name, array in statistics.items()}
        return cls(arrays, np.zeros((1, 1), int), usable[None])

    def __len__(self) -> int:
        return len(self.usable)

    def some(self, subsets: slice | np.ndarray) -> Self:
        """Some of the subsets."""
        first, last = (sources := self.sources[subsets]).min(), sources.max()
        arrays = {name: array[first : last + 1] for name, array in self.arrays.items()}
        scores = None if self.scores is None else self.scores[subsets]
        return type(self)(arrays, sources - first, self.usable[subsets], scores)

    def of_neurons(self, neurons: slice) -> Self:
        """A run of the neurons."""
        arrays = {k: v if k == "counts" else v[:, neurons] for k, v in self.arrays.items()}
        scores = None if self.scores is None else self.scores[..., neurons]
        return replace(self, arrays=arrays, scores=scores)

    def take(self, name: str, dims: Sequence[Hashable], classes: np.ndarray) -> np.ndarray:
        """A statistic of each subset. Its `dims` of classes get `classes`, a row per subset."""
        array, sources = self.arrays[name], self.sources
        axes = [axis for axis, dim in enumerate(dims) if dim in CLASS_DIMS]
        if axes and sources.shape[1] > 1:
            sources = sources[np.arange(len(sources))[:, None], classes]
        if axes and axes[0] < 2:
            # Each class's run of neurons is copied whole, which is how the kernels lay them out.
            first = axes.pop(0) + 1
            taken = array.swapaxes(1, first)[sources, classes].swapaxes(1, first)
        else:
            taken = array[sources[:, 0]]
        for axis in axes:
            rows = np.broadcast_to(classes, (len(taken), classes.shape[1]))
            each = [one.take(own, axis) for one, own in zip(taken, rows, strict=True)]
            taken = np.array(each) if len(each) > 1 else each[0][None]
        return taken


class Narrowed(Mapping[str, np.ndarray]):
    """What a score is given: statistics on some classes, each made when it is first read.

    With `axis=0`, those of the first subset come without the axis of subsets.
    """

    def __init__(
        self, subsets: SubsetStatistics, dims: Dims, classes: np.ndarray, axis: int | EllipsisType
    ) -> None:
        self._subsets, self._dims, self._classes = subsets, dims, np.atleast_2d(classes)
        self._axis, self._made = axis, dict[str, np.ndarray]()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._made:
            taken = self._subsets.take(name, self._dims.get(name, ()), self._classes)
            self._made[name] = taken[self._axis]
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._subsets.arrays)

    def __len__(self) -> int:
        return len(self._subsets.arrays)


class Scoring:
    """A score and a table. `dims` names the dimensions of each statistic that it may be given."""

    def __init__(self, method: object, traits: Traits, dims: Dims) -> None:
        self.name, self.score, self.traits = describe(method), resolve_score(method), traits
        self.dims: Dims = {"counts": ("label",), **dims}
        self.many, self.summed = (declared(self.score, name) for name in ("many", "summed"))
        self._classes = traits.in_play(np.ones(len(traits.classes), bool))[0]

    def scores(self, subsets: SubsetStatistics) -> np.ndarray:
        """`subset × concept × neuron`, with NaN where a side has no class.

        The statistics of one subset may come with many rows of usable classes.
        """
        if subsets.scores is not None:
            return subsets.scores
        usable, sources = subsets.usable, len(subsets.sources)
        count, neurons = len(usable), subsets.arrays["dead"].shape[1]
        classes = self._classes[usable[:, self._classes].any(axis=0)]
        table = self.traits.table[classes]
        usable = usable[: 1 if sources > 1 and (usable == usable[0]).all() else None, classes]
        sides = [side & usable[..., None] for side in (table == 1, table == 0)]
        scored = sides[0].any(axis=1) & sides[1].any(axis=1)
        # A copy of many subsets' pairs of classes would take more memory than it saves time.
        has_pairs = any("other_label" in self.dims.get(name, ()) for name in subsets.arrays)
        if self.many and count > 1 and scored.any() and not (has_pairs and sources > 1):
            # A class that a subset lacks has no statistics, so one that it has stands in.
            lacks = ~usable & (sources > 1)
            classes = np.where(lacks, classes[usable.argmax(axis=1), None], classes)
            narrowed = Narrowed(subsets, self.dims, classes if lacks.any() else classes[:1], ...)
            with np.errstate(divide="ignore", invalid="ignore"):
                result = self.call(self.many, narrowed, *(side.astype(float) for side in sides))
        else:
            result = np.empty((count, table.shape[1], neurons))
            for index, own in enumerate(result):
                subset, row = subsets.some(np.array([index % sources])), index % len(usable)
                if scored[row].any():
                    narrowed = Narrowed(subset, self.dims, classes[usable[row]], 0)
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
        self, subset: SubsetStatistics, classes: np.ndarray, table: np.ndarray
    ) -> TableScores:
        """What scores the tables `table[rows[draw]]` on some classes of one subset.

        Where it `sums_over` the table, AUROC needs no more than each class's `mean_ranks`.
        """
        dead, sides = subset.arrays["dead"][0], _sides_of(table)
        narrowed = partial(Narrowed, subset, self.dims, classes)
        if self.sums_over(table):
            ranks = subset.arrays.get("mean_ranks")
            values, power = self.summed(narrowed(0)) if ranks is None else (ranks[0][:, classes], 1)
            score = _by_sums(values * ~dead[:, None], power)
            sides = ((2 * table - 1).astype(np.float32),)
        else:
            score = partial(self.call, self.many or self.score, narrowed(... if self.many else 0))
        columns = min(SCORES_AT_ONCE // len(dead), _CELLS_AT_ONCE // len(classes))
        step = max(1, columns // table.shape[1])

        def scored(rows: np.ndarray, start: int) -> Iterator[tuple[int, np.ndarray]]:
            for first in range(0, len(rows), step):
                own = rows[first : first + step].T
                scores = score(*(side[own].reshape(len(own), -1) for side in sides))
                yield start + first, scores.reshape(own.shape[1], -1, len(dead))

        return scored

    def call(self, score: Callable[..., Any], statistics: Arrays, *sides: np.ndarray) -> np.ndarray:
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
