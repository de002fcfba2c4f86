"""Tests whether a `collate_fn` keeps the order of its samples, by moving them round."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ncd.capture.fingerprints import fingerprint
from ncd.capture.loading.entries import Place, by_sample, entries
from ncd.capture.loading.seeding import seeded

# A small batch is repeated to this size, so that a shuffle will not keep the order by chance.
_FEWEST_SAMPLES = 16


def keeps_order(collate: Callable[[Any], Any], samples: list[Any]) -> bool | None:
    """Whether rows follow their samples, in three collations. None if those cannot tell."""
    count = max(len(samples), _FEWEST_SAMPLES)
    forward = list(range(count))
    backward, swapped = forward[::-1], [*forward[:-2], count - 1, count - 2]

    def trial(order: list[int], seed: int) -> dict[Place, Any]:
        with seeded(seed):
            batch = collate([copy.deepcopy(samples[index % len(samples)]) for index in order])
        return dict(entries(batch, count))

    try:
        # Another seed shows a shuffle. The same seed holds random augmentation still.
        plain, turned, nudged = trial(forward, 0), trial(backward, 1), trial(swapped, 0)
    except Exception:  # the real batch went through, so this says only that the order is unknown
        return False
    followed, all_alike = False, bool(plain)
    for place, entry in plain.items():
        before = _marks(entry, count)
        for other, order in ((turned.get(place), backward), (nudged.get(place), swapped)):
            pairs = list(zip(before, _marks(other, count), strict=False))
            if any(after == [marks[index] for index in order] for marks, after in pairs):
                followed |= all(marks != after for marks, after in pairs)
            elif not _counts_up(entry) and any(
                # The same rows in a wrong order. Noise that the same seed repeats is not that.
                sorted(marks) == sorted(after) and (order is backward or marks != after)
                for marks, after in pairs
            ):
                return False
            elif order is swapped and _changes_at_end(entry, other, count):
                followed = True
            elif pairs or isinstance(entry, np.ndarray):
                all_alike = False
    return True if followed or all_alike else None


def _marks(entry: Any, count: int) -> list[list[int]]:
    return [[fingerprint(row) for row in rows] for rows in by_sample(entry, count)]


def _counts_up(entry: Any) -> bool:
    """Whether it numbers the rows of the batch, as offsets do, and so stays where it is."""
    is_flat = isinstance(entry, np.ndarray) and entry.ndim == 1
    return bool(is_flat and entry[:1].tolist() == [0] and (entry[1:] > entry[:-1]).all())


def _changes_at_end(before: Any, after: Any, count: int) -> bool:
    """Whether swapping the last two samples changes an array, and only where those two lie."""
    if not (isinstance(before, np.ndarray) and before.ndim and isinstance(after, np.ndarray)):
        return False
    if before.shape != after.shape:
        return False
    changed = (before != after) & ~np.isnan(before)
    # Samples that are joined end to end, such as the nodes of graphs, have no axis of their own.
    heads = [rows[:-2] for rows in by_sample(changed, count)] or [changed[: len(changed) // 2]]
    return bool(changed.any() and not all(head.any() for head in heads))
