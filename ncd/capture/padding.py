"""Which signals of padding hold, and what an item's inputs are without its padding."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.inputs import changed, input_at
from ncd.capture.outputs import Path
from ncd.capture.signals import Signal, Trust, is_dense, is_relative

Masks = dict[Signal, torch.Tensor]
# Each input that a signal is about: its axes of positions, and whether filler lies in the padding.
Targets = dict[Path, tuple[tuple[int, ...], bool]]


class Padding:
    """The signals of a recording's batches.

    A possible signal is settled on the first batch in which it shows padding.
    """

    def __init__(self, signals: Iterable[Signal], axes: Mapping[Path, int]) -> None:
        self.signals = sorted(signals, key=lambda signal: signal.trust.value)
        self._axes = axes
        self._shown: set[Signal] = set()
        self.has_ragged_inputs = any(each.ragged for each in self.signals)

    @property
    def stated(self) -> set[Path]:
        """The inputs that are known to say where padding is."""
        return {
            each.path for each in self.signals if each.trust is Trust.STATED and not each.ragged
        }

    @property
    def has_shown_padding(self) -> bool:
        """Whether any batch has been padded."""
        return any(each in self._shown and not each.ragged for each in self.signals)

    def masks(self, batch: Batch, is_ignored: Callable[[Signal, torch.Tensor], bool]) -> Masks:
        """The signals that show padding in a batch, with their real positions.

        `is_ignored` tries whether the model's output is the same without a signal's padding.
        """
        found = {}
        declared_whole = batch.mask_name == POSITION_MASK and bool(batch.mask.all())  # type: ignore[union-attr]
        for signal in list(self.signals):
            if signal not in self.signals or (declared_whole and signal.trust is Trust.INFERRED):
                continue
            if (mask := signal.read(batch)) is None:
                continue
            if signal not in self._shown:
                self._shown.add(signal)
                signal.about = frozenset(self._find_targets(signal, mask, batch))
                if signal.trust is not Trust.STATED and not self._holds(
                    signal, mask, batch, is_ignored
                ):
                    self.signals.remove(signal)
                    continue
            found[signal] = mask
        return found

    def unpadded(self, batch: Batch, masks: Masks, item: int, alone: Any, *, widely: bool) -> Any:
        """Cut the padding from `alone`, which holds the inputs of one item.

        Inputs that fit a mask but have no filler under it may belong to another sequence, so they
        are cut only `widely`.
        """
        changes: dict[Path, Any] = {}
        done = set()
        for signal, mask in masks.items():
            box, targets = bounds(mask[item]) or [], self._find_targets(signal, mask, batch)
            some_filled = any(
                filled for path, (_, filled) in targets.items() if path != signal.path
            )
            for path, (axes, filled) in targets.items():
                for axis, (start, length) in zip(axes, box, strict=True):
                    if (filled or widely or not some_filled) and (path, axis) not in done:
                        done.add((path, axis))
                        whole = changes.get(path, input_at(alone, path))
                        changes[path] = whole.narrow(axis, start, length)
            if signal.target and is_relative(own := input_at(alone, signal.path)) and own.ndim == 1:
                changes[signal.path] = torch.ones_like(own)
        return changed(alone, {path: tensor.contiguous() for path, tensor in changes.items()})

    def refilled(self, batch: Batch, masks: Masks, item: int, alone: Any) -> Any:
        """Put other values into the stated padding of `alone`. They must make no difference."""
        changes = {}
        for signal, mask in masks.items():
            if signal.trust is not Trust.STATED or not mask[item].any():
                continue
            real = mask[item]
            for path, (axes, _) in self._find_targets(signal, mask, batch).items():
                if all(path != each.path for each in masks):
                    changes[path] = input_at(alone, path).clone()
                    cells = changes[path].movedim(axes, tuple(range(len(axes))))
                    cells[~real] = cells[real][-1]
        return changed(alone, changes)

    def _holds(
        self,
        signal: Signal,
        mask: torch.Tensor,
        batch: Batch,
        is_ignored: Callable[[Signal, torch.Tensor], bool],
    ) -> bool:
        """Whether a signal that is not stated is to be believed."""
        targets, stated = self._find_targets(signal, mask, batch), self._under_stated_signals(batch)
        others = {signal.target[0]} if signal.target else targets.keys() - {signal.path}
        if signal.name == POSITION_MASK:  # in an image, it may as well mark a region of interest
            others = {path for path in others if mask.ndim == 2 or targets[path][1]}
        if not others - stated or signal.trust is Trust.INFERRED:
            return bool(others - stated)
        if not mask.any() or not all(map(_is_corner, mask)):
            return False
        # Batches are padded with filler, or at least to their longest item.
        some_whole = bool(mask.flatten(1).all(1).any())
        holds = (signal.named and some_whole) or any(
            targets[path][1] and _filler_starts_at(self._cells(batch, path, targets[path][0]), mask)
            for path in others
        )
        if holds := holds or ((signal.named or some_whole) and is_ignored(signal, mask)):
            signal.trust = Trust.STATED
            self.signals = [s for s in self.signals if s is signal or s.path != signal.path]
        return holds

    def _under_stated_signals(self, batch: Batch) -> set[Path]:
        found: set[Path] = set()
        for each in self.signals:
            value = input_at(batch.inputs, each.path)
            if each in self._shown and each.trust is Trust.STATED:
                found |= each.about
            elif each.trust is Trust.STATED and is_dense(value):
                shape = value.movedim(self._axes[each.path], 0).shape
                whole = torch.ones(shape[0], *(n for n in shape[1:] if n > 1), device="cpu").bool()
                found |= self._find_targets(each, whole, batch).keys()
        return found

    def _cells(self, batch: Batch, path: Path, axes: tuple[int, ...]) -> torch.Tensor:
        """An input as `items × *positions × features`."""
        first = (self._axes[path], *axes)
        cells = input_at(batch.inputs, path).movedim(first, tuple(range(len(first))))
        return cells.reshape(*cells.shape[: len(first)], -1).nan_to_num().cpu()

    def _find_targets(self, signal: Signal, mask: torch.Tensor, batch: Batch) -> Targets:
        fitting: dict[bool, Targets] = {True: {}, False: {}}
        for path, items in self._axes.items():
            tensor = input_at(batch.inputs, path)
            if not is_dense(tensor) or not self._goes_with(signal, path, batch):
                continue
            others = [
                axis for axis in range(tensor.ndim) if axis != items and tensor.shape[axis] > 1
            ]
            runs = [tuple(others[first : first + mask.ndim - 1]) for first in range(len(others))]
            runs = [run for run in runs if [tensor.shape[a] for a in run] == [*mask.shape[1:]]]
            if signal.target and signal.target[0] == path:
                runs = [(signal.target[1],)]
            elif signal.trust is Trust.INFERRED and signal.target and tensor.is_floating_point():
                continue
            runs = runs[::-1] if mask.ndim > 2 else runs  # pixels come last, and tokens first
            filled = [run for run in runs if _has_filler(self._cells(batch, path, run), mask)]
            if runs:
                run = (filled or runs)[0]
                # An image's width says nothing of a text, unless nothing else fits.
                likely = bool(filled) or run[0] == others[0] or mask.ndim > 2 or tensor.ndim < 4
                fitting[likely][path] = (run, bool(filled) or path == signal.path)
        sure = fitting[True].keys() - {signal.path}
        return fitting[True] if sure else fitting[True] | fitting[False]

    def _goes_with(self, signal: Signal, path: Path, batch: Batch) -> bool:
        """Where a batch has several sequences, names say which mask is about which."""
        own, name = ".".join(signal.path), ".".join(path)
        if path == signal.path or (signal.target and signal.target[0] == path):
            return True
        if signal.name != POSITION_MASK and _is_second(own) != _is_second(name):
            return False
        shapes = {s: getattr(input_at(batch.inputs, s.path), "shape", ()) for s in self.signals}
        rivals = [
            ".".join(each.path)
            for each, shape in shapes.items()
            if each.trust is Trust.STATED and shape == shapes[signal]
        ]

        def likeness(other: str) -> float:
            return difflib.SequenceMatcher(None, _stem(other), _stem(name)).ratio()

        return all(likeness(own) >= likeness(rival) for rival in rivals)


class Amounts:
    """Says when a signal shows much more padding than was tried, or shows it on another side."""

    def __init__(self) -> None:
        self._tried: dict[tuple[Any, ...], int] = {}

    def items_to_try(self, masks: Mapping[Any, torch.Tensor]) -> list[int]:
        """The items that would show something new. They then count as tried."""
        chosen = []
        for key, mask in masks.items():
            real = mask.flatten(1)
            missing = (~real).sum(1) * real.any(1)
            sides = {"right": missing * real[:, 0], "left": missing * ~real[:, 0]}
            for other, rival in masks.items():
                if id(other) < id(key) and rival.shape == mask.shape:
                    sides[other] = ((rival.flatten(1) != real).any(1) & real.any(1)).int()
            for side, amounts in sides.items():
                # One missing position does not yet tell a stride from a shorter output.
                tried = self._tried.get((key, side), 0)
                if (most := int(amounts.max())) > (4 * tried if tried > 1 else tried):
                    self._tried[key, side] = most
                    chosen.append(int(amounts.argmax()))
        return list(dict.fromkeys(chosen))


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


def _is_corner(real: torch.Tensor) -> bool:
    """Whether the real positions are one box, which touches an end of every axis."""
    if (box := bounds(real)) is None:
        return True
    touches = all(
        0 in (start, size - start - n) for (start, n), size in zip(box, real.shape, strict=True)
    )
    return touches and int(real.sum()) == torch.Size([n for _, n in box]).numel()


def _has_filler(cells: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether the padding holds one value throughout, in more cells than chance would give."""
    spare = cells[~mask]
    if not len(spare) or not (spare == spare[0]).all():
        return False
    return spare.numel() > 1 or not (cells[mask] == spare[0]).any()


def _filler_starts_at(cells: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether most of the real positions that border on the padding differ from its filler."""
    border = torch.zeros_like(mask)
    for axis in range(1, mask.ndim):
        steps = mask.int().diff(dim=axis)
        border.narrow(axis, 0, steps.shape[axis]).logical_or_(steps < 0)
        border.narrow(axis, 1, steps.shape[axis]).logical_or_(steps > 0)
    return bool((cells[border] != cells[~mask][0]).any(1).float().mean() > 0.5)


def _is_second(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("decoder_", "tgt", "target"))


def _stem(name: str) -> str:
    """A name without the words that say what kind of input it is."""
    for word in ("attention_mask", "key_padding_mask", "input_ids", "token_type_ids", "mask"):
        name = name.replace(word, "")
    return name
