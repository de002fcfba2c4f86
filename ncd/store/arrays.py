"""Activations from arrays that any framework made."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.errors import LimitError, NcdError
from ncd.core.names import class_names
from ncd.core.provenance import Provenance
from ncd.store import columns
from ncd.store.activations import Activations
from ncd.store.sources import MAX_NEURONS, MAX_SAMPLES, ArraySource


def from_arrays(
    layers: Mapping[str, Any],
    labels: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    groups: Mapping[str, Any] | None = None,
    items: Any = None,
    positions: Any = None,
) -> Activations:
    """Wrap arrays or memmaps as `Activations`, without copying them.

    Args:
        layers: For each layer's name, its `samples × units` array.
        labels: One per sample: a class name, or an integer that indexes `classes`. Without
            `classes`, 3 is the class named `"3"`. A sample with a negative label is left out.
            Without labels, all samples are of one class, `"all"`.
        classes: The class names.
        groups: For each group's name, one value per sample. NaN and `""` are unknown.
        items: For each sample, the number or name of the clip, sentence or image that it comes
            from. Pass it whenever several samples share one, as the tests then move them
            together. By default, each sample is an item of its own.
        positions: For each sample, its place in its item, such as the number of its frame.

    Example:
        >>> import numpy as np
        >>> frames = np.random.default_rng(0).random((4, 128))
        >>> ncd.from_arrays({"lstm": frames}, ["a", "a", "i", "u"], items=[0, 0, 1, 1])
        Activations of 4 samples in 1 layer
          lstm  128 units
          3 classes: 'a', 'i', 'u'
    """
    if not isinstance(layers, Mapping) or not layers:
        raise NcdError("Pass the activations as {layer name: samples × units array}.")
    if labels is None and classes is not None:
        raise NcdError(columns.NO_LABELS)
    sources = {str(name): _source(str(name), array) for name, array in layers.items()}
    rows_of = {name: source.array.shape[0] for name, source in sources.items()}
    first = next(iter(rows_of))
    raw = np.zeros(rows_of[first], np.int8) if labels is None else columns.label_column(labels)
    if raw.ndim == 2 and raw.shape[1] == 1:
        raw = raw[:, 0]
    if raw.ndim != 1:
        raise NcdError(f"Give one label per sample. These have the shape {raw.shape}.")
    for name, count in rows_of.items():
        if count != len(raw):
            others = f"rows in {first!r}" if labels is None else "labels"
            raise NcdError(
                f"Layer {name!r} has {count} rows, but there are {len(raw)} {others}. "
                "Give every layer one row per sample."
            )
    if len(raw) > MAX_SAMPLES or sum(source.units for source in sources.values()) > MAX_NEURONS:
        raise LimitError(
            f"These arrays are too large: the limits are {MAX_SAMPLES:,} samples and "
            f"{MAX_NEURONS:,} neurons in all layers together. Pass fewer samples or layers."
        )

    if groups is not None and not isinstance(groups, Mapping | pd.DataFrame):
        raise NcdError("Pass the groups as {name: one value per sample}.")
    groups = {} if groups is None else dict(groups)
    columns.check_group_names(groups)
    table = {name: columns.group_column(name, groups) for name in groups}
    for name, values in (("item", items), ("position", positions)):
        if values is not None:
            table[name] = columns.plain_column(values, f"`{name}s`")
    for name, column in table.items():
        if column.shape != raw.shape:
            what = f"Group {name!r}" if name in groups else f"`{name}s`"
            raise NcdError(
                f"{what} has the shape {column.shape}, for {len(raw)} samples. "
                "Give one value per sample."
            )
    if positions is not None and (items is None or table["position"].dtype.kind != "i"):
        raise NcdError("`positions` are whole numbers that count within `items`. Pass both.")

    named = None if classes is None else class_names(classes)
    columns.check_no_class_is_dropped(raw, named)
    keep = columns.labelled(raw)
    rows = None if keep.all() else np.flatnonzero(keep).astype(np.int32)
    kept = raw if rows is None else raw[rows]
    if not kept.size:
        raise NcdError(columns.NO_SAMPLES)
    names, codes = columns.classes_and_codes(kept, (columns.ALL,) if labels is None else named)
    read_column = partial(_column, table, len(raw))
    provenance = Provenance(labelled=labels is not None, recording=uuid.uuid4().hex)
    return Activations(sources, codes, names, tuple(groups), read_column, rows, provenance)


def _column(table: dict[str, np.ndarray], samples: int, name: str) -> np.ndarray:
    if name in table:
        return table[name]
    return np.arange(samples) if name == "item" else np.full(samples, -1, np.int32)


def _source(name: str, values: Any) -> ArraySource:
    if hasattr(values, "chunks"):  # zarr, h5py, Dask and xarray read on demand
        array = values
    elif isinstance(values, list | tuple):
        array = columns.plain_column(values, f"Layer {name!r}")
    else:
        array = columns.as_array(values)
    if array.dtype.kind not in "fiub":
        raise NcdError(f"Layer {name!r} must hold real numbers, not {array.dtype}.")
    if len(array.shape) != 2 or not array.shape[1]:
        raise NcdError(
            f"Layer {name!r} must be samples × units, and its shape is {array.shape}. "
            "Pool or reshape its other axes first."
        )
    return ArraySource(array, 0, array.shape[1])
