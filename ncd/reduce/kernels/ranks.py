"""Walks through one unit's sorted values."""

import numpy as np

from ncd.reduce.kernels.lanes import kernel

_STRIDE = 16
_CLASS_BITS = 32


@kernel
def keys_above_lowest(values: np.ndarray, bounds: np.ndarray, keys: np.ndarray) -> int:
    """Write keys that sort as float32 `values` do, with the class below. Returns their number.

    The lowest value, which is most of a ReLU's, gets none, and so needs no sorting.
    """
    lowest, bits, count = values.min(), values.view(np.int32), 0
    for label in range(bounds.size - 1):
        for row in range(bounds[label], bounds[label + 1]):
            own = np.int64(bits[np.uint64(row)])
            size = own & 0x7FFFFFFF
            keys[np.uint64(count)] = ((-size if own < 0 else size) << _CLASS_BITS) + label
            count += values[np.uint64(row)] > lowest
    return count


@kernel
def wins(keys: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[i, j]` the pairs in which a sample of class i exceeds one of class j.

    `keys` are those of `keys_above_lowest`, sorted. Tied pairs count for neither class.
    """
    classes, mask = np.uint64(counts.size), (1 << _CLASS_BITS) - 1
    below, flat = counts.copy(), out.ravel()
    for key in keys:
        below[key & mask] -= 1
    start = 0
    while start < keys.size:
        value, stop = keys[start] >> _CLASS_BITS, start
        while stop < keys.size and keys[stop] >> _CLASS_BITS == value:
            row = np.uint64(keys[stop] & mask) * classes
            times = 1
            while stop + times < keys.size and keys[stop + times] == keys[stop]:
                times += 1
            for other in range(classes):
                flat[row + other] += times * below[other]
            stop += times
        for place in range(start, stop):
            below[keys[place] & mask] += 1
        start = stop


@kernel
def weighted_ranks(
    values: np.ndarray, order: np.ndarray, weights: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out[part]` the lowest, the two middle and the highest of some `values`.

    `order` sorts them. A part has each `weights[value, part]` times, and `counts[part]` in all.
    """
    size, parts = weights.shape
    # A row per stride of the sorted values: how many of each part come before it.
    before = np.zeros((size // _STRIDE + 2, parts), np.int32)
    strides = 0
    for start in range(0, size, _STRIDE):
        earlier, total = before[strides], before[strides + 1]
        for part in range(parts):
            total[part] = earlier[part]
        for place in range(start, min(start + _STRIDE, size)):
            own = weights[order[place]]
            for part in range(parts):
                total[part] += own[part]
        strides += 1
        short = 0
        for part in range(parts):
            short += (total[part] <= counts[part] // 2) & (counts[part] > 0)
        if not short:
            break
    for part in range(parts):
        if not counts[part]:
            continue
        place, stride = 0, strides - 1
        while not weights[order[place], part]:
            place += 1
        out[part, 0] = values[order[place]]
        while before[stride, part] > (counts[part] - 1) // 2:
            stride -= 1
        place, passed = stride * _STRIDE - 1, before[stride, part]
        for side in range(2):
            while passed <= (counts[part] - 1 + side) // 2:
                place += 1
                passed += weights[order[place], part]
            out[part, 1 + side] = values[order[place]]
        place = size - 1
        while not weights[order[place], part]:
            place -= 1
        out[part, 3] = values[order[place]]
