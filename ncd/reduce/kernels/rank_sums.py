"""Walks through units' sorted values, for many weightings of the rows at once.

A row's height is the weight below it less that above it. The rows on a unit's floor, which are
most of a ReLU's, all have one height, and need no visit.

`keys[unit]` are those of `sort_rows`, and the first `above[unit]` of them are above the floor.
"""

from typing import Any

import numpy as np

from ncd.reduce.kernels.lanes import inlined, kernel, lowest_bit, prefetch
from ncd.reduce.kernels.ranks import TAG, TAG_BITS

_AHEAD = 8


@kernel
def sum_heights(
    keys: np.ndarray,
    above: np.ndarray,
    weighting: tuple[np.ndarray, ...],
    dealt: Any,
    entries: Any,
    stretch: int,
    counts: np.ndarray,
    room: tuple[np.ndarray, ...],
    lifts: np.ndarray,
    out: np.ndarray,
) -> None:
    """See `Weighting`. Where `dealt` or `entries` is None, its branches are not compiled.

    Terms are gathered apart for a `stretch` of rows, or rounding would build up and break ties.
    """
    (cells, levels, factors, totals, times), (tops, drops, recent, terms) = weighting, room
    parts = np.uint64(times.shape[1])
    for unit in range(len(keys)):
        order, sums, stop, steps = keys[unit, : above[unit]], out[unit], 0, 0
        for place in range(order.size):
            row = _fetched(order, place, cells, times)
            if cells[row] < 0:
                continue
            cell = np.uint64(cells[row])
            for part in range(parts):
                if dealt is None:
                    counts[cell, part] += times[row, part]
                else:
                    counts[np.uint64(times[row, part]), part] += 1
        for each in range(np.uint64(len(counts))):
            level = np.uint64(levels[each])
            for part in range(parts):
                lifts[unit, level, part] += counts[each, part] * factors[each, part]
                counts[each, part] = 0
        for each in range(np.uint64(len(tops))):
            for part in range(parts):
                tops[each, part] = totals[each, part] + lifts[unit, each, part]
        while stop < order.size:
            start, stop = stop, _end_of_ties(order, stop)
            alone = 1.0 if stop - start == 1 else 0.0
            # Tied rows all lower the height, are then summed, and lower it again.
            for turn in range(1 if alone else 3):
                for place in range(start, stop):
                    row = _fetched(order, place, cells, times)
                    if cells[row] < 0:
                        continue
                    cell = np.uint64(cells[row])
                    level = np.uint64(levels[cell])
                    if not alone and turn != 1:
                        for part in range(parts):
                            if dealt is None:
                                drops[level, part] -= times[row, part] * factors[cell, part]
                            else:
                                drops[level, part] -= factors[np.uint64(times[row, part]), part]
                    else:
                        for part in range(parts):
                            if dealt is None:
                                weight = times[row, part] * factors[cell, part]
                            else:
                                cell = np.uint64(times[row, part])
                                weight = factors[cell, part]
                            drop = drops[level, part] - alone * weight
                            drops[level, part] = drop - alone * weight
                            height = tops[level, part] + drop
                            if entries is None:
                                recent[cell, part] += weight * height
                            else:
                                terms[0, part] = weight * height
                                recent[level, part] += weight * height * height
                        if entries is not None:
                            starts, columns, values = entries
                            prefetch(starts, _later(order, place, _AHEAD))
                            soon = starts[_later(order, place, _AHEAD // 2)]
                            prefetch(columns, soon)
                            prefetch(values, soon)
                            for entry in range(starts[row], starts[row + np.uint64(1)]):
                                line, value = np.uint64(len(tops) + columns[entry]), values[entry]
                                for part in range(parts):
                                    recent[line, part] += value * terms[0, part]
                    steps += 1
                    if steps == stretch:
                        steps = 0
                        _settle(drops, tops)
                        _settle(recent, sums)
        _settle(drops, tops)
        _settle(recent, sums)


@kernel
def dominance_without(
    keys: np.ndarray,
    above: np.ndarray,
    labels: np.ndarray,
    members: np.ndarray,
    counts: np.ndarray,
    room: tuple[np.ndarray, np.ndarray],
    out: np.ndarray,
) -> None:
    """See `Asides`. Only the pairs with a row of an aside are counted, to take them from all pairs.

    `heights[aside, j]` is the current row's height among that aside's rows of class j. The last
    aside is the whole.
    """
    (heights, sums), whole, classes = room, len(counts) - 1, np.uint64(counts.shape[1])
    for unit in range(len(keys)):
        order, stop = keys[unit, : above[unit]], 0
        for aside in range(whole + 1):
            for label in range(classes):
                heights[aside, label] = counts[aside, label]
        while stop < order.size:
            start, stop = stop, _end_of_ties(order, stop)
            alone = stop - start == 1
            for turn in range(1 if alone else 3):
                for place in range(start, stop):
                    row = _fetched(order, place, labels, members)
                    own = np.uint64(labels[row])
                    for word in range(members.shape[1]):
                        bits = members[row, word]
                        while bits:
                            bit, bits = np.uint64(64 * word + lowest_bit(bits)), bits & (bits - 1)
                            if alone or turn == 1:
                                _add_pairs(sums, heights, bit, own, 1.0)
                            if turn != 1:
                                heights[bit, own] -= 1 + alone
        for aside in range(whole + 1):
            for label in range(classes):
                heights[aside, label] = (heights[aside, label] - counts[aside, label]) / 2
        for aside in range(np.uint64(whole + 1)):
            for label in range(classes):
                _add_pairs(
                    sums, heights, aside, label, counts[aside, label] + heights[aside, label]
                )
        for aside in range(whole):
            for one in range(classes):
                for other in range(classes):
                    won = sums[whole, one, other] - sums[aside, one, other]
                    lost = sums[whole, other, one] - sums[aside, other, one]
                    pairs = counts[whole, one] - counts[aside, one]
                    pairs *= counts[whole, other] - counts[aside, other]
                    out[unit, aside, one, other] = (won - lost) / (2 * pairs)
        sums[:] = 0


@inlined
def _add_pairs(sums: np.ndarray, heights: np.ndarray, aside: Any, label: Any, rows: float) -> None:
    """Count pairs twice, but those within the aside once, as they are met from both ends."""
    whole = np.uint64(len(heights) - 1)
    for other in range(np.uint64(heights.shape[1])):
        sums[aside, label, other] += rows * (2 * heights[whole, other] - heights[aside, other])


@kernel
def _settle(recent: np.ndarray, sums: np.ndarray) -> None:
    for line in range(len(sums)):
        for part in range(sums.shape[1]):
            sums[line, part] += recent[line, part]
            recent[line, part] = 0


@inlined
def _fetched(keys: np.ndarray, place: int, cells: np.ndarray, times: np.ndarray) -> np.uint64:
    """The row of a key. That of a later one is brought into the cache meanwhile."""
    later, parts = _later(keys, place, _AHEAD), times.shape[1]
    prefetch(cells, later)
    for offset in (0, parts // 2, parts - 1):
        prefetch(times, later * parts + offset)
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
