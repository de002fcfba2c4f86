"""Scores annotations, and sets them beside random concepts that move whole independent units."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ncd.analysis.annotated.passes import Annotated
from ncd.analysis.annotated.planning import passes
from ncd.analysis.ledger import Evidence, Facts, Ledger
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.stats import curves
from ncd.stats.annotated.draws import Tallies, Test, tally_bytes, tested_columns
from ncd.stats.annotated.measuring import Measures, Measuring
from ncd.stats.annotated.tally import DrawTally
from ncd.stats.detectors import top_scores

# Past this many layers × families, chance is not kept against the threshold.
_MOST_CURVES = 2048
# The tallies of a pass are held for each layer, and for this many tasks that are under way.
_TASKS = 6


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
        per_concept: On how many samples each is `known`, with its `mean` and `variance` there;
            and how many independent `units` its test rests on; and whether it is
            `positional`, which is largely fixed by the position.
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
        self._annotated, self._units, self._lowest = annotated, units, thresholds
        self._fdr, self._draws, self._seed = fdr, draws, seed
        acts, self.families = annotated.acts, annotated.families
        self._family_of, self._runs = annotated.aligned.family_of, list(self.families.runs.values())
        ends = np.cumsum([acts.source(layer).units for layer in acts.layers]).tolist()
        self._layers = dict(zip(acts.layers, map(slice, [0, *ends], ends), strict=False))
        shape = (len(self._family_of), ends[-1])
        budget.require(
            18 * shape[0] * shape[1] + acts.nbytes,
            f"Scoring {shape[1]:,} neurons for {shape[0]:,} concepts",
            "use fewer layers or concepts",
        )
        self.scores, self.contrasts = np.full(shape, np.nan), np.full(shape, np.nan, np.float32)
        self.per_neuron: dict[str, np.ndarray] = {}
        self.per_concept = {
            name: np.zeros(shape[0])
            for name in ("known", "mean", "variance", "units", "positional")
        }
        self._step = 0.0
        if fdr and thresholds.size <= _MOST_CURVES:
            self._step = float(curves.step_for(np.array(min(10 * annotated.score.threshold, 1))))
        steps = np.full(thresholds.shape, self._step) if self._step else None
        self._ledger = Ledger(self._layers, self.families, thresholds.copy(), steps, bool(fdr))
        self._candidates = self._ledger.by_family["candidates"] = np.zeros(thresholds.shape, int)
        self._tally_bytes = tally_bytes(draws, self._step) if draws else 0

    def run(self) -> Evidence:
        """Score and test."""
        annotated, ledger = self._annotated, self._ledger
        planned = passes(
            annotated,
            self._units,
            self._draws,
            self._seed,
            per_concept=self._tally_bytes * (len(self._layers) + _TASKS),
            room=lambda: annotated.room - self._held() / 2,
        )
        test = self._test(self._lowest, self._lowest, self._step) if self._draws else None
        with progress_bar("Scoring annotations", self.scores.size, "scores") as bar:
            for sheets in planned:
                work = Measuring(annotated.score, sheets, annotated.levels, test)
                tallies = {layer: Tallies() for layer in self._layers}
                for neurons, found in self._measure(work, tallies):
                    self._keep(work, neurons, found)
                    bar.update(found.scores.size)
                tested = self._describe(work)
                if test:
                    self._conclude(work, tested, tallies)
                del sheets, work, tallies  # before the next pass's are made
        if not test:
            self._count_candidates()
        ledger.adjust()
        if self._fdr:
            # Each row alone keeps the rate, but of many rows without detectors some would list one.
            dropped = (ledger.by_family["p_adjusted"] > self._fdr) & (self._candidates > 0)
            ledger.by_family["threshold"][dropped] = np.inf
        return ledger.labelled()

    def _count_candidates(self) -> None:
        for family, concepts in enumerate(self._runs):
            tops = top_scores(self.scores[None, concepts])[1][0]
            for layer, neurons in enumerate(self._layers.values()):
                self._candidates[layer, family] = (
                    tops[neurons] > self._lowest[layer, family]
                ).sum()

    def _held(self) -> int:
        return self.scores.nbytes + self.contrasts.nbytes + self._ledger.nbytes

    def _test(self, thresholds: np.ndarray, levels: np.ndarray, step: float = 0) -> Test:
        limits = dict(zip(self._layers, np.stack([thresholds, levels], axis=-1), strict=True))
        return Test(self._draws, self._fdr or 0, self._family_of, limits, step)

    def _measure(
        self, work: Measuring, tallies: dict[str, Tallies]
    ) -> Iterator[tuple[slice, Measures]]:
        """One pass over the layers of `tallies`, to which it adds. Yields runs of neurons."""
        held = self._held() + self._tally_bytes * len(work.concepts) * len(self._layers)
        for layer, units, found in self._annotated.run(work, list(tallies), held):
            tallies[layer].merge(found.tallies)
            start = self._layers[layer].start
            yield slice(start + units.start, start + units.stop), found

    def _keep(self, work: Measuring, neurons: slice, found: Measures) -> None:
        self.scores[work.concepts, neurons] = found.scores[0]
        self.contrasts[work.concepts, neurons] = found.contrasts[0]
        for name, values in found.per_unit.items():
            self.per_neuron.setdefault(name, np.empty(self.scores.shape[1]))[neurons] = values

    def _describe(self, work: Measuring) -> dict[int, np.ndarray]:
        """Note how a pass's concepts are spread and tested. Returns the tested ones by family."""
        ledger, tested = self._ledger, {}
        for sheet, nulls, positions in work.sheets:
            self.per_concept["positional"][sheet.concepts] = positions.follows if positions else 0
            samples = len(sheet.rows.samples)
            spread = samples, sheet.totals[0] / samples, sheet.squares[0] / samples
            for values, own in zip(self.per_concept.values(), spread, strict=False):
                values[sheet.concepts] = own
            for null in nulls:
                self.per_concept["units"][sheet.concepts[null.columns]] = null.units
                floors = np.maximum(null.smallest_p, 1 / (self._draws + 1))
                ledger.floors[sheet.concepts[null.columns]] = floors
            concepts = sheet.concepts[tested_columns(sheet, work.score) & bool(self._draws)]
            families, starts = np.unique(self._family_of[concepts], return_index=True)
            for family, own in zip(families.tolist(), np.split(concepts, starts[1:]), strict=False):
                facts = self._units[family], self._draws + 1, False, ledger.floors[own].min()
                ledger.facts[family], tested[family] = Facts(*facts, samples), own
        return tested

    def _conclude(
        self, work: Measuring, tested: dict[int, np.ndarray], tallies: dict[str, Tallies]
    ) -> None:
        """Settle the thresholds of a pass's families, and enter their tests in the ledger."""
        limits = np.array([self._lowest, self._lowest])
        again = np.zeros(self._lowest.shape, bool)
        for family, concepts in tested.items():
            tops = top_scores(self.scores[None, concepts])[1][0]
            for layer, (name, neurons) in enumerate(self._layers.items()):
                cell, own = (layer, family), tallies[name]
                limits[:, layer, family] = settled = self._settle(cell, tops[neurons], own)
                if max(settled) > self._lowest[cell] and own.by_family.pop(family, None):
                    again[cell] = True
        if again.any():
            families, test = again.any(axis=0), self._test(*np.where(again, limits, np.inf))
            sheets = [
                s for s in work.sheets if np.take(families, test.families[s.sheet.concepts]).any()
            ]
            layers = {
                name: tallies[name] for name, row in zip(tallies, again, strict=True) if any(row)
            }
            for _ in self._measure(replace(work, sheets=sheets, test=test), layers):
                pass
        for family, concepts in tested.items():
            drawn = [each.by_family.get(family) for each in tallies.values()]
            self._enter(family, concepts, drawn, limits[..., family].T)

    def _settle(
        self, cell: tuple[int, int], tops: np.ndarray, tallies: Tallies
    ) -> tuple[float, float]:
        """For one layer and family, the threshold to count at, and the level to rank draws over."""
        ledger, tally = self._ledger, tallies.by_family.get(cell[1])
        threshold = level = self._lowest[cell]
        self._candidates[cell] = (tops > threshold).sum()
        if (steps := tallies.curves.get(cell[1])) is not None:
            ledger.enter_curve(*cell, np.vstack([curves.steps_of(tops, self._step), steps]), tops)
        if tally:
            # Over a threshold that noise passes everywhere, one true detector would drown.
            level = max(level, np.median(np.append(tally.highest, tops.max())))
        if self._fdr and self._candidates[cell]:
            chosen = (tally or DrawTally(self._draws, 1)).calibration(tops, threshold, self._fdr)
            for name, value in chosen._asdict().items():
                ledger.by_family[name][cell] = value
            threshold = threshold if np.isinf(chosen.threshold) else chosen.threshold
        return threshold, level

    def _enter(
        self, family: int, concepts: np.ndarray, drawn: list[DrawTally | None], limits: np.ndarray
    ) -> None:
        """Set the real concepts before their draws, layer by layer."""
        ledger = self._ledger
        if not self._candidates[:, family].any() and not any(t and t.highest.any() for t in drawn):
            ledger.enter_nothing(slice(None), family, concepts)
            ledger.by_family["p_value"][:, family] = ledger.by_family["p_adjusted"][:, family] = 1
            return
        shape = (self._draws + 1, len(drawn), len(concepts))
        own = concepts - self._runs[family].start
        counts, squares, singles = np.zeros(shape, np.int32), np.zeros(shape[:2]), np.zeros(shape)
        for layer, (neurons, tally) in enumerate(zip(self._layers.values(), drawn, strict=True)):
            real = DrawTally.of_real(self.scores[concepts, neurons], tuple(limits[layer]))
            counts[0, layer], singles[0, layer] = real.counts[0], real.concept_squares[0]
            squares[0, layer] = real.squares[0]
            if tally:
                counts[1:, layer], squares[1:, layer] = tally.counts[:, own], tally.squares
                singles[1:, layer] = tally.concept_squares[:, own]
        ledger.enter(family, concepts, counts, squares, singles, counts[0])
