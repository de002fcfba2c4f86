"""Splits the samples in halves, and turns concepts into the bit sets that formulas are made of."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ncd.concepts.columns import Concept
from ncd.core import budget
from ncd.formulas.text import Literal
from ncd.stats.targets import Annotated, arrays_of

WORD = 64
# A gain is summed in so many blocks of whole clusters, whose spread shows how sure it is.
BLOCKS = 32
# A mask is present in a cell of which it covers this share or more.
PRESENT = 0.5
# A word and its index, in each of the copies that exist while the bit sets are built.
_BYTES_PER_WORD = 56
_TAILS = (0.02, 0.1, 0.25, 0.5)
# For a rounder value, a cut may move by this share of the tail that it cuts off.
_LEEWAY = 0.2

Words = tuple[np.ndarray, np.ndarray]


class Halves(NamedTuple):
    """A random half of the clusters, which chooses formulas, and the other, which scores them.

    Each sample is a bit. The half that chooses comes first, and is padded to whole words. A
    cluster's samples are adjacent.

    Attributes:
        is_held_out: Per cluster, whether it is in the half that scores.
        places: Each sample's bit.
        blocks: Per bit of the first half, its block of clusters.
        segments: Per bit of the second half, its cluster, counted within that half.
        starts: The bit of the second half at which each of its clusters starts, and its end.
    """

    is_held_out: np.ndarray
    places: np.ndarray
    blocks: np.ndarray
    segments: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, clusters: np.ndarray, random: np.random.Generator) -> "Halves":
        """Split samples whose `clusters` are numbered from 0."""
        ranks = random.permutation(clusters.max() + 1)
        is_held_out = ranks >= len(ranks) // 2
        order = np.lexsort((clusters, is_held_out[clusters]))
        first = np.count_nonzero(~is_held_out[clusters])
        places = np.empty(len(clusters), np.int64)
        places[order] = np.arange(len(clusters))
        places[order[first:]] += -first % WORD
        sizes = np.bincount(clusters)[is_held_out]
        blocks = (ranks[clusters[order[:first]]] % BLOCKS).astype(np.uint8)
        segments = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        return cls(is_held_out, places, blocks, segments, np.append(0, np.cumsum(sizes)))

    @property
    def words(self) -> tuple[int, int]:
        """How many words each half takes."""
        return math.ceil(len(self.blocks) / WORD), math.ceil(len(self.segments) / WORD)


class BitSets(NamedTuple):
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
        by_word: `choosing` transposed: each word's start, its sets, and their bits.
        constant: The concepts that give no literal, as they do not vary in the first half.
    """

    names: list[Literal]
    choosing: BitSets
    scoring: BitSets
    by_word: tuple[np.ndarray, np.ndarray, np.ndarray]
    constant: list[str]

    @classmethod
    def of(cls, targets: Annotated, halves: Halves, top: float) -> "Literals":
        """Make them, or refuse once they outgrow the budget."""
        values, chooses = targets.values, halves.places < len(halves.blocks)
        found: list[tuple[int, Literal, Words, int]] = []
        gaps: list[Words] = []
        size = 0
        for gap, (concepts, known) in enumerate(targets.by_known_samples()):
            gaps.append(_packed(halves.places[~known]))
            size += len(gaps[-1][0])
            choosing = int(np.count_nonzero(known & chooses))
            for concept, column in zip(concepts, targets.columns[concepts], strict=True):
                own = slice(*values.indptr[column : column + 2])
                is_known = known[values.indices[own]]
                rows, data = values.indices[own][is_known], values.data[own][is_known].astype(float)
                entries = data[chooses[rows]]
                for name, holds in _sides(targets.concepts[concept], data, entries, choosing, top):
                    words = _packed(halves.places[rows[holds]])
                    found.append((concept, name, words, gap))
                    size += len(words[0])
                work = f"Holding the first {len(found):,} literals of {values.shape[1]:,} concepts"
                budget.require(_BYTES_PER_WORD * size, work, "use fewer concepts or samples")
        found.sort(key=lambda each: each[0])
        names = [name for _, name, _, _ in found]
        gap_sets = len(found) + np.array([gap for *_, gap in found], np.int64)
        first, second = _matrices([words for _, _, words, _ in found] + gaps, halves)
        used = {each.name for each in names}
        return cls(
            names + [~each for each in names],
            BitSets(len(halves.blocks), gap_sets, *arrays_of(first)),
            BitSets(len(halves.segments), gap_sets, *arrays_of(second)),
            arrays_of(first.tocsr()),
            [name for name in targets.families.concepts if name not in used],
        )


def _sides(
    concept: Concept, data: np.ndarray, entries: np.ndarray, samples: int, top: float
) -> Iterator[tuple[Literal, np.ndarray]]:
    """A concept's literals that do not hold at 0, and so are as sparse as it, as masks of `data`.

    The half that chooses has these `entries` of the concept, which is known on so many `samples`.
    """
    if concept.kind == "real":
        for cut in round_cuts(entries, samples - len(entries), top):
            yield Literal(concept.name, cut < 0, cut), (data > cut) != (cut < 0)
    elif 0 < np.count_nonzero(entries >= PRESENT) < samples:
        yield Literal(concept.name), data >= PRESENT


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
