"""Record an architecture's layers, and judge each by plain hooks on one item at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import ncd
from benchmarks.architectures.inputs import Inputs, collate
from benchmarks.architectures.models import Architecture

OUTCOMES = ("right", "refused", "wrong", "crashed")
# As a share of the largest value in the item's tensor.
ROUNDING = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_ROUNDING_OF_CUDA = 2e-3  # whose convolutions have the mantissa of float16

Calls = dict[str, list[torch.Tensor | None]]


class Verdict(NamedTuple):
    """What became of one layer."""

    layer: str
    outcome: str
    reason: str = ""


def judge(
    architecture: Architecture,
    layers: list[str] | None = None,
    device: str = "cpu",
    dtype: str = "float32",
) -> list[Verdict]:
    """A verdict for each of some layers; by default, of all that `ncd.list_layers` names."""
    torch.manual_seed(0)
    model, groups = architecture.build(), architecture.batches()
    model.to(device, getattr(torch, dtype))
    rounding = max(ROUNDING[dtype], 0 if device == "cpu" else _ROUNDING_OF_CUDA)
    batches = [
        (collate(items, architecture.side), torch.arange(len(items)) % 2) for items in groups
    ]
    alone = [_run_alone(model, item, architecture.pads_to) for items in groups for item in items]

    def record(layers: list[str]) -> dict[str, np.ndarray]:
        acts = ncd.record(model, batches, layers)
        return {layer: acts[layer].values for layer in layers}

    verdicts = []
    layers = layers or list(ncd.list_layers(model, batches[0])["name"])
    for layer, result in _bisect(record, layers):
        if isinstance(result, ncd.NcdError):
            verdicts.append(Verdict(layer, "refused", str(result)))
        elif isinstance(result, Exception):
            verdicts.append(Verdict(layer, "crashed", repr(result)))
        else:
            fault = _fault(result, layer, alone, architecture.units, rounding)
            verdicts.append(Verdict(layer, "wrong" if fault else "right", fault))
    return verdicts


def _bisect(
    record: Callable[[list[str]], dict[str, np.ndarray]], layers: list[str]
) -> list[tuple[str, np.ndarray | Exception]]:
    """Each layer's rows or error, from as few recordings as will tell."""
    try:
        return list(record(layers).items())
    except Exception as error:
        if len(layers) == 1:
            return [(layers[0], error)]
        half = len(layers) // 2
        results = _bisect(record, layers[:half]) + _bisect(record, layers[half:])
        if isinstance(error, ncd.NcdError) or any(type(r) is type(error) for _, r in results):
            return results
        # A crash that takes layers from both halves must not vanish.
        return [(layer, error) for layer in layers]


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)


def _run_alone(model: torch.nn.Module, item: Inputs, pads_to: int) -> Calls:
    """The first tensor of every call of every module, without the model's own padding."""
    calls: Calls = defaultdict(list)
    length = len(next(iter(item.values())))
    padded = length + -length % pads_to

    def keep(name: str, _module: Any, _args: Any, output: Any) -> None:
        tensor = next(_tensors(output), None)
        if tensor is not None:
            real = tuple(slice(length if size == padded else size) for size in tensor.shape)
            tensor = tensor[real].to("cpu", torch.float64, copy=True)
        calls[name].append(tensor)

    hooks = [
        module.register_forward_hook(partial(keep, name)) for name, module in model.named_modules()
    ]
    weight = next(model.parameters())
    inputs = {
        key: each.to(weight if each.is_floating_point() else weight.device)
        for key, each in collate([item]).items()
    }
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return calls


def _fault(
    rows: np.ndarray, layer: str, alone: list[Calls], units: set[int], rounding: float
) -> str:
    """What is wrong with a layer's rows, if anything.

    An axis's size tells whether it holds units, so each item has one right row: its mean over the
    other axes. A row that takes positions for units, or averages heads, has another width.
    """
    if len(rows) != len(alone):
        return f"{len(rows)} rows for {len(alone)} items"
    name, _, number = layer.partition("#")
    call, errors = int(number or 0), []
    for row, calls in zip(rows, alone, strict=True):
        if call >= len(calls[name]) or (tensor := calls[name][call]) is None:
            return "an item that runs alone does not make this call"
        values = tensor.numpy()
        positions = tuple(axis for axis, size in enumerate(values.shape) if size not in units)
        expected = np.ravel(values.mean(positions))
        if row.shape != expected.shape:
            return f"{row.size} units, where an item's {values.shape} has {expected.size}"
        errors.append(np.abs(row - expected).max() / (np.abs(values).max() or 1))
    worst = np.max(errors)
    return "" if worst <= rounding else f"off by {worst:.2%} of the largest value"
