"""Deals whole units to folds that are balanced in some concepts, and lays out their samples."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

BAND_ROWS = 8192
# With few units, the best of several deals lets more concepts share their folds.
_MOST_DEALS, _UNITS_DEALT = 100, 20_000
_ABOVE, _BELOW, _FAR = 1, 2, 4


def centred(values: np.ndarray, groups: np.ndarray, weights: np.ndarray | float = 1) -> np.ndarray:
    """The values less their group's mean. A group that is constant gives exactly 0."""
    first = np.zeros(groups.max() + 1)
    first[groups] = values
    values, weights = values - first[groups], np.broadcast_to(weights, len(groups))
    totals = np.bincount(groups, weights)
    return values - (np.bincount(groups, weights * values) / np.where(totals, totals, 1))[groups]


def kinds_of(values: np.ndarray, levels: np.ndarray, units: np.ndarray, real: bool) -> np.ndarray:
    """What folds balance: per unit, bits for having values above, below and far from the mean."""
    apart = centred(values, levels)
    kinds = sum(
        bit * (np.bincount(units, side) > 0)
        for bit, side in ((_ABOVE, apart > 0), (_BELOW, apart < 0))
    )
    if real:
        distance = np.abs(np.bincount(units, apart) / np.bincount(units))
        kinds += _FAR * (distance > np.median(distance))
    return np.asarray(kinds, np.int8)


def smaller_side(kinds: np.ndarray) -> int:
    """The most folds that can each have both sides of a concept."""
    return int(min(np.count_nonzero(kinds & side) for side in (_ABOVE, _BELOW)))


def deal(
    kinds: np.ndarray, levels: np.ndarray, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's fold, given `concept × unit` kinds; and which concepts those folds serve.

    Units are sorted by level and kind, and dealt out in turn. A concept is served if every fold
    has at least half its share of each side. The rarest one is sorted by first, and always is.
    """
    sides = np.stack([kinds & _ABOVE > 0, kinds & _BELOW > 0])
    totals, size = sides.sum(axis=2), kinds.shape[1]
    ranked = np.argsort(totals.min(axis=0), kind="stable")
    best: tuple[tuple[int, float], np.ndarray, np.ndarray] | None = None
    for attempt in range(np.clip(_UNITS_DEALT // size, 1, _MOST_DEALS)):
        others = random.permutation(ranked[1:]) if attempt else ranked[1:]
        # Later deals leave more to luck, as a strict order gives the same few deals again.
        others = others[: 16 if attempt < 2 else random.integers(3)]
        keys = [random.permutation(size), *kinds[others[::-1]], kinds[ranked[0]], levels]
        folds = np.empty(size, np.int8)
        folds[np.lexsort(keys)] = random.permutation(count)[np.arange(size) % count]
        fewest = np.min([sides[:, :, folds == f].sum(axis=2) for f in range(count)], axis=0)
        served = (fewest >= np.maximum(totals / count // 2, 1)).all(axis=0)
        merit = int(served.sum()), float((fewest / totals).sum())
        if best is None or merit > best[0]:
            best = merit, folds, served
        if (fewest == totals // count).all():
            break
    assert best is not None
    best[2][ranked[0]] = True
    return best[1], best[2]


class Split:
    """Some samples in `count` folds.

    A sample has two folds where both classes and speakers are held out. It then trains the probes
    of all other folds, and is tested only if its two folds are the same.

    Attributes:
        parts: Each sample's part. A part is the samples that are held out of the same folds, and
            part `f` is what fold `f` tests.
        strata: Each sample's stratum: its folds and its level. Held-out samples are only ever
            compared within a stratum.
        tested: The places of the samples that are tested.
    """

    def __init__(
        self, first: np.ndarray, second: np.ndarray, levels: np.ndarray, count: int
    ) -> None:
        self.count, first, second = count, first.astype(int), second.astype(int)
        keys = np.abs(first - second) * count + np.minimum(first, second)
        keys, parts = np.unique(np.append(np.arange(count), keys), return_inverse=True)
        self.parts, self._folds = parts[count:], (keys % count, keys % count + keys // count)
        _, examples, self.strata, self.stratum_sizes = np.unique(
            (levels * count + first) * count + second,
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        self.stratum_parts, self.stratum_levels = self.parts[examples], levels[examples]
        self.sizes = np.bincount(self.parts, minlength=len(keys))
        self.tested = np.flatnonzero(first == second)

    def training(self, *held_out: int) -> np.ndarray:
        """The parts that have no sample of these folds. Fold `count` holds nothing out."""
        return np.flatnonzero(~np.isin(self._folds, held_out).any(axis=0))

    def bands(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, list[tuple[int, slice]]]]:
        """Cut sorted places into bands. Each is ordered by part, and comes with its parts' runs."""
        for start in range(0, len(places), BAND_ROWS):
            band = places[start : start + BAND_ROWS]
            band = band[np.argsort(self.parts[band], kind="stable")]
            edges = np.searchsorted(self.parts[band], np.arange(len(self.sizes) + 1))
            yield band, [(p, slice(a, b)) for p, (a, b) in enumerate(pairwise(edges)) if a < b]
