"""Adds up, a run of neurons at a time, how much of a reference's detectors some groups keep."""

from typing import NamedTuple

import numpy as np

from ncd.analysis.reference import Reference
from ncd.analysis.subsets import Piece, subsets_at_once
from ncd.stats.detectors import DetectorSet
from ncd.stats.overlap import Overlap, anps_of
from ncd.stats.stack import Arrays

_PER_LAYER = ("group", "layer", "family")
_PER_CONCEPT, _PER_FAMILY = ("group", "concept", "sign"), ("group", "family")
# The main measures come first, as xarray prints only the first and the last few.
MAIN = {
    "dice": _PER_LAYER,
    "concept_dice": _PER_LAYER,
    "anps": _PER_CONCEPT,
    "anps_global": _PER_FAMILY,
}
DIMS = {
    **MAIN,
    **dict.fromkeys(["dice_chance", "concept_dice_chance"], _PER_LAYER),
    **dict.fromkeys(["detectors", "reference_detectors"], _PER_LAYER),
    "anps_uncapped": _PER_CONCEPT,
    "anps_global_uncapped": _PER_FAMILY,
}


class Counted(NamedTuple):
    """What some groups keep of a run of neurons."""

    layer: int
    overlap: Overlap
    responses: np.ndarray


def count_kept(
    reference: Reference,
    piece: Piece,
    usable: np.ndarray,
    theirs: Arrays,
    whole: DetectorSet,
    classes: np.ndarray,
    overlap: Overlap | None = None,
) -> Counted:
    """Count a piece that has some groups' statistics, each on its `usable` classes.

    `theirs` are the reference's statistics, and `whole` its detectors on all its `classes`. The
    `overlap` may have been counted already.
    """
    responses = reference.response(whole, theirs).sums(piece.statistics, usable)
    if overlap is not None:
        return Counted(piece.layer, overlap, responses)
    families, by_classes = reference.rule.families, np.lexsort(usable.T)
    overlap = Overlap.zeros((len(usable),), families)
    step = subsets_at_once(len(families.concepts), piece.neurons)
    for first in range(0, len(usable), step):
        own = usable[groups := by_classes[first : first + step]]
        scores, same = reference.scores(piece.statistics.some(groups), own), (own == classes).all()
        expected = reference.expected(theirs, whole if same else None, scores, own, piece.layer)
        overlap.add(groups, Overlap.of(reference.rule.detect(scores, piece.layer), expected))
    return Counted(piece.layer, overlap, responses)


class Kept:
    """Dice and ANPS of so many groups."""

    def __init__(self, reference: Reference, groups: int) -> None:
        self._reference, self._families = reference, reference.rule.families
        self._overlap = Overlap.zeros((groups, len(reference.found.layers)), self._families)
        self._responses = np.zeros((2, groups, len(self._families.concepts), 2))

    def add(self, counted: Counted) -> None:
        """Take in a run of neurons."""
        self._overlap.add(np.s_[:, counted.layer], counted.overlap)
        self._responses += counted.responses

    def measures(self) -> dict[str, np.ndarray]:
        """The finished measures, laid out as `DIMS` says."""
        found = self._reference.found
        live = ~found.profile["dead"].values
        pool = np.array([[live[run].sum()] for run in found.layers.values()])
        own, theirs = self._responses
        return self._overlap.measures(self._families, pool) | anps_of(own, theirs, self._families)
