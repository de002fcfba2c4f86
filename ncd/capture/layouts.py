"""Settles which axes of a layer hold the items and the units, or refuses."""

from ncd.capture.batches import Batch
from ncd.capture.layers import Site
from ncd.core.errors import NcdError

# For each layout, the axes of the items and of the units.
LAYOUTS = {"channels_first": (0, 1), "channels_last": (0, -1), "sequence_first": (1, -1)}


class Unsettled(NcdError):
    """The shapes of this batch allow several layouts."""


def settle_axes(site: Site, layout: str | None, batch: Batch) -> tuple[int, int]:
    """The axes of the items and of the units."""
    shape, known, items = site.seen.shape, site.seen.axes, len(batch.labels)
    if len(shape) < 2:
        raise NcdError(f"Layer {site.name!r} has the shape {shape}, with no axis of units.")
    options = {name: (item, unit % len(shape)) for name, (item, unit) in LAYOUTS.items()}
    if items == 1 and known.item is not None and shape[known.item] != 1:
        known = known._replace(item=None)  # one item's positions were run as a batch
    if layout:
        pairs = {options[layout]}
    elif known.unit is None:
        pairs = {pair for pair in options.values() if known.item in (None, pair[0])}
    else:
        pairs = {(item, known.unit) for item in ((0, 1) if known.item is None else [known.item])}
    pairs = {(item, unit) for item, unit in pairs if item != unit and shape[item] == items}
    if not layout and known.item is None and shape[0] == 1 < items:
        pairs = set()  # such as position embeddings, which all items share
    if not pairs:
        raise no_item_axis(site.name, shape, items)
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
    raise Unsettled(
        f"Layer {site.name!r} has the shape {shape} for {items} items, which does not settle "
        f"which axis is which. Pass {', or '.join(choices) or 'a layout as `view`'}. "
        "It can be joined to a view, as in 'max:channels_last', and given per layer in a dict."
    )


def no_item_axis(name: str, shape: tuple[int, ...], items: int) -> NcdError:
    """The error for a tensor that has no row per item."""
    return NcdError(
        f"Layer {name!r} has the shape {shape}, and the batch has labels for {items} items, so "
        "its rows cannot be matched to them. Labels need the items on their first axis. Record a "
        "layer or an element that keeps one row per item, or name the layout with `view`."
    )
