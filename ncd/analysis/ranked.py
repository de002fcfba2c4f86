"""Passes that score many resamples, or dealt labels, by AUROC. See `Scoring.shares_sorts`.

The one statistic of their pieces is `scores`, as `concept × neuron`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ncd.analysis.subsets import MOST_RESAMPLES, Piece, Subsets
from ncd.core import budget
from ncd.method.stack import Stack
from ncd.method.standings import RankedParts
from ncd.reduce.task import Task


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


def _at_once(draw_bytes: int) -> int:
    return max(1, min(budget.budget() // 8 // draw_bytes, MOST_RESAMPLES))


def _pieces(
    subsets: Subsets, samples: np.ndarray, parts: RankedParts, first: int
) -> Iterator[Piece]:
    draws = range(first, first + len(parts.counts))
    for layer, neurons, scores in subsets.run(_Scoring(parts), samples, parts.needs):
        yield Piece(draws, layer, neurons, Stack.of({"scores": scores}))


@dataclass(frozen=True)
class _Scoring:
    parts: RankedParts

    def __call__(self, task: Task) -> np.ndarray:
        return np.dstack([self.parts.scores(block) for _, block in task.blocks()])
