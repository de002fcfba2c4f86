"""This rank's batches, and which item each row of a batch is."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from ncd.capture.batches import Batch
from ncd.capture.loading.collation import OrderedCollate
from ncd.capture.loading.loaders import Loader, distributed_sampler, taken_apart
from ncd.capture.loading.ranks import Ranks
from ncd.capture.loading.shares import as_indices, numbering, own_batches
from ncd.core.errors import NcdError
from ncd.store.columns import check_group_names, check_labelled_alike
from ncd.store.stream import batch_count

Numbered = tuple[Batch, np.ndarray]


class NumberedBatches:
    """Iterates over the batches that have items, each with its items' numbers.

    With a DataLoader, an item's number is its index in the dataset, however the sampler shuffles,
    or negative if that is not known. Otherwise items count up in the order that they come.

    Attributes:
        batches: How many batches this rank has, if that is known.
        total: How many items, if that is known.
        disjoint: Whether the ranks are known to have different items.
    """

    def __init__(self, batches: Iterable[Any], read: Callable[[Any], Batch], ranks: Ranks) -> None:
        if isinstance(batches, torch.Tensor | np.ndarray):
            raise NcdError("`batches` must be a loader or a list. Put a single batch in a list.")
        self._read, self._ranks, self._seen = read, ranks, 0
        self.batches, self.disjoint = batch_count(batches), False
        self.total: int | None = None
        loader = taken_apart(batches)
        indexed = loader is not None and loader.index_batches is not None
        if ranks.count > 1:
            self._check_ranks(batches, loader, indexed)
        if loader is None:
            self._numbered = self._counted(batches)
        elif indexed:
            self._numbered = self._indexed(loader)
        elif loader.shards > 1 and ranks.count > 1:
            self._numbered, self.disjoint = self._dealt(loader.streamed()), True
        else:
            self.batches = batch_count(whole := loader.streamed())
            self._numbered = self._counted(whole)

    def __iter__(self) -> Iterator[Numbered]:
        first = None
        for batch, numbers in self._numbered:
            self._ranks.poll()
            if len(numbers):
                check_group_names(batch.groups)
                rank = 0 if batch.labelled else getattr(batch.inputs, "ndim", 0)
                first = first or (batch.labelled, rank)
                check_labelled_alike(first[0], batch.labelled)
                if rank != first[1]:
                    raise NcdError(
                        f"The first batch is a tensor of {first[1]} axes, and a later one has "
                        f"{rank}. If these are inputs and labels, pass [(inputs, labels)]."
                    )
                yield batch, numbers

    def _check_ranks(self, batches: Any, loader: Loader | None, indexed: bool) -> None:
        sampled, shards = distributed_sampler(batches) is not None, loader.shards if loader else 1
        if sampled and not indexed:
            raise NcdError("With a DistributedSampler, use a plain DataLoader with a batch size.")
        if shards not in (1, self._ranks.count):
            raise NcdError(
                f"The loader was prepared for {shards} processes, and there are "
                f"{self._ranks.count} ranks. Sharded models are not supported."
            )
        if len(set(self._ranks.exchange((indexed, sampled, shards)))) > 1:
            raise NcdError("The ranks have different kinds of loader. Build it alike on all.")

    def _next_numbers(self, count: int) -> np.ndarray:
        """Numbers that count up, in which the ranks take turns."""
        first, self._seen, step = self._seen, self._seen + count, self._ranks.count
        return np.arange(first * step + self._ranks.own, self._seen * step, step)

    def _counted(self, batches: Iterable[Any]) -> Iterator[Numbered]:
        for batch in map(self._read, batches):
            yield batch, self._next_numbers(len(batch.labels))

    def _indexed(self, loader: Loader) -> Iterator[Numbered]:
        draws: Any = loader.index_batches
        number: Callable[[np.ndarray], np.ndarray] | None = np.asarray
        if isinstance(sampler := getattr(draws, "sampler", None), Iterable):
            self.total = batch_count(sampler)
        if self._ranks.count > 1:
            draws = own_batches(loader, self._ranks)
            number = numbering(loader.dataset, draws, self._ranks)
            self.total, self.disjoint = sum(map(len, draws)), number is not None
        self.batches = batch_count(draws)
        # Workers load ahead, so several draws may be waiting for their batches.
        waiting: deque[np.ndarray] = deque()

        def noted() -> Iterator[Any]:
            for draw in draws:
                waiting.append(indices := as_indices(draw))
                yield indices.tolist()

        collate: Any = loader.plain.collate_fn
        custom = collate not in (default_collate, default_convert)
        collate = OrderedCollate(collate, loader.collates_samples) if custom else collate

        def numbered() -> Iterator[Numbered]:
            for raw in loader.indexed(noted(), collate):
                raw, order = raw if custom else (raw, slice(None))
                batch, indices = self._read(raw), waiting.popleft()
                counted = self._next_numbers(len(batch.labels))
                if number is None or indices.dtype.kind != "i":
                    yield batch, counted
                elif order is None or len(indices) != len(counted):
                    yield batch, -1 - counted
                else:
                    yield batch, number(indices[order])

        return numbered()

    def _dealt(self, stream: Iterable[Any]) -> Iterator[Numbered]:
        """Rank 0 reads a stream and deals it out, as it may come in another order on the others."""
        ranks, more = self._ranks, True

        def with_numbers() -> Iterator[tuple[Any, np.ndarray]]:
            seen = 0
            for raw in stream:
                if count := len(self._read(raw).labels):
                    yield raw, np.arange(seen, seen := seen + count)

        source = with_numbers()
        while more:
            hands = []
            if ranks.own == 0:
                read = list(islice(source, ranks.count))
                hands = [(read[k : k + 1], len(read) == ranks.count) for k in range(ranks.count)]
            hand, more = ranks.deal(hands)
            for raw, numbers in hand:
                yield self._read(raw), numbers
