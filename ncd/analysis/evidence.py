"""Sets the real concepts beside their random ones: thresholds, chance levels and p-values."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import xarray as xr

from ncd.analysis.chance import FamilyTest, sweep
from ncd.analysis.ledger import Evidence, Facts, Ledger
from ncd.analysis.subsets import Subsets
from ncd.analysis.tally import Survey, Tally, bytes_needed
from ncd.core import budget
from ncd.reduce.profile import layer_runs
from ncd.stats import curves
from ncd.stats.detectors import Families, Rule, top_scores
from ncd.stats.scoring import Scoring

_MOST_AT_ONCE = 16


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
        # Per family, each neuron's top score.
        self._tops = [top_scores(scores[None, run])[1][0] for run in self.families.runs.values()]
        reach = np.array([[top[run].max() for top in self._tops] for run in self.layers.values()])
        self._steps = curves.step_for(reach if fdr else np.maximum(reach, self.thresholds))
        self._ledger = Ledger(
            self.layers, self.families, self.thresholds, self._steps, self._calibrates
        )

    def run(self, tests: Iterable[FamilyTest]) -> Evidence:
        """Run the families' tests. A family without one keeps NaN."""
        for some in self._few_at_a_time(tests):
            for test, tally in self._tally(some).items():
                self._enter(test, tally)
        self._ledger.adjust()
        if self._calibrates and self.fdr:
            self._keep_rate_over_all_rows(self.fdr)
        return self._ledger.labelled()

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
                    self._ledger.by_family[name][layer, test.family] = value
        return {test: survey.levels() for test, survey in surveys.items()}

    def _enter(self, test: FamilyTest, tally: Tally) -> None:
        ledger, family, draws = self._ledger, test.family, test.draws
        floor, ledger.floors[test.concepts] = draws.smallest_p(test.table)
        sizes = len(draws.samples), len(test.classes)
        ledger.facts[family] = Facts(draws.name, len(draws.rows), draws.exact, floor, *sizes)
        counts, squares, singles = (
            each.swapaxes(0, 1) for each in (tally.counts, tally.squares, tally.concept_squares)
        )
        real = self._real_counts(family)[:, test.concepts]
        # What is not listed is not significant. A family may be, without any threshold for a rate.
        singles[0, real == 0] = 0
        squares[0, ~real.any(axis=1) & (not self._calibrates)] = 0
        ledger.enter(family, test.concepts, counts, squares, singles, real)
        for layer, neurons in enumerate(self.layers.values()):
            ledger.enter_curve(layer, family, tally.histograms[layer], self._tops[family][neurons])

    def _real_counts(self, family: int) -> np.ndarray:
        """`layer × concept`: a family's detectors on all samples."""
        name, run = list(self.families.runs.items())[family]
        rule = Rule(Families(self.families.concepts, {name: run}), self.thresholds[:, [family]])
        found = (rule.detect(self.scores[:, own], i) for i, own in enumerate(self.layers.values()))
        return np.array([each.counts().sum(axis=-1) for each in found])

    def _keep_rate_over_all_rows(self, fdr: float) -> None:
        """Each row alone keeps the rate, but of many rows without detectors some would list one."""
        ledger = self._ledger
        self.thresholds[dropped := ledger.by_family["p_adjusted"] > fdr] = np.inf
        for family, run in enumerate(self.families.runs.values()):
            tested = run.start + np.flatnonzero(np.isfinite(ledger.floors[run]))
            ledger.enter_nothing(dropped[:, family], family, tested)
