"""How torch's operations carry marks from their arguments to their results.

An operation that only moves elements is run on the marks themselves. A layer with weights makes
new units. Anything else keeps the marks if it keeps the shape, and otherwise loses them.
"""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ncd.capture.trace.marks import (
    ADDED,
    APPENDED,
    Marks,
    collapsed,
    compact,
    merged_places,
    merged_units,
    resized,
    through_layer,
    units_along,
    varying,
)


class Operand(NamedTuple):
    """A tensor argument as it was before the call. A weight or a constant has no marks."""

    shape: torch.Size
    marks: Marks | None
    # Whether the model has just made it, out of one value.
    is_filler: bool


@dataclass(frozen=True)
class Operation:
    """One call of a torch function."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Operand]

    @property
    def source(self) -> Marks:
        """The marks of the first tensor argument."""
        return self.operands[0].marks or Marks()

    def argument(self, index: int, *names: str) -> Any:
        """An argument that may be given by position or by keyword, or None."""
        given = [*self.args[index : index + 1], *map(self.kwargs.get, names)]
        return next((value for value in given if value is not None), None)


def marks_of(call: Operation, results: list[torch.Tensor]) -> Sequence[Marks]:
    """The marks of each of a call's results."""
    if _MOVING.fullmatch(call.name):
        return _moved(call, len(results))
    rule = next((rule for pattern, rule in _RULES if pattern.fullmatch(call.name)), _in_place)
    first = rule(call, results[0])
    if call.name == "multi_head_attention_forward":
        return [first, *(Marks(units_along([1], w) if w.ndim == 4 else None) for w in results[1:])]
    if rule is _recurrent:
        return [first, *(_features(call, state) for state in results[1:])]
    return [first if each.shape == results[0].shape else Marks() for each in results]


def _moved(call: Operation, count: int) -> list[Marks]:
    # Marks are not laid out in memory as their tensor is, and must not be changed in place.
    other = {"view": "reshape", "view_as": "reshape_as"}.get(call.name)
    other = other or (call.name[:-1] if re.fullmatch(".*[a-z]_", call.name) else None)
    function = getattr(torch.Tensor, other) if other else call.function

    def move(marks: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        if marks is None:
            return [None] * count
        whole = marks.expand(call.operands[0].shape)
        whole = whole.double() if function is functional.unfold else whole
        moved = function(whole, *call.args[1:], **call.kwargs)
        return [compact(each).to(marks) for each in ([moved] if torch.is_tensor(moved) else moved)]

    units, places, crossed = call.source
    return [Marks(*pair, crossed) for pair in zip(move(units), move(places), strict=True)]


def _in_place(call: Operation, result: torch.Tensor) -> Marks:
    """An operation that leaves each element where it is, with broadcasting."""
    whole, spread = [], []
    for shape, marks, _ in call.operands:
        lead = result.ndim - len(shape)
        if marks and shape == result.shape:
            whole.append(marks)
        elif (
            marks
            and lead >= 0
            and all(n in (1, result.shape[lead + i]) for i, n in enumerate(shape))
        ):
            spread.append(marks.mapped(itemgetter((None,) * lead)))
    if len(whole) == 1 and whole[0].places is not None:
        return whole[0]
    # A residual stream says more than a mask, or than a branch that ran along positions.
    ranked = sorted(whole, key=lambda marks: (marks.units is None, marks.crossed))
    places = merged_places([marks.places for marks in ranked + spread])
    if not whole:
        known = [marks.units for marks in spread if marks.units is not None]
        return Marks(sum(known[1:], known[0]) if any(map(varying, known)) else None, places)
    best = ranked[0]
    units = merged_units([marks.units for marks in whole if marks.crossed == best.crossed])
    return Marks(units, places, best.crossed)


def _weighted(operand: Operand, result: torch.Tensor, axis: int) -> Marks:
    """A layer that reads `axis` of its operand, and puts its neurons there."""
    units, places, _ = operand.marks or Marks()
    places = through_layer(resized(collapsed(places, [axis]), result.shape))
    axes = varying(units)
    if axes and axis % result.ndim not in axes and operand.shape[axis] > 1:
        return Marks(resized(units, result.shape), places, crossed=True)
    heads = collapsed(units, [axis]) if axis == -1 else None
    return Marks(units_along([axis], result, heads), places)


def _linear(call: Operation, result: torch.Tensor) -> Marks:
    return _weighted(call.operands[call.name == "addmm"], result, -1)


def _convolution(call: Operation, result: torch.Tensor) -> Marks:
    dimensions = int(re.findall(r"\d", call.name)[-1])
    return _weighted(call.operands[0], result, result.ndim - dimensions - 1)


def _recurrent(call: Operation, result: torch.Tensor) -> Marks:
    return Marks(units_along([-1], result), collapsed(call.source.places, [-1]))


def _embedding(call: Operation, result: torch.Tensor) -> Marks:
    places = call.source.places
    return Marks(
        units_along([-1], result), places if places is None else through_layer(places[..., None])
    )


def _features(_call: Operation, result: torch.Tensor) -> Marks:
    return Marks(units_along([-1], result))


def _norm(call: Operation, result: torch.Tensor) -> Marks:
    marks = call.source
    if marks.units is not None:
        return marks
    if call.name in ("layer_norm", "rms_norm"):
        one_axis = len(call.argument(1, "normalized_shape")) == 1
        return marks._replace(units=units_along([-1], result) if one_axis else None)
    return marks._replace(units=units_along([1], result))


def _resampled(call: Operation, result: torch.Tensor) -> Marks:
    units, places, crossed = call.source
    if units is None and result.ndim > 3 and call.name != "glu":
        units = units_along([1], result)
    return Marks(resized(units, result.shape), resized(places, result.shape), crossed)


def _attention(call: Operation, result: torch.Tensor) -> Marks:
    query, _, value = (operand.marks or Marks() for operand in call.operands[:3])
    units = collapsed(value.units, [-2]) if query.units is None else query.units
    return Marks(resized(units, result.shape), collapsed(query.places, [-1]))


def _reduced(call: Operation, result: torch.Tensor) -> Marks:
    axes = call.argument(2 if "norm" in call.name else 1, "dim", "axis")
    if not isinstance(axes, int | tuple | list):
        return _in_place(call, result)
    rank = len(call.operands[0].shape)
    axes = tuple(axis % rank for axis in ([axes] if isinstance(axes, int) else axes))
    marks = call.source.mapped(lambda each: collapsed(each, axes))
    return marks.mapped(lambda each: each.squeeze(axes)) if result.ndim < rank else marks


def _padded(call: Operation, result: torch.Tensor) -> Marks:
    units, places, crossed = call.source
    sizes, shape = list(call.argument(1, "pad")), call.operands[0].shape
    if places is not None:
        changed = {result.ndim - 1 - index // 2 for index, size in enumerate(sizes) if size}
        places = places.expand([n if axis in changed else -1 for axis, n in enumerate(shape)])
        for side, value in enumerate((ADDED, APPENDED)):
            own = [size * (index % 2 == side) for index, size in enumerate(sizes)]
            places = functional.pad(places, own, value=value)
    return Marks(resized(units, result.shape), places, crossed)


def _joined(call: Operation, result: torch.Tensor) -> Marks:
    axis = (call.argument(1, "dim", "axis") or 0) % result.ndim
    parts = [(shape, marks or Marks()) for shape, marks, _ in call.operands if shape.numel()]
    if call.name == "stack":
        parts = [
            (
                torch.Size((*shape[:axis], 1, *shape[axis:])),
                marks.mapped(lambda each: each.unsqueeze(axis)),
            )
            for shape, marks in parts
        ]
    known = [marks.units for _, marks in parts if marks.units is not None]
    units = merged_units([collapsed(each, [axis]) for each in known])
    single = known and not varying(units) and all(shape[axis] == 1 for shape, _ in parts)
    if single or any(axis in varying(each) for each in known):
        places = merged_places([collapsed(marks.places, [axis]) for _, marks in parts])
        return Marks(units_along([axis], result, units), places)
    placed = [marks.places for _, marks in parts if marks.places is not None]
    # A part that has lost its places would pass for one that no input gave.
    if not placed or any(m and m.units is m.places is None for _, m, _ in call.operands):
        return Marks(units)
    common = list(torch.broadcast_shapes(*(each.narrow(axis, 0, 1).shape for each in placed)))
    pieces = []
    for index, (shape, marks) in enumerate(parts):
        common[axis], places = shape[axis], marks.places
        if places is None:
            last = index == len(parts) - 1 and call.operands[-1].is_filler
            places = placed[0].new_full((), APPENDED if last else ADDED)
        pieces.append(places.expand(common))
    return Marks(units, compact(torch.cat(pieces, axis)))


def _product(call: Operation, result: torch.Tensor) -> Marks:
    """A matrix product or an einsum, by the letters of its axes."""
    operands = call.operands[-2:] if call.name == "baddbmm" else call.operands
    if call.name == "einsum":
        given, output = call.args[0].replace(" ", "").split("->")
    elif len(operands[1].shape) == 1:
        given, output = "...j,j", "..."
    else:
        given, output = "...ij,...jk", "...ik"
        given, output = ("j,...jk", "...k") if len(operands[0].shape) == 1 else (given, output)
    output = _spelt(output, result.ndim)
    words = [_spelt(w, len(each.shape)) for w, each in zip(given.split(","), operands, strict=True)]

    def carried(word: str, marks: torch.Tensor | None) -> torch.Tensor | None:
        marks = collapsed(marks, [axis for axis, letter in enumerate(word) if letter not in output])
        if marks is None:
            return None
        order = sorted(range(len(word)), key=lambda axis: output.find(word[axis]))
        sizes = dict(zip(word, marks.shape, strict=True))
        return marks.permute(order).reshape([sizes.get(letter, 1) for letter in output])

    marked = [(word, each.marks) for word, each in zip(words, operands, strict=True) if each.marks]
    units = merged_units([carried(word, marks.units) for word, marks in marked])
    places = merged_places([carried(word, marks.places) for word, marks in marked])
    new = [axis for axis, letter in enumerate(output) if all(letter not in w for w, _ in marked)]
    axes = [word[axis] for word, marks in marked for axis in varying(marks.units)]
    reads_units = any(letter not in output for letter in axes)
    if new and (reads_units or (not axes and result.ndim - 1 in new)):
        return Marks(units_along(new, result, units), through_layer(places))
    return Marks(units if varying(units) else None, places)


def _spelt(word: str, rank: int) -> str:
    """An einsum's subscripts with a digit for each axis that `...` stands for."""
    return word.replace("...", string.digits[: rank - len(word) + 3][::-1])


def _unplaced(call: Operation, result: torch.Tensor) -> Marks:
    return Marks(call.source.units if call.operands[0].shape == result.shape else None)


_MOVING = re.compile(
    "(view|reshape|expand)(_as)?|(un)?flatten|permute|(transpose|t|(un)?squeeze)_?|m?T|swap.*|"
    "move.*|broadcast_to|repeat(_interleave)?|tile|__getitem__|narrow|(index_|masked_)?select|"
    "gather|take_along_dim|flip.*|roll|rot90|.*split.*|chunk|unbind|unfold|.*shuffle|diagonal"
)
_RULES = [
    (re.compile(pattern), rule)
    for pattern, rule in {
        r"linear(_.*)?|addmm": _linear,
        r"conv(_transpose)?\dd": _convolution,
        r".*(lstm|gru|_cell)|rnn_(tanh|relu)|bilinear|multi_head_attention_forward": _recurrent,
        r"embedding": _embedding,
        r"embedding_bag|.*pad_packed_sequence": _features,
        r"(batch|group|instance|layer|rms)_norm": _norm,
        r".*pool\dd.*|interpolate|glu": _resampled,
        r"scaled_dot_product_attention": _attention,
        r"(nan)?(mean|sum)|a?(max|min)|prod|std|var|logsumexp|any|all|(.*vector_)?norm": _reduced,
        r"pad": _padded,
        r"cat|concat(enate)?|stack": _joined,
        r"(__)?matmul(__)?|b?mm|baddbmm|einsum": _product,
        r".*_like|sort|topk|scatter.*|index_(add|copy|put)_?": _unplaced,
        r"tensordot|as_strided|.*stack|fold|grid_sample|__rmatmul__": lambda *_: Marks(),
    }.items()
]
