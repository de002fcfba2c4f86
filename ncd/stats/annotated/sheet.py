"""`Sheet`: some concepts on some samples, laid out for the kernels that sum a block."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ncd.reduce.block import Block
from ncd.reduce.plan import Needs
from ncd.stats.annotated.aligned import Aligned, Totals, parts_of
from ncd.stats.overlap import ratio
from ncd.stats.scores import Sums
from ncd.store.sources import TILE

_NO_MARKS = np.zeros(0, np.int64)
# Rows become columns several times as fast, if so few at a time stay in the cache.
_TURNED_ROWS = 512
# What is left of a constant after centring is rounding, far below these shares of its square.
_UNIT_ROUNDING, _CONCEPT_ROUNDING = 1e-26, 1e-11


class Readings(NamedTuple):
    """What a score reads of a block: its values, their ranks, or marks on the top ones.

    Attributes:
        flat: The rows, as in a `Block`.
        marks: If there are any, a bit per unit for each of the sheet's rows, not `flat`.
        rows: Where each of a sheet's rows is.
        scale: Per unit, the factor that the readings get.
    """

    flat: np.ndarray
    marks: np.ndarray
    rows: np.ndarray
    scale: np.ndarray

    @classmethod
    def of_values(cls, block: Block, rows: np.ndarray) -> "Readings":
        """The activations, on the block's scale."""
        span = block.high - block.low
        return cls(
            block.flat,
            _NO_MARKS,
            rows,
            1 / np.where(span > np.finfo(block.flat.dtype).tiny, span, np.inf),
        )

    @classmethod
    def of_ranks(cls, block: Block, rows: np.ndarray, levels: np.ndarray) -> "Readings":
        """Each row's rank among the rows of its level."""
        from ncd.reduce.kernels.ranks import in_single, rank_in_levels, sort_rows

        values, size = np.empty((block.units, len(rows)), block.flat.dtype), int(levels.max()) + 1
        for first in range(0, len(rows), _TURNED_ROWS):
            some = slice(first, first + _TURNED_ROWS)
            values[:, some] = block.values[rows[some]].T
        keys = np.empty((1, len(rows)), np.int64)
        for own in values:
            sort_rows(in_single(own)[:, None], keys)
            rank_in_levels(keys[0], levels, size, own)
        flat = np.zeros(values.size + TILE, values.dtype)
        flat[: values.size].reshape(len(rows), -1)[:] = values.T
        flat.flags.writeable = False
        return cls(flat, _NO_MARKS, np.arange(len(rows), dtype=np.int32), np.ones(block.units))

    def sums(self, groups: np.ndarray, size: int) -> np.ndarray:
        """`group × unit`: the unscaled sums of the rows of each group."""
        from ncd.stats.annotated.kernels import group_sums

        sums = np.zeros((size, len(self.scale)))
        group_sums(self.flat, self.marks, self.rows, groups, sums)
        return sums


class Measured(NamedTuple):
    """One block's sums on a sheet, and what nulls need beside them. All are scaled.

    Attributes:
        terms: `slot × unit`: the centred products, by run where a concept is split.
        means: `level × unit`.
        squares: `level × unit`: the sums of squares about those means.
        peaks: Per unit, the largest distance from those means.
    """

    readings: Readings
    sums: Sums
    terms: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    peaks: np.ndarray


class Rows(NamedTuple):
    """The samples of a sheet, in its order.

    Attributes:
        levels: Each row's level, numbered from 0. Means are taken within levels.
        edges: The bounds of the runs of rows for which a split concept has sums of their own.
        are_parts: Whether the runs are separate subsets, each with levels and scores of its own.
    """

    samples: np.ndarray
    levels: np.ndarray
    edges: np.ndarray
    are_parts: bool = False

    @property
    def runs(self) -> np.ndarray:
        """Each row's run."""
        return np.arange(len(self.edges) - 1).repeat(np.diff(self.edges))


class Sheet:
    """Some `concepts` of whole families, with their `weights` on some rows.

    Attributes:
        slots: Where each concept's terms begin in `Measured.terms`.
        level_sums: `(part, concept) × level`: the sums of the weights.
        scored: `part × concept`: whether it varies, with at least `min_count` samples on a side.
        mirrors: Parts and concepts that are just the opposite of another, and that other.
    """

    def __init__(
        self,
        aligned: Aligned,
        concepts: np.ndarray,
        rows: Rows,
        weights: sparse.csc_array,
        split: np.ndarray,
        min_count: int,
    ) -> None:
        self.concepts, self.rows, self.weights = concepts, rows, weights
        self.scales, self._shifts = aligned.scales[concepts], aligned.shifts[concepts]
        runs, count = len(rows.edges) - 1, len(concepts)
        self.slots = np.append(0, np.cumsum(np.where(split, runs, 1)))
        parts, level_parts, sizes, totals = self._levels()
        self.level_sizes, self._by_part = sizes, membership(level_parts, parts)
        places, own = level_parts[totals.groups] * count + totals.columns, sizes[totals.groups]
        self.level_sums = sparse.csr_array(
            (totals.sums, (places, totals.groups)), shape=(parts * count, len(sizes))
        )

        def per_part(values: np.ndarray) -> np.ndarray:
            return np.bincount(places, values, parts * count).astype(float).reshape(parts, count)

        self.samples = (self._by_part @ sizes)[:, None]
        squares, others = per_part(totals.squares - totals.sums**2 / own), per_part(totals.counts)
        two_sided = np.array([aligned.concepts[i].kind not in ("real", "share") for i in concepts])
        fewest = np.where(two_sided, np.minimum(others, self.samples - others), others)
        self.scored = (fewest >= min_count) & (
            squares > _CONCEPT_ROUNDING * per_part(totals.squares)
        )
        self.squares = np.where(self.scored, squares * self.scales**2, np.nan)
        self.totals = per_part(totals.sums) * self.scales + self._shifts * self.samples
        # The sum over levels of present × absent, written so that levels without weights drop out.
        shifts, sums = self._shifts, totals.sums * self.scales[totals.columns]
        self._pairs = per_part((1 - 2 * shifts[totals.columns]) * own * sums - sums**2)
        self._pairs += shifts * (1 - shifts) * (self._by_part @ sizes.astype(float) ** 2)[:, None]
        self.mirrors = self._mirrors(aligned)
        self._lay_out_cells(split & (not rows.are_parts))

    @property
    def nbytes(self) -> int:
        """About the memory that it takes, with its nulls."""
        entries = self.weights.nnz * (4 + self.weights.dtype.itemsize)
        return int(
            entries + 12 * (self.level_sums.nnz + self._centring.nnz) + 28 * len(self._cells)
        )

    @property
    def bytes_per_unit(self) -> int:
        """About the memory that `measure` takes for each unit of a block."""
        return int(24 * (self.slots[-1] + 2 * len(self._cell_levels) + 3 * self.scored.size))

    def measure(self, readings: Readings) -> Measured:
        """Sum one block."""
        from ncd.stats.annotated.kernels import weighted_sums

        flat, marks, rows, scale = readings
        cells = readings.sums(self._cells, len(self._cell_levels))
        means = (self._by_level @ cells) / np.maximum(self.level_sizes, 1)[:, None]
        terms, squares, peaks = weighted_sums(
            *(flat, marks, rows, self.rows.levels, means, scale, self.rows.edges),
            *(parts_of(self.weights), self.slots),
        )
        cells -= self._cell_sizes[:, None] * means[self._cell_levels]
        terms -= self._centring @ cells * scale
        means *= scale
        if self.rows.are_parts:
            products = terms.reshape(len(self.concepts), -1, len(scale)).swapaxes(0, 1)
        else:
            products = np.add.reduceat(terms, self.slots[:-1])[None]
        return Measured(
            readings, self._sums(products, means, squares), terms, means, squares, peaks
        )

    def measure_ranks(self, block: Block) -> Measured:
        """Sum the ranks of one block."""
        return self.measure(Readings.of_ranks(block, self.rows.samples, self.rows.levels))

    def ranking_needs(self) -> Needs:
        """What `measure_ranks` takes beyond `measure`."""
        return Needs(0, scratch_per_unit=3 * len(self.rows.samples) * self.weights.dtype.itemsize)

    def _levels(self) -> tuple[int, np.ndarray, np.ndarray, Totals]:
        """The number of parts, each level's part and size, and the weights' totals by level."""
        rows, sizes = self.rows, np.bincount(self.rows.levels)
        level_parts = np.zeros(len(sizes), int)
        if rows.are_parts:
            level_parts[rows.levels] = rows.runs
        parts = len(rows.edges) - 1 if rows.are_parts else 1
        return parts, level_parts, sizes, Totals.of(self.weights, rows.levels)

    def _sums(self, products: np.ndarray, means: np.ndarray, squares: np.ndarray) -> Sums:
        """From `part × concept × unit` centred products, and the levels' means and squares."""
        totals = (self._by_part @ (means * self.level_sizes[:, None]))[:, None]
        spread = (self._by_part @ squares)[:, None]
        varies = (
            spread
            > _UNIT_ROUNDING * (self._by_part @ (means**2 * self.level_sizes[:, None]))[:, None]
        )
        expected = (self.level_sums @ means).reshape(products.shape) * self.scales[:, None]
        return Sums(
            products=products * self.scales[:, None] * varies,
            expected=expected + self._shifts[:, None] * totals,
            unit_totals=totals,
            unit_squares=spread * varies,
            concept_totals=self.totals[..., None],
            concept_squares=self.squares[..., None],
            pairs=self._pairs[..., None],
            samples=self.samples[..., None],
        )

    def _mirrors(self, aligned: Aligned) -> np.ndarray:
        """Two levels that share all samples between them are each other's opposite."""
        families, found = aligned.family_of[self.concepts], []
        starts = np.flatnonzero(np.r_[True, families[1:] != families[:-1]])
        pairs = np.add.reduceat(self.scored, starts, axis=1, dtype=int) == 2
        covered = np.add.reduceat(self.totals * self.scored, starts, axis=1) == self.samples
        for part, start in np.argwhere(pairs & covered):
            first, second = starts[start] + np.flatnonzero(self.scored[part, starts[start] :])[:2]
            found.append((part, second, first))
        return np.array(found, int).reshape(-1, 3).T

    def _lay_out_cells(self, centred: np.ndarray) -> None:
        """Weights are not centred, as that would fill them in. Their means count once per cell,
        which is the rows of one level in one run."""
        levels = len(self.level_sizes)
        keys, cells, self._cell_sizes = np.unique(
            self.rows.runs * levels + self.rows.levels, return_inverse=True, return_counts=True
        )
        self._cells, (self.cell_runs, self._cell_levels) = (
            cells.astype(np.int32),
            divmod(keys, levels),
        )
        self._by_level = membership(self._cell_levels, levels)
        own = np.flatnonzero(centred)
        means = (self.level_sums[own] @ self._by_level).tocoo()
        means.data /= self.level_sizes[self._cell_levels[means.col]]
        places = self.slots[own[means.row]] + self.cell_runs[means.col], means.col
        self._centring = sparse.csr_array((means.data, places), shape=(self.slots[-1], len(keys)))

    def leverage(self) -> float:
        """The share of a run's variance that the levels' means take, where a level spans runs."""
        shares = self._by_level @ ratio(self._cell_sizes, self.level_sizes[self._cell_levels]) ** 2
        sizes = self.level_sizes * (shares < 1)
        return float(sizes @ shares / max(sizes.sum(), 1))


def membership(groups: np.ndarray, size: int) -> sparse.csr_array:
    """`group × member`, as 1 and 0: a product with it sums the members of each group."""
    members = np.arange(len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, members)), shape=(size, len(groups)))
