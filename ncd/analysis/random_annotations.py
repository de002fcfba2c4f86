"""`RandomAnnotations`: scores annotations and their random versions, in as few passes as fit."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ncd.analysis.annotation_scorer import SampleScoring, room_for
from ncd.analysis.clusters import groups_of
from ncd.analysis.evidence import Counts, Facts, FamilyBatch, FamilyTest
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass, itemsize_of, neuron_count, neuron_runs
from ncd.reduce.profile import neuron_coordinates
from ncd.stats import curves
from ncd.stats.counts import Limits, NullCounts
from ncd.stats.detectors import runner_up_scores
from ncd.stats.sample_draws import CURVE_DRAWS, SampleDraws
from ncd.stats.scores import SampleScore
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations

# Past this many layers × families, chance is not kept against the threshold.
_MOST_CURVES = 2048
# The counts of a pass are held for each layer, and for this many tasks that are under way.
_TASKS = 6
_BYTES_PER_ROW = 64
_PER_CONCEPT = ("known", "mean", "variance", "units", "positional")


class RandomAnnotations:
    """The `RandomConcepts` of annotations, whose `scores` come from the same passes as the draws.

    `clusters` has the name of each family's.
    """

    threshold_is_floor = True

    def __init__(
        self,
        acts: Activations,
        targets: Annotated,
        score: SampleScore,
        clusters: np.ndarray,
        executor: Executor | None,
        *,
        min_count: int,
        draws: int,
        seed: int,
    ) -> None:
        self._acts, self._targets, self._score, self._executor = acts, targets, score, executor
        self._clusters, self._draws = clusters, draws
        self._options = {
            "itemsize": itemsize_of(acts),
            "min_count": min_count,
            "draws": draws,
            "seed": seed,
        }
        self.families, self.layers = targets.families, neuron_runs(acts)
        self._has_curves = draws > 0 and len(self.layers) * len(self.families.runs) <= _MOST_CURVES
        concepts, neurons = shape = (len(targets.concepts), neuron_count(acts))
        work = f"Scoring {neurons:,} neurons for {concepts:,} concepts"
        budget.require(18 * concepts * neurons + acts.nbytes, work, "use fewer layers or concepts")
        self.scores, self._contrasts = np.full(shape, np.nan), np.full(shape, np.nan, np.float32)
        self.smallest_p, self._per_concept = np.full(concepts, np.nan), np.zeros((5, concepts))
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
            return held() + self.scores.nbytes + self._contrasts.nbytes

        with progress_bar("Scoring annotations", self.scores.size, "scores") as self._bar:
            for tables in self._passes(taken):
                tests = [test for table in tables for test in self._describe(table)]
                yield FamilyBatch(tests, partial(self._count, tables, tests, taken()))
                del tables  # before the next pass's are made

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
        facts = {"min_count": self._options["min_count"], "scale": "max"}
        return xr.Dataset(variables, neuron_coordinates(self._acts) | labels, facts)

    def _passes(self, held: Callable[[], int]) -> Iterator[list[SampleDraws]]:
        """Whole families that share their samples and clusters, as many as fit in each pass."""
        acts, targets, family_of = self._acts, self._targets, self._targets.family_of
        curve = CURVE_DRAWS + 1 if self._has_curves else 0
        counts = NullCounts.bytes_needed(self._draws, 1, curve) if self._draws else 0
        costs = targets.sizes * (4 + itemsize_of(acts)) + counts * (len(self.layers) + _TASKS)
        numbers = {name: groups_of(acts, name)[0] for name in set(self._clusters)}
        room, waiting, used = room_for(acts, targets, self._executor), list[SampleDraws](), 0
        for concepts, known in targets.by_known_samples():
            samples, names = np.flatnonzero(known), self._clusters[family_of[concepts]]
            for name in dict.fromkeys(names) if len(samples) else ():
                left = concepts[names == name]
                while len(left):
                    needed = used + _BYTES_PER_ROW * len(samples) + np.cumsum(costs[left])
                    fitting = np.searchsorted(needed, room - held() / 2)
                    if not fitting and waiting:
                        yield waiting
                        waiting, used = [], 0
                        continue
                    last = family_of[left[max(fitting - 1, 0)]]
                    own, left = left[family_of[left] <= last], left[family_of[left] > last]
                    columns = samples, numbers[name][samples], acts.column("position")[samples]
                    waiting.append(SampleDraws(targets, own, columns, self._score, **self._options))
                    used = needed[len(own) - 1]
        if waiting:
            yield waiting

    def _describe(self, table: SampleDraws) -> Iterator[FamilyTest]:
        """Note how some concepts are spread, and yield the test of each of their families."""
        products, concepts = table.products, table.products.concepts
        known, mean, variance, clusters, positional = self._per_concept
        known[concepts] = samples = len(products.weighted.rows)
        mean[concepts] = products.totals[0] / samples
        variance[concepts] = products.squares[0] / samples
        positional[concepts] = table.positions.follows
        tables = self._draws + 1
        for null in table.nulls:
            clusters[concepts[null.columns]] = null.clusters
            self.smallest_p[concepts[null.columns]] = np.maximum(null.smallest_p, 1 / tables)
        for family, columns in table.tested.items():
            least = self.smallest_p[concepts[columns]].min()
            facts = Facts(self._clusters[family], tables, False, least, samples)
            yield FamilyTest(family, concepts[columns], facts)

    def _count(
        self, tables: list[SampleDraws], tests: list[FamilyTest], held: int, limits: np.ndarray
    ) -> Counts:
        """One pass, over the layers and the tables that have any limit."""
        counted = np.isfinite(limits["threshold"]) | np.isfinite(limits["baseline"])
        tables = [each for each in tables if counted.all() or counted[:, list(each.tested)].any()]
        products, counts = [each.products for each in tables], Counts()
        concepts = np.sort(np.concatenate([each.concepts for each in products]))
        work = SampleScoring(
            self._score, products, (1, concepts), self._targets.levels, draws=tables, limits=limits
        )
        held += self._targets.nbytes + len(self.layers) * sum(
            each.counts_bytes(limits) for each in tables
        )
        layers = [name for name, row in zip(self.layers, counted, strict=True) if row.any()]
        walk = BlockPass(self._acts, Arrangement.in_order(self._acts), [work], held, layers)
        for layer, neurons, found in walk.run(self._executor):
            is_new = np.isnan(self.scores[concepts, neurons]).all()
            self._bar.update(found["scores"].size * int(is_new))
            self.scores[concepts, neurons] = found.pop("scores")[0].T
            self._contrasts[concepts, neurons] = found.pop("contrasts")[0].T
            for name, values in self._per_neuron.items():
                values[neurons] = found.pop(name)[0]
            for family, own in found.items():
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
            if (layer, family) not in counts and np.abs(real).max() > min(
                own.threshold, own.baseline
            ):
                counts[layer, family] = NullCounts((self._draws + 1, len(real)), own, 0)
            if cell := counts.get((layer, family)):
                cell.add_to_curve(0, cell.add(0, real[None], runner_up_scores(real)))
