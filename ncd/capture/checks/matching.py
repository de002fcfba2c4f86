"""Compares an item's rows in its batch with its rows in a trial, and says why they differ."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ncd.capture.checks.closeness import difference
from ncd.capture.checks.trials import UNCHECKED, Trial
from ncd.capture.outputs import Leaf
from ncd.capture.padding.fits import in_doubt
from ncd.capture.padding.targets import bounds
from ncd.capture.reading.layouts import Arranged, Items, Layout
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError

_MOST_COMPARED = 8


class Pair(NamedTuple):
    """One item's values in its batch and in a trial, each `*positions × units`."""

    trial: Trial
    item: int
    batch: Arranged
    tried: Arranged

    def difference(self, mask: torch.Tensor | None, *, partial: bool = False) -> float:
        """How far the positions that a batch's mask calls real are from those of the trial.

        An unpadded trial must have these positions and no others, unless the mask is `partial`.
        """
        ours, theirs = self.batch.values[0], self.tried.values[0]
        if self.batch.mask is not None and self.tried.mask is not None:
            return difference(ours[self.batch.mask[0]], theirs[self.tried.mask[0]])
        real = (
            torch.ones(self.batch.grid, dtype=torch.bool, device="cpu")
            if mask is None
            else mask[self.item].cpu()
        )
        if not real.any():
            return 0 if partial or self.trial.kind != "unpadded" else math.inf
        if ours.shape == theirs.shape:
            return difference(ours[real], theirs[real])
        if ours.ndim != theirs.ndim or int(real.sum()) == math.prod(self.tried.grid):
            return difference(ours[real], theirs.reshape(-1, theirs.shape[-1]))
        box = bounds(real) or []
        if tuple(length for _, length in box) == self.tried.grid:  # the mask has holes
            return difference(ours[real], theirs[real[tuple(slice(s, s + n) for s, n in box)]])
        # A trial of several items is padded to their own longest.
        if partial or (mask is not None and self.trial.kind == "moved"):
            return min(self._at_ends(real, whole=True), default=math.inf)
        return self.overlap() if self.trial.kind == "moved" else math.inf

    def overlap(self) -> float:
        """The difference on the positions that both have, at the end where they agree best."""
        real = torch.ones(self.batch.grid, dtype=torch.bool, device="cpu")
        return min(self._at_ends(real, whole=False), default=math.inf)

    def _at_ends(self, real: torch.Tensor, *, whole: bool) -> Iterator[float]:
        if real.ndim != len(self.tried.grid):
            return
        sizes = map(min, real.shape, self.tried.grid)
        for part in itertools.product(*((slice(n), slice(-n, None)) for n in sizes)):
            if not whole or real[part].sum() == real.sum():
                ours, theirs = self.batch.values[0][part], self.tried.values[0][part]
                yield difference(ours[real[part]], theirs[real[part]])


def pairs(
    tap: Tap, value: Leaf, items: Items, layout: Layout, trials: Sequence[Trial]
) -> list[Pair]:
    """The items of some trials, each beside itself in the batch."""
    found = []
    for trial in trials:
        places = {item: place for place, item in enumerate(trial.chosen)}
        for item, place in list(places.items())[:: math.ceil(len(places) / _MOST_COMPARED)]:
            ours = layout.arranged(tap.name, value, items, item)
            theirs = layout.arranged(tap.name, trial.values[tap], trial.items, place)
            found.append(Pair(trial, item, ours, theirs))
    return found


def refusal(tap: Tap, pair: Pair, change: float) -> NcdError:
    """The error for an item whose rows differ in a trial."""
    layer = f"layer {tap.name!r}"
    by = f" (by a relative difference of {change:.2g})" if math.isfinite(change) else ""
    padded = (
        f"Padding changes {layer}{by} at an item's real positions, so its values depend on what "
        "the item is batched with. Give the model its mask, and pad on the right or pass "
        "`position_ids`; or use a batch size of 1, or batches of equal lengths, without padding."
    )
    if doubted := [signal for signal in pair.trial.cut if signal.in_doubt]:
        padded += " " + in_doubt(doubted[0])
    causes = {
        "alone": (
            f"An item's rows in {layer} change{by} when it runs alone, so they depend on the rest "
            "of its batch. The model may use the batch's statistics, sort or mix its items, or pad "
            "them itself. Record a layer before or after that, or use batches of one item. A "
            "graph's nodes need its edges among the inputs."
        ),
        "unpadded": padded,
        "refilled": (
            f"Padding changes {layer}{by} at an item's real positions, and the model does not run "
            "without it. If it is meant to take one length, as Whisper is, add a `position_mask` "
            "of the layer's real positions to the batch."
        ),
        "moved": (
            f"The rows of {layer} do not follow their items when these change places, so they "
            "would get other items' labels. The model may sort its batch or use its statistics. "
            "Record a layer where the items are in order and apart, or use batches of one item."
        ),
        "labelled": (
            f"The model makes the input of {layer} from `labels`, which ncd does not pass to it. "
            "Add that input to the batch, as `decoder_input_ids`."
        ),
    }
    return NcdError(f"{causes[pair.trial.kind]} {UNCHECKED}")


def not_steady(tap: Tap) -> NcdError:
    """The error for a layer that differs between two passes on the same inputs."""
    return NcdError(
        f"Layer {tap.name!r} gives other values each time that the model runs the same inputs. "
        "The model is random even in eval mode, as with dropout or shuffled patches, or it keeps "
        f"state from one batch to the next. Switch that off, or reset it in `forward=`. {UNCHECKED}"
    )
