"""Turns concepts into the bit sets that formulas are made of."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ncd.concepts.columns import Concept
from ncd.concepts.formulas import Literal
from ncd.core import budget
from ncd.formulas.halves import WORD, Halves
from ncd.stats.targets import arrays_of

# A mask is present in a cell of which it covers this share or more.
PRESENT = 0.5
# A word and its index, in each of the copies that exist while the table is built.
_BYTES_PER_WORD = 56

Words = tuple[np.ndarray, np.ndarray]
_TAILS = (0.02, 0.1, 0.25, 0.5)
# For a rounder value, a cut may move by this part of the tail that it cuts off.
_LEEWAY = 0.2


class Table(NamedTuple):
    """Bit sets over the samples of one half. Only words that are not 0 are kept.

    Of `n` sets that are literals, set `k` is literal `k`. Its negation is literal `n + k`, which
    holds outside both that set and the set `gaps[k]`, where the concept is unknown.

    Attributes:
        starts: Where each set starts in `words`, which has the places of its words, and in `bits`.
    """

    samples: int
    gaps: np.ndarray
    starts: np.ndarray
    words: np.ndarray
    bits: np.ndarray


class Literals(NamedTuple):
    """The literals of some concepts, in an order that does not depend on that of the columns.

    Attributes:
        names: Each literal's concept and sign.
        by_word: The first table transposed: each word's start, its sets, and their bits.
        constant: The concepts that give no literal, as they do not vary in the first half.
    """

    names: list[Literal]
    choosing: Table
    scoring: Table
    by_word: tuple[np.ndarray, np.ndarray, np.ndarray]
    constant: list[str]

    @classmethod
    def of(
        cls, concepts: Sequence[Concept], values: sparse.csc_array, halves: Halves, top: float
    ) -> "Literals":
        """`values` has a row per sample and a column per concept."""
        names, sets, gaps, size = [], [], [], 0
        unknowns: dict[bytes, tuple[int, Words]] = {}
        order = sorted(range(len(concepts)), key=lambda i: (concepts[i].family, concepts[i].name))
        for _, family in groupby(order, lambda i: concepts[i].family):
            spans = {concepts[i]: slice(*values.indptr[i : i + 2]) for i in family}
            rows = [values.indices[own][np.isnan(values.data[own])] for own in spans.values()]
            unknown = np.unique(halves.places[np.concatenate(rows)])
            packed = _packed(unknown)
            if (key := b"".join(part.tobytes() for part in packed)) not in unknowns:
                unknowns[key], size = (len(unknowns), packed), size + len(packed[0])
            for concept, own in spans.items():
                places = halves.places[values.indices[own]]
                for name, held in _sides(concept, places, values.data[own], unknown, halves, top):
                    names.append(name)
                    sets.append(_packed(held))
                    gaps.append(unknowns[key][0])
                    size += len(sets[-1][0])
                work = f"Holding the first {len(sets):,} literals of {len(concepts):,} concepts"
                budget.require(_BYTES_PER_WORD * size, work, "use fewer concepts or samples")
        first, second = _matrices([*sets, *(each for _, each in unknowns.values())], halves)
        gap_sets, used = np.array(gaps, np.int64) + len(names), {each.name for each in names}
        return cls(
            names + [~each for each in names],
            Table(len(halves.bundles), gap_sets, *arrays_of(first)),
            Table(len(halves.segments), gap_sets, *arrays_of(second)),
            arrays_of(first.tocsr()),
            [concepts[i].name for i in order if concepts[i].name not in used],
        )


def _sides(
    concept: Concept,
    places: np.ndarray,
    data: np.ndarray,
    unknown: np.ndarray,
    halves: Halves,
    top: float,
) -> Iterator[tuple[Literal, np.ndarray]]:
    """A concept's literals that do not hold at 0, and are thus as sparse as it, with their bits."""
    is_known = ~np.isnan(data) & ~np.isin(places, unknown)
    places, data, first = places[is_known], data[is_known].astype(float), len(halves.bundles)
    known, chooses = first - np.count_nonzero(unknown < first), places < first
    if concept.kind == "real":
        for cut in round_cuts(data[chooses], int(known - chooses.sum()), top):
            yield Literal(concept.name, cut < 0, cut), places[(data > cut) != (cut < 0)]
    elif 0 < np.count_nonzero(data[chooses] >= PRESENT) < known:
        yield Literal(concept.name), places[data >= PRESENT]


def _packed(places: np.ndarray) -> Words:
    """The words that hold some bits: their places, and their values."""
    words, bits = np.divmod(np.sort(places), WORD)
    starts = np.flatnonzero(np.diff(words, prepend=-1))
    return words[starts].astype(np.int32), np.bitwise_or.reduceat(1 << bits, starts)


def _matrices(sets: list[Words], halves: Halves) -> tuple[sparse.csc_array, sparse.csc_array]:
    """`word × set`, for each half."""
    words, bits = map(np.concatenate, zip(*sets, strict=True))
    starts = np.cumsum([0, *(len(own) for own, _ in sets)], dtype=np.int32)
    whole = sparse.csc_array((bits, words, starts), shape=(sum(halves.words), len(sets)))
    return whole[: halves.words[0]], whole[halves.words[0] :]


def round_cuts(entries: np.ndarray, zeros: int, top: float) -> list[float]:
    """Cuts near some quantiles of `entries` and so many zeros. Each has values on both sides."""
    values, counts = np.unique(np.append(entries, [0.0] * min(zeros, 1)), return_counts=True)
    if len(values) < 2:
        return []
    counts[values == 0] += max(zeros - 1, 0)
    tails = np.array([top, *_TAILS])[:, None] * [1 - _LEEWAY, 1 + _LEEWAY]
    levels = np.vstack([tails, 1 - tails[:, ::-1]])
    spans = np.searchsorted(np.cumsum(counts), levels * counts.sum()).clip(max=len(values) - 2)
    lows, highs = values[spans[:, 0]].tolist(), values[spans[:, 1] + 1].tolist()
    return sorted(set(map(_roundest, lows, highs)))


def _roundest(low: float, high: float) -> float:
    """A number with few digits, from `low` on and below `high`."""
    coarsest = -math.ceil(math.log10(max(abs(low), abs(high))))
    for digits in range(max(coarsest - 1, -307), coarsest + 17):
        for near in (low / 2 + high / 2, low):
            if low <= (cut := round(near, digits)) < high:
                return cut + 0.0  # not -0.0
    return low
