"""Taps: layers whose axes and view are settled."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ncd.capture.batches import Batch
from ncd.capture.dry_run import with_items
from ncd.capture.layers import Site, find_sites
from ncd.capture.layouts import LAYOUTS, Unsettled, no_item_axis, settle_axes
from ncd.capture.model import Runner
from ncd.capture.outputs import Leaf, is_ragged, padded
from ncd.capture.views import View
from ncd.core import plugins
from ncd.core.errors import NcdError, listing
from ncd.core.provenance import ViewSpec
from ncd.core.specs import Spec


@dataclass(frozen=True, eq=False)
class Tap:
    """A layer, ready to be read."""

    site: Site
    item_axis: int
    unit_axis: int
    view: View
    view_spec: ViewSpec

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
            raise no_item_axis(self.name, tuple(tensor.shape), items)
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
    views = {str(k): v for k, v in view.items()} if isinstance(view, Mapping) else {"*": view}
    items = len(batch.labels)
    try:
        return _taps(find_sites(runner, layers, batch.inputs, items), views, batch)
    except Unsettled:
        # Sizes that are equal by chance differ with one item fewer.
        fewer = with_items(batch.inputs, items, list(range(items - 1)))
        if items < 2 or fewer is None:
            raise
        with suppress(Exception):
            sites = find_sites(runner, layers, fewer, items - 1)
            return _taps(sites, views, replace(batch, labels=batch.labels[1:]))
        raise


def _taps(sites: list[Site], views: dict[str, Any], batch: Batch) -> list[Tap]:
    names = [site.name for site in sites]
    if unused := [key for key in views if not any(_matches(name, key) for name in names)]:
        raise NcdError(f"`view` names {listing(unused)}, and the layers are {listing(names)}.")
    one_token = batch.mask is not None and batch.mask.shape[1:] == batch.labels.shape[1:]
    per_position = batch.labels.ndim > 1 and (batch.labels.shape[1:] != (1,) or one_token)
    taps = []
    for site in sites:
        keys = [key for key in (site.name, *views) if key in views and _matches(site.name, key)]
        chosen, layout = _split(views[keys[0]] if keys else None)
        is_state = isinstance(site.module, nn.RNNBase) and site.path[0] != "0"
        if is_state and not chosen and site.seen.shape[0] > 1:
            raise NcdError(
                f"Layer {site.name!r} stacks {site.seen.shape[0]} layers or directions, whose "
                "units are different neurons. Pick one with view='last' or view='first'."
            )
        chosen = chosen or ("positions" if per_position else "mean")
        resolved = plugins.resolve("views", chosen)
        try:
            inspect.signature(resolved).bind(None, None)
        except (TypeError, ValueError) as error:
            raise NcdError(
                f"A view is a name or a function of (values, mask), not {chosen!r}."
            ) from error
        layout = layout or getattr(resolved, "layout", None)
        spec = ViewSpec(Spec.of("views", chosen), layout)
        taps.append(Tap(site, *settle_axes(site, layout, batch), resolved, spec))
    return taps


def _matches(layer: str, key: str) -> bool:
    return layer == key or fnmatchcase(layer, key) or layer.partition("#")[0] == key


def _split(view: Any) -> tuple[Any, str | None]:
    """Read "max", "channels_last" or "max:channels_last"."""
    if isinstance(view, ViewSpec):
        return view.plugin.load("views"), view.layout
    if not isinstance(view, str):
        return view, None
    name, _, layout = view.rpartition(":")
    if name and layout not in LAYOUTS:
        raise NcdError(f"There is no layout {layout!r}. Choose from: {listing(LAYOUTS)}.")
    return (name, layout) if layout in LAYOUTS else (view, None)
