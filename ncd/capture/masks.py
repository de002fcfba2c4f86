"""Which of a layer's positions are real, by the masks of the batch or of the model."""

import math
from collections.abc import Mapping

import torch

from ncd.capture.axes import MASKED, REORDERED
from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.hooks import Hooks
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError


def mask_for(tap: Tap, grid: tuple[int, ...], batch: Batch, hooks: Hooks) -> torch.Tensor | None:
    """The mask of a layer's positions if some are padding. One that does not fit is an error."""
    mask = batch.mask
    if mask is None and MASKED in tap.site.marks and len(grid) == 1:
        if (mask := hooks.inner_mask) is None and batch.labels.ndim == 1:
            raise _ask_for_mask(
                tap, "The model masks padding in a later layer, but the batch has no mask."
            )
    elif batch.mask_name not in ("", POSITION_MASK) and not _is_masked(tap, batch):
        return None
    if mask is None or (math.prod(grid) == 1 and mask.shape[1:] != grid) or mask.all():
        return None
    if mask.shape != (len(batch.labels), *grid):
        raise _ask_for_mask(
            tap,
            f"The batch is padded, and its mask has the shape {tuple(mask.shape)}, but the "
            f"layer has the positions {grid}. Batches of equal lengths need no mask.",
        )
    return mask


def _is_masked(tap: Tap, batch: Batch) -> bool:
    """Whether the batch's mask is about this layer, in a model with several kinds of input."""
    assert isinstance(batch.inputs, Mapping)
    assert batch.mask is not None
    origins = tap.site.seen.origins - {MASKED, REORDERED} or set(batch.inputs)
    seconds = [key for key in origins if key.endswith(("_attention_mask", "_input_ids"))]
    masks = [batch.mask, *(batch.inputs[key] for key in seconds if key.endswith("mask"))]
    if seconds and not all(each.all() for each in masks):
        raise _ask_for_mask(tap, f"The batch has both {batch.mask_name!r} and {min(seconds)!r}.")
    shapes = [getattr(batch.inputs.get(key), "shape", None) for key in origins]
    return any(
        s is None or (len(s) < 4 and batch.mask.shape[-1] in s) or s[:2] == batch.mask.shape
        for s in shapes
    )


def _ask_for_mask(tap: Tap, cause: str) -> NcdError:
    return NcdError(
        f"{cause} Say which positions of layer {tap.name!r} are real: add a mask named "
        f"{POSITION_MASK!r} to the batch's mapping, or beside its groups."
    )
