"""Checksums of weights and batches that hold torch's tensors."""

from typing import Any

import torch

from ncd.store.fingerprints import nested_checksum

_NUMPY_TYPES = {torch.float32, torch.float64, torch.int32, torch.int64, torch.complex64}


def fingerprint(value: Any, start: int = 0) -> int:
    """A checksum of nested tensors, arrays, text and numbers."""
    return nested_checksum(value, _readable, start)


def _readable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_nested:
        return value.unbind()
    if value.is_meta or torch.nn.parameter.is_lazy(value):
        return ()
    value = value.cpu()  # first, so that no wider copy takes the device's memory
    if value.layout != torch.strided:
        value = value.to_dense()
    if value.dtype not in _NUMPY_TYPES:
        value = value.dequantize() if value.is_quantized else value.float()
    return value.numpy(force=True)
