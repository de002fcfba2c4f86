"""`Measuring`: the work of one pass, which scores some sheets and draws their random concepts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ncd.method import curves
from ncd.method.annotated.nulls import SampleNull
from ncd.method.annotated.sheet import Measured, Readings, Sheet
from ncd.method.annotated.tally import DrawTally
from ncd.method.annotated.tops import top_marks
from ncd.method.scores import SampleScore, Sums
from ncd.method.scoring import SCORES_AT_ONCE
from ncd.reduce.plan import Needs
from ncd.reduce.task import Task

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
class Measures:
    """The results for some units of a layer, on the sheets' concepts one after the other.

    Attributes:
        scores: `part × concept × unit`.
        contrasts: The same for the slope of the normalised activation on the concept.
        per_unit: `low`, `high`, `means`, and any `cutoffs`.
        tallies: By family, for those whose draws may pass the threshold.
        curves: By family, `draw × step`: how many top scores end in each step.
    """

    scores: np.ndarray
    contrasts: np.ndarray
    per_unit: dict[str, np.ndarray]
    tallies: dict[int, DrawTally] = field(default_factory=dict)
    curves: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Measuring:
    """Scores some sheets, which have as many parts, on blocks that hold the samples in order.

    Attributes:
        levels: Each sample's level of `within`.
        cutoffs: Per layer, the activations over which samples are a unit's top ones. By default,
            they are found in each block.
        like: `(mean, variance) × concept`. If given, scores are those that the samples would get
            if their concepts were spread so.
    """

    score: SampleScore
    sheets: list[tuple[Sheet, list[SampleNull]]]
    levels: np.ndarray
    test: Test | None = None
    cutoffs: Mapping[str, np.ndarray] | None = None
    like: np.ndarray | None = None

    @property
    def concepts(self) -> np.ndarray:
        """The concepts of the results."""
        return np.concatenate([sheet.concepts for sheet, _ in self.sheets])

    def needs(self, held: int) -> Needs:
        """The memory for a pass, while the caller holds so many bytes."""
        sheets = [sheet for sheet, _ in self.sheets]
        rows, itemsize = max(len(s.rows.samples) for s in sheets), sheets[0].weights.dtype.itemsize
        copies = 3 * rows if self.score.reads == "ranks" else 0
        if self.score.reads == "top":
            copies += len(self.levels) * (1 + 3 * itemsize * bool(self.levels.any())) // itemsize
        tallies = (
            tally_bytes(self.test.draws, self.test.step) * len(self.concepts) if self.test else 0
        )
        return Needs(
            per_unit=12 * sum(sheet.scored.size for sheet in sheets) + 32,
            scratch=tallies + 32 * max(rows, len(self.levels)),
            scratch_per_unit=copies * itemsize + max(sheet.bytes_per_unit for sheet in sheets),
            per_task=tallies,
            held=held,
            work=sum(sheet.nbytes for sheet in sheets),
        )

    def __call__(self, task: Task) -> Measures:
        """Measure a task's blocks."""
        shape = (len(self.sheets[0][0].scored), len(self.concepts), task.source.units)
        names = ("low", "high", "means", *["cutoffs"] * (self.score.reads == "top"))
        per_unit = {name: np.empty(shape[2]) for name in names}
        found = Measures(np.empty(shape), np.empty(shape, np.float32), per_unit)
        everyone = np.arange(len(self.levels), dtype=np.int32)
        for units, block in task.blocks():
            total = Readings.of_values(block, everyone).sums(0 * everyone, 1)[0]
            per_unit["means"][units] = block.normalise(total / len(everyone))
            per_unit["low"][units], per_unit["high"][units] = block.low, block.high
            if self.score.reads == "top":
                given = self.cutoffs[task.layer][task.units][units] if self.cutoffs else None
                marks, per_unit["cutoffs"][units] = top_marks(
                    block, self.score.top, self.levels, given
                )
            own = slice(0)
            for sheet, nulls in self.sheets:
                own, rows = slice(own.stop, own.stop + len(sheet.concepts)), sheet.rows
                measured = sheet.measure(Readings.of_values(block, rows.samples))
                found.contrasts[:, own, units] = measured.sums.products / sheet.squares[..., None]
                if self.score.reads == "ranks":
                    measured = sheet.measure(Readings.of_ranks(block, rows.samples, rows.levels))
                elif self.score.reads == "top":
                    ones = np.ones(block.units)
                    measured = sheet.measure(Readings(block.flat, marks, rows.samples, ones))
                found.scores[:, own, units] = scores = self._real(sheet, measured.sums)
                if self.test and nulls:
                    draws = _Draws(self.score, sheet, nulls, measured)
                    draws.tally(self.test, task.layer, scores[0], found.tallies)
                    draws.add_to_curves(self.test, found.curves)
        return found

    def _real(self, sheet: Sheet, sums: Sums) -> np.ndarray:
        if self.like is not None:
            sums = sums.spread_like(*self.like[:, sheet.concepts, None])
        scores = np.where(sheet.scored[..., None], _scored(self.score, sums), np.nan)
        if self.score.signed:
            part, mirror, original = sheet.mirrors
            scores[part, mirror] = -scores[part, original]
        return scores


def tally_bytes(draws: int, step: float) -> int:
    """The memory for one concept's draws in one layer."""
    return 28 * draws + 8200 + 4 * CURVE_DRAWS * curves.STEPS * bool(step)


def tested_columns(sheet: Sheet, score: SampleScore) -> np.ndarray:
    """Which concepts are tested: those with a score, unless their opposite takes their neurons."""
    tested = sheet.scored[0].copy()
    tested[sheet.mirrors[1]] &= not score.signed
    return tested


def _scored(score: SampleScore, sums: Sums) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return score.of_sums(sums)


class _Draws:
    """The scores of a sheet's random concepts, on one block."""

    def __init__(
        self, score: SampleScore, sheet: Sheet, nulls: list[SampleNull], measured: Measured
    ) -> None:
        self._score, self._sheet, self._sums = score, sheet, measured.sums
        self._tested = np.flatnonzero(tested_columns(sheet, score))
        self._drawings = [null.on(sheet, measured, score.signed) for null in nulls]
        self._nulls, self._places = np.zeros((2, len(sheet.concepts)), int)
        reach = np.zeros(measured.sums.products.shape)
        for number, (null, drawing) in enumerate(zip(nulls, self._drawings, strict=True)):
            self._nulls[null.columns], self._places[null.columns] = number, range(len(null.columns))
            reach[0, null.columns] = drawing.reach
        self._highest = np.abs(self._of(np.arange(len(sheet.concepts)), reach)[0]).max(axis=1)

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
            drawn = self._in_runs(own, test.draws)
            out[family].add(real[first:stop], drawn, own - first, tuple(limits[family]), test.fdr)

    def add_to_curves(self, test: Test, out: dict[int, np.ndarray]) -> None:
        """Count the top scores of the first draws."""
        from ncd.method.kernels import count_steps

        if not test.step:
            return
        families, starts = np.unique(test.families[self._sheet.concepts[self._tested]], True)
        drawn = self._in_runs(self._tested, min(test.draws, CURVE_DRAWS))
        best = np.vstack([np.maximum.reduceat(np.abs(each), starts, axis=1) for each in drawn])
        for family, own in zip(families.tolist(), best.swapaxes(0, 1).copy(), strict=True):
            if family not in out:
                out[family] = np.zeros((len(own), curves.STEPS), np.int32)
            count_steps(own, test.step, out[family])

    def _in_runs(self, columns: np.ndarray, draws: int) -> Iterator[np.ndarray]:
        units = self._sums.products.shape[2]
        step = max(1, SCORES_AT_ONCE // (len(columns) * units))
        for first in range(0, draws, step):
            run = slice(first, min(first + step, draws))
            products = np.empty((run.stop - first, len(columns), units))
            for number, drawing in enumerate(self._drawings):
                if (own := self._nulls[columns] == number).any():
                    products[:, own] = drawing.products(self._places[columns[own]], run)
            yield self._of(columns, products)

    def _of(self, columns: np.ndarray, products: np.ndarray) -> np.ndarray:
        products *= _TIES * self._sheet.scales[columns, None] * (self._sums.unit_squares > 0)
        return _scored(self._score, self._sums.of_concepts(columns)._replace(products=products))
