"""Puts back what running a model changes in it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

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
                stack.callback(_put_back, _values(module.parameters(recurse=False)))
                stack.callback(module.train, True)
            model.eval()
        for module in model.modules():
            module.training = False
        yield


class SavedState:
    """A model's buffers, and the attributes of each module that keeps tensors in them."""

    def __init__(self, model: nn.Module, *, values: bool = True) -> None:
        self._modules = [
            (module, dict(vars(module)), dict(module.named_buffers(recurse=False)))
            for module in model.modules()
            if not is_script(module) and not isinstance(module, nn.modules.lazy.LazyModuleMixin)
        ]
        self._values = _values(b for *_, own in self._modules for b in own.values() if values)

    def restore(self, *, everything: bool = False) -> bool:
        """Undo changes to tensors, or to `everything`, and say whether there were any."""
        changed = _put_back(self._values)
        for module, attributes, buffers in self._modules:
            own = dict(module.named_buffers(recurse=False))
            now, before = vars(module) | own, attributes | buffers
            new = [each for key, each in now.items() if each is not before.get(key)]
            if new and (everything or any(leaves(new))):
                # All of them, since a cached tensor goes with facts such as its length.
                vars(module).clear()
                vars(module).update(attributes)
                for name in own.keys() | buffers.keys():
                    setattr(module, name, buffers.get(name))
                changed = True
        return changed


def _values(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor beside a copy, which is on the CPU to leave the device's memory free."""
    plain = (each for each in tensors if each.layout == torch.strided and not each.is_meta)
    return [(each, each.detach().to("cpu", copy=True)) for each in plain]


def _put_back(values: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    changed = [(now, then) for now, then in values if not torch.equal(now.cpu(), then)]
    for tensor, value in changed:
        tensor.data = value.to(tensor.device, copy=True)
    return bool(changed)
