"""`DrawCounts`: what an annotation's random versions would get by the dissection's own score."""

from collections import deque
from collections.abc import Iterator
from itertools import compress

import numpy as np

from ncd.stats import constants
from ncd.stats.counts import Limits, NullCounts
from ncd.stats.detectors import top_scores
from ncd.stats.sample_draws import Drawing, SampleDraws
from ncd.stats.scores import SampleScore, Sums

# The curve of chance against the threshold needs every neuron's draws, so it takes only these.
CURVE_DRAWS = 39
Runs = Iterator[tuple[slice, np.ndarray]]


class DrawCounts:
    """Counts a table's draws on one block, into the `NullCounts` of each family in `out`.

    A draw keeps the part of a real product that the fixed groups give, and replaces the rest.

    Args:
        sums: Those of the table's concepts, with the `scales` of their weights.
        limits: Each family's `Limits` in this layer.
    """

    def __init__(
        self,
        table: SampleDraws,
        score: SampleScore,
        sums: Sums,
        scales: np.ndarray,
        limits: np.ndarray,
        out: dict[int, NullCounts],
    ) -> None:
        self._table, self._score, self._sums = table, score, sums
        self._scales, self._limits, self._out = scales[:, None], limits, out

    @staticmethod
    def bytes_needed(table: SampleDraws, limits: np.ndarray) -> int:
        """About the memory that a table's counts take."""
        curve = (CURVE_DRAWS + 1) * bool(limits["step"].any())
        sizes = (run.stop - run.start for run in table.families.values())
        return sum(NullCounts.bytes_needed(table.draws + 1, size, curve) for size in sizes)

    def count(self, drawing: Drawing) -> None:
        """Count all draws, where nothing else needs them."""
        for columns in self._table.portions():
            runs = drawing.runs(columns, self._table.draws)
            deque(self.passed(drawing, slice(columns[0], columns[-1] + 1), runs), 0)

    def passed(self, drawing: Drawing, columns: slice, runs: Runs) -> Runs:
        """Count all runs of draws of some whole families, as they are passed on."""
        table, sums = self._table, self._sums.of_concepts(np.r_[columns])
        families = {
            family: slice(run.start - columns.start, run.stop - columns.start)
            for family, run in table.families.items()
            if columns.start <= run.start < columns.stop
        }
        limits, starts = self._limits[list(families)], [run.start for run in families.values()]
        freedom, inflation = np.array([table.facts.drawn_freedom, table.facts.inflation])[
            :, columns, None
        ]
        widening = inflation * drawing.ratios[columns].clip(1, constants.MOST_WIDENED)
        gains = np.sqrt(drawing.variances[columns] * (freedom + 1) * widening)
        gains *= (1 + constants.DRAW_TIE) * self._scales[columns]
        shared = sums.products[0] - drawing.products[columns] * self._scales[columns]
        # A lucky overlap is positive, and half of the signs would hide it.
        folded = table.are_flipped[columns, None] & (not self._score.signed)

        def scores(values: np.ndarray, own: slice = slice(None)) -> np.ndarray:
            values = np.where(folded[own], abs(values), values) if folded[own].any() else values
            some = sums.of_concepts(np.arange(len(gains))[own])
            with np.errstate(divide="ignore", invalid="ignore"):
                return self._score.of_sums(
                    some._replace(products=shared[own] + gains[own] * values)
                )

        best: dict[int, np.ndarray] = {}
        for run, values in runs:
            if limits["step"].any() and run.start < CURVE_DRAWS:
                sizes = abs(scores(values[: CURVE_DRAWS - run.start]))
                tops = np.maximum.reduceat(sizes, starts, axis=1).swapaxes(0, 1).copy()
                for family, own in zip(families, tops, strict=True):
                    self._counts(family).add_to_curve(run.start + 1, own)
            reach = abs(scores(np.array([values.min(axis=0), values.max(axis=0)]))).max(axis=(0, 2))
            passing = np.maximum.reduceat(reach, starts) > limits["threshold"]
            for family, own in compress(families.items(), passing):
                if family not in best:
                    best[family] = np.zeros((table.draws, values.shape[2]))
                best[family][run] = self._counts(family).add(
                    run.start + 1, scores(values[:, own], own)
                )
            yield run, values
        for family, drawn in best.items():
            with np.errstate(divide="ignore", invalid="ignore"):
                real = self._score.of_sums(sums.of_concepts(np.r_[families[family]]))
            self._out[family].pool(top_scores(real)[1][0], drawn)

    def _counts(self, family: int) -> NullCounts:
        if family not in self._out:
            run = self._table.families[family]
            shape = self._table.draws + 1, run.stop - run.start
            self._out[family] = NullCounts(shape, Limits(*self._limits[family]), CURVE_DRAWS + 1)
        return self._out[family]
