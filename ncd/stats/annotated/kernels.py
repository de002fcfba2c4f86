"""Kernels that sum a block's rows under sparse weights, and that draw random concepts.

Every unit is summed in a lane of its own, so no result depends on the width of the block.
"""

import numpy as np

from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    as_flags,
    filled,
    greater,
    kernel,
    load,
    lowest_bit,
    prefetch,
    store,
    where,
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
def group_sums(
    flat: np.ndarray, marks: np.ndarray, rows: np.ndarray, groups: np.ndarray, out: np.ndarray
) -> None:
    """Add each of `rows` to its group's row of `out`. Any `marks` take their place."""
    width = out.shape[1]
    for index in range(rows.size):
        group = np.uint64(groups[index])
        if marks.size:
            bits = marks[index]
            while bits:
                out[group, lowest_bit(bits)] += 1
                bits &= bits - 1
        else:
            _fetch_row(flat, width, rows[min(index + _AHEAD, rows.size - 1)])
            start = np.int64(rows[index]) * width
            for unit in range(width):
                out[group, unit] += flat[np.uint64(start + unit)]


@kernel
def _fetch_row(flat: np.ndarray, width: int, row: int) -> None:
    for offset in range(0, width, 64 // flat.itemsize):
        prefetch(flat, np.int64(row) * width + offset)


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
    sums, squares = np.zeros((slots[-1], width)), np.zeros(means.shape)
    tile, total = np.zeros(_TILE_ROWS * LANES, flat.dtype), np.zeros(LANES, flat.dtype)
    # A mean in two parts keeps double precision, where the rows have single.
    centres = np.zeros((2, means.shape[0], LANES), flat.dtype)
    centres[0, :, :width] = means
    centres[1, :, :width] = means - centres[0, :, :width]
    factors, peaks = np.zeros(LANES, flat.dtype), np.zeros(LANES, flat.dtype)
    factors[:width], following = scale, starts[:-1].copy()
    for run in range(edges.size - 1):
        for first in range(edges[run], edges[run + 1], _TILE_ROWS):
            stop = min(first + _TILE_ROWS, edges[run + 1])
            zero = power = peak = filled(tile, 0)
            for index in range(first, stop):
                if marks.size:
                    row = where(as_flags(marks[index]), filled(tile, 1), zero)
                else:
                    _fetch_row(flat, width, rows[min(index + _AHEAD, rows.size - 1)])
                    row = load(flat, np.int64(rows[index]) * width)
                level = levels[index]
                row = row - load(centres, level * LANES)
                row = (row - load(centres, (level + means.shape[0]) * LANES)) * load(factors, 0)
                store(tile, (index - first) * LANES, row)
                power, peak = power + row * row, greater(row * row, peak)
                if index + 1 == stop or levels[index + 1] != level:
                    store(total, 0, power)
                    power = zero
                    for unit in range(width):
                        squares[np.uint64(level), unit] += total[unit]
            store(peaks, 0, greater(peak, load(peaks, 0)))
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
    return sums, squares, np.sqrt(peaks[:width])


@kernel
def stretch_sums(
    flat: np.ndarray,
    marks: np.ndarray,
    rows: np.ndarray,
    levels: np.ndarray,
    means: np.ndarray,
    scale: np.ndarray,
    entries: tuple[np.ndarray, np.ndarray],
    edges: np.ndarray,
    out: np.ndarray,
) -> None:
    """Centre and scale `rows`, and sum them under the entries between each two `edges`.

    An entry is a place among `rows` and a weight. `out` is `stretch × power × unit`, and gets the
    sums of squares too if it has room for two powers.
    """
    (places, weights), (_, powers, width) = entries, out.shape
    centred, last = np.empty(width), edges[-1] - 1
    out[:] = 0
    for stretch in range(edges.size - 1):
        for entry in range(edges[stretch], edges[stretch + 1]):
            place, weight = places[entry], np.float64(weights[entry])
            level = np.uint64(levels[place])
            if marks.size:
                for unit in range(width):
                    centred[unit] = ((marks[place] >> unit) & 1) - means[level, unit]
            else:
                _fetch_row(flat, width, rows[places[min(entry + _AHEAD, last)]])
                start = np.int64(rows[place]) * width
                for unit in range(width):
                    value = flat[np.uint64(start + unit)]
                    centred[unit] = (value - means[level, unit]) * scale[unit]
            for unit in range(width):
                out[stretch, 0, unit] += weight * centred[unit]
            for unit in range(width if powers > 1 else 0):
                out[stretch, 1, unit] += weight * centred[unit] * centred[unit]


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
    period: int,
    seed: int,
    first_draw: int,
    out: np.ndarray,
) -> None:
    """Sum one concept's weights over rows, with each of its pieces moved to a random place.

    A piece lies in one segment, and lands in one of the same level, around whose end it wraps.
    With a `period`, it moves by a multiple of that. Values count from those of row 0.
    `ground` has each row's segment and level; the landings by
    level, each as its segment's start and size and its offset there; and where each level's begin.
    """
    segments, levels, landings, level_starts = ground
    opens = np.ones(places.size, np.bool_)
    opens[1:] = segments[places[1:]] != segments[places[:-1]]
    pieces, leads = (np.cumsum(opens) - 1).astype(np.uint32), places[opens]
    steps, firsts = places - leads[pieces], level_starts[levels[leads]]
    positions = leads % max(period, 1)
    choices = level_starts[levels[leads] + 1] - firsts
    landed, targets = np.empty((leads.size, 3), np.int32), np.empty(places.size, np.uint32)
    words, worth = np.empty(places.size, np.int64), np.empty_like(weights)
    for draw in range(out.shape[0]):
        for piece in range(leads.size):
            counter = (first_draw + draw) * leads.size + piece
            landing = np.uint64(firsts[piece] + random_below(seed, counter, choices[piece]))
            for part in range(3):
                landed[piece, part] = landings[landing, part]
            if period:
                landed[piece, 2] += positions[piece] - np.uint32(landed[piece, 2]) % np.uint32(
                    period
                )
        for entry in range(places.size):
            size, offset = landed[pieces[entry], 1], landed[pieces[entry], 2] + steps[entry]
            offset -= size * (offset >= size)
            targets[entry] = landed[pieces[entry], 0] + (offset if offset < size else offset % size)
        if marks.size:
            for entry in range(places.size):
                words[entry] = marks[targets[entry]]
            _add_marks(words, weights, worth, out[draw])
            continue
        total, origin = filled(flat, 0), load(flat, 0)
        for entry in range(places.size):
            value = load(flat, np.int64(rows[targets[entry]]) * width) - origin
            total = total + filled(flat, weights[entry]) * value
        store(out, draw * LANES, total)


@kernel
def _add_marks(words: np.ndarray, weights: np.ndarray, worth: np.ndarray, out: np.ndarray) -> None:
    """Add each weight to the units that its word marks, and use the words up.

    Each round takes one bit from every word that has any left. A branch per word would be guessed
    wrong, and take three times as long.
    """
    left = np.uint64(0)
    for entry in range(words.size):
        bits = words[entry]
        words[left], worth[left] = bits, weights[entry]
        left += np.uint64(bits != 0)
    while left:
        count, left = left, np.uint64(0)
        for index in range(count):
            bits, weight = words[index], worth[index]
            out[np.uint64(lowest_bit(bits))] += weight
            words[left], worth[left] = bits & (bits - 1), weight
            left += np.uint64(bits & (bits - 1) != 0)


@kernel
def marked_values(flat: np.ndarray, width: int, marks: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Collect each unit's marked values in its row of `out`, as far as they fit, and count them."""
    counts = np.zeros(LANES, np.int64)
    for row in range(marks.size):
        bits = marks[row]
        while bits:
            unit = lowest_bit(bits)
            out[unit, min(counts[unit], out.shape[1] - 1)] = flat[row * width + unit]
            counts[unit] += 1
            bits &= bits - 1
    return counts


@kernel
def pool_tops(best: np.ndarray, quiet: np.ndarray, threshold: float, out: np.ndarray) -> None:
    """Count the `draw × neuron` scores of `quiet` neurons past a threshold, by their roots."""
    for draw in range(best.shape[0]):
        for neuron in range(best.shape[1]):
            if best[draw, neuron] > threshold and quiet[neuron]:
                out[int(min(np.sqrt(best[draw, neuron]), 1) * (out.size - 1))] += 1
