"""`Search`: the work that finds, scores and tests a formula for each unit of a block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ncd.formulas.halves import Halves
from ncd.formulas.literals import Table
from ncd.reduce.plan import Needs
from ncd.reduce.task import Task
from ncd.stats.annotated.tops import top_marks
from ncd.store.sources import TILE

# On benchmarks/explaining.py, 40 gives a mean IoU 2% above that of 10, in a third more time.
_BEAM = 40


def clear_gain(literals: int) -> float:
    """The standard errors by which a longer formula must be better, with so many to choose from."""
    # Chosen on benchmarks/formulas.py, so that at the default `top` noise keeps one term.
    return max(2.25, math.sqrt(1 + math.log(literals)))


class Found(NamedTuple):
    """A unit's formula and its best single literal, as the kernels' terms, with their figures."""

    formula: tuple[int, ...] = ()
    iou: float = np.nan
    p_value: float = np.nan
    concept: tuple[int, ...] = ()
    concept_iou: float = np.nan
    chosen_iou: float = np.nan


@dataclass(frozen=True)
class Search:
    """Gives a `Found` for each of a task's units that is `wanted`, per layer.

    Attributes:
        least_gain: By how many standard errors a longer formula must be better. It may be 0.
    """

    choosing: Table
    scoring: Table
    by_word: tuple[np.ndarray, np.ndarray, np.ndarray]
    halves: Halves
    wanted: Mapping[str, np.ndarray]
    top: float
    length: int
    least_gain: float
    draws: int
    seed: int

    def needs(self, held: int) -> Needs:
        """The memory that it takes, while the caller holds so many bytes."""
        arrays = (*self.choosing[1:], *self.scoring[1:], *self.by_word, *self.halves)
        scratch = 40 * len(self.halves.places) + 160 * len(self.choosing.starts)
        return Needs(1000, scratch, held=held, work=sum(each.nbytes for each in arrays))

    def __call__(self, task: Task) -> list[Found]:
        """Go through the task's blocks."""
        from ncd.formulas.kernels import invert, overlaps, top_sets

        wanted, found = self.wanted[task.layer][task.units], []
        if not wanted.any():
            return []
        first = self.halves.words[0]
        everything = np.zeros(first, np.int64)
        invert(everything, self.choosing.samples)
        sizes = overlaps(self.choosing, self.by_word, everything)
        for units, block in task.blocks():
            if wanted[units].any():
                tops = np.zeros((TILE, sum(self.halves.words)), np.int64)
                top_sets(top_marks(block, self.top)[0], self.halves.places, tops)
                for unit in np.flatnonzero(wanted[units]):
                    found.append(self._explain(tops[unit, :first], tops[unit, first:], sizes))
        return found

    def _explain(self, chooses: np.ndarray, scores: np.ndarray, sizes: np.ndarray) -> Found:
        from ncd.formulas.kernels import count, holds, moved_p_value

        if not scores.any() or not (picks := self._picks(chooses, sizes)):
            return Found()
        (single, _), (terms, chosen_iou) = picks[0], picks[-1]
        bits, alone = holds(self.scoring, terms), holds(self.scoring, single)
        iou, single_iou = (count(each & scores) / count(each | scores) for each in (bits, alone))
        ground = self.halves.segments, self.halves.starts
        p = moved_p_value(bits, scores, *ground, self.draws, self.seed) if self.draws else np.nan
        return Found(tuple(terms.tolist()), iou, p, tuple(single.tolist()), single_iou, chosen_iou)

    def _picks(self, top: np.ndarray, sizes: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """Ever longer formulas with their IoU, each of which pays against the one before it."""
        from ncd.formulas.kernels import beam_search, clearness, count, holds

        picks: list[tuple[np.ndarray, float]] = []
        rows = beam_search(self.choosing, self.by_word, sizes, top, self.length, _BEAM)
        for level, row in enumerate(rows[rows[:, 0] > 0]):
            terms, iou = row[2 : 3 + level], float(row[0] / (count(top) + row[1]))
            if picks and iou <= picks[-1][1]:
                continue
            if picks and self.least_gain:
                old, new = holds(self.choosing, picks[-1][0]), holds(self.choosing, terms)
                if clearness(old, new, top, picks[-1][1], self.halves.bundles) <= self.least_gain:
                    continue
            picks.append((terms, iou))
        return picks
