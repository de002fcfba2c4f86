"""`BestNeurons`: the test behind every p-value of a dissection.

Each neuron gets a normal score for each concept, from what the fixed groups leave of both. The
statistic is the summed squared excess of those scores over a baseline that only a few neurons pass
by chance. It is set against that of random concepts, which move whole clusters.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from ncd.analysis.grouping import Grouped
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.engine import BlockPass, Result, neuron_count, neuron_runs
from ncd.reduce.plan import Needs
from ncd.reduce.readings import Readings
from ncd.reduce.task import Task
from ncd.stats import constants
from ncd.stats.detectors import top_scores
from ncd.stats.draw_counts import DrawCounts
from ncd.stats.fixed import NO_DESIGN, FixedEffects, Grouping, renumbered
from ncd.stats.sample_draws import SampleDraws, normal_scores
from ncd.stats.significance import LEVEL
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations
from ncd.store.sources import TILE, read_cells

_BYTES_PER_ROW = 120
# What `Dissection.evidence` says of the test: its dimensions, and its value if there was none.
UNDESCRIBED: dict[str, tuple[tuple[str], object]] = {
    **{name: (("family",), value) for name, value in NO_DESIGN.items()},
    **dict.fromkeys(("concept_explained_by", "concept_best_layer"), (("concept",), "")),
    **dict.fromkeys(("concept_carriers", "concept_best_strength"), (("concept",), np.nan)),
    "concept_best_unit": (("concept",), 0),
}


class Statistics(NamedTuple):
    """A family's tested `concepts`, their `draw × layer × concept` values, and the `smallest_p`."""

    concepts: np.ndarray
    values: np.ndarray
    smallest_p: np.ndarray


@dataclass(frozen=True)
class DrawScoring:
    """The `Work` that scores the real and the random concepts of some tables.

    Under each table's number, it gives the `draw × concept` statistics of the random ones.

    Attributes:
        baselines: Each layer's.
        by_ranks: Whether it reads a neuron's ranks, where it is not given the readings.
    """

    tables: Sequence[SampleDraws]
    baselines: np.ndarray
    signed: bool
    by_ranks: bool = False

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """See `Work`."""
        each = [Needs(), *(table.needs() for table in self.tables)]
        results = sum(8 * table.draws * len(table.concepts) for table in self.tables)
        copies = itemsize * arrangement.rows.size * (3 if self.by_ranks else 2)
        return Needs(
            per_unit=12 * sum(len(table.concepts) for table in self.tables),
            scratch=results + max(own.scratch for own in each),
            scratch_per_unit=copies + max(own.scratch_per_unit for own in each),
            per_task=results,
            work=sum(own.work for own in each),
        )

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        """See `Work`."""
        for number, table in enumerate(self.tables):
            readings = Readings.of_values(block, table.rows)
            if self.by_ranks:
                readings = Readings.of_ranks(block, table.rows, 0 * table.rows)
            self.score(number, readings, neurons, task)

    def score(
        self,
        number: int,
        readings: Readings,
        neurons: slice,
        task: Task,
        counts: DrawCounts | None = None,
    ) -> None:
        """Score a table on some readings of its rows. Any `counts` are given its draws too."""
        from ncd.stats.null_kernels import add_excess

        table, baseline = self.tables[number], self.baselines[task.layer]
        tamed = readings.without_outliers()
        if counts and tamed is not readings:  # the score sees the outliers, and so must its chance
            counts.count(table.on(readings))
            counts = None
        drawing = table.on(tamed)
        slopes = drawing.products / np.where(table.squares > 0, table.squares, np.inf)[:, None]
        real = np.array(
            [table.odds(drawing.real), drawing.ratios.clip(-1e9, 1e9), slopes], np.float32
        )
        task.put(f"real {number}", neurons, real.mT)
        excess = task.results.setdefault(f"drawn {number}", np.zeros((table.draws, len(slopes))))
        limits, freedom = table.limits(drawing, baseline, self.signed), table.facts.drawn_freedom
        for columns in table.portions():
            own = slice(columns[0], columns[-1] + 1)
            runs = drawing.runs(columns, table.draws)
            for run, values in counts.passed(drawing, own, runs) if counts else runs:
                values = values if self.signed else values.clip(0)
                add_excess(
                    values, limits[own], np.asarray(freedom)[own], baseline, excess[run, own]
                )


class BestNeurons:
    """The test of some targets, whose passes `run` makes, unless their scoring does.

    Attributes:
        groupings: By family, how it was tested. Its arrays are cut down to their largest values.
        smallest_p: Per concept. `carriers` counts the clusters that it rests on.
    """

    def __init__(
        self,
        acts: Activations,
        targets: Annotated,
        grouped: Iterable[Grouped],
        draws: int,
        seed: int,
        signed: bool = True,
    ) -> None:
        self._acts, self.targets, self._grouped = acts, targets, grouped
        self.draws, self._seed, self._signed = draws, seed, signed
        self._layers = list(neuron_runs(acts).values())
        concepts, neurons = shape = (len(targets.concepts), neuron_count(acts) * bool(draws))
        work = f"Testing {neurons:,} neurons for {concepts:,} concepts"
        budget.require(2 * self.nbytes + acts.nbytes, work, "use fewer layers or concepts")
        self._odds, self._ratios, self._slopes = np.zeros((3, *shape), np.float32)
        self._excess = np.zeros((draws + 1, len(self._layers), concepts))
        self._freedom, self.carriers = np.ones((2, concepts))
        self.smallest_p, self.groupings = np.full(concepts, np.nan), dict[int, Grouping]()
        widths = np.array([run.stop - run.start for run in self._layers])
        self._baselines = -special.ndtri(np.minimum(constants.PASSING_BY_CHANCE / widths, 1) / 2)
        self._positions = acts.column("position")

    @property
    def nbytes(self) -> int:
        """The memory that its results take."""
        per_concept = 12 * neuron_count(self._acts) + 8 * len(self._layers) * (self.draws + 1)
        return per_concept * len(self.targets.concepts) * bool(self.draws)

    def passes(self, costs: np.ndarray, room: Callable[[], float]) -> Iterator[list[Grouped]]:
        """Whole families, as many in each pass as fit, given each concept's bytes."""
        family_of, waiting, used = self.targets.family_of, list[Grouped](), 0
        for left, grouping in self._grouped:
            self.groupings |= dict.fromkeys(family_of[left].tolist(), grouping.outline())
            dense = 4 * len(grouping.samples) * (self.targets.sizes > constants.MOST_PIECES)
            clusters = int(grouping.clusters[grouping.unit].max()) + 1
            dense += 4 * TILE * clusters * (clusters <= constants.MOST_PERMUTED)
            while len(left):
                needed = _BYTES_PER_ROW * len(grouping.samples) + np.cumsum((costs + dense)[left])
                fitting = int(np.searchsorted(needed := needed + used, room()))
                if not fitting and waiting:
                    yield waiting
                    waiting, used = [], 0
                    continue
                last = family_of[left[max(fitting - 1, 0)]]
                own, left = left[family_of[left] <= last], left[family_of[left] > last]
                waiting.append((own, grouping))
                used = needed[len(own) - 1]
        if waiting:
            yield waiting

    def work(self, tested: Iterable[Grouped], by_ranks: bool = False) -> DrawScoring:
        """What scores some concepts in a pass, whose results go to `add`."""
        tables = []
        for concepts, grouping in tested:
            drawing = self._positions, self.draws, self._seed
            tables.append(table := SampleDraws(self.targets, concepts, grouping, *drawing))
            self._freedom[concepts], self.carriers[concepts] = (
                table.facts.freedom,
                table.facts.carriers,
            )
            self.smallest_p[concepts] = np.maximum(table.facts.smallest_p, 1 / (self.draws + 1))
        return DrawScoring(tables, self._baselines, self._signed, by_ranks)

    def add(self, work: DrawScoring, result: Result) -> None:
        """Keep what a task found."""
        layer, neurons, found = result
        for number, table in enumerate(work.tables):
            kept = self._odds, self._ratios, self._slopes
            for array, values in zip(kept, found[f"real {number}"], strict=True):
                array[table.concepts, neurons] = values.T
            self._excess[1:, layer, table.concepts] += found[f"drawn {number}"]

    def run(self, concepts: np.ndarray, by_ranks: bool, executor: Executor | None) -> None:
        """Test some of the concepts, in passes of its own."""
        acts, held = self._acts, self.nbytes + self.targets.nbytes
        costs, room = (
            12 * self.targets.sizes + 48 * self.draws,
            budget.budget() - acts.nbytes - held,
        )
        for some in self.passes(costs, lambda: room / 4):
            some = [(np.intersect1d(own, concepts), grouping) for own, grouping in some]
            if not self.draws or not (some := [each for each in some if len(each[0])]):
                continue
            work = self.work(some, by_ranks)
            with progress_bar("Testing the best neurons", neuron_count(acts), "neurons") as bar:
                for result in BlockPass(acts, Arrangement.in_order(acts), [work], held).run(
                    executor
                ):
                    self.add(work, result)
                    bar.update(result.neurons.stop - result.neurons.start)

    def statistics(self) -> dict[int, Statistics]:
        """By family, once all passes have been made. Draw 0 is the real concepts."""
        found, self._best = {}, np.zeros(self._excess.shape[1:], int)
        for layer, neurons in enumerate(self._layers if self.draws else ()):
            odds = self._odds[:, neurons] / _widening(self._ratios[:, neurons], self.carriers)
            self._odds[:, neurons] = normal_scores(odds, self._freedom)
            sizes = abs(self._odds[:, neurons]) if self._signed else self._odds[:, neurons].clip(0)
            for run in self.targets.families.runs.values():
                if run.stop - run.start > 1:
                    sizes[run] *= (
                        top_scores(sizes[None, run])[0] == np.arange(len(sizes[run]))[:, None]
                    )
            excess = np.maximum(sizes - self._baselines[layer], 0, dtype=float) ** 2
            self._excess[0, layer], self._best[layer] = excess.sum(axis=1), sizes.argmax(axis=1)
        for family, run in enumerate(self.targets.families.runs.values()):
            if len(own := run.start + np.flatnonzero(self.smallest_p[run] > 0)):
                found[family] = Statistics(own, self._excess[:, :, own], self.smallest_p[own])
        return found

    def described(self, p_adjusted: np.ndarray, detectors: np.ndarray) -> dict[str, Any]:
        """The values of `UNDESCRIBED`, given the `layer × concept` p-values and detectors."""
        outlines = map(self.groupings.get, range(len(self.targets.families.runs)))
        facts = pd.DataFrame([each.facts() if each else NO_DESIGN for each in outlines])
        passes = p_adjusted <= LEVEL
        significant, count = np.flatnonzero(passes.any(axis=0)), len(self.carriers)
        rivals, strengths = np.full(count, "", object), np.full(count, np.nan)
        # Among layers whose p is equally small, the one with the highest score is the best.
        peaks = np.array([abs(self._odds[:, run]).max(axis=1) for run in self._layers])
        layers = (passes * (1 + peaks)).argmax(axis=0)
        for concept in significant.tolist():
            rivals[concept] = self._rival(concept, significant)
            if not (detectors * passes)[:, concept].any():
                strengths[concept] = self._strength(concept, layers[concept])
        return {name: facts[name].to_numpy() for name in NO_DESIGN} | {
            "concept_carriers": self.carriers,
            "concept_explained_by": rivals,
            "concept_best_layer": np.array(self._acts.layers, object)[layers],
            "concept_best_unit": self._best[layers, np.arange(count)],
            "concept_best_strength": strengths,
        }

    def _strength(self, concept: int, layer: int) -> float:
        """The AUROC of a layer's best neuron; or its r, with a quantity or under `within`."""
        acts, targets, values = self._acts, self.targets, self.targets.values_of(concept)
        within = [targets.levels, *targets.covariates]
        is_real = targets.concepts[concept].kind == "real" or any(map(np.any, within))
        if not is_real and not (values == 1).any() & (values == 0).any():
            values = np.where(np.isnan(values), np.nan, values > np.nanmean(values))
        rows = np.flatnonzero(~np.isnan(values) if is_real else np.isin(values, (0, 1)))
        source, unit = acts.source(acts.layers[layer]), self._best[layer, [concept]]
        neuron = pd.Series(read_cells(source, acts.source_rows(rows), unit)[:, 0], dtype=float)
        if is_real:
            fixed = FixedEffects(
                len(rows), [renumbered(within[0][rows]), *(a[rows] for a in within[1:])]
            )
            both = np.c_[neuron, values[rows] / targets.scales[concept]]
            return float(np.corrcoef(fixed.residuals(both).T)[0, 1])
        has = values[rows] == 1
        return float((neuron.rank()[has].mean() - (has.sum() + 1) / 2) / (~has).sum())

    def _rival(self, concept: int, others: np.ndarray) -> str:
        """Another concept without which no neuron would clearly follow this one, if there is one.

        It is the one that this concept's best neuron follows most closely.
        """
        scores, targets = self._odds[concept], self.targets
        other = others[abs(self._odds[others, abs(scores).argmax()]).argmax()]
        if other == concept:
            return ""
        both = targets.values[:, targets.columns[[concept, other]]].toarray()
        both = pd.DataFrame(both / targets.scales[[concept, other]]).dropna()
        (own, shared), (_, theirs) = both.cov().to_numpy()
        if not 0 < shared**2 < own * theirs:
            return ""
        with np.errstate(divide="ignore", invalid="ignore"):
            rest = abs(scores) * (1 - self._slopes[other] / self._slopes[concept] * shared / own)
        rest = np.nan_to_num(rest).max() / np.sqrt(1 - shared**2 / (own * theirs))
        return targets.concepts[other].name * bool(rest < -special.ndtri(LEVEL / 2 / len(scores)))


def described(evidence: xr.Dataset, values: Mapping[str, Any]) -> xr.Dataset:
    """The evidence with all of `UNDESCRIBED`, of which some have `values`."""
    for name, (dims, blank) in UNDESCRIBED.items():
        own = np.full(evidence.sizes[dims[0]], blank, object if blank == "" else None)
        own[:] = values.get(name, blank)
        evidence[name] = (dims, own)
    return evidence


def default_draws(acts: Activations, targets: Annotated, least: int) -> int:
    """As many draws as a job of this size can have in a few seconds, and at `least` so many."""
    is_shifted = (targets.sizes <= constants.MOST_SHIFTED) & (acts.column("position").max() > 0)
    terms = np.where(is_shifted, targets.sizes, 0).clip(constants.SIGN_BLOCKS).sum()
    hundreds = int(constants.MOST_TERMS / (terms * neuron_count(acts)) / 100)
    return max(min(100 * hundreds - 1, constants.DRAWS), constants.FEWEST_DRAWS, least)


def _widening(ratios: np.ndarray, carriers: np.ndarray) -> np.ndarray:
    """`concept × neuron`: how much more the real products vary than the draws do, in a layer.

    A small side may be noisier than the rest, as patients are beside controls. Its few clusters
    show that poorly for one neuron, and well for all of them together.
    """
    most, prior = constants.MOST_WIDENED, constants.PRIOR_FREEDOM
    cap = most * np.maximum(np.median(ratios, axis=1, keepdims=True), 1)
    is_live = ratios != 0
    layer = np.minimum(ratios, cap).sum(axis=1) / np.maximum(is_live.sum(axis=1), 1)
    layer, weight = np.maximum(layer, 1)[:, None], (carriers / (carriers + prior))[:, None]
    return np.asarray(np.clip(weight * ratios + (1 - weight) * layer, layer, most * layer))
