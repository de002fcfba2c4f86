"""One traced forward pass: which modules run, how often, and what shapes they handle."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd.capture.axes import Axes, AxisTracer
from ncd.capture.model import Runner, map_tensors
from ncd.capture.outputs import Path, arguments, children, is_ragged, leaves, padded
from ncd.capture.state import is_script, state_kept


@dataclass(frozen=True)
class Seen:
    """A tensor that a module took or returned."""

    shape: tuple[int, ...]
    axes: Axes
    origins: frozenset[str]
    signed: bool | None


@dataclass(frozen=True)
class Call:
    """One side of one call of a module. `step` orders the calls of a pass."""

    step: int
    tensors: dict[Path, Seen]


Calls = dict[tuple[nn.Module, str], list[Call]]


def dry_run(
    runner: Runner,
    inputs: Any,
    modules: Iterable[nn.Module],
    items: int | None = None,
    *,
    signs: bool = False,
) -> tuple[Calls, set[str]]:
    """Run the model once, and list the calls of each module's `"input"` and `"output"`.

    Also returns the tracer's marks that the pass met anywhere.
    """
    tracer = AxisTracer()
    calls: Calls = {}
    steps = iter(range(2**62))

    def note(side: str, module: nn.Module, *passed: Any) -> None:
        value = arguments(*passed) if side == "input" else passed[1]
        tensors = {}
        for path, leaf in leaves(value):
            tensor: Any = padded(leaf)[0] if is_ragged(leaf) else leaf
            axes, origins = tracer.known(tensor)
            axes = Axes(0, tensor.ndim - 1) if is_ragged(leaf) else axes
            signed = bool((tensor < 0).any()) if signs and not tensor.is_complex() else None
            tensors[path] = Seen(tuple(tensor.shape), axes, origins, signed)
        calls.setdefault((module, side), []).append(Call(next(steps), tensors))

    prepared = runner.prepared(inputs, copy=True)
    for path, tensor in leaves(prepared):
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
            tracer.note(
                tensor, Axes(item_axis(tensor, prepared, items)), frozenset(path[:1] or "0")
            )
    with state_kept(runner.model), ExitStack() as stack:
        for module in set(modules):
            if not is_script(module):
                before = module.register_forward_pre_hook(partial(note, "input"), with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(partial(note, "output")))
        stack.enter_context(tracer)
        try:
            runner.call(prepared)
        except Exception as error:
            error.add_note(
                "ncd: the model failed on the first batch. A mapping's other keys are passed by "
                "keyword, and a tuple of tensors by position; `forward=` calls it another way."
            )
            raise
    return calls, tracer.marks


def item_axis(tensor: torch.Tensor, inputs: Any, items: int | None) -> int | None:
    """The axis on which one of the inputs has its items, if that is beyond doubt."""
    fitting = [axis for axis, size in enumerate(tensor.shape[:2]) if size == items]
    items_first = isinstance(inputs, Mapping) and (
        "attention_mask" in inputs or "input_ids" in inputs
    )
    return fitting[0] if len(fitting) == 1 or (fitting and items_first) else None


def with_items(inputs: Any, items: int, chosen: list[int]) -> Any:
    """The inputs of some of the items, or None if they cannot be told apart."""
    if not _only_tensors(inputs):
        return None
    tensors = [tensor for _, tensor in leaves(inputs) if isinstance(tensor, torch.Tensor)]
    if any(items in each.shape[:2] and item_axis(each, inputs, items) is None for each in tensors):
        return None

    def take(tensor: torch.Tensor) -> torch.Tensor:
        axis = item_axis(tensor, inputs, items)
        return tensor if axis is None else tensor[(slice(None),) * axis + (chosen,)]

    return map_tensors(inputs, take)


def _only_tensors(value: Any) -> bool:
    if held := children(value):
        return all(map(_only_tensors, held.values()))
    return value is None or (isinstance(value, torch.Tensor | bool) and not is_ragged(value))
