"""The detectors of a healthy band's stand-ins and rests, by AUROC. See `Scoring.shares_sorts`.

Their scores would be far too many to hand back, so each task counts the detectors itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ncd.analysis.bundles import Nested, bundles
from ncd.analysis.reference import Reference
from ncd.analysis.subsets import MOST_RESAMPLES, Piece
from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.reduce.ranking import Asides, effort, sorting_bytes
from ncd.reduce.task import Task
from ncd.stats.detectors import DetectorSet, Rule
from ncd.stats.overlap import Overlap
from ncd.stats.scoring import Scoring
from ncd.stats.stack import Stack
from ncd.stats.standings import RankedParts

# With more sets of classes per draw, a weight for each sample and set would take too much memory.
_MOST_SETS = 4


class Detected(NamedTuple):
    """One draw's result.

    Attributes:
        chosen: The detectors of its rest.
        overlap: `stand-in × layer`: what each keeps of those.
        starts: Each layer's first neuron.
    """

    chosen: DetectorSet
    overlap: Overlap
    starts: list[int]

    def of_piece(self, piece: Piece) -> tuple[DetectorSet, Overlap]:
        """The same for a run of neurons. A layer's counts all come with its first run."""
        is_first = piece.neurons.start == self.starts[piece.layer]
        own = Overlap(*(each[:, piece.layer] * is_first for each in self.overlap))
        return self.chosen.of_neurons(piece.neurons), own


def bytes_needed(reference: Reference, draw: Nested) -> int:
    """The memory that `detected` takes for a draw, with blocks of a few units."""
    (stand_ins, classes), sizes = draw.counts.shape, reference.found.evidence.sizes
    each = len(draw.queue) + 16 * classes + 32 * (sizes["layer"] + 8) * sizes["concept"]
    chosen = 4 * sizes["family"] * reference.found.profile.sizes["neuron"]
    return stand_ins * each + chosen + max(64 * classes**2, _MOST_SETS * len(reference.acts))


def detected(
    reference: Reference,
    asides: Sequence[np.ndarray],
    draws: Sequence[Nested],
    least: int,
    held: int,
) -> list[Detected]:
    """Detect in some draws. A stand-in is scored on the classes with at `least` so many samples."""
    subsets, families, layers = reference.subsets, reference.rule.families, reference.found.layers
    pairs = Asides.of(subsets.codes, len(reference.usable), asides)
    classes = reference.usable & (pairs.left > 0)
    owners = np.arange(len(draws)).repeat([len(draw.counts) for draw in draws])
    counts = np.vstack([draw.counts for draw in draws])
    counts *= (counts >= least) & classes[owners]
    # A rest is scored on its own classes, and again on those of each stand-in that lacks some.
    sets = np.c_[np.r_[: len(draws), owners], np.vstack([classes, counts > 0])]
    sets, places = np.unique(sets, axis=0, return_inverse=True)
    rests = _rests(reference.scoring, pairs, asides, sets[:, 0], sets[:, 1:] > 0)
    table, labels = reference.scoring.traits.cells, subsets.codes
    stand_ins = [
        (own, RankedParts(table, samples, labels[samples], times, counts[own]))
        for own, samples, times in bundles(draws, len(labels))
    ]
    own, theirs = np.split(places.ravel(), [len(draws)])
    work = _Detecting(reference.rule, list(layers), rests, stand_ins, own, theirs)
    chosen = np.empty((len(draws), *reference.detectors.choices.shape), np.int32)
    overlap = Overlap.zeros((len(counts), len(layers)), families)
    with reference.progress("Ranking healthy stand-ins", len(draws)) as bar:
        for layer, neurons, found in subsets.run(work, subsets.of().samples, work.needs(held)):
            chosen[..., neurons] = found[0]
            overlap.add(np.s_[:, layer], found[1])
            bar.update(len(draws) * (neurons.stop - neurons.start))
    edges, starts = np.bincount(owners).cumsum()[:-1], [run.start for run in layers.values()]
    by_draw = zip(chosen, *(np.split(each, edges) for each in overlap), strict=True)
    return [Detected(DetectorSet(own, families), Overlap(*kept), starts) for own, *kept in by_draw]


@dataclass(frozen=True)
class _ByPairs:
    """Like `RankedParts`, for rests that are each scored on many sets of `usable` classes."""

    scoring: Scoring
    rests: Asides
    usable: list[np.ndarray]

    @property
    def needs(self) -> Needs:
        """See `RankedParts`."""
        (bits, classes), rows = self.rests.counts.shape, len(self.rests.labels)
        sets, concepts = list(map(len, self.usable)), self.scoring.traits.cells.shape[1]
        pairs, scoring = 8 * classes**2, 8 * max(sets) * (classes + 3 * concepts)
        fixed, each = sorting_bytes(rows)
        return Needs(
            per_unit=8 * sum(sets) * concepts,
            scratch=fixed + bits * pairs + 24 * max(sets) * classes * concepts,
            scratch_per_unit=each + (bits + 2) * pairs + scoring + 16 * sum(sets) * concepts,
            work=self.rests.members.nbytes + 2 * rows,
            effort=effort(rows, 1)
            + int(self.rests.counts.sum()) * (8 + classes) // 20
            + bits * classes**2,
        )

    def scores(self, block: Block) -> np.ndarray:
        """See `RankedParts`. There is a part for each set of classes of each rest."""
        dead = block.high <= block.low
        rests = (Stack.single({"dominance": d, "dead": dead}) for d in self.rests.dominance(block))
        return np.vstack(list(map(self.scoring.of_subsets, rests, self.usable)))


def _rests(
    scoring: Scoring,
    pairs: Asides,
    asides: Sequence[np.ndarray],
    draws: np.ndarray,
    usable: np.ndarray,
) -> Sequence[RankedParts | _ByPairs]:
    """The quicker way to score the rests of some sorted `draws`, each on its `usable` classes."""
    by_pairs = _ByPairs(scoring, pairs, np.split(usable, np.bincount(draws).cumsum()[:-1]))
    rows = np.arange(len(pairs.labels), dtype=np.int32)
    is_quicker = by_pairs.needs.effort < effort(len(rows), len(draws))
    if is_quicker or len(draws) > _MOST_SETS * len(asides):
        return [by_pairs]
    counts, parts = pairs.left[draws] * usable, []
    for own in (slice(at, at + MOST_RESAMPLES) for at in range(0, len(draws), MOST_RESAMPLES)):
        times = np.column_stack([~asides[draw] for draw in draws[own]]).view(np.uint8)
        parts.append(RankedParts(scoring.traits.cells, rows, pairs.labels, times, counts[own]))
    return parts


@dataclass(frozen=True)
class _Detecting:
    """Gives each rest's choices, and each stand-in's overlap with those on its own classes.

    Attributes:
        stand_ins: They come with their places among those of all draws.
        own: For each draw, the place among the parts of the `rests` that has all its classes.
        theirs: For each stand-in, the place that has the same classes as it.
    """

    rule: Rule
    layers: list[str]
    rests: Sequence[RankedParts | _ByPairs]
    stand_ins: list[tuple[np.ndarray, RankedParts]]
    own: np.ndarray
    theirs: np.ndarray

    def needs(self, held: int) -> Needs:
        """The memory for a pass, while the caller holds so many bytes."""
        families, concepts = map(len, (self.rule.families.runs, self.rule.families.concepts))
        each = [parts.needs for parts in (*self.rests, *(parts for _, parts in self.stand_ins))]
        overlaps, choices = 48 * len(self.theirs) * concepts, 24 * len(self.theirs) * families
        return Needs(
            per_unit=4 * len(self.own) * families,
            scratch=overlaps + max(own.scratch for own in each),
            scratch_per_unit=choices + max(own.scratch_per_unit + own.per_unit for own in each),
            per_task=overlaps,
            held=held,
            work=sum(own.work for own in each),
            effort=sum(own.effort for own in each),
        )

    def __call__(self, task: Task) -> tuple[np.ndarray, Overlap]:
        families = self.rule.families
        detect = partial(self.rule.detect, layer=self.layers.index(task.layer))
        chosen, overlap = [], Overlap.zeros(self.theirs.shape, families)
        for _, block in task.blocks():
            choices = np.vstack([detect(each.scores(block)).choices for each in self.rests])
            chosen.append(choices[self.own])
            for places, parts in self.stand_ins:
                expected = DetectorSet(choices[self.theirs[places]], families)
                overlap.add(places, Overlap.of(detect(parts.scores(block)), expected))
        return np.dstack(chosen), overlap
