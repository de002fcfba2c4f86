"""Puts back what running a model changes in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ncd.capture.outputs import leaves


def is_script(module: nn.Module) -> bool:
    """Whether a module is TorchScript, which torch is phasing out."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each submodule gets its own flag back."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        custom = [m for m in model.modules() if m.training and type(m).train is not nn.Module.train]
        if custom:
            # An overridden `train` may freeze parameters, or merge weights and so round them.
            for parameter in model.parameters():
                stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            for module in reversed(custom):
                _keep_values(stack, module.parameters(recurse=False))
                stack.callback(module.train, True)
            model.eval()
        for module in model.modules():
            module.training = False
        yield


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Undo changes to buffers, and to the attributes of a module that keeps tensors in them."""
    with ExitStack() as stack:
        for module in model.modules():
            if not is_script(module) and not isinstance(module, nn.modules.lazy.LazyModuleMixin):
                stack.callback(_restore, module, dict(vars(module)), dict(module._buffers))
                _keep_values(stack, module.buffers(recurse=False))
        yield


def _keep_values(stack: ExitStack, tensors: Iterator[torch.Tensor]) -> None:
    def put_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not torch.equal(tensor, value):
            tensor.data = value

    for tensor in tensors:
        if tensor.layout == torch.strided and not tensor.is_meta:
            stack.callback(put_back, tensor, tensor.detach().clone())


def _restore(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    now, before = vars(module) | module._buffers, attributes | buffers
    if any(value is not before.get(name) and any(leaves(value)) for name, value in now.items()):
        # All of them, since a cached tensor goes with facts such as its length.
        for held, old in ((vars(module), attributes), (module._buffers, buffers)):
            held.clear()
            held.update(old)
