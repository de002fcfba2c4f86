"""`Grouping`: what a test holds fixed and what it counts; and the least squares that hold fixed."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from ncd.core.display import series
from ncd.stats import constants

# Terms that others already explain make the normal equations singular, and this mends that.
_RIDGE = 1e-10
# Clusters that the data show and no column names, and what joins the names of crossed groups.
COPIES, COPIED_ROWS, RUNS, CELLS = "distinct input", "distinct row", "run of items", " × "
_PLURALS = {"item": "items", "label": "classes", RUNS: "runs of neighbouring items"}
_PLURALS |= {COPIES: "distinct inputs", COPIED_ROWS: "distinct rows"}
# What `Grouping.facts` gives, where no test was made.
NO_DESIGN: dict[str, Any] = dict.fromkeys(("design", "clusters", "confound", "passed_over"), "")
NO_DESIGN["cluster_count"] = 0


class Grouping(NamedTuple):
    """How some concepts are tested. Every array has a value for each of `samples`.

    Attributes:
        samples: The rows of `acts.samples` on which the concepts are known.
        fixed: What is held fixed, by name: levels as integers from 0, and covariates as floats.
        clusters: The ways in which samples are dependent, by name. Draws move the first, which is
            the coarsest. No other lies wholly inside it.
        by: The coarsest of those that is a column and not the label, for the controls to move.
        inflation: The variance of a sum over all samples, as a multiple of what the clusters show.
            Runs of a series miss the dependence across their ends.
        confound: The fixed group that explains most of the concepts, if it explains much.
        passed_over: A group that fixes the concepts, but may not be their clusters.
    """

    samples: np.ndarray
    fixed: dict[str, np.ndarray]
    clusters: dict[str, np.ndarray]
    by: str = "item"
    inflation: float = 1
    confound: str = ""
    passed_over: str = ""

    @property
    def unit(self) -> str:
        """The name of the clusters that draws move."""
        return next(iter(self.clusters))

    def of_rows(self, rows: np.ndarray) -> "Grouping":
        """The same for some places in `samples`, in that order."""
        fixed, clusters = (
            {k: v[rows] if v.dtype.kind == "f" else renumbered(v[rows]) for k, v in own.items()}
            for own in (self.fixed, self.clusters)
        )
        return self._replace(samples=self.samples[rows], fixed=fixed, clusters=clusters)

    def outline(self) -> "Grouping":
        """The same without its samples. Each array keeps only its largest value."""
        fixed, clusters = (
            {name: each.max(keepdims=True) for name, each in own.items()}
            for own in (self.fixed, self.clusters)
        )
        return self._replace(samples=self.samples[:0].copy(), fixed=fixed, clusters=clusters)

    def facts(self) -> dict[str, object]:
        """What a result keeps of it. `design` is the sentence that says how it was tested."""
        # The cells of crossed groups go without saying.
        held = [repr(name) for name in self.fixed if CELLS not in name]
        counted = [clusters_in_words(name, own.max() + 1) for name, own in self.clusters.items()]
        said = f"held {series(held)} fixed" if held else "held nothing fixed"
        said = f"The test {said}, and counted {series(counted)} as independent."
        return {
            "design": said,
            "clusters": self.unit,
            "cluster_count": int(self.clusters[self.unit].max()) + 1,
            "confound": self.confound,
            "passed_over": self.passed_over,
        }

    def strata(self) -> np.ndarray:
        """The levels that draws keep to: of the finest fixed group that holds whole clusters."""
        clusters = self.clusters[self.unit]
        factors = (each for each in self.fixed.values() if each.dtype.kind != "f")
        holding = [0 * clusters, *(each for each in factors if fixes(clusters, each))]
        return np.asarray(max(holding, key=np.max), np.int32)


class FixedEffects:
    """Least squares on the levels of some groups, and on a spline of each of some covariates.

    Attributes:
        levels: Those of the group that has the most. Their means are simply subtracted.
        terms: `sample × term`, for all else.
    """

    def __init__(self, samples: int, columns: Iterable[np.ndarray]) -> None:
        columns = list(columns)
        factors = [each for each in columns if each.dtype.kind != "f"]
        self.levels, *others = sorted([*factors, np.zeros(samples, np.int32)], key=np.max)[::-1]
        self.sizes = np.bincount(self.levels)
        terms = [indicators(each) for each in others if not fixes(self.levels, each)]
        terms += [_spline(each) for each in columns if each.dtype.kind == "f"]
        self.terms = sparse.hstack([sparse.csr_array((samples, 0)), *terms], "csr")
        self._by_level = indicators(self.levels).T.tocsr()
        totals = self._by_level @ self.terms
        self._means = sparse.csr_array(totals / self.sizes[:, None])
        squares = (self.terms.T @ self.terms).toarray()
        gram = squares - (totals.T @ self._means).toarray()
        self._root = np.linalg.cholesky(gram + np.diag(_RIDGE * (squares.diagonal() + 1)))

    @cached_property
    def design(self) -> sparse.csr_array:
        """`sample × (level, term)`."""
        return sparse.hstack([indicators(self.levels), self.terms], "csr")

    def coefficients(self, sums: np.ndarray) -> np.ndarray:
        """The fit of some columns, given their products with `design`."""
        by_level, by_term = np.split(sums, [len(self.sizes)])
        slopes = self._solved(self._solved(by_term - self._means.T @ by_level), "T")
        return np.vstack([by_level / self.sizes[:, None] - self._means @ slopes, slopes])

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """What the fit leaves of `sample × column` values."""
        return np.asarray(values - self.design @ self.coefficients(self.design.T @ values))

    def left(self, values: sparse.csc_array) -> np.ndarray:
        """Each column's sum of squared residuals."""
        by_level, by_term = self._explained(values)
        whole = values.astype(float).power(2).sum(axis=0)
        left = whole - by_level.power(2).sum(axis=0) - (by_term**2).sum(axis=0)
        return np.asarray(left * (left > constants.NOTHING_LEFT * whole))

    def left_in_blocks(self, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Each column's `left`, summed over copies that are 0 outside one run of rows each."""
        blocks, terms = np.arange(len(edges) - 1).repeat(np.diff(edges)), self.terms.shape[1]
        cells = joint([blocks, self.levels])
        firsts = np.unique(cells, return_index=True)[1]
        levels, by_level = self.levels[firsts], indicators(cells).T @ values
        left = np.einsum("ij,ij->j", values, values) - (1 / self.sizes[levels]) @ by_level**2
        if terms:
            by_term = _by_block(self.terms, blocks) @ values
            by_term -= _by_block(self._means[levels], blocks[firsts]) @ by_level
            solved = self._solved(by_term.reshape(terms, -1))
            left -= (solved.reshape(by_term.shape) ** 2).sum(axis=0)
        return np.asarray(left)

    def cross(self, first: sparse.csc_array, second: sparse.csc_array) -> np.ndarray:
        """The products of the residuals of some columns with those of others."""
        (a, b), (c, d) = self._explained(first), self._explained(second)
        return np.asarray((first.T @ second.astype(float) - a.T @ c).toarray() - b.T @ d)

    def _explained(self, values: sparse.csc_array) -> tuple[sparse.csr_array, np.ndarray]:
        """The coordinates of the fit, in orthonormal bases of the levels and of the terms."""
        by_level = (values.T @ self._by_level.T).T
        by_term = (values.T @ self.terms).T - self._means.T @ by_level
        return by_level / np.sqrt(self.sizes)[:, None], self._solved(by_term.toarray())

    def _solved(self, values: np.ndarray, trans: str = "N") -> np.ndarray:
        if not values.size:
            return values
        return np.asarray(linalg.solve_triangular(self._root, values, trans, lower=True))


def clusters_in_words(name: str, count: int) -> str:
    """Such as "1,200 items" or "12 values of 'speaker'"."""
    if count == 1:
        return (
            f"1 {'class' if name == 'label' else name}"
            if name in _PLURALS
            else f"1 value of {name!r}"
        )
    return f"{count:,} {_PLURALS.get(name, f'values of {name!r}')}"


def indicators(groups: np.ndarray, size: int = 0) -> sparse.csr_array:
    """`member × group`, as 1 and 0, for at least `size` groups. Its transpose sums each one."""
    shape = len(groups), max(size, groups.max(initial=0) + 1)
    return sparse.csr_array((np.ones(len(groups)), groups, np.arange(len(groups) + 1)), shape)


def renumbered(numbers: np.ndarray) -> np.ndarray:
    """Close the gaps among some numbers from 0."""
    return np.asarray((np.cumsum(np.bincount(numbers) > 0, dtype=np.int32) - 1)[numbers])


def joint(factors: Iterable[np.ndarray]) -> np.ndarray:
    """Number the combinations of some groups' levels."""
    cells, *others = factors
    for each in others:
        cells = pd.factorize(cells.astype(np.int64) * (int(each.max()) + 1) + each)[0]
    return cells.astype(np.int32, copy=False)


def fixes(groups: np.ndarray, values: np.ndarray) -> bool:
    """Whether each group has just one value."""
    one = np.zeros(int(groups.max()) + 1, values.dtype)
    one[groups] = values
    return bool((one[groups] == values).all())


def _by_block(terms: sparse.csr_array, blocks: np.ndarray) -> sparse.csc_array:
    """`(term, block) × row`: a copy of the terms for each block, which is 0 outside it."""
    count = int(blocks.max()) + 1
    columns = terms.indices.astype(int) * count + blocks.repeat(np.diff(terms.indptr))
    return sparse.csc_array(
        (terms.data, columns, terms.indptr), (terms.shape[1] * count, len(blocks))
    )


def spline_freedom(values: int) -> int:
    """The degrees of freedom of a covariate that has so many distinct values."""
    return min(round(float(values) ** (1 / 3)), constants.MOST_KNOTS)


def _spline(values: np.ndarray) -> sparse.csr_array:
    """B-splines with knots at quantiles."""
    from scipy.interpolate import BSpline

    known = ~np.isnan(values)
    if len(distinct := np.unique(values[known])) < 2:
        return sparse.csr_array(1.0 * known[:, None])
    freedom = spline_freedom(len(distinct))
    degree = min(freedom, 3)
    knots = np.pad(np.quantile(distinct, np.linspace(0, 1, freedom - degree + 2)), degree, "edge")
    basis = BSpline.design_matrix(np.where(known, values, distinct[0]), knots, degree)
    return sparse.csr_array(basis if known.all() else basis * known[:, None])
