"""Ridge probes from Gram matrices: their penalties, their best neurons and their weights."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from ncd.core.threads import one_blas_thread
from ncd.probing.folds import Folds
from ncd.stats.fixed import indicators

# As shares of each unit's variance. The first wins where nothing tells them apart.
PENALTIES = np.array([0.3, 3, 0.03, 100, 0.001])
_FORWARD_STEPS = 128
# Past this width, each fold has one inner fold instead of up to four.
_NARROW = 1024


class CentredSums(NamedTuple):
    """Sums about the strata's means.

    Attributes:
        squares: `subset × unit`.
        products: `subset × concept × unit`.
        means: `stratum × unit`, or no rows if they were not asked for.
        target_means: `stratum × concept`.
    """

    squares: np.ndarray
    products: np.ndarray
    means: np.ndarray
    target_means: np.ndarray

    @property
    def scale(self) -> np.ndarray:
        """Per unit, a factor that keeps its products well inside the range of float32."""
        spread = np.sqrt(self.squares.sum(axis=0))
        return 1 / np.where(spread > 0, spread, np.inf)


class RidgeFit(NamedTuple):
    """One concept's probes on one training set. Their predictions there have a variance of 1.

    Attributes:
        ranking: The best units, in order.
        probes: For each size, its units and their weights.
    """

    ranking: np.ndarray
    probes: list[tuple[np.ndarray, np.ndarray]]


class Training:
    """The sums over some subsets, for the `allowed` units that vary there."""

    def __init__(
        self,
        packed: list[np.ndarray],
        sums: CentredSums,
        folds: Folds,
        subsets: np.ndarray,
        allowed: np.ndarray,
    ) -> None:
        rows, targets = _between_strata(sums, folds, subsets)
        total = np.zeros_like(packed[0])
        add_gram(total, rows)
        for subset in subsets:
            total += packed[subset]
        self.gram = _unpacked(total)
        varies = sums.squares[subsets].any(axis=0) & (self.gram.diagonal() > 1e-20)
        self.units = np.flatnonzero(allowed & varies)
        if len(self.units) < len(allowed):
            self.gram = _corner(self.gram, self.units)
        products = sums.products[subsets].sum(axis=0) * sums.scale + targets.T @ rows
        self.products = products[:, self.units]
        self.samples = max(folds.sizes[subsets].sum(), 1)

    def widest(self, penalty: float, concepts: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`concept × unit`: the weights of the probes on all units."""
        return _ridge(self.gram, self.products[concepts], penalty)

    def fit(self, concept: int, widest: np.ndarray, penalty: float, sizes: list[int]) -> RidgeFit:
        """The probes on the best `sizes` units, and then the one on all."""
        products, squares = self.products[concept], self.gram.diagonal()
        # Fewer weights have less noise to shrink.
        light = max(penalty * min(1, 16 / max(len(squares), 1)), PENALTIES.min())
        most = max(sizes, default=0)
        first = _forward_selection(self.gram, products, light, min(most, _FORWARD_STEPS))
        by_weight = np.argsort(-np.abs(widest) * np.sqrt(squares), kind="stable")
        ranking = np.append(first, by_weight[~np.isin(by_weight, first)])[:most]
        probes = []
        for size in (*sizes, None):
            own, weights, used = np.arange(len(squares)), widest, penalty
            if size is not None and size < len(squares):
                own, used = np.sort(ranking[:size]), max(light, penalty * size / len(squares))
                weights = _ridge(_corner(self.gram, own), products[None, own], used)[0]
            variance = weights @ (products[own] - used * squares[own] * weights) / self.samples
            weights = weights / np.sqrt(variance) if variance > 0 else 0 * weights
            probes.append((self.units[own].astype(np.int32), weights.astype(np.float32)))
        return RidgeFit(self.units[ranking], probes)


def fit_folds(
    packed: list[np.ndarray], sums: CentredSums, folds: Folds, allowed: np.ndarray, sizes: list[int]
) -> list[list[RidgeFit]]:
    """Each fold's fit of each concept, and then the fits on all samples.

    `allowed` is `fold × unit`, with that last row too.
    """
    fits = []
    for fold, penalties in enumerate(_penalties(packed, sums, folds, allowed)):
        training = Training(packed, sums, folds, folds.training(fold), allowed[fold])
        own = {}
        for penalty in np.unique(penalties):
            concepts = np.flatnonzero(penalties == penalty)
            widest = training.widest(penalty, concepts)
            with one_blas_thread():
                for concept, weights in zip(concepts.tolist(), widest, strict=True):
                    own[concept] = training.fit(concept, weights, penalty, sizes)
        fits.append([own[concept] for concept in range(len(penalties))])
        del training
    return fits


def preselected(sums: CentredSums, folds: Folds, most: int) -> np.ndarray:
    """`fold × unit`: the units that correlate best with a concept on each fold's training samples.

    All folds get equally many, and as many as keep their union within `most`.
    """
    ranks = np.empty((folds.count + 1, sums.squares.shape[1]), int)
    for fold, own in enumerate(ranks):
        subsets = folds.training(fold)
        spread = np.sqrt(sums.squares[subsets].sum(axis=0))
        strength = np.abs(sums.products[subsets].sum(axis=0)) / np.where(spread, spread, np.inf)
        best = np.argsort(-strength, kind="stable").argsort().min(axis=0)
        own[:] = np.argsort(best, kind="stable").argsort()
    return np.asarray(ranks < np.sort(ranks.min(axis=0))[most])


def _penalties(
    packed: list[np.ndarray], sums: CentredSums, folds: Folds, allowed: np.ndarray
) -> np.ndarray:
    """`fold × concept`: the penalty that predicts best, by nested cross-validation.

    A fit without two folds serves both: each is the other's inner fold.
    """
    count, width = folds.count, allowed.shape[1]
    merit = np.zeros((count + 1, len(PENALTIES), sums.products.shape[1]))
    steps, starts = ((1, 2), range(count)) if width <= _NARROW else ((1,), range(0, count, 2))
    pairs = sorted({tuple(sorted((f, (f + step) % count))) for f in starts for step in steps})
    for pair in pairs if count > 2 else ():
        weights = np.zeros((*merit.shape[1:], width), np.float32)
        for turn, (fold, inner) in enumerate((pair, pair[::-1])):
            if not turn or (allowed[fold] != allowed[inner]).any():
                training = Training(packed, sums, folds, folds.training(*pair), allowed[fold])
                weights[:] = 0
                weights[..., training.units] = [training.widest(each) for each in PENALTIES]
                del training
            flat = weights.reshape(-1, width).T
            squares = (flat * blas.ssymm(1, _unpacked(packed[inner]), flat)).sum(axis=0)
            spread = np.sqrt(np.where(squares > 0, squares, np.inf)).reshape(merit.shape[1:])
            merit[fold] += (weights * (sums.products[inner] * sums.scale)).sum(axis=2) / spread
    merit[count] = merit.sum(axis=0)
    return PENALTIES[merit.argmax(axis=1)]


def _between_strata(
    sums: CentredSums, folds: Folds, subsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of units and of concepts whose products turn some subsets' sums about the strata's means
    into sums about the levels' means."""
    strata = np.flatnonzero(np.isin(folds.stratum_subsets, subsets))
    strata = strata[np.bincount(folds.stratum_levels[strata])[folds.stratum_levels[strata]] > 1]
    levels = np.unique(folds.stratum_levels[strata], return_inverse=True)[1]
    sizes = folds.stratum_sizes[strata, None]
    members = indicators(levels).T

    def apart(means: np.ndarray) -> np.ndarray:
        means -= (members @ (sizes * means) / np.maximum(members @ sizes, 1))[levels]
        return np.asarray(np.multiply(means, np.sqrt(sizes), out=means))

    return apart(sums.means[strata]) * sums.scale, apart(sums.target_means[strata])


def add_gram(packed: np.ndarray, rows: np.ndarray) -> None:
    """Add some rows' Gram matrix to a packed one, which takes half the room, in place."""
    if len(rows):
        lapack.ssfrk(*rows.T.shape, 1, rows.T, 1, packed, overwrite_c=1)


def _unpacked(packed: np.ndarray) -> np.ndarray:
    """The upper triangle of a matrix that is in LAPACK's rectangular full packed format."""
    return np.asarray(lapack.stfttr(int(np.sqrt(2 * len(packed))), packed)[0])


def _ridge(gram: np.ndarray, products: np.ndarray, penalty: float) -> np.ndarray:
    """Solve for each row of `products`. Only the upper triangle of `gram` is read."""
    if not len(gram):
        return products
    factor = gram.copy("F")
    np.fill_diagonal(factor, gram.diagonal() * (1 + penalty))
    factor, failed = lapack.spotrf(factor, overwrite_a=1, clean=0)
    if failed:  # rounding can outweigh the lightest penalty, where thousands of units are alike
        return _ridge(gram, products, 4 * penalty)
    return np.asarray(lapack.spotrs(factor, products.T)[0].T, float)


def _forward_selection(
    gram: np.ndarray, products: np.ndarray, penalty: float, steps: int
) -> np.ndarray:
    """Each next unit is the one that most lowers the penalised error."""
    steps, products = min(steps, len(gram)), products.copy()
    squares, least = gram.diagonal() * (1.0 + penalty), gram.diagonal() * penalty / 2
    factor, chosen = np.zeros((steps, len(gram)), np.float32), np.zeros(steps, int)
    for step in range(steps):
        gains = products**2 / squares
        gains[chosen[:step]] = -1
        chosen[step] = unit = gains.argmax()
        row, root = np.append(gram[:unit, unit], gram[unit, unit:]), np.sqrt(squares[unit])
        factor[step] = row = (row - factor[:step, unit] @ factor[:step]) / root
        products -= row * (products[unit] / root)
        squares = np.maximum(squares - row**2, least)
    return chosen


def _corner(gram: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The rows and columns of sorted units."""
    return gram.T.take(units, axis=0).take(units, axis=1).T
