"""Marks each unit's top share of the samples."""

from dataclasses import replace

import numpy as np

from ncd.method.annotated.sheet import Readings
from ncd.reduce.block import Block
from ncd.reduce.reducers import quantile_of
from ncd.reduce.task import on_own_extent, read_only
from ncd.store.sources import TILE


def top_marks(
    block: Block, top: float, levels: np.ndarray | None = None, cutoffs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Per row, a bit for each unit that exceeds its cutoff; and the cutoffs.

    Unless it is given, a cutoff is the quantile `1 - top`. Where that is the unit's maximum, as
    when it saturates, the samples that reach it are the top ones. With `levels`, each level's mean
    is removed first.
    """
    from ncd.method.annotated.kernels import mark_tops

    if levels is not None and levels.any():
        block = _centred(block, levels)
    if cutoffs is None:
        cutoffs = quantile_of(block, 1 - top)
        for unit in np.flatnonzero((cutoffs >= block.high) | (cutoffs <= 0)):
            values = block.values[:, unit]
            if cutoffs[unit] == values.max() > values.min():
                cutoffs[unit] = values[values < cutoffs[unit]].max()
    limits = np.full(TILE, np.inf, block.flat.dtype)
    own = limits[: block.units]
    own[:] = cutoffs
    np.nextafter(own, -np.inf, out=own, where=own > cutoffs)  # rounding up would lose a sample
    marks = np.empty(block.bounds[-1], np.int64)
    mark_tops(block.flat, block.units, limits, marks)
    return marks, cutoffs


def _centred(block: Block, levels: np.ndarray) -> Block:
    sizes = np.bincount(levels)[:, None]
    readings = Readings.of_values(block, np.arange(len(levels), dtype=np.int32))
    means = (readings.sums(levels, len(sizes)) / np.maximum(sizes, 1)).astype(block.flat.dtype)
    flat = np.append(block.values - means[levels], np.zeros(TILE, means.dtype))
    return on_own_extent(replace(block, flat=read_only(flat)))
