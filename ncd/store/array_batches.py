"""`write_arrays`: from batches of any framework's arrays to a store."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing
from ncd.core.names import class_names
from ncd.core.provenance import Provenance
from ncd.store import columns
from ncd.store.activations import Activations
from ncd.store.disk_sink import write_store
from ncd.store.fingerprints import nested_checksum
from ncd.store.folders import Location, folder_at
from ncd.store.journal import Columns
from ncd.store.resuming import alike, signature
from ncd.store.stream import NO_BATCHES, Rows, Step, Stream, batch_count

Compute = Callable[[Any], Mapping[str, Any]]

_PLACES = ("item", "position")


def write_arrays(
    batches: Iterable[Any],
    store: Location,
    *,
    compute: Compute | None = None,
    classes: Sequence[Any] | None = None,
    groups: str | Sequence[str] = (),
    resume: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Activations:
    """Write activations from JAX, TensorFlow or any other source to a store, batch by batch.

    A layer's array is anything that `np.asarray` takes, and is stored as float32. It is
    `items × units` with a label per item, or `items × *positions × units` with a label per
    position. Torch is not imported.

    Args:
        batches: Each is `(inputs, labels)` or `(inputs, labels, {group: values})`. A group has
            one value per item, per label, or for the whole batch. That mapping may also give
            `item` and `position`; by default, items count up as they come.
        store: A folder or an fsspec URL.
        compute: `compute(inputs)` gives `{layer: array}`. Without it, the inputs are that mapping.
        classes: The class names that integer labels index. Without them, label 3 is the class
            named `"3"`. Negative labels mark what to leave out.
        groups: Which groups of the batches to keep. By default, all are kept.
        resume: Finish an interrupted run of the same function on the same batches. Of the
            finished batches only the first is computed again, to test that the function is the
            same and keeps no state.
        overwrite: Replace an existing store, once the new one is whole.
        storage_options: For the URL's file system, such as `endpoint_url`.
    """
    if compute is not None and not callable(compute):
        raise NcdError(f"`compute` must be a function of the inputs, not {compute!r:.60}.")
    folder, count = folder_at(store, storage_options), batch_count(batches)
    names = None if classes is None else class_names(classes)
    rest = _read(batches, as_list(groups), names)
    if (first := next(rest, None)) is None:
        raise NcdError(NO_BATCHES)
    spare = first
    if resume and compute:  # it may change its inputs, or donate them
        with suppress(TypeError):  # such as an open file
            spare = replace(first, inputs=copy.deepcopy(first.inputs))

    def steady() -> bool:
        return alike(stream.plan["signature"], signature(spare.rows(compute).layers))

    steps = (Step(b.fingerprint(), partial(b.rows, compute)) for b in chain([first], rest))
    made = Provenance(classes=names, batches=count)
    stream = Stream(steps, made, length=count or 0, steady=steady)
    return write_store(stream, folder, resume=resume, overwrite=overwrite)


@dataclass
class _Batch:
    """`columns` has a value for each label, flattened. `shape` is that of the labels."""

    inputs: Any
    shape: tuple[int, ...]
    columns: Columns

    def fingerprint(self) -> int:
        return nested_checksum((self.inputs, self.columns), _readable)

    def rows(self, compute: Compute | None) -> Rows:
        layers = self.inputs if compute is None else compute(self.inputs)
        if not isinstance(layers, Mapping) or not layers:
            source = "`compute` must return" if compute else "Without `compute`, inputs must be"
            raise NcdError(f"{source} {{layer name: array}}, not {layers!r:.60}.")
        keep = columns.labelled(self.columns["label"])
        kept = slice(None) if keep.all() else keep
        return Rows(
            {str(name): self._layer(str(name), each)[kept] for name, each in layers.items()},
            {name: values[kept] for name, values in self.columns.items()},
        )

    def _layer(self, name: str, values: Any) -> np.ndarray:
        try:
            array = np.asarray(_readable(values))
        except ValueError as error:
            raise NcdError(f"Layer {name!r} is ragged. Pad it, and label padding -100.") from error
        if not np.can_cast(array.dtype, float, "same_kind"):
            raise NcdError(f"Layer {name!r} must be an array of real numbers, not {array.dtype}.")
        if array.shape[:-1] != self.shape or not array.size:
            raise NcdError(
                f"Layer {name!r} has the shape {array.shape}, and the labels {self.shape}. Give "
                "items × units with a label per item, or items × positions × units with a label "
                "per position. Pool or reshape any other axes; for one-hot labels, pass the argmax."
            )
        return array.reshape(-1, array.shape[-1]).astype(np.float32, copy=False)


def _read(
    batches: Iterable[Any], groups: list[str], classes: Sequence[str] | None
) -> Iterator[_Batch]:
    """Read the batches that have items."""
    seen, first_places = 0, None
    for batch in batches:
        inputs, labels, given = _split(batch)
        if not labels.size:
            continue
        columns.check_no_class_is_dropped(labels, classes)
        places = [name for name in _PLACES if name in given]
        first_places = places if first_places is None else first_places
        if places != first_places:
            raise NcdError(
                f"Of `item` and `position`, the first batch gives {listing(first_places)} and a "
                f"later one {listing(places)}. Give the same in every batch."
            )
        if labels.ndim == 1 and places == ["position"]:
            raise NcdError("`position` counts within an `item`. Give both.")
        names = groups or [name for name in given if name not in _PLACES]
        columns.check_group_names(names)
        each = math.prod(labels.shape[1:])
        table = {
            "label": labels.ravel(),
            "item": np.arange(seen, seen + len(labels)).repeat(each),
            "position": np.tile(np.arange(each, dtype=np.int32), len(labels)) - (labels.ndim == 1),
        }
        for name in (*names, *places):
            values = columns.group_column(name, given, labels)
            table[name] = values.repeat(labels.size // values.size)
        if table["position"].dtype.kind != "i":
            raise NcdError("`position` must be whole numbers, such as the numbers of frames.")
        seen += len(labels)
        yield _Batch(inputs, labels.shape, table)


def _split(batch: Any) -> tuple[Any, np.ndarray, Mapping[str, Any]]:
    parts: list[Any] = [*batch, {}] if isinstance(batch, tuple | list) else []
    if len(parts) not in (3, 4) or not isinstance(parts[2], Mapping):
        raise NcdError(
            "A batch is (inputs, labels) or (inputs, labels, {group: values}), "
            f"not {batch!r:.60}."
        )
    if (labels := columns.label_column(parts[1])).ndim == 0:
        raise NcdError("A batch has a single label, not one per item. Pass batches of items.")
    return parts[0], labels, parts[2]


def _readable(value: Any) -> Any:
    is_tensor = hasattr(value, "__array__") and not isinstance(value, np.generic | type)
    return columns.as_array(value) if is_tensor else value
