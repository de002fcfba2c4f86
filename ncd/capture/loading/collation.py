"""Finds in which order a `collate_fn` puts its samples, since it may sort or shuffle them.

Where the samples' own values can be found in a batch, they give its order. Where they cannot, as
after a tokenizer, a trial shows whether the function keeps the order.
"""

import copy
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ncd.capture.fingerprints import fingerprint
from ncd.capture.loading.collation_trial import keeps_order
from ncd.capture.loading.entries import Place, by_sample, entries

_COMPARED_VALUES = 64

# A batch's arrays, each with the samples on its first axis.
Arrays = list[tuple[Place, np.ndarray]]


class OrderedCollate:
    """Returns a batch, and which sample each of its rows is, or None if that is not known.

    Each worker of a DataLoader gets a copy, and learns for itself.
    """

    def __init__(self, collate: Callable[[Any], Any], gets_samples: bool) -> None:
        self._collate, self._gets_samples = collate, gets_samples
        self._tried: set[Any] = set()
        self._verdicts: set[bool | None] = set()

    def __call__(self, samples: Any) -> tuple[Any, list[int] | None]:
        """Collate the samples."""
        # A sample that failed to load is often None, and is dropped or replaced by another.
        listed = self._gets_samples and isinstance(samples, list | tuple)
        if not listed or any(sample is None for sample in samples):
            return self._collate(samples), None
        # Both come first, as the function may pop keys or sort in place.
        fields, spare = _fields(samples), [_own_containers(sample) for sample in samples]
        batch, unmoved = self._collate(samples), list(range(len(spare)))
        if len(spare) == 1:
            return batch, unmoved
        arrays = [
            (place, rows)
            for place, entry in entries(batch)
            if isinstance(entry, np.ndarray) and entry.size
            for rows in by_sample(entry, len(spare))
        ]
        found = [pair for field in fields.values() for pair in field.found_in(arrays)]
        if any(keys != moved for keys, moved in found):
            self._verdicts.add(False)
        if order := _order(found):
            return batch, order
        # A stable sort shows only once samples differ in its key, so each new kind of
        # difference gets a trial.
        if False not in self._verdicts and (new := {*_differences(fields, arrays)} - self._tried):
            self._tried |= new
            self._verdicts.add(keeps_order(self._collate, spare))
        return batch, unmoved if self._verdicts - {None} == {True} else None


class _Field:
    """One entry of the samples: its size in each, and a few of its values as a key."""

    def __init__(self, values: list[Any]) -> None:
        self._picked: slice | None = None
        if not all(isinstance(each, np.ndarray) for each in values):
            self.sizes: list[Any] = [len(v) if isinstance(v, str | list) else 0 for v in values]
            self.keys: list[Any] = [fingerprint(each) for each in values]
            return
        self.sizes = [each.shape for each in values]
        # Padding at the end does not move these values.
        shortest = min(each.size for each in values)
        picked = slice(0, shortest, shortest // _COMPARED_VALUES | 1)
        self.keys = [_key(each, picked) for each in values]
        if shortest > 1 or values[0].dtype.kind == "f":  # single integers match by chance
            self._picked = picked

    def found_in(self, arrays: Arrays) -> list[tuple[list[Any], list[Any]]]:
        """The keys in the samples' order and in the batch's, if an array has them all."""
        if (picked := self._picked) is None or len(distinct := set(self.keys)) == 1:
            return []
        for _, rows in arrays:
            if _key(rows[0], picked) in distinct:
                moved = [_key(row, picked) for row in rows]
                if sorted(moved) == sorted(self.keys):
                    return [(self.keys, moved)]
        return []


def _key(array: np.ndarray, picked: slice) -> bytes:
    return array.flat[picked].astype(np.float32).tobytes()


def _fields(samples: Any) -> dict[Place, _Field]:
    found: dict[Place, list[Any]] = defaultdict(list)
    for sample in samples:
        for place, entry in entries(sample):
            found[place].append(entry)
    fields = {place: _Field(each) for place, each in found.items() if len(each) == len(samples)}
    # These counts differ if some samples have more entries than others.
    return fields | {(None,): _Field([len(each) for each in found.values()])}


def _order(found: list[tuple[list[Any], list[Any]]]) -> list[int] | None:
    """The order that a field without ties gives, if all other fields agree."""
    for keys, moved in found:
        if len(index := {key: at for at, key in enumerate(keys)}) == len(keys):
            order = [index[key] for key in moved]
            return order if all([a[at] for at in order] == b for a, b in found) else None
    return None


def _differences(fields: dict[Place, _Field], arrays: Arrays) -> Iterator[Any]:
    """The ways in which the samples of a batch differ, before and after collation."""
    yield "any"
    for place, field in fields.items():
        for kind, values in (("size", field.sizes), ("value", field.keys)):
            if len(set(values)) > 1:
                yield place, kind
    for place, rows in arrays:
        flat = rows.reshape(len(rows), -1)
        # Padding shows as zeros in a mask, or as a run of any one value.
        zeros, runs = (flat == 0).sum(1), (flat[:, 1:] == flat[:, :-1]).sum(1)
        for kind, array in (("row", flat), ("zeros", zeros), ("runs", runs)):
            if (array != array[0]).any():
                yield place, kind


def _own_containers(value: Any) -> Any:
    """A cheap copy, which shares arrays but no mapping."""
    if isinstance(value, dict | UserDict):
        result = copy.copy(value)
        result.update({key: _own_containers(each) for key, each in value.items()})
        return result
    if type(value) is tuple or (type(value) is list and not set(map(type, value)) <= {int, float}):
        return type(value)(map(_own_containers, value))
    return value.copy() if type(value) is list else value
