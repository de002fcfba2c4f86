"""The three passes over a layer's rows: moments, Gram matrices, and held-out predictions."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ncd.core.threads import one_blas_thread
from ncd.probing.folds import BAND_ROWS, Split
from ncd.stats.targets import membership

# What centring leaves of a constant is far below this share of its squares.
_ROUNDING = 1e-12


class Columns(NamedTuple):
    """Some units of a layer, on the samples of a split.

    Attributes:
        read: Gives a fresh `places × units` array, where places count the split's samples.
        units: The units, in order.
        tile: Units are best read in runs of this many.
        map: Runs a function on each of some blocks, perhaps on threads.
    """

    read: Callable[[np.ndarray, np.ndarray], np.ndarray]
    units: np.ndarray
    tile: int
    map: Callable[..., Iterable[Any]]

    def each_block(self, work: Callable[[slice], None]) -> None:
        """Do some work on runs of `units` that share no tile, and are under two tiles long."""
        starts = np.unique(self.units // self.tile, return_index=True)[1]
        starts = starts[np.unique(starts // self.tile, return_index=True)[1]]
        list(self.map(work, starmap(slice, pairwise([*starts, len(self.units)]))))


class Moments(NamedTuple):
    """Sums about the strata's means.

    Attributes:
        squares: `part × unit`.
        products: `part × concept × unit`.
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


def moments(columns: Columns, split: Split, targets: np.ndarray, *, means: bool = True) -> Moments:
    """Sum in float64. The `sample × concept` targets are centred in place."""
    read, units = columns.read, columns.units
    parts, sizes = len(split.sizes), split.stratum_sizes[:, None]
    found = Moments(
        np.zeros((parts, len(units))),
        np.zeros((parts, targets.shape[1], len(units))),
        np.zeros((len(sizes) * means, len(units))),
        np.array([np.bincount(split.strata, each) for each in targets.T]).T / sizes,
    )
    for own_target, own_means in zip(targets.T, found.target_means.T, strict=True):
        own_target -= own_means[split.strata]
    bands = [
        (band, runs, *_members(split.strata[band]))
        for band, runs in split.bands(np.arange(len(targets)))
    ]
    by_part = membership(split.stratum_parts, parts)

    def add(own: slice) -> None:
        squares, sums = found.squares[:, own], np.zeros((len(sizes), len(units[own])))
        # A common value, so that a large offset costs no precision.
        first = read(np.arange(min(len(targets), 9)), units[own])
        shift, least = (
            np.median(first.astype(float), axis=0),
            float(np.finfo(first.dtype).tiny) ** 2,
        )
        for band, runs, strata, members in bands:
            values = read(band, units[own]).astype(float, copy=False)
            values -= shift
            sums[strata] += members @ values
            for part, run in runs:
                squares[part] += np.einsum("ij,ij->j", values[run], values[run])
                found.products[part, :, own] += targets[band[run]].T @ values[run]
        left = squares - by_part @ (sums**2 / sizes)
        squares[:] = np.where(left > _ROUNDING * squares + least, left, 0)
        if means:
            found.means[:, own] = sums / sizes + shift

    with one_blas_thread():
        columns.each_block(add)
    found.products[:] *= found.squares[:, None] > 0
    return found


def grams(columns: Columns, split: Split, sums: Moments) -> list[np.ndarray]:
    """Each part's Gram matrix of the centred and scaled units, as half a matrix: see `unpacked`."""
    width = len(columns.units)
    packed = [np.zeros(width * (width + 1) // 2, np.float32) for _ in split.sizes]
    for part, _, values in _standardised(columns, split, sums, np.arange(len(split.parts))):
        add_gram(packed[part], values)
    return packed


def between(sums: Moments, split: Split, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of units and of concepts whose products turn some parts' sums about the strata's means
    into sums about the levels' means."""
    strata = np.flatnonzero(np.isin(split.stratum_parts, parts))
    strata = strata[np.bincount(split.stratum_levels[strata])[split.stratum_levels[strata]] > 1]
    levels = np.unique(split.stratum_levels[strata], return_inverse=True)[1]
    sizes, members = (
        split.stratum_sizes[strata, None],
        membership(levels, levels.max(initial=0) + 1),
    )

    def apart(means: np.ndarray) -> np.ndarray:
        means -= (members @ (sizes * means) / np.maximum(members @ sizes, 1))[levels]
        return np.asarray(np.multiply(means, np.sqrt(sizes), out=means))

    return apart(sums.means[strata]) * sums.scale, apart(sums.target_means[strata])


def add_gram(packed: np.ndarray, rows: np.ndarray) -> None:
    """Add some rows' Gram matrix to a packed one, in place."""
    if len(rows):
        lapack.ssfrk(*rows.T.shape, 1, rows.T, 1, packed, overwrite_c=1)


def unpacked(packed: np.ndarray) -> np.ndarray:
    """The upper triangle of a matrix that is in LAPACK's rectangular full packed format."""
    return np.asarray(lapack.stfttr(int(np.sqrt(2 * len(packed))), packed)[0])


def predictions(
    columns: Columns, split: Split, sums: Moments, weights: np.ndarray, kept: slice
) -> np.ndarray:
    """`probe × tested sample`, for the `kept` probes of some `fold × probe × unit` weights."""
    found = np.empty((kept.stop - kept.start, len(split.tested)), np.float32)
    for fold, places, values in _standardised(columns, split, sums, split.tested):
        # All probes are multiplied, as rounding may differ with the shape of a product.
        found[:, np.searchsorted(split.tested, places)] = (weights[fold] @ values.T)[kept]
    return found


def _standardised(
    columns: Columns, split: Split, sums: Moments, places: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Runs of one part's rows: the part, their places, and their values until the next band."""
    buffer = np.empty((min(len(places), BAND_ROWS), len(columns.units)), np.float32)
    scale = sums.scale

    def fill(band: np.ndarray, own: slice) -> None:
        values = columns.read(band, columns.units[own])
        values -= sums.means[:, own].astype(values.dtype)[split.strata[band]]
        np.multiply(values, scale[own].astype(values.dtype), out=buffer[: len(band), own])

    for band, runs in split.bands(places):
        columns.each_block(partial(fill, band))
        for part, run in runs:
            yield part, band[run], buffer[run]


def _members(strata: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """The strata of some rows, and the matrix that sums the rows of each."""
    present, rows = np.unique(strata, return_inverse=True)
    return present, membership(rows, len(present))
