"""Kernels that make the draws of annotations' nulls. Every unit is summed in a lane of its own."""

import numpy as np

from ncd.reduce.kernels.lanes import LANES, filled, kernel, load, lowest_bit, store


@kernel
def permuted_sums(
    weights: np.ndarray,
    spreads: np.ndarray,
    values: np.ndarray,
    orders: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[draw, concept]` sums `weights[concept, i] * spreads[i] * values[orders[draw, i]]`."""
    terms = np.empty_like(spreads)
    for concept in range(weights.shape[0]):
        used = np.flatnonzero(weights[concept])
        for index, source in enumerate(used):
            term = filled(terms, weights[concept, source]) * load(spreads, source * LANES)
            store(terms, index * LANES, term)
        for draw in range(orders.shape[0]):
            total = filled(terms, 0)
            for index in range(used.size):
                value = load(values, orders[draw, used[index]] * LANES)
                total = total + load(terms, index * LANES) * value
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
    marks: np.ndarray,
    rows: np.ndarray,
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

    A piece lies in one segment, and lands in one of the same level, around whose end it wraps.
    With a `period`, it moves by a multiple of that. Values count from those of row 0.
    `ground` has each row's segment and level; the landings by level, each as its segment's start
    and size and its offset there; and where each level's begin.
    """
    segments, levels, landings, level_starts = ground
    opens = np.ones(places.size, np.bool_)
    opens[1:] = segments[places[1:]] != segments[places[:-1]]
    pieces, leads = (np.cumsum(opens) - 1).astype(np.uint32), places[opens]
    steps, firsts = places - leads[pieces], level_starts[levels[leads]]
    positions = leads % max(period, 1)
    choices = level_starts[levels[leads] + 1] - firsts
    landed, targets = np.empty((leads.size, 3), np.int32), np.empty(places.size, np.uint32)
    words, worth = np.empty(places.size, np.int64), np.empty_like(weights)
    for draw in range(out.shape[0]):
        for piece in range(leads.size):
            counter = (first_draw + draw) * leads.size + piece
            landing = np.uint64(firsts[piece] + random_below(seed, counter, choices[piece]))
            for part in range(3):
                landed[piece, part] = landings[landing, part]
            if period:
                position = np.uint32(landed[piece, 2]) % np.uint32(period)
                landed[piece, 2] += positions[piece] - position
        for entry in range(places.size):
            size, offset = landed[pieces[entry], 1], landed[pieces[entry], 2] + steps[entry]
            offset -= size * (offset >= size)
            targets[entry] = landed[pieces[entry], 0] + (offset if offset < size else offset % size)
        if marks.size:
            for entry in range(places.size):
                words[entry] = marks[targets[entry]]
            _add_marks(words, weights, worth, out[draw])
            continue
        total, origin = filled(flat, 0), load(flat, 0)
        for entry in range(places.size):
            value = load(flat, np.int64(rows[targets[entry]]) * width) - origin
            total = total + filled(flat, weights[entry]) * value
        store(out, draw * LANES, total)


@kernel
def _add_marks(words: np.ndarray, weights: np.ndarray, worth: np.ndarray, out: np.ndarray) -> None:
    """Add each weight to the units that its word marks, and use the words up.

    Each round takes one bit from every word that has any left. A branch per word would be guessed
    wrong, and take three times as long.
    """
    left = np.uint64(0)
    for entry in range(words.size):
        bits = words[entry]
        words[left], worth[left] = bits, weights[entry]
        left += np.uint64(bits != 0)
    while left:
        count, left = left, np.uint64(0)
        for index in range(count):
            bits, weight = words[index], worth[index]
            out[np.uint64(lowest_bit(bits))] += weight
            words[left], worth[left] = bits & (bits - 1), weight
            left += np.uint64(bits & (bits - 1) != 0)
