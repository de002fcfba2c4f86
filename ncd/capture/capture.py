"""`Capture`: turns each batch into the rows that its items get when they run alone, unpadded.

Most batches cost one pass. One that shows something new, such as the first padding, is traced, and
a few of its items are tried alone. The layers are then read in the way that agrees with the trials.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch

from ncd.capture.batches import Batch
from ncd.capture.checks.closeness import rounding
from ncd.capture.checks.passes import Pass
from ncd.capture.checks.planning import Planner
from ncd.capture.checks.trials import sketches, unsteady
from ncd.capture.dry_run import DryRun
from ncd.capture.hooks import Hooks
from ncd.capture.layers import find_sites
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf
from ncd.capture.padding.fits import ask_for_mask
from ncd.capture.reading.folds import Misfit
from ncd.capture.reading.layouts import Arranged
from ncd.capture.reading.reader import LayerReader
from ncd.capture.reading.samples import Samples
from ncd.capture.state import SavedState
from ncd.capture.taps import Tap, make_taps
from ncd.core.errors import NcdError
from ncd.store.columns import check_no_class_is_dropped

Result = TypeVar("Result")
Take = Callable[[LayerReader, Arranged], Result]


class Capture:
    """Turns each batch into the rows of some layers.

    Attributes:
        views: Each layer's view, in the order of the layers.
        fails_later: Whether the model fails once it is past them.
    """

    def __init__(
        self, hooks: Hooks, dry: DryRun, first: Batch, classes: Sequence[str], check_rows: bool
    ) -> None:
        self.hooks, self.views = hooks, {tap.name: tap.view_spec for tap in hooks.taps}
        self.readers = {tap: LayerReader(tap) for tap in hooks.taps}
        self._planner = Planner(hooks, dry, check_rows)
        self._dry, self._first, self.fails_later = dry, first, dry.fails_later
        self._signed_classes = [name for name in classes if name.startswith("-")]

    @cached_property
    def steady(self) -> bool:
        """Whether the model gives the same values whenever it runs a batch."""
        if self._planner.checks:
            return True  # or else the first batch is refused
        state = SavedState(self.hooks.runner.model)
        try:
            stop, inputs = self._dry.fails_later, self._first.inputs
            once, again = (sketches(self.hooks, inputs, stop=stop) for _ in range(2))
        finally:
            state.restore()
        return not unsteady(once, again, self._planner.rounding)

    def rows(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Samples]:
        """Each layer's float32 `samples × units` on its device, valid until the next batch."""
        check_no_class_is_dropped(batch.labels, self._signed_classes)
        samples = Samples(batch)

        def take(reader: LayerReader, found: Arranged) -> torch.Tensor:
            rows = samples.rows(reader, found, checks=self._planner.checks)
            # The rest of the pass may change the layer's tensor in place.
            is_last = self.hooks.stops and not self.hooks.waiting
            return rows if is_last or not _share_memory(rows, found.values) else rows.clone()

        return self.read(batch, take), samples

    def grids(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        """The axes of an item's samples, if each layer were recorded alone."""

        def take(reader: LayerReader, found: Arranged) -> tuple[int, ...]:
            (samples := Samples(batch)).rows(reader, found, checks=self._planner.checks)
            return samples.grid

        return self.read(batch, take)

    def read(self, batch: Batch, take: Take[Result]) -> dict[str, Result]:
        """Run a batch, and hand `take` each layer's values while they are fresh."""
        news = self._planner.note(batch := batch.with_tensors())
        if now := self._planner.routine(batch, news, self._is_known):
            try:
                return self._run(now, take)
            except Misfit:
                if not now.repeatable:
                    raise
        errors = []
        for plan in self._planner.full_trials(batch, news):
            try:
                results = self._run(plan(), take)
            except NcdError as error:
                errors.append(error)
            else:
                self._planner.passed(batch)
                return results
        raise errors[0]

    def _is_known(self, shapes: Hashable) -> bool:
        return all(reader.knows(shapes) for reader in self.readers.values())

    def _run(self, now: Pass, take: Take[Result]) -> dict[str, Result]:
        planner, inner, results = self._planner, self.hooks.inner, {}
        has_no_mask = inner.is_watched and now.batch.mask is None and not now.masks
        may_hide_padding = (
            has_no_mask and now.batch.labels.ndim == 1 and not planner.has_stated_padding
        )

        before_mask: dict[tuple[int, ...], Tap] = {}

        def handle(tap: Tap, value: Leaf) -> None:
            reader, own = self.readers[tap], planner.with_inner_mask(now)
            if now.lesson:
                planner.rounding = rounding(planner.rounding, now.lesson.tracer.dtypes)
                reader.learn(value, own, now.lesson, planner.rounding)
            found = reader.read(value, own)
            results[tap.name] = take(reader, found)
            if may_hide_padding and inner.latest is None and len(found.grid) == 1:
                before_mask[found.grid] = tap
                self.hooks.stops &= self._dry.fails_later  # the pass must reach the mask

        tracer = now.lesson.tracer if now.lesson else None
        self.hooks.run(now.batch.inputs, handle, copy=now.repeatable, stop=now.stops, tracer=tracer)
        for mask in inner.seen:
            if (tap := before_mask.get(tuple(mask.shape[1:]))) and not mask.all():
                cause = "The model masks padding in a later layer, but the batch has no mask."
                raise ask_for_mask(tap.name, cause)
        return {name: results[name] for name in self.views}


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
    sites, dry = find_sites(runner, layers, (first := first.with_tensors()).inputs)
    hooks = Hooks(runner, make_taps(sites, view, first, classes))
    with ExitStack() as stack:
        given = first.mask if first.mask is None else first.mask.cpu()
        if any(given is None or not given.equal(mask.cpu()) for mask in dry.inner.seen):
            hooks.inner.attach(runner.model, stack)
        hooks.attach(stack)
        yield Capture(hooks, dry, first, classes or (), check_rows)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
