"""Running a model for observation, and leaving it exactly as it was found."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ncd.capture.fingerprints import fingerprint
from ncd.capture.outputs import children, like
from ncd.capture.state import evaluating, state_kept
from ncd.core.errors import NcdError

Forward = Callable[[Any, Any], Any]


class Runner:
    """Calls a model, without its wrappers, on inputs brought to its device and precision."""

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        if not isinstance(model, nn.Module):
            raise NcdError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if forward is not None and not callable(forward):
            raise NcdError(f"`forward` must be a function of (model, inputs), not {forward!r}.")
        self.model, self._forward = _unwrapped(model), forward
        self.modules = dict(_plain_modules(self.model, ""))
        plain = not forward and inspect.ismethod(self.model.forward)
        parameters = inspect.signature(self.model.forward).parameters.values() if plain else []
        self.keywords = [
            each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD
        ]
        tensors = [*self.model.parameters(), *self.model.buffers()]
        self.device = next((each.device for each in tensors if not each.is_meta), None)
        precisions = {each.dtype for each in self.model.parameters() if each.is_floating_point()}
        # With mixed precisions, the first layer's is the likeliest for the inputs.
        self.dtype = next((t.dtype for t in tensors if t.dtype in precisions), None)

    def __call__(self, inputs: Any, *, copy: bool = False) -> Any:
        """Run the model. `copy` guards the inputs against a model that changes them in place."""
        return self.call(self.prepared(inputs, copy=copy))

    def prepared(self, inputs: Any, *, copy: bool = False) -> Any:
        """The inputs as the model needs them."""

        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            dtype = self.dtype if tensor.is_floating_point() else None
            return tensor.to(device=self.device, dtype=dtype, copy=copy)

        return map_tensors(inputs, prepare)

    def call(self, inputs: Any) -> Any:
        """Run the model on prepared inputs."""
        if self._forward:
            return self._forward(self.model, inputs)
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        if type(inputs) in (tuple, list) and all(torch.is_tensor(x) or x is None for x in inputs):
            return self.model(*inputs)
        return self.model(inputs)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Eval mode, no gradients, and no compiled or fused path that would skip hooks."""
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            stack.enter_context(state_kept(self.model))
            for module in self.model.modules():
                if isinstance(module, nn.DataParallel):
                    stack.callback(setattr, module, "device_ids", module.device_ids)
                    module.device_ids = []
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it loads slowly
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Not inference mode: a tensor that the model caches would then break later training.
            stack.enter_context(torch.no_grad())
            yield

    def weights(self) -> str:
        """A fingerprint of the parameters and buffers."""
        return f"{fingerprint(list(self.model.state_dict().values())):016x}"


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Apply `change` to every tensor or numeric array in nested inputs."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return change(torch.from_numpy(value.copy()))
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data = change(value.data)
        orders = [None if order is None else order.to(data.device) for order in value[2:]]
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, Mapping):
        return like(value, {key: map_tensors(each, change) for key, each in value.items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for name, each in children(value).items():
            object.__setattr__(result, name, map_tensors(each, change))
        return result
    if isinstance(value, list | tuple):
        items = [map_tensors(each, change) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif (compiled := dict(module.named_children()).get("_orig_mod")) is not None:
            module = compiled
        else:
            return module


def _plain_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, as they would be without any wrapper."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _plain_modules(_unwrapped(child), f"{name}.{key}" if name else key)
