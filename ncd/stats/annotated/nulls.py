"""Random concepts that move whole independent units, in the way that suits each concept.

Each null gives the centred products that its draws get, and a bound on them, by which most draws
of large data sets need never be made.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import gammaln

from ncd.stats.annotated.aligned import Totals, parts_of
from ncd.stats.annotated.sheet import Measured, Sheet, membership
from ncd.store.sources import TILE

# Units keep to a level if this share of the samples is in their unit's most common one.
_NESTED = 0.75
# A draw passes its bound with a probability of about exp(-_SURE), which is one in a billion.
_SURE = 21
# A neuron that fires only for the concept has all of its noise there, which must not cost it.
_MOST_WIDENED = 2


class Drawing(NamedTuple):
    """A null on one block.

    Attributes:
        reach: `concept × unit`: what no draw's absolute product exceeds.
        products: Given some of the null's concepts and draws, `draw × concept × unit`.
    """

    reach: np.ndarray
    products: Callable[[np.ndarray, slice], np.ndarray]


class SampleNull(Protocol):
    """Random versions of some of a sheet's columns, in the units of its weights.

    Attributes:
        smallest_p: Per column, the share of all possible draws that are the real concept again.
        units: Per column, the number of units that it rests on.
    """

    columns: np.ndarray
    smallest_p: np.ndarray
    units: np.ndarray

    def on(self, sheet: Sheet, measured: Measured, shared: np.ndarray, signed: bool) -> Drawing:
        """Prepare for one block, with the products that positions alone give, as `shared`.

        A score that is not `signed` counts only positive products.
        """


class Exchanges:
    """For a concept that is constant in each unit: the units exchange their activations.

    A small unit's mean is noisier than a large one's, so each mean is brought to the spread of the
    unit that receives it. A concept may then go with the units' sizes. Draws are also widened where
    the units of the smaller side vary more than the others, as patients do beside controls.
    """

    def __init__(
        self,
        sheet: Sheet,
        columns: np.ndarray,
        units: np.ndarray,
        values: np.ndarray,
        draws: int,
        random: np.random.Generator,
    ) -> None:
        self.columns, self._units, self._sizes = columns, units, np.bincount(units)
        count, levels = len(self._sizes), len(sheet.level_sizes)
        self._levels = membership(units, count) @ membership(sheet.rows.levels, levels).T
        strata = np.zeros(count, int)
        if self._levels.max(axis=1).sum() >= _NESTED * len(units):
            strata = np.unique(self._levels.argmax(axis=1), return_inverse=True)[1]
        self._strata, self._by_stratum = strata, membership(strata, strata.max() + 1)
        self._orders = np.tile(np.arange(count, dtype=np.int32), (draws, 1))
        for own in (np.flatnonzero(strata == stratum) for stratum in range(strata.max() + 1)):
            self._orders[:, own] = random.permuted(self._orders[:, own], axis=1)
        self.smallest_p = np.array([share_of_repeats(own, strata) for own in values])
        self.units = np.count_nonzero(values, axis=1)
        totals = self._by_stratum @ self._sizes
        self._centred = values - ((values * self._sizes) @ self._by_stratum.T / totals)[:, strata]
        # With one level and equal sizes, centring would only fill the zeros in.
        is_plain = levels == 1 and not np.ptp(self._sizes)
        self._weights = (values if is_plain else self._centred) * self._sizes
        self._shares = self._sizes / totals[strata]

    def on(self, sheet: Sheet, measured: Measured, shared: np.ndarray, signed: bool) -> Drawing:
        """See `SampleNull`."""
        from ncd.stats.annotated.kernels import exchanged_sums

        readings, sizes = measured.readings, self._sizes[:, None]
        sums = readings.sums(self._units, len(sizes)) * readings.scale
        means = (sums - self._levels @ measured.means) / sizes
        noise = measured.squares.sum(axis=0) - (sizes * means**2).sum(axis=0)
        noise = np.maximum(noise, 0) / max(sizes.sum() - len(sizes), 1)
        between = np.maximum((means**2 - noise / sizes).mean(axis=0), 0)
        spreads = np.sqrt(between + noise / sizes)
        values = means / np.where(spreads > 0, spreads, np.inf)

        members = self._by_stratum.sum(axis=1)[:, None]
        first, second = ((self._by_stratum @ values**k / members)[self._strata] for k in (1, 2))
        largest = np.abs(self._weights).max(axis=1)[:, None] * spreads.max(axis=0)
        reach = _bound(
            self._weights**2 @ (spreads**2 * second), largest * np.abs(values).max(axis=0)
        )
        reach += np.abs(self._weights @ (spreads * first))
        widening = self._widening(means, spreads) if signed else np.ones_like(reach)
        lanes = [_in_lanes(each, readings.flat.dtype) for each in (spreads, values)]

        def products(own: np.ndarray, draws: slice) -> np.ndarray:
            orders = self._orders[draws]
            out = np.empty((len(orders), len(own), TILE), readings.flat.dtype)
            exchanged_sums(self._weights[own], *lanes, orders, out)
            return out[..., : means.shape[1]] * widening[own]

        return Drawing(reach * widening, products)

    def _widening(self, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """`concept × neuron`: the product's robust (HC2) standard error, over the pooled one."""
        centred, weights = self._centred, self._centred * self._sizes
        squares = np.maximum((weights * centred).sum(axis=1, keepdims=True), 1e-300)
        slopes, free = weights @ means / squares, 1 - self._shares - weights * centred / squares

        def residuals(of_concept: np.ndarray, of_neuron: np.ndarray) -> np.ndarray:
            """The sum of the squared residuals, each times both of its factors."""
            terms = [of_concept * centred**k @ (of_neuron * means ** (2 - k)) for k in range(3)]
            return terms[0] - 2 * slopes * terms[1] + slopes**2 * terms[2]

        robust = residuals(weights**2 / np.where(free > 1e-6, free, np.inf), np.ones_like(means))
        pooled = residuals(np.ones_like(centred), np.where(spreads > 0, spreads, np.inf) ** -2.0)
        pooled *= weights**2 @ spreads**2 / np.maximum(free.sum(axis=1, keepdims=True), 1)
        ratios = robust / np.where(pooled > 0, pooled, np.inf)
        return np.sqrt(np.clip(ratios, 1, _MOST_WIDENED**2))


class Placements:
    """For a rare concept: what each unit has of it moves to a random place in a random unit.

    It keeps its shape there, since neighbouring samples are alike, and it keeps to its level. With
    a period, which is the number of positions of every item, it keeps its position too.
    """

    def __init__(
        self,
        sheet: Sheet,
        columns: np.ndarray,
        segments: np.ndarray,
        seeds: list[int],
        periods: np.ndarray,
    ) -> None:
        self.columns, self._seeds, self._periods = columns, seeds, periods
        starts, levels = np.append(0, np.cumsum(np.bincount(segments))), sheet.rows.levels
        rows = np.argsort(levels, kind="stable")
        own = segments[rows]
        landings = np.column_stack([starts[own], np.diff(starts)[own], rows - starts[own]])
        ground = segments, levels, landings, np.append(0, np.cumsum(sheet.level_sizes))
        self._ground = tuple(each.astype(np.int32, copy=False) for each in ground)
        pieces = Totals.of(abs(sheet.weights[:, columns]), segments)
        self.units = np.bincount(pieces.columns)
        self.smallest_p = (np.maximum(periods, 1) / len(segments)) ** self.units
        self._squares = np.bincount(pieces.columns, pieces.sums**2)[:, None]
        self._largest = np.zeros((len(columns), 1))
        np.maximum.at(self._largest[:, 0], pieces.columns, pieces.sums)

    def on(self, sheet: Sheet, measured: Measured, shared: np.ndarray, signed: bool) -> Drawing:
        """See `SampleNull`."""
        from ncd.stats.annotated.kernels import placed_sums

        flat, marks, rows, scale = measured.readings
        origin = 0 if len(marks) else flat[: len(scale)] * scale
        expected = sheet.level_sums[self.columns] @ (measured.means - origin)
        variances = (measured.squares / sheet.level_sizes[:, None]).max(axis=0)
        periods = self._periods[:, None]
        # One position may hold all of a unit's variance.
        variances = np.minimum(variances * np.maximum(periods, 1), measured.peaks**2)
        reach = _bound(self._squares * variances, self._largest * measured.peaks)
        starts, places, weights = parts_of(sheet.weights)

        def products(own: np.ndarray, draws: slice) -> np.ndarray:
            out = np.zeros((len(own), draws.stop - draws.start, TILE), flat.dtype)
            for index, sums in zip(own, out, strict=True):
                entries = slice(*starts[self.columns[index] :][:2])
                concept = places[entries], weights[entries], self._ground, self._periods[index]
                placed_sums(
                    flat, marks, rows, len(scale), *concept, self._seeds[index], draws.start, sums
                )
            return out[..., : len(scale)].swapaxes(0, 1) * scale - expected[own]

        return Drawing(reach + np.abs(shared[self.columns]) * (periods > 0), products)


class Flips:
    """For any other concept: the units form bundles, whose products get random signs.

    The part of the products that positions alone give keeps its sign.
    """

    def __init__(
        self, sheet: Sheet, columns: np.ndarray, units: int, draws: int, random: np.random.Generator
    ) -> None:
        bundles = len(sheet.rows.edges) - 1
        self.columns, self.smallest_p = columns, np.full(len(columns), 2.0 ** (1 - bundles))
        self.units = np.full(len(columns), units)
        self._slots = sheet.slots[columns, None] + np.arange(bundles)
        # Centring on the bundles' own mean has narrowed their spread.
        self._widening = (1 - min(sheet.leverage(), 1 / 2)) ** -0.5
        self._signs = random.choice([-self._widening, self._widening], (draws, bundles))

    def on(self, sheet: Sheet, measured: Measured, shared: np.ndarray, signed: bool) -> Drawing:
        """See `SampleNull`."""
        shared, shares = shared[self.columns], np.diff(sheet.rows.edges) / sheet.rows.edges[-1]
        terms = measured.terms[self._slots] - shared[:, None] * shares[:, None]
        reach = np.minimum(np.abs(terms).sum(axis=1), _bound((terms**2).sum(axis=1), 0))

        def products(own: np.ndarray, draws: slice) -> np.ndarray:
            sums = (self._signs[draws] @ terms[own]).swapaxes(0, 1)
            # A lucky overlap is positive, and half of the signs would hide it.
            return shared[own] + (sums if signed else np.abs(sums))

        return Drawing(np.abs(shared) + reach * self._widening, products)


def share_of_repeats(values: np.ndarray, strata: np.ndarray) -> float:
    """The share of exchanges within strata that give the same split again, or its opposite."""
    kinds, values = np.unique(values.astype(np.float32), return_inverse=True)
    cells, counts = np.unique(strata * len(kinds) + values, return_counts=True)
    sizes = np.bincount(strata)
    share = np.exp(gammaln(counts + 1).sum() - gammaln(sizes + 1).sum())
    of_stratum = counts / sizes[cells // len(kinds)]
    balanced = len(kinds) == 2 and np.isin(of_stratum, (0.5, 1)).all()
    return float(min(share * (1 + balanced), 1))


def _bound(variance: np.ndarray, largest: np.ndarray | float) -> np.ndarray:
    """Bernstein's bound on a sum with that variance, whose terms are at most so large."""
    jump = largest * _SURE / 3
    return jump + np.sqrt(jump**2 + 2 * _SURE * variance)


def _in_lanes(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    lanes = np.zeros((len(values), TILE), dtype)
    lanes[:, : values.shape[1]] = values
    return lanes.ravel()
