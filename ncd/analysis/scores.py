"""Scores: how strongly each neuron tells a concept's present classes from its absent ones."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Protocol

import numpy as np
import xarray as xr

from ncd.concepts import Concepts, as_concepts
from ncd.core import plugins
from ncd.core.errors import NcdError, listing
from ncd.core.names import unmatched
from ncd.core.specs import describe
from ncd.reduce.profile import CLASS_DIMS

Arrays = Mapping[str, np.ndarray]


class Score(Protocol):
    """The contract of the `ncd.scores` seam.

    A score may also have a method `many`, with the same arguments and result, that is faster
    for the thousands of columns of a permutation test.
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

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score."""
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

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score."""
        dominance = profile["dominance"]
        total = np.zeros((len(dominance), present.shape[1]))
        for label in np.flatnonzero(present.any(axis=1)):
            total += dominance[:, label] @ (absent * present[label])
        return total / (present.sum(axis=0) * absent.sum(axis=0))


@dataclass(frozen=True)
class Pearson:
    """The correlation of activation and concept, with every class weighing the same."""

    reducers: ClassVar = ("moments",)

    def __call__(self, profile: Arrays, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Score."""
        weights = (present + absent) / (present + absent).sum(axis=0)
        share = (present * weights).sum(axis=0)
        # Centring first keeps the variance of a nearly constant neuron accurate.
        means = profile["means"] - np.median(profile["means"], axis=1, keepdims=True)
        covariance = means @ (weights * (present - share))
        squares = (profile["variances"] + means**2) @ weights
        variance = squares - (means @ weights) ** 2
        variance[variance <= 1e-13 * squares] = np.inf
        return np.clip(covariance / np.sqrt(variance * share * (1 - share)), -1, 1)


class OnClasses(Mapping[str, np.ndarray]):
    """Statistics narrowed to some classes, each when it is first read."""

    def __init__(self, arrays: Arrays, dims: Mapping[str, Sequence[Any]], classes: np.ndarray):
        self._arrays, self._dims, self._classes = arrays, dims, classes
        self._narrowed: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._narrowed:
            array = self._arrays[name]
            for axis, dim in enumerate(self._dims[name]):
                if dim in CLASS_DIMS:
                    array = array[(slice(None),) * axis + (self._classes,)]
            self._narrowed[name] = array
        return self._narrowed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Scoring:
    """A score, and a concept table lined up with a profile's classes.

    Concepts and classes are taken in sorted order, so that a table's own order changes nothing.

    Attributes:
        membership: `label × concept`, as 1, 0 or NaN.
        families: For each family, its run of concepts.
        usable: The classes that have enough samples.
    """

    def __init__(self, profile: xr.Dataset, concepts: Concepts, method: Any) -> None:
        kept = {"counts": ("label",), "dead": ("neuron",)}
        if not isinstance(profile, xr.Dataset) or any(
            name not in profile or profile[name].dims != dims for name, dims in kept.items()
        ):
            raise NcdError(
                "Scores are computed from the Dataset that ncd.profile returns. To narrow it, "
                "use isel or sel with lists, which keep its dimensions."
            )
        if "other_label" in profile.dims and not np.array_equal(
            profile["other_label"], profile["label"]
        ):
            profile = profile.sel(other_label=profile["label"].values)
        profile = profile.transpose("neuron", *CLASS_DIMS, ..., missing_dims="ignore")
        self.method_name, self.method = describe(method), resolve_score(method)
        labels = [str(label) for label in profile["label"].values]
        self.membership, self.names, self.family_of = lined_up(concepts, labels)
        sizes = Counter(self.family_of)
        self.families = {
            family: slice(stop - size, stop)
            for (family, size), stop in zip(sizes.items(), accumulate(sizes.values()), strict=True)
        }
        self.min_count: int = profile.attrs.get("min_count", 1)
        self.usable: np.ndarray = profile["counts"].values >= self.min_count
        self.dims = {str(name): variable.dims for name, variable in profile.data_vars.items()}
        self.arrays = {name: profile[name].values for name in self.dims}
        self._by_name = np.argsort(labels)
        self._sides: dict[bytes, tuple[np.ndarray, ...]] = {}

    def of_neurons(self, neurons: slice) -> dict[str, np.ndarray]:
        """The profile's statistics for a run of neurons."""
        return {
            name: array[neurons] if "neuron" in self.dims[name] else array
            for name, array in self.arrays.items()
        }

    def sides(self, usable: np.ndarray, columns: slice = slice(None)) -> tuple[np.ndarray, ...]:
        """The classes in play, the concepts with a class on both sides, and those sides."""
        cells = self.membership[:, columns]
        classes = self._by_name[(usable & ~np.isnan(cells).all(axis=1))[self._by_name]]
        present, absent = cells[classes] == 1, cells[classes] == 0
        scored = np.flatnonzero(present.any(axis=0) & absent.any(axis=0))
        return classes, scored, present[:, scored].astype(float), absent[:, scored].astype(float)

    def scores(self, statistics: Arrays, usable: np.ndarray) -> np.ndarray:
        """`concept × neuron` scores on the `usable` classes; NaN where a side has none."""
        if (key := usable.tobytes()) not in self._sides:
            self._sides = {key: self.sides(usable)}
        classes, scored, present, absent = self._sides[key]
        dead = statistics["dead"]
        result = np.full((len(self.names), len(dead)), np.nan)
        if len(scored):
            narrowed = OnClasses(statistics, self.dims, classes)
            result[scored] = values = self.checked(self.method, narrowed, present, absent)
            if not np.isfinite(values).all():
                raise NcdError(
                    f"The score {self.method_name} gives NaN or infinity. A score and the "
                    "statistics that it reads must be finite for every class with enough samples."
                )
        return result

    def checked(
        self, call: Any, profile: Arrays, present: np.ndarray, absent: np.ndarray
    ) -> np.ndarray:
        """Call the score. Return `concept × neuron`, with 0 for dead neurons."""
        try:
            values = np.ascontiguousarray(np.transpose(call(profile, present, absent)), float)
        except KeyError as error:
            raise NcdError(
                f"The score {self.method_name} reads {error}, which this profile lacks. "
                f"Profile with reducers={list(self.method.reducers)}, or use ncd.dissect."
            ) from error
        dead = profile["dead"]
        if values.shape != (present.shape[1], len(dead)):
            raise NcdError(f"The score {self.method_name} must return a neuron × concept array.")
        if dead.any():
            values[:, dead] = 0
        return values


def resolve_score(method: Any) -> Any:
    """The score behind a name or an object."""
    found = plugins.resolve("scores", method)
    if not callable(found) or not hasattr(found, "reducers"):
        raise NcdError(f"A score is a name, or a callable with `reducers`, not {method!r}.")
    return found


def lined_up(concepts: Concepts, labels: Sequence[str]) -> tuple[np.ndarray, list[str], list[str]]:
    """The table's cells for the data's classes, with its concepts' names and families, sorted."""
    missing, _ = unmatched(labels, concepts.classes, ("the data", "the concept table"))
    if len(missing) == len(labels):
        raise NcdError(
            f"No class of the data ({listing(labels, 5)}) is in the concept table "
            f"({listing(concepts.classes, 5)}). If the labels are integers, pass their names as "
            "`classes` when you record, or rename them with `relabel`."
        )
    order = sorted(
        range(len(concepts.names)), key=lambda i: (concepts.families[i], concepts.names[i])
    )
    rows = {name: row for row, name in enumerate(concepts.classes)}
    cells = np.vstack([concepts.matrix[:, order], np.full(len(order), np.nan)])
    names, families = ([each[i] for i in order] for each in (concepts.names, concepts.families))
    return cells[[rows.get(label, -1) for label in labels]], names, families


def score(profile: xr.Dataset, concepts: Any, method: Any = "median_contrast") -> xr.DataArray:
    """Score every neuron for every concept.

    Args:
        profile: From `ncd.profile`, with the reducers that `method` needs.
        concepts: `Concepts`, or what it can be read from: a file, a DataFrame, a plugin's name.
        method: `"median_contrast"` (the paper's Eq. 1), `"auroc"`, `"pearson"`, or a plugin.

    Returns:
        `(neuron, concept)`, with concepts by full name and a `family` coordinate. A score is NaN
        if one side of the concept has no class with enough samples.
    """
    return score_array(profile, Scoring(profile, as_concepts(concepts), method))


def score_array(profile: xr.Dataset, scoring: Scoring) -> xr.DataArray:
    """A profile's scores, labelled."""
    coordinates = {
        "layer": profile["layer"].variable,
        "unit": profile["unit"].variable,
        "concept": np.array(scoring.names, object),
        "family": ("concept", np.array(scoring.family_of, object)),
    }
    values = scoring.scores(scoring.arrays, scoring.usable).T
    attributes = {"method": scoring.method_name}
    return xr.DataArray(values, coordinates, ("neuron", "concept"), "score", attributes)
