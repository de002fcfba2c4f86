"""Which inputs a mask is about, and what they are without its padding."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.inputs import changed, input_at, is_dense
from ncd.capture.outputs import Path
from ncd.capture.padding.signals import Signal, Trust, is_relative

Masks = dict[Signal, torch.Tensor]


class Target(NamedTuple):
    """An input that a mask fits: its axes of positions, and whether filler lies in the padding."""

    axes: tuple[int, ...]
    filled: bool


@dataclass(frozen=True)
class PaddedInputs:
    """A batch's inputs, beside the axes of their items and all signals of their padding."""

    batch: Batch
    axes: Mapping[Path, int]
    signals: Iterable[Signal]

    def targets(self, signal: Signal, mask: torch.Tensor) -> dict[Path, Target]:
        """The inputs that a signal's mask fits. Its own is one, if it has the mask's axes."""
        found: dict[bool, dict[Path, Target]] = {True: {}, False: {}}
        for path, items in self.axes.items():
            tensor = input_at(self.batch.inputs, path)
            if not is_dense(tensor) or not self._goes_with(signal, path):
                continue
            others = [a for a in range(tensor.ndim) if a != items and tensor.shape[a] > 1]
            runs = [tuple(others[first : first + mask.ndim - 1]) for first in range(len(others))]
            runs = [run for run in runs if [tensor.shape[a] for a in run] == [*mask.shape[1:]]]
            if signal.target and signal.target[0] == path:
                runs = [signal.target[1]]
            runs = runs[::-1] if mask.ndim > 2 else runs  # pixels come last, and tokens first
            if filled := [run for run in runs if _has_filler(self.cells(path, run), mask)]:
                found[True][path] = Target(filled[0], True)
            elif runs:
                # An image's width says nothing of a text, unless nothing else fits.
                likely = tensor.ndim < 4 or mask.ndim > 2 or [*runs[0]] == others[:1]
                found[likely or path == signal.path][path] = Target(runs[0], path == signal.path)
        return found[True] if found[True].keys() - {signal.path} else found[True] | found[False]

    def surest(self, signal: Signal, mask: torch.Tensor) -> dict[Path, Target]:
        """The targets with filler, if any has. The others may belong to another sequence."""
        targets = self.targets(signal, mask)
        filled = {path: each for path, each in targets.items() if each.filled}
        return filled if signal.target or filled.keys() - {signal.path} else targets

    def cells(self, path: Path, axes: tuple[int, ...]) -> torch.Tensor:
        """An input as `items × *positions × features`."""
        first = (self.axes[path], *axes)
        cells = input_at(self.batch.inputs, path).movedim(first, tuple(range(len(first))))
        return cells.reshape(*cells.shape[: len(first)], -1).nan_to_num().cpu()

    def unpadded(self, masks: Masks, item: int, alone: Any, *, widely: bool) -> Any:
        """Cut the padding from `alone`, the inputs of one item; `widely`, from all targets."""
        changes: dict[Path, Any] = {}
        boxes: dict[tuple[Path, int], tuple[int, int]] = {}
        for signal, mask in masks.items():
            box = bounds(mask[item]) or []
            targets = self.targets(signal, mask) if widely else self.surest(signal, mask)
            axes = {path: each.axes for path, each in targets.items()} | dict(
                filter(None, [signal.target])
            )
            own = input_at(alone, signal.path)
            if signal.on_pairs:
                axes.pop(signal.path, None)
                boxes |= {(signal.path, own.ndim - back): box[0] for back in (1, 2)}
            elif signal.target and signal.target[0] != signal.path and is_relative(own):
                changes[signal.path] = torch.ones_like(own)
            boxes = {
                (p, a): span for p in axes for a, span in zip(axes[p], box, strict=True)
            } | boxes
        for (path, axis), span in boxes.items():
            changes[path] = (
                changes.get(path, input_at(alone, path)).narrow(axis, *span).contiguous()
            )
        return changed(alone, changes)

    def refilled(self, masks: Masks, item: int, alone: Any) -> Any:
        """Put other values into the padding of `alone`, where another input says where it is."""
        changes, signalling = {}, {each.path for each in masks}
        for signal, mask in masks.items():
            real = mask[item]
            for path, (axes, _) in self.surest(signal, mask).items() if real.any() else ():
                if path not in signalling:
                    changes[path] = input_at(alone, path).clone()
                    cells = changes[path].movedim(axes, tuple(range(len(axes))))
                    cells[~real] = cells[real][-1]
        return changed(alone, changes)

    def _goes_with(self, signal: Signal, path: Path) -> bool:
        """Where a batch has several sequences, names say which mask is about which."""
        own, name = ".".join(signal.path), ".".join(path)
        if path == signal.path or (signal.target and signal.target[0] == path):
            return True
        if signal.name != POSITION_MASK and _is_second(own) != _is_second(name):
            return False

        def shape(each: Signal) -> Any:
            return getattr(input_at(self.batch.inputs, each.path), "shape", ())

        def likeness(other: Signal) -> float:
            return difflib.SequenceMatcher(None, _stem(".".join(other.path)), _stem(name)).ratio()

        rivals = [s for s in self.signals if s.trust is Trust.STATED and shape(s) == shape(signal)]
        return all(likeness(signal) >= likeness(rival) for rival in rivals)


def can_cut(signal: Signal, real: torch.Tensor) -> bool:
    """Whether an item with these real positions is shorter without a signal's padding."""
    box = bounds(real)
    return signal.has_data and box is not None and tuple(n for _, n in box) != real.shape


def bounds(real: torch.Tensor) -> list[tuple[int, int]] | None:
    """The start and length of the smallest box round an item's real positions."""
    if not len(cells := real.nonzero()):
        return None
    starts, ends = cells.amin(0).tolist(), cells.amax(0).tolist()
    return [(start, end + 1 - start) for start, end in zip(starts, ends, strict=True)]


def _has_filler(cells: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether the padding holds one value throughout, in more cells than chance would give."""
    spare = cells[~mask]
    if not len(spare) or not (spare == spare[0]).all():
        return False
    return spare.numel() > 1 or not (cells[mask] == spare[0]).any()


def _is_second(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("decoder_", "tgt", "target"))


def _stem(name: str) -> str:
    """A name without the words that say what kind of input it is."""
    for word in ("attention_mask", "key_padding_mask", "input_ids", "token_type_ids", "mask"):
        name = name.replace(word, "")
    return name
