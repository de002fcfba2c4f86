"""`Scoring`: a score and a table of class traits, which turn statistics into scores."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ncd.concepts import Concepts
from ncd.concepts.grid import two_sided
from ncd.core.errors import NcdError, listing
from ncd.core.names import unmatched
from ncd.core.specs import describe
from ncd.method.detectors import Families
from ncd.method.scores import Arrays, resolve_score
from ncd.reduce.block import CLASS_DIMS

# Scores are made about this many at a time, so that they stay in the cache.
SCORES_AT_ONCE = 200_000
_CELLS_AT_ONCE = 1_000_000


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
    """A score and a table. `dims` names the dimensions of each statistic that it may be given."""

    def __init__(self, method: Any, traits: Traits, dims: Mapping[Any, Sequence[Any]]) -> None:
        self.name, self.score, self.traits = describe(method), resolve_score(method), traits
        self._dims = {"counts": ("label",), **dims}
        self._many, self._reads_counts = getattr(self.score, "many", self.score), False
        self._in_play: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def scores(self, statistics: Arrays, usable: np.ndarray) -> np.ndarray:
        """`concept × neuron` scores on the `usable` classes; NaN where a side has none."""
        return self.of_subsets([statistics], usable)[0]

    def of_subsets(self, statistics: Sequence[Arrays], usable: np.ndarray) -> np.ndarray:
        """The scores of some subsets of the same neurons, as `subset × concept × neuron`."""
        if (in_play := self._in_play.get(key := usable.tobytes())) is None:
            in_play = self.traits.in_play(usable)
            self._in_play = {key: in_play}
        classes, scored = in_play
        shape = (len(statistics), self.traits.cells.shape[1], len(statistics[0]["dead"]))
        result = np.full(shape, np.nan)
        if len(scored):
            table = self.traits.cells[np.ix_(classes, scored)]
            result[:, scored] = values = self.of_table(statistics, classes, table)
            if not np.isfinite(values).all():
                raise NcdError(
                    f"The score {self.name} gives NaN or infinity. A score and the statistics "
                    "that it reads must be finite for every class with enough samples."
                )
        return result

    def of_table(
        self, statistics: Sequence[Arrays], classes: np.ndarray, table: np.ndarray
    ) -> np.ndarray:
        """Score some subsets for one table of some classes, as `subset × concept × neuron`."""
        sides, alike = _sides_of(table), defaultdict(list)
        result = np.empty((len(statistics), table.shape[1], len(statistics[0]["dead"])))

        def score(own: list[int]) -> None:
            joined = _Narrowed([statistics[index] for index in own], self._dims, classes)
            values = self.call(self._many if len(own) > 1 else self.score, joined, *sides)
            self._reads_counts = self._reads_counts or joined.has_given("counts")
            result[own] = values.reshape(len(values), len(own), -1).swapaxes(0, 1)

        # A score treats neurons apart, so subsets can share one call, unless it reads their counts.
        if not self._reads_counts:
            score(list(range(len(statistics))))
        if self._reads_counts:
            for index, each in enumerate(statistics):
                alike[each["counts"].tobytes()].append(index)
            for own in alike.values():
                score(own)
        return result

    def of_random_tables(
        self, statistics: Arrays, classes: np.ndarray, table: np.ndarray, rows: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Score the tables `table[rows[draw]]` on some classes, a few draws at a time.

        Yields the first of those draws, and `draw × concept × neuron` scores.
        """
        narrowed, neurons = self.on(statistics, classes), len(statistics["dead"])
        columns = min(SCORES_AT_ONCE // neurons, _CELLS_AT_ONCE // len(classes))
        step, sides = max(1, columns // table.shape[1]), _sides_of(table)
        for first in range(0, len(rows), step):
            own = rows[first : first + step].T
            scores = self.call(
                self._many, narrowed, *(side[own].reshape(len(own), -1) for side in sides)
            )
            yield first, scores.reshape(own.shape[1], -1, neurons)

    def on(self, statistics: Arrays, classes: np.ndarray) -> Arrays:
        """Statistics narrowed to some classes, each when it is first read."""
        return _Narrowed([statistics], self._dims, classes)

    def call(self, score: Any, statistics: Arrays, *sides: np.ndarray) -> np.ndarray:
        """Call the score. Return `concept × neuron`, with 0 for dead neurons."""
        try:
            values = np.ascontiguousarray(np.transpose(score(statistics, *sides)), float)
        except KeyError as error:
            raise NcdError(
                f"The score {self.name} reads {error}, which this profile lacks. "
                f"Profile with reducers={list(self.score.reducers)}, or use ncd.dissect."
            ) from error
        dead = statistics["dead"]
        if values.shape != (sides[0].shape[1], len(dead)):
            raise NcdError(f"The score {self.name} must return a neuron × concept array.")
        if dead.any():
            values[:, dead] = 0
        return values


def _sides_of(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (cells == 1).astype(float), (cells == 0).astype(float)


class _Narrowed(Mapping[str, np.ndarray]):
    """Some subsets' statistics on some classes, with their neurons end to end."""

    def __init__(
        self, subsets: list[Arrays], dims: Mapping[Any, Sequence[Any]], classes: np.ndarray
    ):
        self._subsets, self._dims, self._classes = subsets, dims, classes
        self._narrowed: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._narrowed:
            array = self._subsets[0][name]
            if len(self._subsets) > 1 and name != "counts":
                array = np.concatenate([each[name] for each in self._subsets])
            for axis, dim in enumerate(self._dims.get(name, ())):
                if dim in CLASS_DIMS:
                    array = array[(slice(None),) * axis + (self._classes,)]
            self._narrowed[name] = array
        return self._narrowed[name]

    def has_given(self, name: str) -> bool:
        """Whether a statistic has been read."""
        return name in self._narrowed

    def __iter__(self) -> Iterator[str]:
        return iter(self._subsets[0])

    def __len__(self) -> int:
        return len(self._subsets[0])
