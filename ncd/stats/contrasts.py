"""How far a read-out tells a concept's sides apart in each cell of samples, and its noise.

A cell is a group, or one individual's part of it. With `w` the concept less its mean, the cell's
contrast is `sum(w * read-out) / sum(w * expected read-out)`.
"""

from typing import NamedTuple

import numpy as np

from ncd.stats.fixed import joint
from ncd.stats.overlap import ratio

# The fit passes through a cluster with more leverage than this, which so shows no noise.
_FITTED = 0.99


class Nesting(NamedTuple):
    """Each sample's cell, its stratum in that, and its cluster there for each kind of cluster."""

    cells: np.ndarray
    strata: np.ndarray
    clusters: list[np.ndarray]

    @classmethod
    def of(cls, cells: np.ndarray, levels: np.ndarray, *clusters: np.ndarray) -> "Nesting":
        """Cut the levels of `within` and the clusters, of which items come first, by the cells."""
        return cls(cells, joint([cells, levels]), [joint([cells, each]) for each in clusters])


class SamplingNoise(NamedTuple):
    """What a reference shows of the noise of a read-out.

    Attributes:
        sides: The variance of one sample, below and above the concept's mean.
        covariances: That of two samples in a cluster, for each kind of cluster.
        freedom: The degrees of freedom of these estimates.
    """

    sides: np.ndarray
    covariances: np.ndarray
    freedom: float


class CellContrasts:
    """The sums of each of so many cells, over the samples where the concept's `values` are known.

    Attributes:
        weights: The concept less its mean in the stratum, on those samples.
        observed: Per cell, the sum of the weighted read-out.
        expected: The same for the read-out that the reference expects.
        sandwiches: `kind of cluster × cell`: the variance of `observed`, by the cell's residuals.
    """

    def __init__(
        self,
        nesting: Nesting,
        count: int,
        values: np.ndarray,
        readout: np.ndarray,
        expected: np.ndarray,
    ) -> None:
        known = ~np.isnan(values)
        cells, strata = nesting.cells[known], nesting.strata[known]
        self.weights = weights = less_means(values[known], strata)
        self.observed, self.expected, squares = (
            np.bincount(cells, weights * each, count)
            for each in (readout[known], expected[known], weights)
        )
        slopes = np.nan_to_num(ratio(self.observed - self.expected, squares))
        residuals = less_means((readout - expected)[known], strata) - slopes[cells] * weights
        products, sides = weights * residuals, (weights > 0).astype(int)
        self._squares = np.bincount(2 * cells + sides, weights**2, 2 * count).reshape(-1, 2)

        # A run of frames on one side is a cluster too, which counts where a cell is one item.
        clusters = [each[known] for each in nesting.clusters]
        runs = np.cumsum(np.diff(2 * clusters[0] + sides, prepend=-1) != 0)
        shrunk = weights / np.sqrt(np.bincount(strata)[strata])
        self.sandwiches, self._pairs = np.zeros((2, len(clusters) + 2, count))
        self._sides, self._covariances = np.zeros(2), np.zeros(len(clusters) + 2)
        self._freedom = np.inf
        for kind, units in enumerate([np.arange(len(cells)), runs, *clusters]):
            owners = np.zeros(units.max(initial=-1) + 1, int)
            owners[units] = cells
            sizes = np.bincount(units, weights**2)
            pairs = np.maximum(np.bincount(units, abs(weights)) ** 2 - sizes, 0)
            kept = 1 - ratio(sizes, squares[owners]) - ratio(np.bincount(units, shrunk) ** 2, sizes)
            shows = kept > 1 - _FITTED
            variances = np.bincount(units, products) ** 2 / np.where(shows, kept, np.inf)
            self.sandwiches[kind] = np.bincount(owners, variances, count)
            self._pairs[kind] = np.bincount(owners, pairs, count)
            if not kind:
                own = ratio(*(np.bincount(sides, each * shows, 2) for each in (variances, sizes)))
                self._sides = np.nan_to_num(np.where(np.isnan(own), own[::-1], own))
            elif pairs[shows].sum() > 1e-9 * sizes.sum():
                alone = np.bincount(units, weights**2 * self._sides[sides])
                self._covariances[kind] = (variances - alone)[shows].sum() / pairs[shows].sum()
            # Satterthwaite's count of the clusters, if most of the concept lies in ones that show.
            if 2 * sizes[shows].sum() > sizes.sum():
                sizes, kept = sizes[shows], kept[shows]
                self._freedom = min(self._freedom, sizes.sum() * (sizes @ kept) / (sizes @ sizes))

    def noise(self) -> SamplingNoise:
        """The noise, pooled over all cells."""
        return SamplingNoise(self._sides, self._covariances.clip(0), max(self._freedom, 1))

    def implied(self, noise: SamplingNoise) -> np.ndarray:
        """Per cell, the variance that `observed` would have under some noise."""
        shared = (noise.covariances[:, None] * self._pairs).max(axis=0)
        return np.asarray(self._squares @ noise.sides + shared)


def less_means(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """The values less their stratum's mean. One that is constant gives exactly 0."""
    one = np.zeros(strata.max(initial=0) + 1)
    one[strata] = values
    values = values - one[strata]
    return np.asarray(values - ratio(np.bincount(strata, values), np.bincount(strata))[strata])
