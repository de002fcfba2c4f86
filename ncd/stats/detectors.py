"""The rule that turns scores into detectors, and the set that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ncd.stats.constants import TIE


class Families(NamedTuple):
    """Concepts in the order of their families. A neuron keeps one concept in each family.

    Attributes:
        concepts: The concepts' full names.
        runs: For each family, its run of `concepts`.
    """

    concepts: list[str]
    runs: dict[str, slice]

    @classmethod
    def sorting(cls, names: Sequence[str], families: Sequence[str]) -> tuple["Families", list[int]]:
        """Sort concepts by family and name. Also returns where each one came from."""
        order = sorted(range(len(names)), key=lambda index: (families[index], names[index]))
        runs, start = {}, 0
        for family, own in groupby(order, key=families.__getitem__):
            runs[family] = slice(start, start := start + len(list(own)))
        return cls([names[index] for index in order], runs), order

    @property
    def numbers(self) -> np.ndarray:
        """Each concept's family, as a number."""
        sizes = [run.stop - run.start for run in self.runs.values()]
        return np.arange(len(sizes)).repeat(sizes)

    @property
    def of_concepts(self) -> np.ndarray:
        """Each concept's family."""
        return np.array(list(self.runs), object)[self.numbers]

    def totals(self, per_side: np.ndarray) -> np.ndarray:
        """Sum `(..., concept, side)` to `(..., family)`."""
        starts = [run.start for run in self.runs.values()]
        return np.add.reduceat(per_side.sum(axis=-1), starts, axis=-1)


@dataclass(frozen=True)
class DetectorSet:
    """What some neurons detect. Several sets can be stacked along leading axes.

    Attributes:
        choices: `(..., family, neuron)`: -1 for nothing, else `2 * concept + side`. Side 0 is the
            concept's presence, and side 1 its absence.
    """

    choices: np.ndarray
    families: Families

    def __getitem__(self, index: int) -> "DetectorSet":
        return DetectorSet(self.choices[index], self.families)

    def of_neurons(self, neurons: slice) -> "DetectorSet":
        """The part of the set in a run of neurons."""
        return DetectorSet(self.choices[..., neurons], self.families)

    def members(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The neuron, family, concept and side of each detector of one set, in that order."""
        neuron, family = np.nonzero(self.choices.T >= 0)
        return neuron, family, *np.divmod(self.choices[family, neuron], 2)

    def counts(self) -> np.ndarray:
        """The number of detectors per `(..., concept, side)`."""
        stacked, kinds = self.choices.shape[:-2], 2 * len(self.families.concepts) + 1
        sets = np.arange(np.prod(stacked, dtype=int)).reshape(*stacked, 1, 1)
        counts = np.bincount(
            (self.choices + (sets * kinds + 1)).ravel(), minlength=sets.size * kinds
        )
        return counts.reshape(*stacked, kinds)[..., 1:].reshape(*stacked, -1, 2)


@dataclass(frozen=True)
class Rule:
    """A neuron detects its top concept in each family, if `abs(score)` exceeds the threshold.

    Attributes:
        thresholds: One per layer and family.
    """

    families: Families
    thresholds: np.ndarray

    def detect(self, scores: np.ndarray, layer: int | np.ndarray) -> DetectorSet:
        """Apply the rule to `(..., concept, neuron)` scores, in one layer or in one per neuron."""
        stacked = np.require(scores.reshape(-1, *scores.shape[-2:]), float, ["C", "W"])
        choices = np.empty((len(stacked), len(self.families.runs), scores.shape[-1]), np.int32)
        for family, run in enumerate(self.families.runs.values()):
            top, best = _top_choices(stacked, run)
            choices[:, family] = (top + 1) * (best > self.thresholds[layer, family]) - 1
        return DetectorSet(choices.reshape(*scores.shape[:-2], *choices.shape[1:]), self.families)


def runner_up_scores(scores: np.ndarray) -> np.ndarray:
    """For `concept × neuron` scores, the size that each must pass to be its neuron's top one."""
    ((top,), (best,)), neurons = top_scores(scores[None]), np.arange(scores.shape[1])
    others = np.abs(scores)
    others[top, neurons] = 0
    sizes = np.tile(best + 2 * TIE, (len(scores), 1))
    sizes[top, neurons] = others.max(axis=0) - 3 * TIE
    return sizes


def top_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `draw × concept × neuron` scores of one family, each neuron's top concept and its size.

    Ties go to the first concept. A size passes a threshold only by more than rounding.
    """
    top, best = _top_choices(np.require(scores, float, ["C", "W"]), slice(0, scores.shape[1]))
    return np.right_shift(top, 1, out=top), best


def _top_choices(scores: np.ndarray, run: slice) -> tuple[np.ndarray, np.ndarray]:
    from ncd.stats.kernels import top_choices

    best = np.empty((len(scores), scores.shape[2]))
    top = np.empty(best.shape, np.int32)
    top_choices(scores, run.start, run.stop, top, best)
    return top, best
