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
    tops: tuple[np.ndarray, ...],
    runner_up: np.ndarray,
    own: np.ndarray,
    limits: tuple[float, float],
    out: tuple[np.ndarray, ...],
) -> None:
    """See `NullCounts`. `tops` are some scores of the `own` concepts, with their `top_scores`."""
    (scores, top, best), (threshold, baseline), (counts, squares, concept_squares) = (
        tops,
        limits,
        out,
    )
    for draw in range(best.shape[0]):
        for neuron in range(best.shape[1]):
            if best[draw, neuron] > threshold:
                counts[draw, own[top[draw, neuron]]] += 1
            if best[draw, neuron] + TIE >= baseline:
                squares[draw] += max(best[draw, neuron] - baseline, 0) ** 2
                for index, concept in enumerate(own):
                    size = abs(scores[draw, index, neuron]) - TIE
                    beats = size > max(runner_up[concept, neuron], baseline)
                    concept_squares[draw, concept] += (size - baseline) ** 2 if beats else 0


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
