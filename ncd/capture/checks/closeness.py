"""Whether two runs gave the same values, up to rounding."""

import math
from collections.abc import Collection

import torch
from torch import nn

from ncd.capture.outputs import Leaf, is_ragged, padded

# The relative difference that another order of summation can make, over a deep model.
_ROUNDING = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_SINGLE, _TENSOR_FLOAT, _QUANTISED = 1e-4, 5e-3, 5e-2
# Kernels for other shapes may round otherwise throughout, which a deep model makes this much worse.
OTHER_KERNELS = 5
_SKETCH_VALUES = 8192


def base_rounding(model: nn.Module) -> float:
    """The rounding of a model whose tensors are all in single precision."""
    # Dynamic quantisation scales by the range of the whole batch.
    if any("quantiz" in type(module).__module__ for module in model.modules()):
        return _QUANTISED
    tensors = list(model.parameters())
    if any(not each.is_floating_point() and not each.is_complex() for each in tensors):
        return _QUANTISED
    # By default, CUDA convolves and runs recurrent layers with a mantissa of 10 bits.
    return _TENSOR_FLOAT if any(each.is_cuda for each in tensors) else _SINGLE


def is_coarse(size: float) -> bool:
    """Whether rounding is more than that of single precision."""
    return size > _SINGLE


def rounding(base: float, dtypes: Collection[torch.dtype]) -> float:
    """The rounding of a pass that has computed in some types."""
    return max([base, *(size for dtype, size in _ROUNDING.items() if dtype in dtypes)])


def difference(first: torch.Tensor, second: torch.Tensor) -> float:
    """The size of the difference, relative to that of the values."""
    if first.shape != second.shape:
        return math.inf
    first, second = (as_real(each).to(first.device).nan_to_num(0, 0, 0) for each in (first, second))
    if not first.numel():
        return 0
    scale = torch.maximum(first.abs().max(), second.abs().max()).clamp_min(1e-30)
    first, second = first / scale, second / scale
    return float((first - second).norm() / first.norm().maximum(second.norm()).clamp_min(1e-30))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as float32."""
    if tensor.is_complex():
        return torch.view_as_real(tensor).float()
    return tensor.dequantize() if tensor.is_quantized else tensor.float()


def sketch(value: Leaf) -> torch.Tensor:
    """Some of a tensor's values, from all over it."""
    tensor = padded(value)[0] if is_ragged(value) else value
    assert isinstance(tensor, torch.Tensor)
    if tensor.layout != torch.strided or tensor.is_meta:
        return torch.zeros(0, device="cpu")
    flat = tensor.detach().reshape(-1)
    return as_real(flat[:: len(flat) // _SKETCH_VALUES | 1]).to("cpu", copy=True)


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error comes from the machine, and says nothing of the model's inputs."""
    return isinstance(error, MemoryError | OSError | torch.OutOfMemoryError)
