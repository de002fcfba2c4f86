"""Scores: how strongly each neuron tells a concept's presence from its absence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from ncd.core import plugins
from ncd.core.checks import share
from ncd.core.errors import NcdError
from ncd.core.specs import describe

THRESHOLD = 0.25
# A variance below this share of the mean square is what rounding leaves of a constant.
_ROUNDING = 1e-13
Arrays = Mapping[str, np.ndarray]


class Score(Protocol):
    """The contract of the `ncd.scores` seam, for traits of classes.

    A score may also declare:

    - a method `many`, which scores many subsets of the samples in one call. Its arguments and
      result have a first axis more, of subsets, along which they broadcast. A class that a subset
      lacks is on neither side;
    - a method `summed(profile)`, if a concept with `m` of `k` classes present and the rest absent
      scores `values @ present / (m * (k - m)) ** power`. It returns those `neuron × class`
      values, which add up to 0 over the classes, and the power. It speeds up large tables;
    - `centre = "medians"`, if it compares the classes' medians, which ANPS then does too;
    - `uses_scale = False`, if the scale does not change it, so that results name none.
    """

    @property
    def reducers(self) -> Sequence[object]:
        """The reducers whose statistics it reads."""

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Return `neuron × concept` scores, positive where a neuron signals presence.

        `profile` has the statistics of some neurons, on the classes with enough samples.
        `present` and `absent` are `class × concept` matrices of 0 and 1. No column is empty.
        """


class Sums(NamedTuple):
    """Sums over the samples, from which a score of annotations follows.

    They broadcast to `(..., concept, unit)`. With `x` for what the score reads of a unit and `y`
    for the concept, both less the mean of their level where they are called centred:

    Attributes:
        products: The sum of centred `x * y`.
        expected: What centring took from that sum.
        unit_totals: The sum of `x`.
        unit_squares: The sum of centred `x * x`, which is 0 for a constant unit.
        concept_totals: The sum of `y`.
        concept_squares: The sum of centred `y * y`.
        pairs: The number of pairs of a present and an absent sample in one level.
        samples: The number of samples.
    """

    products: np.ndarray
    expected: np.ndarray
    unit_totals: np.ndarray
    unit_squares: np.ndarray
    concept_totals: np.ndarray
    concept_squares: np.ndarray
    pairs: np.ndarray
    samples: np.ndarray

    def of_concepts(self, concepts: np.ndarray) -> "Sums":
        """The sums of some of the concepts."""
        return Sums(*(each[:, concepts] if each.shape[1] > 1 else each for each in self))

    def spread_like(self, mean: np.ndarray, variance: np.ndarray) -> "Sums":
        """The sums if the concept had that mean and variance, and the units kept their response."""
        slopes, gain = self.products / self.concept_squares, variance * self.samples
        gain, totals = gain / self.concept_squares, mean * self.samples
        units = np.maximum(self.unit_totals + slopes * (totals - self.concept_totals), 0)
        before = self.unit_totals * self.concept_totals
        return self._replace(
            products=self.products * gain,
            expected=self.expected * units * totals / np.where(before, before, np.inf),
            unit_totals=units,
            unit_squares=self.unit_squares + slopes * self.products * (gain - 1),
            concept_totals=totals,
            concept_squares=self.concept_squares * gain,
            pairs=self.pairs * gain,
        )


class SampleScore(Protocol):
    """The contract of the `ncd.scores` seam, for annotations. One object may keep both.

    Attributes:
        reads: A unit's `"values"`; their `"ranks"`; or `"top"`, which is 1 for the share `top` of
            the samples where it is highest, and else 0. The last two need concepts from 0 to 1.
        signed: Whether a negative product counts, and gives the opposite score.
        threshold: The default threshold.
    """

    reads: Literal["values", "ranks", "top"]
    signed: bool
    threshold: float
    top: float

    def of_sums(self, sums: Sums) -> np.ndarray:
        """Return scores shaped like `sums.products`, which never fall as the products rise."""


@dataclass(frozen=True)
class MedianContrast:
    """The paper's Eq. 1: the mean median of the present classes, minus that of the absent."""

    reducers: ClassVar = ("median",)
    centre: ClassVar = "medians"

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score some neurons for some concepts."""
        return ((_shares(present) - _shares(absent)).mT @ profile["medians"].mT).mT

    many = __call__

    def summed(self, profile: Arrays) -> tuple[np.ndarray, float]:
        """See `Score`."""
        medians = profile["medians"]
        return medians.shape[1] * (medians - medians.mean(axis=1, keepdims=True)), 1


@dataclass(frozen=True)
class Auroc:
    """2·AUROC - 1 of present against absent samples. Ties count half.

    For a trait of classes, every class weighs the same. For annotations, every sample does.
    """

    reducers: ClassVar = ("dominance",)
    uses_scale: ClassVar = False
    reads: ClassVar = "ranks"
    signed: ClassVar = True
    threshold: ClassVar = THRESHOLD

    def of_sums(self, sums: Sums) -> np.ndarray:
        """Score annotations."""
        return np.clip(sums.products * (2 / sums.pairs), -1, 1)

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

    def many(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """See `Score`."""
        dominance, applies = profile["dominance"], present + absent
        if len(dominance) == len(present) == 1:
            return Auroc.__call__(self, {"dominance": dominance[0]}, present[0], absent[0])[None]
        totals, rows = [], dominance.reshape(len(dominance), -1, dominance.shape[-1]).mT
        starts = _runs_of(applies)[0]
        for start, own in zip(starts, np.split(present, starts[1:], axis=2), strict=True):
            others = (
                applies[None, ..., start] if len(dominance) == 1 else applies[:, None, :, start]
            )
            totals.append((others @ rows).reshape(-1, *dominance.shape[1:3]) @ own)
        return np.dstack(totals) / (present.sum(axis=1) * absent.sum(axis=1))[:, None]

    def summed(self, profile: Arrays) -> tuple[np.ndarray, float]:
        """See `Score`."""
        return profile["dominance"].sum(axis=2), 1


@dataclass(frozen=True)
class Pearson:
    """The correlation of activation and concept.

    For a trait of classes, every class weighs the same. For annotations, every sample does.
    """

    reducers: ClassVar = ("moments",)
    uses_scale: ClassVar = False
    reads: ClassVar = "values"
    signed: ClassVar = True
    threshold: ClassVar = THRESHOLD

    def of_sums(self, sums: Sums) -> np.ndarray:
        """Score annotations."""
        squares = np.where(sums.unit_squares > 0, sums.unit_squares, np.inf)
        return np.clip(sums.products * (squares**-0.5 * sums.concept_squares**-0.5), -1, 1)

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score some neurons for some concepts."""
        applies, means = present + absent, profile["means"].mT
        weights = _shares(applies)
        share = (present * weights).sum(axis=-2, keepdims=True)
        contrasts = weights * (present - share) / np.sqrt(share * (1 - share))
        # From the median of three classes, a nearly constant neuron's variance is accurate.
        first, middle, last = (means[..., [at], :] for at in (0, means.shape[-2] // 2, -1))
        steps = means - middle.clip(np.minimum(first, last), np.maximum(first, last))
        runs, owners = _runs_of(applies)
        weights = weights[..., runs].mT
        squares = weights @ (steps * steps + profile["variances"].mT)
        spread = squares - (weights @ steps) ** 2
        scale = 1 / np.sqrt(np.where(spread > _ROUNDING * squares, spread, np.inf))
        scores = contrasts.mT @ steps
        scores *= scale[..., owners, :] if len(runs) > 1 else scale
        return scores.clip(-1, 1, out=scores).mT

    many = __call__

    def summed(self, profile: Arrays) -> tuple[np.ndarray, float]:
        """See `Score`."""
        means = profile["means"] - profile["means"][:, :1]  # exactly 0 for a constant neuron
        means -= means.mean(axis=1, keepdims=True)
        variance = (profile["variances"] + means**2).mean(axis=1, keepdims=True)
        return means / np.sqrt(np.where(variance > 0, variance, np.inf)), 1 / 2


@dataclass(frozen=True)
class Iou:
    """Network Dissection's score: the intersection over union of a unit's top samples and a mask.

    Attributes:
        top: The share of the samples on which a unit counts as active.

    Example:
        >>> dark = [True] * 10 + [False] * 90
        >>> acts = ncd.from_arrays({"relu": [[each] for each in dark]}, groups={"dark": dark})
        >>> ncd.dissect(acts, ["dark"], method=ncd.Iou(top=0.1)).scores.round(2).item()
        1.0
    """

    top: float = 0.005
    uses_scale: ClassVar = False
    reads: ClassVar = "top"
    signed: ClassVar = False
    threshold: ClassVar = 0.04

    def __post_init__(self) -> None:
        share("top", self.top)

    def of_sums(self, sums: Sums) -> np.ndarray:
        """Score annotations."""
        either = sums.unit_totals + sums.concept_totals
        both = np.clip(sums.products + sums.expected, 0, either / 2)
        return both / (either - both)


def _shares(side: np.ndarray) -> np.ndarray:
    return side / side.sum(axis=-2, keepdims=True)


def _runs_of(applies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of concepts that apply to the same classes, as a family's do: starts, and each one's."""
    differs = (applies[..., 1:] != applies[..., :-1]).any(axis=tuple(range(applies.ndim - 1)))
    return np.flatnonzero(opens := np.r_[True, differs]), np.cumsum(opens) - 1


def scores_classes(method: object) -> bool:
    """Whether a score takes traits of classes, or else annotations alone."""
    found = plugins.resolve("scores", method)
    return hasattr(found, "reducers") or not hasattr(found, "of_sums")


def resolve_sample_score(method: object) -> SampleScore:
    """The score of annotations behind a name or an object."""
    found: SampleScore = plugins.resolve("scores", method)
    if not all(hasattr(found, name) for name in ("of_sums", "reads", "signed", "threshold")):
        raise NcdError(
            f"The score {describe(method)} does not take annotations, which have no classes to "
            "compare. Use 'pearson', 'auroc' or 'iou', or a plugin with `of_sums`, `reads`, "
            "`signed` and `threshold`."
        )
    return found


def resolve_score(method: object) -> Score:
    """The score behind a name or an object."""
    found: Score = plugins.resolve("scores", method)
    if not callable(found) or not hasattr(found, "reducers"):
        raise NcdError(f"A score is a name, or a callable with `reducers`, not {method!r}.")
    return found


def compares_medians(score: Score) -> bool:
    """Whether a score declares that it compares the classes' medians."""
    return getattr(score, "centre", "means") == "medians"
