"""The built-in reducers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ncd.core.checks import share, whole_number
from ncd.reduce.block import Block, Statistics
from ncd.store.sources import TILE

MAX_BINS = 256
_PER_CLASS = ("unit", "label")


@dataclass(frozen=True)
class Median:
    """`medians`: the exact median of each class's normalised activations."""

    classwise: ClassVar[bool] = True
    follows_picks: ClassVar[bool] = True
    summary: ClassVar = "ranks"

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        from ncd.reduce.kernels.select import normalised_medians

        counts = block.counts
        middles = _order_statistics(block, block.bounds, (counts - 1) // 2, counts // 2)
        medians = np.empty((len(counts), block.units))
        normalised_medians(middles, counts, block.low, block.span, medians)
        return {"medians": (_PER_CLASS, medians.T)}


@dataclass(frozen=True)
class Histogram:
    """`histograms`: counts of normalised activations in equal bins over [0, 1]."""

    bins: int = 20
    classwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        whole_number("bins", self.bins, 1, MAX_BINS)

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        from ncd.reduce.kernels.histogram import histograms

        counts = histograms(block.flat, block.bounds, block.low, block.span, self.bins)
        return {"histograms": ((*_PER_CLASS, "bin"), counts.transpose(2, 0, 1))}


@dataclass(frozen=True)
class Moments:
    """`means` and `variances` of each class's normalised activations."""

    classwise: ClassVar[bool] = True
    follows_picks: ClassVar[bool] = True
    summary: ClassVar = "moments"

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        from ncd.reduce.kernels.rows import moments

        means, variances = np.empty((2, len(block.counts), block.units))
        picks = np.empty(0, np.int32) if block.picks is None else block.picks
        moments(block.flat, picks, block.bounds, block.low, block.span, means, variances)
        return {"means": (_PER_CLASS, means.T), "variances": (_PER_CLASS, variances.T)}


@dataclass(frozen=True)
class Dominance:
    """`dominance`: for each pair of classes, 2·AUROC - 1 of the first against the second."""

    row_bytes: ClassVar[int] = 112

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        from ncd.reduce.kernels.ranks import in_single, keys_above_lowest, wins

        counts, keys = block.counts.astype(float), np.empty(block.bounds[-1], np.int64)
        pairs = np.outer(counts, counts)
        pairs[pairs == 0] = np.nan
        dominance = np.zeros((block.units, *pairs.shape))
        for unit, won in enumerate(dominance):
            if unit % 8 == 0:  # reading one column takes as long as reading eight
                columns = np.ascontiguousarray(block.values[:, unit : unit + 8])
            if len(keys) and block.high[unit] > block.low[unit]:
                own = keys[: keys_above_lowest(in_single(columns[:, unit % 8]), block.bounds, keys)]
                own.sort()
                wins(own, block.counts, won)
            won[:] = (won - won.T) / pairs
        return {"dominance": ((*_PER_CLASS, "other_label"), dominance)}


@dataclass(frozen=True)
class Outliers:
    """`outlier_scaled`: whether only a few samples reach beyond half of the unit's scale.

    A few is one sample in 1,000, or up to 3 but no more than one in 100.
    """

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        from ncd.reduce.kernels.rows import count_outside

        rows = int(block.bounds[-1])
        limits = np.full(TILE, np.inf, block.flat.dtype)
        limits[: block.units] = np.maximum(block.high, -block.low) / 2
        beyond = np.empty(TILE, np.int32)
        count_outside(block.flat, block.units, rows, limits, beyond)
        beyond = beyond[: block.units]
        few = max(rows // 1000, min(3, rows // 100))
        return {"outlier_scaled": (("unit",), (beyond > 0) & (beyond <= few))}


@dataclass(frozen=True)
class MaxScale:
    """The paper's scale: from the lowest to the highest activation, 0 included."""

    summary: ClassVar = "ranks"

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block. A scale is handed its block on this very scale."""
        return {"low": (("unit",), block.low), "high": (("unit",), block.high)}


@dataclass(frozen=True)
class QuantileScale:
    """A scale that outliers cannot set: from quantile `1 - quantile` to `quantile`, 0 included.

    A unit so sparse that both quantiles are 0 keeps the paper's scale.

    Example:
        >>> acts = ncd.from_arrays({"relu": [[0.0], [1.0], [2.0], [3.0], [900.0]]})
        >>> ncd.profile(acts, scale=ncd.QuantileScale(0.75))["high"].item()
        3.0
    """

    quantile: float = 0.999
    row_bytes: ClassVar[int] = TILE + 8

    def __post_init__(self) -> None:
        share("quantile", self.quantile, above=0.5)

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        low = quantile_of(block, 1 - self.quantile) if block.low.any() else block.low
        return scale_between(low, quantile_of(block, self.quantile), block)


def scale_between(low: np.ndarray, high: np.ndarray, block: Block) -> Statistics:
    """What `QuantileScale` gives for these quantiles, of a block that is on the paper's scale."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    low, high = np.where(high > low, (low, high), (block.low, block.high))
    return {"low": (("unit",), low), "high": (("unit",), high)}


def quantile_of(block: Block, level: float) -> np.ndarray:
    """Each unit's quantile over all rows, as `numpy.quantile` defines it."""
    place = np.array([level * (block.bounds[-1] - 1)])
    pair = _order_statistics(block, block.bounds[[0, -1]], np.floor(place), np.ceil(place))
    below, above = pair[0, :, : block.units].astype(float)
    return below + (above - below) * (place % 1)


def _order_statistics(
    block: Block, bounds: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    from ncd.reduce.kernels.select import order_statistics

    ranks = np.stack([first, second], axis=1).astype(np.int64)
    return order_statistics(block.flat, block.units, block.picks, bounds, ranks)
