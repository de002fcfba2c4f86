"""Kernels that sum a block's rows under weights.

Every unit is summed in a lane of its own, so no result depends on the width of the block.
"""

from typing import Any

import numpy as np

from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    as_flags,
    converted,
    filled,
    inlined,
    kernel,
    load,
    lowest_bit,
    prefetch,
    store,
    where,
)

# So many centred rows stay in the cache while every column's weights go over them.
TILE_ROWS = 512
# The sums of so many clusters stay in the nearest cache while every weighting goes over them.
_CLUSTERS = 48
_AHEAD = 16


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


@inlined
def _reading(readings: tuple[np.ndarray, ...], width: int, index: int) -> Any:
    """One row of some `Readings`, in double precision and not yet scaled."""
    flat, marks, rows, scale = readings
    if marks.size:
        return where(as_flags(marks[index]), filled(scale, 1), filled(scale, 0))
    _fetch_row(flat, width, rows[min(index + _AHEAD, rows.size - 1)])
    return converted(load(flat, np.int64(rows[index]) * width), scale)


@kernel
def design_sums(
    readings: tuple[np.ndarray, ...], width: int, design: tuple[np.ndarray, ...], out: np.ndarray
) -> None:
    """Add each row, times its entries in a sparse `design`, to those columns' lanes of `out`."""
    starts, columns, weights = design
    for index in range(starts.size - 1):
        row = _reading(readings, width, index) * load(readings[3], 0)
        for entry in range(starts[index], starts[index + 1]):
            place = np.int64(columns[entry]) * LANES
            store(out, place, load(out, place) + row * filled(out, weights[entry]))


@kernel
def residual_sums(
    readings: tuple[np.ndarray, ...],
    width: int,
    design: tuple[np.ndarray, ...],
    fit: np.ndarray,
    edges: np.ndarray,
    out: tuple[np.ndarray, ...],
) -> None:
    """See `Residuals`, whose arrays `out` has, flat. Those that are empty are not wanted."""
    (starts, columns, weights), (values, sums, squares, between, total) = design, out
    for cluster in range(edges.size - 1):
        own_sum = own_squares = filled(fit, 0)
        for index in range(edges[cluster], edges[cluster + 1]):
            row = _reading(readings, width, index) * load(readings[3], 0)
            for entry in range(starts[index], starts[index + 1]):
                row = row - load(fit, np.int64(columns[entry]) * LANES) * filled(
                    fit, weights[entry]
                )
            own_sum, own_squares = own_sum + row, own_squares + row * row
            if values.size:
                store(values, index * width, converted(row, values))
        share = filled(fit, 1 / (edges[cluster + 1] - edges[cluster]))
        store(between, 0, load(between, 0) + own_sum * own_sum * share)
        store(total, 0, load(total, 0) + own_squares)
        if sums.size:
            store(sums, cluster * LANES, own_sum)
            store(squares, cluster * LANES, own_squares)


@kernel
def weighted_totals(
    groups: np.ndarray, clusters: np.ndarray, values: np.ndarray, times: np.ndarray, out: np.ndarray
) -> None:
    """Add each value to its group's row of `out`, as often as each weighting takes its cluster."""
    for index in range(values.size):
        group, cluster, value = np.uint64(groups[index]), np.uint64(clusters[index]), values[index]
        for column in range(times.shape[1]):
            out[group, column] += value * times[cluster, column]


@kernel
def weighted_sums(
    readings: tuple[np.ndarray, ...],
    subsets: tuple[np.ndarray, ...],
    columns: tuple[np.ndarray, ...],
    origins: np.ndarray,
    tile: np.ndarray,
    out: tuple[np.ndarray, ...],
) -> None:
    """See `WeightedRows.sums`. Rows are centred into `tile`, and summed in its precision.

    `origins` and the readings' scale are flat, and followed by slack.
    """
    scale, (levels, clusters, times) = readings[3], subsets
    (starts, places, weights, slots, edges), (products, powers) = columns, out
    following, width = starts[:-1].copy(), products.shape[2]
    every, ones = np.arange(TILE_ROWS), np.ones(TILE_ROWS, tile.dtype)
    room = np.empty((_CLUSTERS + 1) * LANES, tile.dtype), np.empty(_CLUSTERS, np.int64)
    for run in range(edges.size - 1):
        for first in range(edges[run], edges[run + 1], TILE_ROWS):
            stop = min(first + TILE_ROWS, edges[run + 1])
            for index in range(first, stop):
                row = _reading(readings, width, index)
                row = row - load(origins, np.int64(levels[index]) * width)
                store(tile, (index - first) * LANES, converted(row * load(scale, 0), tile))
            weighting, start = (clusters[first:stop], times), first
            for index in range(first + 1, stop + 1):
                if index == stop or levels[index] != levels[start]:
                    # Without weightings the origins are the means, about which the sums are 0.
                    for power in range(0 if times.size else 1, 2):
                        own = every, ones, start - first, index - first, 0
                        _add(tile, own, power, weighting, room, powers[power, levels[start]])
                    start = index
            for column in range(following.size):
                entry = end = following[column]
                while end < starts[column + 1] and places[np.uint64(end)] < stop:
                    end += 1
                if end > entry:
                    total = products[min(slots[column] + run, slots[column + 1] - 1)]
                    _add(tile, (places, weights, entry, end, first), 0, weighting, room, total)
                    following[column] = end


@inlined
def _add(
    tile: np.ndarray, entries: Any, squared: int, weighting: Any, room: Any, out: np.ndarray
) -> None:
    """Add some weighted rows of the tile, or their squares, to `out[weighting]`.

    The rows of a cluster are summed once, and each weighting then takes that sum so many times.
    """
    (places, weights, start, stop, offset), (clusters, times) = entries, weighting
    (sums, owners), zero, count, is_weighted = room, filled(tile, 0), 0, times.size > 0
    total = zero
    for entry in range(start, stop):
        place, is_last = np.uint64(places[np.uint64(entry)] - offset), entry + 1 == stop
        row = load(tile, np.int64(place) * LANES)
        total = total + row * (row if squared else filled(tile, weights[np.uint64(entry)]))
        if is_last or (is_weighted and clusters[places[entry + 1] - offset] != clusters[place]):
            store(sums, count * LANES, total)
            owners[count], count, total = clusters[place] if is_weighted else 0, count + 1, zero
        if is_last or count == _CLUSTERS:
            for column in range(len(out)):
                weighed = zero
                for index in range(count):
                    taken = times[np.uint64(owners[index]), column] if is_weighted else 1
                    weighed = weighed + filled(tile, taken) * load(sums, index * LANES)
                store(sums, _CLUSTERS * LANES, weighed)
                for unit in range(out.shape[1]):
                    out[column, unit] += sums[_CLUSTERS * LANES + unit]
            count = 0
