"""Taps: the layers to record, each with its view."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ncd.capture.batches import Batch, check_not_one_hot
from ncd.capture.layers import Site
from ncd.capture.reading.layouts import LAYOUTS
from ncd.capture.views import View
from ncd.core import plugins
from ncd.core.errors import NcdError, listing
from ncd.core.provenance import ViewSpec
from ncd.core.specs import Spec


@dataclass(frozen=True, eq=False)
class Tap:
    """A layer to read."""

    site: Site
    view: View
    view_spec: ViewSpec

    @property
    def name(self) -> str:
        """The layer's name."""
        return self.site.name

    @property
    def resamples(self) -> bool:
        """Whether its view brings masks to the layer's grid."""
        return bool(getattr(self.view, "resamples_labels", False))


def make_taps(
    sites: list[Site], view: Any, batch: Batch, classes: Sequence[str] | None
) -> list[Tap]:
    """Give each layer its view."""
    views = {str(k): v for k, v in view.items()} if isinstance(view, Mapping) else {"*": view}
    names = [site.name for site in sites]
    if unused := [key for key in views if not any(_matches(name, key) for name in names)]:
        raise NcdError(
            f"`view` names {listing(unused)}, which matches none of the layers to be recorded: "
            f"{listing(names)}. Use their names, or globs of them, as its keys."
        )
    one_token = batch.mask is not None and batch.mask.shape[1:] == batch.grid
    per_position = batch.grid and (batch.grid != (1,) or one_token)
    default = "pixels" if batch.has_pixel_annotations else "positions" if per_position else "mean"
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
        if not chosen:
            check_not_one_hot(batch.labels, classes)
        chosen = chosen or default
        resolved = plugins.resolve("views", chosen)
        try:
            inspect.signature(resolved).bind(None, None)
        except (TypeError, ValueError) as error:
            raise NcdError(
                f"A view is a name or a function of (values, mask), not {chosen!r}."
            ) from error
        layout = layout or getattr(resolved, "layout", None)
        taps.append(Tap(site, resolved, ViewSpec(Spec.of("views", chosen), layout)))
    return taps


def views_of(view: Any, layers: Sequence[str]) -> Any:
    """What a `view` argument says about some of its layers."""
    if not isinstance(view, Mapping):
        return view
    return {k: v for k, v in view.items() if any(_matches(layer, str(k)) for layer in layers)}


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
