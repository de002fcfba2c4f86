"""What a traced pass knows of each element of a tensor: its unit, and its place in the inputs.

Both are integer tensors that broadcast to the tensor's shape, so an axis of size 1 is one along
which nothing changes. What is not known is None, and is never guessed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

# Places count from 1. Below that are a position that no input gave, such as a class token; one
# that the model appended as padding; and such padding after it has been through a layer.
ADDED, APPENDED, OWN_PADDING = 0, -1, -2


class Marks(NamedTuple):
    """The marks of one tensor.

    Attributes:
        units: Differs between elements of different units.
        places: The input element that each element stands for.
        crossed: Whether a layer has run along positions, so that its neurons are not `units`.
    """

    units: torch.Tensor | None = None
    places: torch.Tensor | None = None
    crossed: bool = False

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor | None]) -> "Marks":
        """Change both kinds of marks in the same way."""
        units, places = (each if each is None else change(each) for each in self[:2])
        return Marks(units, places, self.crossed)


def varying(marks: torch.Tensor | None) -> set[int]:
    """The axes along which compact marks change."""
    return set() if marks is None else {axis for axis, size in enumerate(marks.shape) if size > 1}


def compact(marks: torch.Tensor) -> torch.Tensor:
    """The same marks, with size 1 on every axis along which they are constant."""
    for axis in varying(marks):
        if not marks.stride(axis):
            marks = marks.narrow(axis, 0, 1)
    for axis in varying(marks):
        first, last = marks.narrow(axis, 0, 1), marks.narrow(axis, -1, 1)
        if torch.equal(first, last) and torch.equal(first.expand_as(marks), marks):
            marks = first
    return marks.clone()  # a view would keep its whole base alive


def units_along(
    axes: Iterable[int], like: torch.Tensor, within: torch.Tensor | None = None
) -> torch.Tensor:
    """New units along some axes of a tensor, for each of the units `within`, such as heads."""
    axes = {axis % like.ndim for axis in axes}
    shape = [size if axis in axes else 1 for axis, size in enumerate(like.shape)]
    count = torch.Size(shape).numel()
    new = torch.arange(count, dtype=torch.int32, device=like.device).view(shape)
    if within is None:
        return new
    return new + count * within.unique(return_inverse=True)[1].int()


def collapsed(marks: torch.Tensor | None, axes: Iterable[int]) -> torch.Tensor | None:
    """The marks of sums over some axes. A sum is real if any of its terms is."""
    axes = tuple(axes)
    return marks if marks is None or not axes else compact(marks.amax(axes, keepdim=True))


def resized(marks: torch.Tensor | None, shape: Sequence[int]) -> torch.Tensor | None:
    """The marks of a pooled or stretched tensor: each cell takes the one at its centre."""
    if marks is None:
        return None
    for axis in varying(marks):
        if marks.shape[axis] != shape[axis]:
            # A window that shrinks its input uses up the padding round it.
            tops = marks.movedim(axis, 0).reshape(marks.shape[axis], -1).amax(1)
            real = (tops > min(ADDED, int(tops.max()) - 1)).nonzero()[:, 0]
            real = real if len(real) > 1 else torch.arange(len(tops), device=tops.device)
            cells = torch.arange(shape[axis], device=marks.device)
            marks = marks.index_select(axis, real[(2 * cells + 1) * len(real) // (2 * shape[axis])])
    return marks


def through_layer(places: torch.Tensor | None) -> torch.Tensor | None:
    """Padding that a layer computes on, position by position, is there to stay."""
    return None if places is None else places.masked_fill(places == APPENDED, OWN_PADDING)


def merged_places(options: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The first of the most detailed places. Where it has no input, another may have."""
    known = [places for places in options if places is not None]
    best = max(known, key=torch.Tensor.numel, default=None)
    for other in known:
        if best is not None and other is not best and other.shape == best.shape:
            best = torch.where(best < ADDED, other.clamp_min(best), best)
    return best


def merged_units(options: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The most detailed units, unless others lie along another axis."""
    known = [units for units in options if units is not None]
    best = max(known, key=torch.Tensor.numel, default=None)
    return best if all(varying(units) <= varying(best) for units in known) else None
