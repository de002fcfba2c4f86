"""The hooks that reach the taps as the model runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd.capture.axes import MASKED
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, arguments, element, replaced
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError

Handler = Callable[[Tap, Leaf], Leaf | None]


class Hooks:
    """Hands each tap's tensor to a handler as the model runs. A returned tensor replaces it."""

    def __init__(self, runner: Runner, taps: Sequence[Tap]) -> None:
        self.runner, self.taps = runner, taps
        self._expected = Counter({(tap.site.module, tap.site.side): tap.site.calls for tap in taps})
        self._made: Counter[tuple[nn.Module, str]] = Counter()
        self._handler: Handler | None = None
        # The real positions, by the mask that the model last gave its own self-attention.
        self.inner_mask: torch.Tensor | None = None

    @contextmanager
    def attached(self) -> Iterator["Hooks"]:
        """Add the hooks, and in the end remove them and no others."""
        with ExitStack() as stack:
            for module, side in self._expected:
                own = [t for t in self.taps if t.site.module is module and t.site.side == side]
                if side == "input":
                    hook = partial(self._on_input, own)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                else:
                    stack.enter_context(module.register_forward_hook(partial(self._on_output, own)))
            if any(MASKED in tap.site.marks for tap in self.taps):
                for module in self.runner.model.modules():
                    if isinstance(module, nn.MultiheadAttention):
                        stack.enter_context(
                            module.register_forward_pre_hook(self._on_attention, with_kwargs=True)
                        )
            yield self

    def run(self, inputs: Any, handler: Handler, *, copy: bool = False) -> Any:
        """One forward pass, in which every tap must fire exactly once."""
        self._made.clear()
        self._handler, self.inner_mask = handler, None
        try:
            output = self.runner(inputs, copy=copy)
        finally:
            self._handler = None
        for tap in self.taps:
            if (made := self._made[tap.site.module, tap.site.side]) != tap.site.calls:
                raise NcdError(
                    f"The module of layer {tap.name!r} ran {tap.site.calls} times on the first "
                    f"batch and {made} times on a later one. Record one that runs on every batch."
                )
        return output

    def _on_attention(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        given = (
            dict(zip(("query", "key", "value", "key_padding_mask"), args, strict=False)) | kwargs
        )
        if given["query"].shape == given["key"].shape and given.get("key_padding_mask") is not None:
            self.inner_mask = given["key_padding_mask"] == 0

    def _on_output(self, taps: list[Tap], module: nn.Module, _args: Any, output: Any) -> Any:
        return self._visit(taps, (module, "output"), output)

    def _on_input(self, taps: list[Tap], module: nn.Module, args: Any, kwargs: Any) -> Any:
        values = list(self._visit(taps, (module, "input"), arguments(args, kwargs)).values())
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def _visit(self, taps: list[Tap], key: tuple[nn.Module, str], value: Any) -> Any:
        if self._handler is None:  # the loader, not we, called the model
            return value
        call = self._made[key]
        self._made[key] = call + 1
        for tap in taps:
            if tap.site.call == call:
                leaf = element(value, tap.site.path)
                if not isinstance(leaf, Leaf):
                    raise NcdError(f"Layer {tap.name!r} no longer gives the tensor that it gave.")
                if (new := self._handler(tap, leaf)) is not None:
                    value = replaced(value, tap.site.path, new)
        return value
