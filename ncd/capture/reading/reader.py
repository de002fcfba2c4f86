"""`LayerReader`: learns where a layer has its items' real rows, and reads them from each batch."""

import logging
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from ncd.capture.checks.closeness import OTHER_KERNELS, difference, sketch
from ncd.capture.checks.direction import runs_backwards
from ncd.capture.checks.matching import Pair, not_steady, pairs
from ncd.capture.checks.passes import Lesson, Pass
from ncd.capture.outputs import Leaf
from ncd.capture.reading.fitting import MaskFits
from ncd.capture.reading.folds import Fold, Misfit
from ncd.capture.reading.layouts import Arranged, KeptPositions, Layout, no_item_axis, unsettled
from ncd.capture.reading.settling import Traced
from ncd.capture.taps import Tap
from ncd.core.errors import NcdError

logger = logging.getLogger("ncd")


class LayerReader:
    """Reads one layer.

    Attributes:
        layout: None until a batch has been traced.
        units: How many it has; 0 until a batch has been read.
    """

    def __init__(self, tap: Tap) -> None:
        self.tap, self.units = tap, 0
        self.layout: Layout | None = None
        self._fits = MaskFits(tap)
        self._cells: dict[Hashable, KeptPositions | None] = {}
        self._has_cells = self._runs_backwards = False

    @property
    def in_order(self) -> bool:
        """Whether its positions run as those of the inputs do, as far as can be told."""
        return bool(self.layout and self.layout.in_order) and not self._runs_backwards

    def knows(self, shapes: Hashable) -> bool:
        """Whether it can read inputs of these shapes without a trace."""
        return not self._has_cells or (shapes is not None and shapes in self._cells)

    def read(self, value: Leaf, now: Pass) -> Arranged:
        """The layer's values in a batch, with the mask of their real positions."""
        assert self.layout
        if self._has_cells:
            self.layout = replace(self.layout, cells=self._cells[now.shapes])
        found = self.layout.arranged(self.tap.name, value, now.items)
        if self.units not in (0, units := found.values.shape[-1]):
            raise NcdError(
                f"Layer {self.tap.name!r} had {self.units} units, and now has {units}. If the axis "
                "that changes holds positions, name the layout: view='channels_first' or "
                "view='channels_last'."
            )
        self.units = units
        if found.mask is not None or found.values.ndim == 2:
            return found
        return Arranged(found.values, self._fits.mask(found.grid, now, self.layout))

    def learn(self, value: Leaf, now: Pass, lesson: Lesson, rounding: float) -> None:
        """Settle the layout and the masks that agree best with a lesson's trials, or refuse."""
        tap = self.tap
        if lesson.repeats:
            twice = [(tap.site.seen.sketch, sketch(value)), [own[tap] for own in lesson.repeats]]
            if any(difference(*pair) > rounding for pair in twice):
                raise not_steady(tap)
        outcomes, errors = [], []
        for layout in self._layouts(value, now, lesson):
            try:
                if isinstance(layout, NcdError):
                    raise layout
                outcomes.append((*self._tried(value, now, lesson, layout, rounding), layout))
            except NcdError as error:
                errors.append(error)
            # In a low precision, a wrong fold could be within rounding too.
            if outcomes and (outcomes[-1][0] <= rounding / 100 or not outcomes[-1][2].fold):
                break
        if not outcomes:
            # An error that names a cause says more than one about a shape.
            raise min(errors, key=lambda error: isinstance(error, Misfit))
        change, self._fits, self.layout = min(outcomes, key=lambda outcome: outcome[0])
        logger.debug("Layer %r changes by %.1e in %d trials", tap.name, change, len(lesson.trials))
        self._cells[now.shapes] = self.layout.cells
        self._has_cells |= self.layout.cells is not None
        if lesson.ends and not self.layout.sources:
            ends = [self.layout.arranged(tap.name, e.values[tap], e.items) for e in lesson.ends]
            self._runs_backwards = runs_backwards(*(each.values[0] for each in ends))

    def _tried(
        self, value: Leaf, now: Pass, lesson: Lesson, layout: Layout, rounding: float
    ) -> tuple[float, MaskFits]:
        """Allow for other kernels only where twins show that no other values reach an item."""
        compared = pairs(self.tap, value, now.items, layout, lesson.trials)
        try:
            return self._fits.tried(compared, now, layout, rounding)
        except NcdError:
            if not lesson.twins:
                raise
            change, fits = self._fits.tried(compared, now, layout, OTHER_KERNELS * rounding)
            first, second = (
                layout.arranged(
                    self.tap.name, each.values[self.tap], each.items, each.items.size - 1
                )
                for each in lesson.twins
            )
            twins = Pair(lesson.twins[1], lesson.twins[1].chosen[0], first, second)
            has_mask = first.mask is None and first.grid == second.grid == compared[0].batch.grid
            mask = fits.mask(first.grid, now, layout) if has_mask else None
            if (twins.difference(mask) if has_mask else twins.overlap()) > rounding:
                raise
            return change, fits

    def _layouts(self, value: Leaf, now: Pass, lesson: Lesson) -> Iterator[Layout | NcdError]:
        """The layouts to try, likeliest first; or for a fold that has none, the reason."""
        known = None if lesson.anew else self.layout
        if not isinstance(value, torch.Tensor) or value.is_nested or (known and not known.fold):
            yield known or Layout(0, None)
        elif known and known.rank != value.ndim:  # a last batch of one item, which is squeezed
            yield known
        elif known and known.fold:
            yield Traced(self.tap, value, now, lesson).layout(known.fold, known.unit_axes)
        else:
            traced = Traced(self.tap, value, now, lesson)
            name, shape = self.tap.name, tuple(value.shape)
            nodes = [path for path, each in now.items.owners.items() if each.shape == shape[:1]]
            if now.items.size > 1 and (lesson.trials or len(nodes) == 1):
                yield from (Layout(0, None, nodes=path) for path in nodes)
            for fold in self._folds(traced):
                if lesson.may_be_time_major and fold.is_plain and shape[1:-1][:1] == shape[:1]:
                    yield unsettled(name, shape, now.items.size, [])
                    return
                try:
                    yield traced.layout(fold)
                except NcdError as error:
                    yield error
            yield no_item_axis(name, shape, now.items.size)

    def _folds(self, traced: Traced) -> list[Fold]:
        found, trials, size = traced.folds(), traced.lesson.trials, traced.now.items.size
        fewer = [trial.values[self.tap] for trial in trials if trial.items.size < size]
        if any(getattr(each, "shape", None) == traced.value.shape for each in fewer):
            return []  # all items share it, as they do position embeddings
        if trials or size == 1:
            return [fold for fold, _ in found]
        # Without a trial, sizes can vouch only for an axis of nothing but items.
        plain = [fold for fold, _ in found if fold.is_plain and fold.axis < 2]
        return ([fold for fold, is_traced in found if is_traced] or plain)[:1]
