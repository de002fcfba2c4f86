"""`GroupOverlap`: how much of a reference's detectors some groups keep, as Dice and ANPS."""

from dataclasses import replace

import numpy as np

from ncd.analysis.scorer import Piece
from ncd.analysis.study import Study
from ncd.stats.detectors import DetectorSet
from ncd.stats.overlap import Overlap, anps_of
from ncd.stats.scoring import SubsetStatistics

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


class GroupOverlap:
    """Adds up the measures of so many groups, a run of neurons at a time."""

    def __init__(self, study: Study, groups: int) -> None:
        self._study, self._families = study, study.rule.families
        self._overlap = Overlap.zeros((groups, len(study.found.layers)), self._families)
        self._responses = np.zeros((2, groups, len(self._families.concepts), 2))

    def add(self, piece: Piece, reference: SubsetStatistics) -> DetectorSet:
        """Set a piece of the groups beside a reference, whose detectors there are returned."""
        scorer, detect = self._study.scorer, self._study.rule.detect
        layer, neurons, groups = piece
        reference = reference.of_neurons(neurons)
        detectors = detect(scores := scorer.scores(reference), layer)[0]
        reference = replace(reference, scores=scores)
        self._responses += scorer.responses(detectors, groups, reference)
        order = np.lexsort(groups.usable.T)  # those with the same classes are quicker together
        for run in piece.runs(scorer.concepts):
            some = groups.some(order[run])
            own, expected = scorer.scores(some), scorer.matched_scores(reference, some)
            overlap = Overlap.of(detect(own, layer), detect(expected, layer))
            self._overlap.add((order[run], layer), overlap)
        return detectors

    def measures(self) -> dict[str, np.ndarray]:
        """The finished measures, laid out as `DIMS` says."""
        found = self._study.found
        live = ~found.profile["dead"].values
        pool = np.array([[live[run].sum()] for run in found.layers.values()])
        own, theirs = self._responses
        return self._overlap.measures(self._families, pool) | anps_of(own, theirs, self._families)
