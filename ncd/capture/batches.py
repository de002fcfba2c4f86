"""Reads a batch into inputs, labels, groups, annotations and a mask."""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ncd.capture.inputs import as_tensors, fields, is_dense, is_graph_batch, walk
from ncd.capture.outputs import is_ragged, like, padded
from ncd.core.errors import NcdError, listing
from ncd.labels import DROP
from ncd.store import columns
from ncd.store.masks import Mask, MaskReader

POSITION_MASK = "position_mask"
_MASKS = (POSITION_MASK, "attention_mask", "src_key_padding_mask")
_LABEL_KEYS = ("labels", "label")
_WHY_LABELS = "Labels are needed whenever there are `classes`, or traits of classes."
_NO_LABELS = np.zeros(0, np.int64)


@dataclass
class Batch:
    """One batch. Labels have the items on their first axis, and any positions after it.

    Attributes:
        mask: `items × positions`, true where a position is not padding.
        mask_name: The key that the mask came from.
        labels_may_be_input: Whether they came under the key that Hugging Face's models read.
        labelled: Whether it came with labels. If not, `labels` has a 0 for each item.
    """

    inputs: Any
    labels: np.ndarray
    groups: dict[str, np.ndarray]
    mask: torch.Tensor | None = None
    mask_name: str = ""
    labels_may_be_input: bool = False
    labelled: bool = True
    annotations: dict[str, Mask] = field(default_factory=dict)

    @property
    def grid(self) -> tuple[int, ...]:
        """The positions that have labels of their own; or else groups, or else annotations."""
        if not self.annotations and all(each.ndim < 2 for each in self.groups.values()):
            return self.labels.shape[1:]
        grids = [each.shape[1:] for each in (self.labels, *self.groups.values())]
        grids += [each.grid for each in self.annotations.values()]
        # An axis of 1 may be a sequence of one token.
        single = grids[0] if self.labelled else max(grids)
        return next((grid for grid in grids if math.prod(grid) > 1), single)

    @property
    def has_pixel_annotations(self) -> bool:
        """Whether some annotations have several axes of positions, as an image's masks do."""
        return any(len(each.grid) > 1 for each in self.annotations.values())

    def with_tensors(self) -> "Batch":
        """The same batch, with tensors in the place of NumPy's arrays."""
        if isinstance(self.inputs, torch.Tensor):
            return self
        return replace(self, inputs=as_tensors(self.inputs))


def read_batch(
    batch: Any,
    groups: Sequence[str],
    keywords: Sequence[str] = (),
    annotations: MaskReader | None = None,
    *,
    needs_labels: bool = True,
) -> Batch:
    """Split a tuple or a mapping, as `ncd.record` describes them.

    `keywords` are the model's parameters, by which a mask is known among positional inputs.
    """
    keys = list(annotations.names) if annotations else []
    if isinstance(batch, Mapping):
        labels = _labels_in(batch, [*groups, *keys, *keywords], needs_labels)
        inputs, given, names = _without(batch, *_LABEL_KEYS, *groups, *keys), batch, groups
    else:
        inputs, labels, given = _parts(batch, groups, keys, needs_labels)
        names = groups or [name for name in given if name != POSITION_MASK and name not in keys]
        if type(inputs) in (tuple, list) and len(inputs) <= len(keywords):
            named = dict(zip(keywords, inputs, strict=False))
            inputs = named if named.keys() & set(_MASKS) else inputs
    found = Batch(inputs, _NO_LABELS if labels is None else _labels(labels), {})
    found.labelled = labels is not None
    found.labels_may_be_input = found.labelled and given is batch and "labels" in batch
    for name in names:
        found.groups[name] = columns.group_column(name, given)
    if isinstance(inputs, Mapping):
        found.mask, found.mask_name = padding_mask(inputs)
        found.inputs = _without(inputs, POSITION_MASK)
    elif is_ragged(inputs):
        found.mask = padded(inputs)[1]
    if POSITION_MASK in given:
        found.mask, found.mask_name = padding_mask(given)
    if annotations and keys:
        found.annotations = annotations.read(given, partial(has_grid, found.inputs))
    if not found.labelled:
        found.labels = np.zeros(_count_items(found), np.int64)
    columns.shared_shape(found.labels, found.groups)
    for key, mask in found.annotations.items():
        if len(mask.values) != len(found.labels):
            raise NcdError(
                f"The annotations {key!r} are for {len(mask.values)} items, and the batch has "
                f"{len(found.labels)}. Give them the items on their first axis."
            )
    return found


def _labels_in(batch: Mapping[str, Any], known: Sequence[str], needed: bool) -> Any:
    """A mapping's labels, or None. A key that is not `known` may be meant for them."""
    key = next((key for key in _LABEL_KEYS if key in batch), None)
    if needed and (key is None or batch[key] is None):
        raise NcdError(
            f"A batch needs the key 'labels' or 'label'. It has: {listing(batch)}. {_WHY_LABELS}"
        )
    if key is None and (meant := [k for k in batch if k not in known and _is_like_labels(k)]):
        raise NcdError(
            f"A batch has the key {meant[0]!r}, and labels go under 'labels' or 'label'. Rename "
            "it. To record without labels, name it in `groups`, or add 'labels': None."
        )
    return None if key is None else batch[key]


@lru_cache(256)
def _is_like_labels(key: Any) -> bool:
    others = ("y", "target", "label_ids")
    return bool(difflib.get_close_matches(str(key).lower(), (*_LABEL_KEYS, *others), 1, 0.8))


def _parts(
    batch: Any, groups: Sequence[str], keys: Sequence[str], needs_labels: bool
) -> tuple[Any, Any, Mapping[str, Any]]:
    """The inputs, the labels or None, and the rest by name, of a batch that is no mapping."""
    found: tuple[Any, Any, Mapping[str, Any]] | None = None
    if isinstance(batch, torch.Tensor | np.ndarray | PackedSequence):
        found = (batch, None, {})
    elif not isinstance(batch, tuple | list):
        if held := fields(batch):  # such as a graph
            found = (batch, held.get("y"), {k: held[k] for k in (*groups, *keys) if k in held})
    elif len(batch) == 2 and isinstance(batch[1], Mapping):
        labels = _labels_in(batch[1], list(batch[1]), needed=False)
        found = (batch[0], labels, _without(batch[1], *_LABEL_KEYS))
    elif batch:
        found = (batch[0], batch[1] if len(batch) > 1 else None, _extras(batch[2:], groups))
    if found is None or (needs_labels and found[1] is None):
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise NcdError(
            "A batch is (inputs, labels), (inputs, labels, {group: values}), a mapping with "
            f"'labels' or a graph with `y`, not a {type(batch).__name__}{size}"
            + (f" without labels. {_WHY_LABELS}" if found else ".")
        )
    return found


def _count_items(batch: Batch) -> int:
    others = [*batch.groups.values(), *(each.values for each in batch.annotations.values())]
    return columns.count_items(
        batch.groups.values(),
        [] if batch.mask is None else [len(batch.mask)],
        _lengths(batch.inputs),
        [len(each) for each in others if each.ndim],
    )


def _lengths(value: Any) -> Iterator[int]:
    """How many items each of some inputs would have, if they are on its first axis."""
    if is_graph_batch(value):
        yield value.num_graphs
    elif is_ragged(value):
        yield len(padded(value)[1])
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from value.shape[:1]
    elif isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        yield len(value)
    else:
        for each in fields(value).values():
            yield from _lengths(each)


def has_grid(inputs: Any, grid: tuple[int, ...]) -> bool:
    """Whether an input has these positions: as its tokens, or before or after its channels."""
    for _, each in walk(inputs):
        if is_dense(each) or isinstance(each, np.ndarray):
            is_real = each.is_floating_point() if is_dense(each) else each.dtype.kind == "f"
            if grid in (each.shape[2:], each.shape[1:-1], None if is_real else each.shape[1:]):
                return True
    return False


def _extras(extras: Sequence[Any], groups: Sequence[str]) -> Mapping[str, Any]:
    """What follows a batch's labels, by name."""
    if len(extras) == 1 and isinstance(extras[0], Mapping):
        return extras[0]
    if len(extras) == len(groups) or not extras:
        return dict(zip(groups, extras, strict=False))
    # Numbers could be the labels themselves, as in (ids, mask, labels).
    if not groups and all(
        columns.plain_column(e, "An element after the labels").dtype.kind == "U" for e in extras
    ):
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
