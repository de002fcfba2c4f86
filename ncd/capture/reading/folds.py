"""Where a layer's tensor has its items: on an axis, folded into one, or laid end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ncd.core.errors import NcdError


class Misfit(NcdError):
    """A batch does not fit what was learnt from earlier ones."""


class Fold(NamedTuple):
    """An axis that counts through `outer × items × inner`.

    Frames flattened item by item are `inner`, and a second crop of every item is `outer`.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether the axis holds the items and nothing else."""
        return self.outer == self.inner == 1

    def unfolded(self, tensor: torch.Tensor, items: int) -> torch.Tensor | None:
        """A view with the items first, and with `outer` and `inner` where the axis was.

        Items may have another number of rows than they had, if it is clear where those go.
        """
        each, rest = divmod(tensor.shape[self.axis], items)
        outer = each if self.outer > self.inner == 1 else self.outer
        unclear = each != self.outer * self.inner and (self.outer > 1) == (self.inner > 1)
        if rest or not each or each % outer or (unclear and items > 1):
            return None
        return tensor.unflatten(self.axis, (outer, items, each // outer)).movedim(self.axis + 1, 0)

    def unfolded_axis(self, axis: int) -> int:
        """Where another axis of the tensor lies in the unfolded view."""
        return axis + (1 if axis < self.axis else 2)


def folds(shape: Sequence[int], items: int) -> Iterator[Fold]:
    """Every fold that a shape allows, the plainest first."""
    yield from (Fold(axis) for axis, size in enumerate(shape) if size == items)
    for axis, size in enumerate(shape):
        each, rest = divmod(size, items)
        if each > 1 and not rest:
            inside = [n for n in range(2, min(each, 4096)) if not each % n]
            yield from (Fold(axis, n, each // n) for n in [1, *([each, *inside] * (items > 1))])


def by_owner(tensor: torch.Tensor, owners: torch.Tensor, items: int) -> list[torch.Tensor]:
    """Each item's rows, of a tensor whose rows belong to items in turn."""
    return list(tensor.split(owners.bincount(minlength=items).tolist()))
