"""`Layout`: which of a layer's axes hold its items, its positions and its units."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ncd.capture.outputs import Leaf, Path, is_ragged, padded
from ncd.capture.reading.folds import Fold, Misfit, by_owner
from ncd.core.errors import NcdError

# For each layout that a user may name: the axes of the items and of the units, and its meaning.
LAYOUTS = {
    "channels_first": (0, 1, "items × units × positions"),
    "channels_last": (0, -1, "items × positions × units"),
    "sequence_first": (1, -1, "positions × items × units"),
}


class Items(NamedTuple):
    """How many items a pass has, and the item of each node, where nodes are laid end to end."""

    size: int
    owners: Mapping[Path, torch.Tensor]


class Arranged(NamedTuple):
    """A layer's values as `items × *positions × units`, and which positions are real."""

    values: torch.Tensor
    mask: torch.Tensor | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of an item's positions."""
        return tuple(self.values.shape[1:-1])


class KeptPositions(NamedTuple):
    """The positions to keep, of a layer that has others, and the grid that they form.

    If they are patches, `covered` has the share of each of the input's axes that lies in one.
    """

    kept: slice | torch.Tensor
    grid: tuple[int, ...]
    among: int
    covered: tuple[Fraction, ...] = ()


@dataclass(frozen=True)
class Layout:
    """How to read one layer.

    Attributes:
        rank: The number of its tensor's axes.
        fold: Where it has its items; None if their rows are ragged, with the units last.
        unit_axes: The axes of the unfolded tensor that hold units. Heads are one of them.
        cells: Set if the model adds positions that are no samples. It holds for one input shape.
        sources: The inputs that its positions stand for, if that is known.
        in_order: Whether those positions run as the inputs' do.
        mixes_axes: Whether an axis of its positions runs along several of an input's, as those of
            attention weights do. It is looked for only with annotations per pixel.
        nodes: If it has a row for each node of some graphs, the input that says whose they are.
    """

    rank: int
    fold: Fold | None
    unit_axes: tuple[int, ...] = ()
    cells: KeptPositions | None = None
    sources: frozenset[Path] = frozenset()
    in_order: bool = True
    mixes_axes: bool = False
    nodes: Path | None = None

    def arranged(self, name: str, value: Leaf, items: Items, only: int | None = None) -> Arranged:
        """The values of all items, or of `only` one."""
        part = slice(None) if only is None else slice(only, only + 1)
        if self.fold is None:
            values, mask = padded(self._ragged(name, value, items))
            if values.ndim > 3:
                raise NcdError(
                    f"Layer {name!r} is packed or nested, and each of its positions has the shape "
                    f"{tuple(values.shape[2:])}, so it is not known which axes hold units. Record "
                    "a layer that has one vector for each position."
                )
            return Arranged(torch.atleast_3d(values)[part], mask[part])
        assert isinstance(value, torch.Tensor)
        axes = self._plain_axes
        if axes and value.ndim == self.rank and value.shape[axes[0]] == items.size:
            values = value if axes == (0, self.rank - 1) else value.movedim(axes, (0, -1))
            return Arranged(values if only is None else values[part])
        values = self.units_last(name, value, items.size)[part]
        values = values.reshape(*values.shape[: values.ndim - max(len(self.unit_axes), 1)], -1)
        return Arranged(values if self.cells is None else _kept(name, values, self.cells))

    def units_last(self, name: str, tensor: torch.Tensor, items: int) -> torch.Tensor:
        """A view of the tensor as `items × *positions × *units`."""
        assert self.fold
        if items == 1 and tensor.ndim == self.rank - 1:  # the model squeezes its batch
            tensor = tensor.unsqueeze(self.fold.axis)
        unfolded = self.fold.unfolded(tensor, items) if tensor.ndim == self.rank else None
        if unfolded is None:
            raise no_item_axis(name, tuple(tensor.shape), items)
        positions = [axis for axis in range(unfolded.ndim) if axis not in self.unit_axes]
        spare = [positions.index(a) for a in _spare_axes(self.fold, unfolded) if a in positions]
        view = unfolded.permute(*positions, *self.unit_axes).squeeze(spare)
        return view if self.unit_axes else view[..., None]

    @cached_property
    def _plain_axes(self) -> tuple[int, int] | None:
        """The tensor's own axes of items and units, in the usual case that has just those."""
        if not self.fold or not self.fold.is_plain or self.cells or len(self.unit_axes) != 1:
            return None
        axes = [axis for axis in range(self.rank) if axis != self.fold.axis]
        units = [axis for axis in axes if (self.fold.unfolded_axis(axis),) == self.unit_axes]
        return (self.fold.axis, units[0]) if units else None

    def _ragged(self, name: str, value: Leaf, items: Items) -> Any:
        if is_ragged(value):
            return value
        assert isinstance(value, torch.Tensor)
        owners = None if self.nodes is None else items.owners.get(self.nodes)
        if owners is None or value.shape[:1] != owners.shape:
            raise no_item_axis(name, tuple(value.shape), items.size)
        return by_owner(value.reshape(len(value), -1), owners, items.size)


def _spare_axes(fold: Fold, unfolded: torch.Tensor) -> list[int]:
    """Those of `outer` and `inner` that the fold does not have."""
    pair = ((fold.axis + 1, fold.outer), (fold.axis + 2, fold.inner))
    return [axis for axis, size in pair if size == unfolded.shape[axis] == 1]


def _kept(name: str, values: torch.Tensor, cells: KeptPositions) -> torch.Tensor:
    flat = values.flatten(1, -2)
    if flat.shape[1] == cells.among:
        return flat[:, cells.kept].unflatten(1, cells.grid)
    if isinstance(cells.kept, slice) and len(cells.grid) == 1:  # an item that runs alone
        return flat[:, cells.kept]
    raise Misfit(
        f"The model pads layer {name!r} itself, in a way that depends on the batch, so its real "
        "positions are not known. Record another layer, or use batches of one item."
    )


def unsettled(name: str, shape: tuple[int, ...], items: int, layouts: list[str]) -> NcdError:
    """The error for a tensor that can be read in several ways."""
    choices = [f"view={each!r} if it is {LAYOUTS[each][2]}" for each in layouts or LAYOUTS]
    return NcdError(
        f"Layer {name!r} has the shape {shape} for {items} items, which does not settle which "
        f"axis is which. Pass {', or '.join(choices)}. It can be joined to a view, as in "
        "'max:channels_last', and given per layer in a dict."
    )


def no_item_axis(name: str, shape: tuple[int, ...], items: int) -> Misfit:
    """The error for a tensor that has no row per item."""
    return Misfit(
        f"Layer {name!r} has the shape {shape}, and the batch has {items} items, so "
        "its rows cannot be matched to them. Labels need the items on their first axis; without "
        "labels, the inputs do. Record a layer or an element that has rows of its own for every "
        "item."
    )
