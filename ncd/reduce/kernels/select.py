"""Exact order statistics per class, for up to 64 units at once.

A small class is sorted by a network that works on all units together. In a larger one:

1. each value becomes a byte, by a map that never reverses two values' order and that spreads
   its 256 steps over the range of a few sampled rows;
2. eight counting passes over the bytes find the byte that holds the wanted rank;
3. the few values with that byte are collected, and the rank is found among them.

The sample affects only the speed. The result is always one of the class's own values.
"""

from functools import cache
from typing import Any

import numpy as np

from ncd.reduce.block import aligned
from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    as_bytes,
    as_counts,
    filled,
    greater,
    inlined,
    kernel,
    lesser,
    load,
    lowest_bit,
    prefetch,
    store,
    where,
)
from ncd.reduce.kernels.rows import BYTE_RUN, picked

_SMALL_CLASS = 64
# The sample is so large that about so many of its rows lie on either side of the rank.
_SAMPLED_PER_SIDE = 6
# Values equal to the sample's minimum have a byte to themselves, so that the zeros of a ReLU
# are never collected.
_FLOOR = 1
# Where each unit's number of values before those collected, of those, and their end are kept.
_BEFORE, _SIZE, _END = 0, LANES, 2 * LANES


def order_statistics(
    flat: np.ndarray, width: int, picks: np.ndarray | None, bounds: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """`class × side × unit`: the value of rank `ranks[class, side]` in each class, or 0 if empty.

    A class's two ranks are equal or consecutive. `bounds` count in `picks`, if there are any.
    """
    largest, found = int(np.diff(bounds).max()), np.zeros((len(ranks), 2, LANES), flat.dtype)
    codes, notes = aligned(largest * width + LANES, np.dtype("u1")), np.empty(3 * LANES, np.int32)
    work = aligned(max(largest, _SMALL_CLASS * LANES), flat.dtype)
    picks = np.empty(0, np.int32) if picks is None else picks
    _select(flat, width, picks, bounds, ranks, *_networks(), codes, notes, work, found.ravel())
    return found


@kernel
def _select(
    flat: np.ndarray,
    width: int,
    picks: np.ndarray,
    bounds: np.ndarray,
    ranks: np.ndarray,
    pairs: np.ndarray,
    networks: np.ndarray,
    codes: np.ndarray,
    notes: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    for label in range(bounds.size - 1):
        start, count, at = bounds[label], bounds[label + 1] - bounds[label], 2 * label * LANES
        first, second = ranks[label, 0], ranks[label, 1]
        if count <= _SMALL_CLASS:
            if count:
                for row in range(count):
                    store(work, row * LANES, load(flat, picked(picks, start + row) * width))
                for pair in range(networks[count], networks[count + 1]):
                    front, back = pairs[pair, 0], pairs[pair, 1]
                    upper, lower = load(work, front), load(work, back)
                    store(work, front, lesser(upper, lower))
                    store(work, back, greater(upper, lower))
                store(out, at, load(work, first * LANES))
                store(out, at + LANES, load(work, second * LANES))
            continue
        sampled = min(_SAMPLED_PER_SIDE * count // (min(first, count - 1 - second) + 1), count)
        floor = _encode(flat, width, picks, start, count, sampled, codes)
        store(out, at, floor)
        store(out, at + LANES, floor)
        least, most = _bracket(codes, width, count, first, second, notes)
        lane = 0
        while lane < width:
            # Ties can put a whole class under one byte: take as many units as `work` has room for.
            active = used = 0
            while lane < width and used + notes[_SIZE + lane] <= work.size:
                active |= (1 if notes[_SIZE + lane] else 0) << lane
                notes[_END + lane] = used
                used += notes[_SIZE + lane]
                lane += 1
            for row in range(count if active else 0):
                code = load(codes, row * width)
                hits = as_bits((least <= code) & (code <= most)) & active
                while hits:
                    unit = lowest_bit(hits)
                    hits &= hits - 1
                    value = flat[np.uint64(picked(picks, start + row) * width + unit)]
                    work[np.uint64(notes[np.uint64(_END + unit)])] = value
                    notes[np.uint64(_END + unit)] += 1
            while active:
                unit = lowest_bit(active)
                active &= active - 1
                stop = np.int64(notes[_END + unit])
                begin = stop - notes[_SIZE + unit]
                place = begin + second - notes[_BEFORE + unit]
                _quickselect(work, begin, stop, place)
                out[at + LANES + unit] = work[place]
                # The lower rank is the largest up to its place. If that has none, it is the floor.
                for index in range(begin, place + 1 - (second - first)):
                    if index == begin or work[index] > out[at + unit]:
                        out[at + unit] = work[index]


@cache
def _networks() -> tuple[np.ndarray, np.ndarray]:
    """The pairs of places to put in order, for each size of class, and where each size's start.

    This is Batcher's merge exchange (Knuth, Algorithm 5.2.2M).
    """
    pairs: list[tuple[int, int]] = []
    starts = [0, 0]
    for count in range(1, _SMALL_CLASS + 1):
        top = bit = 1 << (count - 1).bit_length() >> 1
        while bit:
            span, parity, distance = top, 0, bit
            while distance:
                pairs += [(i, i + distance) for i in range(count - distance) if i & bit == parity]
                span, parity, distance = span // 2, bit, span - bit
            bit //= 2
        starts.append(len(pairs))
    return LANES * np.array(pairs, np.uint16), np.array(starts, np.uint64)


@inlined
def _encode(
    flat: np.ndarray,
    width: int,
    picks: np.ndarray,
    start: int,
    count: int,
    sampled: int,
    codes: np.ndarray,
) -> Any:
    """Fill `codes` with order-preserving bytes, and return the values that `_FLOOR` stands for."""
    least, most = filled(flat, np.inf), filled(flat, -np.inf)
    for sample in range(sampled):
        row = load(flat, picked(picks, start + sample * (count - 1) // (sampled - 1)) * width)
        least, most = lesser(row, least), greater(row, most)
    zero, top = filled(flat, 0), filled(flat, 253)
    scale = top / lesser(greater(most - least, filled(flat, 1e-30)), filled(flat, 1e30))
    for index in range(count):
        ahead = picked(picks, start + (index + 16 if index + 16 < count else index)) * width
        for line in range(4):
            prefetch(flat, ahead + line * 16)
        row = load(flat, picked(picks, start + index) * width)
        step = as_bytes(lesser(greater((row - least) * scale, zero), top))
        above = step + filled(codes, _FLOOR + 1)
        store(codes, index * width, where(row > least, above, as_bytes(row == least)))
    return least


@inlined
def _bracket(
    codes: np.ndarray, width: int, count: int, first: int, second: int, notes: np.ndarray
) -> tuple[Any, Any]:
    """Per unit, the least and the greatest byte to collect. `notes` get the counts."""
    low = high = filled(codes, 0)
    before, through = filled(notes, 0), filled(notes, count)
    bit = 128
    while True:
        if bit:
            high = low + filled(codes, bit - 1)
        else:
            # The second rank may lie under the next byte that is in use.
            split, high = through <= filled(notes, second), low
            if not as_bits(split) << (LANES - width):
                break
            high = last = filled(codes, 255)
            for row in range(count):
                code = load(codes, row * width)
                high = lesser(high, where(code > low, code, last))
            high = where(split, high, low)
        counts, row = filled(notes, 0), 0
        while row < count:
            seen, stop = filled(codes, 0), row + BYTE_RUN if row + BYTE_RUN < count else count
            for own in range(row, stop):
                seen = seen + as_bytes(load(codes, own * width) <= high)
            counts, row = counts + as_counts(seen), stop
        if not bit:
            through = counts
            break
        passed = counts <= filled(notes, first)
        low = where(passed, low + filled(codes, bit), low)
        before, through = where(passed, counts, before), where(passed, through, counts)
        bit >>= 1
        if not bit:
            before = where(low == filled(codes, _FLOOR), through, before)
    store(notes, _BEFORE, before)
    store(notes, _SIZE, through - before)
    return low + as_bytes(low == filled(codes, _FLOOR)), high


@inlined
def _quickselect(values: np.ndarray, start: int, stop: int, place: int) -> None:
    """Bring to `place` the value that belongs there in `start:stop`, with none larger before it."""
    luck, ties, pivot = 1, False, values[start]
    while stop - start > 1:
        if not ties:
            luck = (luck * 1103515245 + 12345) & 0x7FFFFFFF
            pivot = values[start + (luck * (stop - start) >> 31)]
        # Move what is below the pivot to the front, or else its ties, without a branch on either.
        front = start
        for index in range(start, stop):
            value = values[np.uint64(index)]
            values[np.uint64(index)] = values[np.uint64(front)]
            values[np.uint64(front)] = value
            front += (value < pivot) | (ties & (value == pivot))
        if place >= front:
            start, ties = front, front == start
        elif ties:
            break
        else:
            stop = front


@kernel
def normalised_medians(
    middles: np.ndarray, counts: np.ndarray, low: np.ndarray, span: np.ndarray, out: np.ndarray
) -> None:
    """Average each class's two middle values after normalising them, as `numpy.median` would."""
    for label in range(counts.size):
        for unit in range(low.size):
            first = (middles[label, 0, unit] - low[unit]) / span[unit]
            second = (middles[label, 1, unit] - low[unit]) / span[unit]
            out[label, unit] = (first + second) / 2 if counts[label] else np.nan
