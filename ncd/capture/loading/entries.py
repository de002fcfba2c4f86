"""Reads the entries of any sample or collated batch, as NumPy arrays where they can be."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ncd.store.fingerprints import attributes

Place = tuple[Any, ...]

_DATA = np.ndarray | torch.Tensor | str | Number | list | tuple | Mapping


def entries(value: Any, whole: int = -1, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The arrays and plain values in nested data. A list of `whole` entries is not opened."""
    value = _plain(value)
    parts: Any = None
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        is_text = all(isinstance(each, str) for each in value)
        parts = None if is_text or len(value) == whole else enumerate(value)
    elif not isinstance(value, _DATA):
        parts = [(key, each) for key, each in attributes(value).items() if isinstance(each, _DATA)]
    if not parts:
        yield place, value
    for key, part in parts or ():
        yield from entries(part, whole, (*place, key))


def by_sample(entry: Any, count: int) -> list[Any]:
    """The ways to read a batch's entry as one value per sample, such as batch- and time-major."""
    if isinstance(entry, np.ndarray):
        return [entry.swapaxes(0, axis) for axis, size in enumerate(entry.shape) if size == count]
    return [entry] if isinstance(entry, list | tuple) and len(entry) == count else []


def _plain(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        value = pad_packed_sequence(value, batch_first=True)[0]
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return value.unbind()
        if value.layout != torch.strided:
            return value
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, list) and value and set(map(type, value)) <= {int, float}:
        value = np.array(value)
    elif not isinstance(value, _DATA) and hasattr(type(value), "__array_interface__"):
        value = np.asarray(value)  # such as an image
    if isinstance(value, np.ndarray) and value.dtype.kind not in "fiub":
        return value.tolist()
    return value
