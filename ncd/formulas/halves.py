"""`Halves`: the samples that choose a formula, and those that score it."""

from typing import NamedTuple

import numpy as np

WORD = 64
# A gain is summed in so many bundles of whole units, whose spread shows how sure it is.
BUNDLES = 32


class Halves(NamedTuple):
    """A random half of the independent units and the other half, laid out as bits.

    The half that chooses comes first, and is padded to whole words. A unit's samples are adjacent.

    Attributes:
        is_held_out: Per unit, whether it is in the half that scores.
        places: Each sample's bit.
        bundles: Per bit of the first half, its bundle.
        segments: Per bit of the second half, its unit, counted within that half.
        starts: The bit of the second half at which each of its units starts, and its end.
    """

    is_held_out: np.ndarray
    places: np.ndarray
    bundles: np.ndarray
    segments: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, units: np.ndarray, random: np.random.Generator) -> "Halves":
        """Split samples whose `units` are numbered from 0."""
        ranks = random.permutation(units.max() + 1)
        is_held_out = ranks >= len(ranks) // 2
        order = np.lexsort((units, is_held_out[units]))
        first = np.count_nonzero(~is_held_out[units])
        places = np.empty(len(units), np.int64)
        places[order] = np.arange(len(units))
        places[order[first:]] += -first % WORD
        sizes = np.bincount(units)[is_held_out]
        bundles = (ranks[units[order[:first]]] % BUNDLES).astype(np.uint8)
        segments = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        return cls(is_held_out, places, bundles, segments, np.append(0, np.cumsum(sizes)))

    @property
    def words(self) -> tuple[int, int]:
        """How many words each half takes."""
        return -(-len(self.bundles) // WORD), -(-len(self.segments) // WORD)
