"""Pearson's score for traits of classes, from the classes' means and variances."""

import math
from typing import Any

import numpy as np

from ncd.method.stack import Arrays, class_rows
from ncd.reduce.kernels.lanes import LANES, filled, greater, inlined, kernel, lesser, load, store

# A variance below this share of the mean square is what rounding leaves of a constant.
_ROUNDING = 1e-13

# A statistic's values, flat, and where each subset's row for each class starts.
_Rows = tuple[np.ndarray, np.ndarray]
# The bounds of each column's weights that are not 0, their classes, and those weights.
_Terms = tuple[np.ndarray, np.ndarray, np.ndarray]


def correlations(profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """`subset × concept × neuron` scores. The arguments are those of a score, or of its `many`."""
    applies = present + absent
    weights = applies / applies.sum(axis=-2, keepdims=True)
    share = (present * weights).sum(axis=-2, keepdims=True)
    contrasts = weights * (present - share) / np.sqrt(share * (1 - share))
    # A run of concepts that apply to the same classes, as a family's do, sees one variance.
    differs = (applies[..., 1:] != applies[..., :-1]).any(axis=tuple(range(applies.ndim - 1)))
    (means, rows), variances = (class_rows(profile, name) for name in ("means", "variances"))
    shape = (max(len(rows), math.prod(present.shape[:-2])), present.shape[-1], means.shape[1])
    out, terms = np.empty(math.prod(shape) + LANES), (_terms(contrasts), _terms(weights))
    _correlate(_flat(means, rows), _flat(*variances), *terms, np.r_[True, differs], shape, out)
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
def _correlate(
    mean_rows: _Rows,
    variance_rows: _Rows,
    contrasts: _Terms,
    weights: _Terms,
    opens_run: np.ndarray,
    shape: tuple[int, int, int],
    out: np.ndarray,
) -> None:
    """Divide each concept's contrast by its spread. What all subsets share may be given once."""
    (means, starts), (variances, variance_starts) = mean_rows, variance_rows
    (subsets, concepts, neurons), classes = shape, starts.shape[1]
    steps, squares = np.empty(classes * LANES), np.empty(classes * LANES)
    total, scale, one = np.empty(LANES), np.empty(LANES), filled(out, 1)
    for tile in range(0, neurons, LANES):
        first = max(0, min(tile, neurons - LANES))  # the last tile overlaps the one before it
        for subset in range(subsets):
            own, column = subset % len(starts), subset * concepts % (len(weights[0]) - 1)
            # From the median of three classes, a nearly constant neuron's variance is accurate.
            ends = load(means, starts[own, 0] + first), load(means, starts[own, -1] + first)
            middle = load(means, starts[own, classes // 2] + first)
            origin = lesser(greater(middle, lesser(ends[0], ends[1])), greater(ends[0], ends[1]))
            for label in range(classes):
                step = load(means, starts[own, label] + first) - origin
                variance = load(variances, variance_starts[own, label] + first)
                store(steps, label * LANES, step)
                store(squares, label * LANES, step * step + variance)
            for concept in range(concepts):
                if opens_run[concept]:
                    store(total, 0, _weighed(steps, weights, column + concept))
                    store(scale, 0, _weighed(squares, weights, column + concept))
                    for lane in range(LANES):
                        spread = scale[lane] - total[lane] * total[lane]
                        is_constant = spread <= _ROUNDING * scale[lane]
                        scale[lane] = 0 if is_constant else 1 / np.sqrt(spread)
                scores = _weighed(steps, contrasts, column + concept) * load(scale, 0)
                place = (subset * concepts + concept) * neurons + first
                store(out, place, greater(filled(out, -1), lesser(one, scores)))


@inlined
def _weighed(rows: np.ndarray, terms: _Terms, column: int) -> Any:
    total = filled(rows, 0)
    for term in range(terms[0][column], terms[0][column + 1]):
        total = total + load(rows, terms[1][term] * LANES) * filled(rows, terms[2][term])
    return total
