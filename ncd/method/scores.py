"""Scores: how strongly each neuron tells a concept's present classes from its absent ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from ncd.core import plugins
from ncd.core.errors import NcdError

Arrays = Mapping[str, np.ndarray]


class Score(Protocol):
    """The contract of the `ncd.scores` seam.

    A score may also declare:

    - a method `many`, with the same arguments and result, that is faster for the thousands of
      columns of a permutation test;
    - `centre = "medians"`, if it compares the classes' medians, which ANPS then does too;
    - `uses_scale = False`, if the scale does not change it, so that results name none.
    """

    @property
    def reducers(self) -> Sequence[Any]:
        """The reducers whose statistics it reads."""

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Return `neuron × concept` scores, positive where a neuron signals presence.

        `profile` has the statistics of some neurons, on the classes with enough samples.
        `present` and `absent` are `class × concept` matrices of 0 and 1. No column is empty.
        """


@dataclass(frozen=True)
class MedianContrast:
    """The paper's Eq. 1: the mean median of the present classes, minus that of the absent."""

    reducers: ClassVar = ("median",)
    centre: ClassVar = "medians"

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score some neurons for some concepts."""
        medians = profile["medians"]
        return medians @ present / present.sum(axis=0) - medians @ absent / absent.sum(axis=0)

    def many(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """The same as one product, laid out as the permutation test reads it."""
        weights = present / present.sum(axis=0) - absent / absent.sum(axis=0)
        return (weights.T @ profile["medians"].T).T


@dataclass(frozen=True)
class Auroc:
    """2·AUROC - 1 of present against absent samples. Classes weigh the same; ties count half."""

    reducers: ClassVar = ("dominance",)
    uses_scale: ClassVar = False

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score some neurons for some concepts."""
        dominance = profile["dominance"]
        if (present + absent).all():
            # Pairs within one side cancel, so each class's sum over all the others is enough.
            total = dominance.sum(axis=2) @ present
        else:
            step = max(1, 2**20 // present.size)
            pieces = np.split(dominance, range(step, len(dominance), step))
            total = np.vstack([np.einsum("nkc,kc->nc", each @ absent, present) for each in pieces])
        return total / (present.sum(axis=0) * absent.sum(axis=0))


@dataclass(frozen=True)
class Pearson:
    """The correlation of activation and concept, with every class weighing the same."""

    reducers: ClassVar = ("moments",)
    uses_scale: ClassVar = False

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score some neurons for some concepts."""
        weights = (present + absent) / (present + absent).sum(axis=0)
        share = (present * weights).sum(axis=0)
        # Centring first keeps the variance of a nearly constant neuron accurate.
        means = profile["means"] - np.median(profile["means"], axis=1, keepdims=True)
        covariance = means @ (weights * (present - share))
        squares = (profile["variances"] + means**2) @ weights
        variance = squares - (means @ weights) ** 2
        variance[variance <= 1e-13 * squares] = np.inf
        return np.clip(covariance / np.sqrt(variance * share * (1 - share)), -1, 1)


def resolve_score(method: Any) -> Score:
    """The score behind a name or an object."""
    found: Score = plugins.resolve("scores", method)
    if not callable(found) or not hasattr(found, "reducers"):
        raise NcdError(f"A score is a name, or a callable with `reducers`, not {method!r}.")
    return found


def compares_medians(score: Score) -> bool:
    """Whether a score declares that it compares the classes' medians."""
    return getattr(score, "centre", "means") == "medians"
