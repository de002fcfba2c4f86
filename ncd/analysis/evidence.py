"""Sets the real concepts beside their random ones: thresholds, chance levels and p-values."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.analysis.chance import FamilyTest, sweep
from ncd.analysis.subsets import Subsets
from ncd.analysis.tally import Survey, Tally, bytes_needed
from ncd.core import budget
from ncd.method import curves
from ncd.method.detectors import Families, Rule, top_scores
from ncd.method.fdr import Calibration
from ncd.method.scoring import Scoring
from ncd.method.significance import adjusted_p_values, chance_levels, p_values
from ncd.reduce.profile import layer_runs

_MEASURES = ("chance", "chance_low", "chance_high", "p_value", "p_adjusted")
_FACTS = {"null": "", "tables": 1, "exact": False, "smallest_p": 1.0}
_FACTS |= {"test_samples": 0, "test_classes": 0}
_MOST_AT_ONCE = 16


class Evidence(NamedTuple):
    """`table` is `Dissection.evidence`, and `curve` has chance against the threshold."""

    table: xr.Dataset
    curve: xr.Dataset


class _Statistics(NamedTuple):
    """A family's statistics, as `draw × row of the summary`."""

    family: int
    concepts: np.ndarray
    by_layer: np.ndarray
    by_concept: np.ndarray


class ChanceTest:
    """Tests a profile's `concept × neuron` scores.

    Attributes:
        thresholds: Per layer and family. With `fdr`, None lets the test choose them.
    """

    def __init__(
        self,
        scoring: Scoring,
        profile: xr.Dataset,
        subsets: Subsets | None,
        scores: np.ndarray,
        thresholds: np.ndarray | None,
        fdr: float | None,
    ) -> None:
        self.scoring, self.scores, self.fdr = scoring, scores, fdr
        self.families, self.layers = scoring.traits.families, layer_runs(profile)
        self._sweep = partial(sweep, scoring=scoring, profile=profile, subsets=subsets)
        shape = (len(self.layers), len(self.families.runs))
        self._calibrates = thresholds is None
        self.thresholds = np.full(shape, np.inf) if thresholds is None else thresholds.copy()
        self._by_family = {name: np.full(shape, np.nan) for name in (*_MEASURES, "tested")}
        if self._calibrates:
            self._by_family |= {name: np.full(shape, np.nan) for name in Calibration._fields}
        self._by_family["threshold"] = self.thresholds
        self._by_concept = {name: np.full((shape[0], len(scores)), np.nan) for name in _MEASURES}
        self._floors = np.full(len(scores), np.nan)
        self._facts = {name: [value] * shape[1] for name, value in _FACTS.items()}
        self._curve = {name: np.full((*shape, curves.STEPS), np.nan) for name in curves.MEASURES}
        # Per family, each neuron's top score.
        self._tops = [top_scores(scores[None, run])[1][0] for run in self.families.runs.values()]
        reach = np.array([[top[run].max() for top in self._tops] for run in self.layers.values()])
        self._steps = curves.step_for(reach if fdr else np.maximum(reach, self.thresholds))

    def run(self, tests: Iterable[FamilyTest]) -> Evidence:
        """Run the families' tests. A family without one keeps NaN."""
        tested = [
            self._summarise(test, tally)
            for some in self._few_at_a_time(tests)
            for test, tally in self._tally(some).items()
        ]
        if tested:
            self._adjust(tested)
        if self._calibrates and self.fdr:
            self._keep_rate_over_all_rows(self.fdr)
        return self._labelled()

    def _few_at_a_time(self, tests: Iterable[FamilyTest]) -> Iterator[list[FamilyTest]]:
        """Tests that are run together share a pass over the data, and each holds its draws."""
        waiting: list[FamilyTest] = []
        held, neurons = 0, self.scores.shape[1]
        widest = max(run.stop - run.start for run in self.layers.values())
        for test in tests:
            draws = test.draws
            own = bytes_needed(len(self.layers), len(test.concepts), len(draws.rows))
            own += draws.rows.nbytes + draws.samples.nbytes
            # A calibration holds a layer's draws. Dealt labels come back to every layer.
            at_once = neurons if draws.per_sample else min(neurons, 2 * widest)
            own += 5 * len(draws.rows) * at_once * self._calibrates
            budget.require(own, f"Testing {len(draws.rows):,} draws", "use fewer draws or layers")
            waiting, held = [*waiting, test], held + own
            if len(waiting) == _MOST_AT_ONCE or held > budget.budget() / 8:
                yield waiting
                waiting, held = [], 0
        if waiting:
            yield waiting

    def _tally(self, tests: list[FamilyTest]) -> dict[FamilyTest, Tally]:
        levels = self._survey(tests) if self.fdr else {}
        tallies = {}
        for test in tests:
            limits, steps = self.thresholds[:, test.family], self._steps[:, test.family]
            tallies[test] = Tally(test, self.scores, limits, levels.get(test, limits), steps)
        self._sweep(tests, visit=lambda test, tops: tallies[test].add(tops))
        return tallies

    def _survey(self, tests: list[FamilyTest]) -> dict[FamilyTest, np.ndarray]:
        """Choose any thresholds that are open, and return the levels over which to rank draws."""
        runs, fdr = list(self.layers.values()), self.fdr if self._calibrates else None
        surveys = {test: Survey(test, self._tops[test.family], runs, fdr) for test in tests}
        self._sweep(tests, visit=lambda test, tops: surveys[test].add(tops))
        for test, survey in surveys.items():
            for layer, calibrator in enumerate(survey.calibrators):
                for name, value in calibrator.result._asdict().items():
                    self._by_family[name][layer, test.family] = value
        return {test: survey.levels() for test, survey in surveys.items()}

    def _summarise(self, test: FamilyTest, tally: Tally) -> _Statistics:
        """Fill in a family's results, but for the corrected p-values."""
        family, draws = test.family, test.draws
        counts, squares, singles = (
            each.swapaxes(0, 1) for each in (tally.counts, tally.squares, tally.concept_squares)
        )
        real = self._real_counts(family)[:, test.concepts]
        # What is not listed is not significant. A family may be, without any threshold for a rate.
        singles[0, real == 0] = 0
        squares[0, ~real.any(axis=1) & (not self._calibrates)] = 0
        per_concept = chance_levels(counts, real, draws.exact) | {"p_value": p_values(singles)}
        for name, values in per_concept.items():
            self._by_concept[name][:, test.concepts] = values
        per_family = chance_levels(counts.sum(axis=2), real.sum(axis=1), draws.exact)
        per_family |= {"p_value": p_values(squares), "tested": counts[0].sum(axis=1)}
        for name, values in per_family.items():
            self._by_family[name][:, family] = values

        for layer, neurons in enumerate(self.layers.values()):
            grid = self._steps[layer, family] * np.arange(curves.STEPS)
            whole = curves.count_above(self._tops[family][neurons], grid)
            curve = curves.beside_chance(tally.histograms[layer], whole, draws.exact)
            for name, values in curve.items():
                self._curve[name][layer, family] = values
        floor, self._floors[test.concepts] = draws.smallest_p(test.table)
        sizes = len(draws.samples), len(test.classes)
        facts = (draws.name, len(draws.rows), draws.exact, floor, *sizes)
        for name, fact in zip(_FACTS, facts, strict=True):
            self._facts[name][family] = fact
        return _Statistics(family, test.concepts, squares, singles.reshape(len(singles), -1))

    def _real_counts(self, family: int) -> np.ndarray:
        """`layer × concept`: a family's detectors on all samples."""
        name, run = list(self.families.runs.items())[family]
        rule = Rule(Families(self.families.concepts, {name: run}), self.thresholds[:, [family]])
        found = (rule.detect(self.scores[:, own], i) for i, own in enumerate(self.layers.values()))
        return np.array([each.counts().sum(axis=-1) for each in found])

    def _adjust(self, tested: list[_Statistics]) -> None:
        totals = adjusted_p_values([each.by_layer for each in tested])
        singles = adjusted_p_values([each.by_concept for each in tested])
        for each, total, single in zip(tested, totals, singles, strict=True):
            self._by_family["p_adjusted"][:, each.family] = total
            self._by_concept["p_adjusted"][:, each.concepts] = single.reshape(len(self.layers), -1)

    def _keep_rate_over_all_rows(self, fdr: float) -> None:
        """Each row alone keeps the rate, but of many rows without detectors some would list one."""
        dropped = self._by_family["p_adjusted"] > fdr
        self.thresholds[dropped] = np.inf
        sizes = [run.stop - run.start for run in self.families.runs.values()]
        concepts = dropped.repeat(sizes, axis=1) & np.isfinite(self._by_concept["chance"])
        for measure in _MEASURES:
            self._by_concept[measure][concepts] = measure.startswith("p_")
        for measure in ("chance", "chance_low", "chance_high", "tested"):
            self._by_family[measure][dropped] = 0

    def _labelled(self) -> Evidence:
        names = {
            "layer": self.layers,
            "family": self.families.runs,
            "concept": self.families.concepts,
        }
        labels = {dim: np.array(list(each), object) for dim, each in names.items()}
        cell = ("layer", "family")
        table: dict[str, Any] = {name: (cell, values) for name, values in self._by_family.items()}
        table |= {f"concept_{k}": (("layer", "concept"), v) for k, v in self._by_concept.items()}
        table |= {name: ("family", values) for name, values in self._facts.items()}
        table["concept_smallest_p"] = ("concept", self._floors)
        table["null"] = ("family", np.array(self._facts["null"], object))
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        return Evidence(
            xr.Dataset(table, labels), xr.Dataset(curve | {"step": (cell, self._steps)})
        )
