"""Running a model for observation, and leaving it exactly as it was found."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ncd.capture.calling import Calling, Forward, as_one, keywords_of
from ncd.capture.fingerprints import fingerprint
from ncd.capture.inputs import map_tensors, moved_by_itself
from ncd.capture.outputs import Path
from ncd.capture.state import SavedState, evaluating
from ncd.core.errors import NcdError


class Runner:
    """Calls a model, without its wrappers, on inputs brought to its device and precision.

    Attributes:
        calling: How the inputs are handed over. The first pass settles it.
        keeps_state: Whether that pass changed a tensor that the model holds.
    """

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        if not isinstance(model, nn.Module):
            raise NcdError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if forward is not None and not callable(forward):
            raise NcdError(f"`forward` must be a function of (model, inputs), not {forward!r}.")
        self.model, self.forward = _unwrapped(model), forward
        self.modules = dict(_plain_modules(self.model, ""))
        self.keywords = [] if forward else keywords_of(self.model)
        self.calling, self.keeps_state = Calling(forward or as_one), False
        tensors = [*self.model.parameters(), *self.model.buffers()]
        self.device = next((each.device for each in tensors if not each.is_meta), None)
        precisions = {each.dtype for each in self.model.parameters() if each.is_floating_point()}
        # With mixed precisions, the first layer's is the likeliest for the inputs.
        self.dtype = next((t.dtype for t in tensors if t.dtype in precisions), None)

    def prepared(self, inputs: Any, *, copy: bool) -> Any:
        """The inputs as the model needs them. `copy` guards them against changes in place."""

        def prepare(path: Path, tensor: torch.Tensor) -> torch.Tensor:
            device = None if path in self.calling.left_on_cpu else self.device
            dtype = self.dtype if tensor.is_floating_point() else None
            return tensor.to(device=device, dtype=dtype, copy=copy)

        prepared = map_tensors(inputs, prepare)
        return prepared if self.device is None else moved_by_itself(prepared, self.device)

    def call(self, prepared: Any) -> Any:
        """Run the model on prepared inputs."""
        return self.calling.form(self.model, prepared)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Eval mode, no gradients, and no compiled or fused path that would skip hooks."""
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            stack.callback(SavedState(self.model).restore)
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
    # Unlike `named_children`, this lists a module that is shared under each of its names.
    for key, child in module.named_modules(remove_duplicate=False):
        if key and "." not in key:
            yield from _plain_modules(_unwrapped(child), f"{name}.{key}" if name else key)
