"""Scores annotations, and sets them beside random concepts that move whole independent units."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ncd.analysis.annotated.passes import Annotated
from ncd.analysis.independence import groups_of
from ncd.analysis.ledger import Evidence, Facts, Ledger
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.method import curves
from ncd.method.annotated.measuring import Measures, Measuring, Test, tally_bytes, tested_columns
from ncd.method.annotated.nulls import SampleNull, tested_sheet
from ncd.method.annotated.sheet import Sheet
from ncd.method.annotated.tally import DrawTally
from ncd.method.detectors import top_scores

# Past this many layers × families, chance is not kept against the threshold.
_MOST_CURVES = 2048
# The tallies of a pass are held for each layer, and for this many tasks that are under way.
_TASKS = 6

Tallies = dict[tuple[int, int], DrawTally]


class AnnotationTest:
    """One or more passes that score all concepts, and test each family on its own unit.

    Args:
        units: Per family, the name of its independent unit.
        thresholds: Per layer and family.
        fdr: If given, thresholds are raised until they keep this rate.

    Attributes:
        scores: `concept × neuron`.
        contrasts: The same for the slope of the normalised activation on the concept.
        per_neuron: `low`, `high`, `means`, and any `cutoffs`.
        per_concept: On how many samples each is `known`, with its `mean` and `variance` there.
    """

    def __init__(
        self,
        annotated: Annotated,
        units: np.ndarray,
        thresholds: np.ndarray,
        fdr: float | None,
        draws: int,
        seed: int,
    ) -> None:
        self._annotated, self._units, self._fdr = annotated, units, fdr
        self._draws, self._seed, self._floors = draws, seed, thresholds
        acts, families = annotated.acts, annotated.families
        self.families = families
        ends = np.cumsum([acts.source(layer).units for layer in acts.layers]).tolist()
        self._layers = dict(zip(acts.layers, map(slice, [0, *ends], ends), strict=False))
        self._runs, shape = list(families.runs.values()), (len(families.concepts), ends[-1])
        self._family_of = np.arange(len(units)).repeat([run.stop - run.start for run in self._runs])
        self._held = 12 * shape[0] * shape[1]
        budget.require(
            1.5 * self._held + acts.nbytes,
            f"Scoring {shape[1]:,} neurons for {shape[0]:,} concepts",
            "use fewer layers or concepts",
        )
        self.scores, self.contrasts = np.full(shape, np.nan), np.full(shape, np.nan, np.float32)
        self.per_neuron: dict[str, np.ndarray] = {}
        self.per_concept = {name: np.zeros(shape[0]) for name in ("known", "mean", "variance")}
        steps, self._step = None, 0.0
        if draws and fdr and thresholds.size <= _MOST_CURVES:
            reach = np.array(min(10 * annotated.score.threshold, 1))
            self._step = float(curves.step_for(reach))
            steps = np.full(thresholds.shape, self._step)
        self._ledger = Ledger(self._layers, families, thresholds.copy(), steps, bool(fdr))
        self._ledger.by_family["candidates"] = np.zeros(thresholds.shape, int)

    def run(self) -> Evidence:
        """Score and test."""
        total = self.scores.size
        with progress_bar(
            "Scoring and testing" if self._draws else "Scoring", total, "scores"
        ) as bar:
            for sheets in self._passes():
                work = Measuring(self._annotated.score, sheets, self._annotated.levels)
                tallies, histograms = self._measure(work, self._limits(self._floors), bar)
                if self._draws:
                    self._conclude(work, tallies, histograms)
                del sheets, work, tallies, histograms  # before the next pass's are made
        ledger = self._ledger
        ledger.adjust()
        if self._fdr:
            # Each row alone keeps the rate, but of many rows without detectors some would list one.
            dropped = (ledger.by_family["p_adjusted"] > self._fdr) & (
                ledger.by_family["candidates"] > 0
            )
            ledger.by_family["threshold"][dropped] = np.inf
        return ledger.labelled()

    def _passes(self) -> Iterator[list[tuple[Sheet, list[SampleNull]]]]:
        """Sheets of whole families that share their samples and unit, as many as fit at a time."""
        annotated, aligned = self._annotated, self._annotated.aligned
        tallies = (
            tally_bytes(self._draws, self._step) * (len(self._layers) + _TASKS) * bool(self._draws)
        )
        costs = aligned.sizes * (4 + annotated.itemsize) + tallies
        numbers = {name: groups_of(annotated.acts, name)[0] for name in set(self._units)}
        waiting: list[tuple[Sheet, list[SampleNull]]] = []
        used = 0
        for every, known in aligned.by_known_samples():
            samples, units = np.flatnonzero(known), self._units[self._family_of[every]]
            for unit in dict.fromkeys(units) if len(samples) else ():
                left = every[units == unit]
                while len(left):
                    room = annotated.room - (self._held + self._ledger.nbytes) // 2 - used
                    fit = np.searchsorted(np.cumsum(costs[left]) + 64 * len(samples), room)
                    if fit == 0 and waiting:
                        yield waiting
                        waiting, used = [], 0
                        continue
                    last = self._family_of[left[max(fit - 1, 0)]]
                    own, left = np.split(
                        left, [np.searchsorted(self._family_of[left], last, "right")]
                    )
                    waiting.append(self._sheet(own, samples, numbers[unit][samples]))
                    used += costs[own].sum() + 64 * len(samples)
        if waiting:
            yield waiting

    def _sheet(
        self, concepts: np.ndarray, samples: np.ndarray, units: np.ndarray
    ) -> tuple[Sheet, list[SampleNull]]:
        annotated = self._annotated
        sheet, nulls = tested_sheet(
            *(annotated.aligned, concepts, samples, units, annotated.levels[samples]),
            itemsize=annotated.itemsize,
            min_count=annotated.min_count,
            draws=self._draws,
            seed=self._seed,
        )
        sums = (len(samples) ** 2, sheet.totals[0], sheet.squares[0])
        for values, total in zip(self.per_concept.values(), sums, strict=True):
            values[concepts] = total / len(samples)
        return sheet, nulls

    def _limits(self, thresholds: np.ndarray, levels: np.ndarray | None = None) -> Test | None:
        """The test on some thresholds. With `levels`, it is a second look, which draws no curve."""
        limits = np.stack([thresholds, thresholds if levels is None else levels], axis=-1)
        by_layer, step = dict(zip(self._layers, limits, strict=True)), self._step * (levels is None)
        return (
            Test(self._draws, self._fdr or 0, self._family_of, by_layer, step)
            if self._draws
            else None
        )

    def _measure(
        self, work: Measuring, test: Test | None, bar: Any = None
    ) -> tuple[Tallies, dict[tuple[int, int], np.ndarray]]:
        """One pass. The first, which has the progress bar, reads all layers and keeps scores."""
        tallies: Tallies = {}
        histograms: dict[tuple[int, int], np.ndarray] = {}
        numbers, concepts = {layer: i for i, layer in enumerate(self._layers)}, work.concepts
        layers = [
            k for k in numbers if bar is not None or (test and np.isfinite(test.limits[k]).any())
        ]
        held = self._held + self._ledger.nbytes
        held += tally_bytes(self._draws, self._step) * len(concepts) * len(numbers) * bool(test)
        found: Measures
        for layer, units, found in self._annotated.run(replace(work, test=test), layers, held):
            for family, tally in found.tallies.items():
                if (first := tallies.setdefault((numbers[layer], family), tally)) is not tally:
                    first.merge(tally)
            for family, counts in found.curves.items():
                histograms[numbers[layer], family] = (
                    histograms.get((numbers[layer], family), 0) + counts
                )
            if bar is not None:
                start = self._layers[layer].start
                neurons = slice(start + units.start, start + units.stop)
                self.scores[concepts, neurons] = found.scores[0]
                self.contrasts[concepts, neurons] = found.contrasts[0]
                for name, values in found.per_unit.items():
                    self.per_neuron.setdefault(name, np.empty(self.scores.shape[1]))[neurons] = (
                        values
                    )
                bar.update(found.scores.size)
        return tallies, histograms

    def _conclude(
        self, work: Measuring, tallies: Tallies, histograms: dict[tuple[int, int], np.ndarray]
    ) -> None:
        """Choose the thresholds of a pass's families, and enter their tests in the ledger."""
        from ncd.method.kernels import count_steps

        ledger, tested = self._ledger, self._describe(work)
        thresholds, levels = self._floors.copy(), self._floors.copy()
        for family, concepts in tested.items():
            tops = top_scores(self.scores[None, concepts])[1]
            for layer, neurons in enumerate(self._layers.values()):
                cell, real = (layer, family), tops[0, neurons]
                ledger.by_family["candidates"][cell] = (real > thresholds[cell]).sum()
                if cell in histograms:
                    steps = np.pad(histograms[cell], ((1, 0), (0, 0)))
                    count_steps(tops[:, neurons], self._step, steps[:1])
                    ledger.enter_curve(layer, family, steps, real)
                if self._fdr and ledger.by_family["candidates"][cell]:
                    tally = tallies.get(cell) or DrawTally(self._draws, 1)
                    chosen = tally.calibration(real, thresholds[cell], self._fdr)
                    for name, value in chosen._asdict().items():
                        ledger.by_family[name][cell] = value
                    thresholds[cell] = (
                        chosen.threshold if np.isfinite(chosen.threshold) else levels[cell]
                    )
                if cell in tallies:
                    # Over a threshold that noise passes everywhere, one true detector would drown.
                    typical = np.median(np.append(tallies[cell].highest, real.max()))
                    levels[cell] = max(levels[cell], typical)
        again = np.zeros(thresholds.shape, bool)
        for cell in tallies:
            again[cell] = max(thresholds[cell], levels[cell]) > self._floors[cell]
        if again.any():
            families = again[:, self._family_of].any(axis=0)
            sheets = [each for each in work.sheets if np.take(families, each[0].concepts).any()]
            test = self._limits(*np.where(again, (thresholds, levels), np.inf))
            tallies = {cell: tally for cell, tally in tallies.items() if not again[cell]}
            tallies |= self._measure(replace(work, sheets=sheets), test)[0]
        for family, concepts in tested.items():
            self._enter(family, concepts, tallies, thresholds[:, family], levels[:, family])

    def _describe(self, work: Measuring) -> dict[int, np.ndarray]:
        """Note how each family of a pass is tested. Returns its tested concepts."""
        ledger, tested = self._ledger, {}
        for sheet, nulls in work.sheets:
            own = sheet.concepts[tested_columns(sheet, work.score)]
            for null in nulls:
                floors = np.maximum(null.smallest_p, 1 / (self._draws + 1))
                ledger.floors[sheet.concepts[null.columns]] = floors
            families, starts = np.unique(self._family_of[own], return_index=True)
            for family, concepts in zip(families.tolist(), np.split(own, starts[1:]), strict=False):
                floor, samples = ledger.floors[concepts].min(), len(sheet.rows.samples)
                ledger.facts[family] = Facts(
                    self._units[family], self._draws + 1, False, floor, samples
                )
                tested[family] = concepts
        return tested

    def _enter(
        self,
        family: int,
        concepts: np.ndarray,
        tallies: Tallies,
        thresholds: np.ndarray,
        levels: np.ndarray,
    ) -> None:
        ledger, run, layers = self._ledger, self._runs[family], range(len(self._layers))
        drawn = {layer: tallies[layer, family] for layer in layers if (layer, family) in tallies}
        candidates = ledger.by_family["candidates"][:, family]
        if not candidates.any() and not any(
            tally.squares.any() or tally.counts.any() for tally in drawn.values()
        ):
            ledger.enter_nothing(slice(None), family, concepts)
            ledger.by_family["p_value"][:, family] = ledger.by_family["p_adjusted"][:, family] = 1
            return
        shape, own = (self._draws + 1, len(layers), len(concepts)), concepts - run.start
        counts, squares, singles = np.zeros(shape, np.int32), np.zeros(shape[:2]), np.zeros(shape)
        for layer, neurons in enumerate(self._layers.values()):
            real, scores = DrawTally(1, len(own)), self.scores[concepts, neurons]
            real.add(
                scores,
                [scores[None].copy()],
                np.arange(len(own)),
                (thresholds[layer], levels[layer]),
                0,
            )
            counts[0, layer], squares[0, layer] = real.counts[0], real.squares[0]
            singles[0, layer] = real.concept_squares[0]
            if tally := drawn.get(layer):
                counts[1:, layer], squares[1:, layer] = tally.counts[:, own], tally.squares
                singles[1:, layer] = tally.concept_squares[:, own]
        ledger.enter(family, concepts, counts, squares, singles, counts[0])
