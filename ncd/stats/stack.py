"""`Stack`: the statistics of many subsets of the samples, for the same neurons."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncd.reduce.block import CLASS_DIMS

Arrays = Mapping[str, np.ndarray]
Dims = Mapping[Any, Sequence[Any]]


@dataclass(frozen=True)
class Stack:
    """Subsets, whose statistics are those of some parts that were reduced.

    Attributes:
        arrays: Each statistic, with the parts on its first axis.
        parts: `subset × 1`: each subset's part. Or `subset × class`, where subsets take each class
            from another part, so that a class which they have in common is reduced only once.
    """

    arrays: Arrays
    parts: np.ndarray

    @classmethod
    def of(cls, arrays: Arrays) -> "Stack":
        """A subset for each part."""
        return cls(arrays, np.arange(len(next(iter(arrays.values()))))[:, None])

    @classmethod
    def single(cls, statistics: Arrays) -> "Stack":
        """The statistics of one subset."""
        return cls.of({name: array[None] for name, array in statistics.items()})

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, subset: int) -> Arrays:
        """The statistics of a subset that is one part."""
        part = self.parts[subset].item()
        return {name: array[part] for name, array in self.arrays.items()}

    def some(self, subsets: Any) -> "Stack":
        """The subsets that an index or a slice names."""
        return Stack(self.arrays, self.parts[subsets])

    def mixed(self, first: int, parts: np.ndarray) -> "Stack":
        """Other subsets, made of `parts`, which count from the part `first`."""
        run = slice(first, first + parts.max() + 1)
        return Stack({name: array[run] for name, array in self.arrays.items()}, parts)

    def parts_of(self, classes: np.ndarray) -> np.ndarray:
        """The part that each subset takes each of its `classes` from, or its one part."""
        parts = self.parts
        return parts[np.arange(len(parts))[:, None], classes] if parts.shape[1] > 1 else parts

    def take(self, name: str, dims: Sequence[Any] = (), classes: Any = None) -> np.ndarray:
        """A statistic of each subset. Its `dims` of classes get `classes`, a row per subset."""
        array, parts = self.arrays[name], self.parts
        axes = [axis for axis, dim in enumerate(dims) if dim in CLASS_DIMS]
        if axes:
            parts = self.parts_of(classes)
        if axes and axes[0] < 2:
            # Each class's run of neurons is copied whole, which is how the kernels lay them out.
            first = axes.pop(0) + 1
            taken = array.swapaxes(1, first)[parts, classes].swapaxes(1, first)
        else:
            taken = array[parts[:, 0]]
        for axis in axes:
            rows = np.broadcast_to(classes, (len(taken), classes.shape[1]))
            each = [one.take(own, axis) for one, own in zip(taken, rows, strict=True)]
            taken = np.array(each) if len(each) > 1 else each[0][None]
        return taken


class Narrowed(Mapping[str, np.ndarray]):
    """What a score is given: a stack's statistics on some classes, each made when it is first read.

    With `axis=0`, those of the first subset come without the axis of subsets.
    """

    def __init__(self, stack: Stack, dims: Dims, classes: np.ndarray, axis: Any = ...) -> None:
        self._stack, self._dims, self._classes = stack, dims, np.atleast_2d(classes)
        self._axis, self._made = axis, dict[str, np.ndarray]()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._made:
            taken = self._stack.take(name, self._dims.get(name, ()), self._classes)
            self._made[name] = taken[self._axis]
        return self._made[name]

    def in_place(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """See `class_rows`. None, unless the statistic is laid out as the kernels leave it."""
        array = self._stack.arrays[name].mT
        if not array.flags.c_contiguous:
            return None
        return array, self._stack.parts_of(self._classes) * array.shape[1] + self._classes

    def __iter__(self) -> Iterator[str]:
        return iter(self._stack.arrays)

    def __len__(self) -> int:
        return len(self._stack.arrays)


def class_rows(profile: Arrays, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A statistic as `row × neuron`, and each subset's row for each class.

    Subsets that have a class in common then share its row, where `profile[name]` would copy it.
    """
    found = profile.in_place(name) if isinstance(profile, Narrowed) else None
    array, rows = found or (profile[name].mT, None)
    table = array.reshape(-1, array.shape[-1])
    return table, np.arange(len(table)).reshape(-1, array.shape[-2]) if rows is None else rows
