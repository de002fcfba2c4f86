"""Tells items from positions, in a batch that has as many of the one as of the other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ncd.capture.batches import Batch
from ncd.capture.checks.closeness import difference
from ncd.capture.checks.splitting import ItemSplit, item_axes, splits
from ncd.capture.checks.trials import Trials
from ncd.capture.hooks import Hooks
from ncd.capture.inputs import input_at
from ncd.capture.padding.belief import Padding
from ncd.capture.reading.folds import folds

# Far more than any rounding, and far less than what sets two items apart.
_ALIKE = 0.05


def splits_to_try(hooks: Hooks, batch: Batch, *, runs: bool) -> tuple[list[ItemSplit], bool]:
    """The readings of a batch's inputs, likeliest first, and whether they might be time-major.

    `runs` is whether the model may be run to find out.
    """
    inputs, items = batch.inputs, len(batch.labels)
    found, second = splits(inputs, items), ItemSplit(item_axes(inputs, items, prefer=1))
    first = ItemSplit(item_axes(inputs, items))
    square = [
        input_at(inputs, path) for path in first.axes if first.axes[path] != second.axes.get(path)
    ]
    named = {tap.view_spec.layout for tap in hooks.taps} - {None}
    is_text = isinstance(inputs, Mapping) and inputs.keys() & {"input_ids", "attention_mask"}
    if items == 1 or is_text or not any(map(_may_be_sequences, square)) or found[0] != first:
        return found, False
    if named:
        return [second] if "sequence_first" in named else found, False
    sequential = [
        m for m in hooks.runner.model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention)
    ]
    time_major = any(not module.batch_first for module in sequential)
    if not runs:
        return [second] if time_major else found, False
    by_rows, by_columns = _outputs_follow(hooks, batch, [first, second])
    if by_rows != by_columns and (by_rows or time_major):
        return found if by_rows else [second], False
    if sequential:
        return [second] if time_major else found, False
    return found, True


def _may_be_sequences(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == (3 if value.is_floating_point() else 2)


def _outputs_follow(hooks: Hooks, batch: Batch, readings: list[ItemSplit]) -> list[bool]:
    """For each reading, whether the last item alone gives its part of the model's output."""
    items, trials = len(batch.labels), Trials(hooks, batch, ItemSplit(), Padding([], {}))
    if (whole := trials.output(batch.inputs)) is None:
        return [False] * len(readings)
    views = [fold.unfolded(whole, items) for fold in folds(whole.shape, items)]
    parts = [view[-1].flatten() for view in views if view is not None]
    outputs = [trials.output(split.take(batch.inputs, items, [items - 1])) for split in readings]
    return [
        alone is not None and any(difference(part, alone.flatten()) < _ALIKE for part in parts)
        for alone in outputs
    ]
