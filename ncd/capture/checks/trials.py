"""Trial passes: a few of a batch's items, run alone, without padding, or in another order."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.calling import keywords_of
from ncd.capture.checks.closeness import difference, is_out_of_memory, sketch
from ncd.capture.checks.direction import with_ends_changed
from ncd.capture.checks.graphs import graph_of_each_node, holds_graph
from ncd.capture.checks.splitting import ItemSplit
from ncd.capture.hooks import Hooks
from ncd.capture.inputs import map_tensors, tensors_in
from ncd.capture.outputs import Leaf, leaves
from ncd.capture.padding.belief import Effect, Padding, is_corner
from ncd.capture.padding.signals import Signal, Trust
from ncd.capture.padding.targets import Masks, can_cut
from ncd.capture.reading.layouts import Items
from ncd.capture.state import SavedState
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError
from ncd.store.columns import labelled

logger = logging.getLogger("ncd")

UNCHECKED = "To record it as it is, pass check_rows=False."
Kind = Literal["alone", "unpadded", "refilled", "moved", "labelled", "changed"]
Sketches = dict[Tap, torch.Tensor]


@dataclass
class Trial:
    """One trial pass.

    Attributes:
        chosen: The batch's item at each place of the pass.
        cut: The signals whose padding it went without.
        inner: The model's own mask as each layer ran.
    """

    kind: Kind
    chosen: Sequence[int]
    items: Items
    cut: Iterable[Signal] = ()
    values: dict[Tap, Leaf] = field(default_factory=dict)
    inner: dict[Tap, torch.Tensor | None] = field(default_factory=dict)


class Trials:
    """Runs the trials of one batch, and leaves the model's state as it was."""

    def __init__(self, hooks: Hooks, batch: Batch, split: ItemSplit, padding: Padding) -> None:
        self._hooks, self._batch, self._split, self._padding = hooks, batch, split, padding
        self._size = len(batch.labels)
        self._error: Exception | None = None

    def alone(self, item: int, masks: Masks, *, stop: bool) -> Trial:
        """Run an item without its padding, or else with other values in that."""
        return self._first_that_runs(self._forms_alone(item, masks), stop)[0]

    def moved(self, pair: Iterable[int], *, stop: bool) -> list[Trial]:
        """Run two items in the other order. A model that insists on their order does not sort."""
        if self._split.linked:
            return self._renumbered(stop)
        for order in (sorted(pair, reverse=True), [*range(self._size)][::-1]):
            if self._runs(*(form := self._form("moved", order)), stop):
                return [form[0]]
        return []

    def twins(self, item: int, masks: Masks, *, stop: bool) -> list[Trial]:
        """Run an item beside another, and then beside itself with other values in its padding.

        Both passes have the same shapes, and so the same kernels.
        """
        padded = {signal: mask for signal, mask in masks.items() if not mask[item].all()}
        if any(signal.trust in (Trust.PAD_ID, Trust.FILLER) for signal in padded):
            return []  # other values would be no padding
        others = [] if self._size == 1 else [item - 1 if item else 1]
        twin, inputs = self._form("alone", [item] * (len(others) + 1))
        refilled = self._padding.inputs(self._batch).refilled(padded, item, inputs)
        forms = [self._form("alone", [*others, item]), (twin, refilled)]
        return [trial for trial, _ in forms] if all(self._runs(*f, stop) for f in forms) else []

    def labelled(self, *, stop: bool) -> list[Trial]:
        """Run an item with its labels, if the model could make a decoder's inputs from them."""
        runner, batch = self._hooks.runner, self._batch
        readers = {module for module in runner.model.modules() if "labels" in keywords_of(module)}
        is_sequence = batch.labels.ndim == 2 and batch.labels.dtype.kind == "i"
        # A loss is never computed: other labels than the model's own could crash a GPU.
        before_loss = stop and all(tap.site.module not in readers for tap in self._hooks.taps)
        may_read = readers and batch.labels_may_be_input and not runner.forward
        if not (may_read and is_sequence and before_loss):
            return []
        trial, inputs = self._form("labelled", [0])
        labels = {"labels": torch.tensor(batch.labels[:1], device="cpu")}
        return [trial] if self._runs(trial, {**inputs, **labels}, stop) else []

    def ends_changed(self, *, stop: bool) -> list[Trial]:
        """Run the item with the most labels as it is, with another start, and with another end."""
        batch = self._batch
        if len(batch.grid) != 1 or batch.grid[0] < 3:
            return []
        by_mask = batch.mask is not None and batch.labels.size == self._size
        real: Any = batch.mask if by_mask else labelled(batch.labels)
        trial, inputs = self._form("changed", [int(real.reshape(self._size, -1).sum(1).argmax())])
        forms = [inputs, *with_ends_changed(inputs, self._split.axes, batch.grid[0])]
        found = [Trial("changed", trial.chosen, trial.items) for _ in forms]
        runs = all(self._runs(*pair, stop) for pair in zip(found, forms, strict=True))
        return found if runs and len(found) == 3 else []

    def repeated(self, *, whole: bool, rounding: float) -> tuple[list[Sketches], bool]:
        """Sketches of two passes in a row, and whether a pass may stop after the last layer."""
        everything = (self._form("alone", range(size)) for size in [self._size])  # made on demand
        forms = [] if self._split.linked else self._forms_alone(0, {})
        with self._state_kept():
            trial, inputs = self._first_that_runs(chain(forms, everything), not whole, undo=False)
            first = {tap: sketch(value) for tap, value in trial.values.items()}
            second, may_stop = stopped_twice(self._hooks, inputs, rounding)
        return [first, second], may_stop

    def effect(self, signal: Signal, mask: torch.Tensor, rounding: float, *, stop: bool) -> Effect:
        """What the model makes of the item that lacks most, without a signal's padding.

        A model that must `stop` after the layers shows only whether it takes that item.
        """
        real = mask.flatten(1)
        item = int(((~real).sum(1) * real.any(1)).argmax())
        (trial, alone), inputs = self._form("alone", [item]), self._padding.inputs(self._batch)
        own = {signal: mask}
        if not signal.target and not is_corner(mask[item]):  # holes can only hold other values
            forms = [inputs.refilled(own, item, alone)]
        else:
            forms = [inputs.unpadded(own, item, alone, widely=each) for each in (False, True)]
        if stop:
            runs = (self._runs(trial, each, stop) for each in forms)
            return Effect.UNKNOWN if any(runs) else Effect.FAILS
        whole = self.output(alone)
        short = next((each for each in map(self.output, forms) if each is not None), None)
        if whole is None or short is None:
            return Effect.FAILS
        if whole.shape == short.shape and whole.shape[1 : mask.ndim] == mask.shape[1:]:
            whole, short = whole[0][mask[item]], short[0][mask[item]]
        if difference(whole, short) <= rounding:
            return Effect.NONE
        ends = [slice(n) if real[item, 0] else slice(-n, None) for n in short.shape]
        is_part = whole.ndim == short.ndim and difference(whole[tuple(ends)], short) <= rounding
        return Effect.SHORTER if is_part else Effect.CHANGED

    def output(self, inputs: Any) -> torch.Tensor | None:
        """The first tensor of the model's output, or None if it does not take these inputs."""
        found: list[Any] = []
        runner = self._hooks.runner
        self._succeeds(lambda: found.append(runner.call(runner.prepared(inputs, copy=True))))
        tensors = [each for _, each in leaves(found) if isinstance(each, torch.Tensor)]
        return next((each for each in tensors if each.ndim and not each.is_nested), None)

    def _renumbered(self, stop: bool) -> list[Trial]:
        """Run a graph with its nodes in another order, and the first of several graphs alone."""
        if holds_graph(self._hooks.runner.model, self._size):
            return []  # which then could not follow
        graphs = graph_of_each_node(tensors_in(self._batch.inputs), self._size)
        forms = [self._form("moved", sorted(range(self._size), key=lambda n: (graphs[n], -n)))]
        if any(graphs):
            forms.append(self._form("alone", range(graphs.count(0))))
        moved = self._first_that_runs(forms[:1], stop)[0]
        return [moved, *(trial for trial, inputs in forms[1:] if self._runs(trial, inputs, stop))]

    def _forms_alone(self, item: int, masks: Masks) -> Iterator[tuple[Trial, Any]]:
        """The ways to run an item, best first. Some models take only one size of batch."""
        padded = self._padding.inputs(self._batch)
        cut = {signal: mask for signal, mask in masks.items() if can_cut(signal, mask[item])}
        for copies in dict.fromkeys((1, self._size)):
            trial, inputs = self._form("alone", [item] * copies)
            for widely in (False, True) if cut else ():
                unpadded = padded.unpadded(cut, item, inputs, widely=widely)
                yield Trial("unpadded", trial.chosen, trial.items, cut), unpadded
            if cut and self._batch.mask_name != POSITION_MASK:
                trial.kind, inputs = "refilled", padded.refilled(cut, item, inputs)
            yield trial, inputs

    def _form(self, kind: Kind, chosen: Sequence[int]) -> tuple[Trial, Any]:
        inputs = self._split.take(self._batch.inputs, self._size, list(chosen))
        items = Items(len(chosen), self._split.owners(inputs, len(chosen)))
        return Trial(kind, chosen, items), inputs

    def _first_that_runs(
        self, forms: Iterable[tuple[Trial, Any]], stop: bool, *, undo: bool = True
    ) -> tuple[Trial, Any]:
        for trial, inputs in forms:
            if self._runs(trial, inputs, stop, undo=undo):
                return trial, inputs
        if isinstance(self._error, NcdError):
            raise self._error
        raise NcdError(
            f"The model fails on one item of a batch ({self._error!r:.200}), so it cannot be shown "
            "that rows belong to their items. Give every input its items on the first axis. "
            + UNCHECKED
        ) from self._error

    def _runs(self, trial: Trial, inputs: Any, stop: bool, *, undo: bool = True) -> bool:
        def keep(tap: Tap, value: Leaf) -> None:
            trial.values[tap] = map_tensors(value, lambda _, tensor: tensor.clone())
            trial.inner[tap] = self._hooks.inner.latest

        return self._succeeds(lambda: self._hooks.run(inputs, keep, stop=stop), undo=undo)

    def _succeeds(self, run: Callable[[], Any], *, undo: bool = True) -> bool:
        """Run a pass. An error is an answer only if it is about the inputs, and so comes again."""
        errors = []
        for _ in range(2):
            try:
                with self._state_kept() if undo else nullcontext():
                    run()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
            else:
                if errors:
                    raise errors[0]
                return True
        logger.info("The model does not take a trial's inputs: %r", errors[0])
        self._error = errors[0]
        return False

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._hooks.runner.keeps_state:
                stack.callback(SavedState(self._hooks.runner.model).restore)
            yield


def sketches(hooks: Hooks, inputs: Any, *, stop: bool) -> Sketches:
    """A sketch of each layer, from one pass."""
    found: Sketches = {}
    hooks.run(inputs, lambda tap, value: found.update({tap: sketch(value)}), stop=stop)
    return found


def stopped_twice(hooks: Hooks, inputs: Any, rounding: float) -> tuple[Sketches, bool]:
    """Sketches of a pass that stops early, and whether the next one is none the worse for it."""
    state = SavedState(hooks.runner.model, values=False)
    first, second = (sketches(hooks, inputs, stop=True) for _ in range(2))
    if harms := unsteady(first, second, rounding):
        state.restore(everything=True)
    return first, not harms


def unsteady(first: Sketches, second: Sketches, rounding: float) -> bool:
    """Whether any layer's sketches differ between two passes."""
    return any(difference(first[tap], second[tap]) > rounding for tap in first)
