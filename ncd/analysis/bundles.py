"""Gathers stand-ins that have most of their samples in common, so that they can share one sort."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ncd.analysis.subsets import MOST_RESAMPLES
from ncd.reduce.ranking import effort
from ncd.stats.cells import ranks_within


class Nested(NamedTuple):
    """Subsets that each take the first so many samples of every class from one queue.

    Attributes:
        queue: The samples that any of them takes, class after class.
        counts: `subset × class`.
    """

    queue: np.ndarray
    counts: np.ndarray


class Bundle(NamedTuple):
    """Some subsets, by their `places` among all, and `sample × subset` bytes for what they take."""

    places: np.ndarray
    samples: np.ndarray
    times: np.ndarray


def bundles(draws: Sequence[Nested], samples: int) -> Iterator[Bundle]:
    """Share out the subsets of some draws, among so many samples, for the least effort."""
    waiting: list[Bundle] = []
    taken, rows, parts = np.zeros(samples, bool), 0, 0
    for own in _of_like_sizes(draws):
        more = len(own.places)
        together = effort(rows + int((~taken[own.samples]).sum()), parts + more)
        apart = effort(rows, parts) + effort(len(own.samples), more)
        if together > apart or parts + more > MOST_RESAMPLES:
            yield _joined(waiting, taken)
            waiting, taken, rows, parts = [], np.zeros(samples, bool), 0, 0
        waiting.append(own)
        rows, parts = rows + int((~taken[own.samples]).sum()), parts + more
        taken[own.samples] = True
    yield _joined(waiting, taken)


def _of_like_sizes(draws: Sequence[Nested]) -> Iterator[Bundle]:
    """Each draw's subsets from the largest down, cut where the rest are quicker on their own."""
    first = 0
    for queue, counts in draws:
        most, order = counts.max(axis=0), np.argsort(-counts.sum(axis=1), kind="stable")
        ranks, labels = ranks_within(most), np.arange(len(most)).repeat(most)
        # The rows that each subset and all smaller ones need.
        needed = np.maximum.accumulate(counts[order[::-1]]).sum(axis=1)[::-1]
        start = 0
        while start < len(order):
            rows, left = needed[start:][:MOST_RESAMPLES], len(order[start:][:MOST_RESAMPLES])
            stops = np.arange(1, left + 1)
            rest = effort(np.append(rows[1:], 0), left - stops)
            some = order[start : start + left - (effort(rows[0], stops) + rest)[::-1].argmin()]
            kept = ranks < counts[some].max(axis=0)[labels]
            times = ranks[kept, None] < counts[some].T[labels[kept]]
            yield Bundle(first + some, queue[kept], times.view(np.uint8))
            start += len(some)
        first += len(counts)


def _joined(bundles: list[Bundle], taken: np.ndarray) -> Bundle:
    samples = np.flatnonzero(taken).astype(np.int32)
    places = np.concatenate([each.places for each in bundles])
    times, first = np.zeros((len(samples), len(places)), np.uint8), 0
    for each in bundles:
        times[samples.searchsorted(each.samples), first : first + len(each.places)] = each.times
        first += len(each.places)
    return Bundle(places, samples, times)
