"""The hooks that reach the taps as the model runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import nn

from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, arguments, element, replaced
from ncd.capture.padding.inner import InnerMasks
from ncd.capture.taps import Tap
from ncd.capture.trace.tracer import Tracer
from ncd.core.errors import NcdError

Handler = Callable[[Tap, Leaf], Leaf | None]


class _Stop(BaseException):
    """Ends a pass. It is no Exception, so that a model's own `except` lets it through."""


class Hooks:
    """Hands each tap's tensor to a handler as the model runs. A returned tensor replaces it.

    Attributes:
        inner: The model's own masks, if they are watched.
        stops: Whether this pass ends after the last tap.
        waiting: How many taps have yet to fire in this pass.
    """

    def __init__(self, runner: Runner, taps: Sequence[Tap]) -> None:
        self.runner, self.taps, self.inner = runner, taps, InnerMasks()
        self.waiting = 0
        self._made: Counter[tuple[nn.Module, str]] = Counter()
        self._handler: Handler | None = None
        self._tracer: Tracer | None = None
        self.stops = False

    @property
    def visits(self) -> int:
        """How often a tapped module has been met in this pass."""
        return self._made.total()

    def attach(self, stack: ExitStack) -> None:
        """Add the hooks. Closing the stack removes them and no others."""
        for module, side in dict.fromkeys((tap.site.module, tap.site.side) for tap in self.taps):
            own = [t for t in self.taps if t.site.module is module and t.site.side == side]
            if side == "input":
                hook = partial(self._on_input, own)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                stack.enter_context(module.register_forward_hook(partial(self._on_output, own)))

    def run(
        self,
        inputs: Any,
        handler: Handler,
        *,
        copy: bool = True,
        stop: bool = False,
        tracer: Tracer | None = None,
    ) -> Any:
        """One forward pass, in which every tap must fire. `stop` ends it after the last."""
        prepared = self.runner.prepared(inputs, copy=copy)
        if tracer:
            tracer.follow(prepared)
        self._made.clear()
        self.inner.clear()
        self._handler, self.stops, self.waiting = handler, stop, len(self.taps)
        self._tracer = tracer
        try:
            with tracer or nullcontext():
                output = self.runner.call(prepared)
        except _Stop:
            return None
        finally:
            self._handler = self._tracer = None
        for tap in self.taps:
            if (made := self._made[tap.site.module, tap.site.side]) != tap.site.calls:
                raise NcdError(
                    f"The module of layer {tap.name!r} ran {tap.site.calls} times on the first "
                    f"batch and {made} times on a later one. Record one that runs on every batch."
                )
        return output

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
                    raise NcdError(
                        f"Layer {tap.name!r} gave a tensor on the first batch, and gives none on a "
                        "later one. Record a layer whose output has the same form on every batch."
                    )
                self.waiting -= 1
                with self._tracer.paused() if self._tracer else nullcontext():
                    new = self._handler(tap, leaf)
                if new is not None:
                    value = replaced(value, tap.site.path, new)
        if self.stops and not self.waiting:
            raise _Stop
        return value
