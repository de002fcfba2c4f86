"""Random concepts: a family's table with its rows dealt out to other classes."""

import math
import zlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ncd.analysis.scores import OnClasses, Scoring

_NEURONS = 1024
_COLUMNS = 192


class RandomTables:
    """The tables that one family is tested against. Table 0 is the real one.

    Attributes:
        exact: Whether these are all the distinct tables, each once, or a random sample.
        concepts: The family's run of concepts.
        scored: Which of those have a class on both sides.
    """

    def __init__(self, scoring: Scoring, family: str, permutations: int, seed: int) -> None:
        self.scoring, self.concepts = scoring, scoring.families[family]
        sides = scoring.sides(scoring.usable, self.concepts)
        self.classes, self.scored, self._present, self._absent = sides
        _, examples, kinds = np.unique(
            self._present - self._absent, axis=0, return_index=True, return_inverse=True
        )
        kinds = kinds.ravel()
        logarithm = math.lgamma(len(kinds) + 1) - sum(
            math.lgamma(n + 1) for n in np.bincount(kinds)
        )
        self.exact = logarithm < math.log(permutations + 1.5)
        if self.exact:
            others = [each for each in _arrangements(kinds.tolist()) if each != kinds.tolist()]
            self._rows = examples[np.array([kinds.tolist(), *others], int)]
        else:
            # A family's draws do not depend on which other families the table has.
            random = np.random.default_rng([seed, zlib.crc32(family.encode())])
            self._rows = np.tile(np.arange(len(kinds), dtype=np.int16), (permutations + 1, 1))
            random.permuted(self._rows[1:], axis=1, out=self._rows[1:])

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def smallest_p(self) -> float:
        """The share of tables that split the classes just as the real one does."""
        cells = (self._present - self._absent).astype(np.int64)
        weights = np.random.default_rng(0).integers(2**40, size=len(cells))
        # A split and its complement give sums of opposite sign, and the same detectors.
        splits = np.sort([np.abs(cells[self._rows, c] @ weights) for c in range(cells.shape[1])], 0)
        return float((splits == splits[:, :1]).all(axis=0).mean()) if len(splits) else 1.0

    def by_concept(self, neurons: slice, thresholds: float | np.ndarray) -> np.ndarray:
        """`table × scored concept`: the detectors at a threshold, or at one for each table."""
        from ncd.reduce.kernels.choice import count_by_concept

        counts = np.zeros((len(self), len(self.scored)), np.int64)
        limits = np.full(len(self), thresholds, float)
        for tables, scores in self._scores(neurons):
            count_by_concept(scores, limits[tables], counts[tables])
        return counts

    def by_threshold(self, neurons: slice, thresholds: np.ndarray) -> np.ndarray:
        """`table × threshold`: the detectors at each of the ascending thresholds."""
        from ncd.reduce.kernels.choice import count_by_threshold

        passed = np.zeros((len(self), len(thresholds) + 1), np.int32)
        for tables, scores in self._scores(neurons):
            count_by_threshold(scores, thresholds, passed[tables])
        return passed[:, :0:-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]

    def _scores(self, neurons: slice) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield `table × concept × neuron` scores, in pieces that stay in the cache."""
        scoring, concepts = self.scoring, len(self.scored)
        call = getattr(scoring.method, "many", scoring.method)
        step = max(1, _COLUMNS // max(concepts, 1))
        for start in range(neurons.start, neurons.stop if concepts else 0, _NEURONS):
            own = scoring.of_neurons(slice(start, min(start + _NEURONS, neurons.stop)))
            profile = OnClasses(own, scoring.dims, self.classes)
            for first in range(0, len(self), step):
                rows = self._rows[first : first + step].T
                sides = (
                    side[rows].reshape(len(rows), -1) for side in (self._present, self._absent)
                )
                scores = scoring.checked(call, profile, *sides)
                yield slice(first, first + step), scores.reshape(rows.shape[1], concepts, -1)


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
