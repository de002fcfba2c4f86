"""Sets the real concepts beside their random ones: thresholds, chance levels and p-values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.analysis.chance import FamilyTest, Tops, sweep
from ncd.analysis.subsets import Subsets
from ncd.core import budget
from ncd.method import curves
from ncd.method.detectors import Families, Rule, rival_scores, top_scores
from ncd.method.fdr import Calibration, Calibrator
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


@dataclass
class _Tally:
    """What the draws of one test get. But for `rivals`, each array's first axis is the layer.

    A single concept's draws compete for neurons with the other real concepts, and not with their
    draws, which would hand it the neurons of a stronger one.
    """

    count_above: np.ndarray
    rank_above: np.ndarray
    rivals: np.ndarray
    counts: np.ndarray
    squares: np.ndarray
    concept_squares: np.ndarray
    steps: np.ndarray


def bytes_needed(layers: int, concepts: int, draws: int) -> int:
    """The memory for the statistics of some concepts' draws."""
    return layers * (12 * concepts * (draws + 1) + 4 * curves.STEPS * min(draws + 1, curves.DRAWS))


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
            self._by_family |= {name: np.full(shape, np.nan) for name in Calibration._fields[1:]}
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
        squares: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = []
        for some in self._few_at_a_time(tests):
            for test, tally in self._tally(some).items():
                squares.append((test.family, test.concepts, *self._summarise(test, tally)))
        if squares:
            self._adjust(*zip(*squares, strict=True))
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
            if self._calibrates:  # dealt labels come back to every layer in each pass
                own += (
                    5
                    * len(draws.rows)
                    * (neurons if draws.per_sample else min(neurons, 2 * widest))
                )
            budget.require(own, f"Testing {len(draws.rows):,} draws", "use fewer draws or layers")
            waiting, held = [*waiting, test], held + own
            if len(waiting) == _MOST_AT_ONCE or held > budget.budget() / 8:
                yield waiting
                waiting, held = [], 0
        if waiting:
            yield waiting

    def _tally(self, tests: list[FamilyTest]) -> dict[FamilyTest, _Tally]:
        from ncd.method.kernels import count_steps, sum_squares, tally_tops

        levels = self._fit_thresholds(tests) if self.fdr else {}
        tallies = {}
        for test in tests:
            draws, limits = len(test.draws.rows), self.thresholds[:, test.family]
            shape = (len(self.layers), draws, len(test.concepts))
            steps = np.zeros((shape[0], min(draws, curves.DRAWS), curves.STEPS), np.int32)
            arrays = np.zeros(shape, np.int32), np.zeros(shape[:2]), np.zeros(shape), steps
            rivals = rival_scores(self.scores[test.concepts])
            tallies[test] = _Tally(limits, levels.get(test, limits), rivals, *arrays)

        def add(test: FamilyTest, tops: Tops) -> None:
            tally, place = tallies[test], (tops.layer, tops.draws)
            limits = tally.count_above[tops.layer], tally.rank_above[tops.layer]
            tally_tops(
                tops.concepts, tops.sizes, *limits, tally.counts[place], tally.squares[place]
            )
            rivals = np.ascontiguousarray(tally.rivals[:, tops.neurons])
            sum_squares(tops.scores, rivals, limits[1], tally.concept_squares[place])
            count_steps(tops.sizes, self._steps[tops.layer, test.family], tally.steps[place])

        self._sweep(tests, visit=add)
        return tallies

    def _fit_thresholds(self, tests: list[FamilyTest]) -> dict[FamilyTest, np.ndarray]:
        """Calibrate the thresholds, and return the level per layer above which draws are ranked.

        A threshold fitted to the real table would flatter it. The level is the best score of a
        typical draw, which treats all draws alike.
        """
        runs = list(self.layers.values())
        calibrators = {
            (test, layer): Calibrator(
                self._tops[test.family][run], len(test.draws.rows), self.fdr or 0
            )
            for test in tests
            for layer, run in enumerate(runs)
        }
        highest = {test: np.zeros((len(runs), len(test.draws.rows))) for test in tests}

        def add(test: FamilyTest, tops: Tops) -> None:
            own = highest[test][tops.layer, tops.draws]
            np.maximum(own, tops.sizes.max(axis=1), out=own)
            start = runs[tops.layer].start
            units = slice(tops.neurons.start - start, tops.neurons.stop - start)
            if self._calibrates:
                calibrators[test, tops.layer].add(tops.sizes, tops.draws, units)

        self._sweep(tests, visit=add)
        for (test, layer), calibrator in calibrators.items() if self._calibrates else ():
            found = calibrator.result
            self.thresholds[layer, test.family] = found.threshold
            self._by_family["best_fdr"][layer, test.family] = found.best_fdr
            self._by_family["best_threshold"][layer, test.family] = found.best_threshold
        return {test: np.median(each, axis=1) for test, each in highest.items()}

    def _summarise(self, test: FamilyTest, tally: _Tally) -> tuple[np.ndarray, np.ndarray]:
        """Fill in a family's results. Returns its and its concepts' statistics, by draw."""
        family, draws = test.family, test.draws
        name, run = list(self.families.runs.items())[family]
        alone = Families(self.families.concepts[run], {name: slice(0, None)})
        rule, whole = Rule(alone, self.thresholds[:, [family]]), []
        for layer, neurons in enumerate(self.layers.values()):
            whole.append(rule.detect(self.scores[run, neurons], layer).counts().sum(axis=-1))
            grid = self._steps[layer, family] * np.arange(curves.STEPS)
            real = curves.count_above(self._tops[family][neurons], grid)
            for measure, values in curves.beside_chance(
                tally.steps[layer], real, draws.exact
            ).items():
                self._curve[measure][layer, family] = values
        real = np.array(whole)[:, test.concepts - run.start]
        counts, squares, singles = (
            each.swapaxes(0, 1) for each in (tally.counts, tally.squares, tally.concept_squares)
        )
        # What is not listed is not significant. A family may be, without any threshold for a rate.
        singles[0, real == 0] = 0
        squares[0, ~real.any(axis=1) & (not self._calibrates)] = 0
        for measure, values in chance_levels(counts, real, draws.exact).items():
            self._by_concept[measure][:, test.concepts] = values
        for measure, values in chance_levels(counts.sum(2), real.sum(1), draws.exact).items():
            self._by_family[measure][:, family] = values
        self._by_family["tested"][:, family] = counts[0].sum(axis=1)
        self._by_family["p_value"][:, family] = p_values(squares)
        self._by_concept["p_value"][:, test.concepts] = p_values(singles)
        floor, self._floors[test.concepts] = draws.smallest_p(test.table)
        facts = (draws.name, len(draws.rows), draws.exact, floor)
        for fact, value in zip(
            _FACTS, (*facts, len(draws.samples), len(test.classes)), strict=True
        ):
            self._facts[fact][family] = value
        return squares, singles

    def _adjust(self, families: Any, concepts: Any, squares: Any, by_concept: Any) -> None:
        totals = adjusted_p_values(squares)
        singles = adjusted_p_values([each.reshape(len(each), -1) for each in by_concept])
        for family, own, total, single in zip(families, concepts, totals, singles, strict=True):
            self._by_family["p_adjusted"][:, family] = total
            self._by_concept["p_adjusted"][:, own] = single.reshape(len(self.layers), -1)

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
        table: dict[str, Any] = {"threshold": (cell, self.thresholds)}
        table |= {name: (cell, values) for name, values in self._by_family.items()}
        table |= {f"concept_{k}": (("layer", "concept"), v) for k, v in self._by_concept.items()}
        table |= {name: ("family", values) for name, values in self._facts.items()}
        table["concept_smallest_p"] = ("concept", self._floors)
        table["null"] = ("family", np.array(self._facts["null"], object))
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        return Evidence(
            xr.Dataset(table, labels), xr.Dataset(curve | {"step": (cell, self._steps)})
        )
