"""Reduces the stand-ins of a healthy band, and the rest of the reference beside each draw."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ncd.analysis.bundles import Nested
from ncd.analysis.ranked_stand_ins import Detected, bytes_needed, detected
from ncd.analysis.reference import Reference
from ncd.analysis.subsets import Piece, Subset
from ncd.core import budget
from ncd.stats.cells import ranks_within
from ncd.stats.stack import Arrays


class Reduced(NamedTuple):
    """A draw's stand-ins and their class counts, its rest, and any detectors that are known."""

    piece: Piece
    counts: np.ndarray
    rest: Arrays
    detected: Detected | None


class StandIns(NamedTuple):
    """One draw.

    Attributes:
        aside: Which samples of the reference are not in its rest.
        parts: What is reduced.
        picks: For each stand-in, its part, or the part of each of its classes.
        nested: Their samples and their class counts.
    """

    aside: np.ndarray
    parts: list[Subset]
    picks: np.ndarray
    nested: Nested

    @classmethod
    def of(
        cls,
        subsets: Any,
        aside: np.ndarray,
        queue: np.ndarray,
        starts: np.ndarray,
        counts: np.ndarray,
    ) -> "StandIns":
        """Stand-ins that take each class's first samples from a queue, where it `starts`."""
        lengths, picks = counts, np.arange(len(counts))[:, None]
        if subsets.classwise:
            # Part k has the k-th of the lengths that are asked of each class.
            lengths, picks = np.zeros_like(counts), np.empty_like(counts)
            for label, column in enumerate(counts.T):
                distinct, picks[:, label] = np.unique(column, return_inverse=True)
                lengths[: len(distinct), label] = distinct
        every, *parts = (
            queue[starts.repeat(each) + ranks_within(each)].astype(np.int32)
            for each in (counts.max(axis=0), *lengths[: picks.max() + 1])
        )
        return cls(aside, list(map(subsets.of, parts)), picks, Nested(every, counts))

    @property
    def nbytes(self) -> int:
        """The memory that the draw takes."""
        arrays = (self.aside, self.picks, *self.nested, *(a for part in self.parts for a in part))
        return sum(array.nbytes for array in arrays)


def reduced(
    reference: Reference, drawn: Iterator[StandIns], draws: int, least: int
) -> Iterator[Reduced]:
    """Reduce so many draws, a run of neurons at a time. See `detected` for `least`."""
    subsets, room = reference.subsets, budget.budget() // 4
    # Rests are resamples, which are quick when they share a pass. Their results must then be held.
    each = subsets.resample_bytes if (subsets.resample_bytes or room) < room else 0
    done = 0
    with reference.progress("Drawing healthy stand-ins", draws) as bar:
        for batch, held in _batches(reference, drawn, each, room):
            asides, nested = [draw.aside for draw in batch], [draw.nested for draw in batch]
            found = detected(reference, asides, nested, least, held) if reference.is_ranked else []
            for piece, rest in (_after_rests if each else _beside_rests)(reference, batch, held):
                number = piece.draws.start
                own = range(done + number, done + number + 1)
                known = found[number] if found else None
                yield Reduced(piece._replace(draws=own), nested[number].counts, rest, known)
                bar.update(piece.neurons.stop - piece.neurons.start)
            done += len(batch)


def _after_rests(
    reference: Reference, batch: list[StandIns], held: int
) -> Iterator[tuple[Piece, Arrays]]:
    """Each draw's stand-ins and its rest, where the rests share a pass of their own."""
    rests = _rests(reference, batch, held)
    for piece in reference.subsets.reduce_nested([draw.parts for draw in batch], held):
        for own, _ in _by_draw(piece, batch, 0):
            rest = {name: each[own.draws.start] for name, each in rests.items()}
            yield own, {k: v if k == "counts" else v[piece.neurons] for k, v in rest.items()}


def _beside_rests(
    reference: Reference, batch: list[StandIns], held: int
) -> Iterator[tuple[Piece, Arrays]]:
    """The same, where each rest is reduced as the part before its draw's own."""
    subsets = reference.subsets
    draws = ([subsets.of(np.flatnonzero(~draw.aside)), *draw.parts] for draw in batch)
    for piece in subsets.reduce(draws, held):
        for own, first in _by_draw(piece, batch, 1):
            yield own, piece.statistics[first]


def _by_draw(piece: Piece, batch: list[StandIns], others: int) -> Iterator[tuple[Piece, int]]:
    """Each draw's stand-ins, and its first part. So many `others` come before its own parts."""
    first = 0
    for number in piece.draws:
        stack = piece.statistics.mixed(first + others, batch[number].picks)
        yield piece._replace(draws=range(number, number + 1), statistics=stack), first
        first += others + len(batch[number].parts)


def _batches(
    reference: Reference, drawn: Iterator[StandIns], rest_bytes: int, room: int
) -> Iterator[tuple[list[StandIns], int]]:
    """Runs of draws that fit the room together with their rests, and the bytes that they take."""
    batch: list[StandIns] = []
    held = 0
    for draw in drawn:
        own = rest_bytes + draw.nbytes
        own += bytes_needed(reference, draw.nested) if reference.is_ranked else 0
        if batch and held + own > room:
            yield batch, held
            batch, held = [], 0
        batch.append(draw)
        held += own
    yield batch, held


def _rests(reference: Reference, batch: list[StandIns], held: int) -> dict[str, np.ndarray]:
    """The statistics of each draw's rest, for all neurons."""
    rests: dict[str, np.ndarray] = {}
    pieces = reference.subsets.resample(((~draw.aside).view(np.uint8) for draw in batch), held)
    for piece in reference.watched("Choosing detectors without the stand-ins", pieces, len(batch)):
        draws = slice(piece.draws.start, piece.draws.stop)
        for name, array in piece.statistics.arrays.items():
            per_neuron = name != "counts"
            if name not in rests:
                size = reference.found.profile.sizes["neuron"] if per_neuron else array.shape[1]
                rests[name] = np.empty((len(batch), size, *array.shape[2:]), array.dtype)
            rests[name][draws, piece.neurons if per_neuron else slice(None)] = array
    return rests
