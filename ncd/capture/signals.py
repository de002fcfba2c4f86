"""The inputs that may signal padding: masks, lengths, a padding index, and runs of filler."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.inputs import input_at
from ncd.capture.outputs import Path, is_ragged, padded

# A waveform that ends in this many exact zeros is taken to be padded.
_SILENT_SAMPLES = 100
_REAL_WHERE_TRUE = re.compile(r"(?!global_)(.*_)?(attention|pixel|position)_mask")
_REAL_WHERE_FALSE = re.compile(r".*key_padding_mask")
_NOT_PADDING = re.compile(r"_ids$|type|segment|special|global|loss|label", re.IGNORECASE)
_HINT = re.compile(r"mask|len|pad|valid|size", re.IGNORECASE)


class Trust(Enum):
    """Why an input is taken to signal padding."""

    STATED = auto()  # its name or its type says so, or it has been confirmed
    POSSIBLE = auto()  # it has the form of a mask or of lengths
    INFERRED = auto()  # the data themselves end in filler


@dataclass(eq=False)
class Signal:
    """One reading of one input.

    Attributes:
        read: Gives `items × *positions`, true where real, or None for a batch without padding.
        target: The one input and axis that it is about. A mask is about all that it fits.
        ragged: Whether the input holds items of their own lengths, which the model may pad.
        about: The inputs that it has been found to fit, once it has shown padding.
    """

    path: Path
    name: str
    trust: Trust
    read: Callable[[Batch], torch.Tensor | None]
    target: tuple[Path, int] | None = None
    ragged: bool = False
    about: frozenset[Path] = frozenset()

    @property
    def named(self) -> bool:
        """Whether its name hints at padding."""
        return bool(_HINT.search(self.name))

    @property
    def has_data(self) -> bool:
        """Whether it is about any input that is no mere mask."""
        return bool(self.ragged or self.target or self.about - {self.path})


# Stands for the model's own mask, among the signals of the inputs.
INNER = Signal((), "the model's own mask", Trust.INFERRED, lambda _: None)


def find_signals(
    batch: Batch, axes: Mapping[Path, int], keywords: Sequence[str], pad_ids: Mapping[Path, int]
) -> Iterator[Signal]:
    """Every reading that the first batch allows. `axes` says where the inputs have their items."""
    values = {path: input_at(batch.inputs, path) for path in axes}
    data = {p: v for p, v in values.items() if is_dense(v) and v.ndim > 1}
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
        elif path in pad_ids and path in data:
            yield signal(Trust.INFERRED, partial(_ids, path, axis, pad_ids[path]), (path, 1 - axis))
        elif _NOT_PADDING.search(name):
            continue
        elif path in data and len(data) > 1 and _is_binary(value):
            for real in (True, False):
                yield signal(Trust.POSSIBLE, partial(_mask, path, axis, real))
        elif path in data and value.is_floating_point():
            long = [index for index, size in enumerate(value.shape) if size > 1 and index != axis]
            for along in long if len(long) < 3 else ():
                if value.shape[along] > (_SILENT_SAMPLES if len(long) == 1 else 3):
                    read = partial(_before_filler, path, axis, along)
                    yield signal(Trust.INFERRED, read, (path, along))
        elif path not in data and _vector(value) is not None:
            for other, tensor in data.items():
                for along in set(range(tensor.ndim)) - {axes[other]}:
                    read = partial(_lengths, path, other, along)
                    yield signal(Trust.POSSIBLE, read, (other, along))
    if batch.mask_name == POSITION_MASK:
        yield Signal(
            (POSITION_MASK,), POSITION_MASK, Trust.INFERRED, lambda each: _if_padded(each.mask)
        )


def is_dense(value: Any) -> bool:
    """Whether a value is an ordinary tensor."""
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested


def _is_binary(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(
        ((tensor == 0) | (tensor == 1) | (tensor <= -1e4)).all()
    )


def _if_padded(mask: torch.Tensor | None) -> torch.Tensor | None:
    return None if mask is None or mask.all() else mask.cpu()


def _first(lengths: torch.Tensor, size: int) -> torch.Tensor | None:
    return _if_padded(torch.arange(size, device="cpu") < lengths.cpu()[:, None])


def _mask(path: Path, axis: int, real: bool, batch: Batch) -> torch.Tensor | None:
    if (mask := input_at(batch.inputs, path)) is None:
        return None
    is_added_to_scores = mask.is_floating_point() and bool((mask < 0).any())
    mask = (mask == 0 if is_added_to_scores or not real else mask != 0).movedim(axis, 0)
    return _if_padded(mask.reshape(len(mask), *([n for n in mask.shape[1:] if n > 1] or [1])))


def _sizes(entries: Any) -> list[int] | None:
    sized = all(isinstance(each, str | list) or getattr(each, "ndim", 0) for each in entries)
    return [len(each) for each in entries] if sized else None


def _ragged(path: Path, batch: Batch) -> torch.Tensor | None:
    if is_ragged(value := input_at(batch.inputs, path)):
        return _if_padded(padded(value)[1])
    sizes = _sizes(value or ())
    return _first(torch.tensor(sizes, device="cpu"), max(sizes)) if sizes else None


def _vector(value: Any) -> torch.Tensor | None:
    if isinstance(value, list | tuple) and all(type(each) in (int, float) for each in value):
        return torch.tensor(value, device="cpu")
    is_vector = is_dense(value) and value.ndim == 1
    return value if is_vector and value.dtype != torch.bool and not value.is_complex() else None


def _lengths(path: Path, other: Path, along: int, batch: Batch) -> torch.Tensor | None:
    lengths, tensor = _vector(input_at(batch.inputs, path)), input_at(batch.inputs, other)
    if lengths is None or tensor is None:
        return None
    size = tensor.shape[along]
    if is_relative(lengths):
        lengths = (lengths * size).round()
    if lengths.min() < 1 or lengths.max() > size or (lengths % 1).any():
        return None
    return _first(lengths, size)


def is_relative(lengths: Any) -> bool:
    """Whether lengths are shares of the padded length."""
    return torch.is_tensor(lengths) and lengths.is_floating_point() and bool(lengths.max() <= 1)


def _ids(path: Path, axis: int, pad: int, batch: Batch) -> torch.Tensor | None:
    if getattr(ids := input_at(batch.inputs, path), "ndim", 0) != 2:
        return None
    ids = ids.movedim(axis, 0)
    after_start, before_end = (ids != pad).cummax(1)[0], (ids != pad).flip(1).cummax(1)[0].flip(1)
    # A decoder's inputs may all start with the padding token.
    starts_alike = bool(after_start[:, 1:].all()) and not after_start[:, 0].any()
    real = before_end if starts_alike else before_end & after_start
    return _if_padded(real | ~real.any(1, keepdim=True))


def _before_filler(path: Path, axis: int, along: int, batch: Batch) -> torch.Tensor | None:
    if (tensor := input_at(batch.inputs, path)) is None:
        return None
    if tensor.numel() == tensor.shape[axis] * tensor.shape[along]:
        if tensor.select(along, -1).all():
            return None
        filler = tensor.movedim(axis, 0).flatten(1) == 0
        tail = filler.flip(1).cummin(1)[0].flip(1)
        tail &= (tail.sum(1, keepdim=True) >= _SILENT_SAMPLES) & ~tail[:, :1]
        # Sparse features and flattened digits end in zeros too, but have them throughout.
        return _if_padded(~tail) if filler[~tail].float().mean() < 0.2 else None
    frames = tensor.movedim((axis, along), (0, 1)).flatten(2)
    # A few features may agree by chance, but on no other value than zero is that likely.
    last = frames[:, -1:].nan_to_num()
    value = last[..., :1] * (frames.shape[2] >= 8)
    if not (last == value).all(2).any():
        return None
    filler = (frames.nan_to_num() == value).all(2)
    real = (~filler).flip(1).cummax(1)[0].flip(1)
    lengths = real.sum(1)
    if (filler & real).any() or not lengths.all() or (lengths == lengths[0]).all():
        return None
    return real.cpu()
