"""Inputs whose nodes or tokens are laid end to end, and the edges between them."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ncd.capture.outputs import Path, leaves

Tensors = Mapping[Path, torch.Tensor]
_INDICES = (torch.int32, torch.int64)


def owners_of(marker: torch.Tensor, rows: int, items: int) -> torch.Tensor | None:
    """Each row's item, if `marker` gives that or the row at which each item starts."""
    if marker.ndim != 1 or marker.dtype not in _INDICES or not len(marker):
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


def find_parts(tensors: Tensors, items: int) -> tuple[tuple[Path, Path], ...]:
    """In each container: an input that says whose its rows are, and one that has those rows."""
    found = {}
    # A vector with an entry per node leaves less to chance than offsets do, so it comes last.
    for marker, vector in sorted(tensors.items(), key=lambda pair: pair[1].numel()):
        for path, rows in tensors.items():
            fits = path[:-1] == marker[:-1] and path != marker and rows.ndim and len(rows) > items
            if fits and owners_of(vector, len(rows), items) is not None:
                found[marker[:-1]] = (marker, marker if len(vector) == len(rows) else path)
    return tuple(found.values())


def of_items(tensors: Tensors, owners: torch.Tensor, items: int, chosen: Sequence[int]) -> Tensors:
    """The tensors that change when only some items are laid end to end."""
    nodes = [(owners == item).nonzero()[:, 0] for item in chosen]
    changes = subgraph(tensors, len(owners), torch.cat(nodes))
    counts = torch.tensor([0, *map(len, nodes)], device="cpu")
    for path, tensor in tensors.items():
        if (own := owners_of(tensor, len(owners), items)) is not None and own.equal(owners):
            offsets = counts.cumsum(0)[: len(chosen) + len(tensor) - items]
            new = torch.repeat_interleave(counts[1:]) if len(tensor) == len(owners) else offsets
            changes[path] = new.to(tensor)
    return changes


def subgraph(tensors: Tensors, count: int, nodes: torch.Tensor) -> dict[Path, torch.Tensor]:
    """The rows of some of `count` nodes, and the edges among them under their new numbers."""
    tensors = {path: each for path, each in tensors.items() if each.ndim}
    changes = {path: rows_of(t, 0, nodes) for path, t in tensors.items() if len(t) == count}
    numbers = nodes.new_full((count,), -1)
    numbers[nodes] = torch.arange(len(nodes), device="cpu")
    lists = {path: each for path, each in tensors.items() if is_edges(each, count)}
    for path, tensor in lists.items():
        edges = numbers[tensor.cpu()]
        kept = (edges >= 0).all(0).nonzero()[:, 0]
        changes |= {
            other: rows_of(values, 0, kept)
            for other, values in tensors.items()
            if len(values) == edges.shape[1] and (len(values) != count or "edge" in "".join(other))
        }
        changes[path] = edges[:, kept].to(tensor)
    squares = [path for path, each in tensors.items() if each.shape == (count, count)]
    if squares and not lists:
        changes[squares[-1]] = rows_of(changes[squares[-1]], 1, nodes)  # the adjacency matrix
    return changes


def graph_of_each_node(tensors: Tensors, nodes: int) -> list[int]:
    """Which of a batch's graphs each node is in: by a sorted vector that no edge crosses."""
    edges = [each.cpu() for each in tensors.values() if is_edges(each, nodes)]
    for vector in (each for each in tensors.values() if each.shape == (nodes,)):
        owners = owners_of(vector, nodes, int(vector[-1]) + 1) if vector.dtype in _INDICES else None
        if edges and owners is not None and all(owners[a].equal(owners[b]) for a, b in edges):
            return owners.tolist()
    return [0] * nodes


def holds_graph(model: nn.Module, nodes: int) -> bool:
    """Whether a model keeps a graph's edges, or an embedding for each of its nodes."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == nodes:
            return True
        kept = leaves([vars(module), list(module.buffers(recurse=False))])
        if any(isinstance(each, torch.Tensor) and is_edges(each, nodes) for _, each in kept):
            return True
    return False


def is_edges(tensor: torch.Tensor, nodes: int) -> bool:
    """Whether a tensor can be the two ends of each edge of a graph."""
    if tensor.ndim != 2 or len(tensor) != 2 or tensor.dtype not in _INDICES:
        return False
    return bool(((tensor >= 0) & (tensor < nodes)).all())


def rows_of(tensor: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    """Some entries along an axis of a dense or sparse tensor."""
    if tensor.layout == torch.strided:
        return tensor.index_select(axis, index.to(tensor.device))
    taken = tensor.to_sparse().index_select(axis, index.to(tensor.device))
    return taken.coalesce().to_sparse(layout=tensor.layout)
