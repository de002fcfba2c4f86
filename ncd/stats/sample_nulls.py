"""Random concepts that move whole clusters, in the way that suits each concept.

Each null gives the centred products that its draws get, and a bound on them, by which most draws
of large data sets need never be made.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ncd.stats import constants
from ncd.stats.products import CrossProducts, Measured
from ncd.stats.significance import arrangements
from ncd.stats.targets import Totals, arrays_of, membership
from ncd.store.sources import TILE

# A draw passes its bound with a probability of about exp(-_SURE), which is one in a billion.
_SURE = 21


class BlockDraws(NamedTuple):
    """A null on one block.

    Attributes:
        bound: `concept × unit`: what no draw's absolute product exceeds.
        products: Given some of the null's concepts and draws, `draw × concept × unit`.
    """

    bound: np.ndarray
    products: Callable[[np.ndarray, slice], np.ndarray]


class SampleNull(Protocol):
    """Random versions of some columns of `CrossProducts`, in the units of its weights.

    Attributes:
        smallest_p: Per column, the share of all possible draws that are the real concept again.
        clusters: Per column, the number of clusters that it rests on.
    """

    columns: np.ndarray
    smallest_p: np.ndarray
    clusters: np.ndarray

    def on(
        self, products: CrossProducts, measured: Measured, shared: np.ndarray, signed: bool
    ) -> BlockDraws:
        """Prepare for one block, with the products that positions alone give, as `shared`.

        A score that is not `signed` counts only positive products.
        """


class ClusterPermutations:
    """For a concept that is constant in each cluster: a studentised permutation of the clusters.

    A small cluster's mean is noisier than a large one's, so each mean is brought to the spread of
    the cluster that receives it. A concept may then go with the clusters' sizes. Draws are also
    widened where the clusters of the smaller side vary more than the others, as patients do beside
    controls. After Chung and Romano (2013).
    """

    def __init__(
        self,
        products: CrossProducts,
        columns: np.ndarray,
        clusters: np.ndarray,
        values: np.ndarray,
        draws: int,
        random: np.random.Generator,
    ) -> None:
        self.columns, self._clusters, self._sizes = columns, clusters, np.bincount(clusters)
        count, levels = len(self._sizes), len(products.level_sizes)
        self._levels = membership(clusters, count) @ membership(products.weighted.levels, levels).T
        strata = np.zeros(count, int)
        if self._levels.max(axis=1).sum() >= constants.NESTED_IN_LEVELS * len(clusters):
            strata = np.unique(self._levels.argmax(axis=1), return_inverse=True)[1]
        self._strata, self._by_stratum = strata, membership(strata, strata.max() + 1)
        self._orders = np.tile(np.arange(count, dtype=np.int32), (draws, 1))
        for own in (np.flatnonzero(strata == stratum) for stratum in range(strata.max() + 1)):
            self._orders[:, own] = random.permuted(self._orders[:, own], axis=1)
        self.smallest_p = np.array([share_of_repeats(own, strata) for own in values])
        self.clusters = np.count_nonzero(values, axis=1)
        totals = self._by_stratum @ self._sizes
        self._centred = values - ((values * self._sizes) @ self._by_stratum.T / totals)[:, strata]
        # With one level and equal sizes, centring would only fill the zeros in.
        is_plain = levels == 1 and not np.ptp(self._sizes)
        self._weights = (values if is_plain else self._centred) * self._sizes
        self._shares = self._sizes / totals[strata]

    def on(
        self, products: CrossProducts, measured: Measured, shared: np.ndarray, signed: bool
    ) -> BlockDraws:
        """See `SampleNull`."""
        from ncd.stats.null_kernels import permuted_sums

        readings, sizes = measured.readings, self._sizes[:, None]
        sums = readings.sums(self._clusters, len(sizes)) * readings.scale
        means = (sums - self._levels @ measured.means) / sizes
        noise = measured.squares.sum(axis=0) - (sizes * means**2).sum(axis=0)
        noise = np.maximum(noise, 0) / max(sizes.sum() - len(sizes), 1)
        between = np.maximum((means**2 - noise / sizes).mean(axis=0), 0)
        spreads = np.sqrt(between + noise / sizes)
        values = means / np.where(spreads > 0, spreads, np.inf)

        members = self._by_stratum.sum(axis=1)[:, None]
        first, second = ((self._by_stratum @ values**k / members)[self._strata] for k in (1, 2))
        largest = np.abs(self._weights).max(axis=1)[:, None] * spreads.max(axis=0)
        bound = _bernstein(
            self._weights**2 @ (spreads**2 * second), largest * np.abs(values).max(axis=0)
        )
        bound += np.abs(self._weights @ (spreads * first))
        widening = self._widening(means, spreads) if signed else np.ones_like(bound)
        lanes = [_in_lanes(each, readings.flat.dtype) for each in (spreads, values)]

        def drawn(own: np.ndarray, draws: slice) -> np.ndarray:
            orders = self._orders[draws]
            out = np.empty((len(orders), len(own), TILE), readings.flat.dtype)
            permuted_sums(self._weights[own], *lanes, orders, out)
            return out[..., : means.shape[1]] * widening[own]

        return BlockDraws(bound * widening, drawn)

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
        return np.sqrt(np.clip(ratios, 1, constants.MOST_WIDENED**2))


class ToroidalShifts:
    """For a rare concept: what each cluster has of it moves to a random place in a random one.

    It keeps its shape there, since neighbouring samples are alike, and it keeps to its level. With
    a period, which is the number of positions of every item, it keeps its position too.
    """

    def __init__(
        self,
        products: CrossProducts,
        columns: np.ndarray,
        segments: np.ndarray,
        seeds: list[int],
        periods: np.ndarray,
    ) -> None:
        self.columns, self._seeds, self._periods = columns, seeds, periods
        starts, levels = np.append(0, np.cumsum(np.bincount(segments))), products.weighted.levels
        rows = np.argsort(levels, kind="stable")
        own = segments[rows]
        landings = np.column_stack([starts[own], np.diff(starts)[own], rows - starts[own]])
        ground = segments, levels, landings, np.append(0, np.cumsum(products.level_sizes))
        self._ground = tuple(each.astype(np.int32, copy=False) for each in ground)
        pieces = Totals.of(abs(products.weights[:, columns]), segments)
        self.clusters = np.bincount(pieces.columns)
        self.smallest_p = (np.maximum(periods, 1) / len(segments)) ** self.clusters
        self._squares = np.bincount(pieces.columns, pieces.sums**2)[:, None]
        self._largest = np.zeros((len(columns), 1))
        np.maximum.at(self._largest[:, 0], pieces.columns, pieces.sums)

    def on(
        self, products: CrossProducts, measured: Measured, shared: np.ndarray, signed: bool
    ) -> BlockDraws:
        """See `SampleNull`."""
        from ncd.stats.null_kernels import shifted_sums

        flat, marks, rows, scale = measured.readings
        origin = 0 if len(marks) else flat[: len(scale)] * scale
        expected = products.level_sums[self.columns] @ (measured.means - origin)
        variances = (measured.squares / products.level_sizes[:, None]).max(axis=0)
        periods = self._periods[:, None]
        # One position may hold all of a neuron's variance.
        variances = np.minimum(variances * np.maximum(periods, 1), measured.peaks**2)
        bound = _bernstein(self._squares * variances, self._largest * measured.peaks)
        starts, places, weights = arrays_of(products.weights)

        def drawn(own: np.ndarray, draws: slice) -> np.ndarray:
            out = np.zeros((len(own), draws.stop - draws.start, TILE), flat.dtype)
            for index, sums in zip(own, out, strict=True):
                entries = slice(*starts[self.columns[index] :][:2])
                concept = places[entries], weights[entries], self._ground, self._periods[index]
                shifted_sums(
                    flat, marks, rows, len(scale), *concept, self._seeds[index], draws.start, sums
                )
            return out[..., : len(scale)].swapaxes(0, 1) * scale - expected[own]

        return BlockDraws(bound + np.abs(shared[self.columns]) * (periods > 0), drawn)


class SignFlips:
    """For any other concept: the clusters form blocks, whose products get random signs.

    The part of the products that positions alone give keeps its sign. This is the sign-flip score
    test of Hemerik, Goeman and Finos (2020). `cells` are those of `CrossProducts.use_sign_blocks`.
    """

    def __init__(
        self,
        products: CrossProducts,
        columns: np.ndarray,
        cells: tuple[np.ndarray, ...],
        clusters: int,
        draws: int,
        random: np.random.Generator,
    ) -> None:
        blocks, levels, sizes = cells
        edges, count = products.edges, len(products.edges) - 1
        self.columns, self.smallest_p = columns, np.full(len(columns), 2.0 ** (1 - count))
        self.clusters, self._shares = np.full(len(columns), clusters), np.diff(edges) / edges[-1]
        self._slots = products.slots[columns, None] + np.arange(count)
        # The weights are not centred, as that would fill them in. Their means count once per cell.
        means = (products.level_sums[columns] @ products.by_level).tocoo()
        means.data /= products.level_sizes[levels[means.col]]
        places = means.row * count + blocks[means.col], means.col
        self._centring = sparse.csr_array((means.data, places), (self._slots.size, len(sizes)))
        # Where a level spans blocks, centring on its mean has taken this share of their variance.
        shares = products.by_level @ (sizes / products.level_sizes[levels]) ** 2
        spanning = products.level_sizes * (shares < 1)
        self._widening = (1 - min(spanning @ shares / max(spanning.sum(), 1), 1 / 2)) ** -0.5
        self._signs = random.choice([-self._widening, self._widening], (draws, count))

    def on(
        self, products: CrossProducts, measured: Measured, shared: np.ndarray, signed: bool
    ) -> BlockDraws:
        """See `SampleNull`."""
        shared, terms = shared[self.columns], measured.terms[self._slots]
        terms -= (self._centring @ measured.cells).reshape(terms.shape)
        terms -= shared[:, None] * self._shares[:, None]
        bound = np.minimum(np.abs(terms).sum(axis=1), _bernstein((terms**2).sum(axis=1), 0))

        def drawn(own: np.ndarray, draws: slice) -> np.ndarray:
            sums = (self._signs[draws] @ terms[own]).swapaxes(0, 1)
            # A lucky overlap is positive, and half of the signs would hide it.
            return shared[own] + (sums if signed else np.abs(sums))

        return BlockDraws(np.abs(shared) + bound * self._widening, drawn)


def permuted_values(
    values: np.ndarray,
    clusters: np.ndarray,
    items: np.ndarray,
    levels: np.ndarray,
    draws: int,
    random: np.random.Generator,
) -> np.ndarray:
    """`draw × sample`: each cluster has another's values, in their order, repeated if it is longer.

    Values keep to their level, and unknown ones stay where they are. No two draws are alike, and
    none is the real concept, so there may be fewer than were asked for.
    """
    known = np.flatnonzero(~np.isnan(values))
    if not len(known) or not np.ptp(values[known]):
        return np.zeros((0, len(values)))
    clusters, levels = clusters[known], levels[known]
    # A cluster's items are shuffled, or the order of the batches could line two clusters up.
    order = np.lexsort((random.permutation(items.max() + 1)[items[known]], clusters, levels))
    known, clusters, levels = known[order], clusters[order], levels[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(clusters) != 0) | (np.diff(levels) != 0)])
    sizes = np.diff(np.append(starts, len(known)))
    turns = np.arange(len(known)) - starts.repeat(sizes)
    drawn = np.tile(values.astype(np.float32), (draws + 1, 1))
    for own in drawn[1:]:
        # One order serves all levels, so that a cluster gets all its values from one other.
        ranks = random.permutation(int(clusters.max()) + 1)[clusters[starts]]
        donors = np.lexsort((ranks, levels[starts])).repeat(sizes)
        own[known] = values[known[starts[donors] + turns % sizes[donors]]]
    drawn = drawn[distinct(drawn)]
    return drawn[np.ptp(drawn[:, known], axis=1) > 0]


def distinct(rows: np.ndarray) -> np.ndarray:
    """The numbers of the rows, after the first, that differ from all before them."""
    firsts: dict[int, int] = {}
    for number, row in enumerate(rows):
        firsts.setdefault(hash(row.tobytes()), number)
    return np.array(list(firsts.values())[1:], int)


def share_of_repeats(values: np.ndarray, strata: np.ndarray) -> float:
    """The share of permutations within strata that give the same split again, or its opposite."""
    kinds, values = np.unique(values.astype(np.float32), return_inverse=True)
    cells, counts = np.unique(strata * len(kinds) + values, return_counts=True)
    sizes = np.bincount(strata)
    of_stratum = counts / sizes[cells // len(kinds)]
    balanced = len(kinds) == 2 and np.isin(of_stratum, (0.5, 1)).all()
    return min((1 + balanced) / arrangements(counts, sizes), 1)


def _bernstein(variance: np.ndarray, largest: np.ndarray | float) -> np.ndarray:
    """Bernstein's bound on a sum with that variance, whose terms are at most so large."""
    jump = largest * _SURE / 3
    return jump + np.sqrt(jump**2 + 2 * _SURE * variance)


def _in_lanes(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    lanes = np.zeros((len(values), TILE), dtype)
    lanes[:, : values.shape[1]] = values
    return lanes.ravel()
