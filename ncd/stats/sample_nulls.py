"""Random concepts that move whole clusters, in the way that suits each concept.

Every null works on what the fixed groups leave of neurons and concepts. It gives the real concept
and each draw a correlation over the clusters, which depends on neither scale nor rarity.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ncd.stats import constants
from ncd.stats.fixed import FixedEffects, indicators, joint
from ncd.stats.significance import arrangements
from ncd.stats.targets import Totals, arrays_of
from ncd.store.sources import TILE

# Draws that are on the normal scale already count as correlations of so many values.
_ENDLESS = 1e8
# So many further draws show how far shifted pieces spread.
_PILOT = 32
_VALUES_AT_ONCE = 2**21
# A fit that keeps this share of a concept's blocks needs no closer look.
_MOSTLY_KEPT = 0.95


class Residuals(NamedTuple):
    """What the fixed groups leave of a block, whose rows are sorted by cluster.

    Attributes:
        flat: All rows in single precision, with slack, if a null needs them.
        sums: `cluster × unit`, if a null needs them. Likewise their `squares`.
        between: Per unit, the part of its `total` sum of squares that lies between the clusters.
        is_sparse: Per unit, whether it is mostly silent.
    """

    flat: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    between: np.ndarray
    total: np.ndarray
    is_sparse: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """`row × unit`."""
        return self.flat[:-TILE].reshape(-1, len(self.total))


class Ground(NamedTuple):
    """The rows that the nulls move, sorted by cluster.

    Attributes:
        clusters: Each row's cluster, in rising order.
        strata: Each row's cell of the fixed groups that hold whole clusters.
    """

    fixed: FixedEffects
    clusters: np.ndarray
    strata: np.ndarray

    @property
    def edges(self) -> np.ndarray:
        """The bounds of the clusters' rows."""
        return np.append(0, np.cumsum(np.bincount(self.clusters)))

    def parts(self, weights: sparse.csc_array) -> np.ndarray:
        """`2 × concept`: the weights of a neuron's `between` and of the rest of its squares in the
        variance of a product, if all clusters varied alike."""
        totals, sizes = Totals.of(weights, self.clusters), np.bincount(self.clusters)
        between, whole = (
            np.bincount(totals.columns, each, weights.shape[1])
            for each in (totals.sums**2 / sizes[totals.groups], totals.squares)
        )
        inner = max(len(self.clusters) - len(sizes), 1)
        return np.array([between / len(sizes), np.maximum(whole - between, 0) / inner])


class BlockDraws(NamedTuple):
    """A null on one block. The arrays are `concept × unit`.

    Attributes:
        real: The real concepts' correlations.
        products: Their sums of products, as far as the draws move them.
        variances: The variance of such a sum among the draws.
        ratios: The variance that the concept's own clusters show, as a multiple of that.
        drawn: Given some of the concepts and draws, their `draw × concept × unit` correlations.
    """

    real: np.ndarray
    products: np.ndarray
    variances: np.ndarray
    ratios: np.ndarray
    drawn: Callable[[np.ndarray, slice], np.ndarray]


class NullFacts(NamedTuple):
    """What a null knows of each of its concepts before it sees a neuron.

    Attributes:
        smallest_p: The share of all possible draws that are the real concept again.
        carriers: The number of clusters that it rests on, in effect.
        freedom: The degrees of freedom of its real correlations, and `drawn_freedom` of the others.
        inflation: The variance of a real product, as a multiple of that among the draws.
    """

    smallest_p: np.ndarray | float
    carriers: np.ndarray | float
    freedom: np.ndarray | float
    drawn_freedom: np.ndarray | float
    inflation: np.ndarray | float = 1


class SampleNull(Protocol):
    """Random versions of some concepts, which are given as their `row × concept` weights."""

    facts: NullFacts

    def on(self, block: Residuals) -> BlockDraws:
        """Prepare for one block."""


class ClusterPermutations:
    """For a concept that hardly varies inside clusters: a studentised permutation of their means.

    A small or noisy cluster's mean counts for less, by DerSimonian and Laird's weights. The means
    are permuted once they have the same spread and are rotated as by Huh and Jhun (2001), so a
    concept may go with the clusters' sizes.

    If the clusters `are_classes`, any split of them is taken to be as likely, and so as uneven.
    Only their sampling noise can then make one side vary more than the draws do.
    """

    def __init__(
        self,
        ground: Ground,
        weights: sparse.csc_array,
        draws: int,
        random: np.random.Generator,
        are_classes: bool,
    ) -> None:
        self._are_classes = are_classes
        members, self._sizes = indicators(ground.clusters).tocsc(), np.bincount(ground.clusters)
        sizes, strata = self._sizes[:, None], ground.strata[ground.edges[:-1]]
        self._strata, self._by_stratum = strata, indicators(strata).T.tocsr()
        self._means = (ground.fixed.cross(members, weights) / sizes).T
        self._orders = np.tile(np.arange(len(sizes), dtype=np.int16), (draws, 1))
        for own in (np.flatnonzero(strata == stratum) for stratum in range(strata.max() + 1)):
            self._orders[:, own] = random.permuted(self._orders[:, own], axis=1)
        # Covariates and crossed groups leave the real means fewer dimensions than permuted ones.
        room = ground.fixed.cross(members, members) / np.sqrt(sizes * sizes.T)
        dimensions = room.trace() ** 2 / max((room**2).sum(), constants.NOTHING_LEFT)
        # A few stray labels do not make another split.
        splits = (members.T @ weights).toarray() / sizes
        is_binary = (weights != weights.sign()).sum(axis=0) == 0
        splits = np.where(is_binary, splits.round(), splits).T
        smallest_p = np.array([share_of_repeats(own, strata) for own in splits])
        smallest_p[:] = smallest_p if dimensions >= 2 else 1
        carriers = _effective(self._means**2)
        freedom = np.maximum([dimensions - 1, len(sizes) - strata.max() - 2], 1)
        self.facts = NullFacts(smallest_p, carriers, *freedom)

    def on(self, block: Residuals) -> BlockDraws:
        """See `SampleNull`."""
        from ncd.stats.null_kernels import permuted_sums

        sizes, count = self._sizes[:, None], len(self._sizes)
        means, (noise, variances) = block.sums / sizes, self._variances(block)
        precisions = 1 / np.where(variances > 0, variances, np.inf)
        totals = np.maximum(self._by_stratum @ precisions, 1e-300)
        shares = precisions / totals[self._strata]

        def standardised(own: np.ndarray) -> np.ndarray:
            own = (own - (self._by_stratum @ (shares * own))[self._strata]) * np.sqrt(precisions)
            return np.asarray(own / _positive(np.linalg.norm(own, axis=0)))

        def centred(own: np.ndarray) -> np.ndarray:
            # Permutations keep the plain mean, so turn the weighted mean's direction into that.
            turned = np.sqrt(shares) + even
            lengths = self._by_stratum @ (even * turned)
            return np.asarray(
                own - turned * (self._by_stratum @ (even * own) / lengths)[self._strata]
            )

        values, even = standardised(means), np.bincount(self._strata)[self._strata, None] ** -0.5
        real, ratios = np.zeros((2, len(self._means), means.shape[1]))
        lanes = np.zeros((len(real) + 1, count, TILE), np.float32)
        lanes[-1, :, : means.shape[1]] = centred(values)
        for index, concept in enumerate(self._means):
            lanes[index, :, : means.shape[1]] = centred(own := standardised(concept[:, None]))
            real[index] = (own * values).sum(axis=0)
            # The robust (HC2) variance over the pooled one.
            errors, free = (values - real[index] * own) ** 2, 1 - shares - own**2
            robust = (own**2 * errors / np.where(free > 1e-6, free, np.inf)).sum(axis=0)
            ratios[index] = robust * self.facts.drawn_freedom / _positive(errors.sum(axis=0))
            if self._are_classes:
                sampled = constants.NOISE_MARGIN * (own**2 * noise * precisions).sum(axis=0)
                ratios[index] = ratios[index] ** sampled.clip(constants.TIE, 1)

        def drawn(own: np.ndarray, draws: slice) -> np.ndarray:
            orders = self._orders[draws]
            out = np.empty((len(orders), len(own), TILE), np.float32)
            permuted_sums(lanes[own].reshape(len(own), -1), lanes[-1].ravel(), orders, out)
            return out[..., : means.shape[1]]

        spread = (means**2 * precisions).sum(axis=0) / (self.facts.drawn_freedom + 1)
        products, weights = self._means @ block.sums, self._means * self._sizes
        # A sparse neuron's plain product hangs on a few active clusters, and varies more.
        slopes = products / _positive((self._means * weights).sum(axis=1))[:, None]
        shown = weights**2 @ means**2 - 2 * slopes * (weights**2 * self._means @ means)
        shown += slopes**2 * (weights**2 * self._means**2).sum(axis=1)[:, None]
        shown /= np.where(block.is_sparse, 1, ratios.clip(1, constants.MOST_WIDENED))
        pooled = np.maximum(weights**2 @ variances * spread, shown)
        return BlockDraws(real, products, pooled, ratios, drawn)

    def _variances(self, block: Residuals) -> tuple[np.ndarray, np.ndarray]:
        """`cluster × unit`: each mean's variance from within its cluster, and that in all."""
        sizes, prior = self._sizes[:, None], constants.PRIOR_FREEDOM
        means = block.sums / sizes
        inner = np.maximum(block.squares - block.sums * means, 0) * (sizes > 1)
        pooled = inner.sum(axis=0) / max(sizes.sum() - len(sizes), 1)
        noise = np.maximum((inner + prior * pooled) / (sizes - 1 + prior), pooled) / sizes
        noise += constants.NOTHING_LEFT * block.total / sizes.sum() + 1e-150
        total = (1 / noise).sum(axis=0)
        scatter = ((means - (means / noise).sum(axis=0) / total) ** 2 / noise).sum(axis=0)
        reach = total - (1 / noise**2).sum(axis=0) / total
        return noise, noise + np.maximum(scatter - len(sizes) + 1, 0) / _positive(reach)


class ToroidalShifts:
    """For a rare concept: what each cluster has of it moves to a random place in a random one.

    It keeps its shape there, since neighbouring samples are alike, and it keeps to its stratum.
    With a `period`, which is the number of positions of every item, it keeps its position too.
    """

    def __init__(
        self, ground: Ground, weights: sparse.csc_array, seeds: list[int], period: int
    ) -> None:
        self._weights, self._seeds, self._period = weights, seeds, period
        clusters, strata = ground.clusters, ground.strata
        sizes = np.bincount(strata)
        arrays = clusters, strata, ground.edges, np.argsort(strata, kind="stable")
        self._ground = tuple(a.astype(np.int32) for a in (*arrays, np.append(0, sizes.cumsum())))
        pieces, self._parts = Totals.of(weights, clusters), ground.parts(weights)
        self._pieces, room = pieces, sizes[strata[ground.edges[pieces.groups]]]
        self._are_wide = np.bincount(pieces.columns, pieces.counts > 1) > 0
        # The weights are not centred, as that would fill them in. Pieces land independently, and
        # so their sum varies more than the real one, which the fixed groups constrain.
        apart = np.bincount(pieces.columns, pieces.squares - pieces.sums**2 / room)
        self._kept = np.minimum(ground.fixed.left(weights) / _positive(apart), 1)
        smallest_p = np.exp(np.bincount(pieces.columns, np.log(max(period, 1) / room)))
        self.facts = NullFacts(smallest_p, np.bincount(pieces.columns), _ENDLESS, _ENDLESS)
        columns = np.arange(weights.shape[1]).repeat(np.diff(weights.indptr))
        opens = np.diff(joint([columns, clusters[weights.indices]]), prepend=-1) != 0
        parts = weights.data, weights.indices, np.append(np.flatnonzero(opens), len(opens))
        self._by_piece = sparse.csr_array(parts, (opens.sum(), len(clusters)))

    def on(self, block: Residuals) -> BlockDraws:
        """See `SampleNull`."""
        from ncd.stats.null_kernels import shifted_sums

        (starts, places, weights), width = arrays_of(self._weights), len(block.total)

        def shifted(own: np.ndarray, draws: slice) -> np.ndarray:
            out = np.zeros((len(own), draws.stop - draws.start, TILE), np.float32)
            for index, sums in zip(own, out, strict=True):
                entries = slice(*starts[index : index + 2])
                concept = places[entries], weights[entries], self._ground, self._period
                shifted_sums(block.flat, width, *concept, self._seeds[index], draws.start, sums)
            return out[..., :width].swapaxes(0, 1)

        variances = _pooled(self._parts, block)
        for own in np.flatnonzero(self._are_wide).tolist():
            pilot = shifted(np.array([own]), slice(-_PILOT, 0))[:, 0]
            variances[own] = np.maximum(variances[own], (pilot**2).mean(axis=0))
        by_concept, terms = indicators(self._pieces.columns).T, self._by_piece @ block.values
        products = by_concept @ terms
        shares = self._pieces.squares / (by_concept @ self._pieces.squares)[self._pieces.columns]
        errors = terms - shares[:, None] * products[self._pieces.columns]
        robust = by_concept @ (errors**2 / _positive(1 - shares - 1e-9)[:, None])
        scale = 1 / _positive(np.sqrt(variances * _ENDLESS))
        real = products * scale / _positive(np.sqrt(self._kept))[:, None]
        return BlockDraws(
            real,
            products,
            variances * self._kept[:, None],
            robust / _positive(variances),
            lambda own, draws: shifted(own, draws) * scale[own].astype(np.float32),
        )


class SignFlips:
    """For any other concept: the clusters form blocks, whose products get random signs.

    This is the sign-flip score test of Hemerik, Goeman and Finos (2020). `edges` bound the blocks.
    """

    def __init__(
        self,
        ground: Ground,
        weights: sparse.csc_array,
        edges: np.ndarray,
        draws: int,
        random: np.random.Generator,
    ) -> None:
        (rows, concepts), count, fixed = weights.shape, len(edges) - 1, ground.fixed
        self._edges, self._weights = edges, np.empty((concepts, rows), np.float32)
        self._signs = random.choice(np.array([-1, 1], np.float32), (draws, count))
        blocks = np.arange(count).repeat(np.diff(edges))
        by_block, by_cluster = indicators(blocks).T, indicators(ground.clusters).T
        squares, (kept, between) = np.empty((concepts, count)), np.empty((2, concepts))
        sizes = np.bincount(ground.clusters)
        step = max(1, _VALUES_AT_ONCE // (rows + count * fixed.terms.shape[1]))
        for run in (slice(first, first + step) for first in range(0, concepts, step)):
            own = fixed.residuals(weights[:, run].toarray().astype(float))
            self._weights[run], squares[run] = own.T, (by_block @ own**2).T
            kept[run] = fixed.left_in_blocks(own, edges)
            between[run] = (1 / sizes) @ (by_cluster @ own) ** 2
        whole = squares.sum(axis=1)
        inner = np.maximum(whole - between, 0) / max(rows - len(sizes), 1)
        self._parts = np.array([between / len(sizes), inner])
        # What the fit takes from a block goes to the others, and makes their products alike.
        kept /= _positive(whole)
        # It takes more where the neurons' noise is the blocks' own, and not their rows'.
        for concept in np.flatnonzero((kept < _MOSTLY_KEPT) & (sizes.max() > 1)):
            split = sparse.csc_array((self._weights[concept], np.arange(rows), edges))
            shares = fixed.cross(by_block.T.tocsc(), split)
            whole_blocks = (shares**2).sum() / _positive((shares.sum(axis=1) ** 2).sum())
            kept[concept] = min(kept[concept], whole_blocks or 1)
        self._count = np.maximum(_effective(np.sqrt(squares)), 2)
        smallest_p = 2.0 ** (1 - (squares > constants.NOTHING_LEFT * whole[:, None]).sum(axis=1))
        freedom = self._count - 1
        self.facts = NullFacts(
            smallest_p, _effective(squares), freedom, freedom, 1 / np.maximum(kept, 0.1)
        )

    def on(self, block: Residuals) -> BlockDraws:
        """See `SampleNull`."""
        values, runs = block.values, map(slice, self._edges[:-1], self._edges[1:])
        terms = np.stack([self._weights[:, run] @ values[run] for run in runs], axis=1)
        products = terms.sum(axis=1, dtype=float)
        # A sparse neuron that happens to miss a small side has terms that are all alike and tiny.
        variances = np.maximum((terms**2).sum(axis=1, dtype=float), _pooled(self._parts, block))
        scale = 1 / _positive(np.sqrt(variances * self._count[:, None]))
        terms *= scale[:, None]

        def drawn(own: np.ndarray, draws: slice) -> np.ndarray:
            flat = self._signs[draws] @ terms[own].swapaxes(0, 1).reshape(terms.shape[1], -1)
            return np.asarray(flat.reshape(len(flat), len(own), -1))

        return BlockDraws(products * scale, products, variances, np.ones_like(scale), drawn)


def _pooled(parts: np.ndarray, block: Residuals) -> np.ndarray:
    """`concept × unit`: the variance of the products, given the concepts' `Ground.parts`."""
    return np.asarray(parts.T @ [block.between, np.maximum(block.total - block.between, 0)])


def _effective(sizes: np.ndarray) -> np.ndarray:
    """Per row, how many equal terms would be as even as these (Satterthwaite's count)."""
    return np.asarray(sizes.sum(axis=1) ** 2 / _positive((sizes**2).sum(axis=1)))


def _positive(values: np.ndarray) -> np.ndarray:
    """What to divide by, so that the quotient is 0 where there is nothing to divide."""
    return np.where(values > 0, values, np.inf)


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
