"""`Search`: a beam search for each neuron's formula, and its score, on bit sets.

A formula is a run of terms, read from left to right. A term is twice its literal, plus 1 if it is
joined by "or". Hits are the neuron's top samples on which a formula holds, and misses the other
samples on which it holds, so that its IoU is `hits / (tops + misses)`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ncd.formulas.literals import BLOCKS, BitSets, Halves
from ncd.formulas.shifts import ShiftTest
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.kernels.lanes import intrinsic, kernel, lowest_bit
from ncd.reduce.plan import Needs
from ncd.reduce.readings import top_marks
from ncd.reduce.task import Task
from ncd.store.sources import TILE

# On benchmarks/explaining.py, 40 gives a mean IoU 2% above that of 10, in a third more time.
_BEAM = 40


def clear_gain(literals: int) -> float:
    """The standard errors by which a longer formula must be better, with so many to choose from."""
    # Chosen on benchmarks/formulas.py, so that at the default `top` noise keeps one term.
    return max(2.25, math.sqrt(1 + math.log(literals)))


class Found(NamedTuple):
    """A unit's formula and its best single literal, as the kernels' terms, with their figures."""

    formula: tuple[int, ...] = ()
    iou: float = np.nan
    p_value: float = np.nan
    concept: tuple[int, ...] = ()
    concept_iou: float = np.nan
    chosen_iou: float = np.nan


@dataclass(frozen=True)
class Search:
    """The `Work` that gives a `Found` for each neuron that is `wanted`.

    Attributes:
        least_gain: By how many standard errors a longer formula must be better. It may be 0.
    """

    choosing: BitSets
    scoring: BitSets
    by_word: tuple[np.ndarray, np.ndarray, np.ndarray]
    halves: Halves
    wanted: np.ndarray
    top: float
    length: int
    least_gain: float
    test: ShiftTest

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """See `Work`."""
        arrays = (*self.choosing[1:], *self.scoring[1:], *self.by_word, *self.halves)
        scratch = 40 * len(self.halves.places) + 160 * len(self.choosing.starts)
        return Needs(1000, scratch, work=sum(each.nbytes for each in (*arrays, *self.test.groups)))

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        """See `Work`."""
        if not self.wanted[neurons].any():
            return
        first = self.halves.words[0]
        everything = np.zeros(first, np.int64)
        invert(everything, self.choosing.samples)
        sizes = overlaps(self.choosing, self.by_word, everything)
        tops = np.zeros((TILE, sum(self.halves.words)), np.int64)
        top_sets(top_marks(block, self.top)[0], self.halves.places, tops)
        for unit in np.flatnonzero(self.wanted[neurons]):
            found = self._explain(tops[unit, :first], tops[unit, first:], sizes)
            task.results[neurons.start + unit] = found

    def _explain(self, chooses: np.ndarray, scores: np.ndarray, sizes: np.ndarray) -> Found:
        if not scores.any() or not (picks := self._picks(chooses, sizes)):
            return Found()
        (single, _), (terms, chosen_iou) = picks[0], picks[-1]
        bits, alone = holds(self.scoring, terms), holds(self.scoring, single)
        iou, single_iou = (count(each & scores) / count(each | scores) for each in (bits, alone))
        p = self.test.p_value(terms, bits, scores) if self.test.draws else np.nan
        return Found(tuple(terms.tolist()), iou, p, tuple(single.tolist()), single_iou, chosen_iou)

    def _picks(self, top: np.ndarray, sizes: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """Ever longer formulas with their IoU, each of which pays against the one before it."""
        picks: list[tuple[np.ndarray, float]] = []
        rows = beam_search(self.choosing, self.by_word, sizes, top, self.length, _BEAM)
        for level, row in enumerate(rows[rows[:, 0] > 0]):
            terms, iou = row[2 : 3 + level], float(row[0] / (count(top) + row[1]))
            if picks and iou <= picks[-1][1]:
                continue
            if picks and self.least_gain:
                old, new = holds(self.choosing, picks[-1][0]), holds(self.choosing, terms)
                if gain_z(old, new, top, picks[-1][1], self.halves.blocks) <= self.least_gain:
                    continue
            picks.append((terms, iou))
        return picks


@intrinsic
def _ones(_typing: Any, bits: Any) -> Any:
    """How many bits of a word are set."""
    return types.int64(types.int64), lambda _context, builder, _sig, args: builder.ctpop(args[0])


@kernel
def count(bits: np.ndarray) -> int:
    """The size of a set."""
    total = 0
    for word in bits:
        total += _ones(word)
    return total


@kernel
def top_sets(marks: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """Turn a bit per unit for each sample into `unit × word` sets of samples."""
    for sample in range(marks.size):
        units = marks[sample]
        while units:
            out[lowest_bit(units), places[sample] >> 6] |= 1 << (places[sample] & 63)
            units &= units - 1


@kernel
def invert(bits: np.ndarray, samples: int) -> None:
    """Turn a set into its complement, in place."""
    for word in range(bits.size):
        bits[word] = ~bits[word]
    if samples & 63:
        bits[-1] &= ~(-1 << (samples & 63))


@kernel
def _add(sets: BitSets, column: int, out: np.ndarray) -> None:
    for entry in range(sets.starts[column], sets.starts[column + 1]):
        out[sets.words[entry]] |= sets.bits[entry]


@kernel
def holds(sets: BitSets, terms: np.ndarray) -> np.ndarray:
    """The samples on which a formula is true."""
    out = np.zeros((sets.samples + 63) >> 6, np.int64)
    for index, term in enumerate(terms):
        own, column = np.zeros(out.size, np.int64), (term >> 1) % sets.gaps.size
        _add(sets, column, own)
        if term >> 1 >= sets.gaps.size:
            _add(sets, sets.gaps[column], own)
            invert(own, sets.samples)
        for word in range(out.size):
            out[word] = out[word] | own[word] if term & 1 or not index else out[word] & own[word]
    return out


@kernel
def overlaps(sets: BitSets, by_word: tuple[np.ndarray, ...], bits: np.ndarray) -> np.ndarray:
    """For each literal, on how many samples of a set it holds."""
    starts, columns, theirs = by_word
    shared = np.zeros(sets.starts.size - 1, np.int64)
    for word in range(bits.size):
        own = bits[word]
        if own:
            for entry in range(np.uint64(starts[word]), np.uint64(starts[word + 1])):
                shared[np.uint32(columns[entry])] += _ones(own & theirs[entry])
    plain, size = sets.gaps.size, count(bits)
    out = np.empty(2 * plain, np.int64)
    for column in range(plain):
        out[column] = shared[column]
        out[plain + column] = size - shared[column] - shared[sets.gaps[column]]
    return out


@kernel
def _admit(beams: np.ndarray, level: int, row: np.ndarray, tops: int) -> float:
    """Sort a formula into a beam, unless one has its counts. Returns the IoU to beat from now."""
    beam, is_new = beams[level], True
    for other in beams[: level + 1].reshape(-1, row.size):
        is_new &= other[0] != row[0] or other[1] != row[1]
    place = len(beam)
    while is_new and place and _is_better(row, beam[place - 1], tops):
        place -= 1
        for index in range(row.size):
            if place + 1 < len(beam):
                beam[place + 1, index] = beam[place, index]
            beam[place, index] = row[index]
    return beam[-1, 0] / (tops + beam[-1, 1])


@kernel
def _is_better(row: np.ndarray, other: np.ndarray, tops: int) -> bool:
    return row[0] * (tops + other[1]) > other[0] * (tops + row[1])


@kernel
def beam_search(
    sets: BitSets,
    by_word: tuple[np.ndarray, ...],
    sizes: np.ndarray,
    top: np.ndarray,
    length: int,
    width: int,
) -> np.ndarray:
    """The best formula of each length, as a row of its hits, its misses and its terms.

    `sizes` are those of the literals. A length at which nothing was found has no hits.
    """
    beams, row = np.zeros((length, width, 2 + length), np.int64), np.zeros(2 + length, np.int64)
    hits, tops, floor = overlaps(sets, by_word, top), count(top), 0.0
    misses = sizes - hits
    for literal in range(sizes.size):
        if hits[literal] > floor * (tops + misses[literal]):
            row[0], row[1], row[2] = hits[literal], misses[literal], 2 * literal
            floor = _admit(beams, 0, row, tops)
    for level in range(1, length):
        floor = 0.0
        for parent in beams[level - 1]:
            if not parent[0]:
                break
            row, bits = parent.copy(), holds(sets, parent[2 : 2 + level])
            shared_hits = overlaps(sets, by_word, bits & top)
            # Counting takes time for each word that is not 0, so count on the smaller side.
            is_large = 2 * (parent[0] + parent[1]) > sets.samples
            if is_large:
                invert(bits, sets.samples)
            shared = overlaps(sets, by_word, bits)
            for literal in range(sizes.size):
                hit = shared_hits[literal]
                miss = (sizes[literal] - shared[literal] if is_large else shared[literal]) - hit
                # An "and" must shed misses of both sides, and an "or" add hits to both.
                if hit > floor * (tops + miss) and miss < min(parent[1], misses[literal]):
                    row[0], row[1], row[2 + level] = hit, miss, 2 * literal
                    floor = _admit(beams, level, row, tops)
                hit, miss = parent[0] + hits[literal] - hit, parent[1] + misses[literal] - miss
                is_trivial = hit + miss == sets.samples
                if hit > max(floor * (tops + miss), parent[0], hits[literal]) and not is_trivial:
                    row[0], row[1], row[2 + level] = hit, miss, 2 * literal + 1
                    floor = _admit(beams, level, row, tops)
    return beams[:, 0]


@kernel
def gain_z(
    old: np.ndarray, new: np.ndarray, top: np.ndarray, iou: float, blocks: np.ndarray
) -> float:
    """The gain of one formula over another that has `iou`, in cluster-robust standard errors."""
    gains, changed = np.zeros(BLOCKS), 0
    for word in range(top.size):
        bits = old[word] ^ new[word]
        changed += _ones(bits)
        while bits:
            bit = lowest_bit(bits)
            gain = 1.0 if (top[word] >> bit) & 1 else -iou
            gains[blocks[64 * word + bit]] += gain if (new[word] >> bit) & 1 else -gain
            bits &= bits - 1
    # Where hits are rare, the blocks' own spread can be far too small by chance.
    return gains.sum() / np.sqrt(max((gains * gains).sum(), changed * iou))
