"""Reads a batch into inputs, labels, groups and a mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ncd.capture.inputs import as_tensors, fields
from ncd.capture.outputs import is_ragged, like, padded
from ncd.core.errors import NcdError, listing
from ncd.labels import DROP
from ncd.store import columns

POSITION_MASK = "position_mask"
_MASKS = (POSITION_MASK, "attention_mask", "src_key_padding_mask")
_LABEL_KEYS = ("labels", "label")


@dataclass
class Batch:
    """One batch. Labels have the items on their first axis, and any positions after it.

    Attributes:
        mask: `items × positions`, true where a position is not padding.
        mask_name: The key that the mask came from.
        labels_may_be_input: Whether they came under the key that Hugging Face's models read.
    """

    inputs: Any
    labels: np.ndarray
    groups: dict[str, np.ndarray]
    mask: torch.Tensor | None = None
    mask_name: str = ""
    labels_may_be_input: bool = False

    def with_tensors(self) -> "Batch":
        """The same batch, with tensors in the place of NumPy's arrays."""
        if isinstance(self.inputs, torch.Tensor):
            return self
        return replace(self, inputs=as_tensors(self.inputs))


def read_batch(batch: Any, groups: Sequence[str], keywords: Sequence[str] = ()) -> Batch:
    """Split a tuple or a mapping, as `ncd.record` describes them.

    `keywords` are the model's parameters, by which a mask is known among positional inputs.
    """
    if not isinstance(batch, Mapping | tuple | list) and "y" in fields(batch):  # a graph
        held = fields(batch)
        batch = (batch, held["y"], {name: held[name] for name in groups if name in held})
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        if key is None:
            raise NcdError(f"A batch needs the key 'labels' or 'label'. It has: {listing(batch)}.")
        labels, given, names = batch[key], batch, groups
        inputs = _without(batch, *_LABEL_KEYS, *groups)
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, labels, given = batch[0], batch[1], _extras(batch[2:], groups)
        names = groups or [name for name in given if name != POSITION_MASK]
        if type(inputs) in (tuple, list) and len(inputs) <= len(keywords):
            named = dict(zip(keywords, inputs, strict=False))
            inputs = named if named.keys() & set(_MASKS) else inputs
    else:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise NcdError(
            "A batch is (inputs, labels), (inputs, labels, {group: values}), a mapping with "
            f"'labels' or a graph with `y`, not a {type(batch).__name__}{size}."
        )
    found = Batch(inputs, _labels(labels), {})
    found.labels_may_be_input = isinstance(batch, Mapping) and "labels" in batch
    for name in names:
        found.groups[name] = columns.group_column(name, given, found.labels)
    if isinstance(inputs, Mapping):
        found.mask, found.mask_name = padding_mask(inputs)
        found.inputs = _without(inputs, POSITION_MASK)
    elif is_ragged(inputs):
        found.mask = padded(inputs)[1]
    if POSITION_MASK in given:
        found.mask, found.mask_name = padding_mask(given)
    return found


def _extras(extras: Sequence[Any], groups: Sequence[str]) -> Mapping[str, Any]:
    """What follows a batch's labels, by name."""
    if len(extras) == 1 and isinstance(extras[0], Mapping):
        return extras[0]
    if len(extras) == len(groups) or not extras:
        return dict(zip(groups, extras, strict=False))
    # Numbers could be the labels themselves, as in (ids, mask, labels).
    if not groups and all(columns.plain_column(e, "A path").dtype.kind == "U" for e in extras):
        return {}
    raise NcdError(
        f"A batch has {len(extras) + 2} elements, and `groups` names {len(groups)}. Those after "
        "(inputs, labels) are groups: name each in `groups`, in order. If the model takes several "
        "inputs, put them in a tuple, as in ((ids, mask), labels)."
    )


def check_not_one_hot(labels: np.ndarray, classes: Sequence[str] | None) -> None:
    """Refuse rows of one 1 among zeros, which could pass for a label per position."""
    if labels.ndim != 2 or labels.dtype.kind != "i" or labels.shape[1] < 2:
        return
    fits = len(labels) > 1 if classes is None else len(classes) == labels.shape[1]
    if fits and labels.min() == 0 and (labels.sum(1) == 1).all():
        raise NcdError(
            f"The labels have the shape {labels.shape} and look one-hot. Pass their argmax. If "
            "they are a label for each position, pass view='positions'."
        )


def inputs_of(batch: Any) -> Any:
    """The inputs of a batch that may have no labels, or be bare inputs."""
    if isinstance(batch, Mapping):
        return _without(batch, *_LABEL_KEYS, POSITION_MASK)
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence) and batch:
        return inputs_of(batch[0]) if isinstance(batch[0], Mapping) else batch[0]
    return batch


def padding_mask(inputs: Mapping[str, Any]) -> tuple[torch.Tensor | None, str]:
    """The inputs' mask of real positions, and its key."""
    for key in _MASKS:
        if inputs.get(key) is None or is_transposed(inputs[key]):
            continue
        mask = torch.as_tensor(inputs[key])
        if key == "src_key_padding_mask":
            return mask == 0, key
        fits = mask.ndim == 2 or mask.shape == getattr(inputs.get("input_ids"), "shape", None)
        if key == "attention_mask" and (not fits or bool((mask < 0).any())):
            raise NcdError(
                "`attention_mask` is not items × positions of ones and zeros, so it does not say "
                f"which positions are padding. Add such a mask to the batch as {POSITION_MASK!r}."
            )
        return mask != 0, key
    return None, ""


def is_transposed(value: Any) -> bool:
    """Whether a value is what a DataLoader makes of plain lists: a tensor for each position."""
    return isinstance(value, list) and {getattr(each, "ndim", 0) for each in value} == {1}


def _without(mapping: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    return like(mapping, {key: value for key, value in mapping.items() if key not in keys})


def _labels(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor) and values.dtype == torch.int64 and not values.is_nested:
        labels = values.numpy(force=True)
    elif isinstance(values, PackedSequence):
        wide = values._replace(data=values.data.long())
        labels = pad_packed_sequence(wide, batch_first=True, padding_value=DROP)[0].cpu().numpy()
    else:
        if isinstance(values, torch.Tensor) and values.is_nested:
            values = values.unbind()
        if isinstance(values, list | tuple) and all(np.ndim(row) == 1 for row in values):
            longest = max(map(len, values), default=0)
            values = [[*columns.as_array(row), *[DROP] * (longest - len(row))] for row in values]
        labels = columns.label_column(values)
    if labels.ndim == 0:
        raise NcdError(
            "A batch has a single label, not one per item. Pass batches, for instance from a "
            "DataLoader, and not the dataset itself."
        )
    return labels
