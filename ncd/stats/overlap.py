"""How much of a reference's detectors other data keep: Dice (the paper's Eq. 2) and ANPS."""

from typing import Any, NamedTuple

import numpy as np

from ncd.stats.detectors import DetectorSet, Families
from ncd.stats.stack import Arrays, Stack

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


class Response:
    """Measures how strongly a reference's detectors respond. ANPS is a ratio of two such sums.

    A neuron that never goes below 0 responds by its medians on its side of the concept, as in
    DSIT. For any other neuron 0 is no floor, so it responds by its contrast between the sides.
    So does one that fires too seldom to have any median above 0.
    """

    def __init__(
        self, detectors: DetectorSet, cells: np.ndarray, reference: Arrays, centre: str
    ) -> None:
        neurons, _, concepts, sides = detectors.members()
        self._concepts, self._reference = cells.shape[1], Stack.single(reference)
        self._places, place = np.unique(2 * concepts + sides, return_inverse=True)
        concepts, sides = np.divmod(self._places, 2)
        self._own, self._other = (cells[:, concepts] == side for side in (1 - sides, sides))
        if (by_level := reference["low"][neurons] == 0).any():  # else there may be no medians
            by_level &= (self._own.T[place] & (reference["medians"][neurons] > 0)).any(axis=1)
        # Per kind of response, which neurons count for each concept and side.
        members = np.zeros((2, len(reference["low"]), len(self._places)))
        members[by_level.astype(int), neurons, place] = 1
        (self._by_contrast, self._by_level), self._centre = members, centre

    def sums(self, stack: Stack, usable: np.ndarray) -> np.ndarray:
        """The response in each subset, and the reference's, on the subset's `usable` classes.

        Returns `(own, reference) × subset × concept × side`.
        """
        sums = np.zeros((2, len(stack), 2 * self._concepts))
        for total, each in zip(sums, (stack, self._reference), strict=True):
            if self._by_level.any():
                total[:, self._places] += self._sides(each, "medians", self._by_level, usable)[0]
            if self._by_contrast.any():
                own, other = self._sides(each, self._centre, self._by_contrast, usable)
                balance = ratio(*(1.0 * usable @ side for side in (self._own, self._other)))
                total[:, self._places] += np.nan_to_num(own - other * balance)
        return sums.reshape(2, len(stack), -1, 2)

    def _sides(self, stack: Stack, name: str, members: np.ndarray, usable: np.ndarray) -> Any:
        """A statistic, summed over the members and over the classes of their own and other side."""
        array, parts = stack.arrays[name].mT, np.broadcast_to(stack.parts, usable.shape)
        sums = np.zeros((2, len(usable), members.shape[1]))
        step = max(1, _SUMS_AT_ONCE // sums[0].size)
        for classes in (slice(at, at + step) for at in range(0, usable.shape[1], step)):
            totals = np.ascontiguousarray(array[:, classes]) @ members
            totals = totals[parts[:, classes], np.arange(totals.shape[1])]
            totals[~usable[:, classes]] = 0
            for total, side in zip(sums, (self._own, self._other), strict=True):
                total += np.einsum("skp,kp->sp", totals, side[classes].astype(float))
        return sums


class Slopes:
    """The `Response` to annotations: a detector's slope on its concept, which for a concept that is
    true or false is the difference between the means of the two sides."""

    def __init__(self, detectors: DetectorSet, reference: Arrays) -> None:
        self._neurons, _, self._concepts, self._sides = detectors.members()
        self._reference = reference

    def sums(self, stack: Stack, usable: np.ndarray) -> np.ndarray:
        """See `Response`. A concept that a subset has no slope for counts in neither sum."""
        pairs = self._neurons, self._concepts
        own = stack.arrays["contrasts"][stack.parts, *pairs]
        both = np.array([own, np.where(np.isnan(own), np.nan, self._reference["contrasts"][pairs])])
        sums = np.zeros((2, len(stack), self._reference["contrasts"].shape[1], 2))
        signed = np.nan_to_num(both) * (1 - 2 * self._sides)
        np.add.at(sums.T, (self._sides, self._concepts), signed.T)  # type: ignore[arg-type]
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
