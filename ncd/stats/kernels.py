"""Kernels that pick each neuron's top concept, and that count."""

import numpy as np

from ncd.reduce.kernels.lanes import kernel
from ncd.stats.constants import TIE


@kernel
def top_choices(
    scores: np.ndarray, first: int, stop: int, top: np.ndarray, best: np.ndarray
) -> None:
    """For `scores[draw, first:stop, neuron]`, each neuron's first top concept and absolute score.

    `top` gets twice the concept, plus 1 for a negative score. The score is lowered by `TIE`, so
    that one equal to a threshold never passes it. A neuron with only NaN scores gets -1 for that.
    """
    for draw in range(scores.shape[0]):
        concepts, sizes = top[draw], best[draw]
        for neuron in range(sizes.size):
            concepts[neuron], sizes[neuron] = 2 * first, -1
        for concept in range(first, stop):
            row = scores[draw, concept]
            for neuron in range(sizes.size):
                size = abs(row[neuron]) - TIE
                better = size > sizes[neuron] + TIE
                choice = 2 * concept + (row[neuron] < 0)
                concepts[neuron] = choice if better else concepts[neuron]
                sizes[neuron] = size if better else sizes[neuron]


@kernel
def count_tops(
    top: np.ndarray, sizes: np.ndarray, threshold: float, counts: np.ndarray, best: np.ndarray
) -> None:
    """From `draw × neuron` top concepts, each `draw × concept`'s detectors and best score."""
    for draw in range(sizes.shape[0]):
        for neuron in range(sizes.shape[1]):
            concept, size = np.uint32(top[draw, neuron]), sizes[draw, neuron]
            if size > threshold:
                counts[draw, concept] += 1
            if size > best[draw, concept]:
                best[draw, concept] = size


@kernel
def count_steps(best: np.ndarray, step: float, out: np.ndarray) -> None:
    """Add to `out[draw, k]` the neurons whose score lies between `k` and `k + 1` steps."""
    last = out.shape[1] - 1
    for draw in range(out.shape[0]):
        for neuron in range(best.shape[1]):
            if best[draw, neuron] > 0:
                out[draw, int(min(best[draw, neuron] / step, last))] += 1


@kernel
def count_bins(
    sizes: np.ndarray, kept: np.ndarray, floor: float, shift: int, first: int, out: np.ndarray
) -> None:
    """Count the `draw × neuron` sizes of the `kept` neurons past a floor, by their leading bits."""
    for draw in range(sizes.shape[0]):
        for neuron in range(sizes.shape[1]):
            if sizes[draw, neuron] > floor and kept[neuron]:
                bits = int(np.float64(sizes[draw, neuron]).view(np.int64))
                out[max((bits >> shift) - first, 0)] += 1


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
