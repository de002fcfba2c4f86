"""Each rank's share of an indexed dataset, and item numbers that mean the same on all ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ncd.capture.fingerprints import fingerprint
from ncd.capture.loading.loaders import Loader, distributed_sampler
from ncd.capture.loading.ranks import Ranks
from ncd.capture.loading.seeding import seeded
from ncd.core.errors import NcdError, StoreError

SAME_ITEMS = (
    "Several ranks have the same items, which would be counted twice. Give each rank its own "
    "share, with a DistributedSampler that has the same seed and epoch on all."
)


def own_batches(loader: Loader, ranks: Ranks) -> list[np.ndarray]:
    """This rank's batches of indices, without any that only even out the ranks."""
    sampler = distributed_sampler(loader.index_batches)
    if loader.shards > 1 and not sampler:
        # Only rank 0 draws, as the others would shuffle in another way.
        drawn, shares = _drawn(loader) if ranks.own == 0 else [], []
        if loader.split:
            drawn = [piece for each in drawn for piece in np.array_split(each, ranks.count)]
        if ranks.own == 0:
            shares = [drawn[rank :: ranks.count] for rank in range(ranks.count)]
        return [batch for batch in ranks.deal(shares) if len(batch)]
    if sampler and sampler.num_replicas != ranks.count:
        raise NcdError(
            f"The DistributedSampler has {sampler.num_replicas} replicas, and the job has "
            f"{ranks.count} ranks. Build it with num_replicas={ranks.count}."
        )
    batches = _drawn(loader)
    if sampler:
        size = len(getattr(sampler, "dataset", loader.dataset))
        batches = _without_repeats(batches, size, ranks)
    return [batch for batch in batches if len(batch)]


def numbering(
    dataset: Any, batches: list[np.ndarray], ranks: Ranks
) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function from this rank's indices to item numbers, or None if indices are not integers.

    Ranks that have the same items are refused.
    """
    subsets = []
    while isinstance(dataset, Subset):
        subsets.append((np.asarray(dataset.indices, np.int64), dataset))
        dataset = dataset.dataset
    usable = all(batch.dtype.kind == "i" for batch in batches)
    told = ranks.exchange((usable, [fingerprint(indices) for indices, _ in reversed(subsets)]))
    if not all(usable for usable, _ in told):
        return None
    # A Subset that all ranks have, such as a test split, is the dataset that items index.
    for marks in zip(*(marks for _, marks in told), strict=False):
        if len(set(marks)) > 1:
            break
        dataset = subsets.pop()[1]

    def underlying(indices: np.ndarray) -> np.ndarray:
        for outer, _ in subsets:
            indices = outer[indices]
        return indices

    shares = ranks.exchange(np.unique(underlying(_flat(batches))))
    offset = _offset(dataset, shares, ranks) if _overlap(shares) else 0
    return lambda indices: underlying(indices) + offset


def as_indices(batch: Any) -> np.ndarray:
    """A batch sampler's draw as int64, or as objects if the dataset has keys of another kind."""
    keys = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    if set(map(type, keys)) <= {int} or all(_is_integer(key) for key in keys):
        return np.array(keys, np.int64)
    return np.fromiter(keys, object)


def _is_integer(key: Any) -> bool:
    return hasattr(key, "__index__") and np.ndim(key) == 0 and np.asarray(key).dtype.kind in "iu"


def _drawn(loader: Loader) -> list[np.ndarray]:
    return [as_indices(batch) for batch in loader.index_batches]


def _flat(batches: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *batches])


def _overlap(shares: list[np.ndarray]) -> bool:
    return len(np.unique(_flat(shares))) < sum(map(len, shares))


def _without_repeats(batches: list[np.ndarray], size: int, ranks: Ranks) -> list[np.ndarray]:
    """Keep each index where it is first dealt, if the ranks together have the whole dataset."""
    shares = ranks.exchange(_flat(batches))
    turns = _flat([np.arange(len(each)) * ranks.count + rank for rank, each in enumerate(shares)])
    order = np.argsort(turns)
    distinct, first = np.unique(_flat(shares)[order], return_index=True)
    if len(distinct) < size:  # repeats then come from samplers that disagree, and are refused
        return batches
    keep = np.isin(np.arange(len(shares[ranks.own])) * ranks.count + ranks.own, turns[order][first])
    masks = np.split(keep, np.cumsum([len(batch) for batch in batches], dtype=int))
    return [batch[mask] for batch, mask in zip(batches, masks, strict=False)]


def _offset(dataset: Any, shares: list[np.ndarray], ranks: Ranks) -> int:
    """Number separate datasets as if they were joined in the order of the ranks."""
    size = len(dataset) if hasattr(dataset, "__len__") else 0
    probes = np.unique(np.linspace(0, size - 1, min(size, 8), dtype=int)).tolist()
    marks = set()
    for _ in range(2):
        with seeded(0):  # random augmentation must not make one dataset look like two
            marks.add(fingerprint([dataset[index] for index in probes]))
    told = ranks.exchange((size, marks))
    # Samples that differ even under one seed cannot tell datasets apart.
    random = any(len(marks) > 1 for _, marks in told)
    identities = [(size, None if random else marks.pop()) for size, marks in told]
    offsets, start = {}, 0
    for identity in dict.fromkeys(identities):
        same = [share for share, each in zip(shares, identities, strict=True) if each == identity]
        if _overlap(same):
            raise StoreError(SAME_ITEMS)
        offsets[identity] = start
        start += max(identity[0], int(_flat(same).max(initial=-1)) + 1)
    return offsets[identities[ranks.own]]
