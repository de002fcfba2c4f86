"""Sets the real concepts beside their random ones: thresholds, chance levels and p-values."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr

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
    """The permutation test of all families. One that has no draws keeps NaN.

    Draw 0 is the real concepts. A draw's statistic is the summed squared excess of its top scores
    over a baseline. The draws are counted once at first limits, and again if those then move:

    | Concepts           | Threshold                   | Baseline                               |
    | traits, no rate    | as given                    | the threshold                          |
    | traits with a rate | the lowest that keeps it    | a typical draw's best score            |
    | annotations        | that, or as given if higher | that, or the given threshold if higher |

    Over a threshold that noise passes everywhere, one true detector would drown, and one that was
    fitted to the real concepts would favour them. Where no threshold keeps the rate, the result has
    an infinite one.

    Args:
        thresholds: Per layer and family.
        fdr: The false-discovery rate that the thresholds are to keep, if any.
        is_control: Whether they were fitted to it already. They then stay, and there is no curve.
    """

    def __init__(
        self,
        concepts: RandomConcepts,
        thresholds: np.ndarray,
        fdr: float | None,
        is_control: bool = False,
    ) -> None:
        self._concepts, self._fdr = concepts, 0 if is_control else fdr or 0
        shape = layers, families = thresholds.shape
        is_replaced = bool(fdr) and not concepts.threshold_is_floor
        self._fits_baseline = concepts.threshold_is_floor or is_replaced
        self._least_baseline = np.zeros(shape) if is_replaced else thresholds
        # A limit that has yet to be fitted starts at its floor, or else where nothing passes it.
        if is_replaced and not is_control:
            thresholds = np.full(shape, np.inf)
        has_no_guess = self._fits_baseline & (self._least_baseline == 0)
        baselines = np.where(has_no_guess, np.inf, self._least_baseline)
        self._steps = None if is_control else concepts.curve_steps(thresholds)
        steps = 0 if self._steps is None else self._steps
        self._limits = Limits.table(thresholds, baselines, steps, self._fdr)

        names = (*MEASURES, "tested", *(Calibration._fields if self._fdr else ()))
        self._by_family = {name: np.full(shape, np.nan) for name in names}
        self._by_family["threshold"] = thresholds.copy()
        count = len(concepts.families.concepts)
        self._by_concept = {name: np.full((layers, count), np.nan) for name in MEASURES}
        drawn = () if self._steps is None else curves.MEASURES
        self._curve = {name: np.full((*shape, curves.STEPS), np.nan) for name in drawn}
        self._facts = [Facts()] * families
        # By family: its tested concepts, and the `draw × row` statistics of the two summaries.
        self._tested: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def run(self) -> tuple[xr.Dataset, xr.Dataset]:
        """The `evidence` of a dissection, and its curve of chance against the threshold."""
        for batch in self._concepts.batches(self._held):
            self._test(batch)
            del batch  # before the next one is made
        if self._concepts.threshold_is_floor:
            families = (np.r_[run] for run in self._concepts.families.runs.values())
            passing = map(self._detectors, families, self._limits["threshold"].T)
            self._by_family["candidates"] = np.column_stack([each.sum(axis=1) for each in passing])
        self._adjust()
        return self._labelled()

    def _held(self) -> int:
        return sum(array.nbytes for arrays in self._tested.values() for array in arrays)

    def _test(self, batch: FamilyBatch) -> None:
        """Count the draws, and count them again wherever they move the limits."""
        counts = batch.draw(self._limits)
        thresholds, baselines = (self._limits[name].copy() for name in ("threshold", "baseline"))
        runs = list(self._concepts.layers.values())
        for family, concepts, facts in batch.tests:
            self._facts[family] = facts
            real = self._tops(concepts)[1]
            for layer, run in enumerate(runs):
                if (cell := (layer, family)) in counts:
                    self._record_curve(cell, counts[cell], real[run])
                    thresholds[cell], baselines[cell] = self._fit(cell, counts[cell], real[run])
        moved = (thresholds != self._limits["threshold"]) | (baselines != self._limits["baseline"])
        if moved.any():
            counts = {cell: kept for cell, kept in counts.items() if not moved[cell]}
            again = Limits.table(*np.where(moved, [thresholds, baselines], np.inf))
            counts = batch.draw(again) | counts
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

    def _record_curve(self, cell: Cell, counts: NullCounts, real: np.ndarray) -> None:
        if step := counts.limits.step:
            passing = curves.count_above(real, step * np.arange(curves.STEPS))
            exact = self._facts[cell[1]].exact
            for name, values in curves.beside_chance(counts.curve, passing, exact).items():
                self._curve[name][cell] = values

    def _fit(self, cell: Cell, counts: NullCounts, real: np.ndarray) -> tuple[float, float]:
        """The threshold and the baseline, given the first count and the `real` top scores."""
        threshold, baseline, _, _ = counts.limits
        if self._fits_baseline:
            baseline = max(self._least_baseline[cell], np.median(counts.highest))
        if self._fdr and (chosen := counts.calibrate(real)):
            for name, value in chosen._asdict().items():
                self._by_family[name][cell] = value
            threshold = threshold if np.isinf(chosen.threshold) else chosen.threshold
        return threshold, baseline

    def _record(
        self, test: FamilyTest, by_layer: list[NullCounts | None], real: np.ndarray
    ) -> None:
        """Fill in a family's results, but for the corrected p. `real` counts on all samples."""
        family, concepts, facts = test
        if not real.any() and not any(own and own.highest[1:].any() for own in by_layer):
            self._record_nothing(np.arange(len(real)), family, concepts)
            self._by_family["p_value"][:, family] = self._by_family["p_adjusted"][:, family] = 1
            return
        empty = NullCounts((facts.tables, len(concepts)), Limits(np.inf, np.inf), 0)
        counts, squares, concept_squares = (
            np.stack([getattr(each or empty, name) for each in by_layer], axis=1)
            for name in ("counts", "squares", "concept_squares")
        )
        if not self._concepts.threshold_is_floor:
            # What is not listed is not significant. A family may be, with no threshold for a rate.
            concept_squares[0, real == 0] = 0
            squares[0, ~real.any(axis=1) & (not self._fdr)] = 0
        per_concept = chance_levels(counts, real, facts.exact)
        for name, values in (per_concept | {"p_value": p_values(concept_squares)}).items():
            self._by_concept[name][:, concepts] = values
        per_family = chance_levels(counts.sum(axis=2), real.sum(axis=1), facts.exact)
        per_family |= {"p_value": p_values(squares), "tested": counts[0].sum(axis=1)}
        for name, values in per_family.items():
            self._by_family[name][:, family] = values
        self._tested[family] = concepts, squares, concept_squares.reshape(len(squares), -1)

    def _record_nothing(self, layers: np.ndarray, family: int, concepts: np.ndarray) -> None:
        """Where a family lists no detector at any threshold, its counts are 0 and p is 1."""
        for name in MEASURES:
            self._by_concept[name][layers[:, None], concepts] = 1 if name.startswith("p_") else 0
        for name in ("chance", "chance_low", "chance_high", "tested"):
            self._by_family[name][layers, family] = 0

    def _adjust(self) -> None:
        """Correct the p-values over all rows, and list no detectors where that passes the rate."""
        if not self._tested:
            return
        tested, by_layer, by_concept = zip(*self._tested.values(), strict=True)
        of_families = of_concepts = adjusted_p_values(by_layer)
        if not all(map(np.array_equal, by_layer, by_concept)):
            of_concepts = adjusted_p_values(by_concept)
        rows = zip(self._tested, tested, of_families, of_concepts, strict=True)
        for family, concepts, family_p, concept_p in rows:
            self._by_family["p_adjusted"][:, family] = family_p
            self._by_concept["p_adjusted"][:, concepts] = concept_p.reshape(len(family_p), -1)
            # Each row alone keeps the rate, but of many rows without detectors some would list one.
            dropped = family_p > (self._fdr or 1)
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
        table["concept_smallest_p"] = ("concept", self._concepts.smallest_p)
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        curve |= {} if self._steps is None else {"step": (cell, self._steps)}
        labels = {dim: np.array(list(each), object) for dim, each in names.items()}
        return xr.Dataset(table, labels), xr.Dataset(curve)
