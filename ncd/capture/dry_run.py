"""One traced forward pass: which modules run, how often, and what shapes they handle."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd.capture.axes import Axes, AxisTracer
from ncd.capture.model import Runner
from ncd.capture.outputs import Path, arguments, is_ragged, leaves, padded


@dataclass(frozen=True)
class Seen:
    """A tensor that a module took or returned."""

    shape: tuple[int, ...]
    axes: Axes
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
) -> Calls:
    """Run the model once, and list the calls of each module's `"input"` and `"output"`."""
    tracer = AxisTracer()
    calls: Calls = {}
    steps = iter(range(2**62))

    def note(side: str, module: nn.Module, *passed: Any) -> None:
        value = arguments(*passed) if side == "input" else passed[1]
        tensors = {}
        for path, leaf in leaves(value):
            tensor: Any = padded(leaf)[0] if is_ragged(leaf) else leaf
            axes = Axes(0, tensor.ndim - 1) if is_ragged(leaf) else tracer.axes(tensor)
            signed = bool((tensor < 0).any()) if signs and not tensor.is_complex() else None
            tensors[path] = Seen(tuple(tensor.shape), axes, signed)
        calls.setdefault((module, side), []).append(Call(next(steps), tensors))

    prepared = runner.prepared(inputs, copy=True)
    _note_item_axes(tracer, prepared, items)
    with ExitStack() as stack:
        for module in set(modules):
            if not isinstance(module, torch.jit.ScriptModule):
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
    return calls


def _note_item_axes(tracer: AxisTracer, inputs: Any, items: int | None) -> None:
    items_first = isinstance(inputs, Mapping) and bool(
        {"attention_mask", "input_ids"} & set(inputs)
    )
    for _, tensor in leaves(inputs):
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
            fitting = [axis for axis, size in enumerate(tensor.shape[:2]) if size == items]
            if len(fitting) == 1 or (fitting and items_first):
                tracer.note(tensor, Axes(fitting[0]))
