"""`SampleDraws`: chooses the null that suits each annotation, and counts what its draws get."""

import zlib
from collections.abc import Iterator
from itertools import compress

import numpy as np
from scipy import sparse

from ncd.reduce.subsets import WeightedRows
from ncd.stats import constants
from ncd.stats.counts import Limits, NullCounts
from ncd.stats.detectors import runner_up_scores, top_scores
from ncd.stats.products import CrossProducts, Measured
from ncd.stats.sample_nulls import ClusterPermutations, SampleNull, SignFlips, ToroidalShifts
from ncd.stats.scores import SampleScore, Sums
from ncd.stats.scoring import SCORES_AT_ONCE
from ncd.stats.targets import Annotated, Totals, membership, variances

# The curve of chance against the threshold needs every block's draws, so it takes only these.
CURVE_DRAWS = 39


class PositionEffects:
    """What a neuron and a concept share only by favouring the same places in their items.

    In photographs of people, hair is near the top. A neuron that fires there overlaps it in any
    other photograph too, so random concepts must keep to their places. The rows lie in `segments`
    of one cluster and level each.

    Attributes:
        follows: Per concept, whether the position largely fixes it.
        kept: Per concept, whether its random versions keep their positions.
        period: The number of positions, if every item has them all in order. Else 0.
    """

    def __init__(
        self, products: CrossProducts, positions: np.ndarray, segments: np.ndarray
    ) -> None:
        self._index = index = np.unique(positions, return_inverse=True)[1].astype(np.int32)
        weights, sizes = products.weights, np.bincount(index)
        self.follows = self.kept = np.zeros(len(products.concepts), bool)
        self.period = 0
        if not 1 < len(sizes) <= len(index) / constants.FEWEST_PER_POSITION:
            return
        total = variances(weights, 0 * index)
        self.follows = variances(weights, index) <= (1 - constants.FIXED_BY_POSITION) * total
        self.kept = ~self.follows
        in_order = (index == np.arange(len(index)) % len(sizes)).all()
        self.period = len(sizes) * bool(in_order and not (np.bincount(segments) % len(sizes)).any())
        totals, levels = Totals.of(weights, index), products.weighted.levels
        means = totals.sums / sizes[totals.groups] * self.kept[totals.columns]
        self._means = sparse.csr_array((means, totals[:2]), shape=(len(self.kept), len(sizes)))
        self._levels = membership(index, len(sizes)) @ membership(levels, levels.max() + 1).T

    def shared(self, measured: Measured) -> np.ndarray:
        """`concept × unit`: the centred product to expect with another item's concept."""
        readings = measured.readings
        if not self.kept.any():
            return np.zeros((len(self.kept), len(readings.scale)))
        sums = readings.sums(self._index, self._levels.shape[0]) * readings.scale
        return np.asarray(self._means @ (sums - self._levels @ measured.means))


class SampleDraws:
    """Random versions of some concepts that are known on the same samples, and share clusters.

    Args:
        columns: The samples on which they are known, with the cluster and the position of each.

    Attributes:
        tested: By family, the columns that are tested: those with a score, unless their opposite
            takes their neurons.
    """

    def __init__(
        self,
        targets: Annotated,
        concepts: np.ndarray,
        columns: tuple[np.ndarray, np.ndarray, np.ndarray],
        score: SampleScore,
        *,
        itemsize: int,
        min_count: int,
        draws: int,
        seed: int,
    ) -> None:
        self._score, self._draws = score, draws
        samples, clusters, positions = columns
        clusters = np.unique(clusters, return_inverse=True)[1]
        levels = np.unique(targets.levels[samples], return_inverse=True)[1]
        count = int(clusters.max()) + 1
        blocks = (np.random.default_rng(seed).permutation(count) % constants.SIGN_BLOCKS)[clusters]
        order = np.lexsort((levels, clusters, blocks))
        samples, clusters, levels = np.array([samples, clusters, levels], np.int32)[:, order].copy()
        weighted = WeightedRows.once(samples, np.array([0, len(samples)]), levels)
        self.products = products = CrossProducts(targets, concepts, weighted, itemsize, min_count)
        opens = np.r_[False, (np.diff(clusters) != 0) | (np.diff(levels) != 0)]
        segments, scored = np.cumsum(opens, dtype=np.int32), products.scored[0]
        self.positions = PositionEffects(products, positions[order], segments)

        constant, values = _values_of_clusters(products.weights, clusters)
        rare = _are_rare(products.weights, ~constant, clusters, segments)
        self.nulls: list[SampleNull] = []
        if len(own := np.flatnonzero(scored & ~constant & ~rare)):
            cells = products.use_sign_blocks(own, np.append(0, np.cumsum(np.bincount(blocks))))
            random = np.random.default_rng([seed, 1])
            self.nulls.append(SignFlips(products, own, cells, count, draws, random))
        if len(own := np.flatnonzero(scored & constant)):
            random = np.random.default_rng([seed, 2])
            self.nulls.append(
                ClusterPermutations(products, own, clusters, values[own], draws, random)
            )
        if len(own := np.flatnonzero(scored & rare)):
            names = (f"{seed}/{targets.concepts[concept].name}" for concept in concepts[own])
            seeds = [zlib.crc32(name.encode()) for name in names]
            periods = self.positions.period * self.positions.kept[own]
            self.nulls.append(ToroidalShifts(products, own, segments, seeds, periods))

        tested = np.flatnonzero(scored & bool(draws))
        self._columns = np.setdiff1d(tested, products.mirrors[1]) if score.signed else tested
        families, self._starts = np.unique(
            targets.family_of[concepts[self._columns]], return_index=True
        )
        own_columns = np.split(self._columns, self._starts[1:])
        self.tested = dict(zip(families.tolist(), own_columns, strict=False))

    def counts_bytes(self, limits: np.ndarray) -> int:
        """About the memory that `count` fills."""
        curve = (CURVE_DRAWS + 1) * bool(limits["step"].any())
        sizes = map(len, self.tested.values())
        return sum(NullCounts.bytes_needed(self._draws + 1, size, curve) for size in sizes)

    def count(
        self,
        sums: Sums,
        measured: Measured,
        real: np.ndarray,
        limits: np.ndarray,
        out: dict[int, NullCounts],
    ) -> None:
        """Add a block's random draws to the counts of each family, given its `real` scores.

        Draws that cannot pass a family's `Limits` are not made.
        """
        if not self.tested:
            return
        products, shared = self.products, self.positions.shared(measured)
        drawings = [null.on(products, measured, shared, self._score.signed) for null in self.nulls]
        bound, (nulls, places) = np.zeros(real.shape), np.zeros((2, len(real)), int)
        for number, (null, drawing) in enumerate(zip(self.nulls, drawings, strict=True)):
            nulls[null.columns], places[null.columns] = number, range(len(null.columns))
            bound[null.columns] = drawing.bound

        def scores(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
            values *= (
                (1 + constants.DRAW_TIE) * products.scales[columns, None] * (sums.unit_squares > 0)
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                return self._score.of_sums(sums.of_concepts(columns)._replace(products=values))

        def drawn(columns: np.ndarray, draws: int) -> Iterator[tuple[slice, np.ndarray]]:
            step = max(1, SCORES_AT_ONCE // (len(columns) * real.shape[1]))
            for run in (slice(at, min(at + step, draws)) for at in range(0, draws, step)):
                values = np.empty((run.stop - run.start, len(columns), real.shape[1]))
                for number, drawing in enumerate(drawings):
                    if (own := nulls[columns] == number).any():
                        values[:, own] = drawing.products(places[columns[own]], run)
                yield run, values

        def counts_of(family: int) -> NullCounts:
            if family not in out:
                shape = self._draws + 1, len(self.tested[family])
                out[family] = NullCounts(shape, Limits(*limits[family]), CURVE_DRAWS + 1)
            return out[family]

        own_limits = limits[list(self.tested)]
        if own_limits["step"].any():
            runs = drawn(self._columns, min(self._draws, CURVE_DRAWS))
            sizes = (np.abs(scores(self._columns, values)) for _, values in runs)
            tops = np.vstack([np.maximum.reduceat(each, self._starts, axis=1) for each in sizes])
            for family, own in zip(self.tested, tops.swapaxes(0, 1).copy(), strict=True):
                counts_of(family).add_to_curve(1, own)
        highest = np.abs(scores(np.arange(len(real)), bound[None])[0]).max(axis=1)
        lowest = np.minimum(own_limits["threshold"], own_limits["baseline"])
        passing = np.maximum.reduceat(highest[self._columns], self._starts) > lowest
        for family, limit in compress(zip(self.tested, lowest, strict=True), passing):
            columns, best = self.tested[family], None
            live = columns[own := np.flatnonzero(highest[columns] > limit)]
            for run, values in drawn(live, self._draws):
                if np.abs(scores(live, np.abs(values).max(axis=0)[None])).max() > limit:
                    if best is None:
                        best = np.zeros((self._draws, real.shape[1]))
                        runner_up = runner_up_scores(real[columns])
                    values = scores(live, values)
                    best[run] = counts_of(family).add(run.start + 1, values, runner_up, own)
            if best is not None:
                counts_of(family).pool(top_scores(real[None, columns])[1][0], best)


def _values_of_clusters(
    weights: sparse.csc_array, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each concept is constant in each of few clusters, and its mean in each."""
    sizes, count = np.bincount(clusters), weights.shape[1]
    if len(sizes) > constants.MOST_PERMUTED:
        return np.zeros(count, bool), np.zeros((count, 0))
    totals, values = Totals.of(weights, clusters), np.zeros((count, len(sizes)))
    values[totals.columns, totals.groups] = means = totals.sums / sizes[totals.groups]
    varies = totals.squares - totals.sums * means > 1e-10 * totals.squares
    return np.bincount(totals.columns, varies, count) == 0, values


def _are_rare(
    weights: sparse.csc_array, tried: np.ndarray, clusters: np.ndarray, segments: np.ndarray
) -> np.ndarray:
    """Which of the `tried` concepts lie in few clusters, and in only one level of each."""
    entries, found = np.diff(weights.indptr), np.zeros(len(tried), bool)
    few = np.flatnonzero(tried & (entries <= constants.MOST_SHIFTED))
    touched, pieces = (
        np.bincount(Totals.of(weights[:, few], each).columns, minlength=len(few))
        for each in (clusters, segments)
    )
    # A concept in most clusters may go with a neuron one way in this one, and another way in that.
    rare = (2 * touched <= clusters.max() + 1) | (entries[few] <= constants.FEW_SAMPLES)
    found[few] = rare & (pieces == touched) & (pieces <= constants.MOST_PIECES)
    return found
