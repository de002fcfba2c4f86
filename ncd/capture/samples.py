"""The samples of one batch: every layer's rows, and the labels and groups that go with them."""

import math

import numpy as np
import torch

from ncd import labels as label_helpers
from ncd.capture.batches import Batch
from ncd.capture.hooks import Hooks
from ncd.capture.masks import mask_for
from ncd.capture.outputs import Leaf
from ncd.capture.taps import Tap
from ncd.capture.views import First, Last, Max, Mean, Positions
from ncd.core.errors import NcdError
from ncd.store.columns import labelled
from ncd.store.journal import Columns

_POOLING = (Mean, Max, First, Last)


class Samples:
    """Turns one batch's layer outputs into rows. The first layer sets the sample axis.

    Attributes:
        labels: One per item or position, with those to drop still in.
        keep: Which of `labels`, flattened, are samples; None if all are.
    """

    def __init__(self, batch: Batch, hooks: Hooks) -> None:
        self._hooks = hooks
        self.batch, self.items = batch, len(batch.labels)
        self.labels = batch.labels
        self.keep: np.ndarray | None = None
        self._first: tuple[str, tuple[int, ...]] | None = None

    def rows(self, tap: Tap, value: Leaf) -> torch.Tensor:
        """A layer's `samples × units`, on its own device. It may share memory with `value`."""
        values, own_mask = tap.arranged(value, self.items)
        if values.ndim == 2 and isinstance(tap.view, Positions):
            raise NcdError(
                f"Layer {tap.name!r} has one row per item, so it cannot give a sample per position "
                f"(the labels have the shape {self.batch.labels.shape}). Record it apart, with one "
                "label per item. For one-hot labels, pass their argmax."
            )
        if own_mask is not None and self.batch.labels.ndim == 2:
            values, own_mask = self._as_long_as_labels(values, own_mask)
        if values.ndim > 2 or not isinstance(tap.view, _POOLING):
            values = self._viewed(tap, values if values.ndim > 2 else values[:, None], own_mask)
        grid = tuple(values.shape[1:-1])
        if self._first is None:
            self._first = (tap.name, grid)
            self._match_labels(tap, grid, own_mask)
        elif grid != self._first[1]:
            raise NcdError(
                f"Layer {self._first[0]!r} has the positions {self._first[1]}, and {tap.name!r} "
                f"has {grid}. The layers of a recording share their samples: record them apart."
            )
        if grid:
            self._check_within(tap, own_mask, grid)
            values = values.flatten(0, -2)
        return values if self.keep is None else values[torch.from_numpy(self.keep)]

    def columns(self, item_numbers: np.ndarray) -> Columns:
        """The label, item, position and groups of each row."""
        positions = math.prod(self.labels.shape[1:])
        if self.labels.ndim == 1:
            found = {"item": item_numbers, "position": np.full(self.items, -1, np.int32)}
        else:
            within = np.arange(positions, dtype=np.int32)
            found = {
                "item": item_numbers.repeat(positions),
                "position": np.tile(within, self.items),
            }
        found["label"] = self.labels.flatten()
        for name, values in self.batch.groups.items():
            if values.size not in (1, self.items) and values.shape != self.labels.shape:
                raise NcdError(f"Group {name!r} must have one value per item with this view.")
            found[name] = values.repeat(self.labels.size // values.size)
        return found if self.keep is None else {key: v[self.keep] for key, v in found.items()}

    def _viewed(self, tap: Tap, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if isinstance(tap.view, Positions):
            return values
        if mask is None:
            mask = mask_for(tap, tuple(values.shape[1:-1]), self.batch, self._hooks)
        if mask is not None and isinstance(tap.view, _POOLING) and self.labels.size == self.items:
            empty = ~mask.flatten(1).any(1).cpu().numpy() & labelled(self.labels).ravel()
            if empty.any():
                raise NcdError(f"Item {empty.argmax()} of a batch is all padding, but has a label.")
        result = tap.view(values, None if mask is None else mask.to(values.device))
        if not isinstance(result, torch.Tensor) or result.ndim < 2 or len(result) != self.items:
            raise NcdError(
                f"The view {tap.view_spec} must return a tensor of {self.items} items × units, "
                "or items × positions × units."
            )
        return result.float()

    def _match_labels(self, tap: Tap, grid: tuple[int, ...], mask: torch.Tensor | None) -> None:
        labels, shape = self.labels, (self.items, *grid)
        labelled_by_position = labels.shape == shape and bool(grid)
        if labels.shape == shape:
            pass
        elif labels.shape[1:] in ((), (1,)):
            labels = np.broadcast_to(labels.reshape(-1, *[1] * len(grid)), shape)
        elif grid and getattr(tap.view, "resamples_labels", False):
            one_channel = labels.ndim == len(shape) + 1 and labels.shape[1] == 1
            labels = label_helpers.from_mask(labels[:, 0] if one_channel else labels, grid)
        else:
            raise _mismatch(tap, labels.shape, grid)
        self.labels, keep = labels, labelled(labels)
        if grid and (labelled_by_position or mask is None):
            fits = self.batch.mask is not None and self.batch.mask.shape == shape
            # Labels that are given per position can mark the padding themselves, as -100.
            marked = labelled_by_position and not fits and not keep.all()
            mask = None if marked else mask_for(tap, grid, self.batch, self._hooks)
        if grid and mask is not None:
            keep = keep & mask.cpu().numpy()
        self.keep = None if keep.all() else keep.ravel()

    def _as_long_as_labels(
        self, values: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A ragged tensor is only as long as its longest item, and labels may be padded further."""
        extra = max(0, self.batch.labels.shape[1] - values.shape[1])
        pad = torch.nn.functional.pad
        return pad(values, (0, 0) * (values.ndim - 2) + (0, extra)), pad(mask, (0, extra))

    def _check_within(self, tap: Tap, mask: torch.Tensor | None, grid: tuple[int, ...]) -> None:
        if mask is not None and mask.shape[1:] == grid:
            beyond = ~mask.numpy().ravel()
            if (beyond if self.keep is None else beyond & self.keep).any():
                raise NcdError(
                    f"Some labels lie past the end of their item in layer {tap.name!r}. "
                    "Label padding as -100."
                )


def _mismatch(tap: Tap, labels: tuple[int, ...], grid: tuple[int, ...]) -> NcdError:
    if not grid:
        mend = "Give one label per item, or use view='positions'."
    elif len(grid) > 1:
        mend = "To bring a class mask to the layer's grid, pass view='pixels'."
    else:
        mend = "Give one label per position: see ncd.labels.from_word_ids and from_intervals."
    gives = f"the positions {grid}" if grid else f"one row per item (view {str(tap.view_spec)!r})"
    return NcdError(
        f"The labels have the shape {labels}, and layer {tap.name!r} has {gives}. {mend}"
    )
