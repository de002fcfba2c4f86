"""`BlockDraws`: the scores of a sheet's random concepts on one block, and their tallies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ncd.stats import curves
from ncd.stats.annotated.choosing import Tested
from ncd.stats.annotated.sheet import Measured, Sheet
from ncd.stats.annotated.tally import DrawTally
from ncd.stats.scores import SampleScore, Sums
from ncd.stats.scoring import SCORES_AT_ONCE

# The curve of chance against the threshold needs every block's draws, so it takes only these.
CURVE_DRAWS = 39
# A draw that is the real concept again must not fall short of it by rounding.
_TIES = 1 + 1e-5


class Test(NamedTuple):
    """What is asked of the draws.

    Attributes:
        families: Each concept's family, as a number.
        limits: Per layer, `family × (threshold, level)`. Infinite ones skip a family.
        step: That of the curve, or 0 for none.
    """

    draws: int
    fdr: float
    families: np.ndarray
    limits: Mapping[str, np.ndarray]
    step: float


@dataclass
class Tallies:
    """What the draws get in some units of one layer.

    Attributes:
        by_family: For the families whose draws may pass the threshold.
        curves: By family, `draw × step`: how many top scores end in each step.
    """

    by_family: dict[int, DrawTally] = field(default_factory=dict)
    curves: dict[int, np.ndarray] = field(default_factory=dict)

    def merge(self, other: "Tallies") -> None:
        """Add those of other units."""
        for family, tally in other.by_family.items():
            if (first := self.by_family.setdefault(family, tally)) is not tally:
                first.merge(tally)
        for family, counts in other.curves.items():
            self.curves[family] = self.curves.get(family, 0) + counts


def tally_bytes(draws: int, step: float) -> int:
    """The memory for one concept's draws in one layer."""
    return 28 * draws + 8200 + 4 * CURVE_DRAWS * curves.STEPS * bool(step)


def tested_columns(sheet: Sheet, score: SampleScore) -> np.ndarray:
    """Which concepts are tested: those with a score, unless their opposite takes their neurons."""
    tested = sheet.scored[0].copy()
    tested[sheet.mirrors[1]] &= not score.signed
    return tested


def scores_of(score: SampleScore, sums: Sums) -> np.ndarray:
    """Call a score. Concepts without one may divide by 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return score.of_sums(sums)


class BlockDraws:
    """The scores of a sheet's random concepts, on one block."""

    def __init__(self, score: SampleScore, tested: Tested, measured: Measured) -> None:
        sheet, nulls, positions = tested
        assert positions
        shared = positions.shared(measured)
        self._score, self._sheet, self._sums = score, sheet, measured.sums
        self._tested = np.flatnonzero(tested_columns(sheet, score))
        self._drawings = [null.on(sheet, measured, shared, score.signed) for null in nulls]
        self._nulls, self._places = np.zeros((2, len(sheet.concepts)), int)
        reach = np.zeros(measured.sums.products.shape)
        for number, (null, drawing) in enumerate(zip(nulls, self._drawings, strict=True)):
            self._nulls[null.columns], self._places[null.columns] = number, range(len(null.columns))
            reach[0, null.columns] = drawing.reach
        self._highest = self._largest(np.arange(len(sheet.concepts)), reach[0])

    def tally(self, test: Test, layer: str, real: np.ndarray, out: dict[int, DrawTally]) -> None:
        """Count the draws of the concepts whose draws may pass the threshold."""
        families, limits = test.families[self._sheet.concepts], test.limits[layer]
        live = self._tested[
            self._highest[self._tested] > limits[families[self._tested]].min(axis=1)
        ]
        real = (
            np.where(np.isin(range(len(real)), self._tested)[:, None], real, 0)
            if len(live)
            else real
        )
        for family in np.unique(families[live]).tolist():
            first, stop = np.searchsorted(families, [family, family + 1])
            own = live[families[live] == family]
            if family not in out:
                out[family] = DrawTally(test.draws, stop - first)
            drawn = (
                (run, self._of(own, products))
                for run, products in self._in_runs(own, test.draws)
                if self._largest(own, np.abs(products).max(axis=0)).max() > limits[family].min()
            )
            out[family].add(real[first:stop], drawn, own - first, tuple(limits[family]), test.fdr)

    def add_to_curves(self, test: Test, out: dict[int, np.ndarray]) -> None:
        """Count the top scores of the first draws."""
        from ncd.stats.kernels import count_steps

        if not test.step:
            return
        families, starts = np.unique(test.families[self._sheet.concepts[self._tested]], True)
        drawn = self._in_runs(self._tested, min(test.draws, CURVE_DRAWS))
        sizes = (np.abs(self._of(self._tested, products)) for _, products in drawn)
        best = np.vstack([np.maximum.reduceat(each, starts, axis=1) for each in sizes])
        for family, own in zip(families.tolist(), best.swapaxes(0, 1).copy(), strict=True):
            if family not in out:
                out[family] = np.zeros((len(own), curves.STEPS), np.int32)
            count_steps(own, test.step, out[family])

    def _in_runs(self, columns: np.ndarray, draws: int) -> Iterator[tuple[slice, np.ndarray]]:
        units = self._sums.products.shape[2]
        step = max(1, SCORES_AT_ONCE // (len(columns) * units))
        for first in range(0, draws, step):
            run = slice(first, min(first + step, draws))
            products = np.empty((run.stop - first, len(columns), units))
            for number, drawing in enumerate(self._drawings):
                if (own := self._nulls[columns] == number).any():
                    products[:, own] = drawing.products(self._places[columns[own]], run)
            yield run, products

    def _largest(self, columns: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Per concept, the best score of products that are at most `concept × unit` so large."""
        return np.abs(self._of(columns, reach[None].copy())[0]).max(axis=1)

    def _of(self, columns: np.ndarray, products: np.ndarray) -> np.ndarray:
        products *= _TIES * self._sheet.scales[columns, None] * (self._sums.unit_squares > 0)
        return scores_of(self._score, self._sums.of_concepts(columns)._replace(products=products))
