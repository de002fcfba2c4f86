"""The weighted sums over classes that scores are made of, for many subsets at once.

Statistics are read where they lie, 64 neurons at a time, and classes without weight are skipped.
Results are `subset × concept × neuron`. What all subsets share may be given once.
"""

import math
from typing import Any

import numpy as np

from ncd.core.errors import NcdError
from ncd.reduce.kernels.lanes import LANES, filled, greater, inlined, kernel, lesser, load, store
from ncd.stats.stack import Arrays, class_rows

# A variance below this share of the mean square is what rounding leaves of a constant.
_ROUNDING = 1e-13

# A statistic's values, flat, and where each subset's row for each class starts.
_Rows = tuple[np.ndarray, np.ndarray]
# The bounds of each column's weights that are not 0, their classes, and those weights.
_Terms = tuple[np.ndarray, np.ndarray, np.ndarray]


def median_contrasts(profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """The paper's scores. The arguments are those of a score's `many`."""
    statistic, weights = class_rows(profile, "medians"), _shares(present) - _shares(absent)
    if len(weights) == len(statistic[1]) == 1:  # one large product, at which BLAS is better
        return weights.mT @ profile["medians"].mT
    return _run(_sum, [statistic], weights)


def correlations(profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """Pearson's scores. The arguments are those of a score, or of its `many`."""
    applies = present + absent
    weights = _shares(applies)
    share = (present * weights).sum(axis=-2, keepdims=True)
    contrasts = weights * (present - share) / np.sqrt(share * (1 - share))
    # A run of concepts that apply to the same classes, as a family's do, sees one variance.
    differs = (applies[..., 1:] != applies[..., :-1]).any(axis=tuple(range(applies.ndim - 1)))
    statistics = [class_rows(profile, name) for name in ("means", "variances")]
    # Made here, as numba is slow to compile the making of arrays.
    places, size = np.arange(weights.shape[-2]) * LANES, weights.shape[-2] * LANES
    room = places, np.empty(size), np.empty(size), np.empty(LANES), np.empty(LANES)
    return _run(_correlate, statistics, contrasts, _terms(weights), np.r_[True, differs], room)


def _shares(side: np.ndarray) -> np.ndarray:
    return side / side.sum(axis=-2, keepdims=True)


def _run(compiled: Any, statistics: list[Any], weights: np.ndarray, *others: Any) -> np.ndarray:
    """Call a kernel, which checks no bounds."""
    sizes = {(*rows.shape, table.shape[1]) for table, rows in statistics}
    subsets, classes, neurons = sizes.pop()
    if sizes or classes != weights.shape[-2]:
        raise NcdError("A score needs the same classes in its statistics and in its sides.")
    shape = (*np.broadcast_shapes((subsets,), weights.shape[:-2]), weights.shape[-1], neurons)
    out = np.empty(math.prod(shape) + LANES)
    compiled(out, shape, *(_flat(*each) for each in statistics), _terms(weights), *others)
    return out[:-LANES].reshape(shape)


def _flat(table: np.ndarray, rows: np.ndarray) -> _Rows:
    """Rows of fewer than 64 neurons get the slack that the kernel reads past them."""
    flat = table.ravel() if table.shape[1] >= LANES else np.append(table, np.zeros(LANES))
    return np.require(flat, float, "W"), np.ascontiguousarray(rows, np.int64) * table.shape[1]


def _terms(weights: np.ndarray) -> _Terms:
    columns = weights.mT.reshape(-1, weights.shape[-2])
    places = np.flatnonzero(columns != 0)
    bounds = np.searchsorted(places, np.arange(0, columns.size + 1, columns.shape[1]))
    return bounds, places % columns.shape[1], columns.ravel()[places].astype(float)


@kernel
def _sum(out: np.ndarray, shape: tuple[int, int, int], rows: _Rows, weights: _Terms) -> None:
    (values, starts), (subsets, concepts, neurons) = rows, shape
    for tile in range(0, neurons, LANES):
        first = _first(tile, neurons)
        for subset in range(subsets):
            own, column = starts[subset % len(starts)], subset * concepts % (len(weights[0]) - 1)
            for concept in range(concepts):
                place = (subset * concepts + concept) * neurons + first
                store(out, place, _weighed(values, own, first, weights, column + concept))


@kernel
def _correlate(
    out: np.ndarray,
    shape: tuple[int, int, int],
    mean_rows: _Rows,
    variance_rows: _Rows,
    contrasts: _Terms,
    weights: _Terms,
    opens_run: np.ndarray,
    room: tuple[np.ndarray, ...],
) -> None:
    (means, starts), (variances, variance_starts) = mean_rows, variance_rows
    (subsets, concepts, neurons), classes = shape, starts.shape[1]
    places, steps, squares, total, scale = room
    for tile in range(0, neurons, LANES):
        first = _first(tile, neurons)
        for subset in range(subsets):
            own, column = subset % len(starts), subset * concepts % (len(weights[0]) - 1)
            # From the median of three classes, a nearly constant neuron's variance is accurate.
            ends = load(means, starts[own, 0] + first), load(means, starts[own, -1] + first)
            middle = load(means, starts[own, classes // 2] + first)
            origin = lesser(greater(middle, lesser(ends[0], ends[1])), greater(ends[0], ends[1]))
            for label in range(classes):
                step = load(means, starts[own, label] + first) - origin
                variance = load(variances, variance_starts[own, label] + first)
                store(steps, places[label], step)
                store(squares, places[label], step * step + variance)
            for concept in range(concepts):
                if opens_run[concept]:
                    store(total, 0, _weighed(steps, places, 0, weights, column + concept))
                    store(scale, 0, _weighed(squares, places, 0, weights, column + concept))
                    for lane in range(LANES):
                        spread = scale[lane] - total[lane] * total[lane]
                        is_constant = spread <= _ROUNDING * scale[lane]
                        scale[lane] = 0 if is_constant else 1 / np.sqrt(spread)
                scores = _weighed(steps, places, 0, contrasts, column + concept) * load(scale, 0)
                place = (subset * concepts + concept) * neurons + first
                store(out, place, greater(filled(out, -1), lesser(filled(out, 1), scores)))


@inlined
def _first(tile: int, neurons: int) -> int:
    """The last tile overlaps the one before it, so as not to run into the next row."""
    return max(0, min(tile, neurons - LANES))


@inlined
def _weighed(values: np.ndarray, starts: np.ndarray, first: int, terms: _Terms, column: int) -> Any:
    total = filled(values, 0)
    for term in range(terms[0][column], terms[0][column + 1]):
        row = load(values, starts[terms[1][term]] + first)
        total = total + row * filled(values, terms[2][term])
    return total
