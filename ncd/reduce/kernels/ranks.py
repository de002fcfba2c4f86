"""Sorts each unit's values, and walks through them: for ranks, order statistics and their sums.

The rows on a unit's floor, which are most of a ReLU's, all have one rank and need no visit.
"""

from typing import Any

import numpy as np

from ncd.reduce.kernels.lanes import LANES, filled, inlined, kernel, load, prefetch, store

# A key has a value in its upper half, and a class or a row in these bits.
TAG_BITS = 32
TAG = (1 << TAG_BITS) - 1
# Up to here, one call for all units costs less than skipping their floors saves.
_FEW_ROWS = 256
_LARGEST_SUM = 2**31 - 1
_AHEAD = 8


@inlined
def _in_order(bits: int) -> Any:
    """An integer that sorts as the float32 with these bits does."""
    size = np.int64(bits) & 0x7FFFFFFF
    return -size if bits < 0 else size


def in_single(values: np.ndarray) -> np.ndarray:
    """Contiguous float32 values with the same order and ties."""
    if values.dtype == np.float32:
        return values.copy()
    # Positive floats sort as their bits do. Those from 2**23 up are not denormal.
    return (np.unique(values, return_inverse=True)[1] + 2**23).astype(np.int32).view(np.float32)


@kernel
def keys_above_lowest(values: np.ndarray, bounds: np.ndarray, keys: np.ndarray) -> int:
    """Write keys that sort as float32 `values` do, with the class below. Returns their number.

    The lowest value, which is most of a ReLU's, gets none, and so needs no sorting.
    """
    lowest, bits, count = values.min(), values.view(np.int32), 0
    for label in range(bounds.size - 1):
        for row in range(bounds[label], bounds[label + 1]):
            keys[np.uint64(count)] = (_in_order(bits[np.uint64(row)]) << TAG_BITS) + label
            count += values[np.uint64(row)] > lowest
    return count


@kernel
def wins(keys: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[i, j]` the pairs in which a sample of class i exceeds one of class j.

    `keys` are those of `keys_above_lowest`, sorted. Tied pairs count for neither class.
    """
    classes = counts.size
    lowest, sums = np.zeros(classes + LANES, np.int32), np.zeros(classes * LANES, np.int32)
    # Wherever it is read from, this has a 1 in one class's lane or in none.
    one = np.zeros(2 * classes + LANES, np.int32)
    one[classes], run = 1, keys.size
    for label in range(classes):
        lowest[label], run = counts[label], min(run, _LARGEST_SUM // max(counts[label], 1))
    for key in keys:
        lowest[key & TAG] -= 1
    for first in range(0, classes, LANES):
        below = passed = load(lowest, first)
        for start in range(0, keys.size, max(run, 1)):
            for place in range(start, min(start + run, keys.size)):
                key = keys[np.uint64(place)]
                if place and key >> TAG_BITS != keys[np.uint64(place - 1)] >> TAG_BITS:
                    below = passed
                label = key & TAG
                store(sums, label * LANES, load(sums, label * LANES) + below)
                passed = passed + load(one, classes + first - label)
            for label in range(classes):
                for other in range(first, min(first + LANES, classes)):
                    out[label, other] += sums[label * LANES + other - first]
            sums[:] = 0


def sort_rows(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out[unit]` with the rows from the highest value down, as the lower halves of keys.

    Returns how many are above the unit's floor, which is its lowest value. The values are float32,
    whose keys sort several times as fast as `np.argsort` does.
    """
    floors, above = values[0].copy(), np.zeros(len(out), np.int64)
    _descending_keys(values, values.view(np.int32), floors, out, above)
    if len(values) <= _FEW_ROWS:
        out.sort()
    else:
        for own, stop in zip(out, above.tolist(), strict=True):
            own[:stop].sort()
    return above


@kernel
def _descending_keys(
    values: np.ndarray, bits: np.ndarray, floors: np.ndarray, keys: np.ndarray, above: np.ndarray
) -> None:
    """Write to `keys[unit]` keys that sort float32 `values` from the top, with the row below.

    Those of values on the unit's floor come last, and need no sorting. `above` counts the others.
    """
    rows, units = values.shape
    for row in range(rows):  # NumPy's `min` is slow on few columns
        for unit in range(units):
            floors[unit] = values[row, unit] if values[row, unit] < floors[unit] else floors[unit]
    for row in range(rows):
        for unit in range(units):
            rises, front = values[row, unit] > floors[unit], above[unit]
            place = front if rises else rows - 1 - row + front
            keys[unit, np.uint64(place)] = (-_in_order(bits[row, unit]) << TAG_BITS) + row
            above[unit] = front + rises


@kernel
def rank_in_levels(keys: np.ndarray, levels: np.ndarray, size: int, out: np.ndarray) -> None:
    """Each row's rank among those of its level, from the keys of `sort_rows`. Ties share a rank."""
    below, tied = np.zeros(size), np.zeros(size)
    stop = keys.size
    while stop:
        start = stop - 1
        while start and keys[start - 1] >> TAG_BITS == keys[start] >> TAG_BITS:
            start -= 1
        if size == 1:  # looking each row's level up would take as long as all the rest
            for place in range(start, stop):
                out[np.uint64(keys[place] & TAG)] = keys.size - (start + stop) / 2
        else:
            for place in range(start, stop):
                tied[levels[keys[place] & TAG]] += 1
            for place in range(start, stop):
                level = levels[keys[place] & TAG]
                out[keys[place] & TAG] = below[level] + tied[level] / 2
            for place in range(start, stop):
                level = levels[keys[place] & TAG]
                below[level], tied[level] = below[level] + tied[level], 0
        stop = start


@kernel
def weighted_ranks(
    values: np.ndarray,
    order: np.ndarray,
    weights: np.ndarray,
    ranks: np.ndarray,
    stride: int,
    before: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write to `out[unit, draw]` a unit's first value, those of two `ranks[draw]`, and its last.

    `order[unit]` sorts the rows. A draw has each `weights[row, draw]` times, which are flat. One
    without any has a negative rank. `before[k]` gets each draw's rows in the first `k` strides.
    """
    size, draws = values.shape[0], len(ranks)
    sums = np.empty(LANES, np.uint8)
    for unit in range(values.shape[1]):
        rows, strides, short = order[unit], 0, 0
        while short < draws and strides * stride < size:
            for first in range(0, draws, LANES):
                seen = filled(sums, 0)
                for place in range(strides * stride, min((strides + 1) * stride, size)):
                    seen = seen + load(weights, (rows[np.uint64(place)] & TAG) * draws + first)
                store(sums, 0, seen)
                earlier, total = before[strides, first:], before[strides + 1, first:]
                for lane in range(LANES):
                    total[lane] = earlier[lane] + sums[lane]
            strides += 1
            while short < draws and (
                before[strides, short] > ranks[short, 1] or ranks[short, 0] < 0
            ):
                short += 1
        for draw in range(draws):
            if ranks[draw, 0] < 0:
                continue
            place, step = 0, strides - 1
            while not weights[(rows[place] & TAG) * draws + draw]:
                place += 1
            out[unit, draw, 0] = values[rows[place] & TAG, unit]
            while before[step, draw] > ranks[draw, 0]:
                step -= 1
            place, passed = step * stride - 1, before[step, draw]
            for side in range(2):
                while passed <= ranks[draw, side]:
                    place += 1
                    passed += weights[np.uint64((rows[np.uint64(place)] & TAG) * draws + draw)]
                out[unit, draw, 1 + side] = values[rows[place] & TAG, unit]
            place = size - 1
            while not weights[(rows[place] & TAG) * draws + draw]:
                place -= 1
            out[unit, draw, 3] = values[rows[place] & TAG, unit]


@kernel
def sum_midranks(
    keys: np.ndarray,
    above: np.ndarray,
    weighting: tuple[np.ndarray, ...],
    permuted: Any,
    entries: Any,
    stretch: int,
    counts: np.ndarray,
    room: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """See `RankWeights`. Where `permuted` or `entries` is None, its branches are not compiled.

    Terms are gathered apart for a `stretch` of rows, or rounding would build up and break ties.
    """
    cells, levels, factors, totals, clusters, times = weighting
    tops, drops, recent, terms = room
    draws = np.uint64(times.shape[1])
    for unit in range(len(keys)):
        order, sums, stop, steps = keys[unit, : above[unit]], out[unit], 0, 0
        for place in range(order.size):
            row = _fetched(order, place, cells, clusters, times)
            if cells[row] < 0:
                continue
            cell, cluster = np.uint64(cells[row]), np.uint64(clusters[row])
            for draw in range(draws):
                if permuted is None:
                    counts[cell, draw] += times[cluster, draw]
                else:
                    counts[np.uint64(times[cluster, draw]), draw] += 1
        for each in range(np.uint64(len(counts))):
            level = np.uint64(levels[each])
            for draw in range(draws):
                offsets[unit, level, draw] += counts[each, draw] * factors[each, draw]
                counts[each, draw] = 0
        for each in range(np.uint64(len(tops))):
            for draw in range(draws):
                tops[each, draw] = totals[each, draw] + offsets[unit, each, draw]
        while stop < order.size:
            start, stop = stop, _end_of_ties(order, stop)
            alone = 1.0 if stop - start == 1 else 0.0
            # Tied rows all lower the rank, are then summed, and lower it again.
            for turn in range(1 if alone else 3):
                for place in range(start, stop):
                    row = _fetched(order, place, cells, clusters, times)
                    if cells[row] < 0:
                        continue
                    cell, cluster = np.uint64(cells[row]), np.uint64(clusters[row])
                    level = np.uint64(levels[cell])
                    if not alone and turn != 1:
                        for draw in range(draws):
                            if permuted is None:
                                drops[level, draw] -= times[cluster, draw] * factors[cell, draw]
                            else:
                                drops[level, draw] -= factors[np.uint64(times[cluster, draw]), draw]
                    else:
                        for draw in range(draws):
                            if permuted is None:
                                weight = times[cluster, draw] * factors[cell, draw]
                            else:
                                cell = np.uint64(times[cluster, draw])
                                weight = factors[cell, draw]
                            drop = drops[level, draw] - alone * weight
                            drops[level, draw] = drop - alone * weight
                            rank = tops[level, draw] + drop
                            if entries is None:
                                recent[cell, draw] += weight * rank
                            else:
                                terms[0, draw] = weight * rank
                                recent[level, draw] += weight * rank * rank
                        if entries is not None:
                            starts, columns, values = entries
                            prefetch(starts, _later(order, place, _AHEAD))
                            soon = starts[_later(order, place, _AHEAD // 2)]
                            prefetch(columns, soon)
                            prefetch(values, soon)
                            for entry in range(starts[row], starts[row + np.uint64(1)]):
                                line, value = np.uint64(len(tops) + columns[entry]), values[entry]
                                for draw in range(draws):
                                    recent[line, draw] += value * terms[0, draw]
                    steps += 1
                    if steps == stretch:
                        steps = 0
                        _settle(drops, tops)
                        _settle(recent, sums)
        _settle(drops, tops)
        _settle(recent, sums)


@kernel
def _settle(recent: np.ndarray, sums: np.ndarray) -> None:
    for line in range(len(sums)):
        for draw in range(sums.shape[1]):
            sums[line, draw] += recent[line, draw]
            recent[line, draw] = 0


@inlined
def _fetched(
    keys: np.ndarray, place: int, cells: np.ndarray, clusters: np.ndarray, times: np.ndarray
) -> np.uint64:
    """The row of a key. What later ones need is brought into the cache meanwhile."""
    later, draws = _later(keys, place, 2 * _AHEAD), times.shape[1]
    prefetch(cells, later)
    prefetch(clusters, later)
    for offset in (0, draws // 2, draws - 1):
        prefetch(times, clusters[_later(keys, place, _AHEAD)] * draws + offset)
    return np.uint64(keys[np.uint64(place)] & TAG)


@inlined
def _later(keys: np.ndarray, place: int, steps: int) -> Any:
    return keys[np.uint64(min(place + steps, keys.size - 1))] & TAG


@inlined
def _end_of_ties(keys: np.ndarray, start: int) -> int:
    stop, value = start + 1, keys[np.uint64(start)] >> TAG_BITS
    while stop < keys.size and keys[np.uint64(stop)] >> TAG_BITS == value:
        stop += 1
    return stop
