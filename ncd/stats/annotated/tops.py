"""Marks each unit's top share of the samples."""

from dataclasses import replace

import numpy as np

from ncd.reduce.block import Block
from ncd.reduce.reducers import quantile_of
from ncd.reduce.task import on_own_extent, read_only
from ncd.stats.annotated.sheet import Readings
from ncd.store.sources import TILE

_SAMPLED_ROWS, _MOST_TOP = 4096, 0.05


def top_marks(
    block: Block, top: float, levels: np.ndarray | None = None, cutoffs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Per row, a bit for each unit that exceeds its cutoff; and the cutoffs.

    Unless it is given, a cutoff is the quantile `1 - top`. Where that is the unit's maximum, as
    when it saturates, the samples that reach it are the top ones. With `levels`, each level's mean
    is removed first.
    """
    if levels is not None and levels.any():
        block = _centred(block, levels)
    if cutoffs is None:
        cutoffs = _high_quantile(block, top)
        for unit in np.flatnonzero((cutoffs == block.high) & (block.high > block.low)):
            values = block.values[:, unit]
            if len(lower := values[values < cutoffs[unit]]):
                cutoffs[unit] = lower.max()
    return _marks(block, cutoffs), cutoffs


def _marks(block: Block, cutoffs: np.ndarray) -> np.ndarray:
    from ncd.stats.annotated.kernels import mark_tops

    limits = np.full(TILE, np.inf, block.flat.dtype)
    own = limits[: block.units]
    own[:] = cutoffs
    np.nextafter(own, -np.inf, out=own, where=own > cutoffs)  # rounding up would lose a sample
    marks = np.empty(block.bounds[-1], np.int64)
    mark_tops(block.flat, block.units, limits, marks)
    return marks


def _high_quantile(block: Block, top: float) -> np.ndarray:
    """The quantile `1 - top`, sought among the few values above a guess from a sample of rows."""
    from ncd.stats.annotated.kernels import marked_values

    rows = len(block.values)
    if rows < 4 * _SAMPLED_ROWS or top > _MOST_TOP:
        return quantile_of(block, 1 - top)
    sample = block.values[np.random.default_rng(0).integers(rows, size=_SAMPLED_ROWS)].T
    guesses = np.sort(sample)[:, -int(2 * top * _SAMPLED_ROWS) - 16]
    above = np.repeat(guesses[:, None], int(rows * (4 * top + 32 / _SAMPLED_ROWS)), axis=1)
    counts = marked_values(block.flat, block.units, _marks(block, guesses), above)[: block.units]
    place = (1 - top) * (rows - 1)
    # With too few above it, a guess is right only if it ties with the rest, as a ReLU's 0 does.
    short = np.flatnonzero(counts < rows - int(place))
    reaching = (block.values[:, short] >= guesses[short]).sum(axis=0)
    if counts.max() > above.shape[1] or (reaching < rows - int(place)).any():
        return quantile_of(block, 1 - top)
    above.sort()
    below, over = (above[:, rank - rows].astype(float) for rank in (int(place), int(place) + 1))
    return below + (over - below) * (place % 1)


def _centred(block: Block, levels: np.ndarray) -> Block:
    sizes = np.bincount(levels)[:, None]
    readings = Readings.of_values(block, np.arange(len(levels), dtype=np.int32))
    means = (readings.sums(levels, len(sizes)) / np.maximum(sizes, 1)).astype(block.flat.dtype)
    flat = np.append(block.values - means[levels], np.zeros(TILE, means.dtype))
    return on_own_extent(replace(block, flat=read_only(flat)))
