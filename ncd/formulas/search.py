"""`Search`: the work that finds, scores and tests a formula for each unit of a block."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ncd.formulas.halves import Halves
from ncd.formulas.literals import Table
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.readings import top_marks
from ncd.reduce.task import Task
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
    """The `Work` that gives a `Found` for each neuron that is `wanted`.

    Attributes:
        least_gain: By how many standard errors a longer formula must be better. It may be 0.
    """

    choosing: Table
    scoring: Table
    by_word: tuple[np.ndarray, np.ndarray, np.ndarray]
    halves: Halves
    wanted: np.ndarray
    top: float
    length: int
    least_gain: float
    draws: int
    seed: int

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """See `Work`."""
        arrays = (*self.choosing[1:], *self.scoring[1:], *self.by_word, *self.halves)
        scratch = 40 * len(self.halves.places) + 160 * len(self.choosing.starts)
        return Needs(1000, scratch, work=sum(each.nbytes for each in arrays))

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        """See `Work`."""
        from ncd.formulas.kernels import invert, overlaps, top_sets

        if not self.wanted[neurons].any():
            return
        first, tops = self.halves.words[0], np.zeros((TILE, sum(self.halves.words)), np.int64)
        invert(everything := np.zeros(first, np.int64), self.choosing.samples)
        sizes = overlaps(self.choosing, self.by_word, everything)
        top_sets(top_marks(block, self.top)[0], self.halves.places, tops)
        for unit in np.flatnonzero(self.wanted[neurons]):
            found = self._explain(tops[unit, :first], tops[unit, first:], sizes)
            task.results[neurons.start + unit] = found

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
