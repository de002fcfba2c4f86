"""Kernels that sum a block's rows under sparse weights, and that draw random concepts.

Every unit is summed in a lane of its own, so no result depends on the width of the block.
"""

import numpy as np

from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    filled,
    kernel,
    load,
    lowest_bit,
    prefetch,
    store,
)

# So many centred rows stay in the cache while every concept's weights go over them.
_TILE_ROWS = 512
_AHEAD = 16


@kernel
def column_totals(
    starts: np.ndarray, rows: np.ndarray, weights: np.ndarray, groups: np.ndarray, size: int
) -> np.ndarray:
    """Of a sparse matrix, a row for each column and group of rows that has entries.

    It holds the column, the group, and the entries' number, sum and sum of squares.
    """
    out = np.zeros((np.minimum(np.diff(starts), size).sum(), 5))
    places, used = np.full(size, -1), 0
    for column in range(starts.size - 1):
        first = used
        for entry in range(starts[column], starts[column + 1]):
            group, weight = groups[rows[entry]], np.float64(weights[entry])
            if places[group] < first:
                places[group], out[used, 0], out[used, 1] = used, column, group
                used += 1
            out[places[group], 2] += 1
            out[places[group], 3] += weight
            out[places[group], 4] += weight * weight
    return out[:used]


@kernel
def mark_tops(flat: np.ndarray, width: int, cutoffs: np.ndarray, out: np.ndarray) -> None:
    """Per row, a bit for each unit that exceeds its cutoff. There are 64 cutoffs."""
    limits = load(cutoffs, 0)
    for row in range(out.size):
        out[row] = as_bits(load(flat, row * width) > limits)


@kernel
def rank_in_levels(
    values: np.ndarray, order: np.ndarray, levels: np.ndarray, size: int, out: np.ndarray
) -> None:
    """Each value's rank among those of its level. `order` sorts them, and ties share a rank."""
    below, tied = np.zeros(size), np.zeros(size)
    start = 0
    while start < order.size:
        stop = start
        while stop < order.size and values[order[stop]] == values[order[start]]:
            tied[levels[order[stop]]] += 1
            stop += 1
        for row in order[start:stop]:
            out[row] = below[levels[row]] + tied[levels[row]] / 2
        for row in order[start:stop]:
            below[levels[row]] += tied[levels[row]]
            tied[levels[row]] = 0
        start = stop


@kernel
def group_sums(
    flat: np.ndarray, marks: np.ndarray, rows: np.ndarray, groups: np.ndarray, out: np.ndarray
) -> None:
    """Add each of `rows` to its group's row of `out`. Any `marks` take the place of `flat`."""
    width = out.shape[1]
    for index in range(rows.size):
        group = np.uint64(groups[index])
        if marks.size:
            bits = marks[rows[index]]
            while bits:
                out[group, lowest_bit(bits)] += 1
                bits &= bits - 1
        else:
            _fetch_ahead(flat, width, rows, index)
            start = np.int64(rows[index]) * width
            for unit in range(width):
                out[group, unit] += flat[np.uint64(start + unit)]


@kernel
def _fetch_ahead(flat: np.ndarray, width: int, rows: np.ndarray, index: int) -> None:
    start = np.int64(rows[min(index + _AHEAD, rows.size - 1)]) * width
    for offset in range(0, width, 64 // flat.itemsize):
        prefetch(flat, start + offset)


@kernel
def weighted_sums(
    flat: np.ndarray,
    marks: np.ndarray,
    rows: np.ndarray,
    levels: np.ndarray,
    means: np.ndarray,
    scale: np.ndarray,
    edges: np.ndarray,
    columns: tuple[np.ndarray, np.ndarray, np.ndarray],
    slots: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centre `rows` on their levels' means, scale them, and sum them under each sparse column.

    A column has one slot for its sum, or else one for each run of rows between `edges`. Returns
    the sums per slot, the sums of squares per level, and the largest absolute values.
    """
    (starts, places, weights), width = columns, scale.size
    sums, squares, peaks = np.zeros((slots[-1], width)), np.zeros(means.shape), np.zeros(width)
    tile, total = np.zeros(_TILE_ROWS * LANES, weights.dtype), np.empty(LANES, weights.dtype)
    raw, following = np.zeros(width), starts[:-1].copy()
    for run in range(edges.size - 1):
        for first in range(edges[run], edges[run + 1], _TILE_ROWS):
            stop = min(first + _TILE_ROWS, edges[run + 1])
            for index in range(first, stop):
                if marks.size:
                    bits = marks[rows[index]]
                    for unit in range(width):
                        raw[unit] = (bits >> unit) & 1
                else:
                    _fetch_ahead(flat, width, rows, index)
                    start = np.int64(rows[index]) * width
                    for unit in range(width):
                        raw[unit] = flat[np.uint64(start + unit)]
                level, target = np.uint64(levels[index]), (index - first) * LANES
                for unit in range(width):
                    value = (raw[unit] - means[level, unit]) * scale[unit]
                    tile[np.uint64(target + unit)] = value
                    squares[level, unit] += value * value
                    peaks[unit] = abs(value) if abs(value) > peaks[unit] else peaks[unit]
            for column in range(following.size):
                entry, end = np.uint64(following[column]), np.uint64(starts[column + 1])
                if entry == end or places[entry] >= stop:
                    continue
                own = filled(tile, 0)
                while entry < end and places[entry] < stop:
                    row = load(tile, (places[entry] - first) * LANES)
                    own = own + filled(tile, weights[entry]) * row
                    entry += np.uint64(1)
                following[column] = entry
                store(total, 0, own)
                slot = np.uint64(min(slots[column] + run, slots[column + 1] - 1))
                for unit in range(width):
                    sums[slot, unit] += total[unit]
    return sums, squares, peaks


@kernel
def exchanged_sums(
    weights: np.ndarray,
    spreads: np.ndarray,
    values: np.ndarray,
    orders: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[draw, concept]` sums `weights[concept, i] * spreads[i] * values[orders[draw, i]]`."""
    terms = np.empty_like(spreads)
    for concept in range(weights.shape[0]):
        used = np.flatnonzero(weights[concept])
        for index, source in enumerate(used):
            term = filled(terms, weights[concept, source]) * load(spreads, source * LANES)
            store(terms, index * LANES, term)
        for draw in range(orders.shape[0]):
            total = filled(terms, 0)
            for index in range(used.size):
                value = load(values, orders[draw, used[index]] * LANES)
                total = total + load(terms, index * LANES) * value
            store(out, (draw * out.shape[1] + concept) * LANES, total)


@kernel
def random_below(seed: int, counter: int, limit: int) -> int:
    """A number below `limit`, as a function of a seed and a counter (the mixer of SplitMix64)."""
    bits = np.uint64(seed) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def placed_sums(
    flat: np.ndarray,
    marks: np.ndarray,
    rows: np.ndarray,
    width: int,
    places: np.ndarray,
    weights: np.ndarray,
    ground: tuple[np.ndarray, ...],
    seed: int,
    first_draw: int,
    out: np.ndarray,
) -> None:
    """Sum one concept's weights over rows, with each of its pieces moved to a random place.

    A piece lies in one segment, and lands in one of the same level, around whose end it wraps.
    Values count from those of row 0. `ground` has each row's segment, the segments' starts and
    levels, and the rows by level with their starts.
    """
    segments, starts, levels, by_level, level_starts = ground
    cuts = np.flatnonzero(np.diff(segments[places])) + 1
    cuts = np.concatenate((np.zeros(1, np.int64), cuts, np.full(1, places.size)))
    for draw in range(out.shape[0]):
        total, origin = filled(flat, 0), load(flat, 0)
        for piece in range(cuts.size - 1):
            lead = places[cuts[piece]]
            level = levels[segments[lead]]
            choices = level_starts[level + 1] - level_starts[level]
            counter = (first_draw + draw) * cuts.size + piece
            landing = by_level[level_starts[level] + random_below(seed, counter, choices)]
            start = starts[segments[landing]]
            size = starts[segments[landing] + 1] - start
            for entry in range(cuts[piece], cuts[piece + 1]):
                offset = landing - start + places[np.uint64(entry)] - lead
                offset -= size if offset >= size else 0
                row = rows[np.uint64(start + (offset if offset < size else offset % size))]
                if marks.size:
                    bits = marks[np.uint64(row)]
                    while bits:
                        out[draw, np.uint64(lowest_bit(bits))] += weights[np.uint64(entry)]
                        bits &= bits - 1
                else:
                    value = load(flat, np.int64(row) * width) - origin
                    total = total + filled(flat, weights[np.uint64(entry)]) * value
        if not marks.size:
            store(out, draw * LANES, total)


@kernel
def pool_tops(best: np.ndarray, quiet: np.ndarray, threshold: float, out: np.ndarray) -> None:
    """Count the `draw × neuron` scores of `quiet` neurons past a threshold, by their roots."""
    for draw in range(best.shape[0]):
        for neuron in range(best.shape[1]):
            if best[draw, neuron] > threshold and quiet[neuron]:
                out[int(min(np.sqrt(best[draw, neuron]), 1) * (out.size - 1))] += 1
