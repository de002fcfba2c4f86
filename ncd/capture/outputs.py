"""Finds, and replaces, a tensor inside whatever a module takes or returns."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

Path = tuple[str, ...]
Leaf = torch.Tensor | PackedSequence


def children(value: Any) -> dict[str, Any]:
    """The elements of a tuple, list, mapping or dataclass, by name or index."""
    if isinstance(value, Leaf):
        return {}
    if isinstance(value, Mapping):
        return {str(key): each for key, each in value.items()}
    if isinstance(value, tuple | list):
        return {str(index): each for index, each in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Every tensor, depth first."""
    if isinstance(value, Leaf):
        yield path, value
    for key, child in children(value).items():
        yield from leaves(child, (*path, key))


def element(value: Any, path: Path) -> Any:
    """What lies at a path, or None."""
    for key in path:
        value = children(value).get(key)
    return value


def with_children(value: Any, held: dict[str, Any]) -> Any:
    """A shallow copy with other elements, under the names that `children` gives."""
    if isinstance(value, tuple | list):
        items = list(held.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(zip(value, held.values(), strict=True))
    result: Any = copy.copy(value)
    if isinstance(value, Mapping):
        for key in value:
            result[key] = held[str(key)]
    else:
        assign = object.__setattr__ if dataclasses.is_dataclass(value) else setattr
        for name, each in held.items():
            assign(result, name, each)
    return result


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A shallow copy with the element at `path` replaced."""
    if not path:
        return new
    held = children(value)
    return with_children(value, held | {path[0]: replaced(held[path[0]], path[1:], new)})


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A module's input as one mapping: positional arguments by index, then keywords."""
    return children(args) | kwargs


def is_ragged(value: Any) -> bool:
    """Whether a value is a packed sequence or a nested tensor."""
    return isinstance(value, PackedSequence) or (
        isinstance(value, torch.Tensor) and value.is_nested
    )


def padded(value: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A ragged value, or a list of items, as `items × positions × ...`, with its mask."""
    if isinstance(value, PackedSequence):
        values, lengths = pad_packed_sequence(value, batch_first=True)
    else:
        items = value if isinstance(value, list) else list(value.unbind())
        values = pad_sequence(items, batch_first=True)
        lengths = torch.tensor([len(item) for item in items], device="cpu")
    return values, torch.arange(values.shape[1], device=lengths.device) < lengths[:, None]


def like(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Other items in the same kind of mapping, so that a tokenizer's keeps its attributes."""
    if not isinstance(mapping, UserDict):
        return items
    result = copy.copy(mapping)
    result.data = items
    return result
