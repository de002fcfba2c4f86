"""Takes a DataLoader apart, Accelerate's too, and builds another from its public attributes."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ncd.core.errors import NcdError

_BATCHING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


@dataclass
class Loader:
    """A DataLoader's parts, without the sharding that Accelerate has added.

    Attributes:
        plain: The DataLoader whose settings hold.
        index_batches: Gives each batch's indices. None for an iterable dataset.
        shards: Over how many processes Accelerate spreads the batches.
        split: Whether it gives each process a piece of every batch, and not whole batches.
    """

    plain: DataLoader[Any]
    dataset: Any
    index_batches: Any
    shards: int = 1
    split: bool = False

    @property
    def collates_samples(self) -> bool:
        """Whether `collate_fn` gets a list of samples, and not a batch that the dataset made."""
        return self.plain.batch_sampler is not None

    def indexed(self, index_batches: Any, collate: Any) -> DataLoader[Any]:
        """A loader of these batches of indices, which yields them in their order."""
        options = {"collate_fn": collate, "in_order": True}
        if self.collates_samples:
            return self._built(batch_sampler=index_batches, **options)
        return self._built(sampler=index_batches, batch_size=None, **options)

    def streamed(self) -> DataLoader[Any]:
        """A loader of the whole iterable dataset, in batches of the size that one process gets."""
        size = self.plain.batch_size
        size = size and max(1, size // self.shards if self.split else size)
        return self._built(batch_size=size, drop_last=self.plain.drop_last)

    def _built(self, **options: Any) -> DataLoader[Any]:
        names = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", *_BATCHING}
        settings = {name: getattr(self.plain, name) for name in names}
        settings.update(options, persistent_workers=False)
        return DataLoader(self.dataset, **settings)


def taken_apart(batches: Any) -> Loader | None:
    """The parts of a loader, or None if it must be iterated as it is."""
    prepared = _is_prepared(batches)
    plain = batches.base_dataloader if prepared else batches
    if not isinstance(plain, DataLoader) or not (prepared or _iterates_plainly(plain)):
        return None
    if isinstance(plain.dataset, IterableDataset):
        found = Loader(plain, plain.dataset, None)
    elif plain.batch_sampler is not None or isinstance(plain.sampler, BatchSampler):
        drawn = plain.sampler if plain.batch_sampler is None else plain.batch_sampler
        found = Loader(plain, plain.dataset, drawn)
    else:  # each sample of the dataset is a whole batch
        return None
    if prepared:
        return _unsharded(batches, found)
    return None if found.index_batches is None else found


def is_shared(batches: Any) -> bool:
    """Whether a loader gives each rank a share of its own."""
    return _is_prepared(batches) or distributed_sampler(batches) is not None


def distributed_sampler(batches: Any) -> DistributedSampler[Any] | None:
    """The sampler within a loader or a batch sampler, if it shares a dataset out among ranks."""
    if isinstance(batches, DistributedSampler):
        return batches if batches.num_replicas > 1 else None
    for name in ("batch_sampler", "sampler"):
        inner = getattr(batches, name, None)
        if inner is not None and inner is not batches and (found := distributed_sampler(inner)):
            return found
    return None


def _is_prepared(batches: Any) -> bool:
    """Whether it is Accelerate's own. A user's wrapper round one may change the batches."""
    return hasattr(batches, "base_dataloader") and _of_accelerate(type(batches).__iter__)


def _iterates_plainly(loader: DataLoader[Any]) -> bool:
    """Whether no subclass replaces a method that iterating could depend on."""
    methods = {name for name, value in vars(DataLoader).items() if inspect.isfunction(value)}
    used = methods - {"__init__", "__len__"}
    return all(getattr(type(loader), name) is getattr(DataLoader, name) for name in used)


def _unsharded(prepared: Any, loader: Loader) -> Loader:
    """Undo Accelerate's sharding, which repeats items to give every process as many."""
    if any(getattr(each, "skip_batches", 0) for each in (prepared, loader.index_batches)):
        raise NcdError(
            "This loader skips its first batches. Pass the whole loader, with resume=True to "
            "skip those that are already recorded."
        )
    if hasattr(prepared, "iteration"):
        prepared.set_epoch(prepared.iteration)  # as iterating it would
    if hasattr(prepared, "slice_fn"):  # it dispatches what the first process reads
        loader.shards, loader.split = prepared.state.num_processes, prepared.split_batches
    elif _is_shard(shard := loader.index_batches):
        loader.index_batches = shard.batch_sampler
        loader.shards, loader.split = shard.num_processes, shard.split_batches
    elif _is_shard(shard := loader.dataset):
        loader.dataset, loader.shards = shard.dataset, shard.num_processes
    return loader


def _is_shard(value: Any) -> bool:
    return hasattr(value, "process_index") and _of_accelerate(type(value))


def _of_accelerate(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("accelerate.")
