"""Checksums of nested data, by which a resumed run knows that it is the same run."""

from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
from fastcrc import crc64

_SINGLE = str | bytes | int | float | np.generic | PurePath | Enum
_DATA = np.ndarray | str | int | float | PurePath | list | tuple | dict


def nested_checksum(value: Any, readable: Callable[[Any], Any], start: int = 0) -> int:
    """A checksum of nested arrays, text and numbers. `readable` turns tensors into arrays."""
    value = readable(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data: Any = value.ravel().view(np.uint8)
        return crc64.xz(data, start ^ value.size)
    if isinstance(value, _SINGLE):
        return crc64.xz(repr(value).encode(), start)
    for part in _parts(value, readable):
        if part is not None:
            start = nested_checksum(part, readable, start)
    return start


def attributes(value: Any) -> Mapping[Any, Any]:
    """What an object of the user's own type holds, such as a graph."""
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return value.to_dict() if hasattr(value, "to_dict") else getattr(value, "__dict__", slots)


def _parts(value: Any, readable: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, dict | Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if hasattr(value, "__array_interface__"):  # such as an image
        return [np.asarray(value)]
    return [each for each in map(readable, attributes(value).values()) if isinstance(each, _DATA)]
