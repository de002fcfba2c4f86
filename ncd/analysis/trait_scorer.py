"""`TraitScorer`: the `Scorer` of class traits, which reduces subsets to statistics per class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.scorer import Piece, Scorer, stored
from ncd.core import budget
from ncd.core.errors import LimitError, NcdError, listing
from ncd.core.names import unmatched
from ncd.core.specs import Spec
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.extremes import extreme_samples
from ncd.reduce.plan import Needs
from ncd.reduce.profile import dims_of, layer_runs
from ncd.reduce.reduction import Job, Reduction
from ncd.reduce.resamples import Resamples
from ncd.reduce.subsets import (
    MOST_WEIGHTINGS,
    Picks,
    Relabelled,
    Subsets,
    WeightedRows,
    Weights,
)
from ncd.reduce.task import Task, Work
from ncd.stats.class_nulls import FamilyDraws
from ncd.stats.class_ranks import ClassRanks
from ncd.stats.detectors import DetectorSet
from ncd.stats.overlap import class_responses
from ncd.stats.scores import Auroc, compares_medians, resolve_score
from ncd.stats.scoring import Scoring, SubsetStatistics
from ncd.stats.targets import Traits
from ncd.store.activations import Activations

# One pass takes this many classes of subsets, or of resamples; and allows this much for a sample.
_CELLS_PER_PASS, _RESAMPLED_CELLS, _BYTES_PER_SAMPLE = 8192, 32_768, 250
# With more, one block of units would keep Ctrl-C waiting.
_MOST_SAMPLES = 10_000_000
# Subsets that share no rows gain little from sharing a pass, so it keeps only so many bytes.
_MOST_KEPT = 200_000_000
# Under AUROC, each set of classes to which some concepts apply takes a walk through the values.
_MOST_SCOPES = 12
# With so few classes, medians under permuted labels are quicker from one sort of the samples.
_FEW_CLASSES = 4
_STORED_NEURONS = 1024


def scoring_for(method: object, traits: Traits, profile: xr.Dataset) -> tuple[Scoring, set[str]]:
    """The scoring of a profile and of its subsets, and the statistics that it reads."""
    outputs = Job.of(resolve_score(method).reducers).outputs(profile.sizes["label"])
    dims = {name: own for name, (own, _) in outputs.items()} | dims_of(profile)
    return Scoring(method, traits, dims), set(outputs)


def stored_pieces(profile: xr.Dataset) -> Iterator[Piece]:
    """A profile, in pieces that are small enough to score."""
    whole = stored(profile)
    for layer, run in enumerate(layer_runs(profile).values()):
        for start in range(run.start, run.stop, _STORED_NEURONS):
            neurons = slice(start, min(start + _STORED_NEURONS, run.stop))
            yield Piece(layer, neurons, whole.of_neurons(neurons))


class _PassSetup(NamedTuple):
    """How a pass reduces some subsets.

    Attributes:
        counts: `reduced subset × class`. Stand-ins share those, so there may be fewer than subsets.
        sources: See `SubsetStatistics`.
    """

    blocks: Arrangement
    works: list[Work]
    counts: np.ndarray
    sources: np.ndarray


class TraitScorer(Scorer):
    """With a `scale`, each subset gets its own.

    Any subsets can be reduced as `Picks`, each on its own rows. These share one sort or sum:

    - `Weights`, if the reducers declare a `summary`;
    - `Relabelled` samples of few classes, under medians;
    - all kinds under AUROC, whose scores then come `by_midranks`, and not from its own statistics.
    """

    def __init__(
        self,
        acts: Activations,
        profile: xr.Dataset,
        method: object,
        traits: Traits,
        executor: Executor | None,
        scale: object = None,
        compares: bool = False,
    ) -> None:
        super().__init__(acts, profile, executor, scale is not None, compares)
        self.scoring, self._reads = scoring_for(method, traits, profile)
        self.is_stored, self.concepts = self._reads <= set(profile), traits.table.shape[1]
        labels, score = traits.classes, self.scoring.score
        lacking, _ = unmatched(acts.classes, labels, ("these activations", "the reference"))
        if len(lacking) == len(acts.classes):
            raise NcdError(
                f"These activations ({listing(acts.classes, 5)}) share no class with the reference "
                f"({listing(labels, 5)}). Record both with the same `classes`."
            )
        places = pd.Index(labels).get_indexer(pd.Index(acts.classes))
        self.codes = places.astype(np.int16)[acts.codes]
        if (self.codes < 0).all():
            raise NcdError(
                f"No sample has a class that the reference has ({listing(labels, 5)}). Check the "
                "labels, and any `select`."
            )
        # Format 1 kept no means beside the AUROC.
        by_means = "means" in profile and not compares_medians(score)
        self._centre = "means" if by_means else "medians"
        # Only neurons that never go below 0 respond by their medians under any score.
        by_medians = not by_means or bool(((profile["low"] == 0) & (profile["high"] > 0)).any())
        responses = {"median": by_medians, "moments": by_means}
        extras = [name for name, is_read in responses.items() if compares and is_read]
        self._job = Job.of(score.reducers, scale, extras)
        self._beside_midranks = Job.of((), scale, extras)
        scopes = {each.tobytes() for each in np.isnan(traits.table.T)}
        self._by_midranks = type(score) is Auroc and len(scopes) <= _MOST_SCOPES

    def rescore(
        self, subsets: Sequence[Any], least: int, held: int = 0, any_classes: bool = False
    ) -> Iterator[Piece]:
        """See `Scorer`."""
        job, by_midranks, shares_rows = self._route(subsets[0], any_classes)
        if not shares_rows:
            subsets = list(map(self._picked, subsets))
        blocks, works, reduced, sources = self._laid_out(subsets, job)
        counts = reduced[sources, np.arange(len(self.usable))]
        usable = (counts >= least) & self.usable
        if by_midranks:
            works.append(self._ranking("scores", subsets, counts * usable, blocks))
        for layer, neurons, found in self._run(blocks, works, held):
            shape = len(reduced), neurons.stop - neurons.start
            for edge in ("low", "high"):
                found.setdefault(edge, np.broadcast_to(self.profile[edge].values[neurons], shape))
            found |= {"counts": reduced, "dead": found["high"] <= found["low"]}
            scores = found.pop("scores").mT if by_midranks else None
            yield Piece(layer, neurons, SubsetStatistics(found, sources, usable, scores))

    def load(self, subsets: Subsets, any_classes: bool = False) -> float:
        """See `Scorer`."""
        job, _, shares_rows = self._route(subsets, any_classes)
        classes, kept = len(self.usable), 0
        if self._compares and isinstance(subsets, Weights):  # the remainders of a band
            kept = (job.unit_bytes(classes) + 8 * self.concepts) * self.profile.sizes["neuron"]
        if shares_rows and not isinstance(subsets, Picks):
            samples, values = subsets
            size = max(4 * kept, 8 * len(samples) * values.itemsize)
            return max(size / budget.budget(), classes / _RESAMPLED_CELLS, 1 / MOST_WEIGHTINGS)
        counts = _prefixes(self._picked(subsets).counts, job.classwise)[0]
        size = max(4 * kept, _BYTES_PER_SAMPLE * counts.sum())
        loads = counts.sum() / _MOST_SAMPLES, counts.size / _CELLS_PER_PASS, kept / _MOST_KEPT
        return max(size / budget.budget(), *loads)

    def scores(self, statistics: SubsetStatistics) -> np.ndarray:
        """See `Scorer`."""
        return self.scoring.scores(statistics)

    def matched_scores(self, reference: SubsetStatistics, others: SubsetStatistics) -> np.ndarray:
        """See `Scorer`. The reference is scored on each subset's classes."""
        if (others.usable == reference.usable).all():
            return self.scores(reference)
        if not self._reads <= reference.arrays.keys():
            raise LimitError(
                "Some groups lack classes, so the reference must be scored again without them, and "
                f"the statistics of {Spec.of('scores', self.scoring.score)} were too large to "
                'keep. Dissect with a larger memory budget, or with method="pearson".'
            )
        usable = others.usable[: 1 if (others.usable == others.usable[0]).all() else None]
        return self.scores(replace(reference, usable=usable, scores=None))

    def responses(
        self, detectors: DetectorSet, own: SubsetStatistics, reference: SubsetStatistics
    ) -> np.ndarray:
        """See `Scorer`."""
        return class_responses(detectors, own, reference, self.scoring.traits.table, self._centre)

    def extreme_samples(self, cells: np.ndarray) -> Sequence[int]:
        """See `Scorer`."""
        if compares_medians(self.scoring.score):
            return []
        return extreme_samples(self.acts, cells, self.executor)

    def of_concepts(self, concepts: np.ndarray) -> Self:
        """What scores just these concepts."""
        made, traits = copy(self), self.scoring.traits
        traits = traits._replace(table=traits.table[:, concepts])
        made.scoring = Scoring(self.scoring.score, traits, self.scoring.dims)
        made.concepts = len(concepts)
        return made

    def for_tables(self, tests: Sequence[FamilyDraws]) -> Iterator[tuple[FamilyDraws, Piece]]:
        """Each test that permutes classes, with each piece of the statistics of its samples."""
        whole, fresh = stored(self.profile), defaultdict[bytes, list[FamilyDraws]](list)
        for test in tests:
            samples = test.draws.samples
            if self.is_stored and len(samples) == whole.arrays["counts"][0, test.classes].sum():
                yield from ((test, piece) for piece in stored_pieces(self.profile))
            elif self._by_midranks and self.scoring.sums_over(test.table):
                blocks = self._laid_out(picks := [self.picks(samples)], self._job).blocks
                work = self._ranking("mean_ranks", picks, picks[0].counts, blocks)
                for layer, neurons, found in self._run(blocks, [work], 0):
                    own = whole.of_neurons(neurons)
                    yield test, Piece(layer, neurons, replace(own, arrays={**own.arrays, **found}))
            else:
                fresh[samples.tobytes()].append(test)
        subsets = [self.picks(alike[0].draws.samples) for alike in fresh.values()]
        for piece in self.rescore(subsets, 1, any_classes=True) if fresh else ():
            for place, alike in enumerate(fresh.values()):
                yield from ((test, piece.some(slice(place, place + 1))) for test in alike)

    def _route(self, subsets: Subsets, any_classes: bool) -> tuple[Job, bool, bool]:
        """What is reduced, whether scores come by midranks, and whether the subsets share rows."""
        by_midranks = self._by_midranks and not any_classes
        job = self._beside_midranks if by_midranks else self._job
        if isinstance(subsets, Weights):
            return job, by_midranks, all(job.summaries)
        has_few = isinstance(subsets, Relabelled) and len(self.usable) <= _FEW_CLASSES
        return job, by_midranks, by_midranks or (has_few and job.summaries == ["ranks"])

    def _picked(self, subsets: Subsets) -> Picks:
        if isinstance(subsets, Weights):
            return self.picks(np.arange(len(self.codes)).repeat(subsets.times[subsets.clusters]))
        return subsets if isinstance(subsets, Picks) else Picks.of(*subsets, len(self.usable))

    def _laid_out(self, subsets: Sequence[Any], job: Job) -> _PassSetup:
        classes, each_its_own = len(self.usable), np.arange(len(subsets))[:, None]
        if isinstance(subsets[0], Relabelled):
            counts = np.array([np.bincount(each.labels, minlength=classes) for each in subsets])
            rows, works = np.unique(subsets[0].samples), list[Work]()
            if job.reducers:
                weighted = WeightedRows.of_labels(subsets, classes)
                works.append(Reduction(job, Resamples.of(weighted, counts, job.summaries)))
            blocks = Arrangement.of(self.acts, 0 * rows, (1, 1), rows)
            return _PassSetup(blocks, works, counts, each_its_own)
        if isinstance(subsets[0], Weights):
            weighted = WeightedRows.of(subsets, self.codes)
            rows, counts = weighted.rows, np.zeros((len(subsets), classes), int)
            blocks = Arrangement.of(self.acts, self.codes[rows], (1, classes), rows)
            counts[:, blocks.counts[0] > 0] = weighted.sizes.T
            resamples = Resamples.of(weighted, counts, job.summaries)
            return _PassSetup(blocks, [Reduction(job, resamples)], counts, each_its_own)
        reduced, sources = zip(*(_prefixes(a.counts, job.classwise) for a in subsets), strict=True)
        firsts, counts = np.cumsum([0, *map(len, reduced)]), np.vstack(reduced)
        budget.require(80 * counts.size, f"Counting {len(counts):,} groups in {classes:,} classes")
        samples = np.concatenate(list(map(Picks.taken, subsets, reduced)))
        cells = np.arange(counts.size, dtype=np.int32).repeat(counts.ravel())
        blocks = Arrangement.of(self.acts, cells, counts.shape, samples)
        return _PassSetup(
            blocks, [Reduction(job)], counts, np.vstack([*map(np.add, sources, firsts)])
        )

    def _ranking(
        self, name: str, subsets: Sequence[Any], counts: np.ndarray, blocks: Arrangement
    ) -> Work:
        """What gives the `"scores"` or the `"mean_ranks"` of some subsets."""
        if isinstance(subsets[0], Relabelled):
            times = np.column_stack([each.labels for each in subsets])
            weighted, labels = WeightedRows.each_alone(subsets[0].samples, times), None
        else:
            weighted = WeightedRows.of(subsets, self.codes, are_ranked=True)
            labels = self.codes[weighted.rows]
        weighted = replace(weighted, rows=blocks.places(self.acts, weighted.rows))
        table = self.scoring.traits.table if name == "scores" else None
        return _Ranking(name, ClassRanks(table, weighted, labels, counts))


@dataclass(frozen=True)
class _Ranking:
    """The `Work` that gives the results of some `ClassRanks` under a name."""

    name: str
    ranks: ClassRanks

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        return self.ranks.needs()

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        task.put(self.name, neurons, self.ranks.scores(block).mT)


def _prefixes(counts: np.ndarray, classwise: bool) -> tuple[np.ndarray, np.ndarray]:
    """For the `counts` of some `Picks`: those of what must be reduced, and the `sources`.

    The subsets take prefixes of one list of samples per class. If the reducers are `classwise`,
    each distinct length of a prefix is reduced only once, with the shortest ones in the first row.
    """
    if not classwise or len(counts) == 1:
        return counts, np.arange(len(counts))[:, None]
    order, classes = np.argsort(counts, axis=0), np.arange(counts.shape[1])
    ranks = np.cumsum(np.diff(counts[order, classes], axis=0, prepend=-1) > 0, axis=0) - 1
    lengths, sources = np.zeros((ranks.max() + 1, len(classes)), int), np.empty_like(order)
    lengths[ranks, classes], sources[order, classes] = counts[order, classes], ranks
    return lengths, sources
