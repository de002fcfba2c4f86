"""Which dataset item each row of a batch is, and each rank's share of the items."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ncd.core.errors import NcdError


class Items:
    """Iterates over batches, and numbers their items.

    With a DataLoader, an item's number is its index in the dataset, however the sampler shuffles.
    Otherwise items count up in the order that they come, and ranks take turns in the numbering.
    """

    def __init__(self, batches: Iterable[Any], rank: int = 0, ranks: int = 1) -> None:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise NcdError(f"`batches` must be a loader or a list, not {type(batches).__name__}.")
        self.batches, self.rank, self.ranks = batches, rank, ranks
        self._seen, self._indexed = 0, False
        self._drawn: deque[list[Any]] = deque()
        self._indices: list[Any] | None = None

    def count(self) -> int | None:
        """The number of batches, if the loader knows it."""
        try:
            return len(self.batches)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def total(self) -> int | None:
        """The number of items, if the loader knows it."""
        sampler = getattr(_batch_sampler(self.batches), "sampler", None)
        return len(sampler) if hasattr(sampler, "__len__") else None  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        loader, drawn_from = self.batches, _batch_sampler(self.batches)
        if drawn_from is not None:
            loader = copy.copy(loader)
            # A DataLoader refuses a new sampler once it is built; this copy is ours alone.
            vars(loader).update(batch_sampler=_Noting(drawn_from, self._drawn), _iterator=None)
            vars(loader).update(in_order=True, persistent_workers=False)
        for batch in loader:
            self._indices = self._drawn.popleft() if self._drawn else None
            yield batch

    def numbers(self, count: int) -> np.ndarray:
        """The numbers of the `count` items in the batch that was just yielded."""
        first, self._seen = self._seen, self._seen + count
        counted = np.arange(first * self.ranks + self.rank, self._seen * self.ranks, self.ranks)
        if self._indices is not None and len(self._indices) == count:
            indices = np.asarray(self._indices)
            if indices.dtype.kind in "iu" and indices.ndim == 1 and (self._indexed or not first):
                self._indexed = True
                return indices.astype(np.int64)
        # Where collation has dropped some, the others' indices are unknown, and so negative.
        return -1 - counted if self._indexed else counted


def distributed_sampler(batches: Any) -> DistributedSampler[Any] | None:
    """The loader's sampler, if it shares a dataset out among several ranks."""
    for holder in (getattr(batches, "batch_sampler", None), batches):
        sampler = getattr(holder, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            if _batch_sampler(batches) is None:
                raise NcdError(
                    "With a DistributedSampler, use a plain DataLoader with a batch size."
                )
            return sampler
    return None


def _batch_sampler(batches: Any) -> Any:
    indexed = isinstance(batches, DataLoader) and not isinstance(batches.dataset, IterableDataset)
    return (
        batches.batch_sampler if indexed and type(batches).__iter__ is DataLoader.__iter__ else None
    )


class _Noting:
    """A batch sampler that notes what it draws, and leaves out a DistributedSampler's padding."""

    def __init__(self, batch_sampler: Any, drawn: deque[list[Any]]) -> None:
        self.batch_sampler, self.drawn = batch_sampler, drawn

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        sampler, room = getattr(self.batch_sampler, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            # It deals indices out in turn, and repeats the first ones to even out the ranks.
            size = len(sampler.dataset)  # type: ignore[arg-type]
            room = len(range(sampler.rank, size, sampler.num_replicas))
        for batch in self.batch_sampler:
            indices = list(batch)[:room]
            room = None if room is None else room - len(indices)
            if indices:
                self.drawn.append(indices)
                yield indices
