"""What a reducer is given, and what it gives back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ncd.core.errors import NcdError
from ncd.store.sources import TILE

CLASS_DIMS = ("label", "other_label")
Statistics = dict[str, tuple[tuple[str, ...], np.ndarray]]


@dataclass(frozen=True)
class Block:
    """Every sample of up to 64 units of one layer, with the rows ordered by class.

    Attributes:
        bounds: Class `k` has the rows `bounds[k]` to `bounds[k + 1]`. A class may have none.
        low: Per unit, the value that is normalised to 0.
        high: Per unit, the value that is normalised to 1. Equal to `low` for a dead unit.
        picks: None, unless the reducer `follows_picks`. Row `i` may then be `values[picks[i]]`.

    Example:
        >>> import numpy as np
        >>> block = ncd.Block.of(np.array([[4.0], [1.0], [2.0]]), np.array([2, 0, 1]), classes=3)
        >>> block.normalise(block.values).ravel().tolist()
        [0.25, 0.5, 1.0]
    """

    # The rows, flat, followed by the slack that the kernels may read past the last one.
    flat: np.ndarray
    bounds: np.ndarray
    low: np.ndarray
    high: np.ndarray
    picks: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray, labels: np.ndarray, classes: int) -> "Block":
        """Build a block on the paper's scale from `samples × units` and integer labels."""
        if np.shape(values)[1] > TILE:
            raise NcdError(f"A block has at most {TILE} units. Use ncd.profile for wider layers.")
        rows = np.asarray(values, np.result_type(values, np.float32))[np.argsort(labels)]
        bounds = np.append(0, np.cumsum(np.bincount(labels, minlength=classes)))
        low, high = rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)
        return cls(with_slack(rows), bounds, low.astype(float), high.astype(float))

    @property
    def units(self) -> int:
        """How many units the block has."""
        return len(self.low)

    @property
    def values(self) -> np.ndarray:
        """The raw activations, `samples × units`: float32 or float64, finite, read-only."""
        rows = self.bounds[-1] if self.picks is None else self.picks.max(initial=-1) + 1
        return self.flat[: int(rows) * self.units].reshape(-1, self.units)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of samples per class."""
        return np.diff(self.bounds)

    @property
    def labels(self) -> np.ndarray:
        """The class index of each row."""
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    @property
    def span(self) -> np.ndarray:
        """`high - low`, but infinite for a dead unit, whose normalised values are thus 0."""
        return span_of(self.low, self.high)

    def normalise(self, raw: np.ndarray) -> np.ndarray:
        """Bring raw values, with units on the last axis, to the block's scale."""
        return (raw - self.low) / self.span

    def of_classes(self, start: int, stop: int) -> "Block":
        """The rows of a run of classes, uncopied."""
        first = self.bounds[start]
        bounds = self.bounds[start : stop + 1] - first
        if self.picks is not None:
            return replace(self, picks=self.picks[first : self.bounds[stop]], bounds=bounds)
        return replace(self, flat=self.flat[first * self.units :], bounds=bounds)


def span_of(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """What `h - low` is divided by to normalise it."""
    return np.where(high > low, high - low, np.inf)


def with_slack(values: np.ndarray) -> np.ndarray:
    """A flat, read-only copy, followed by the zeros that kernels may read past the last value."""
    flat = np.zeros(values.size + TILE, values.dtype)
    flat[: values.size].reshape(values.shape)[...] = values
    return read_only(flat)


def read_only(buffer: np.ndarray) -> np.ndarray:
    """A view that cannot be written to."""
    view = buffer.view()
    view.flags.writeable = False
    return view


def aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(size * dtype.itemsize + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: size * dtype.itemsize].view(dtype)


class Reducer(Protocol):
    """Turns a block into named statistics: `{name: (dims, array)}`.

    The first dimension is `"unit"`. A dimension named `"label"` or `"other_label"` runs over the
    classes. A reducer that gives `low` and `high` can be used as a `scale`. It may declare:

    - `classwise = True`, if its result for a class depends on that class alone. It then serves
      many groups in one call.
    - `summary = "ranks"`, if it reads only each class's lowest, highest and two middle values, or
      `"moments"`, if only its mean and variance. Many resamples then share one pass.
    - `follows_picks = True`, if it heeds `Block.picks`. Rows that many subsets share are then not
      copied for each.
    - `row_bytes`, the memory that it needs per row beside the block, for the budget.
    """

    def __call__(self, block: Block) -> Statistics:
        """Reduce one block."""
        ...
