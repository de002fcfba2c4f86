"""Reads and changes the tensors in a model's inputs, however these are nested."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ncd.capture.outputs import Leaf, Path, children, with_children
from ncd.store.fingerprints import attributes


def fields(value: Any) -> dict[str, Any]:
    """The elements of a container, or the attributes of an object that holds tensors."""
    if (held := children(value)) or isinstance(value, Leaf | nn.Module | type | np.ndarray):
        return held
    # A table's `to_dict` would copy it, and gives no attributes.
    held = {} if hasattr(value, "iloc") else children(attributes(value))
    has_tensors = hasattr(value, "stores") or any(isinstance(v, Leaf) for v in held.values())
    return held if has_tensors else {}


def is_dense(value: Any) -> bool:
    """Whether a value is an ordinary tensor."""
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested


def is_graph_batch(value: Any) -> bool:
    """Whether a value is PyTorch Geometric's `Batch`, which keeps books on its graphs."""
    return hasattr(value, "to_data_list") and hasattr(value, "from_data_list")


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every element, each container before what it holds."""
    yield path, value
    for key, child in fields(value).items():
        yield from walk(child, (*path, key))


def tensors_in(inputs: Any) -> dict[Path, torch.Tensor]:
    """Every tensor, by its path."""
    if isinstance(inputs, torch.Tensor):
        return {(): inputs}
    return {path: each for path, each in walk(inputs) if isinstance(each, torch.Tensor)}


def input_at(inputs: Any, path: Path) -> Any:
    """What lies at a path, or None."""
    for key in path:
        inputs = fields(inputs).get(key)
    return inputs


def changed(value: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy in which the elements at some paths are replaced."""
    if path in changes:
        return changes[path]
    if not any(each[: len(path)] == path for each in changes):
        return value
    held = fields(value)
    return with_children(value, {k: changed(v, changes, (*path, k)) for k, v in held.items()})


def map_tensors(value: Any, change: Callable[[Path, torch.Tensor], Any], path: Path = ()) -> Any:
    """Apply `change` to every tensor or numeric array."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return change(path, torch.from_numpy(value.copy()))
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data = change(path, value.data)
        orders = [None if order is None else order.to(data.device) for order in value[2:]]
        return PackedSequence(data, value.batch_sizes, *orders)
    if hasattr(value, "apply") and hasattr(value, "stores"):  # PyTorch Geometric's containers
        return copy.copy(value).apply(lambda each: map_tensors(each, change, path))
    held = {key: map_tensors(each, change, (*path, key)) for key, each in fields(value).items()}
    return with_children(value, held) if held else value


def as_tensors(inputs: Any) -> Any:
    """The same inputs, with tensors in the place of NumPy's arrays."""
    return map_tensors(inputs, lambda _, tensor: tensor)


def moved_by_itself(value: Any, device: torch.device) -> Any:
    """Bring to a device the objects that have their own `to`, as they may hide tensors."""
    if isinstance(value, Leaf | nn.Module):
        return value
    if hasattr(value, "to") and not isinstance(value, Mapping):
        twin = copy.copy(value)
        return twin if (moved := twin.to(device)) is None else moved
    held = {key: moved_by_itself(each, device) for key, each in children(value).items()}
    return with_children(value, held) if held else value
