"""Takes some of a batch's items out of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from ncd.capture.batches import Batch
from ncd.capture.checks.graphs import find_parts, is_edges, of_items, owners_of, rows_of, subgraph
from ncd.capture.inputs import changed, fields, input_at, is_graph_batch, tensors_in
from ncd.capture.outputs import Path, is_ragged

_MOST_SHARED = 4


@dataclass(frozen=True)
class ItemSplit:
    """One reading of where a batch's inputs have their items.

    Attributes:
        axes: For each tensor or list with an entry per item, the axis of the items.
        parts: Where the items' nodes or tokens are laid end to end: the input that says whose
            they are, and one that has a row for each.
        linked: Whether the items are the nodes of a graph, which cannot run alone.
    """

    axes: Mapping[Path, int] = field(default_factory=dict)
    parts: tuple[tuple[Path, Path], ...] = ()
    linked: bool = False

    def fits(self, batch: Batch) -> bool:
        """Whether a batch's inputs have their items where this says."""
        values = {path: input_at(batch.inputs, path) for path in self.axes}
        return all(
            each is None
            or is_ragged(each)
            or is_graph_batch(each)
            or _count(each, self.axes[path]) == len(batch.labels)
            for path, each in values.items()
        )

    def owners(self, inputs: Any, items: int) -> dict[Path, torch.Tensor]:
        """For each of `parts`, the item of each of its nodes or tokens."""
        found = {}
        for paths in self.parts:
            marker, rows = (input_at(inputs, path) for path in paths)
            if marker is not None and (own := owners_of(marker, len(rows), items)) is not None:
                found[paths[0]] = own
        return found

    def take(self, inputs: Any, items: int, chosen: Sequence[int]) -> Any:
        """The inputs of the chosen items, in that order."""
        changes = {
            path: _taken(input_at(inputs, path), axis, chosen) for path, axis in self.axes.items()
        }
        tensors = tensors_in(inputs) if self.linked or self.parts else {}
        if self.linked:
            changes |= subgraph(tensors, items, torch.tensor(chosen, device="cpu"))
        for marker, owners in self.owners(inputs, items).items():
            beside = {path: each for path, each in tensors.items() if path[:-1] == marker[:-1]}
            changes |= of_items(beside, owners, items, chosen)
        return changed(inputs, changes)


def splits(inputs: Any, items: int) -> list[ItemSplit]:
    """The readings that the sizes allow, likeliest first. Only a trial can say which is right."""
    tensors = {path: each for path, each in tensors_in(inputs).items() if not each.is_nested}
    axes = item_axes(inputs, items)
    found = [ItemSplit(axes), ItemSplit(item_axes(inputs, items, whole_lists=True))]
    # All items may share an input that has their number by chance.
    for shared in list(axes)[::-1][:_MOST_SHARED]:
        found.append(ItemSplit({path: axis for path, axis in axes.items() if path != shared}))
    if parts := find_parts(tensors, items):
        found.insert(0, ItemSplit({path: axis for path, axis in axes.items() if not axis}, parts))
    has_edges = items > 2 and not parts and any(is_edges(t, items) for t in tensors.values())
    squares = sum(each.shape == (items, items) for each in tensors.values())
    if has_edges or (squares == 1 and sum(each.ndim == 2 for each in tensors.values()) > 1):
        is_sparse = any(each.layout != torch.strided for each in tensors.values())
        found.insert(0 if has_edges or is_sparse else 1, ItemSplit(linked=True))
    distinct = [each for index, each in enumerate(found) if each not in found[:index]]
    return [each for each in distinct if each != ItemSplit()]


def item_axes(
    value: Any, items: int, *, prefer: int = 0, whole_lists: bool = False, path: Path = ()
) -> dict[Path, int]:
    """Each input that has an entry per item, with the axis of those."""
    if is_ragged(value) or (is_graph_batch(value) and value.num_graphs == items):
        return {path: 0}
    if isinstance(value, torch.Tensor):
        axes = [axis for axis in (prefer, 1 - prefer) if value.shape[axis : axis + 1] == (items,)]
        return {path: axes[0]} if axes else {}
    inside = [
        item_axes(each, items, prefer=prefer, whole_lists=whole_lists, path=(*path, key))
        for key, each in fields(value).items()
    ]
    is_list = isinstance(value, list | tuple) or hasattr(value, "dtype")
    if is_list and len(value) == items and (whole_lists or not inside or not all(inside)):
        return {path: 0}
    return {path: axis for axes in inside for path, axis in axes.items()}


def _count(value: Any, axis: int) -> int:
    return value.shape[axis] if torch.is_tensor(value) and value.ndim > axis else len(value)


def _taken(value: Any, axis: int, chosen: Sequence[int]) -> Any:
    if value is None:
        return None
    if is_graph_batch(value):
        return value.from_data_list([value.get_example(item) for item in chosen])
    if isinstance(value, PackedSequence):
        return pack_sequence(_taken(unpack_sequence(value), 0, chosen), enforce_sorted=False)
    if is_ragged(value):
        return torch.nested.nested_tensor(_taken([*value.unbind()], 0, chosen), layout=value.layout)
    if isinstance(value, torch.Tensor):
        return rows_of(value, axis, torch.tensor(chosen, device="cpu"))
    entries = list(value)
    return (tuple if isinstance(value, tuple) else list)(entries[item] for item in chosen)
