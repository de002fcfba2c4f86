"""`ShiftTest`: would a neuron's top samples hit its formula as well somewhere else?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from ncd.formulas.literals import Halves
from ncd.reduce.kernels.lanes import kernel
from ncd.stats.fixed import FixedEffects, Grouping, fixes
from ncd.stats.null_kernels import random_below

# Besag and Clifford's rule: a test ends once so many draws did as well as the neuron.
_ENOUGH = 20
_TIE = 1e-6

# The held-out bits by stratum, each cluster's stratum, and the strata's bounds among those bits.
_Strata = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ShiftTest:
    """The test on the held-out half. A formula holds fixed what any of its concepts does.

    Attributes:
        groups: What can be held fixed, with a value for each held-out bit.
        held: `literal × group`: whether its concept holds the group fixed.
        spared: Likewise, whether the group is the concept itself, or largely fixes it.
    """

    halves: Halves
    groups: Sequence[np.ndarray]
    held: np.ndarray
    spared: np.ndarray
    draws: int
    seed: int
    _made: dict[bytes, tuple[_Strata, FixedEffects | None]] = field(default_factory=dict)

    def p_value(self, terms: np.ndarray, bits: np.ndarray, top: np.ndarray) -> float:
        """For a formula that holds on `bits`, and a neuron whose top samples are `top`."""
        segments, used = self.halves.segments, terms // 2
        is_fixed = self.held[used].any(axis=0) & ~self.spared[used].any(axis=0)
        if (key := is_fixed.tobytes()) not in self._made:
            self._made[key] = self._prepared(list(compress(self.groups, is_fixed)))
        (strata, others), fit = self._made[key], np.zeros(0)
        if others:
            values = _unpacked(bits, len(segments))[:, None].astype(float)
            fit = (values - others.residuals(values))[:, 0]
        tops, clusters = (
            np.flatnonzero(_unpacked(top, len(segments))),
            (segments, self.halves.starts),
        )
        return shifted_p_value(bits, fit, tops, clusters, strata, self.draws, self.seed)

    def _prepared(self, groups: list[np.ndarray]) -> tuple[_Strata, FixedEffects | None]:
        """Draws keep to the strata. Whatever else is fixed is taken out of the formula."""
        segments = self.halves.segments
        fixed = {str(place): each for place, each in enumerate(groups)}
        strata = Grouping(segments, fixed, {"": segments}).strata()
        order = np.argsort(strata, kind="stable")[: len(strata) * strata.any()].astype(np.int32)
        bounds = np.append(0, np.cumsum(np.bincount(strata)))
        are_all = all(each.dtype.kind != "f" and fixes(strata, each) for each in groups)
        others = None if are_all else FixedEffects(len(segments), [strata, *groups])
        return (order, strata[self.halves.starts[:-1]], bounds), others


def _unpacked(bits: np.ndarray, count: int) -> np.ndarray:
    return np.unpackbits(bits.view(np.uint8), count=count, bitorder="little").view(bool)


@kernel
def _hit(bits: np.ndarray, fit: np.ndarray, place: int) -> float:
    """Whether the formula holds at a place, less what the fixed groups expect there, if any."""
    holds = (bits[np.uint64(place >> 6)] >> (place & 63)) & 1
    return holds - fit[np.uint64(place)] if fit.size else float(holds)


@kernel
def shifted_p_value(
    bits: np.ndarray,
    fit: np.ndarray,
    tops: np.ndarray,
    clusters: tuple[np.ndarray, np.ndarray],
    strata: _Strata,
    draws: int,
    seed: int,
) -> float:
    """How often the places `tops` hit a set as well, under a toroidal shift of each cluster's."""
    (segments, starts), (order, stratum_of, bounds) = clusters, strata
    cuts, count, observed, reached = np.empty(tops.size + 1, np.int64), 0, 0.0, 0
    for entry, place in enumerate(tops):
        observed += _hit(bits, fit, place)
        if not entry or segments[place] != segments[tops[entry - 1]]:
            cuts[count] = entry
            count += 1
    cuts[count] = tops.size
    own = stratum_of[segments[tops[cuts[:count]]]]
    lows, sizes = bounds[own], bounds[own + 1] - bounds[own]
    for draw in range(draws):
        hits = 0.0
        for cluster in range(count):
            landing = lows[cluster] + random_below(seed, draw * count + cluster, sizes[cluster])
            landing = order[landing] if order.size else landing
            hits += _hit(bits, fit, landing)
            if cuts[cluster + 1] - cuts[cluster] == 1:
                continue
            start, stop = starts[segments[landing]], starts[segments[landing] + 1]
            shift = landing - tops[cuts[cluster]]
            for entry in range(cuts[cluster] + 1, cuts[cluster + 1]):
                place = shift + tops[np.uint64(entry)]
                place -= stop - start if place >= stop else 0
                if place >= stop:
                    place = start + (place - start) % (stop - start)
                hits += _hit(bits, fit, place)
        reached += hits >= observed - _TIE
        if reached == _ENOUGH:
            return reached / (draw + 1)
    return (reached + 1) / (draws + 1)
