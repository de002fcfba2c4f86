"""Sets the real concepts beside their random ones: thresholds, chance levels and p-values."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr

from ncd.analysis.best_neurons import BestNeurons, Statistics, described
from ncd.stats import curves
from ncd.stats.counts import Calibration, Limits, NullCounts
from ncd.stats.detectors import Families, top_scores
from ncd.stats.significance import adjusted_p_values, chance_levels, p_values

MEASURES = ("chance", "chance_low", "chance_high", "p_value", "p_adjusted")
# A layer and a family, as numbers.
Cell = tuple[int, int]
# A cell is left out if neither its real concepts nor any draw can pass.
Counts = dict[Cell, NullCounts]


class Facts(NamedTuple):
    """How one family was tested. `Dissection.evidence` describes each."""

    null: str = ""
    tables: int = 1
    exact: bool = False
    smallest_p: float = 1.0
    test_samples: int = 0
    test_classes: int = 0


class FamilyTest(NamedTuple):
    """A family's number, those of its concepts that are tested, and how they are."""

    family: int
    concepts: np.ndarray
    facts: Facts


class FamilyBatch(NamedTuple):
    """Tests that share passes. `draw` counts their draws, under a `Limits.table`."""

    tests: list[FamilyTest]
    draw: Callable[[np.ndarray], Counts]


class RandomConcepts(Protocol):
    """The real concepts of a dissection and their draws.

    Attributes:
        threshold_is_floor: Whether a false-discovery rate only raises the threshold, as it does for
            annotations. For traits, it replaces the threshold.
        layers: Each layer's run of the neurons.
        scores: `concept × neuron`. Those of a batch need be there only once it has been counted.
        smallest_p: Likewise, the smallest possible p of each concept.
    """

    threshold_is_floor: bool
    families: Families
    layers: dict[str, slice]
    scores: np.ndarray
    smallest_p: np.ndarray

    def curve_steps(self, thresholds: np.ndarray) -> np.ndarray | None:
        """Per layer and family, the step of the curve of chance. None if no curve is kept."""

    def batches(self, held: Callable[[], int]) -> Iterator[FamilyBatch]:
        """All families. `held` tells how many bytes the results take by then."""

    def profile(self) -> xr.Dataset:
        """The statistics behind the scores, once all batches have been counted."""


class ChanceTest:
    """Counts the detectors of all families' draws. One that has no draws keeps NaN.

    Draw 0 is the real concepts. The draws are counted once, and again if a rate then moves the
    thresholds. Where no threshold keeps the rate, the result has an infinite one.

    Args:
        thresholds: Per layer and family.
        fdr: The false-discovery rate that the thresholds are to keep, if any.
        test: It gives the p-values. Without it, as under a plugin's null, the counted draws are
            ranked by their best scores.
        is_control: Whether the thresholds were fitted already. They stay, and there is no curve.
    """

    def __init__(
        self,
        concepts: RandomConcepts,
        thresholds: np.ndarray,
        fdr: float | None,
        test: BestNeurons | None,
        is_control: bool = False,
    ) -> None:
        self._concepts, self._fdr, self._best = concepts, 0 if is_control else fdr or 0, test
        shape = layers, families = thresholds.shape
        if self._fdr and not concepts.threshold_is_floor:
            thresholds = np.full(shape, np.inf)  # nothing passes until they are fitted
        self._steps = None if is_control else concepts.curve_steps(thresholds)
        self._limits = Limits.table(
            thresholds, 0 if self._steps is None else self._steps, self._fdr
        )

        names = (*MEASURES, "tested", *(Calibration._fields if self._fdr else ()))
        self._by_family = {name: np.full(shape, np.nan) for name in names}
        self._by_family["threshold"] = thresholds.copy()
        count = len(concepts.families.concepts)
        self._by_concept = {name: np.full((layers, count), np.nan) for name in MEASURES}
        drawn = () if self._steps is None else curves.MEASURES
        self._curve = {name: np.full((*shape, curves.STEPS), np.nan) for name in drawn}
        self._facts, self._statistics = [Facts()] * families, dict[int, Statistics]()

    def run(self) -> tuple[xr.Dataset, xr.Dataset]:
        """The `evidence` of a dissection, and its curve of chance against the threshold."""
        for batch in self._concepts.batches(self._held):
            self._test(batch)
            del batch  # before the next one is made
        if self._concepts.threshold_is_floor:
            passing = self._all_detectors(self._limits["threshold"])
            self._by_family["candidates"] = np.column_stack([each.sum(axis=1) for each in passing])
        self._conclude(self._best.statistics() if self._best else self._statistics)
        return self._labelled()

    def _held(self) -> int:
        return sum(each.values.nbytes for each in self._statistics.values())

    def _test(self, batch: FamilyBatch) -> None:
        """Count the draws, and count them again wherever they move the thresholds."""
        counts, thresholds = batch.draw(self._limits), self._limits["threshold"].copy()
        runs = list(self._concepts.layers.values())
        for family, concepts, facts in batch.tests:
            self._facts[family] = facts
            real = self._tops(concepts)[1]
            for layer, run in enumerate(runs):
                if (cell := (layer, family)) in counts:
                    self._record_curve(cell, counts[cell], real[run])
                    thresholds[cell] = self._fit(cell, counts[cell], real[run])
        if (moved := thresholds != self._limits["threshold"]).any():
            counts = {cell: kept for cell, kept in counts.items() if not moved[cell]}
            counts = batch.draw(Limits.table(np.where(moved, thresholds, np.inf))) | counts
        for test in batch.tests:
            by_layer = [counts.get((layer, test.family)) for layer in range(len(runs))]
            self._record(test, by_layer, self._detectors(test.concepts, thresholds[:, test.family]))

    def _tops(self, concepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each neuron's top one among some real concepts, and the size of that score."""
        top, sizes = top_scores(self._concepts.scores[None, concepts])
        return top[0], sizes[0]

    def _detectors(self, concepts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """`layer × concept`: their detectors on all samples, given each layer's threshold."""
        (top, sizes), size = self._tops(concepts), len(concepts)
        layers = zip(self._concepts.layers.values(), thresholds, strict=True)
        return np.array(
            [np.bincount(top[run][sizes[run] > t], minlength=size) for run, t in layers]
        )

    def _all_detectors(self, thresholds: np.ndarray) -> list[np.ndarray]:
        """Those of each family, given the `layer × family` thresholds."""
        families = (np.r_[run] for run in self._concepts.families.runs.values())
        return list(map(self._detectors, families, thresholds.T))

    def _record_curve(self, cell: Cell, counts: NullCounts, real: np.ndarray) -> None:
        if step := counts.limits.step:
            passing = curves.count_above(real, step * np.arange(curves.STEPS))
            exact = self._facts[cell[1]].exact
            for name, values in curves.beside_chance(counts.curve, passing, exact).items():
                self._curve[name][cell] = values

    def _fit(self, cell: Cell, counts: NullCounts, real: np.ndarray) -> float:
        """The threshold at which to count, given the first count and the `real` top scores."""
        if self._fdr and (chosen := counts.calibrate(real)):
            for name, value in chosen._asdict().items():
                self._by_family[name][cell] = value
            if np.isfinite(chosen.threshold):
                return chosen.threshold
        return counts.limits.threshold

    def _record(
        self, test: FamilyTest, by_layer: list[NullCounts | None], real: np.ndarray
    ) -> None:
        """Fill in a family's chance levels. `real` counts on all samples."""
        family, concepts, facts = test
        if self._best and not real.any() and not any(a and a.counts.any() for a in by_layer):
            self._record_nothing(np.arange(len(real)), family, concepts)
            return
        empty = NullCounts((facts.tables, len(concepts)), Limits(np.inf), 0)
        counts = np.stack([(each or empty).counts for each in by_layer], axis=1)
        for name, values in chance_levels(counts, real, facts.exact).items():
            self._by_concept[name][:, concepts] = values
        per_family = chance_levels(counts.sum(axis=2), real.sum(axis=1), facts.exact)
        for name, values in (per_family | {"tested": counts[0].sum(axis=1)}).items():
            self._by_family[name][:, family] = values
        if not self._best:
            best = np.stack([(each or empty).best for each in by_layer], axis=1)
            self._statistics[family] = Statistics(concepts, best**2, np.zeros(len(concepts)))

    def _record_nothing(self, layers: np.ndarray, family: int, concepts: np.ndarray) -> None:
        """Where a family lists no detector at any threshold, its counts are 0."""
        for name in ("chance", "chance_low", "chance_high"):
            self._by_concept[name][layers[:, None], concepts] = 0
            self._by_family[name][layers, family] = self._by_family["tested"][layers, family] = 0

    def _conclude(self, statistics: dict[int, Statistics]) -> None:
        """The p-values, alone and corrected over all rows. No detector is listed past the rate."""
        if not statistics:
            return
        by_layer = [each.values.sum(axis=2) for each in statistics.values()]
        by_concept = [each.values.reshape(len(each.values), -1) for each in statistics.values()]
        of_families = of_concepts = adjusted_p_values(by_layer)
        if any(len(each.concepts) > 1 for each in statistics.values()):
            of_concepts = adjusted_p_values(by_concept)
        for place, (family, (concepts, values, least)) in enumerate(statistics.items()):
            shape, floor = values.shape[1:], least[0] * (len(concepts) == 1)
            self._by_concept["p_value"][:, concepts] = p_values(values).clip(least)
            self._by_concept["p_adjusted"][:, concepts] = (
                of_concepts[place].reshape(shape).clip(least)
            )
            self._by_family["p_value"][:, family] = p_values(by_layer[place]).clip(floor)
            self._by_family["p_adjusted"][:, family] = adjusted = of_families[place].clip(floor)
            # Each row alone keeps the rate, but of many rows without detectors some would list one.
            dropped = adjusted > (self._fdr or 1)
            if self._concepts.threshold_is_floor:
                dropped &= self._by_family["candidates"][:, family] > 0
            else:
                self._record_nothing(np.flatnonzero(dropped), family, concepts)
            self._by_family["threshold"][dropped, family] = np.inf

    def _labelled(self) -> tuple[xr.Dataset, xr.Dataset]:
        families, cell = self._concepts.families, ("layer", "family")
        names = {
            "layer": self._concepts.layers,
            "family": families.runs,
            "concept": families.concepts,
        }
        table: dict[str, Any] = {name: (cell, values) for name, values in self._by_family.items()}
        table |= {f"concept_{k}": (("layer", "concept"), v) for k, v in self._by_concept.items()}
        for name, values in zip(Facts._fields, zip(*self._facts, strict=True), strict=True):
            table[name] = ("family", np.array(values, object if name == "null" else None))
        table["concept_smallest_p"] = ("concept", (self._best or self._concepts).smallest_p)
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        curve |= {} if self._steps is None else {"step": (cell, self._steps)}
        labels = {dim: np.array(list(each), object) for dim, each in names.items()}
        facts = {}
        if self._best:
            counts = self._all_detectors(self._by_family["threshold"])
            facts = self._best.described(self._by_concept["p_adjusted"], np.hstack(counts))
        return described(xr.Dataset(table, labels), facts), xr.Dataset(curve)
