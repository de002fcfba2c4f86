"""Kernels that search, weigh and test formulas on bit sets.

A formula is a run of terms, read from left to right. A term is twice its literal, plus 1 if it is
joined by "or". Hits are the neuron's top samples on which a formula holds, and misses the other
samples on which it holds, so that its IoU is `hits / (tops + misses)`.
"""

from typing import Any

import numpy as np
from numba.core import types

from ncd.formulas.halves import BUNDLES
from ncd.formulas.literals import Table
from ncd.reduce.kernels.lanes import intrinsic, kernel, lowest_bit
from ncd.stats.null_kernels import random_below

# Besag and Clifford's rule: a test ends once so many draws did as well as the neuron.
_ENOUGH = 20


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
def _add(table: Table, column: int, out: np.ndarray) -> None:
    for entry in range(table.starts[column], table.starts[column + 1]):
        out[table.words[entry]] |= table.bits[entry]


@kernel
def holds(table: Table, terms: np.ndarray) -> np.ndarray:
    """The samples on which a formula is true."""
    out = np.zeros((table.samples + 63) >> 6, np.int64)
    for index, term in enumerate(terms):
        own, column = np.zeros(out.size, np.int64), (term >> 1) % table.gaps.size
        _add(table, column, own)
        if term >> 1 >= table.gaps.size:
            _add(table, table.gaps[column], own)
            invert(own, table.samples)
        for word in range(out.size):
            out[word] = out[word] | own[word] if term & 1 or not index else out[word] & own[word]
    return out


@kernel
def overlaps(table: Table, by_word: tuple[np.ndarray, ...], bits: np.ndarray) -> np.ndarray:
    """For each literal, on how many samples of a set it holds."""
    starts, columns, theirs = by_word
    shared = np.zeros(table.starts.size - 1, np.int64)
    for word in range(bits.size):
        own = bits[word]
        if own:
            for entry in range(np.uint64(starts[word]), np.uint64(starts[word + 1])):
                shared[np.uint32(columns[entry])] += _ones(own & theirs[entry])
    plain, size = table.gaps.size, count(bits)
    out = np.empty(2 * plain, np.int64)
    for column in range(plain):
        out[column] = shared[column]
        out[plain + column] = size - shared[column] - shared[table.gaps[column]]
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
    table: Table,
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
    hits, tops, floor = overlaps(table, by_word, top), count(top), 0.0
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
            row, bits = parent.copy(), holds(table, parent[2 : 2 + level])
            shared_hits = overlaps(table, by_word, bits & top)
            # Counting takes time for each word that is not 0, so count on the smaller side.
            is_large = 2 * (parent[0] + parent[1]) > table.samples
            if is_large:
                invert(bits, table.samples)
            shared = overlaps(table, by_word, bits)
            for literal in range(sizes.size):
                hit = shared_hits[literal]
                miss = (sizes[literal] - shared[literal] if is_large else shared[literal]) - hit
                # An "and" must shed misses of both sides, and an "or" add hits to both.
                if hit > floor * (tops + miss) and miss < min(parent[1], misses[literal]):
                    row[0], row[1], row[2 + level] = hit, miss, 2 * literal
                    floor = _admit(beams, level, row, tops)
                hit, miss = parent[0] + hits[literal] - hit, parent[1] + misses[literal] - miss
                is_trivial = hit + miss == table.samples
                if hit > max(floor * (tops + miss), parent[0], hits[literal]) and not is_trivial:
                    row[0], row[1], row[2 + level] = hit, miss, 2 * literal + 1
                    floor = _admit(beams, level, row, tops)
    return beams[:, 0]


@kernel
def clearness(
    old: np.ndarray, new: np.ndarray, top: np.ndarray, iou: float, bundles: np.ndarray
) -> float:
    """The gain of one formula over another that has `iou`, in standard errors."""
    gains, changed = np.zeros(BUNDLES), 0
    for word in range(top.size):
        bits = old[word] ^ new[word]
        changed += _ones(bits)
        while bits:
            bit = lowest_bit(bits)
            gain = 1.0 if (top[word] >> bit) & 1 else -iou
            gains[bundles[64 * word + bit]] += gain if (new[word] >> bit) & 1 else -gain
            bits &= bits - 1
    # Where hits are rare, the bundles' own spread can be far too small by chance.
    return gains.sum() / np.sqrt(max((gains * gains).sum(), changed * iou))


@kernel
def moved_p_value(
    bits: np.ndarray,
    top: np.ndarray,
    segments: np.ndarray,
    starts: np.ndarray,
    draws: int,
    seed: int,
) -> float:
    """How often top samples hit a set as well, when those of each unit move to a random place."""
    offsets, cuts = np.empty(count(top), np.int64), np.empty(count(top) + 1, np.int64)
    pieces, used, lead = 0, 0, -1
    for word in range(top.size):
        left = top[word]
        while left:
            place = 64 * word + lowest_bit(left)
            if lead < 0 or segments[place] != segments[lead]:
                cuts[pieces], lead, pieces = used, place, pieces + 1
            offsets[used], used = place - lead, used + 1
            left &= left - 1
    cuts[pieces] = used
    observed, reached = count(bits & top), 0
    for draw in range(draws):
        hits = 0
        for piece in range(pieces):
            landing = random_below(seed, draw * pieces + piece, segments.size)
            hits += (bits[landing >> 6] >> (landing & 63)) & 1
            if cuts[piece + 1] - cuts[piece] == 1:
                continue
            start, stop = starts[segments[landing]], starts[segments[landing] + 1]
            for entry in range(cuts[piece] + 1, cuts[piece + 1]):
                place = landing + offsets[np.uint64(entry)]
                place -= stop - start if place >= stop else 0
                if place >= stop:
                    place = start + (place - start) % (stop - start)
                hits += (bits[np.uint64(place >> 6)] >> (place & 63)) & 1
        reached += hits >= observed
        if reached == _ENOUGH:
            return reached / (draw + 1)
    return (reached + 1) / (draws + 1)
