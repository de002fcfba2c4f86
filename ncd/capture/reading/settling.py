"""Settles a layer's layout from the marks of a traced pass."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ncd.capture.checks.passes import Lesson, Pass
from ncd.capture.reading.folds import Fold, folds
from ncd.capture.reading.layouts import LAYOUTS, KeptPositions, Layout, no_item_axis, unsettled
from ncd.capture.taps import Tap
from ncd.capture.trace.marks import ADDED, OWN_PADDING, Marks, compact, varying

_MOST_PLACES = 2**22


@dataclass(frozen=True)
class Traced:
    """A layer's tensor in a traced pass."""

    tap: Tap
    value: torch.Tensor
    now: Pass
    lesson: Lesson

    def folds(self) -> list[tuple[Fold, bool]]:
        """The possible folds, likeliest first, each with whether the trace bears it out."""
        size, named = self.now.items.size, self.tap.view_spec.layout
        found = list(folds(self.value.shape, size))
        if named:
            found = [fold for fold in found if fold.axis == LAYOUTS[named][0]]
        elif size > 1 and self.value.ndim > 1:
            found = [fold for fold in found if varying(self._marks.units) != {fold.axis}]
        # Trials decide on a single fold by themselves.
        owners = self._owners() if size > 1 and (found[1:] or not self.lesson.trials) else None
        judged = [(fold, owners is not None and self._agrees(fold, owners)) for fold in found]
        return sorted(judged, key=lambda pair: not pair[1])

    def layout(self, fold: Fold, unit_axes: tuple[int, ...] | None = None) -> Layout:
        """The layout under one fold, perhaps with units that are known already."""
        if (whole := fold.unfolded(self.value, self.now.items.size)) is None:
            raise no_item_axis(self.tap.name, tuple(self.value.shape), self.now.items.size)
        units, places = (self._unfolded(fold, marks) for marks in self._marks[:2])
        unit_axes = self._unit_axes(fold, units, places) if unit_axes is None else unit_axes
        layout = Layout(self.value.ndim, fold, unit_axes)
        if places is None:
            return layout
        shape = [1 if axis in unit_axes else size for axis, size in enumerate(whole.shape)]
        places = (places.amax(unit_axes, keepdim=True) if unit_axes else places).expand(shape)
        return self._with_places(layout, places.reshape(len(places), -1).cpu().numpy())

    @property
    def _marks(self) -> Marks:
        return self.lesson.tracer.marks(self.value)

    def _unit_axes(
        self, fold: Fold, units: torch.Tensor | None, places: torch.Tensor | None
    ) -> tuple[int, ...]:
        shape, batch = tuple(self.value.shape), self.now.batch
        others = [axis for axis in range(len(shape)) if axis != fold.axis]
        if not others:
            return (1, 2)
        if named := self.tap.view_spec.layout:
            if (axis := LAYOUTS[named][1] % len(shape)) == fold.axis:
                raise no_item_axis(self.tap.name, shape, self.now.items.size)
            return (fold.unfolded_axis(axis),)
        axes = varying(units) - {0}
        if len(others) == 1 and (fold.is_plain or not axes):
            return (fold.unfolded_axis(others[0]),)
        # An axis with both units and positions is all units, as a flattened image is. Beside an
        # axis of units alone, it cannot be read.
        if (
            units is not None
            and not self._marks.crossed
            and axes & varying(places) in (axes, set())
        ):
            single = [fold.unfolded_axis(axis) for axis in others if shape[axis] == 1]
            return tuple(sorted(axes) or single[-1:])
        names = [name for name, (items, *_) in LAYOUTS.items() if items == fold.axis]
        grid = batch.grid or (None if batch.mask is None else batch.mask.shape[1:])
        options = {LAYOUTS[name][1] % len(shape) for name in names}
        fitting = [a for a in options if tuple(shape[o] for o in others if o != a) == grid]
        if len(fitting) == 1 and fold.is_plain and not self._marks.crossed:
            return (fold.unfolded_axis(fitting[0]),)
        raise unsettled(self.tap.name, shape, self.now.items.size, names)

    def _with_places(self, layout: Layout, places: np.ndarray) -> Layout:
        """Add what the places of each item's positions show."""
        sources = list(self.lesson.tracer.sources(places))
        falling = (places[:, 1:] < places[:, :-1]).any(1)
        in_order = all(
            _is_in_order(row[own])
            for _, within, _ in sources
            for row, own in zip(places[falling], within[falling], strict=True)
        )
        paths = [path for path, *_ in sources] if (places != places[:, :1]).any() else []
        layout = replace(layout, sources=frozenset(paths), in_order=in_order)
        grid = layout.arranged(self.tap.name, self.value, self.now.items, 0).grid
        if self.now.batch.has_pixel_annotations and len(grid) > 1:
            layout = replace(layout, mixes_axes=self._mixes_axes(places[0].reshape(grid)))
        has_pixels = self.now.batch.labels.ndim > 2 or self.now.batch.has_pixel_annotations
        on_tokens = has_pixels and len(grid) == 1 and self.tap.resamples
        real = places > ADDED if on_tokens else places != OWN_PADDING
        if not real.any() or (real != real[0]).any() or (real.all() and not on_tokens):
            return layout
        index = np.flatnonzero(real[0])
        # The positions form a grid if they stand for all the crossings of some rows and columns.
        own = [at for *_, at in self.lesson.tracer.sources(places[0, index])]
        sizes = [len(np.unique(each)) for each in own[0]] if len(own) == 1 else []
        grid = tuple(size for size in sizes if size > 1)
        grid = grid if grid and math.prod(grid) == len(index) else (len(index),)
        is_run = index[-1] - index[0] + 1 == len(index)
        kept = slice(index[0], index[-1] + 1) if is_run else torch.from_numpy(index)
        covered = self.lesson.tracer.patches.get(grid, ()) if on_tokens else ()
        return replace(layout, cells=KeptPositions(kept, grid, places.shape[1], covered))

    def _mixes_axes(self, places: np.ndarray) -> bool:
        for _, within, index in self.lesson.tracer.sources(places):
            at = np.full((len(index), *places.shape), np.nan)
            at[:, within] = index
            for axis in range(1, at.ndim):
                if sum((abs(steps) > 0).any() for steps in np.diff(at, axis=axis)) > 1:
                    return True
        return False

    def _unfolded(self, fold: Fold, marks: torch.Tensor | None) -> torch.Tensor | None:
        if marks is None:
            return None
        if marks.shape[fold.axis] == 1:
            return marks.unsqueeze(fold.axis).unsqueeze(0)
        unfolded = fold.unfolded(marks, self.now.items.size)
        return None if unfolded is None else compact(unfolded)

    def _owners(self) -> torch.Tensor | None:
        """The item that each element stands for, or -1."""
        if (places := self._marks.places) is None or places.numel() > _MOST_PLACES:
            return None
        owners = np.full(places.shape, -1)
        for path, within, index in self.lesson.tracer.sources(places.cpu().numpy()):
            if path in self.lesson.input_axes:
                owners[within] = index[self.lesson.input_axes[path]]
        return torch.from_numpy(owners) if (owners >= 0).any() else None

    def _agrees(self, fold: Fold, owners: torch.Tensor) -> bool:
        if (found := fold.unfolded(owners, self.now.items.size)) is None:
            return False
        items = torch.arange(len(found), device="cpu").view(-1, *[1] * (found.ndim - 1))
        return bool(((found == items) | (found < 0)).all())


def _is_in_order(places: np.ndarray) -> bool:
    """Whether places first occur in ascending order. Upsampling and windows repeat them."""
    return bool((np.diff(np.unique(places, return_index=True)[1]) > 0).all())
