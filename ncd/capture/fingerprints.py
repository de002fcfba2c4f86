"""Checksums of weights and batches, by which a resumed run knows that it is the same run."""

from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from fastcrc import crc64

_NUMPY_TYPES = {torch.float32, torch.float64, torch.int32, torch.int64, torch.complex64}


def fingerprint(value: Any, start: int = 0) -> int:
    """A checksum of nested tensors, arrays, text and numbers."""
    if isinstance(value, torch.Tensor):
        value = _readable(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data: Any = value.ravel().view(np.uint8)
        return crc64.xz(data, start ^ value.size)
    if isinstance(value, str | bytes | int | float | np.generic | PurePath | Enum):
        return crc64.xz(repr(value).encode(), start)
    for part in _parts(value):
        if part is not None:
            start = fingerprint(part, start)
    return start


def _readable(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return ()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype not in _NUMPY_TYPES:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.float()
    return tensor.numpy(force=True)


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return value
    if isinstance(value, dict | Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if hasattr(value, "__array_interface__"):  # such as an image
        return [np.asarray(value)]
    # An object of the user's own type, such as a graph, is known by the data that it holds.
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    held = value.to_dict() if hasattr(value, "to_dict") else getattr(value, "__dict__", slots)
    kinds = torch.Tensor | np.ndarray | str | int | float | PurePath | list | tuple | dict
    return [each for each in held.values() if isinstance(each, kinds)]
