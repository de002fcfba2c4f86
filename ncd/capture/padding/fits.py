"""The ways in which a mask of the inputs may say which of a layer's positions are real."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from ncd.capture.batches import POSITION_MASK
from ncd.capture.checks.trials import UNCHECKED
from ncd.capture.padding.signals import Signal, Trust
from ncd.core.errors import NcdError


def one_to_one(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    """The layer has the mask's positions, perhaps flattened or in windows."""
    sizes, own = ([size for size in shape if size > 1] for shape in (grid, mask.shape[1:]))
    fits = sizes == own or (1 in (len(sizes), len(own)) and math.prod(sizes) == math.prod(own))
    return mask.reshape(-1, *grid) if fits else None


def _after_others(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    """Tokens stand before the input's, or a convolution makes every item longer or shorter."""
    if max(grid) < math.prod(grid) or mask.shape[1:-1] == grid:
        return None
    extra = math.prod(grid) - mask[0].numel()
    return functional.pad(mask.flatten(1), (extra, 0), value=True).view(-1, *grid)


def _before_others(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    turned = _after_others(mask.flatten(1).flip(1), grid)
    return None if turned is None else turned.flatten(1).flip(1).view(-1, *grid)


def _on_first_axes(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    """Each of the mask's positions has several, as a frame has its pixels."""
    each, rest = divmod(math.prod(grid), mask[0].numel())
    return None if rest else mask.flatten(1).repeat_interleave(each, 1).view(-1, *grid)


def _on_last_axes(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    times, rest = divmod(math.prod(grid), mask[0].numel())
    return None if rest else mask.flatten(1).repeat(1, times).view(-1, *grid)


def _on_pairs(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    """The layer has a position for each pair of them, as attention weights do."""
    return (
        mask[:, :, None] & mask[:, None]
        if grid == 2 * tuple(mask.shape[1:]) and mask.ndim == 2
        else None
    )


def on_groups(mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
    """The layer has a position for each word, and the mask one for each of its letters."""
    return mask.any(-1) if mask.ndim > 2 and mask.shape[1:-1] == grid else None


class Fit(NamedTuple):
    """One way to lay a mask over a layer's positions.

    Attributes:
        extra: How many more positions the layer must have, where the way depends on that.
    """

    way: Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor | None]
    extra: int | None = None

    def __call__(self, mask: torch.Tensor, grid: tuple[int, ...]) -> torch.Tensor | None:
        """The layer's mask, or None if the sizes do not allow this way."""
        fits = self.extra in (None, math.prod(grid) - math.prod(mask.shape[1:]))
        return self.way(mask, grid) if fits else None


ONE_TO_ONE = Fit(one_to_one)


def possible_fits(mask: torch.Tensor, grid: tuple[int, ...]) -> list[Fit]:
    """Every way. All but the first hold only where a trial has shown them to."""
    extra = math.prod(grid) - mask[0].numel()
    shifted = [Fit(_after_others, extra), Fit(_before_others, extra)]
    return [
        ONE_TO_ONE,
        Fit(on_groups),
        Fit(_on_pairs),
        *shifted,
        Fit(_on_first_axes),
        Fit(_on_last_axes),
    ]


def ask_for_mask(layer: str, cause: str) -> NcdError:
    """The error for padding whose place in a layer is not known."""
    return NcdError(
        f"{cause} Say which positions of layer {layer!r} are real: add a mask named "
        f"{POSITION_MASK!r} to the batch's mapping, or beside its groups. Or use a batch size of "
        "1, or batches of equal lengths, without padding."
    )


def does_not_fit(layer: str, signal: Signal, mask: torch.Tensor, grid: tuple[int, ...]) -> NcdError:
    """The error for padding whose mask cannot be laid over a layer."""
    if signal.in_doubt:
        return NcdError(f"{ask_for_mask(layer, in_doubt(signal))} {UNCHECKED}")
    return ask_for_mask(
        layer,
        f"The batch is padded, as {signal} shows for the positions {tuple(mask.shape[1:])}, and it "
        f"is not known where that padding lies among the layer's positions {grid}.",
    )


def in_doubt(signal: Signal) -> str:
    """What to say of padding that may be data."""
    if signal.trust is Trust.POSSIBLE:
        return (
            f"It cannot be shown whether {signal} says where padding is. If it does not, add a "
            f"{POSITION_MASK!r} that is all true."
        )
    return (
        f"The items in {signal} end in runs of one value, which may be padding. If those are data, "
        f"add a {POSITION_MASK!r} that is all true."
    )
