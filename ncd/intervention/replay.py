"""`Replay`: runs the part of a model before an ablation once, and then hands its outputs back.

A call of a module is kept if it holds no layer, leaves its arguments as they were, and returns
tensors of its own. Effects that this cannot see show when a replay is compared with a plain pass.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn

from ncd.capture.hooks import Handler, Hooks
from ncd.capture.inputs import is_dense, map_tensors, tensors_in
from ncd.capture.outputs import Leaf, children
from ncd.capture.state import is_script
from ncd.capture.taps import Tap
from ncd.core.budget import budget

logger = logging.getLogger("ncd")


class _Diverged(Exception):
    """The model does not do what it did in the intact pass."""


class _KeptOutput:
    """A copy of what a call returned."""

    def __init__(self, output: Any) -> None:
        self._originals = list(tensors_in(output).values())
        self._copy = map_tensors(output, lambda _, tensor: tensor.clone())
        self._tensors = list(tensors_in(self._copy).values())
        self._before, self._own = _versions(self._originals), _versions(self._tensors)
        self._is_changed_later = True

    def settle(self) -> None:
        """Note, once the pass is over, whether the model went on to change it in place."""
        self._is_changed_later = -1 in self._before or _versions(self._originals) != self._before
        self._originals = []

    def again(self) -> Any:
        if _versions(self._tensors) != self._own:
            raise _Diverged
        return map_tensors(self._copy, lambda _, t: t.clone() if self._is_changed_later else t)


@dataclass
class _KeptCall:
    """`held` counts the bytes that this call and those before it keep."""

    module: nn.Module
    held: int
    kept: _KeptOutput | None = None


class Replay:
    """Runs one batch at a time: intact, and then any number of times with changes.

    Attributes:
        works: Whether every replay that was checked agreed with a plain pass.
    """

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self.works = hooks, True
        self._calls: list[_KeptCall] = []
        self._around: Callable[..., Any] | None = None
        self._next = 0
        self._order: list[str] = []
        self._inputs = self._output = None
        # The layers up to which a replay has been checked: on this batch, and with a change.
        self._checked: set[str] = set()
        self._tried: set[str] = set()

    def attach(self, stack: ExitStack) -> None:
        """Stand before each module's `forward`, until the stack is closed."""
        for module in self._hooks.runner.model.modules():
            if not is_script(module):
                own = vars(module)
                if "forward" in own:
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward", None)
                own["forward"] = self._wrapped(module, module.forward)

    def intact(self, inputs: Any) -> Any:
        """The model's output for a new batch."""
        self._inputs, self._calls, self._order, self._checked = inputs, [], [], set()
        around = self._keep if self.works else None
        self._output = self._pass(lambda tap, _: self._order.append(tap.name), around)
        for call in self._calls:
            if call.kept:
                call.kept.settle()
        return self._output

    def changed(self, layers: Collection[str], handler: Handler) -> Any:
        """The output when `handler` changes some layers of that batch."""
        first = min(layers, key=self._order.index)
        if self.works:
            with suppress(Exception):  # if it is the model's own, the plain pass raises it again
                if first not in self._checked:
                    _require_alike(self._replayed(first, lambda *_: None), self._output)
                    self._checked.add(first)
                output = self._replayed(first, handler)
                if first not in self._tried:
                    _require_alike(output, self._pass(handler, None))
                    self._tried.add(first)
                return output
            logger.info("A replay differs from a plain pass, so the whole model runs each time.")
            self.works, self._calls = False, []
        return self._pass(handler, None)

    def _replayed(self, first: str, handler: Handler) -> Any:
        def handle(tap: Tap, value: Leaf) -> Leaf | None:
            if tap.name == first:
                self._around = None
            return handler(tap, value)

        return self._pass(handle, self._hand_back)

    def _pass(self, handler: Handler, around: Callable[..., Any] | None) -> Any:
        self._around, self._next = around, 0
        try:
            return self._hooks.run(self._inputs, handler)
        finally:
            self._around = None

    def _wrapped(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._around is None:
                return forward(*args, **kwargs)
            return self._around(module, forward, args, kwargs)

        return call

    def _keep(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        calls, place, visits = self._calls, len(self._calls), self._hooks.visits
        if not self._hooks.waiting:
            return forward(*args, **kwargs)
        calls.append(call := _KeptCall(module, calls[-1].held if calls else 0))
        given = list(tensors_in((args, kwargs)).values())
        before = list(map(id, given)), _versions(given)
        output = forward(*args, **kwargs)
        if self._hooks.visits == visits and _is_plain(output):
            after, own = list(tensors_in((args, kwargs)).values()), tensors_in(output).values()
            held = call.held + sum(each.nbytes for each in own)
            untouched = (list(map(id, after)), _versions(after)) == before
            if own and untouched and not _storages(own) & _storages(given) and held <= budget():
                del calls[place + 1 :]
                call.kept, call.held = _KeptOutput(output), held
        return output

    def _hand_back(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        call, self._next = self._calls[self._next], self._next + 1
        if call.module is not module:
            raise _Diverged
        return call.kept.again() if call.kept else forward(*args, **kwargs)


def _is_plain(value: Any) -> bool:
    """Whether a value is made of tensors, numbers and containers, and so can be copied."""
    if (held := children(value)) or isinstance(value, tuple | list | dict):
        return all(map(_is_plain, held.values()))
    return is_dense(value) or isinstance(value, int | float | str | None)


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    """How often each has been changed in place. Inference mode does not count that."""
    return [-1 if each.is_inference() else each._version for each in tensors]


def _storages(tensors: Collection[torch.Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors if is_dense(each)}


def _require_alike(first: Any, second: Any) -> None:
    ours, theirs = tensors_in(first), tensors_in(second)
    if not ours or ours.keys() != theirs.keys():
        raise _Diverged
    torch.testing.assert_close(list(ours.values()), list(theirs.values()), equal_nan=True)
