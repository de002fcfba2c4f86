"""How much of a reference's detectors other data keep: Dice (the paper's Eq. 2) and ANPS."""

from typing import Any, NamedTuple

import numpy as np

from ncd.stats.detectors import DetectorSet, Families
from ncd.stats.scoring import SubsetStatistics

_SUMS_AT_ONCE = 200_000


def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, and NaN where `bottom` is not above 0."""
    return top / np.where(bottom > 0, bottom, np.nan)


def dice_of(shared: Any, first: Any, second: Any) -> Any:
    """The paper's Eq. 2, from the sizes of two sets and of their intersection."""
    return ratio(2 * shared, first + second)


class Overlap(NamedTuple):
    """Counts of two detector sets, which add up over runs of neurons.

    Attributes:
        shared: Per family, the neurons that are in both sets.
        agreeing: Those of them that have the same concept and sign in both.
        first: The first set's detectors, per concept and side.
        second: The second set's.
    """

    shared: np.ndarray
    agreeing: np.ndarray
    first: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, first: DetectorSet, second: DetectorSet) -> "Overlap":
        """Count two sets of the same neurons."""
        both = (first.choices >= 0) & (second.choices >= 0)
        agreeing = both & (first.choices == second.choices)
        return cls(
            both.sum(-1, np.int32), agreeing.sum(-1, np.int32), first.counts(), second.counts()
        )

    @classmethod
    def zeros(cls, shape: tuple[int, ...], families: Families) -> "Overlap":
        """Room for an array of overlaps."""
        per_family = np.zeros((2, *shape, len(families.runs)), int)
        return cls(*per_family, *np.zeros((2, *shape, len(families.concepts), 2), int))

    def add(self, place: Any, other: "Overlap") -> None:
        """Add to some places of an array of overlaps."""
        for total, counts in zip(self, other, strict=True):
            total[place] += counts

    def measures(self, families: Families, pool: Any) -> dict[str, np.ndarray]:
        """Dice per family, beside what random sets of these sizes get among `pool` neurons."""
        first, second = families.totals(self.first), families.totals(self.second)
        alike = families.totals(self.first * self.second)
        return {
            "dice": dice_of(self.shared, first, second),
            "concept_dice": dice_of(self.agreeing, first, second),
            "dice_chance": dice_of(ratio(first * second, pool), first, second),
            "concept_dice_chance": dice_of(ratio(alike, pool), first, second),
            "detectors": first,
            "reference_detectors": second,
        }


def class_responses(
    detectors: DetectorSet,
    own: SubsetStatistics,
    reference: SubsetStatistics,
    table: np.ndarray,
    centre: str,
) -> np.ndarray:
    """How strongly a reference's detectors respond, on each subset's classes. ANPS is their ratio.

    A neuron that never goes below 0 responds by its medians on its side of the concept, as in
    DSIT. For any other neuron 0 is no floor, so it responds by the contrast of the statistic
    `centre` between the sides. So does one that fires too seldom to have any median above 0.

    Returns:
        `(own, reference) × subset × concept × side`.
    """
    neurons, _, concepts, sides = detectors.members()
    places, place = np.unique(2 * concepts + sides, return_inverse=True)
    its_side, other_side = (table[:, places // 2] == side for side in (1 - places % 2, places % 2))
    if (by_median := reference.arrays["low"][0, neurons] == 0).any():  # else medians may be lacking
        by_median &= (its_side.T[place] & (reference.arrays["medians"][0, neurons] > 0)).any(axis=1)
    # Per kind of response, which neurons count for each concept and side.
    members = np.zeros((2, detectors.choices.shape[1], len(places)))
    members[by_median.astype(int), neurons, place] = 1
    usable, sums = own.usable, np.zeros((2, len(own), 2 * table.shape[1]))

    def summed(subsets: SubsetStatistics, name: str, members: np.ndarray) -> np.ndarray:
        """A statistic, summed over the members and over the classes of each of the two sides."""
        array, sources = subsets.arrays[name].mT, np.broadcast_to(subsets.sources, usable.shape)
        found = np.zeros((2, len(usable), len(places)))
        step = max(1, _SUMS_AT_ONCE // found[0].size)
        for classes in (slice(at, at + step) for at in range(0, usable.shape[1], step)):
            totals = np.ascontiguousarray(array[:, classes]) @ members
            totals = totals[sources[:, classes], np.arange(totals.shape[1])]
            totals[~usable[:, classes]] = 0
            for total, side in zip(found, (its_side, other_side), strict=True):
                total += np.einsum("skp,kp->sp", totals, side[classes].astype(float))
        return found

    for total, subsets in zip(sums, (own, reference), strict=True):
        if by_median.any():
            total[:, places] += summed(subsets, "medians", members[1])[0]
        if not by_median.all():
            its, other = summed(subsets, centre, members[0])
            balance = ratio(1.0 * usable @ its_side, 1.0 * usable @ other_side)
            total[:, places] += np.nan_to_num(its - other * balance)
    return sums.reshape(2, len(own), -1, 2)


def slope_responses(detectors: DetectorSet, own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """`class_responses` for annotations, from `subset × neuron × concept` slopes on the concepts.

    For a concept that is true or false, a slope is the difference between the two sides' means. A
    concept that a subset has no slope for counts in neither sum.
    """
    neurons, _, concepts, sides = detectors.members()
    slopes = own[:, neurons, concepts]
    both = np.array([slopes, np.where(np.isnan(slopes), np.nan, reference[:, neurons, concepts])])
    sums = np.zeros((2, len(own), own.shape[2], 2))
    np.add.at(sums.T, (sides, concepts), (np.nan_to_num(both) * (1 - 2 * sides)).T)  # type: ignore[arg-type]
    return sums


def anps_of(own: np.ndarray, reference: np.ndarray, families: Families) -> dict[str, np.ndarray]:
    """Local and global ANPS, from the summed responses per `(..., concept, side)`."""
    local, overall = ratio(own, reference), ratio(families.totals(own), families.totals(reference))
    return {
        "anps": local.clip(0, 1),
        "anps_uncapped": local,
        "anps_global": overall.clip(0, 1),
        "anps_global_uncapped": overall,
    }
