"""Exact order statistics per class, for up to 64 units at once.

A small class is sorted by a network that works on all units together. In a larger one:

1. each value becomes a byte, by a map that never reverses two values' order and that spreads
   its 256 steps over the range of a few sampled rows;
2. eight counting passes over the bytes find the byte that holds the wanted rank;
3. the few values with that byte are collected, and the rank is found among them.

The sample affects only the speed. The result is always one of the class's own values.
"""

import numpy as np

from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    as_bytes,
    filled,
    greater,
    kernel,
    lesser,
    load,
    lowest_bit,
    prefetch,
    store,
    where,
)
from ncd.reduce.kernels.rows import BYTE_RUN

_SMALL_CLASS = 64
_SAMPLED_ROWS = 12
# Values equal to the sample's minimum have a byte to themselves, so that the zeros of a ReLU
# are never collected.
_FLOOR = 1


@kernel
def order_statistics(
    flat: np.ndarray, width: int, bounds: np.ndarray, ranks: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out[label, side, unit]` the value of rank `ranks[label, side]` in that class.

    A class's two ranks are equal or consecutive. Empty classes are left as they are.
    """
    largest = 0
    for label in range(bounds.size - 1):
        largest = max(largest, bounds[label + 1] - bounds[label])
    codes = np.empty(largest * width + LANES, np.uint8)
    work = np.empty(max(largest, _SMALL_CLASS * LANES), flat.dtype)
    for label in range(bounds.size - 1):
        count = bounds[label + 1] - bounds[label]
        values = flat[bounds[label] * width :]
        first, second = ranks[label, 0], ranks[label, 1]
        if count > _SMALL_CLASS:
            _select(values, width, count, first, second, codes, work, out[label])
        elif count:
            _sort_rows(values, width, count, work)
            store(out, 2 * label * LANES, load(work, first * LANES))
            store(out, (2 * label + 1) * LANES, load(work, second * LANES))


@kernel
def _sort_rows(values: np.ndarray, width: int, count: int, work: np.ndarray) -> None:
    """Batcher's merge exchange (Knuth, Algorithm 5.2.2M), on whole rows."""
    for row in range(count):
        store(work, row * LANES, load(values, row * width))
    top = 1
    while 2 * top < count:
        top *= 2
    bit = top
    while bit:
        span, parity, distance = top, 0, bit
        while distance:
            for start in range(parity, count - distance, 2 * bit):
                for row in range(start, min(start + bit, count - distance)):
                    upper, lower = load(work, row * LANES), load(work, (row + distance) * LANES)
                    store(work, row * LANES, lesser(upper, lower))
                    store(work, (row + distance) * LANES, greater(upper, lower))
            span, parity, distance = span // 2, bit, span - bit
        bit //= 2


@kernel
def _select(
    values: np.ndarray,
    width: int,
    count: int,
    first: int,
    second: int,
    codes: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    floor = _encode(values, width, count, codes)
    low, high, before, sizes = _bracket(codes, width, count, first, second)
    for lane in range(width):
        if low[lane] == _FLOOR:
            out[0, lane] = floor[lane]
            if high[lane] == _FLOOR:
                out[1, lane] = floor[lane]
    ends = np.zeros(LANES, np.int64)
    lane = 0
    while lane < width:
        # Ties can put a whole class under one byte: take as many units as `work` has room for.
        active, used = 0, 0
        while lane < width and used + sizes[lane] <= work.size:
            if sizes[lane]:
                active |= 1 << lane
                ends[lane] = used
                used += sizes[lane]
            lane += 1
        if active:
            _collect(values, width, count, codes, low, high, active, ends, work)
        while active:
            unit = lowest_bit(active)
            active &= active - 1
            found = work[ends[unit] - sizes[unit] : ends[unit]]
            rank = second - before[unit]
            out[1, unit] = _quickselect(found, rank)
            if first == second:
                out[0, unit] = out[1, unit]
            elif rank:
                out[0, unit] = _largest(found, rank)


@kernel
def _encode(values: np.ndarray, width: int, count: int, codes: np.ndarray) -> np.ndarray:
    """Fill `codes` with order-preserving bytes, and return the value that `_FLOOR` stands for."""
    least = most = load(values, 0)
    for sample in range(1, _SAMPLED_ROWS):
        row = load(values, sample * (count - 1) // (_SAMPLED_ROWS - 1) * width)
        least, most = lesser(row, least), greater(row, most)
    scratch = np.empty(2 * LANES, values.dtype)
    store(scratch, 0, least)
    store(scratch, LANES, most - least)
    for lane in range(LANES, 2 * LANES):
        scratch[lane] = 253 / scratch[lane] if 1e-30 < scratch[lane] < 1e30 else 1
    scale, zero, top = load(scratch, LANES), filled(values, 0), filled(values, 253)
    above_floor = filled(codes, _FLOOR + 1)
    for index in range(count):
        for line in range(4):
            prefetch(values, (index + 16) * width + line * 16)
        row = load(values, index * width)
        step = as_bytes(lesser(greater((row - least) * scale, zero), top))
        store(codes, index * width, where(row > least, step + above_floor, as_bytes(row == least)))
    return scratch


@kernel
def _bracket(
    codes: np.ndarray, width: int, count: int, first: int, second: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Per unit: the bytes of the two ranks; how many values precede those to collect, and are."""
    low, high = np.zeros(LANES, np.uint8), np.zeros(LANES, np.uint8)
    before, through = np.zeros(LANES, np.int64), np.full(LANES, count, np.int64)
    counts, tally = np.empty(LANES, np.int64), np.empty(LANES, np.uint8)
    for shift in range(7, -1, -1):
        store(high, 0, load(low, 0) + filled(low, (1 << shift) - 1))
        _count_through(codes, width, count, high, tally, counts)
        for lane in range(LANES):
            passed = counts[lane] <= first
            low[lane] += passed << shift
            before[lane] = counts[lane] if passed else before[lane]
            through[lane] = through[lane] if passed else counts[lane]
    split = False
    for lane in range(width):
        high[lane] = low[lane]
        split |= second >= through[lane]
        if low[lane] == _FLOOR:
            before[lane] = through[lane]
    if split:
        bound = load(low, 0)
        following = last = filled(low, 255)
        for row in range(count):
            code = load(codes, row * width)
            following = lesser(following, where(code > bound, code, last))
        store(tally, 0, following)
        for lane in range(width):
            if second >= through[lane]:
                high[lane] = tally[lane]
        _count_through(codes, width, count, high, tally, through)
    for lane in range(LANES):
        counts[lane] = through[lane] - before[lane]
    return low, high, before, counts


@kernel
def _count_through(
    codes: np.ndarray,
    width: int,
    count: int,
    limits: np.ndarray,
    tally: np.ndarray,
    counts: np.ndarray,
) -> None:
    limit = load(limits, 0)
    for lane in range(LANES):
        counts[lane] = 0
    for start in range(0, count, BYTE_RUN):
        seen = filled(tally, 0)
        for row in range(start, min(start + BYTE_RUN, count)):
            seen = seen + as_bytes(load(codes, row * width) <= limit)
        store(tally, 0, seen)
        for lane in range(LANES):
            counts[lane] += tally[lane]


@kernel
def _collect(
    values: np.ndarray,
    width: int,
    count: int,
    codes: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    active: int,
    ends: np.ndarray,
    work: np.ndarray,
) -> None:
    least, most = load(low, 0), load(high, 0)
    least = least + as_bytes(least == filled(low, _FLOOR))
    for row in range(count):
        code = load(codes, row * width)
        hits = as_bits((least <= code) & (code <= most)) & active
        while hits:
            lane = np.uint64(lowest_bit(hits))
            hits &= hits - 1
            work[np.uint64(ends[lane])] = values[np.uint64(row * width) + lane]
            ends[lane] += 1


@kernel
def _quickselect(values: np.ndarray, rank: int) -> float:
    """The value of that rank. Afterwards nothing before it in `values` is larger."""
    start, stop, luck = 0, values.size, 1
    while stop - start > 1:
        luck = (luck * 1103515245 + 12345) & 0x7FFFFFFF
        pivot = values[start + (luck * (stop - start) >> 31)]
        below = _partition(values, start, stop, pivot, False)
        if rank < below:
            stop = below
        elif below > start:
            start = below
        else:
            start = _partition(values, start, stop, pivot, True)
            if rank < start:
                break
    return values[rank]


@kernel
def _partition(values: np.ndarray, start: int, stop: int, pivot: float, equal: bool) -> int:
    """Move the values below (or `equal` to) the pivot to the front, without a branch on them."""
    front = np.uint64(start)
    for index in range(np.uint64(start), np.uint64(stop)):
        value = values[index]
        values[index] = values[front]
        values[front] = value
        front += np.uint64((value < pivot) | (equal & (value == pivot)))
    return int(np.int64(front))


@kernel
def _largest(values: np.ndarray, count: int) -> float:
    largest = values[0]
    for index in range(1, count):
        largest = max(largest, values[index])
    return largest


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
