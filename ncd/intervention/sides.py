"""On which side of a concept, real or random, each of the model's outputs lies."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ncd.stats.overlap import ratio

PRESENT, ABSENT, UNKNOWN = 1, -1, 0


class Outputs(NamedTuple):
    """The outputs of a batch that count. In each array, -1 stands for none.

    Attributes:
        items: Each one's item. None if the items are not known to be those of the first pass.
        samples: Each one's sample, if the outputs lie on the samples' positions.
        classes: Each one's class in the dissection, if each has a label.
    """

    items: np.ndarray | None
    samples: np.ndarray | None
    classes: np.ndarray | None


class SampleSides:
    """The sides of a concept that has a value for each sample, with NaN for unknown.

    An item has the concept if any of its samples has. A quantity is split at its median, and so is
    the share of a concept that every item has.
    """

    def __init__(self, values: np.ndarray, item_of: np.ndarray, is_quantity: bool) -> None:
        known = ~np.isnan(values)
        sums = (np.bincount(item_of, each) for each in (np.where(known, values, 0), known))
        self._of_sample = _sides(values, is_quantity)
        self._of_item = _sides(ratio(*sums), is_quantity)

    def at(self, outputs: Outputs) -> np.ndarray | None:
        """The side of each output, or None if that cannot be told."""
        if outputs.samples is not None:
            return self._of_sample[outputs.samples]
        return None if outputs.items is None else self._of_item[outputs.items]


class ClassSides:
    """The sides of a trait that is 1, 0 or NaN for each class. `codes` are the samples' classes."""

    def __init__(self, values: np.ndarray, codes: np.ndarray, item_of: np.ndarray) -> None:
        self._values, self._codes, self._item_of = np.append(values, np.nan), codes, item_of

    def at(self, outputs: Outputs) -> np.ndarray | None:
        """See `SampleSides`."""
        if outputs.classes is None:
            return self._by_sample.at(outputs)
        return np.nan_to_num(2 * self._values - 1)[outputs.classes]

    @cached_property
    def _by_sample(self) -> SampleSides:
        return SampleSides(self._values[self._codes], self._item_of, is_quantity=False)


Sides = SampleSides | ClassSides


def _sides(values: np.ndarray, is_quantity: bool) -> np.ndarray:
    """With one more at the end, which -1 indexes."""
    sides, known = np.full(len(values) + 1, UNKNOWN, np.int8), np.flatnonzero(~np.isnan(values))
    if len(own := values[known]):
        present = own > 0
        if is_quantity or present.all():
            present = own > (middle := np.median(own))
            present = present if present.any() else own >= middle
        sides[known] = np.where(present, PRESENT, ABSENT)
    return sides
