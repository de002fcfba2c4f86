"""Kernels that pick each neuron's top concept, and count the outcomes."""

import numpy as np

from ncd.reduce.kernels.lanes import kernel

# Scores this close to each other, or to a threshold, differ from it by rounding alone.
TIE = 1e-12


@kernel
def top_concepts(scores: np.ndarray, top: np.ndarray, best: np.ndarray) -> None:
    """For `scores[concept, neuron]`, each neuron's first top concept and its absolute score.

    The score is lowered by `TIE`, so that one equal to a threshold never passes it. A neuron with
    only NaN scores gets -1.
    """
    for neuron in range(best.size):
        top[neuron], best[neuron] = 0, -1
    for concept in range(scores.shape[0]):
        row = scores[concept]
        for neuron in range(best.size):
            size = abs(row[neuron]) - TIE
            better = size > best[neuron] + TIE
            top[neuron] = concept if better else top[neuron]
            best[neuron] = size if better else best[neuron]


@kernel
def signed_choices(scores: np.ndarray, threshold: float, out: np.ndarray) -> None:
    """Per neuron, 0 if it detects nothing, else ±(1 + the concept that it detects)."""
    top, best = np.empty(out.size, np.int64), np.empty(out.size)
    top_concepts(scores, top, best)
    for neuron in range(out.size):
        sign = 1 if scores[top[neuron], neuron] > 0 else -1
        out[neuron] = sign * (top[neuron] + 1) if best[neuron] > threshold else 0


@kernel
def count_by_concept(scores: np.ndarray, thresholds: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[table, concept]` the detectors in `scores[table, concept, neuron]`."""
    top, best = np.empty(scores.shape[2], np.int64), np.empty(scores.shape[2])
    for table in range(scores.shape[0]):
        top_concepts(scores[table], top, best)
        threshold = thresholds[table]
        for concept in range(scores.shape[1]):
            count = 0
            for neuron in range(best.size):
                count += (best[neuron] > threshold) & (top[neuron] == concept)
            out[table, concept] += count


@kernel
def count_by_threshold(scores: np.ndarray, thresholds: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[table, k]` the neurons whose top score exceeds just `k` sorted thresholds."""
    top, best = np.empty(scores.shape[2], np.int64), np.empty(scores.shape[2])
    for table in range(scores.shape[0]):
        top_concepts(scores[table], top, best)
        for neuron in range(best.size):
            first, length = 0, thresholds.size + 1
            while length > 1:
                half = length // 2
                first += half * (thresholds[first + half - 1] < best[neuron])
                length -= half
            out[table, first] += 1


@kernel
def count_overlap(
    first: np.ndarray, second: np.ndarray, starts: np.ndarray, shared: np.ndarray, sizes: np.ndarray
) -> None:
    """Tally two `family × neuron` results of `signed_choices`.

    `shared[0, family]` gains the neurons in both, and `shared[1, family]` those that also agree.
    `sizes[which, 2 * concept + is_absence]` gains each one's detectors; `starts` has each
    family's first concept.
    """
    for family in range(first.shape[0]):
        for neuron in range(first.shape[1]):
            pair = first[family, neuron], second[family, neuron]
            if pair[0] and pair[1]:
                shared[0, family] += 1
                shared[1, family] += pair[0] == pair[1]
            for which, choice in enumerate(pair):
                if choice:
                    sizes[which, 2 * (starts[family] + abs(choice) - 1) + (choice < 0)] += 1
