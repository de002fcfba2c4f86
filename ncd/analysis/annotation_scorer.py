"""`AnnotationScorer`: the `Scorer` of annotations, whose scores follow from sums over samples."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

from ncd.analysis.best_neurons import DrawScoring
from ncd.analysis.inputs import stray_samples
from ncd.analysis.scorer import Piece, Scorer
from ncd.core import budget
from ncd.core.errors import NcdError, listing
from ncd.core.specs import describe
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block, with_slack
from ncd.reduce.engine import BlockPass, itemsize_of
from ncd.reduce.plan import Needs
from ncd.reduce.readings import Readings, means_of, top_marks
from ncd.reduce.subsets import MOST_WEIGHTINGS, Picks, Relabelled, Subsets, WeightedRows
from ncd.reduce.task import Task
from ncd.stats.detectors import DetectorSet
from ncd.stats.draw_counts import DrawCounts
from ncd.stats.fixed import FixedEffects
from ncd.stats.overlap import slope_responses
from ncd.stats.products import CrossProducts
from ncd.stats.scores import SampleScore, resolve_sample_score
from ncd.stats.scoring import SubsetStatistics
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations

# A pass takes subsets until one unit's scores, over all of them and all concepts, are so many.
_SCORES_PER_UNIT = 16_384
# What a weighting's totals take, for each level and concept.
_BYTES_PER_LEVEL = 128
# Each task that another process runs is sent the concepts, and they are copied on the way.
_SENT_COPIES = 24


@dataclass(frozen=True)
class SampleScoring:
    """The `Work` that gives `scores` and `contrasts`, on blocks that hold the samples in order.

    A contrast is the slope of the normalised activation on the concept.

    Attributes:
        products: They have the same subsets, and no concept in common.
        shape: The number of those subsets, and the sorted concepts of the results.
        levels: Each sample's level of `within`.
        adjustment: The fit on those and on the covariates of `within`, if it has any.
        cutoffs: Per neuron, the activation over which samples are its top ones. By default, it is
            found in each block.
        like: `(mean, variance) × concept`. If given, scores are those that the samples would get
            if their concepts were spread so.
        drawing: For a dissection, what scores its draws. The results then also have each neuron's
            `low`, `high`, `means` and any `cutoffs`, and the `counts` of each family.
        tables: For each of `products` that has draws, their number in `drawing`.
        limits: The `Limits.table` for those counts.
    """

    score: SampleScore
    products: Sequence[CrossProducts]
    shape: tuple[int, np.ndarray]
    levels: np.ndarray
    adjustment: FixedEffects | None
    cutoffs: np.ndarray | None = None
    like: np.ndarray | None = None
    drawing: DrawScoring | None = None
    tables: dict[int, int] = field(default_factory=dict)
    limits: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """See `Work`."""
        each = [Needs(), *(table.needs(self.score) for table in self.products)]
        rows, counts, drawn = len(self.levels), 0, Needs()
        marks = rows * (1 + 3 * itemsize * bool(self.levels.any())) * (self.score.reads == "top")
        marks += 24 * rows * bool(self.adjustment)
        if self.drawing:
            counts = sum(DrawCounts.bytes_needed(own, self.limits) for own in self.drawing.tables)
            drawn = self.drawing.needs(arrangement, itemsize)
        scored = Needs.together(each)._replace(
            per_unit=12 * self.shape[0] * len(self.shape[1]) + 32,
            scratch=counts + 32 * rows + max(own.scratch for own in each),
            scratch_per_unit=marks + max(own.scratch_per_unit for own in each),
            per_task=counts,
        )
        return Needs.together([scored, drawn])

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        """See `Work`."""
        (subsets, concepts), reads = self.shape, self.score.reads
        scores = np.full((subsets, len(concepts), block.units), np.nan)
        contrasts, described = scores.astype(np.float32), {"low": block.low, "high": block.high}
        if self.drawing:
            described["means"] = block.normalise(means_of(block, 0 * self.levels)[0])
        if self.adjustment:
            left = self.adjustment.residuals(block.values).astype(block.flat.dtype)
            block = replace(block, flat=with_slack(left))
        if reads == "top":
            given = None if self.cutoffs is None else self.cutoffs[neurons]
            marks, described["cutoffs"] = top_marks(block, self.score.top, self.levels, given)
        for index, table in enumerate(self.products):
            rows, own = table.weighted.rows, np.searchsorted(concepts, table.concepts)
            sums = table.of(readings := Readings.of_values(block, rows))
            contrasts[:, own] = sums.products / table.squares[..., None]
            if reads == "ranks" and table.weighted.is_weighted:
                sums = table.of_ranks(block)
            elif reads == "ranks":
                sums = table.of(readings := Readings.of_ranks(block, rows, table.weighted.levels))
            elif reads == "top":
                readings = Readings(block.flat, marks[rows], rows, np.ones(block.units))
                sums = table.of(readings)
            if self.like is not None:
                sums = sums.spread_like(*self.like[:, table.concepts, None])
            scores[:, own] = table.scores(self.score, sums)
            if self.drawing and (number := self.tables.get(index)) is not None:
                draws = self.drawing.tables[number]
                tested = np.searchsorted(table.concepts, draws.concepts)
                counting = self.limits[task.layer], task.results.setdefault("counts", {})
                counts = DrawCounts(
                    draws, self.score, sums.of_concepts(tested), table.scales[tested], *counting
                )
                self.drawing.score(number, readings.in_order(draws.order), neurons, task, counts)
        task.put("scores", neurons, scores.mT)
        task.put("contrasts", neurons, contrasts.mT)
        for name, values in described.items() if self.drawing else ():
            task.put(name, neurons, values[None])


class AnnotationScorer(Scorer):
    """A subset's own scale also sets its cutoffs. One that is compared is scored as if its concepts
    were as common as in the profile."""

    def __init__(
        self,
        acts: Activations,
        profile: xr.Dataset,
        method: object,
        targets: Annotated,
        executor: Executor | None,
        own_scale: bool = False,
        compares: bool = False,
    ) -> None:
        super().__init__(acts, profile, executor, own_scale, compares)
        self.targets, self.score = targets, sample_score(method, targets)
        self.codes = np.zeros(len(acts), np.int16)
        self._room = room_for(acts, targets, executor)
        if not sum(shares := [known.mean() for _, known in targets.by_known_samples()]):
            raise NcdError(
                "None of the dissection's concepts is known on any of these samples. Pass "
                "`annotations` that cover them."
            )
        entries = 2 * (4 + itemsize_of(acts)) * targets.sizes.sum() / targets.samples
        self.concepts = len(targets.concepts)
        # There are `CrossProducts` for each set of samples on which some concepts are known.
        self._tables, self._sample_bytes = len(shares), 2 * (entries + 64 * sum(shares))

    def rescore(
        self, subsets: Sequence[Subsets], least: int, held: int = 0, any_classes: bool = False
    ) -> Iterator[Piece]:
        """See `Scorer`."""
        profile, targets = self.profile, self.targets
        spread = np.array([profile[f"concept_{name}"].values for name in ("mean", "variance")])
        cutoffs = None if self._own_scale or "cutoffs" not in profile else profile["cutoffs"].values
        scoring = _scoring(self.acts, targets, self.score, subsets, profile.attrs["min_count"])
        work = replace(scoring, cutoffs=cutoffs, like=spread if self._compares else None)
        sources, held = np.arange(work.shape[0])[:, None], held + targets.nbytes
        for layer, neurons, found in self._run(Arrangement.in_order(self.acts), [work], held):
            scores = found.pop("scores").mT
            scores[:, ~(spread[1] > 0)] = np.nan
            yield Piece(layer, neurons, SubsetStatistics(found, sources, sources >= 0, scores))

    def load(self, subsets: Subsets, any_classes: bool = False) -> float:
        """See `Scorer`. Weights share their samples, and picks their clusters."""
        assert not isinstance(subsets, Relabelled)
        samples = len(subsets.queue if isinstance(subsets, Picks) else subsets.clusters)
        room, levels = self._room, self.targets.levels.max() + 1
        each = 2 * _BYTES_PER_LEVEL * min(levels, samples) * (self.concepts + self._tables)
        if isinstance(subsets, Picks):
            count = len(subsets.counts)
            size = samples * self._sample_bytes + count * (each + (2 + self._tables) * count)
            return float(max(size / max(room, 1), count * self.concepts / _SCORES_PER_UNIT))
        room -= samples * self._sample_bytes
        each += (3 + self._tables) * len(subsets.times)  # with its copies
        each += 24 * self.profile["contrasts"].size if self._compares else 0  # its kept results
        return max(each / max(room, 1), self.concepts / _SCORES_PER_UNIT, 1 / MOST_WEIGHTINGS)

    def matched_scores(self, reference: SubsetStatistics, others: SubsetStatistics) -> np.ndarray:
        """See `Scorer`. The reference loses the concepts that each subset has no score for."""
        return np.where(np.isnan(self.scores(others)), np.nan, self.scores(reference))

    def responses(
        self, detectors: DetectorSet, own: SubsetStatistics, reference: SubsetStatistics
    ) -> np.ndarray:
        """See `Scorer`."""
        slopes = own.arrays["contrasts"][own.sources[:, 0]]
        return slope_responses(detectors, slopes, reference.arrays["contrasts"])

    def extreme_samples(self, cells: np.ndarray) -> Sequence[int] | np.ndarray:
        """See `Scorer`."""
        if self.score.reads != "values":
            return []
        return stray_samples(self.acts, self.targets.values, cells, self.executor)


def sample_score(method: object, targets: Annotated) -> SampleScore:
    """The score behind a name or an object, if it takes these concepts."""
    if (score := resolve_sample_score(method)).reads != "values" and not targets.are_shares.all():
        real = np.array(targets.families.concepts)[~targets.are_shares]
        raise NcdError(
            f"The score {describe(method)} needs concepts that are true or false, or shares from 0 "
            f"to 1, and {listing(real)} is not. Use method='pearson', or cut the column at a value."
        )
    return score


def room_for(acts: Activations, targets: Annotated, executor: Executor | None) -> int:
    """The bytes that the concepts of one pass may take. Half is left for the blocks."""
    shares_memory = executor is None or isinstance(executor, ThreadPoolExecutor)
    return (budget.budget() - acts.nbytes - targets.nbytes) // (
        2 if shares_memory else _SENT_COPIES
    )


def sample_scores(acts: Activations, targets: Annotated, method: object) -> np.ndarray:
    """`concept × neuron`, on all samples and with no test."""
    every = [Picks(np.arange(len(acts), dtype=np.int32), np.array([[len(acts)]]))]
    work = _scoring(acts, targets, sample_score(method, targets), every, 1)
    walk = BlockPass(acts, Arrangement.in_order(acts), [work], targets.nbytes)
    return np.hstack([result.statistics["scores"][0].T for result in walk.run(None)])


def _scoring(
    acts: Activations,
    targets: Annotated,
    score: SampleScore,
    subsets: Sequence[Subsets],
    min_count: int,
) -> SampleScoring:
    tables = []
    for concepts, known in targets.by_known_samples():
        levels = np.where(known, targets.levels, -1)
        weighted = WeightedRows.of(subsets, levels, are_ranked=score.reads == "ranks")
        if len(weighted.rows):
            tables.append(CrossProducts(targets, concepts, weighted, itemsize_of(acts), min_count))
    count = sum(len(each.counts) if isinstance(each, Picks) else 1 for each in subsets)
    shape = count, np.arange(len(targets.concepts))
    return SampleScoring(score, tables, shape, targets.levels, targets.adjustment)
