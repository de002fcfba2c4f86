"""`Capture`: turns each batch into the rows of some layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ncd.capture.batches import Batch
from ncd.capture.hooks import Hooks
from ncd.capture.model import Runner
from ncd.capture.order import check_order
from ncd.capture.outputs import Leaf
from ncd.capture.padding import PaddingCheck
from ncd.capture.samples import Samples
from ncd.capture.state import state_kept
from ncd.capture.taps import Tap, make_taps
from ncd.store.journal import Columns


class Capture:
    """Turns each batch into the rows of some layers.

    Attributes:
        views: Each layer's view, in the order of the layers.
        steady: Whether the model gives the same values whenever it runs a batch.
    """

    def __init__(self, hooks: Hooks, first: Batch, check_rows: bool) -> None:
        self._hooks = hooks
        self.views = {tap.name: tap.view_spec for tap in hooks.taps}
        self._check_padding = PaddingCheck(hooks) if check_rows else None
        if check_rows:
            check_order(hooks, first)
        with state_kept(hooks.runner.model):
            once, again = (self.rows(first, np.arange(len(first.labels)))[0] for _ in range(2))
        self.steady = all(torch.allclose(once[k], again[k], 0.01, 1e-4, True) for k in once)

    def rows(self, batch: Batch, items: np.ndarray) -> tuple[dict[str, torch.Tensor], Columns]:
        """Each layer's float32 `samples × units` on its device, valid until the next batch."""
        if self._check_padding:
            self._check_padding(batch)
        samples, found = Samples(batch, self._hooks), {}

        def take(tap: Tap, value: Leaf) -> None:
            found[tap.name] = samples.rows(tap, value).clone()

        self._hooks.run(batch.inputs, take, copy=True)
        return {name: found[name] for name in self.views}, samples.columns(items)


@contextmanager
def capturing(
    runner: Runner,
    layers: str | Sequence[str],
    view: Any,
    first: Batch,
    *,
    classes: Sequence[str] | None,
    check_rows: bool,
) -> Iterator[Capture]:
    """Find the layers on the first batch, and keep them hooked. Use it in `runner.observing()`."""
    with Hooks(runner, make_taps(runner, layers, view, first)).attached() as hooks:
        yield Capture(hooks, first, check_rows)
