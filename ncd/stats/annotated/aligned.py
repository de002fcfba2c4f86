"""`Aligned`: annotations with a row per sample, and the weights that the kernels sum under."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ncd.concepts.columns import Concept
from ncd.stats.detectors import Families

_ENTRIES_AT_ONCE = 2**21
# A column with more entries than one row in so many is handled as a plain array.
_SPARSE = 16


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
        from ncd.stats.annotated.kernels import column_totals

        size, groups = int(groups.max(initial=0)) + 1, groups.astype(np.int32, copy=False)
        found = column_totals(*parts_of(weights), groups, size).T
        return cls(*found[:2].astype(int), *found[2:])


def parts_of(weights: sparse.csc_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sparse matrix as the kernels take it: its columns' starts, its rows and its values."""
    rows = weights.indices.astype(np.int32, copy=False)
    return weights.indptr.astype(np.int64), rows, weights.data


class Aligned:
    """Annotations lined up with some samples. Concepts are sorted by family and name.

    A concept's weights are `(value - shift) / scale`. The shift is a common value, so a concept
    that nearly all samples have is as sparse as a rare one, and a large offset costs no precision.

    Attributes:
        family_of: Each concept's family, as a number.
        sizes: Per concept, about how many weights are not 0.
        are_shares: Per concept, whether all its values lie between 0 and 1.
    """

    def __init__(self, concepts: Sequence[Concept], values: sparse.csc_array) -> None:
        names, families = [each.name for each in concepts], [each.family for each in concepts]
        self.families, order = Families.sorting(names, families)
        self.family_of = self.families.numbers
        self.concepts = [concepts[index] for index in order]
        self.samples, self._values, self._columns = values.shape[0], values, np.array(order)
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

    def by_known_samples(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of concepts that are known on the same samples, each with a mask of those."""
        for rows, concepts in self._patterns.items():
            known = np.ones(self.samples, bool)
            known[np.frombuffer(rows, np.int32)] = False
            yield concepts, known

    def weights(self, concepts: np.ndarray, samples: np.ndarray, itemsize: int) -> sparse.csc_array:
        """`sample × concept`, for samples on which the concepts are known. They may repeat."""
        plain = (self.shifts != 0) | (_SPARSE * self.sizes > self.samples)
        pieces, dtype = [], f"f{itemsize}"
        for is_plain, run in groupby(concepts.tolist(), plain.__getitem__):
            if is_plain:
                pieces += [self._plain(concept, samples, dtype) for concept in run]
                continue
            for own in self.in_portions(np.array(list(run))):
                piece = self._values[:, self._columns[own]]
                piece.data = (piece.data / self.scales[own].repeat(np.diff(piece.indptr))).astype(
                    dtype
                )
                pieces.append(piece.tocsr()[samples].tocsc())
        weights = sparse.hstack(pieces, "csc")
        weights.eliminate_zeros()
        return weights

    def in_portions(self, concepts: np.ndarray) -> list[np.ndarray]:
        """Cut some concepts into runs that are light enough to copy."""
        portions = np.cumsum(self.sizes[concepts]) // _ENTRIES_AT_ONCE
        return np.split(concepts, np.flatnonzero(np.diff(portions)) + 1)

    def explained(
        self, concepts: np.ndarray, known: np.ndarray, groups: list[np.ndarray]
    ) -> np.ndarray:
        """`group column × concept`: the share of the variance that each explains, beyond chance."""
        samples, shares = np.flatnonzero(known), []
        for own in self.in_portions(concepts):
            weights = self.weights(own, samples, 8)
            spreads = [variances(weights, each[samples]) for each in (0 * groups[0], *groups)]
            shares.append(1 - np.array(spreads[1:]) / np.where(spreads[0] > 0, spreads[0], np.nan))
        return np.nan_to_num(np.hstack(shares))

    def _column(self, concept: int) -> tuple[np.ndarray, np.ndarray]:
        column = self._columns[concept]
        own = slice(*self._values.indptr[column : column + 2])
        return self._values.indices[own], self._values.data[own]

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


def variances(weights: sparse.csc_array, groups: np.ndarray) -> np.ndarray:
    """Each column's variance within groups; NaN if no group has two rows."""
    totals, sizes = Totals.of(weights, groups), np.bincount(groups)
    within = totals.squares - totals.sums**2 / sizes[totals.groups]
    freedom = len(groups) - np.count_nonzero(sizes)
    return np.bincount(totals.columns, within, weights.shape[1]) / (freedom or np.nan)
