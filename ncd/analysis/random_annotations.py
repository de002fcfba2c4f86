"""`RandomAnnotations`: scores annotations and their random versions, in as few passes as fit."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import xarray as xr

from ncd.analysis.annotation_scorer import SampleScoring, room_for
from ncd.analysis.best_neurons import BestNeurons
from ncd.analysis.evidence import Counts, Facts, FamilyBatch, FamilyTest
from ncd.analysis.grouping import Grouped
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass, itemsize_of, neuron_count, neuron_runs
from ncd.reduce.profile import neuron_coordinates
from ncd.reduce.subsets import WeightedRows
from ncd.stats import curves
from ncd.stats.counts import Limits, NullCounts
from ncd.stats.draw_counts import CURVE_DRAWS, DrawCounts
from ncd.stats.fixed import renumbered
from ncd.stats.products import CrossProducts
from ncd.stats.scores import SampleScore
from ncd.store.activations import Activations

# Past this many layers × families, chance is not kept against the threshold.
_MOST_CURVES = 2048
# The counts of a pass are held for each layer, and for this many tasks that are under way.
_TASKS = 6
_PER_CONCEPT = ("known", "mean", "variance")


class RandomAnnotations:
    """The `RandomConcepts` of annotations. Their `scores`, and the `test` of their best neurons,
    come from the same passes as the counts."""

    threshold_is_floor = True

    def __init__(
        self,
        acts: Activations,
        test: BestNeurons,
        score: SampleScore,
        executor: Executor | None,
        min_count: int,
    ) -> None:
        self._acts, self._test, self._score, self._executor = acts, test, score, executor
        self._targets, self._draws, self._min_count = test.targets, test.draws, min_count
        self.families, self.layers = test.targets.families, neuron_runs(acts)
        cells = len(self.layers) * len(self.families.runs)
        self._has_curves = test.draws > 0 and cells <= _MOST_CURVES
        concepts, neurons = shape = (len(self.families.concepts), neuron_count(acts))
        work = f"Scoring {neurons:,} neurons for {concepts:,} concepts"
        held = test.nbytes + acts.nbytes
        budget.require(18 * concepts * neurons + held, work, "use fewer layers or concepts")
        self.scores, self._contrasts = np.full(shape, np.nan), np.full(shape, np.nan, np.float32)
        self.smallest_p, self._per_concept = test.smallest_p, np.zeros((3, concepts))
        names = ("low", "high", "means", *["cutoffs"] * (score.reads == "top"))
        self._per_neuron = {name: np.zeros(neurons) for name in names}

    def curve_steps(self, thresholds: np.ndarray) -> np.ndarray | None:
        """See `RandomConcepts`."""
        if not self._has_curves:
            return None
        return curves.step_for(np.full(thresholds.shape, min(10 * self._score.threshold, 1)))

    def batches(self, held: Callable[[], int]) -> Iterator[FamilyBatch]:
        """See `RandomConcepts`."""

        def taken() -> int:
            return held() + self.scores.nbytes + self._contrasts.nbytes + self._test.nbytes

        acts, targets = self._acts, self._targets
        curve = CURVE_DRAWS + 1 if self._has_curves else 0
        counts = NullCounts.bytes_needed(self._draws, 2, curve) if self._draws else 0
        costs = targets.sizes * (12 + itemsize_of(acts)) + counts * (len(self.layers) + _TASKS)
        room = room_for(acts, targets, self._executor)
        with progress_bar("Scoring annotations", self.scores.size, "scores") as self._bar:
            for some in self._test.passes(costs, lambda: room - taken() / 2):
                work, tests = self._prepared(some)
                yield FamilyBatch(tests, partial(self._count, work, tests, taken()))
                del work  # before the next pass's is made

    def profile(self) -> xr.Dataset:
        """See `RandomConcepts`, and `Dissection.profile`."""
        variables: dict[str, Any] = {k: ("neuron", v) for k, v in self._per_neuron.items()}
        variables["dead"] = ("neuron", self._per_neuron["high"] <= self._per_neuron["low"])
        variables["contrasts"] = (("neuron", "concept"), self._contrasts.T)
        for name, values in zip(_PER_CONCEPT, self._per_concept, strict=True):
            variables[f"concept_{name}"] = ("concept", values)
        variables["counts"] = ("label", [len(self._acts)])
        names = {"label": ["all"], "concept": self.families.concepts}
        labels = {dim: np.array(own, object) for dim, own in names.items()}
        facts = {"min_count": self._min_count, "scale": "max"}
        return xr.Dataset(variables, neuron_coordinates(self._acts) | labels, facts)

    def _prepared(self, some: list[Grouped]) -> tuple[SampleScoring, list[FamilyTest]]:
        """The work of a pass, and the test of each of its families that has a score."""
        targets, products, tested = self._targets, [], dict[int, Grouped]()
        for number, (concepts, grouping) in enumerate(some):
            samples = grouping.samples.astype(np.int32)
            edges, levels = np.array([0, len(samples)]), renumbered(targets.levels[samples])
            rows = WeightedRows.once(samples, edges, levels)
            own = CrossProducts(targets, concepts, rows, itemsize_of(self._acts), self._min_count)
            products.append(own)
            sums = np.array([own.samples[0].repeat(len(concepts)), own.totals[0], own.squares[0]])
            self._per_concept[:, concepts] = sums / [[1], [len(samples)], [len(samples)]]
            # A level's opposite would only take its neurons.
            opposites = own.mirrors[1] if self._score.signed else []
            columns = np.setdiff1d(np.flatnonzero(own.scored[0]), opposites)
            tested |= (
                {number: (concepts[columns], grouping)} if self._draws and len(columns) else {}
            )
        drawing, tests = self._test.work(tested.values()), []
        for table, (_, grouping) in zip(drawing.tables, tested.values(), strict=True):
            for family, run in table.families.items():
                least = self.smallest_p[table.concepts[run]].min()
                facts = Facts(grouping.unit, self._draws + 1, False, least, len(table.rows))
                tests.append(FamilyTest(family, table.concepts[run], facts))
        concepts = np.sort(np.concatenate([each.concepts for each in products]))
        work = SampleScoring(
            self._score, products, (1, concepts), targets.levels, targets.adjustment
        )
        return replace(work, drawing=drawing, tables={k: n for n, k in enumerate(tested)}), tests

    def _count(
        self, work: SampleScoring, tests: list[FamilyTest], held: int, limits: np.ndarray
    ) -> Counts:
        """One pass. A second one is only over the layers that have any limit."""
        assert work.drawing
        concepts, counts = work.shape[1], Counts()
        is_first = np.isnan(self.scores[concepts]).all()
        counted = np.isfinite(limits["threshold"]).any(axis=1) | is_first
        held += self._targets.nbytes + len(self.layers) * sum(
            DrawCounts.bytes_needed(table, limits) for table in work.drawing.tables
        )
        layers, works = list(compress(self.layers, counted)), [replace(work, limits=limits)]
        walk = BlockPass(self._acts, Arrangement.in_order(self._acts), works, held, layers)
        for result in walk.run(self._executor):
            layer, neurons, found = result
            if is_first:
                self._test.add(work.drawing, result)
                self._bar.update(found["scores"].size)
                self.scores[concepts, neurons] = found["scores"][0].T
                self._contrasts[concepts, neurons] = found["contrasts"][0].T
                for name, values in self._per_neuron.items():
                    values[neurons] = found[name][0]
            for family, own in found.get("counts", {}).items():
                if (first := counts.setdefault((layer, family), own)) is not own:
                    first.merge(own)
        for family, tested, _ in tests:
            self._add_real(family, tested, limits, counts)
        return counts

    def _add_real(
        self, family: int, concepts: np.ndarray, limits: np.ndarray, counts: Counts
    ) -> None:
        """Count draw 0, the real concepts. They may pass the limits where no random draw does."""
        for layer, run in enumerate(self.layers.values()):
            real, own = self.scores[concepts, run], Limits(*limits[layer, family])
            if (layer, family) not in counts and np.abs(real).max() > own.threshold:
                counts[layer, family] = NullCounts((self._draws + 1, len(real)), own, 0)
            if cell := counts.get((layer, family)):
                cell.add_to_curve(0, cell.add(0, real[None]))
