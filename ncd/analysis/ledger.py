"""`Ledger`: from what real and random concepts get to the table of chance levels and p-values."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.stats import curves
from ncd.stats.detectors import Families
from ncd.stats.fdr import Calibration
from ncd.stats.significance import adjusted_p_values, chance_levels, p_values

MEASURES = ("chance", "chance_low", "chance_high", "p_value", "p_adjusted")


class Evidence(NamedTuple):
    """`table` is `Dissection.evidence`, and `curve` has chance against the threshold."""

    table: xr.Dataset
    curve: xr.Dataset


class Facts(NamedTuple):
    """How one family was tested. `Dissection.evidence` describes each."""

    null: str = ""
    tables: int = 1
    exact: bool = False
    smallest_p: float = 1.0
    test_samples: int = 0
    test_classes: int = 0


class _Statistics(NamedTuple):
    """A family's statistics, as `draw × row of the summary`."""

    family: int
    concepts: np.ndarray
    by_layer: np.ndarray
    by_concept: np.ndarray


class Ledger:
    """Takes in each family's test. A family without one keeps NaN.

    Args:
        thresholds: Per layer and family. They become `by_family["threshold"]`.
        steps: Those of the curves, per layer and family; None if there are no curves.
        calibrates: Whether thresholds are chosen for a false-discovery rate.

    Attributes:
        by_family: Each measure, as `layer × family`.
        by_concept: Each measure, as `layer × concept`.
        floors: Each concept's smallest possible p.
    """

    def __init__(
        self,
        layers: Iterable[str],
        families: Families,
        thresholds: np.ndarray,
        steps: np.ndarray | None,
        calibrates: bool,
    ) -> None:
        self._layers, self._families, self._steps = list(layers), families, steps
        shape, concepts = thresholds.shape, len(families.concepts)
        names = (*MEASURES, "tested", *Calibration._fields * calibrates)
        self.by_family = {name: np.full(shape, np.nan) for name in names}
        self.by_family["threshold"] = thresholds
        self.by_concept = {name: np.full((shape[0], concepts), np.nan) for name in MEASURES}
        self.floors, self.facts = np.full(concepts, np.nan), [Facts()] * shape[1]
        drawn = () if steps is None else curves.MEASURES
        self._curve = {name: np.full((*shape, curves.STEPS), np.nan) for name in drawn}
        self._tested: list[_Statistics] = []

    @property
    def nbytes(self) -> int:
        """The memory that the draws' statistics take."""
        return sum(each.by_layer.nbytes + each.by_concept.nbytes for each in self._tested)

    def enter(
        self,
        family: int,
        concepts: np.ndarray,
        counts: np.ndarray,
        squares: np.ndarray,
        singles: np.ndarray,
        real: np.ndarray,
    ) -> None:
        """Fill in a family's results, but for the corrected p-values. Its `facts` come first.

        `counts` and `singles` are `draw × layer × concept`, and `squares` are `draw × layer`. Draw
        0 is the real one, and `real` has its counts on all samples.
        """
        exact = self.facts[family].exact
        per_concept = chance_levels(counts, real, exact) | {"p_value": p_values(singles)}
        for name, values in per_concept.items():
            self.by_concept[name][:, concepts] = values
        per_family = chance_levels(counts.sum(axis=2), real.sum(axis=1), exact)
        per_family |= {"p_value": p_values(squares), "tested": counts[0].sum(axis=1)}
        for name, values in per_family.items():
            self.by_family[name][:, family] = values
        self._tested.append(
            _Statistics(family, concepts, squares, singles.reshape(len(singles), -1))
        )

    def enter_nothing(self, layers: np.ndarray | slice, family: int, concepts: np.ndarray) -> None:
        """Note that neither the real concepts nor any draw has a detector in some layers."""
        rows = np.arange(len(self._layers))[layers]
        for name in MEASURES:
            self.by_concept[name][rows[:, None], concepts] = name.startswith("p_")
        for name in ("chance", "chance_low", "chance_high", "tested"):
            self.by_family[name][rows, family] = 0

    def enter_curve(self, layer: int, family: int, steps: np.ndarray, tops: np.ndarray) -> None:
        """Fill in a curve, from the draws' `draw × step` counts and the real top scores."""
        assert self._steps is not None
        whole = curves.count_above(tops, self._steps[layer, family] * np.arange(curves.STEPS))
        for name, values in curves.beside_chance(steps, whole, self.facts[family].exact).items():
            self._curve[name][layer, family] = values

    def adjust(self) -> None:
        """Correct the p-values, once all families are in."""
        if not (tested := self._tested):
            return
        totals = adjusted_p_values([each.by_layer for each in tested])
        singles = totals
        if not all(np.array_equal(each.by_layer, each.by_concept) for each in tested):
            singles = adjusted_p_values([each.by_concept for each in tested])
        for each, total, single in zip(tested, totals, singles, strict=True):
            self.by_family["p_adjusted"][:, each.family] = total
            self.by_concept["p_adjusted"][:, each.concepts] = single.reshape(len(self._layers), -1)

    def labelled(self) -> Evidence:
        """The results, with their coordinates."""
        names = {
            "layer": self._layers,
            "family": self._families.runs,
            "concept": self._families.concepts,
        }
        labels = {dim: np.array(list(each), object) for dim, each in names.items()}
        cell = ("layer", "family")
        table: dict[str, Any] = {name: (cell, values) for name, values in self.by_family.items()}
        table |= {f"concept_{k}": (("layer", "concept"), v) for k, v in self.by_concept.items()}
        for name, values in zip(Facts._fields, zip(*self.facts, strict=True), strict=True):
            table[name] = ("family", np.array(values, object if name == "null" else None))
        table["concept_smallest_p"] = ("concept", self.floors)
        curve: dict[str, Any] = {name: ((*cell, "level"), v) for name, v in self._curve.items()}
        curve |= {} if self._steps is None else {"step": (cell, self._steps)}
        return Evidence(xr.Dataset(table, labels), xr.Dataset(curve))
