"""Adds up, a run of neurons at a time, how much of a reference's detectors some groups keep."""

import numpy as np

from ncd.analysis.reference import Reference
from ncd.analysis.subsets import Piece
from ncd.method.detectors import DetectorSet
from ncd.method.overlap import Overlap, anps_of
from ncd.method.scores import Arrays
from ncd.method.scoring import SCORES_AT_ONCE

_PER_LAYER = ("group", "layer", "family")
DIMS = {
    **dict.fromkeys(["dice", "concept_dice", "dice_chance", "concept_dice_chance"], _PER_LAYER),
    **dict.fromkeys(["detectors", "reference_detectors"], _PER_LAYER),
    **dict.fromkeys(["anps", "anps_uncapped"], ("group", "concept", "sign")),
    **dict.fromkeys(["anps_global", "anps_global_uncapped"], ("group", "family")),
}


class Kept:
    """Dice and ANPS of some groups, each on its own `usable` classes (`group × class`)."""

    def __init__(self, reference: Reference, usable: np.ndarray) -> None:
        self._reference, self._usable = reference, usable
        self._families, layers = reference.rule.families, len(reference.found.layers)
        self._overlap = Overlap.zeros((len(usable), layers), self._families)
        self._responses = np.zeros((2, len(usable), len(self._families.concepts), 2))
        self._alike: dict[bytes, list[int]] = {}
        for group, classes in enumerate(usable):
            self._alike.setdefault(classes.tobytes(), []).append(group)

    def add(self, piece: Piece, theirs: Arrays, whole: DetectorSet, classes: np.ndarray) -> None:
        """Count a piece that has the groups' statistics.

        `theirs` are the reference's statistics, and `whole` its detectors on all its `classes`.
        """
        reference = self._reference
        response = reference.response(whole, theirs)
        step = max(1, SCORES_AT_ONCE // (len(self._families.concepts) * whole.choices.shape[-1]))
        for groups in (
            g[i : i + step] for g in self._alike.values() for i in range(0, len(g), step)
        ):
            usable, own = self._usable[groups[0]], [piece.statistics[group] for group in groups]
            scores, same = reference.scores(own, usable), (usable == classes).all()
            expected = reference.expected(
                theirs, whole if same else None, scores, usable, piece.layer
            )
            overlap = Overlap.of(reference.rule.detect(scores, piece.layer), expected)
            self._overlap.add((groups, piece.layer), overlap)
            self._responses[:, groups] += response.sums(own, usable)

    def measures(self) -> dict[str, np.ndarray]:
        """The finished measures, laid out as `DIMS` says."""
        found = self._reference.found
        live = ~found.profile["dead"].values
        pool = np.array([[live[run].sum()] for run in found.layers.values()])
        own, theirs = self._responses
        return self._overlap.measures(self._families, pool) | anps_of(own, theirs, self._families)
