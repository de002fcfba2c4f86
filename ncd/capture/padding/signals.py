"""The inputs that may signal padding: masks, lengths, a padding index, and runs of filler."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.dry_run import DryRun
from ncd.capture.inputs import input_at, is_dense
from ncd.capture.outputs import Path, is_ragged, padded
from ncd.store.columns import as_array

_REAL_WHERE_TRUE = re.compile(r"(?!global_)(.*_)?(attention|pixel|position)_mask")
_REAL_WHERE_FALSE = re.compile(r".*key_padding_mask")
_NOT_PADDING = re.compile(r"type|segment|special|global|loss|label|position", re.IGNORECASE)
_HINT = re.compile(r"mask|len|pad|valid", re.IGNORECASE)


class Trust(Enum):
    """Why an input may signal padding."""

    STATED = auto()  # its name or its type says so
    POSSIBLE = auto()  # it has the form of a mask or of lengths
    PAD_ID = auto()  # its ids end in the model's padding index
    FILLER = auto()  # its values end in a run of one value


@dataclass(eq=False)
class Signal:
    """One reading of one input.

    Attributes:
        read: Gives `items × *positions`, true where real, or None for a batch without padding.
        target: The one input that it is about, with its axes. A mask is about all that it fits.
        ragged: Whether the input holds items of their own lengths, which the model may pad.
        on_pairs: Whether the input has an entry for each pair of positions.
        about: The inputs that it has been found to fit, once it has shown padding.
        in_doubt: Whether what it shows may as well be data, so that it must not be dropped.
    """

    path: Path
    name: str
    trust: Trust
    read: Callable[[Batch], torch.Tensor | None]
    target: tuple[Path, tuple[int, ...]] | None = None
    ragged: bool = False
    on_pairs: bool = False
    about: frozenset[Path] = frozenset()
    in_doubt: bool = False

    @property
    def named(self) -> bool:
        """Whether its name hints at padding."""
        return bool(_HINT.search(self.name))

    @property
    def has_data(self) -> bool:
        """Whether it is about any input that is no mere mask."""
        return bool(self.ragged or self.target or self.about - {self.path})

    def __str__(self) -> str:
        return repr(self.name) if self.name else "the input"


# Stands for the model's own mask, among the signals of the inputs.
INNER = Signal((), "the model's own mask", Trust.POSSIBLE, lambda _: None)


def find_signals(
    batch: Batch, axes: Mapping[Path, int], keywords: Sequence[str], dry: DryRun
) -> Iterator[Signal]:
    """Every reading that the first batch allows. `axes` says where the inputs have their items."""
    values = {path: input_at(batch.inputs, path) for path in axes}
    data = {path: each for path, each in values.items() if is_dense(each) and each.ndim > 1}
    data = {path: each for path, each in data.items() if each.numel() and not each.is_complex()}
    for path, value in values.items():
        name, axis = "".join(path[-1:]), axes[path]
        if isinstance(batch.inputs, tuple | list) and len(path) == 1 and int(name) < len(keywords):
            name = keywords[int(name)]
        signal = partial(Signal, path, name)
        if is_ragged(value) or (isinstance(value, list | tuple) and _sizes(value) is not None):
            yield signal(Trust.STATED, partial(_ragged, path), ragged=True)
        elif path in data and _REAL_WHERE_TRUE.fullmatch(name):
            yield signal(Trust.STATED, partial(_mask, path, axis, True))
        elif path in data and _REAL_WHERE_FALSE.fullmatch(name):
            yield signal(Trust.STATED, partial(_mask, path, axis, False))
        elif path in data and path in dry.pad_ids:
            others = tuple(a for a in range(value.ndim) if a != axis)
            trust = Trust.FILLER if dry.pad_ends_text else Trust.PAD_ID
            yield signal(trust, partial(_ids, path, axis, dry.pad_ids[path]), (path, others))
        elif not _NOT_PADDING.search(name):
            others_data = {other: each for other, each in data.items() if other != path}
            for other, along in _axes_for_lengths(value, others_data, axes):
                read = partial(_lengths, path, other, along, bool(_HINT.search(name)))
                yield signal(Trust.POSSIBLE, read, (other, along))
            is_binary = path in data and _is_binary(value)
            for real in (True, False) if is_binary and others_data else ():
                yield signal(Trust.POSSIBLE, partial(_mask, path, axis, real))
                if value.ndim > 2 and value.shape[-1] == value.shape[-2]:
                    yield signal(Trust.POSSIBLE, partial(_keys, path, real), on_pairs=True)
            if path in data and not _HINT.search(name) and not (is_binary and value.ndim == 2):
                others = tuple(a for a in range(value.ndim) if a != axis)
                for time in {others[0], others[-1]}:  # the axes that could be time
                    read = partial(_not_filler, path, axis, time)
                    yield signal(Trust.FILLER, read, (path, (time,)))
    if batch.mask_name == POSITION_MASK:
        yield Signal((POSITION_MASK,), POSITION_MASK, Trust.POSSIBLE, lambda b: _if_padded(b.mask))


def is_relative(lengths: Any) -> bool:
    """Whether lengths are shares of the padded length."""
    return torch.is_tensor(lengths) and lengths.is_floating_point() and bool(lengths.max() <= 1)


def _between_ends(marked: torch.Tensor) -> torch.Tensor:
    """For `items × positions`, all from each item's first marked position to its last."""
    return marked.cummax(1)[0] & marked.flip(1).cummax(1)[0].flip(1)


def _is_binary(tensor: torch.Tensor) -> bool:
    parts = (tensor[:1], tensor)  # the first row nearly always settles it
    return all(((part == 0) | (part == 1) | (part.float() <= -1e4)).all() for part in parts)


def _if_padded(mask: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None:
        return None
    mask = mask.cpu()
    return mask if 0 < np.count_nonzero(mask.numpy()) < mask.numel() else None


def _mask(path: Path, axis: int, real: bool, batch: Batch) -> torch.Tensor | None:
    if (mask := input_at(batch.inputs, path)) is None:
        return None
    is_added_to_scores = mask.is_floating_point() and bool((mask < 0).any())
    mask = (mask == 0 if is_added_to_scores or not real else mask != 0).movedim(axis, 0)
    return _if_padded(mask.reshape(len(mask), *([n for n in mask.shape[1:] if n > 1] or [1])))


def _keys(path: Path, real: bool, batch: Batch) -> torch.Tensor | None:
    """Of a mask on pairs of positions, those that any position attends to."""
    if (mask := input_at(batch.inputs, path)) is None:
        return None
    return _if_padded((mask != 0 if real else mask == 0).flatten(1, -2).any(1))


def _sizes(entries: Any) -> list[int] | None:
    sized = all(isinstance(each, str | list) or getattr(each, "ndim", 0) for each in entries)
    return [len(each) for each in entries] if sized else None


def _ragged(path: Path, batch: Batch) -> torch.Tensor | None:
    if is_ragged(value := input_at(batch.inputs, path)):
        return _if_padded(padded(value)[1])
    if not (sizes := _sizes(value or ())):
        return None
    return _if_padded(_first(torch.tensor(sizes, device="cpu"), max(sizes)))


def _first(lengths: torch.Tensor, size: int) -> torch.Tensor:
    return torch.arange(size, device="cpu") < lengths[:, None]


def _as_lengths(value: Any) -> torch.Tensor | None:
    """Each item's size on one axis, or on up to three, as `items × axes`."""
    if isinstance(value, list | tuple) and all(type(each) in (int, float) for each in value):
        value = torch.tensor(value, device="cpu")
    if not is_dense(value) or value.dtype == torch.bool or value.is_complex():
        return None
    if value.ndim == 1 or (
        value.ndim == 2 and 0 < value.shape[1] <= (1 if value.is_floating_point() else 3)
    ):
        return value.cpu().reshape(len(value), -1)
    return None


def _axes_for_lengths(
    value: Any, data: Mapping[Path, torch.Tensor], axes: Mapping[Path, int]
) -> Iterator[tuple[Path, tuple[int, ...]]]:
    if (lengths := _as_lengths(value)) is not None:
        count = lengths.shape[1]
        for path, tensor in data.items():
            others = [axis for axis in range(tensor.ndim) if axis != axes[path]]
            for first in range(len(others) - count + 1):
                yield path, tuple(others[first : first + count])


def _lengths(
    path: Path, other: Path, along: tuple[int, ...], may_exceed: bool, batch: Batch
) -> torch.Tensor | None:
    lengths, tensor = _as_lengths(input_at(batch.inputs, path)), input_at(batch.inputs, other)
    if lengths is None or tensor is None or lengths.shape[1] != len(along):
        return None
    mask = torch.ones(len(lengths), dtype=torch.bool, device="cpu")
    for own, axis in zip(lengths.T, along, strict=True):
        size = tensor.shape[axis]
        own = (own * size).round() if is_relative(own) else own
        # Lengths are often counted before the items are truncated.
        is_cut = may_exceed and (tensor.ndim < 4 or size == max(tensor.shape[1:]))
        if (own % 1).any() or (not is_cut and (own.min() < 1 or own.max() > size)):
            return None
        mask = mask[..., None] & _first(own, size).view(len(own), *[1] * (mask.ndim - 1), size)
    return _if_padded(mask)


def _ids(path: Path, axis: int, pad: int, batch: Batch) -> torch.Tensor | None:
    if (ids := input_at(batch.inputs, path)) is None:
        return None
    known = ids.movedim(axis, 0) != pad
    if known.ndim > 2:
        return _if_padded(known)
    # A decoder's inputs may all start with the padding token.
    if known.shape[1] > 1 and not known[:, 0].any() and known[:, 1].all():
        known[:, 0] = True
    return _if_padded(_between_ends(known) | ~known.any(1, keepdim=True))


def _not_filler(path: Path, items: int, along: int, batch: Batch) -> torch.Tensor | None:
    """All but the frames at either end that hold one value throughout."""
    tensor = input_at(batch.inputs, path)
    if tensor is None or 0 in (shape := tensor.shape) or (size := shape[along]) < 3:
        return None
    # The first and last values of the end frames nearly always tell that those are no filler.
    array = tensor.numpy(force=True) if tensor.is_cpu and tensor.element_size() > 2 else tensor

    def corner(end: int) -> np.ndarray:
        where: list[Any] = [end] * len(shape)
        where[items], where[along] = slice(None), slice(None, None, size - 1)
        return as_array(array[tuple(where)])

    first = corner(0)
    if shape.numel() == shape[items] * size or not tensor.is_floating_point():
        values = [] if np.count_nonzero(first) == first.size else [0]
    else:
        alike = (first == corner(-1)) | np.isnan(first)
        values = np.unique(np.nan_to_num(first[alike]))[:4].tolist() if alike.any() else []
    for value in values:
        frames = tensor.movedim((items, along), (0, 1))
        ends = frames[:, :: size - 1]
        if (ends.nan_to_num() == value).reshape(len(ends), 2, -1).all(2).any():
            filler = (frames.nan_to_num() == value).reshape(len(frames), size, -1).all(2)
            return _if_padded(_between_ends(~filler) | filler.all(1, keepdim=True))
    return None
