"""The samples of one batch: every layer's rows, and the labels and groups that go with them."""

import math
from fractions import Fraction

import numpy as np
import torch

from ncd import labels as label_helpers
from ncd.capture.batches import Batch
from ncd.capture.checks.closeness import as_real
from ncd.capture.checks.trials import UNCHECKED
from ncd.capture.reading.layouts import Arranged
from ncd.capture.reading.reader import LayerReader
from ncd.capture.taps import Tap
from ncd.capture.views import POOLING
from ncd.core.errors import NcdError
from ncd.store.columns import ALL, ANNOTATIONS, Columns, labelled
from ncd.store.masks import side_by_side


class Samples:
    """Turns one batch's layers into rows. The first layer sets the sample axis.

    Attributes:
        labels: One per item or position, with those to drop still in.
        keep: Which of `labels`, flattened, are samples; None if all are.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch, self.items = batch, len(batch.labels)
        self.labels, self._described = batch.labels, batch.grid
        self.keep: np.ndarray | None = None
        self._first: tuple[Tap, tuple[int, ...]] | None = None
        self._covered: tuple[Fraction, ...] = ()

    @property
    def grid(self) -> tuple[int, ...]:
        """The axes of an item's samples."""
        return self.labels.shape[1:]

    def rows(self, reader: LayerReader, found: Arranged, *, checks: bool) -> torch.Tensor:
        """A layer's `samples × units`, on its own device. It may share memory with `found`."""
        tap, layout = reader.tap, reader.layout
        assert layout
        if found.values.dtype != torch.float32:
            if found.values.is_complex():
                raise NcdError(f"Layer {tap.name!r} is complex. Record a real-valued layer.")
            found = found._replace(values=as_real(found.values))
        if self._described:
            found = self._on_grid_of_labels(found, ragged=not layout.fold)
        values, mask = self._viewed(tap, found)
        grid = tuple(values.shape[1:-1])
        if checks and grid and not reader.in_order and self._varies_within_items():
            raise NcdError(
                f"The positions of layer {tap.name!r} are in another order than those of the "
                "inputs: the model flips, shifts or transposes them. They would get other "
                "positions' labels, groups or annotations. Record a layer where the order is "
                f"restored. {UNCHECKED}"
            )
        covered = layout.cells.covered if layout.cells and layout.cells.grid == grid else ()
        if self._first is None or self._first[0] is tap:
            self._first, self._covered = (tap, grid), covered
            self._match_labels(tap, grid, mask, ragged=not layout.fold)
        elif grid != self._first[1]:
            raise NcdError(
                f"Layer {self._first[0].name!r} has the positions {self._first[1]}, and "
                f"{tap.name!r} has {grid}. The layers of a recording share their samples: record "
                "them apart, as ncd.record_by_grid does in one call."
            )
        elif covered and not self._covered:  # the convolution that cuts the patches came first
            self._covered = covered
            self._match_labels(tap, grid, mask, ragged=not layout.fold)
        if self._described:
            self._check_others(tap, grid, resampled=tap.resamples and not layout.mixes_axes)
        if grid:
            self._check_real(tap, mask)
            values = values.flatten(0, -2)
        return values if self.keep is None else values[torch.from_numpy(self.keep)]

    def columns(self, item_numbers: np.ndarray) -> Columns:
        """The label, item, position, groups and annotations of each row."""
        positions = math.prod(self.labels.shape[1:])
        found: Columns
        if self.labels.ndim == 1:
            found = {"item": item_numbers, "position": np.full(self.items, -1, np.int32)}
        else:
            within = np.arange(positions, dtype=np.int32)
            found = {
                "item": item_numbers.repeat(positions),
                "position": np.tile(within, self.items),
            }
        size = self.labels.size
        found["label"] = self.labels.flatten() if self.batch.labelled else np.full(size, ALL)
        for name, values in self.batch.groups.items():
            found[name] = values.repeat(size // values.size)
        if self.batch.annotations:
            found[ANNOTATIONS] = side_by_side(
                self.batch.annotations.values(), self.grid, self._covered
            )
        return found if self.keep is None else {key: v[self.keep] for key, v in found.items()}

    def _varies_within_items(self) -> bool:
        return math.prod(self._described) > 1

    def _on_grid_of_labels(self, found: Arranged, *, ragged: bool) -> Arranged:
        """Lay the positions out as the labels are, where that is only a matter of form."""
        (values, mask), grid = found, self._described
        if ragged and len(grid) == 1 and mask is not None:
            # A ragged tensor is only as long as its longest item, and labels may be longer.
            extra, pad = max(0, grid[0] - values.shape[1]), torch.nn.functional.pad
            return Arranged(pad(values, (0, 0, 0, extra)), pad(mask, (0, extra)))
        in_windows = len(grid) == 1 < len(found.grid) and grid[0] == math.prod(found.grid) > 1
        same_sizes = [n for n in grid if n > 1] == [n for n in found.grid if n > 1]
        if found.grid and (in_windows or same_sizes) and self._varies_within_items():
            shape = (self.items, *grid)
            return Arranged(
                values.reshape(*shape, -1), None if mask is None else mask.reshape(shape)
            )
        return found

    def _viewed(self, tap: Tap, found: Arranged) -> Arranged:
        """The view's result, with the mask of its positions if it keeps them."""
        values, mask = found
        if values.ndim == 2 and type(tap.view) in POOLING:
            return found
        given = values if found.grid else values[:, None]
        result = tap.view(given, None if mask is None else mask.to(values.device))
        if not isinstance(result, torch.Tensor) or result.ndim < 2 or len(result) != self.items:
            raise NcdError(
                f"The view {tap.view_spec} must return a tensor of {self.items} items × units, "
                "or items × positions × units."
            )
        if result.ndim == 2:
            if mask is not None and not self._varies_within_items():
                has_any = mask.cpu().numpy().reshape(self.items, -1).any(1)
                empty = ~has_any & labelled(self.batch.labels).ravel()
                if empty.any():
                    raise NcdError(
                        f"Item {empty.argmax()} of a batch is all padding, but has a label. "
                        "Leave it out, or give it the label -100."
                    )
            return Arranged(result.float())
        if not found.grid and result.shape[1:-1] == (1,):
            if self._varies_within_items():
                raise NcdError(
                    f"Layer {tap.name!r} has one row per item, so it cannot give a sample per "
                    f"position (the batch describes the positions {self._described}). Record it "
                    "apart, with one label per item, and no groups or annotations per position."
                )
            return Arranged(result[:, 0].float())
        if mask is not None and result.shape[1:-1] != found.grid:
            if labelled(self.batch.labels).all() or self.batch.labels.size == self.items:
                raise NcdError(
                    f"The batch is padded, and the view {tap.view_spec} gives layer {tap.name!r} "
                    "other positions. Give a label for each of those, and -100 for padding."
                )
            mask = None
        return Arranged(result.float(), mask)

    def _match_labels(
        self, tap: Tap, grid: tuple[int, ...], mask: torch.Tensor | None, *, ragged: bool
    ) -> None:
        labels, shape = self.batch.labels, (self.items, *grid)
        if labels.shape == shape:
            # Labels are as long as their items, where no mask lets them run on into the padding.
            mask = None if ragged and self._varies_within_items() else mask
        elif labels.shape[1:] in ((), (1,)):
            labels = np.broadcast_to(labels.reshape(-1, *[1] * len(grid)), shape)
        elif grid and tap.resamples:
            one_channel = labels.ndim == len(shape) + 1 and labels.shape[1] == 1
            labels = labels[:, 0] if one_channel else labels
            ends = zip(labels.shape[1:], self._covered, strict=False)
            labels = labels[:, *(slice(math.ceil(size * share)) for size, share in ends)]
            labels = label_helpers.from_mask(labels, grid)
        else:
            raise _mismatch(tap, "The labels have", labels.shape, grid)
        self.labels, keep = labels, labelled(labels)
        keep = keep if mask is None else keep & mask.cpu().numpy()
        self.keep = None if np.count_nonzero(keep) == keep.size else keep.ravel()

    def _check_others(self, tap: Tap, grid: tuple[int, ...], *, resampled: bool) -> None:
        for name, values in self.batch.groups.items():
            if values.size not in (1, self.items) and values.shape[1:] != grid:
                mend = "It must have one value per item with this view"
                mend += ", or one per position." if grid else "; or use view='positions'."
                raise _mismatch(tap, f"Group {name!r} has", values.shape, grid, mend)
        for key, mask in self.batch.annotations.items():
            if not mask.fits(grid, resampled=resampled):
                if not grid:
                    mend = "Give them per item, or use view='positions' or view='pixels'."
                elif tap.resamples:
                    mend = (
                        "It is not known where the layer's positions lie in the masks. Record a "
                        "layer that keeps the masks' axes, or annotate the layer's own positions."
                    )
                else:
                    mend = (
                        "Give them for the layer's positions, or pass view='pixels', which gives "
                        "each position the share of it that a mask covers."
                    )
                shape = (self.items, *mask.grid)
                raise _mismatch(tap, f"The annotations {key!r} are for", shape, grid, mend)

    def _check_real(self, tap: Tap, mask: torch.Tensor | None) -> None:
        if mask is not None:
            beyond = ~mask.cpu().numpy().ravel()
            if (beyond if self.keep is None else beyond & self.keep).any():
                raise NcdError(
                    f"Some labels lie past the end of their item in layer {tap.name!r}. Label "
                    "padding as -100, and record layers of different sequences apart."
                )


def _mismatch(
    tap: Tap, subject: str, shape: tuple[int, ...], grid: tuple[int, ...], mend: str = ""
) -> NcdError:
    if not grid:
        usual = "Give one label per item, or use view='positions'."
    elif len(grid) > 1 or len(shape) > 2:
        usual = "To bring a class mask to the layer's grid, pass view='pixels'."
    else:
        usual = "Give one label per position: see ncd.labels.from_word_ids and from_intervals."
    gives = f"the positions {grid}" if grid else f"one row per item (view {str(tap.view_spec)!r})"
    return NcdError(
        f"{subject} the shape {shape}, and layer {tap.name!r} has {gives}. {mend or usual}"
    )
