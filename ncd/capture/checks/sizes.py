"""What is new about the sizes of a batch's inputs."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ncd.capture.batches import Batch
from ncd.capture.inputs import tensors_in
from ncd.capture.outputs import Path


class News(NamedTuple):
    """How a batch's sizes differ from all before.

    Attributes:
        shapes: Those of its inputs.
        first_time: Whether no batch has had them.
        larger: Whether an axis is longer than ever.
        unusual: Whether an axis passes a power of two, or lacks a divisor of all its earlier sizes.
            A model may then first cut it into windows, or pad it to whole ones.
        other_inputs: Whether it has an input, or a kind of mask, that no batch has had.
    """

    shapes: Hashable
    first_time: bool = False
    larger: bool = False
    unusual: bool = False
    other_inputs: bool = False


class Sizes:
    """The sizes that the inputs have had."""

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._names: set[Hashable] = set()
        # For each axis of each input: its largest size, and the greatest divisor of all.
        self._axes: dict[tuple[Path, int], tuple[int, int]] = {}

    def note(self, batch: Batch, item_axes: Mapping[Path, int]) -> News:
        """Add a batch."""
        tensors = {p: t.shape for p, t in tensors_in(batch.inputs).items() if not t.is_nested}
        if (shapes := (len(batch.labels), batch.mask_name, *tensors.items())) in self._shapes:
            return News(shapes)
        self._shapes.add(shapes)
        # The entries of a list of items are no inputs of their own.
        names = {
            batch.mask_name,
            *(path for path in tensors if path[:-1] not in item_axes or not path),
        }
        other_inputs, self._names = bool(names - self._names), self._names | names
        larger = unusual = False
        for path, shape in tensors.items():
            for axis, size in enumerate(shape):
                most, divisor = self._axes.get((path, axis), (size, size))
                larger |= size > most
                doubled = size.bit_length() > most.bit_length()
                unusual |= bool(doubled or size % max(divisor, 1)) and axis != item_axes.get(path)
                self._axes[path, axis] = (max(size, most), math.gcd(size, divisor))
        return News(shapes, True, larger, unusual, other_inputs)
