"""Taps: layers whose axes and view are settled, and the hooks that reach them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from ncd import plugins
from ncd.capture.batches import Batch
from ncd.capture.layers import Site, find_sites
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, arguments, element, is_ragged, padded, replaced
from ncd.capture.views import View
from ncd.errors import NcdError, listing

# For each layout, the axes of the items and of the units.
LAYOUTS = {"channels_first": (0, 1), "channels_last": (0, -1), "sequence_first": (1, -1)}


@dataclass(frozen=True, eq=False)
class Tap:
    """A layer, ready to be read."""

    site: Site
    item_axis: int
    unit_axis: int
    view: View
    view_name: str

    @property
    def name(self) -> str:
        """The layer's name."""
        return self.site.name

    def arranged(self, value: Leaf, items: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The layer's tensor as `(items, *positions, units)`, with a ragged one's own mask."""
        tensor, mask = padded(value) if is_ragged(value) else (value, None)
        assert isinstance(tensor, torch.Tensor)
        first = self.site.seen.shape
        if tensor.ndim != len(first) or tensor.shape[self.item_axis] != items:
            raise _no_item_axis(self.name, tuple(tensor.shape), items)
        if tensor.shape[self.unit_axis] != first[self.unit_axis]:
            raise NcdError(
                f"Layer {self.name!r} had the shape {first}, and now has {tuple(tensor.shape)}: "
                f"its number of units changes. If axis {self.unit_axis} holds positions, "
                "pass view='channels_first' or view='channels_last'."
            )
        if self.item_axis or self.unit_axis != tensor.ndim - 1:
            tensor = tensor.movedim((self.item_axis, self.unit_axis), (0, -1))
        if tensor.dtype != torch.float32:
            if tensor.is_complex():
                raise NcdError(f"Layer {self.name!r} is complex. Record a real-valued layer.")
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.float()
        return tensor, mask


def make_taps(runner: Runner, layers: str | Sequence[str], view: Any, batch: Batch) -> list[Tap]:
    """Find the layers on the first batch, and settle their axes and views."""
    sites = find_sites(runner, layers, batch.inputs, len(batch.labels))
    views = view if isinstance(view, Mapping) else {"*": view}
    names = [site.name for site in sites]
    if unused := [key for key in views if not any(_matches(name, key) for name in names)]:
        raise NcdError(f"`view` names {listing(unused)}, and the layers are {listing(names)}.")
    one_token = batch.mask is not None and batch.mask.shape == batch.labels.shape
    per_position = batch.labels.ndim > 1 and (batch.labels.shape[1:] != (1,) or one_token)
    taps = []
    for site in sites:
        keys = [key for key in (site.name, *views) if key in views and _matches(site.name, key)]
        chosen, layout = _split(views[keys[0]] if keys else None)
        chosen = chosen or ("positions" if per_position else "mean")
        resolved = plugins.resolve("views", chosen)
        if not callable(resolved):
            raise NcdError(f"A view is a name or a callable, not {chosen!r}.")
        layout = layout or getattr(resolved, "layout", None)
        name = plugins.describe(chosen) + (f":{layout}" if layout else "")
        taps.append(Tap(site, *_settle_axes(site, layout, batch), resolved, name))
    return taps


def _matches(layer: str, key: str) -> bool:
    return layer == key or fnmatchcase(layer, key) or layer.partition("#")[0] == key


def _split(view: Any) -> tuple[Any, str | None]:
    """Read "max", "channels_last" or "max:channels_last"."""
    if not isinstance(view, str):
        return view, None
    name, _, layout = view.rpartition(":")
    if name and layout not in LAYOUTS:
        raise NcdError(f"There is no layout {layout!r}. Choose from: {listing(LAYOUTS)}.")
    return (name, layout) if layout in LAYOUTS else (view, None)


def _settle_axes(site: Site, layout: str | None, batch: Batch) -> tuple[int, int]:
    shape, known, items = site.seen.shape, site.seen.axes, len(batch.labels)
    if len(shape) < 2:
        raise NcdError(f"Layer {site.name!r} has the shape {shape}, with no axis of units.")
    options = {name: (item, unit % len(shape)) for name, (item, unit) in LAYOUTS.items()}
    if layout:
        pairs = {options[layout]}
    elif known.unit is None:
        pairs = {pair for pair in options.values() if known.item in (None, pair[0])}
    else:
        pairs = {(item, known.unit) for item in ((0, 1) if known.item is None else [known.item])}
    pairs = {(item, unit) for item, unit in pairs if item != unit and shape[item] == items}
    if not pairs:
        raise _no_item_axis(site.name, shape, items)
    grid = batch.labels.shape[1:] or (() if batch.mask is None else tuple(batch.mask.shape[1:]))
    if len(pairs) > 1 and grid:
        pairs = {
            p for p in pairs if tuple(n for i, n in enumerate(shape) if i not in p) == grid
        } or pairs
    if len(pairs) == 1:
        return pairs.pop()
    meanings = {
        "channels_first": "items × units × positions",
        "channels_last": "items × positions × units",
        "sequence_first": "positions × items × units",
    }
    choices = [
        f"view={name!r} if it is {meanings[name]}" for name in options if options[name] in pairs
    ]
    raise NcdError(
        f"Layer {site.name!r} has the shape {shape} for {items} items, which does not settle "
        f"which axis is which. Pass {', or '.join(choices) or 'a layout as `view`'}. "
        "It can be joined to a view, as in 'max:channels_last', and given per layer in a dict."
    )


def _no_item_axis(name: str, shape: tuple[int, ...], items: int) -> NcdError:
    return NcdError(
        f"Layer {name!r} has the shape {shape}, and the batch has labels for {items} items, so "
        "its rows cannot be matched to them. Labels need the items on their first axis. Record a "
        "layer or an element that keeps one row per item, or name the layout with `view`."
    )


Handler = Callable[[Tap, Leaf], Leaf | None]


class Hooks:
    """Hands each tap's tensor to a handler as the model runs. A returned tensor replaces it."""

    def __init__(self, runner: Runner, taps: Sequence[Tap]) -> None:
        self.runner, self.taps = runner, taps
        self._expected = Counter({(tap.site.module, tap.site.side): tap.site.calls for tap in taps})
        self._made: Counter[tuple[nn.Module, str]] = Counter()
        self._handler: Handler | None = None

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
            yield self

    def run(self, inputs: Any, handler: Handler, *, copy: bool = False) -> Any:
        """One forward pass, in which every tap must fire exactly once."""
        self._made.clear()
        self._handler = handler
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
