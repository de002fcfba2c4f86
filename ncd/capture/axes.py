"""Which axis of a tensor holds the items and which the units, learnt from a dry run.

A convolution puts units on axis 1, a linear map on the last axis, and a recurrent or attention
layer says where its items are. These facts are followed through transposes and through
operations that keep the axes in place. What is not known stays unknown, and is never guessed.

Each tensor's origins are followed too: the inputs that it descends from.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class Axes(NamedTuple):
    """The axes of a tensor's items and units, where they are known."""

    item: int | None = None
    unit: int | None = None


_CHANNELS_FIRST = re.compile(r"conv(_transpose)?\dd|(batch|group|instance)_norm")
_SPATIAL = re.compile(r".*pool\dd.*|interpolate")
_CHANNELS_LAST = {"linear", "bilinear", "embedding", "addmm"}
_NORMS = {"layer_norm", "rms_norm"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# These may move axes while they copy, so that a size in the same place proves nothing.
_MIXING = re.compile(
    "einsum|tensordot|matmul|bmm|reshape|view|flatten|permute|transpose|swap|move|rot90|fold|"
    "shuffle|attention|stack|fft|_like|new_"
)
_REORDERING = {"index_select", "gather", "take_along_dim", "flip", "roll", "sort"}

# Among a tensor's origins: it came through an operation that may reorder the items, or through
# attention with a padding mask.
REORDERED, MASKED = "<reordered>", "<masked>"


class AxisTracer(TorchFunctionMode):
    """Within `with`, notes the axes of every tensor that torch's functions produce."""

    def __init__(self) -> None:
        super().__init__()
        self._known = WeakIdKeyDictionary()
        self.marks: set[str] = set()

    def known(self, tensor: torch.Tensor) -> tuple[Axes, frozenset[str]]:
        """A tensor's axes and origins."""
        found: tuple[Axes, frozenset[str]] = self._known.get(tensor, (Axes(), frozenset()))
        return found

    def note(self, tensor: torch.Tensor, axes: Axes, origins: frozenset[str]) -> None:
        """State what is known of a tensor."""
        self._known[tensor] = (axes, origins)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, tensors = getattr(func, "__name__", ""), list(_tensors([args, kwargs]))
        known = [self.known(each) for each in tensors]
        sources = [_Source.of(each, axes) for each, (axes, _) in zip(tensors, known, strict=True)]
        origins = frozenset().union(*(own for _, own in known))
        indexed = name == "__getitem__" and len(tensors) > 1
        if (indexed or name in _REORDERING) and known and known[0][1]:
            origins |= {REORDERED}
        if (kwargs or {}).get("key_padding_mask") is not None:
            origins |= {MASKED}
        self.marks |= origins & {REORDERED, MASKED}
        result = func(*args, **(kwargs or {}))
        for index, tensor in enumerate(_tensors(args[:1] if name == "__setitem__" else result)):
            self.note(tensor, _axes_of(name, args, sources, tensor, index), origins)
        return result


class _Source(NamedTuple):
    """An argument as it was before the call, which may change it in place."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: int
    axes: Axes

    @classmethod
    def of(cls, tensor: torch.Tensor, axes: Axes) -> "_Source":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.untyped_storage()._cdata, axes)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if (
            value.layout == torch.strided
            and not value.is_nested
            and not torch.nn.parameter.is_lazy(value)
            and torch._C._has_storage(value)
            and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        ):
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _axes_of(
    name: str, args: Any, sources: list[_Source], tensor: torch.Tensor, index: int
) -> Axes:
    last = tensor.ndim - 1
    if not sources or last < 1:
        return Axes()
    first, result = sources[0], _Source.of(tensor, Axes())
    if _CHANNELS_FIRST.fullmatch(name):
        return Axes(0, 1)
    if name in _RECURRENT:
        return Axes(0 if index == 0 and args[-1] is True else 1, last) if last == 2 else Axes()
    if name == "multi_head_attention_forward":
        return Axes(1, last) if index == 0 and last == 2 else Axes(0)
    if name in _CHANNELS_LAST or (name == "matmul" and len(sources[-1].shape) == 2):
        return Axes(None if first.axes.item == last else first.axes.item, last)
    if result.memory == first.memory and result[:2] != first[:2]:
        return Axes(*(_viewed(first, axis, result) for axis in first.axes))
    if result.memory == first.memory and len(sources) == 1:
        return first.axes
    if _MIXING.search(name):
        return Axes()
    item, unit = (_kept(sources, role, result, name) for role in range(2))
    if name in _NORMS and len(args) > 1 and len(args[1]) == 1:
        unit = last if unit in (None, last) else None
    if unit is None and last > 2 and _SPATIAL.fullmatch(name):
        unit = 1
    return Axes(item, unit) if item != unit else Axes()


def _viewed(source: _Source, axis: int | None, view: _Source) -> int | None:
    """The axis of a view that steps through memory as `axis` of its source does."""
    if axis is None:
        return None
    size, stride = source.shape[axis], source.strides[axis]
    steps = list(zip(view.shape, view.strides, strict=True))
    same = [index for index, step in enumerate(steps) if step == (size, stride)]
    if not same and len(steps) == len(source.shape) and view.strides == source.strides:
        return axis  # a slice
    return same[0] if len(same) == 1 else None


def _kept(sources: list[_Source], role: int, result: _Source, name: str) -> int | None:
    """The place of an axis that all arguments of the result's rank agree on."""
    places = {
        axis
        for source in sources
        if (axis := source.axes[role]) is not None
        and len(source.shape) == len(result.shape)
        and (source.shape[axis] == result.shape[axis] or name in ("cat", "concat", "glu"))
    }
    return places.pop() if len(places) == 1 else None
