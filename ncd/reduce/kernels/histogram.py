"""Per-class histograms that equal `numpy.histogram` of the normalised values, bin for bin."""

import numpy as np

from ncd.reduce.kernels.lanes import (
    LANES,
    as_bits,
    as_bytes,
    as_counts,
    as_flags,
    filled,
    greater,
    inlined,
    kernel,
    lesser,
    load,
    lowest_bit,
    store,
    where,
)
from ncd.reduce.task import aligned

_RUN = 252


def histograms(
    flat: np.ndarray, bounds: np.ndarray, low: np.ndarray, span: np.ndarray, bins: int
) -> np.ndarray:
    """The counts per `class × bin × unit`. The end bins take in what is outside.

    Bins are first estimated for all units at once, in the data's own precision. A value too near
    an edge for that estimate is placed again in double precision.
    """
    usual = (span > 1e-30) & (span < 1e30)
    estimate = np.zeros((2, LANES), flat.dtype)
    estimate[:, : low.size] = low, bins / np.where(usual, span, np.inf)
    flags = np.zeros((2, LANES), bool)
    flags[0, : low.size], flags[1, : low.size] = True, ~usual & (span != np.inf)
    in_block, always_exact = np.packbits(flags, bitorder="little").view("<i8")
    # The kernel counts four bins at a time.
    shape = (bounds.size - 1, -(-bins // 4) * 4, low.size)
    out = np.zeros(np.prod(shape) + LANES, np.int32)
    edges, codes = np.linspace(0, 1, bins + 1), aligned(_RUN * LANES, np.dtype("u1"))
    _count(flat, bounds, low, span, edges, estimate, in_block, always_exact, codes, out)
    return out[:-LANES].reshape(shape)[:, :bins]


@kernel
def _count(
    flat: np.ndarray,
    bounds: np.ndarray,
    low: np.ndarray,
    span: np.ndarray,
    edges: np.ndarray,
    estimate: np.ndarray,
    in_block: int,
    always_exact: int,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    width, bins = low.size, edges.size - 1
    origin, scale = load(estimate, 0), load(estimate, LANES)
    # Float32 rounding moves an estimate by less than 4e-7 of the number of bins.
    doubt, bottom, top = filled(flat, bins * 2e-6), filled(flat, 0.5), filled(flat, bins - 0.5)
    for label in range(bounds.size - 1):
        for start in range(bounds[label], bounds[label + 1], _RUN):
            count = bounds[label + 1] - start if bounds[label + 1] - start < _RUN else _RUN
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
            # Four bins per pass over the bytes keep the vector units busy.
            for first in range(0, bins, 4):
                a, b = filled(codes, first), filled(codes, first + 1)
                c, d = filled(codes, first + 2), filled(codes, first + 3)
                in_a = in_b = in_c = in_d = filled(codes, 0)
                for row in range(count):
                    code = load(codes, row * LANES)
                    in_a, in_b = in_a + as_bytes(code == a), in_b + as_bytes(code == b)
                    in_c, in_d = in_c + as_bytes(code == c), in_d + as_bytes(code == d)
                at = (label * ((bins + 3) & -4) + first) * width
                for seen in (in_a, in_b, in_c, in_d):
                    own = where(as_flags(in_block), seen, filled(codes, 0))
                    store(out, at, load(out, at) + as_counts(own))
                    at += width


@inlined
def _exact_bin(value: float, edges: np.ndarray) -> int:
    last = edges.size - 2
    if not 0 < value < 1:
        return last if value > 0 else 0
    index = int(value * (last + 1))
    return index - (value < edges[index]) + (index < last and value >= edges[index + 1])
