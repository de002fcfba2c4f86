"""`Measuring`: the work of one pass, which scores some sheets and draws their random concepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from ncd.reduce.plan import Needs
from ncd.reduce.task import Task
from ncd.stats.annotated.choosing import Tested
from ncd.stats.annotated.draws import BlockDraws, Tallies, Test, scores_of, tally_bytes
from ncd.stats.annotated.sheet import Readings, Sheet
from ncd.stats.annotated.tops import top_marks
from ncd.stats.scores import SampleScore, Sums


@dataclass
class Measures:
    """The results for some units of a layer, on the sheets' concepts one after the other.

    Attributes:
        scores: `part × concept × unit`.
        contrasts: The same for the slope of the normalised activation on the concept.
        per_unit: `low`, `high`, `means`, and any `cutoffs`.
    """

    scores: np.ndarray
    contrasts: np.ndarray
    per_unit: dict[str, np.ndarray]
    tallies: Tallies = field(default_factory=Tallies)


@dataclass(frozen=True)
class Measuring:
    """Scores some sheets, on blocks that hold the samples in order.

    Attributes:
        levels: Each sample's level of `within`.
        cutoffs: Per layer, the activations over which samples are a unit's top ones. By default,
            they are found in each block.
        like: `(mean, variance) × concept`. If given, scores are those that the samples would get
            if their concepts were spread so.
        places: Where each sheet's parts are among all, unless each sheet has them all. Two sheets
            have the same concepts or none in common.
    """

    score: SampleScore
    sheets: list[Tested]
    levels: np.ndarray
    test: Test | None = None
    cutoffs: Mapping[str, np.ndarray] | None = None
    like: np.ndarray | None = None
    places: Sequence[np.ndarray] | None = None

    @cached_property
    def concepts(self) -> np.ndarray:
        """The concepts of the results."""
        return pd.unique(np.concatenate([sheet.concepts for sheet, *_ in self.sheets]))

    @cached_property
    def parts(self) -> int:
        """How many parts the results have."""
        return max(map(max, self.places)) + 1 if self.places else len(self.sheets[0].sheet.scored)

    def needs(self, held: int) -> Needs:
        """The memory for a pass, while the caller holds so many bytes."""
        sheets = [each.sheet for each in self.sheets]
        rows, itemsize = max(len(s.rows.samples) for s in sheets), sheets[0].weights.dtype.itemsize
        ranking = [s.ranking_needs() for s in sheets] if self.score.reads == "ranks" else [Needs(0)]
        copies = max(each.scratch_per_unit for each in ranking)
        if self.score.reads == "top":
            copies += len(self.levels) * (1 + 3 * itemsize * bool(self.levels.any()))
        tallies = (
            tally_bytes(self.test.draws, self.test.step) * len(self.concepts) if self.test else 0
        )
        return Needs(
            per_unit=12 * self.parts * len(self.concepts) + 32,
            scratch=tallies + 32 * max(rows, len(self.levels)) + max(e.scratch for e in ranking),
            scratch_per_unit=copies + max(sheet.bytes_per_unit for sheet in sheets),
            per_task=tallies,
            held=held,
            work=sum(sheet.nbytes for sheet in sheets) + sum(each.work for each in ranking),
            effort=sum(each.effort for each in ranking),
        )

    def __call__(self, task: Task) -> Measures:
        """Measure a task's blocks."""
        shape = (self.parts, len(self.concepts), task.source.units)
        names = ("low", "high", "means", *["cutoffs"] * (self.score.reads == "top"))
        per_unit = {name: np.empty(shape[2]) for name in names}
        found = Measures(np.full(shape, np.nan), np.full(shape, np.nan, np.float32), per_unit)
        firsts = {concept: at for at, concept in enumerate(self.concepts.tolist())}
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
            for tested, parts in zip(self.sheets, self.places or repeat(slice(None)), strict=False):
                sheet, rows = tested.sheet, tested.sheet.rows
                first = firsts[sheet.concepts[0]]
                own: Any = parts, slice(first, first + len(sheet.concepts)), units
                measured = sheet.measure(Readings.of_values(block, rows.samples))
                found.contrasts[own] = measured.sums.products / sheet.squares[..., None]
                if self.score.reads == "ranks":
                    measured = sheet.measure_ranks(block)
                elif self.score.reads == "top":
                    ones = np.ones(block.units)
                    measured = sheet.measure(
                        Readings(block.flat, marks[rows.samples], rows.samples, ones)
                    )
                found.scores[own] = scores = self._real(sheet, measured.sums)
                if self.test and tested.nulls:
                    draws = BlockDraws(self.score, tested, measured)
                    draws.tally(self.test, task.layer, scores[0], found.tallies.by_family)
                    draws.add_to_curves(self.test, found.tallies.curves)
        return found

    def _real(self, sheet: Sheet, sums: Sums) -> np.ndarray:
        if self.like is not None:
            sums = sums.spread_like(*self.like[:, sheet.concepts, None])
        scores = np.where(sheet.scored[..., None], scores_of(self.score, sums), np.nan)
        if self.score.signed:
            part, mirror, original = sheet.mirrors
            scores[part, mirror] = -scores[part, original]
        return scores
