"""Targets: concepts lined up with the data, as `Traits` by class or `Annotated` by sample."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.concepts import Concepts
from ncd.concepts.columns import Concept, number_concepts
from ncd.concepts.grid import two_sided
from ncd.concepts.matrices import from_matrix, gathered
from ncd.stats.detectors import Families
from ncd.stats.fixed import FixedEffects, renumbered

_ENTRIES_AT_ONCE = 2**21
# A column with more entries than one row in so many is handled as a plain array.
_SPARSE = 16


class Traits(NamedTuple):
    """A concept table lined up with some classes. Concepts are sorted by family and name.

    Attributes:
        table: `class × concept`, as 1, 0 or NaN.
    """

    classes: list[str]
    table: np.ndarray
    families: Families

    @classmethod
    def of(cls, concepts: Concepts, classes: Iterable[object]) -> "Traits":
        """Line a table up. Its own order of rows and columns changes nothing."""
        labels = list(map(str, classes))
        families, order = Families.sorting(concepts.names, concepts.families)
        return cls(labels, concepts._for_classes(labels).take(order, axis=1), families)

    def in_play(
        self, usable: np.ndarray, concepts: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The usable classes to which some concepts apply, by name; and those with both sides."""
        cells = self.table[:, concepts]
        classes = np.flatnonzero(usable & ~np.isnan(cells).all(axis=1))
        classes = np.array(sorted(classes.tolist(), key=self.classes.__getitem__), int)
        return classes, np.flatnonzero(two_sided(cells[classes]))


class Totals(NamedTuple):
    """For each column and group of rows with entries: their number, sum and sum of squares."""

    columns: np.ndarray
    groups: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, weights: sparse.csc_array, groups: np.ndarray) -> "Totals":
        """Total a matrix whose rows have `groups`, numbered from 0."""
        from ncd.stats.kernels import column_totals

        size, groups = int(groups.max(initial=0)) + 1, groups.astype(np.int32, copy=False)
        found = column_totals(*arrays_of(weights), groups, size).T
        return cls(*found[:2].astype(int), *found[2:])


def arrays_of(weights: sparse.csc_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sparse matrix as the kernels take it: its columns' starts, its rows and its values."""
    rows = weights.indices.astype(np.int32, copy=False)
    return weights.indptr.astype(np.int64), rows, weights.data


class Annotated:
    """Annotations lined up with some samples. Concepts are sorted by family and name.

    A concept's weights are `(value - shift) / scale`. The shift is a common value, so a concept
    that nearly all samples have is as sparse as a rare one, and a large offset costs no precision.

    Attributes:
        values: `sample × concept`, with the concepts in the order in which they were given.
        columns: Each concept's column there.
        levels: Each sample's level of `within`, numbered from 0.
        adjustment: If `within` has `covariates`, the fit on those and the levels.
        kept: Per concept, the share of its variance in the levels that those covariates leave.
        family_of: Each concept's family, as a number.
        sizes: Per concept, about how many weights are not 0.
        are_shares: Per concept, whether all its values lie between 0 and 1.
    """

    def __init__(
        self,
        concepts: Sequence[Concept],
        values: sparse.csc_array,
        levels: np.ndarray,
        covariates: Sequence[np.ndarray] = (),
    ) -> None:
        names, families = [each.name for each in concepts], [each.family for each in concepts]
        self.families, order = Families.sorting(names, families)
        self.family_of, self.levels = self.families.numbers, levels.astype(np.int32)
        self.concepts = [concepts[index] for index in order]
        self.samples, self.values, self.columns = values.shape[0], values, np.array(order)
        self.shifts, self.scales = np.zeros(len(order)), np.ones(len(order))
        self.sizes, self.are_shares = np.zeros(len(order), int), np.ones(len(order), bool)
        patterns: dict[bytes, list[int]] = {}
        for run in self.families.runs.values():
            own = range(run.start, run.stop)
            unknown = [rows[np.isnan(data)] for rows, data in map(self._column, own)]
            rows = np.unique(np.concatenate(unknown)).astype(np.int32)
            patterns.setdefault(rows.tobytes(), []).extend(own)
            for concept in own:
                self._describe(concept, self.samples - len(rows))
        self._patterns = {rows: np.array(own) for rows, own in patterns.items()}
        self.covariates, self.adjustment, self.kept = covariates, None, np.ones(len(order))
        if covariates:
            self.adjustment = FixedEffects(self.samples, [self.levels, *covariates])
            for some, known in self.by_known_samples():
                self._adjust(some, np.flatnonzero(known), covariates)

    @classmethod
    def of_traits(cls, traits: Traits, usable: np.ndarray, codes: np.ndarray) -> "Annotated":
        """Traits on the samples of the classes that their family has in play.

        A trait that does not apply to one of those has its mean there, and so no weight.
        """
        table, concepts = np.full((len(usable) + 1, traits.table.shape[1]), np.nan), []
        for family, run in traits.families.runs.items():
            classes = traits.in_play(usable, run)[0]
            own = pd.DataFrame(traits.table[classes, run])
            table[classes, run] = own.fillna(own.mean()).fillna(0)
            concepts += [Concept(name, family, "level") for name in traits.families.concepts[run]]
        return cls(concepts, gathered(from_matrix(table), codes % len(table)), 0 * codes)

    @classmethod
    def of_draws(cls, values: np.ndarray, levels: np.ndarray) -> "Annotated":
        """From the `draw × sample` values of some versions of a concept, which keep their order."""
        matrix = from_matrix(values.T)
        return cls(number_concepts([f"{k:06}" for k in range(len(values))], matrix), matrix, levels)

    @property
    def nbytes(self) -> int:
        """The memory that the values take."""
        return int(self.values.data.nbytes + self.values.indices.nbytes)

    def by_known_samples(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of concepts that are known on the same samples, each with a mask of those."""
        for rows, concepts in self._patterns.items():
            known = np.ones(self.samples, bool)
            known[np.frombuffer(rows, np.int32)] = False
            yield concepts, known

    def values_of(self, concept: int) -> np.ndarray:
        """A concept on each sample, and NaN where its family is unknown."""
        values = self.values[:, [self.columns[concept]]].toarray()[:, 0].astype(float)
        unknown = next(rows for rows, own in self._patterns.items() if concept in own)
        values[np.frombuffer(unknown, np.int32)] = np.nan
        return np.asarray(values)

    def weights(self, concepts: np.ndarray, samples: np.ndarray, itemsize: int) -> sparse.csc_array:
        """`sample × concept`, for samples on which the concepts are known. They may repeat."""
        plain = (self.shifts != 0) | (_SPARSE * self.sizes > self.samples)
        pieces, dtype = [], f"f{itemsize}"
        for is_plain, run in groupby(concepts.tolist(), plain.__getitem__):
            if is_plain:
                pieces += [self._plain(concept, samples, dtype) for concept in run]
                continue
            for own in self.in_portions(np.array(list(run))):
                piece = self.values[:, self.columns[own]]
                scales = self.scales[own].repeat(np.diff(piece.indptr))
                piece.data = (piece.data / scales).astype(dtype)
                pieces.append(piece.tocsr()[samples].tocsc())
        weights = sparse.hstack(pieces, "csc")
        weights.eliminate_zeros()
        return weights

    def in_portions(self, concepts: np.ndarray) -> list[np.ndarray]:
        """Cut some concepts into runs that are light enough to copy."""
        portions = np.cumsum(self.sizes[concepts]) // _ENTRIES_AT_ONCE
        return np.split(concepts, np.flatnonzero(np.diff(portions)) + 1)

    def _adjust(
        self, concepts: np.ndarray, samples: np.ndarray, covariates: Sequence[np.ndarray]
    ) -> None:
        if len(samples):
            columns = [renumbered(self.levels[samples]), *(each[samples] for each in covariates)]
            weights = self.weights(concepts, samples, 8)
            whole, left = (
                FixedEffects(len(samples), a).left(weights) for a in (columns[:1], columns)
            )
            self.kept[concepts] = left / np.where(whole > 0, whole, np.inf)

    def _column(self, concept: int) -> tuple[np.ndarray, np.ndarray]:
        column = self.columns[concept]
        own = slice(*self.values.indptr[column : column + 2])
        return self.values.indices[own], self.values.data[own]

    def _describe(self, concept: int, known: int) -> None:
        data = self._column(concept)[1]
        data = data[data == data]
        self.sizes[concept] = len(data)
        if not len(data):
            return
        if 2 * len(data) > known:
            some = np.sort(data[:: 1 + len(data) // 100])
            self.shifts[concept] = shift = some[len(some) // 2]
            self.sizes[concept] = known - np.count_nonzero(data == shift)
        low, high = data.min(), data.max()
        self.are_shares[concept] = low >= 0 and high <= 1
        if self.concepts[concept].kind == "real":
            self.scales[concept] = max(high, -low) or 1

    def _plain(self, concept: int, samples: np.ndarray, dtype: str) -> sparse.csc_array:
        values, (rows, data) = np.zeros(self.samples), self._column(concept)
        values[rows] = data
        values = ((values - self.shifts[concept]) / self.scales[concept]).astype(dtype)[samples]
        rows = np.flatnonzero(values != 0).astype(np.int32)
        starts = np.array([0, len(rows)], np.int32)
        return sparse.csc_array((values[rows], rows, starts), shape=(len(samples), 1))
