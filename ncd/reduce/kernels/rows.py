"""Kernels that bring a block's rows into class order, and scan them."""

from typing import Any

import numpy as np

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
    prefetch,
    store,
    stream,
)

_AHEAD = 16
# A larger block would leave the cache before it is read.
_CACHED_BYTES = 12_000_000
# A count kept in a byte must be moved to a wider one after this many rows.
BYTE_RUN = 255


@kernel
def places(codes: np.ndarray, following: np.ndarray, out: np.ndarray) -> None:
    """Counting sort: `out[i]` is where row `i` goes. `following` has each code's next place."""
    for row in range(codes.size):
        out[row] = following[codes[row]]
        following[codes[row]] += 1


@kernel
def scatter(
    source: np.ndarray,
    stride: int,
    width: int,
    rows: np.ndarray,
    first: int,
    targets: np.ndarray,
    out: np.ndarray,
    reach: np.ndarray,
) -> None:
    """Copy row `rows[i] - first` of `source` to row `targets[i]` of `out`; both are flat.

    Rows of 64 widen `reach` as `extent` does, which is free while the copy waits for memory.
    """
    last, seen = rows.size - 1, _extent_in(reach)
    line, is_aligned = 64 // out.itemsize, out.ctypes.data % 64 == 0
    streams = width == LANES and is_aligned and out.size * out.itemsize > _CACHED_BYTES
    for index in range(rows.size):
        ahead = index + _AHEAD if index + _AHEAD < last else last
        prefetch(source, (rows[ahead] - first) * stride + width - 1)
        for offset in range(0, width, line):
            prefetch(source, (rows[ahead] - first) * stride + offset)
            if not streams:
                prefetch(out, np.int64(targets[ahead]) * width + offset)
        start = (rows[index] - first) * stride
        target = np.int64(targets[index]) * width
        if width == LANES:
            values = load(source, start)
            seen = _widened(seen, values)
            if streams:
                stream(out, target, values)
            else:
                store(out, target, values)
        else:
            for unit in range(width):
                out[np.uint64(target + unit)] = source[np.uint64(start + unit)]
    _keep_extent(reach, seen)


@kernel
def extent(flat: np.ndarray, width: int, rows: int, reach: np.ndarray) -> None:
    """Widen the minima and maxima in `reach`. Its last row turns NaN if a value is not finite."""
    seen = _extent_in(reach)
    for row in range(rows):
        seen = _widened(seen, load(flat, row * width))
    _keep_extent(reach, seen)


@inlined
def _extent_in(reach: np.ndarray) -> Any:
    return load(reach, 0), load(reach, LANES), load(reach, 2 * LANES)


@inlined
def _widened(seen: Any, values: Any) -> Any:
    return lesser(values, seen[0]), greater(values, seen[1]), seen[2] + (values - values)


@inlined
def _keep_extent(reach: np.ndarray, seen: Any) -> None:
    store(reach, 0, seen[0])
    store(reach, LANES, seen[1])
    store(reach, 2 * LANES, seen[2])


@kernel
def count_outside(
    flat: np.ndarray, width: int, rows: int, limits: np.ndarray, out: np.ndarray
) -> None:
    """Per unit, how many values exceed its limit in absolute value."""
    limit, zero, counts = load(limits, 0), filled(flat, 0), filled(out, 0)
    for row in range(rows):
        values = load(flat, row * width)
        outside = greater(values, zero - values) > limit
        if as_bits(outside):
            counts = counts + as_counts(as_bytes(outside))
    store(out, 0, counts)


@kernel
def loudness(values: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """Add to each row's sum each unit's absolute value times its factor, rounded down."""
    for row in range(values.shape[0]):
        total = np.int32(0)
        for unit in range(values.shape[1]):
            total = np.int32(total + np.int32(abs(values[row, unit]) * factors[unit]))
        out[row] += total


@kernel
def magnitudes(values: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`'s rows with each unit's largest and summed absolute value, and its non-zeros."""
    for row in range(values.shape[0]):
        for unit in range(values.shape[1]):
            size = abs(values[row, unit])
            out[0, unit] = max(out[0, unit], size)
            out[1, unit] += size
            out[2, unit] += size > 0


@inlined
def picked(picks: np.ndarray, index: int) -> Any:
    """The row at a place in a block's order. Without `picks`, the block is in order."""
    return np.int64(picks[np.uint64(index)]) if picks.size else index


@kernel
def moments(
    flat: np.ndarray,
    picks: np.ndarray,
    bounds: np.ndarray,
    low: np.ndarray,
    span: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
) -> None:
    """Per class and unit, the normalised mean and variance; NaN for a class without rows."""
    width = means.shape[1]
    origin, total, squares = np.empty(width), np.empty(width), np.empty(width)
    for label in range(bounds.size - 1):
        start, count = bounds[label], bounds[label + 1] - bounds[label]
        if count == 0:
            for unit in range(width):
                means[label, unit] = variances[label, unit] = np.nan
            continue
        # Measuring from the first row keeps a constant unit's variance at exactly 0.
        first = picked(picks, start) * width
        for unit in range(width):
            origin[unit], total[unit], squares[unit] = flat[np.uint64(first + unit)], 0, 0
        for index in range(start + 1, start + count):
            first = picked(picks, index) * width
            for unit in range(width):
                step = flat[np.uint64(first + unit)] - origin[unit]
                total[unit] += step
                squares[unit] += step * step
        for unit in range(width):
            mean = total[unit] / count
            means[label, unit] = (origin[unit] + mean - low[unit]) / span[unit]
            variance = max(squares[unit] / count - mean * mean, 0)
            variances[label, unit] = variance / span[unit] / span[unit]
