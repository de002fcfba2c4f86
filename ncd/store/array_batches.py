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
from ncd.store.columns import Columns
from ncd.store.disk_sink import write_store
from ncd.store.fingerprints import nested_checksum
from ncd.store.folders import Location, folder_at
from ncd.store.masks import AnnotationNames, Mask, MaskReader, side_by_side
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
    annotations: AnnotationNames | None = None,
    resume: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Activations:
    """Write activations from JAX, TensorFlow or any other source to a store, batch by batch.

    A layer's array is anything that `np.asarray` takes, and is stored as float32. It is
    `items × units` with a label per item, or `items × *positions × units` with a label, a
    group or annotations per position. Without labels it may be either. Torch is not imported.

    Args:
        batches: Each is `(inputs, labels)` or `(inputs, labels, {group: values})`, where the labels
            may be None or left out. A group has one value per item, per position, or for the whole
            batch. That mapping may also give `item` and `position`; by default, items count up as
            they come.
        store: A folder or an fsspec URL.
        compute: `compute(inputs)` gives `{layer: array}`. Without it, the inputs are that mapping.
        classes: The class names that integer labels index. Without them, label 3 is the class
            named `"3"`. Negative labels mark what to leave out.
        groups: Which groups of the batches to keep. By default, all are kept.
        annotations: As for `ncd.record`, with values per item or at the layers' own positions.
        resume: Finish an interrupted run of the same function on the same batches. Of the
            finished batches only the first is computed again, to test that the function is the
            same and keeps no state.
        overwrite: Replace an existing store, once the new one is whole.
        storage_options: For the URL's file system, such as `endpoint_url`.

    Example:
        >>> import numpy as np
        >>> batches = [(np.ones((2, 8)), ["cat", "dog"]), (np.zeros((1, 8)), ["cat"])]
        >>> ncd.write_arrays(batches, "arrays.zarr", compute=lambda x: {"tanh": np.tanh(x)})
        Activations of 3 samples in 1 layer
          tanh  8 units
          2 classes: 'cat', 'dog'
    """
    if compute is not None and not callable(compute):
        raise NcdError(f"`compute` must be a function of the inputs, not {compute!r:.60}.")
    folder, count = folder_at(store, storage_options), batch_count(batches)
    names = None if classes is None else class_names(classes)
    reader = MaskReader(annotations, as_list(groups))
    rest = _read(batches, as_list(groups), names, reader)
    if (first := next(rest, None)) is None:
        raise NcdError(NO_BATCHES)
    spare = first
    if resume and compute:  # it may change its inputs, or donate them
        with suppress(TypeError):  # such as an open file
            spare = replace(first, inputs=copy.deepcopy(first.inputs))

    def steady() -> bool:
        return alike(stream.plan["signature"], signature(spare.rows(compute).layers))

    steps = (Step(b.fingerprint(), partial(b.rows, compute)) for b in chain([first], rest))
    made = Provenance(
        classes=names, labelled=first.labelled, annotations=reader.names, batches=count
    )
    stream = Stream(steps, made, length=count or 0, steady=steady)
    return write_store(stream, folder, resume=resume, overwrite=overwrite)


@dataclass
class _ArrayBatch:
    """`shape` is `(items, *positions)`, as far as the labels, groups and annotations show it."""

    inputs: Any
    shape: tuple[int, ...]
    given: Columns
    masks: dict[str, Mask]
    labelled: bool
    first_item: int

    def fingerprint(self) -> int:
        masks = [mask.values for mask in self.masks.values()]
        return nested_checksum((self.inputs, self._columns(self.shape), masks), _readable)

    def rows(self, compute: Compute | None) -> Rows:
        layers = self.inputs if compute is None else compute(self.inputs)
        if not isinstance(layers, Mapping) or not layers:
            source = "`compute` must return" if compute else "Without `compute`, inputs must be"
            raise NcdError(f"{source} {{layer name: array}}, not {layers!r:.60}.")
        arrays = {str(name): self._layer(str(name), each) for name, each in layers.items()}
        shape = self.shape
        if not self.labelled and len(shape) == 1 and "position" not in self.given:
            shape += next(iter(arrays.values())).shape[1:-1]
        for name, array in arrays.items():
            if array.shape[:-1] != shape or not array.size:
                raise NcdError(
                    f"Layer {name!r} has the shape {array.shape}, and the "
                    f"{'labels' if self.labelled else 'samples'} {shape}. Give items × units with "
                    "a label per item, or items × positions × units with a label per position. "
                    "Pool or reshape any other axes; for one-hot labels, pass the argmax."
                )
        table = self._columns(shape)
        if self.masks:
            table[columns.ANNOTATIONS] = side_by_side(self.masks.values(), shape[1:])
        keep = columns.labelled(table["label"])
        kept = slice(None) if keep.all() else keep
        return Rows(
            {name: each.reshape(-1, each.shape[-1])[kept] for name, each in arrays.items()},
            {name: values[kept] for name, values in table.items()},
            shape[1:],
        )

    def _columns(self, shape: tuple[int, ...]) -> Columns:
        items, each = shape[0], math.prod(shape[1:])
        own = {
            "item": np.arange(self.first_item, self.first_item + items).repeat(each),
            "position": np.tile(np.arange(each, dtype=np.int32), items) - (len(shape) == 1),
        }
        return own | {name: v.repeat(items * each // v.size) for name, v in self.given.items()}

    def _layer(self, name: str, values: Any) -> np.ndarray:
        try:
            array = np.asarray(_readable(values))
        except ValueError as error:
            raise NcdError(
                f"Layer {name!r} is ragged: its items differ in length. Pad them to one length, "
                "and give the padding the label -100."
            ) from error
        if not np.can_cast(array.dtype, float, "same_kind"):
            raise NcdError(f"Layer {name!r} must be an array of real numbers, not {array.dtype}.")
        return array.astype(np.float32, copy=False)


def _read(
    batches: Iterable[Any], groups: list[str], classes: Sequence[str] | None, reader: MaskReader
) -> Iterator[_ArrayBatch]:
    """Read the batches that have items."""
    seen, first = 0, None
    for batch in batches:
        inputs, labels, given = _split(batch)
        if labels is not None and not labels.size:
            continue
        places = [name for name in _PLACES if name in given]
        names = groups or [name for name in given if name not in (*_PLACES, *reader.names)]
        columns.check_group_names(names)
        table = {name: columns.group_column(name, given) for name in (*names, *places)}
        masks, labelled = reader.read(given, lambda _: False), labels is not None
        if labels is None:
            if classes is not None:
                raise NcdError(columns.NO_LABELS)
            arrays = [*table.values(), *(mask.values for mask in masks.values())]
            others = [len(each) for each in arrays if each.ndim][:1]
            labels = np.full(columns.count_items((), others or _lengths(inputs)), columns.ALL)
            if not labels.size:
                continue
        columns.check_no_class_is_dropped(labels, classes)
        first = first or (labelled, places)
        columns.check_labelled_alike(first[0], labelled)
        if places != first[1]:
            raise NcdError(
                f"Of `item` and `position`, the first batch gives {listing(first[1])} and a "
                f"later one {listing(places)}. Give the same in every batch."
            )
        shape = _with_masks(columns.shared_shape(labels, table), masks)
        if len(shape) == 1 and places == ["position"]:
            raise NcdError(
                "The batch has a `position` but no `item` for it to count in. Give both."
            )
        if "position" in table and table["position"].dtype.kind != "i":
            raise NcdError("`position` must be whole numbers, such as the numbers of frames.")
        yield _ArrayBatch(inputs, shape, {"label": labels, **table}, masks, labelled, seen)
        seen += len(labels)


def _with_masks(shape: tuple[int, ...], masks: Mapping[str, Mask]) -> tuple[int, ...]:
    for key, mask in masks.items():
        shape += mask.grid if len(shape) == 1 and math.prod(mask.grid) > 1 else ()
        if len(mask.values) != shape[0] or not mask.fits(shape[1:], resampled=False):
            raise NcdError(
                f"The annotations {key!r} are for the shape {(len(mask.values), *mask.grid)}, and "
                f"the batch's samples have {shape}. Give them per item, or per position."
            )
    return shape


def _lengths(value: Any) -> list[int]:
    """The first axis of each array among some inputs. A list of anything else is one too."""
    if not isinstance(value, Mapping | list | tuple):
        return list(getattr(value, "shape", ())[:1])
    parts = value.values() if isinstance(value, Mapping) else value
    found = [length for part in parts for length in _lengths(part)]
    return found if found or isinstance(value, Mapping) or not value else [len(value)]


def _split(batch: Any) -> tuple[Any, np.ndarray | None, Mapping[str, Any]]:
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    given = parts.pop() if len(parts) > 1 and isinstance(parts[-1], Mapping) else {}
    if len(parts) not in (1, 2) or isinstance(batch, Mapping):  # whose labels would be overlooked
        raise NcdError(
            "A batch is (inputs,), (inputs, labels) or (inputs, labels, {group: values}), "
            f"not {batch!r:.60}."
        )
    if len(parts) == 1 or parts[1] is None:
        return parts[0], None, given
    if (labels := columns.label_column(parts[1])).ndim == 0:
        raise NcdError("A batch has a single label, not one per item. Pass batches of items.")
    return parts[0], labels, given


def _readable(value: Any) -> Any:
    is_tensor = hasattr(value, "__array__") and not isinstance(value, np.generic | type)
    return columns.as_array(value) if is_tensor else value
