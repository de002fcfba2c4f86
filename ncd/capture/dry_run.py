"""The first pass: how to call the model, which modules run, and what tensors they handle."""

import itertools
import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd.capture.batches import is_transposed
from ncd.capture.calling import callings
from ncd.capture.checks.closeness import is_out_of_memory, sketch
from ncd.capture.inputs import fields, is_dense, tensors_in
from ncd.capture.model import Runner
from ncd.capture.outputs import Path, arguments, is_ragged, leaves, padded
from ncd.capture.padding.inner import InnerMasks
from ncd.capture.state import SavedState, is_script
from ncd.core.errors import NcdError, listing

logger = logging.getLogger("ncd")


@dataclass(frozen=True)
class Seen:
    """A tensor that a module took or returned, with some of its values."""

    shape: tuple[int, ...]
    sketch: torch.Tensor
    signed: bool | None


@dataclass(frozen=True)
class Call:
    """One side of one call of a module. `step` orders the calls of a pass."""

    step: int
    tensors: dict[Path, Seen]


@dataclass
class DryRun:
    """What one pass showed.

    Attributes:
        calls: Those of each module's `"input"` and `"output"`.
        pad_ids: For each input that an embedding reads, its padding index.
        pad_ends_text: Whether that index is also the token that ends a text.
        dtypes: The types that the wanted modules handled, or that autocast computed in.
        inner: The masks that the model handed to its modules.
        fails_later: Whether the model failed, after every wanted module had run.
    """

    calls: dict[tuple[nn.Module, str], list[Call]] = field(default_factory=dict)
    pad_ids: dict[Path, int] = field(default_factory=dict)
    inner: InnerMasks = field(default_factory=InnerMasks)
    dtypes: set[torch.dtype] = field(default_factory=set)
    pad_ends_text: bool = False
    fails_later: bool = False


def dry_run(
    runner: Runner, inputs: Any, modules: Collection[nn.Module], *, listing_all: bool = False
) -> DryRun:
    """Run the model in the first way that it accepts, which the runner then keeps to."""
    failures = []
    off_cpu = runner.device is not None and runner.device.type != "cpu"
    for calling in callings(runner.model, runner.forward, inputs, off_cpu):
        runner.calling, found, state = calling, DryRun(), SavedState(runner.model)
        try:
            _watch(runner, inputs, modules, found, signs=listing_all)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failures.append((calling, found, error))
        else:
            return found
        finally:
            runner.keeps_state = state.restore()
    for calling, found, failure in failures:
        if not listing_all and all((module, "output") in found.calls for module in modules):
            logger.warning(
                "The model fails after the layers that you asked for (%r). They can be recorded "
                "all the same, since each forward pass stops after the last of them.",
                failure,
            )
            runner.calling, found.fails_later = calling, True
            return found
    raise _explained(failures[0][2], runner, inputs)


def _watch(
    runner: Runner, inputs: Any, modules: Collection[nn.Module], found: DryRun, *, signs: bool
) -> None:
    steps = itertools.count()
    ids = {p: t for p, t in tensors_in(inputs).items() if t.dtype in (torch.int32, torch.int64)}

    def note(side: str, module: nn.Module, *passed: Any) -> None:
        tensors = {}
        for path, leaf in leaves(arguments(*passed) if side == "input" else passed[1]):
            tensor: Any = padded(leaf)[0] if is_ragged(leaf) else leaf
            signed = (
                bool((tensor < 0).any())
                if signs and is_dense(tensor) and not tensor.is_complex()
                else None
            )
            found.dtypes.add(tensor.dtype)
            if torch.is_autocast_enabled(kind := "cuda" if tensor.is_cuda else "cpu"):
                found.dtypes.add(torch.get_autocast_dtype(kind))
            tensors[path] = Seen(tuple(tensor.shape), sketch(leaf), signed)
        found.calls.setdefault((module, side), []).append(Call(next(steps), tensors))

    def note_ids(pad: int, _module: nn.Module, args: Any) -> None:
        if args and torch.is_tensor(args[0]) and not args[0].is_nested:
            read = {pad, *args[0].unique().tolist()}
            for path, tensor in ids.items():
                own = set() if tensor.is_nested else set(tensor.unique().tolist())
                if own - {pad} and own | {pad} == read:
                    found.pad_ids.setdefault(path, pad)

    with ExitStack() as stack:
        for module in set(modules):
            if not is_script(module):
                before = module.register_forward_pre_hook(partial(note, "input"), with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(partial(note, "output")))
        for module in runner.model.modules():
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                hook = partial(note_ids, module.padding_idx)
                stack.enter_context(module.register_forward_pre_hook(hook))
        found.inner.attach(runner.model, stack)
        runner.call(runner.prepared(inputs, copy=True))
    config = getattr(runner.model, "config", None)
    pad, ends = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if isinstance(pad, int):
        found.pad_ids = {p: pad for p in ids if "".join(p).endswith("input_ids")} | found.pad_ids
        found.pad_ends_text = pad in (ends if isinstance(ends, list) else [ends])


def _explained(error: Exception, runner: Runner, inputs: Any) -> Exception:
    held = fields(inputs) if isinstance(inputs, Mapping) else {}
    if transposed := [key for key, value in held.items() if is_transposed(value)]:
        cause = (
            f"{listing(transposed)} are lists of tensors, which is how a DataLoader collates plain "
            "lists. Have the dataset return tensors, as with `with_format('torch')`, or pass the "
            "tokenizer's collator as `collate_fn`."
        )
    elif "decoder_input_ids" in set(runner.keywords) - held.keys() and isinstance(
        error, ValueError
    ):
        cause = "Its decoder needs `decoder_input_ids` in the batch, as `labels` are not passed."
    else:
        error.add_note(
            "ncd: the model failed on the first batch. A mapping's keys are passed by keyword, and "
            "a tuple of tensors by position; `forward=` calls it another way."
        )
        return error
    refusal = NcdError(f"The model fails on the first batch ({error!r:.120}). {cause}")
    refusal.__cause__ = error
    return refusal
