"""Passes that score by AUROC without a statistic for each pair of classes.

See `Scoring.shares_sorts`. The one statistic of most pieces is `scores`, as `concept × neuron`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from ncd.analysis.subsets import MOST_RESAMPLES, Piece, Subsets
from ncd.core import budget
from ncd.reduce.block import Block
from ncd.reduce.task import Task
from ncd.stats.stack import Stack
from ncd.stats.standings import RankedParts


def resampled(
    subsets: Subsets,
    table: np.ndarray,
    usable_in: Callable[[np.ndarray], np.ndarray],
    draws: Iterator[np.ndarray],
) -> Iterator[Piece]:
    """Score draws that each say, in bytes, how often every sample is taken."""
    (samples, labels), done = subsets.of(), 0
    while times := [each[samples] for each in islice(draws, _at_once(len(samples)))]:
        counts = np.array([np.bincount(labels, each, len(table)) for each in times], int)
        rows, stacked = np.arange(len(samples), dtype=np.int32), np.column_stack(times)
        del times
        parts = RankedParts(table, rows, labels, stacked, counts * usable_in(counts))
        yield from _pieces(subsets, samples, parts, done)
        done += len(counts)


def dealt(
    subsets: Subsets, table: np.ndarray, samples: np.ndarray, labels: np.ndarray
) -> Iterator[Piece]:
    """Score the same samples under each draw's rows of the table, which are `draw × sample`."""
    distinct, rows = np.unique(samples, return_inverse=True)
    step = _at_once(2 * len(samples))
    for first in range(0, len(labels), step):
        own = labels[first : first + step]
        counts = np.array([np.bincount(each, minlength=len(table)) for each in own])
        parts = RankedParts(table, rows, None, np.ascontiguousarray(own.T, np.int16), counts)
        yield from _pieces(subsets, distinct, parts, first)


def standings(subsets: Subsets, samples: np.ndarray, classes: np.ndarray) -> Iterator[Piece]:
    """The `standings` of some classes, as `neuron × class`, and `dead`. `samples` are of those."""
    (distinct, rows), labels = np.unique(samples, return_inverse=True), subsets.codes[samples]
    counts = np.bincount(labels, minlength=subsets.profile.sizes["label"])[None]
    parts = RankedParts(
        np.ones(counts.T.shape), rows, labels, np.ones((len(rows), 1), "u1"), counts
    )
    needs = parts.needs._replace(per_unit=16 * counts.size)
    for layer, neurons, found in subsets.run(partial(_joined, parts.standings), distinct, needs):
        own = {"standings": found[0, classes].T, "dead": subsets.profile["dead"].values[neurons]}
        yield Piece(range(1), layer, neurons, Stack.single(own))


def _at_once(draw_bytes: int) -> int:
    return max(1, min(budget.budget() // 8 // draw_bytes, MOST_RESAMPLES))


def _pieces(
    subsets: Subsets, samples: np.ndarray, parts: RankedParts, first: int
) -> Iterator[Piece]:
    draws = range(first, first + len(parts.counts))
    for layer, neurons, scores in subsets.run(partial(_joined, parts.scores), samples, parts.needs):
        yield Piece(draws, layer, neurons, Stack.of({"scores": scores}))


def _joined(of_block: Callable[[Block], np.ndarray], task: Task) -> np.ndarray:
    return np.dstack([of_block(block) for _, block in task.blocks()])
