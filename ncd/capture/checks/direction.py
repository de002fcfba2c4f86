"""Which way a layer's positions run, where the trace has lost them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ncd.capture.inputs import changed, input_at, is_dense
from ncd.capture.outputs import Path


def with_ends_changed(inputs: Any, axes: Mapping[Path, int], positions: int) -> Iterator[Any]:
    """The inputs with another start, and then with another end. Nothing if they have neither."""
    for path, items in axes.items():
        if is_dense(tensor := input_at(inputs, path)) and tensor.ndim > 1:
            others = [axis for axis in range(tensor.ndim) if axis != items]
            axis = max(others, key=lambda a: (tensor.shape[a] == positions, tensor.shape[a]))
            third = tensor.shape[axis] // 3
            for start in (0, -third) if third else ():
                twin = tensor.clone()
                twin.narrow(axis, start, third).copy_(tensor.narrow(axis, third, third))
                yield changed(inputs, {path: twin})
            return


def runs_backwards(own: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> bool:
    """Whether an item's `positions × units` follow its start later than they do its end."""
    if own.ndim != 2 or not own.shape == start.shape == end.shape:
        return False
    along = torch.linspace(0, 1, len(own), device=own.device)
    changes = [(each.float() - own.float()).nan_to_num().square().sum(1) for each in (start, end)]
    first, last = ((change * along).sum() / change.sum() for change in changes)
    return bool(first > last + 0.2)
