"""`MaskFits`: which of a batch's masks apply to one layer, and how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ncd.capture.batches import POSITION_MASK, Batch
from ncd.capture.checks.matching import Pair, refusal
from ncd.capture.checks.passes import Pass
from ncd.capture.padding.fits import ONE_TO_ONE, Fit, does_not_fit, on_groups, possible_fits
from ncd.capture.padding.signals import INNER, Signal, Trust
from ncd.capture.reading.folds import Misfit
from ncd.capture.reading.layouts import Layout
from ncd.capture.taps import Tap
from ncd.store.columns import labelled

# The mask does not fit, and negative labels mark the padding in its place.
_BY_LABELS = Fit(lambda *_: None)
_STATED = Signal((), POSITION_MASK, Trust.STATED, lambda batch: batch.mask)


@dataclass(frozen=True)
class MaskFits:
    """What trials have shown of one layer's padding.

    Attributes:
        fits: For each signal that has been tried, how it fits; None if the layer has none of it.
    """

    tap: Tap
    fits: dict[Signal, Fit | None] = field(default_factory=dict)

    def mask(self, grid: tuple[int, ...], now: Pass, layout: Layout) -> torch.Tensor | None:
        """The layer's real positions in a batch, or None if all are."""
        batch = now.batch
        if math.prod(grid) == 1 and not any(m.shape[1:] == grid for m in now.masks.values()):
            return None
        if batch.mask_name == POSITION_MASK and batch.mask is not None:
            if batch.mask.all():
                return None
            stated = ONE_TO_ONE(batch.mask, grid)
            if stated is None and (stated := on_groups(batch.mask, grid)) is None:
                raise does_not_fit(self.tap.name, _STATED, batch.mask, grid)
            return stated
        found, unfit = None, None
        for signal, mask in now.masks.items():
            # A signal that no trial has met can fit only one to one.
            is_usable = _concerns(signal, layout) and not signal.in_doubt
            fit = self.fits.get(signal, ONE_TO_ONE if is_usable else None)
            if fit is None or (signal is INNER and found is not None):
                continue
            own = _labelled(batch, grid) if fit is _BY_LABELS else fit(mask, grid)
            if own is not None:
                found = own if found is None else found & own
            elif fit is not _BY_LABELS:
                is_certain = signal is not INNER and not signal.ragged
                if signal in self.fits or (is_certain and _labelled(batch, grid) is None):
                    unfit = signal
        if found is None and unfit:
            raise Misfit(str(does_not_fit(self.tap.name, unfit, now.masks[unfit], grid)))
        return found

    def tried(
        self, compared: Sequence[Pair], now: Pass, layout: Layout, rounding: float
    ) -> tuple[float, "MaskFits"]:
        """The largest change in any trial, and the fits that give it. A large one is refused."""
        if not compared:
            return 0, self
        grid, is_stated = compared[0].batch.grid, now.batch.mask_name == POSITION_MASK
        has_padding = math.prod(grid) > 1 and compared[0].batch.mask is None
        result, unfit = MaskFits(self.tap, dict(self.fits)), []
        if has_padding and not is_stated:
            unfit = [s for s in now.masks if not result._fit(s, compared, now, layout, rounding)]
            none_fits = not any(result.fits[signal] for signal in now.masks)
            differs = unfit or any(pair.difference(None) > rounding for pair in compared)
            if none_fits and differs and _labelled(now.batch, grid) is not None:
                result.fits.update(dict.fromkeys(now.masks, _BY_LABELS))
        mask = result.mask(grid, now, layout) if has_padding else None
        by_labels = any(result.fits.get(signal) is _BY_LABELS for signal in now.masks)
        partial = is_stated or by_labels or layout.cells is not None
        changes = [pair.difference(mask, partial=partial) for pair in compared]
        for pair, change in zip(compared, changes, strict=True):
            if (shared := change if math.isfinite(change) else pair.overlap()) > rounding:
                raise refusal(self.tap, pair, shared)
        if max(changes) > rounding and not now.masks:
            raise refusal(self.tap, compared[changes.index(max(changes))], math.inf)
        if max(changes) > rounding or (unfit and mask is None and not by_labels):
            signal = next(iter(unfit or now.masks))
            raise does_not_fit(self.tap.name, signal, now.masks[signal], grid)
        return max(changes), result

    def _fit(
        self, signal: Signal, compared: Sequence[Pair], now: Pass, layout: Layout, rounding: float
    ) -> bool:
        """Note how a signal fits. False if the layer has its padding, and no fit shows where."""
        mask, grid = now.masks[signal], compared[0].batch.grid
        cut = [pair for pair in compared if self._went_without(pair, signal, mask)]
        if signal in self.fits and not cut:
            return True
        earlier, self.fits[signal] = self.fits.get(signal), None
        if not _concerns(signal, layout):
            return True
        has_cells = layout.cells is not None
        # Only a trial that has exactly the real positions can vouch for another fit.
        options = possible_fits(mask, grid) if cut and not has_cells else [ONE_TO_ONE]
        options = options if earlier in (None, _BY_LABELS) else [earlier]
        shrinks = has_cells or all(pair.tried.grid != grid for pair in cut)
        for fit in [] if signal.in_doubt else options:
            # A layer that keeps its size without the padding has none of it.
            own = fit(mask, grid) if shrinks or fit.way is on_groups else None
            changes = (pair.difference(own, partial=has_cells) for pair in compared)
            if own is not None and all(change <= rounding for change in changes):
                self.fits[signal] = fit
                return True
        return signal is INNER or signal.ragged or bool(cut and not layout.sources & signal.about)

    def _went_without(self, pair: Pair, signal: Signal, mask: torch.Tensor) -> bool:
        """Whether a trial lacked a signal's padding."""
        if signal is not INNER:
            return signal in pair.trial.cut
        own = pair.trial.inner[self.tap]
        was_padded = pair.trial.kind != "moved" and not mask[pair.item].all()
        return was_padded and (own is None or own.shape[1:] != mask.shape[1:])


def _concerns(signal: Signal, layout: Layout) -> bool:
    """Whether a layer's positions may stand for those of the inputs that a signal is about."""
    is_known = signal.has_data and not signal.ragged and layout.sources
    return not is_known or bool(layout.sources & signal.about)


def _labelled(batch: Batch, grid: tuple[int, ...]) -> torch.Tensor | None:
    """The positions that have a label, if each has its own and some are marked to be dropped."""
    if batch.labels.shape[1:] != grid or (kept := labelled(batch.labels)).all():
        return None
    return torch.from_numpy(kept)
