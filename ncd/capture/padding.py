"""Notices a model whose real positions change when their item is padded."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ncd.capture.batches import POSITION_MASK, Batch, padding_mask
from ncd.capture.hooks import Hooks
from ncd.capture.model import map_tensors
from ncd.capture.outputs import Leaf
from ncd.capture.state import state_kept
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError, NcdWarning

_REFUSED_CHANGE = 0.1
# A waveform that ends in this many exact zeros is taken to be padded.
_SILENT_SAMPLES = 100


class PaddingCheck:
    """Runs a batch's most padded item with and without its padding, and compares the layers.

    It does so on the first padded batch, and again whenever the share of padding has doubled.
    """

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self._has_positions = any(len(tap.site.seen.shape) == 3 for tap in hooks.taps)
        self._checked_share = 0.0
        self._warned = False

    def __call__(self, batch: Batch) -> None:
        """Refuse a large change, and warn of a small one."""
        if self._checked_share > 0.5:
            return
        declared = padding_mask(batch.inputs)[0] if isinstance(batch.inputs, Mapping) else None
        if declared is None and batch.mask_name == POSITION_MASK:
            declared = batch.mask
        unmasked = self._has_positions and batch.mask_name in ("", POSITION_MASK)
        silent = _sounding(batch.inputs) if unmasked else None
        mask = declared if silent is None else silent
        if mask is None or mask.ndim != 2 or len(mask) != len(batch.labels):
            return
        lengths = mask.sum(1)
        item = int(lengths.masked_fill(lengths == 0, mask.shape[1]).argmin())
        share = 1 - int(lengths[item]) / mask.shape[1]
        if share <= 2 * self._checked_share or share == 1:
            return
        self._checked_share = share
        start, last = mask[item].nonzero()[[0, -1], 0].tolist()
        try:
            whole = self._layers(batch, mask.shape, item, slice(None))
            trimmed = self._layers(batch, mask.shape, item, slice(start, last + 1))
        except Exception:
            return  # a model that takes one length only, as Whisper does, has no unpadded form
        for name, values in trimmed.items():
            if values.ndim == 3 or (values.ndim == 2 and silent is None):
                self._judge(name, _change(whole[name], values, start, mask.shape[1]), start > 0)

    def _judge(self, layer: str, change: float, on_left: bool) -> None:
        rounding = 0.05 if self.hooks.runner.dtype in (torch.float16, torch.bfloat16) else 0.002
        message = (
            f"Padding changes layer {layer!r} by {change:.1%} at an item's real positions, so its "
            "values depend on what the item is batched with. Use a batch size of 1 or batches of "
            "equal lengths, without padding. To record it as it is, pass check_rows=False."
        )
        # Padding on the left shifts the positions, which is how such models are meant to be run.
        if change > _REFUSED_CHANGE and not on_left:
            raise NcdError(message)
        if change > rounding and not self._warned:
            self._warned = True
            warnings.warn(message, NcdWarning, stacklevel=2)

    def _layers(self, batch: Batch, shape: Any, item: int, kept: slice) -> dict[str, torch.Tensor]:
        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.ndim or len(tensor) != shape[0]:
                return tensor
            own = tensor[item : item + 1]
            axes = [axis for axis in range(1, own.ndim) if own.shape[axis] == shape[1]]
            return own[(slice(None),) * axes[0] + (kept,)] if axes else own

        found = {}

        def keep(tap: Tap, value: Leaf) -> None:
            found[tap.name] = tap.arranged(value, 1)[0].clone()

        with state_kept(self.hooks.runner.model):
            self.hooks.run(map_tensors(batch.inputs, cut), keep, copy=True)
        return found


def _change(whole: torch.Tensor, trimmed: torch.Tensor, start: int, length: int) -> float:
    """The size of the difference at the real positions, relative to the unpadded values."""
    if whole.ndim == 3:
        spare = whole.shape[1] - trimmed.shape[1]
        whole = whole[:, min(spare, round(start * whole.shape[1] / length)) :][
            :, : trimmed.shape[1]
        ]
    if whole.shape != trimmed.shape:
        return 0
    return float((whole - trimmed).norm() / trimmed.norm().clamp_min(1e-30))


def _sounding(inputs: Any) -> torch.Tensor | None:
    """For waveforms of which some end in zeros, the mask of what comes before those."""
    wave = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else inputs
    if not isinstance(wave, torch.Tensor) or wave.is_nested or not wave.is_floating_point():
        return None
    if wave.shape[1:-1] not in ((), (1,)) or wave.ndim < 2 or wave.shape[-1] <= _SILENT_SAMPLES:
        return None
    wave = wave.flatten(1)
    if wave[:, -_SILENT_SAMPLES:].any(1).all():
        return None
    return (wave != 0).flip(1).cummax(1).values.flip(1)
