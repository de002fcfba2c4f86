"""Kernels that make the draws of random concepts. Every unit is summed in a lane of its own."""

import numpy as np

from ncd.reduce.kernels.lanes import LANES, filled, kernel, load, store


@kernel
def permuted_sums(
    weights: np.ndarray, values: np.ndarray, orders: np.ndarray, out: np.ndarray
) -> None:
    """`out[draw, concept]` sums `weights[concept, i] * values[orders[draw, i]]`, lane by lane."""
    for concept in range(weights.shape[0]):
        own = weights[concept]
        for draw in range(orders.shape[0]):
            total = filled(values, 0)
            for index in range(orders.shape[1]):
                value = load(values, np.int64(orders[draw, index]) * LANES)
                total = total + load(own, index * LANES) * value
            store(out, (draw * out.shape[1] + concept) * LANES, total)


@kernel
def random_below(seed: int, counter: int, limit: int) -> int:
    """A number below `limit`, as a function of a seed and a counter (the mixer of SplitMix64)."""
    bits = np.uint64(seed) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def shifted_sums(
    flat: np.ndarray,
    width: int,
    places: np.ndarray,
    weights: np.ndarray,
    ground: tuple[np.ndarray, ...],
    period: int,
    seed: int,
    first_draw: int,
    out: np.ndarray,
) -> None:
    """Sum one concept's weights over rows, with each of its pieces moved to a random place.

    A piece lies in one cluster, and lands in one of the same stratum, around whose end it wraps.
    With a `period`, it moves by a multiple of that. `ground` has each row's cluster and stratum,
    the clusters' edges, the rows by stratum, and where each stratum's begin.
    """
    clusters, strata, edges, landings, starts = ground
    for draw in range(out.shape[0]):
        total, lead, start, size, offset = filled(flat, 0), -1, 0, 1, 0
        for entry in range(places.size):
            place = places[entry]
            if lead < 0 or clusters[place] != clusters[lead]:
                lead, first = place, starts[strata[place]]
                counter = (first_draw + draw) * places.size + entry
                landing = landings[
                    first + random_below(seed, counter, starts[strata[place] + 1] - first)
                ]
                start = edges[clusters[landing]]
                size, offset = edges[clusters[landing] + 1] - start, landing - start
                if period:
                    offset += lead % period - offset % period
            step = offset + place - lead
            row = start + (step if step < size else step % size)
            total = total + filled(flat, weights[entry]) * load(flat, np.int64(row) * width)
        store(out, draw * LANES, total)


@kernel
def add_excess(
    drawn: np.ndarray, limits: np.ndarray, freedom: np.ndarray, baseline: float, out: np.ndarray
) -> None:
    """For `draw × concept × neuron` correlations past their `limits`, add to `out[draw, concept]`
    the squared excess of their normal scores over the baseline."""
    for draw in range(drawn.shape[0]):
        for concept in range(drawn.shape[1]):
            own, limit, passes = drawn[draw, concept], limits[concept], False
            for neuron in range(own.size):
                passes |= abs(own[neuron]) > limit[neuron]
            for neuron in range(own.size if passes else 0):
                if abs(own[neuron]) > limit[neuron]:
                    rest = max(1 - np.float64(own[neuron]) ** 2, 1e-6)
                    score = np.sqrt(-(freedom[concept] - 0.5) * np.log(rest))
                    out[draw, concept] += max(score - baseline, 0) ** 2
