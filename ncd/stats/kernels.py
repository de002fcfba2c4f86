"""Kernels that pick each neuron's top concept, and count the outcomes."""

import numpy as np

from ncd.reduce.kernels.lanes import kernel

# Scores this close to each other, or to a threshold, differ from it by rounding alone.
TIE = 1e-12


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
def tally_tops(
    top: np.ndarray,
    best: np.ndarray,
    threshold: float,
    level: float,
    counts: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Add the neurons past `threshold` by concept, and the squares past `level`, per draw."""
    for draw in range(best.shape[0]):
        for neuron in range(best.shape[1]):
            size = best[draw, neuron]
            if size > threshold or size > level:
                counts[draw, top[draw, neuron]] += size > threshold
                squares[draw] += max(size - level, 0) ** 2


@kernel
def sum_squares(
    scores: np.ndarray, best: np.ndarray, rivals: np.ndarray, level: float, out: np.ndarray
) -> None:
    """Per draw and concept, add the squares past `level` of the scores that beat their rival.

    `best` has each neuron's top score, which rules most neurons out.
    """
    for draw in range(scores.shape[0]):
        for neuron in range(scores.shape[2]):
            if best[draw, neuron] + TIE >= level:
                for concept in range(scores.shape[1]):
                    size = abs(scores[draw, concept, neuron]) - TIE
                    beats = size > max(rivals[concept, neuron], level)
                    out[draw, concept] += (size - level) ** 2 if beats else 0


@kernel
def count_steps(best: np.ndarray, step: float, out: np.ndarray) -> None:
    """Add to `out[draw, k]` the neurons whose score lies between `k` and `k + 1` steps."""
    last = out.shape[1] - 1
    for draw in range(out.shape[0]):
        for neuron in range(best.shape[1]):
            if best[draw, neuron] > 0:
                out[draw, int(min(best[draw, neuron] / step, last))] += 1
