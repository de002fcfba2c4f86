"""Notices a model that reorders its batch inside, as some do to pack sequences by length."""

from typing import Any

import torch

from ncd.capture.axes import REORDERED
from ncd.capture.batches import Batch
from ncd.capture.dry_run import with_items
from ncd.capture.hooks import Hooks
from ncd.capture.outputs import Leaf
from ncd.capture.state import state_kept
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError

_CHANGE = 0.05


def check_order(hooks: Hooks, batch: Batch) -> None:
    """If the model may reorder items, move them round, and refuse a layer that does not follow."""
    items = len(batch.labels)
    if items < 2 or REORDERED not in hooks.taps[0].site.marks:
        return
    order = [*range(1, items), 0]
    if (moved := with_items(hooks.runner.prepared(batch.inputs), items, order)) is None:
        return

    def summaries(inputs: Any) -> dict[str, torch.Tensor]:
        found = {}

        def keep(tap: Tap, value: Leaf) -> None:
            values = tap.arranged(value, items)[0]
            found[tap.name] = values.reshape(items, -1, values.shape[-1]).nanmean(1)

        with state_kept(hooks.runner.model):
            hooks.run(inputs, keep, copy=True)
        return found

    first = summaries(batch.inputs)
    try:
        second = summaries(moved)
    except (RuntimeError, ValueError, AssertionError):
        return  # it insists on the order given, so it does not sort
    strays = [name for name in first if _differ(first[name][order], second[name])]
    again = summaries(batch.inputs) if strays else {}
    for name in strays:
        if not _differ(first[name], again[name]):  # else it is random even in eval mode
            raise NcdError(
                f"The rows of layer {name!r} do not follow their items when these change places, "
                "so the model reorders its batch, and rows would get other items' labels. Record "
                "a layer after the order is restored, or use batches of one item."
            )


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By more than a share of what tells the items apart, and by more than rounding."""
    spread = _CHANGE * (first - first.mean(0)).norm() + 0.01 * first.norm()
    return bool((first - second).norm() > spread)
