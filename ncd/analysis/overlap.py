"""Adds up, a slab of neurons at a time, what Dice and ANPS are computed from."""

from collections.abc import Mapping

import numpy as np

from ncd.analysis.detectors import chance_dice, choices, dice_of, ratio
from ncd.analysis.parts import Parts
from ncd.reduce.engine import Slab

SIGNS = (1, -1)
PER_LAYER = ("group", "layer", "family")
DIMS = {
    "dice": PER_LAYER,
    "concept_dice": PER_LAYER,
    "dice_chance": PER_LAYER,
    "concept_dice_chance": PER_LAYER,
    "detectors": PER_LAYER,
    "reference_detectors": PER_LAYER,
    "anps": ("group", "concept", "sign"),
    "anps_uncapped": ("group", "concept", "sign"),
    "anps_global": ("group", "family"),
    "anps_global_uncapped": ("group", "family"),
}


class Overlap:
    """Compares the parts `groups` of a pass with a reference, each on its `usable` classes."""

    def __init__(self, parts: Parts, counts: np.ndarray, groups: slice, usable: np.ndarray) -> None:
        self.parts, self.counts, self.groups = parts, counts, groups
        self.usable = usable
        scoring, size = parts.scoring, len(self.usable)
        self._layer_index = {layer: index for index, layer in enumerate(parts.found.layers)}
        self._alike: dict[bytes, list[int]] = {}
        for group, classes in enumerate(self.usable):
            self._alike.setdefault(classes.tobytes(), []).append(group)
        # Concept c's presence is column 2c, and its absence column 2c + 1.
        sides = np.stack([scoring.membership == 1, scoring.membership == 0], axis=-1)
        self._sides = sides.reshape(len(sides), -1)
        self._shared = np.zeros((2, size, len(self._layer_index), len(scoring.families)), int)
        self._sizes = np.zeros((2, size, len(self._layer_index), self._sides.shape[1]), int)
        self._sums = np.zeros((2, size, self._sides.shape[1]))

    def add(self, slab: Slab, reference: Mapping[str, np.ndarray]) -> None:
        """Count one slab, given the reference's statistics for its neurons."""
        from ncd.reduce.kernels.choice import count_overlap

        scoring, layer = self.parts.scoring, self._layer_index[slab.layer]
        families, thresholds = scoring.families.values(), self.parts.thresholds[slab.layer]
        firsts = np.array([family.start for family in families])
        for groups in self._alike.values():
            usable = self.usable[groups[0]]
            # The reference is scored again on the classes that these groups have.
            expected = choices(scoring.scores(reference, usable), families, thresholds)
            for group in groups:
                own = self.parts.statistics(slab, self.groups.start + group, self.counts)
                chosen = choices(scoring.scores(own, usable), families, thresholds)
                count_overlap(
                    chosen,
                    expected,
                    firsts,
                    self._shared[:, group, layer],
                    self._sizes[:, group, layer],
                )

        # ANPS keeps the detectors that the reference has on all its classes.
        whole = choices(scoring.scores(reference, scoring.usable), families, thresholds)
        family, unit = np.nonzero(whole)
        signed = whole[family, unit]
        members = np.zeros((whole.shape[1], self._sides.shape[1]))
        members[unit, 2 * (firsts[family] + np.abs(signed) - 1) + (signed < 0)] = 1
        medians = slab.statistics["medians"][self.groups], reference["medians"][None]
        for total, values in zip(self._sums, medians, strict=True):
            per_class = np.nan_to_num(values.swapaxes(1, 2) @ members) * self._sides
            total += (self.usable[:, None].astype(float) @ per_class)[:, 0]

    def measures(self) -> dict[str, np.ndarray]:
        """The finished measures, laid out as `DIMS` says."""
        found = self.parts.found
        starts = [2 * family.start for family in self.parts.scoring.families.values()]
        live = [(~self.parts.scoring.arrays["dead"][run]).sum() for run in found.layers.values()]
        pool = np.array(live)[:, None]
        own, theirs = np.add.reduceat(self._sizes, starts, axis=-1)
        alike = np.add.reduceat(self._sizes[0] * self._sizes[1], starts, axis=-1)
        local = ratio(*self._sums).reshape(len(own), -1, len(SIGNS))
        overall = ratio(*np.add.reduceat(self._sums, starts, axis=-1))
        return {
            "dice": dice_of(self._shared[0], own, theirs),
            "concept_dice": dice_of(self._shared[1], own, theirs),
            "dice_chance": chance_dice(own, theirs, pool),
            "concept_dice_chance": dice_of(ratio(alike, pool), own, theirs),
            "detectors": own,
            "reference_detectors": theirs,
            "anps": np.minimum(local, 1),
            "anps_uncapped": local,
            "anps_global": np.minimum(overall, 1),
            "anps_global_uncapped": overall,
        }
