"""Takes some of a batch's items out of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from ncd.capture.batches import Batch
from ncd.capture.inputs import changed, fields, input_at, tensors_in
from ncd.capture.outputs import Path, is_ragged


@dataclass(frozen=True)
class Split:
    """One reading of where a batch's inputs have their items.

    Attributes:
        axes: For each tensor or list with an entry per item, the axis of the items.
        parts: Where the items' nodes or tokens are laid end to end: the input that says whose
            they are, and one that has a row for each.
        linked: Whether the items are the nodes of a graph, which cannot run alone.
    """

    axes: Mapping[Path, int] = field(default_factory=dict)
    parts: tuple[Path, Path] | None = None
    linked: bool = False

    def fits(self, batch: Batch) -> bool:
        """Whether a batch's inputs have their items where this says."""
        values = {path: input_at(batch.inputs, path) for path in self.axes}
        return all(
            each is None or is_ragged(each) or _count(each, self.axes[path]) == len(batch.labels)
            for path, each in values.items()
        )

    def owners(self, inputs: Any, items: int) -> torch.Tensor | None:
        """The item of each node or token that is laid end to end."""
        if self.parts is None:
            return None
        marker, rows = (input_at(inputs, path) for path in self.parts)
        return _owners(marker, len(rows), items)

    def renumbered(self, inputs: Any, items: int) -> list[int]:
        """Another order for a graph's nodes, in which each graph of a batch stays together."""
        vectors = [each.cpu() for each in tensors_in(inputs).values() if each.shape == (items,)]
        graphs = [each for each in vectors if _owners(each, items, int(each[-1]) + 1) is not None]
        graphs = [each for each in graphs if each[-1] < items - 1]
        owners = graphs[0].tolist() if graphs else [0] * items
        return sorted(range(items), key=lambda node: (owners[node], -node))

    def take(self, inputs: Any, items: int, chosen: Sequence[int]) -> Any:
        """The inputs of the chosen items, in that order."""
        changes = {
            path: _taken(input_at(inputs, path), axis, chosen) for path, axis in self.axes.items()
        }
        if self.linked:
            changes |= _subgraph(inputs, items, torch.tensor(chosen, device="cpu"))
        elif (owners := self.owners(inputs, items)) is not None:
            nodes = [(owners == item).nonzero()[:, 0] for item in chosen]
            changes |= _subgraph(inputs, len(owners), torch.cat(nodes))
            counts = torch.tensor([0, *map(len, nodes)], device="cpu")
            for path, tensor in tensors_in(inputs).items():
                if (own := _owners(tensor, len(owners), items)) is not None and own.equal(owners):
                    new = torch.repeat_interleave(counts[1:])
                    if len(tensor) != len(owners):
                        new = counts.cumsum(0)[: len(chosen) + len(tensor) - items]
                    changes[path] = new.to(tensor)
        return changed(inputs, changes)


def splits(inputs: Any, items: int) -> list[Split]:
    """The readings that the sizes allow, likeliest first. Only a trial can say which is right."""
    tensors = {path: each for path, each in tensors_in(inputs).items() if not each.is_nested}
    axes = item_axes(inputs, items)
    found = [Split(axes), Split(item_axes(inputs, items, whole_lists=True))]
    if len(axes) > 1:  # all items may share an input that has their number by chance
        found += [Split({p: a for p, a in axes.items() if p != shared}) for shared in axes][::-1][
            :4
        ]
    laid_out = [
        Split({p: a for p, a in axes.items() if not a}, (marker, path))
        for marker, vector in tensors.items()
        for path, rows in tensors.items()
        if path != marker and rows.ndim and len(rows) > items
        if not _is_edges(rows, len(vector) if vector.ndim else 0)
        if _owners(vector, len(rows), items) is not None
    ]
    # A vector with an entry per node leaves less to chance than offsets do.
    laid_out.sort(key=lambda split: -len(tensors[split.parts[0]]) if split.parts else 0)
    found = [*laid_out[:1], *found]
    has_edges = any(_is_edges(each, items) for each in tensors.values()) and items > 2
    squares = sum(each.shape == (items, items) for each in tensors.values())
    if has_edges or (squares == 1 and sum(each.ndim == 2 for each in tensors.values()) > 1):
        is_sparse = any(each.layout != torch.strided for each in tensors.values())
        found.insert(0 if has_edges or is_sparse else 1, Split(linked=True))
    distinct = [each for index, each in enumerate(found) if each not in found[:index]]
    return [each for each in distinct if each != Split()]


def item_axes(
    value: Any, items: int, *, prefer: int = 0, whole_lists: bool = False, path: Path = ()
) -> dict[Path, int]:
    """Each input that has an entry per item, with the axis of those."""
    if is_ragged(value):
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
    if isinstance(value, PackedSequence):
        return pack_sequence(_taken(unpack_sequence(value), 0, chosen), enforce_sorted=False)
    if is_ragged(value):
        return torch.nested.nested_tensor(_taken([*value.unbind()], 0, chosen), layout=value.layout)
    if isinstance(value, torch.Tensor):
        return _rows(value, axis, torch.tensor(chosen, device="cpu"))
    entries = list(value)
    return (tuple if isinstance(value, tuple) else list)(entries[item] for item in chosen)


def _rows(tensor: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        return tensor.index_select(axis, index.to(tensor.device))
    taken = tensor.to_sparse().index_select(axis, index.to(tensor.device))
    return taken.coalesce().to_sparse(layout=tensor.layout)


def _owners(marker: torch.Tensor, rows: int, items: int) -> torch.Tensor | None:
    """Read the item of each row, or the row at which each item starts."""
    if marker.ndim != 1 or marker.dtype not in (torch.int32, torch.int64) or not len(marker):
        return None
    marker = marker.cpu().long()
    if marker[0] != 0 or (marker.diff() < 0).any():
        return None
    if len(marker) == rows and marker[-1] == items - 1:
        return marker
    if (len(marker), int(marker[-1])) == (items + 1, rows):
        return torch.repeat_interleave(marker.diff())
    if len(marker) == items and items <= marker[-1] < rows:
        return torch.repeat_interleave(marker.diff(append=marker.new_tensor([rows])))
    return None


def _is_edges(tensor: torch.Tensor, nodes: int) -> bool:
    if tensor.ndim != 2 or len(tensor) != 2 or tensor.dtype not in (torch.int32, torch.int64):
        return False
    return bool(((tensor >= 0) & (tensor < nodes)).all())


def _subgraph(inputs: Any, count: int, nodes: torch.Tensor) -> dict[Path, torch.Tensor]:
    """The rows of some of `count` nodes, and the edges among them under their new numbers."""
    tensors = {path: each for path, each in tensors_in(inputs).items() if each.ndim}
    numbers = nodes.new_full((count,), -1)
    numbers[nodes] = torch.arange(len(nodes), device="cpu")
    changes = {}
    for path, tensor in tensors.items():
        if _is_edges(tensor, count):
            edges = numbers[tensor.cpu()]
            kept = (edges >= 0).all(0).nonzero()[:, 0]
            changes[path] = edges[:, kept].to(tensor)
            changes |= {
                other: _rows(values, 0, kept)
                for other, values in tensors.items()
                if other != path and len(values) == edges.shape[1] != count
            }
        elif len(tensor) == count:
            changes[path] = _rows(tensor, 0, nodes)
    squares = [path for path, each in tensors.items() if each.shape == (count, count)]
    if squares and not any(_is_edges(each, count) for each in tensors.values()):
        changes[squares[-1]] = _rows(changes[squares[-1]], 1, nodes)  # the adjacency matrix
    return changes
