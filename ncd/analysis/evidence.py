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
# By layer and family. One is left out if neither its real concepts nor any draw can pass.
Counts = dict[tuple[int, int], NullCounts]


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


class Batch(NamedTuple):
    """Tests that share passes. `draw` counts their draws, under `layer × family × Limits`."""

    tests: list[FamilyTest]
    draw: Callable[[np.ndarray], Counts]


class RandomConcepts(Protocol):
    """The real concepts of a dissection and their draws.

    Attributes:
        keeps_threshold: Whether the threshold holds beside a false-discovery rate, which then only
            raises it. Else a rate replaces it.
        layers: Each layer's run of the neurons.
        scores: `concept × neuron`. Those of a batch need be there only once it has been counted.
        smallest_p: Likewise, the smallest possible p of each concept.
    """

    keeps_threshold: bool
    families: Families
    layers: dict[str, slice]
    scores: np.ndarray
    smallest_p: np.ndarray

    def curve_steps(self, thresholds: np.ndarray) -> np.ndarray | None:
        """Per layer and family, the step of the curve of chance. None if no curve is kept."""

    def batches(self, held: Callable[[], int]) -> Iterator[Batch]:
        """All families. `held` tells how many bytes the results take by then."""

    def profile(self) -> xr.Dataset:
        """The statistics behind the scores, once all batches have been counted."""


class ChanceTest:
    """Building it runs the test. A family that has none keeps NaN.

    Args:
        thresholds: Per layer and family.
        fdr: The rate that the thresholds are to keep, if any.
        is_control: Whether they were fitted already. They then stay, and there is no curve.

    Attributes:
        evidence: That of the dissection.
        curve: Chance against the threshold.
    """

    def __init__(
        self,
        nulls: RandomConcepts,
        thresholds: np.ndarray,
        fdr: float | None,
        is_control: bool = False,
    ) -> None:
        self._nulls, self._fdr, shape = nulls, 0 if is_control else fdr or 0, thresholds.shape
        if self._fdr and not nulls.keeps_threshold:
            thresholds = np.full(shape, np.inf)
        # Over a threshold that noise passes everywhere, one true detector would drown. One that was
        # fitted to the real table would favour it. So there, the level is a typical draw's best.
        self._adapts = nulls.keeps_threshold or bool(fdr)
        self._lowest = np.zeros(shape) if fdr and not nulls.keeps_threshold else thresholds
        steps = None if is_control else nulls.curve_steps(thresholds)
        levels = np.where(self._adapts & (self._lowest == 0), np.inf, self._lowest)
        parts = np.broadcast_arrays(thresholds, levels, 0 if steps is None else steps, self._fdr)
        self._limits, self._facts = np.stack(parts, axis=-1), [Facts()] * shape[1]

        names = (*MEASURES, "tested", *Calibration._fields * bool(self._fdr))
        self._by_family = {name: np.full(shape, np.nan) for name in names}
        self._by_family["threshold"] = thresholds.copy()
        concepts = (shape[0], len(nulls.families.concepts))
        self._by_concept = {name: np.full(concepts, np.nan) for name in MEASURES}
        drawn = () if steps is None else curves.MEASURES
        self._curve = {name: np.full((*shape, curves.STEPS), np.nan) for name in drawn}
        # By family: its tested concepts, and the `draw × row` statistics of the two summaries.
        self._tested: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

        for batch in nulls.batches(self._held):
            self._run(batch)
            del batch  # before the next one is made
        if nulls.keeps_threshold:
            families = (np.r_[run] for run in nulls.families.runs.values())
            passing = map(self._detectors, families, thresholds.T)
            self._by_family["candidates"] = np.column_stack([each.sum(axis=1) for each in passing])
        self._adjust()
        self.evidence, self.curve = self._labelled(steps)

    def _held(self) -> int:
        return sum(array.nbytes for own in self._tested.values() for array in own)

    def _run(self, batch: Batch) -> None:
        """Count the draws, and count them again wherever they move the threshold or the level."""
        counts, settled = batch.draw(self._limits), self._limits.copy()
        runs = list(self._nulls.layers.values())
        for family, concepts, facts in batch.tests:
            sizes, self._facts[family] = self._tops(concepts)[1], facts
            for layer, run in enumerate(runs):
                if own := counts.get((layer, family)):
                    settled[layer, family, :2] = self._settle(layer, family, own, sizes[run])
        if (moved := (settled != self._limits).any(axis=2)).any():
            again = np.zeros_like(settled)
            again[..., :2] = np.where(moved[..., None], settled[..., :2], np.inf)
            counts = {cell: own for cell, own in counts.items() if not moved[cell]}
            counts = batch.draw(again) | counts
        for test in batch.tests:
            by_layer = [counts.get((layer, test.family)) for layer in range(len(runs))]
            self._enter(test, by_layer, self._detectors(test.concepts, settled[:, test.family, 0]))

    def _tops(self, concepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each neuron's top one among some real concepts, and the size of that score."""
        top, sizes = top_scores(self._nulls.scores[None, concepts])
        return top[0], sizes[0]

    def _detectors(self, concepts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """`layer × concept`: their detectors on all samples, given each layer's threshold."""
        (top, sizes), size = self._tops(concepts), len(concepts)
        layers = zip(self._nulls.layers.values(), thresholds, strict=True)
        return np.array(
            [np.bincount(top[run][sizes[run] > t], minlength=size) for run, t in layers]
        )

    def _settle(
        self, layer: int, family: int, counts: NullCounts, real: np.ndarray
    ) -> tuple[float, float]:
        """Draw a curve, and choose the threshold to count at and the level to rank draws over."""
        threshold, level, step, _ = counts.limits
        if step:
            whole = curves.count_above(real, step * np.arange(curves.STEPS))
            exact = self._facts[family].exact
            for name, values in curves.beside_chance(counts.curve, whole, exact).items():
                self._curve[name][layer, family] = values
        if self._adapts:
            level = max(self._lowest[layer, family], np.median(counts.highest))
        if self._fdr and (chosen := counts.calibrate(real)):
            for name, value in chosen._asdict().items():
                self._by_family[name][layer, family] = value
            threshold = threshold if np.isinf(chosen.threshold) else chosen.threshold
        return threshold, level

    def _enter(self, test: FamilyTest, by_layer: list[NullCounts | None], real: np.ndarray) -> None:
        """Fill in a family's results, but for the corrected p. `real` counts on all samples."""
        family, concepts, facts = test
        if not real.any() and not any(own and own.highest[1:].any() for own in by_layer):
            self._enter_nothing(np.arange(len(real)), family, concepts)
            self._by_family["p_value"][:, family] = self._by_family["p_adjusted"][:, family] = 1
            return
        empty = NullCounts((facts.tables, len(concepts)), Limits(np.inf, np.inf), 0)
        counts, squares, singles = (
            np.stack([getattr(own or empty, name) for own in by_layer], axis=1)
            for name in ("counts", "squares", "concept_squares")
        )
        if not self._nulls.keeps_threshold:
            # What is not listed is not significant. A family may be, with no threshold for a rate.
            singles[0, real == 0] = 0
            squares[0, ~real.any(axis=1) & (not self._fdr)] = 0
        per_concept = chance_levels(counts, real, facts.exact) | {"p_value": p_values(singles)}
        for name, values in per_concept.items():
            self._by_concept[name][:, concepts] = values
        per_family = chance_levels(counts.sum(axis=2), real.sum(axis=1), facts.exact)
        per_family |= {"p_value": p_values(squares), "tested": counts[0].sum(axis=1)}
        for name, values in per_family.items():
            self._by_family[name][:, family] = values
        self._tested[family] = concepts, squares, singles.reshape(len(singles), -1)

    def _enter_nothing(self, layers: np.ndarray, family: int, concepts: np.ndarray) -> None:
        """Note that neither the real concepts nor any draw has a detector in some layers."""
        for name in MEASURES:
            self._by_concept[name][layers[:, None], concepts] = name.startswith("p_")
        for name in ("chance", "chance_low", "chance_high", "tested"):
            self._by_family[name][layers, family] = 0

    def _adjust(self) -> None:
        """Correct the p-values over all rows, and list no detectors where that passes the rate."""
        if not self._tested:
            return
        tested, by_layer, by_concept = zip(*self._tested.values(), strict=True)
        totals = singles = adjusted_p_values(by_layer)
        if not all(map(np.array_equal, by_layer, by_concept)):
            singles = adjusted_p_values(by_concept)
        for family, concepts, total, single in zip(
            self._tested, tested, totals, singles, strict=True
        ):
            self._by_family["p_adjusted"][:, family] = total
            self._by_concept["p_adjusted"][:, concepts] = single.reshape(len(total), -1)
            # Each row alone keeps the rate, but of many rows without detectors some would list one.
            dropped = total > (self._fdr or 1)
            if self._nulls.keeps_threshold:
                dropped &= self._by_family["candidates"][:, family] > 0
            else:
                self._enter_nothing(np.flatnonzero(dropped), family, concepts)
            self._by_family["threshold"][dropped, family] = np.inf

    def _labelled(self, steps: np.ndarray | None) -> tuple[xr.Dataset, xr.Dataset]:
        nulls, cell = self._nulls, ("layer", "family")
        names = nulls.layers, nulls.families.runs, nulls.families.concepts
        table: dict[str, Any] = {name: (cell, values) for name, values in self._by_family.items()}
        table |= {f"concept_{k}": (("layer", "concept"), v) for k, v in self._by_concept.items()}
        for name, values in zip(Facts._fields, zip(*self._facts, strict=True), strict=True):
            table[name] = ("family", np.array(values, object if name == "null" else None))
        table["concept_smallest_p"] = ("concept", nulls.smallest_p)
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        curve |= {} if steps is None else {"step": (cell, steps)}
        labels = {
            k: np.array(list(v), object) for k, v in zip((*cell, "concept"), names, strict=True)
        }
        return xr.Dataset(table, labels), xr.Dataset(curve)
