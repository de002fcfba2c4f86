"""Per-class histograms that equal `numpy.histogram` of the normalised values, bin for bin."""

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
    store,
)

_RUN = 252


@kernel
def histograms(
    flat: np.ndarray,
    bounds: np.ndarray,
    low: np.ndarray,
    span: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each class's counts to `out[label, bin, unit]`. The end bins take in what is outside.

    Bins are first estimated for all units at once, in the data's own precision. A value too near
    an edge for that estimate is placed again in double precision.
    """
    width, bins = low.size, edges.size - 1
    estimate = np.zeros(2 * LANES, flat.dtype)
    in_block, always_exact = 0, 0
    for unit in range(width):
        in_block |= 1 << unit
        estimate[unit] = low[unit]
        if 1e-30 < span[unit] < 1e30:
            estimate[LANES + unit] = bins / span[unit]
        elif span[unit] != np.inf:
            always_exact |= 1 << unit
    origin, scale = load(estimate, 0), load(estimate, LANES)
    # Float32 rounding moves an estimate by less than 4e-7 of the number of bins.
    doubt, bottom, top = filled(flat, bins * 2e-6), filled(flat, 0.5), filled(flat, bins - 0.5)
    codes, tally = np.empty(_RUN * LANES, np.uint8), np.empty(4 * LANES, np.uint8)
    for label in range(bounds.size - 1):
        for start in range(bounds[label], bounds[label + 1], _RUN):
            count = min(_RUN, bounds[label + 1] - start)
            for row in range(count):
                at = (start + row) * width
                place = lesser(greater((load(flat, at) - origin) * scale, bottom), top)
                code = as_bytes(place - doubt)
                store(codes, row * LANES, code)
                unsure = (as_bits(code < as_bytes(place + doubt)) | always_exact) & in_block
                while unsure:
                    unit = lowest_bit(unsure)
                    unsure &= unsure - 1
                    value = (flat[at + unit] - low[unit]) / span[unit]
                    codes[row * LANES + unit] = _exact_bin(value, edges)
            _count_codes(codes, count, tally, out[label])


@kernel
def _exact_bin(value: float, edges: np.ndarray) -> int:
    last = edges.size - 2
    index = int(min(max(value * (last + 1), 0), last))
    if index > 0 and value < edges[index]:
        return index - 1
    return index + 1 if index < last and value >= edges[index + 1] else index


@kernel
def _count_codes(codes: np.ndarray, count: int, tally: np.ndarray, out: np.ndarray) -> None:
    """Count four bins per pass over the bytes, which keeps the vector units busy."""
    bins, width = out.shape
    for first in range(0, bins, 4):
        a, b = filled(codes, first), filled(codes, first + 1)
        c, d = filled(codes, first + 2), filled(codes, first + 3)
        in_a = in_b = in_c = in_d = filled(codes, 0)
        for row in range(count):
            code = load(codes, row * LANES)
            in_a, in_b = in_a + as_bytes(code == a), in_b + as_bytes(code == b)
            in_c, in_d = in_c + as_bytes(code == c), in_d + as_bytes(code == d)
        store(tally, 0, in_a)
        store(tally, LANES, in_b)
        store(tally, 2 * LANES, in_c)
        store(tally, 3 * LANES, in_d)
        for step in range(min(4, bins - first)):
            counts, seen = out[first + step], tally[step * LANES :]
            for unit in range(width):
                counts[unit] += seen[unit]
