"""The built-in views, which turn a layer's output into samples.

A view is called with `values`, shaped `(items, *positions, units)`, and with `mask`, shaped
`(items, *positions)` and true at real positions, or None. It returns `(items, units)` for one
sample per item, or `(items, *positions, units)` for one per position. It runs on the model's
device, and must not change `values`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

View = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Mean:
    """The mean over an item's real positions."""

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Pool."""
        axes = tuple(range(1, values.ndim - 1))
        if mask is None:
            return values.mean(axes)
        return values.where(real := mask.unsqueeze(-1), 0).sum(axes) / real.sum(axes)


@dataclass(frozen=True)
class Max:
    """The maximum over an item's real positions."""

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Pool."""
        real = values if mask is None else values.masked_fill(~mask[..., None], -torch.inf)
        return real.amax(tuple(range(1, values.ndim - 1)))


@dataclass(frozen=True)
class First:
    """An item's first real position, such as its CLS token, whichever side is padded."""

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Pick."""
        rows = values.flatten(1, -2)
        if mask is None:
            return rows[:, 0]
        return rows[torch.arange(len(rows)), mask.flatten(1).int().argmax(1)]


@dataclass(frozen=True)
class Last:
    """An item's last real position, where a causal model has seen all of it."""

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Pick."""
        rows = values.flatten(1, -2)
        if mask is None:
            return rows[:, -1]
        return rows[torch.arange(len(rows)), -1 - mask.flatten(1).int().flip(1).argmax(1)]


@dataclass(frozen=True)
class Positions:
    """One sample per position. With one label per item, each position takes its item's."""

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Keep every position."""
        return values


@dataclass(frozen=True)
class Pixels(Positions):
    """One sample per position, with the label at its centre and its share of each annotation."""

    resamples_labels: ClassVar[bool] = True


# The views that leave a layer without positions as it is.
POOLING = (Mean, Max, First, Last)
