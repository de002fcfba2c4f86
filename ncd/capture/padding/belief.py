"""Which signals of padding to believe, by their form and by what the model makes of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.inputs import input_at, is_dense
from ncd.capture.outputs import Path
from ncd.capture.padding.signals import Signal, Trust, is_relative
from ncd.capture.padding.targets import Masks, PaddedInputs, Target, bounds

# In a flat vector, fewer zeros than this say nothing. More are a waveform's padding.
_SILENT_SAMPLES = 100
# Data that hold their filler in a larger share of their inner frames are merely sparse.
_MOST_INSIDE = 0.1
# Any large set of images has a few with a black border, so a larger share of whole ones is no sign.
_MOST_WHOLE = 0.75
_PADS_BEYOND_CHANCE = 8


class Effect(Enum):
    """What becomes of the model's output when an item goes without its presumed padding."""

    NONE = auto()
    SHORTER = auto()  # it loses those positions, and is otherwise the same
    CHANGED = auto()
    FAILS = auto()  # the model takes only one length
    UNKNOWN = auto()  # it takes the item, but fails after the layers on any input


class Padding:
    """The signals of a recording's batches.

    One that is not stated is judged when it first shows padding. It is believed, given up, or
    left open until more batches have shown whether the items really differ in length.
    """

    def __init__(self, signals: Iterable[Signal], axes: Mapping[Path, int]) -> None:
        self.signals = sorted(signals, key=lambda signal: signal.trust.value)
        self.has_ragged_inputs = any(each.ragged for each in self.signals)
        self._axes = axes
        self._believed: set[Signal] = set()
        self._effects: dict[Signal, Effect] = {}
        # For each open signal, how many positions its items have lacked.
        self._lacking: dict[Signal, Counter[int]] = defaultdict(Counter)

    @property
    def stated(self) -> set[Path]:
        """The inputs that are known to say where padding is."""
        known = [s for s in self.signals if s.trust is Trust.STATED or s in self._believed]
        return {each.path for each in known if not each.ragged and not each.in_doubt}

    @property
    def has_shown_padding(self) -> bool:
        """Whether any batch has been padded."""
        return any(not each.ragged for each in self._believed)

    def inputs(self, batch: Batch) -> PaddedInputs:
        """A batch's inputs, ready to be cut."""
        return PaddedInputs(batch, self._axes, self.signals)

    def masks(self, batch: Batch, effect: Callable[[Signal, torch.Tensor], Effect] | None) -> Masks:
        """The signals that show padding in a batch, with their real positions.

        `effect` tries an item without a signal's padding. Without it, only forms and names count.
        """
        found = {}
        is_whole = batch.mask_name == POSITION_MASK and batch.mask is not None and batch.mask.all()
        for signal in list(self.signals):
            if signal not in self.signals or (is_whole and signal.trust is not Trust.STATED):
                continue
            if (mask := signal.read(batch)) is None:
                self._lacking[signal][0] += len(batch.labels)
                continue
            if signal not in self._believed:
                self._settle(signal, mask, self.inputs(batch), effect)
            if signal in self._believed:
                found[signal] = mask
        return found

    def _settle(
        self,
        signal: Signal,
        mask: torch.Tensor,
        inputs: PaddedInputs,
        trial: Callable[[Signal, torch.Tensor], Effect] | None,
    ) -> None:
        def effect() -> Effect:
            if trial and signal not in self._effects:
                self._effects[signal] = trial(signal, mask)
            return self._effects.get(signal, Effect.SHORTER if signal.named else Effect.CHANGED)

        signal.about = frozenset(inputs.targets(signal, mask))
        own = {signal.target[0]} if signal.target else signal.about - {signal.path}
        was_passed_over = bool(self._lacking[signal].keys() - {0})
        self._lacking[signal].update((~mask).flatten(1).sum(1).tolist())
        holds: bool | None
        if signal.trust is Trust.STATED or not own - self._explained(inputs):
            holds = signal.trust is Trust.STATED
        elif signal.trust is Trust.POSSIBLE:
            holds = self._judge_mask(signal, mask, inputs, effect)
        elif signal.trust is Trust.PAD_ID:
            holds = _judge_pad_id(signal, mask, inputs, effect)
        else:
            holds = trial is not None and self._judge_filler(signal, mask, inputs, effect)
        if holds:
            # Earlier batches have kept what is now taken for padding.
            signal.in_doubt |= was_passed_over
            self._believed.add(signal)
            self.signals = [s for s in self.signals if s is signal or s.path != signal.path]
            surest = inputs.surest(signal, mask).keys() & own
            for other in self._believed - {signal}:
                other.about -= surest if signal.target and other.target else set()
        elif holds is not None:
            self.signals.remove(signal)

    def _judge_mask(
        self, signal: Signal, mask: torch.Tensor, inputs: PaddedInputs, effect: Callable[[], Effect]
    ) -> bool | None:
        """Whether an input in the form of a mask or of lengths signals padding; None if unclear."""
        targets = inputs.targets(signal, mask)
        filled = any(
            each.filled and _filler_starts_at(inputs.cells(path, each.axes), mask)
            for path, each in targets.items()
            if path != signal.path and (not signal.target or path == signal.target[0])
        )
        if signal.name == POSITION_MASK:  # in an image, it may as well mark a region of interest
            return mask.ndim == 2 or filled
        if not all(map(is_corner, mask)):
            is_in_runs = mask.ndim > 2 and all(map(is_corner, mask.flatten(0, -2)))
            return filled and (is_in_runs or effect() is Effect.NONE)
        # Batches are padded with filler, or at least to their longest item.
        some_whole = bool(mask.flatten(1).all(1).any())
        if not (filled or some_whole or signal.named):
            return False
        if effect() is Effect.NONE:
            return True
        is_plain = re.search("len|pad|valid", signal.name, re.IGNORECASE)
        if len(lacking := self._lacking[signal]) == 1 < lacking.total() and not is_plain:
            return None  # the same part of every item may be hidden on purpose
        if filled:
            return effect() is not Effect.FAILS or not _is_table(inputs, targets)
        if not signal.target and mask.equal(torch.ones_like(mask).tril()):
            return False  # a causal mask that has a row per item by chance
        if effect() is Effect.UNKNOWN:
            signal.in_doubt = True
            return True
        if signal.target:
            return _are_lengths(signal, inputs, effect())
        if effect() is Effect.FAILS and _is_table(inputs, targets):
            return False
        return effect() is Effect.SHORTER or (signal.named and some_whole)

    def _judge_filler(
        self, signal: Signal, mask: torch.Tensor, inputs: PaddedInputs, effect: Callable[[], Effect]
    ) -> bool | None:
        """Whether a run of one value is padding; None if unclear. Only the model can confirm it."""
        tensor, lacking = input_at(inputs.batch.inputs, signal.path), self._lacking[signal]
        if not _is_at_one_end(signal, mask, inputs):
            return False
        is_vector = tensor.is_floating_point() and tensor.numel() == mask.numel()
        fewest = _SILENT_SAMPLES if tensor.ndim == 2 or mask.shape[1] > 1000 else 3
        if is_vector and max(lacking) < fewest:
            return None
        if tensor.ndim > 3 and lacking[0] > _MOST_WHOLE * lacking.total():
            return None
        if effect() in (Effect.NONE, Effect.FAILS):
            return effect() is Effect.NONE
        signal.in_doubt = len(lacking) > 1 and max(lacking) > 1
        return signal.in_doubt or None

    def _explained(self, inputs: PaddedInputs) -> set[Path]:
        """The inputs whose padding another signal shows already."""
        found: set[Path] = set()
        for each in self.signals:
            if each.trust is not Trust.STATED and each not in self._believed:
                continue
            mask, value = each.read(inputs.batch), input_at(inputs.batch.inputs, each.path)
            if mask is not None:
                found |= inputs.surest(each, mask).keys() | {each.path}
            elif each.trust is Trust.STATED and is_dense(value):
                shape = value.movedim(self._axes[each.path], 0).shape
                whole = torch.ones(shape[0], *(n for n in shape[1:] if n > 1), device="cpu").bool()
                found |= inputs.targets(each, whole).keys()
            else:
                found |= each.about
        return found


def is_corner(real: torch.Tensor) -> bool:
    """Whether the real positions are one box, which touches an end of every axis."""
    if (box := bounds(real)) is None:
        return True
    touches = all(
        0 in (start, size - start - n) for (start, n), size in zip(box, real.shape, strict=True)
    )
    return touches and int(real.sum()) == torch.Size([n for _, n in box]).numel()


def _judge_pad_id(
    signal: Signal, mask: torch.Tensor, inputs: PaddedInputs, effect: Callable[[], Effect]
) -> bool:
    """Whether a padding index pads. In a table, whose width is fixed, it may mean "unknown"."""
    at_one_end = _is_at_one_end(signal, mask, inputs)
    if (at_one_end and (~mask).sum() >= _PADS_BEYOND_CHANCE) or effect() is not Effect.FAILS:
        return True
    signal.in_doubt = at_one_end
    return at_one_end


def _is_at_one_end(signal: Signal, mask: torch.Tensor, inputs: PaddedInputs) -> bool:
    """Whether all items have their filler at the same end, and hardly any within."""
    assert signal.target
    real, cells = mask.flatten(1), inputs.cells(*signal.target)
    inside = (cells[mask] == cells[~mask][0]).all(1).float().mean()
    most = _MOST_INSIDE if cells.is_floating_point() or signal.trust is Trust.PAD_ID else 0
    return bool((real[:, 0].all() or real[:, -1].all()) and inside <= most)


def _are_lengths(signal: Signal, inputs: PaddedInputs, effect: Effect) -> bool:
    """Whether numbers are the lengths of an axis, although no filler and no output shows it."""
    assert signal.target
    path, axes = signal.target
    tensor, lengths = (input_at(inputs.batch.inputs, each) for each in (path, signal.path))
    lengths = torch.as_tensor(lengths)
    longest_fills = is_relative(lengths) or bool(lengths.max() == tensor.shape[axes[0]])
    # A convolution takes any size on both axes of an image, so there its output tells nothing.
    is_shorter = effect is Effect.SHORTER and tensor.ndim < 4
    return signal.named and effect is not Effect.FAILS and (longest_fills or is_shorter)


def _is_table(inputs: PaddedInputs, targets: Mapping[Path, Target]) -> bool:
    """Whether a mask has an entry for each single number, as one of missing values does."""
    cells = [inputs.cells(path, target.axes) for path, target in targets.items()]
    return all(each.shape[-1] == 1 and each.is_floating_point() for each in cells)


def _filler_starts_at(cells: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether most of the real positions that border on the padding differ from its filler."""
    border = torch.zeros_like(mask)
    for axis in range(1, mask.ndim):
        steps = mask.int().diff(dim=axis)
        border.narrow(axis, 0, steps.shape[axis]).logical_or_(steps < 0)
        border.narrow(axis, 1, steps.shape[axis]).logical_or_(steps > 0)
    return bool((cells[border] != cells[~mask][0]).any(1).float().mean() > 0.5)
