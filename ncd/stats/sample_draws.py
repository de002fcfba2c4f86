"""`SampleDraws`: chooses the null that suits each concept, and scores its draws on a block."""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ncd.reduce.block import with_slack
from ncd.reduce.plan import Needs
from ncd.reduce.readings import Readings
from ncd.stats import constants
from ncd.stats.detectors import runner_up_scores
from ncd.stats.fixed import FixedEffects, Grouping, indicators, joint, renumbered
from ncd.stats.sample_nulls import (
    BlockDraws,
    ClusterPermutations,
    Ground,
    NullFacts,
    Residuals,
    SampleNull,
    SignFlips,
    ToroidalShifts,
)
from ncd.stats.targets import Annotated, Totals, arrays_of
from ncd.store.sources import TILE

_DRAWN_AT_ONCE, _CONCEPTS_AT_ONCE = 500_000, 32
# What the fit leaves of a constant, or of levels' means, is rounding: far below this share.
_ROUNDING = 1e-19
_PERMUTED, _SHIFTED, _FLIPPED = range(3)


class Drawing(NamedTuple):
    """All nulls on one block. The arrays are `concept × unit`, as in `BlockDraws`.

    Attributes:
        drawn: Per null, what gives its draws. `nulls` and `places` say where each concept is.
    """

    real: np.ndarray
    products: np.ndarray
    variances: np.ndarray
    ratios: np.ndarray
    drawn: list[BlockDraws]
    nulls: np.ndarray
    places: np.ndarray

    def runs(self, columns: np.ndarray, draws: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of so many draws of some concepts, with their `draw × concept × unit` values."""
        step, used = max(1, _DRAWN_AT_ONCE // (len(columns) * TILE)), np.unique(self.nulls[columns])
        for run in (slice(at, min(at + step, draws)) for at in range(0, draws, step)):
            values = np.empty((run.stop - run.start, len(columns), self.real.shape[1]), np.float32)
            for null in used:
                own = self.nulls[columns] == null
                place = slice(None) if own.all() else own
                values[:, place] = self.drawn[null].drawn(self.places[columns[own]], run)
            yield run, values


class SampleDraws:
    """Random versions of some `concepts` that are tested on the same `Grouping`.

    Attributes:
        rows: The samples, sorted by cluster. `order` has their places among the grouping's.
        families: By family, its run of `concepts`.
        facts: Those of the nulls, with a value for each concept.
        are_flipped: Which concepts get random signs.
        squares: Each concept's sum of squares, once the fixed groups are taken out.
    """

    def __init__(
        self,
        targets: Annotated,
        concepts: np.ndarray,
        grouping: Grouping,
        positions: np.ndarray,
        draws: int,
        seed: int,
    ) -> None:
        clusters = grouping.clusters[grouping.unit]
        # The blocks are part of the statistic, so the seed does not choose them.
        ranks = np.random.default_rng(0).permutation(count := clusters.max() + 1)
        ranks = np.argsort(np.argsort(ranks % constants.SIGN_BLOCKS, kind="stable"))[clusters]
        self.order = order = np.argsort(ranks, kind="stable").astype(np.int32)
        grouping = grouping.of_rows(order)
        clusters, self.rows = ranks[order].astype(np.int32), grouping.samples.astype(np.int32)
        fixed = FixedEffects(len(order), grouping.fixed.values())
        self._ground = ground = Ground(fixed, clusters, renumbered(grouping.strata()))
        self.concepts, self.draws, self._edges = concepts, draws, ground.edges
        numbers, starts = np.unique(targets.family_of[concepts], return_index=True)
        runs = map(slice, starts.tolist(), [*starts[1:].tolist(), len(concepts)])
        self.families = dict(zip(numbers.tolist(), runs, strict=True))

        weights = targets.weights(concepts, self.rows, 4)
        self.squares = fixed.left(weights)
        self._kinds = kinds = _kinds(ground, weights)
        self._nulls: dict[int, SampleNull] = {}
        self._places, facts = np.zeros(len(kinds), int), np.zeros((5, len(kinds)))
        for kind in np.unique(kinds).tolist():
            own, random = np.flatnonzero(kinds == kind), np.random.default_rng([seed, kind])
            if kind == _PERMUTED:
                self._nulls[kind] = ClusterPermutations(
                    ground, weights[:, own], draws, random, grouping.unit == "label"
                )
            elif kind == _SHIFTED:
                names = (f"{seed}/{targets.concepts[each].name}" for each in concepts[own])
                seeds = [zlib.crc32(name.encode()) for name in names]
                period = _period(positions[self.rows], ground) * ("position" in grouping.fixed)
                self._nulls[kind] = ToroidalShifts(ground, weights[:, own], seeds, period)
            else:
                sizes = np.bincount(np.arange(count) % constants.SIGN_BLOCKS)
                edges = self._edges[np.append(0, np.cumsum(sizes))]
                self._nulls[kind] = SignFlips(ground, weights[:, own], edges, draws, random)
            self._places[own] = range(len(own))
            facts[:, own] = np.broadcast_arrays(*self._nulls[kind].facts, own)[:-1]
        self.facts = NullFacts(*facts)._replace(
            smallest_p=np.where(self.squares > 0, np.minimum(facts[0], 1), 1),
            inflation=facts[4] * grouping.inflation,
        )
        self.are_flipped = kinds == _FLIPPED
        others = list(grouping.clusters.values())[1:]
        self._crossing = [_Crossing(ground, each, weights, kinds == _SHIFTED) for each in others]

    def needs(self) -> Needs:
        """About the memory that it takes."""
        rows, terms = self._ground.fixed.design.shape
        dense = np.count_nonzero(self._kinds != _PERMUTED) * 4 * rows
        permuted, flipped = np.bincount(self._kinds, minlength=3)[[_PERMUTED, _FLIPPED]].tolist()
        per_cluster = 4 * TILE * (permuted + 16) * min(len(self._edges), constants.MOST_PERMUTED)
        per_cluster += 8 * TILE * flipped * constants.SIGN_BLOCKS
        return Needs(
            scratch=24 * TILE * terms + per_cluster + 40 * min(_DRAWN_AT_ONCE, self._drawn_size),
            scratch_per_unit=4 * rows * self._keeps_rows * (1 + 2 * bool(self._crossing)),
            work=40 * rows + 12 * self._ground.fixed.design.nnz + int(dense),
        )

    def on(self, readings: Readings) -> Drawing:
        """The real concepts on some readings of `rows`, and what gives their draws."""
        block = self._residuals(readings)
        drawn = [null.on(block) for null in self._nulls.values()]
        nulls = np.searchsorted(list(self._nulls), self._kinds)
        arrays = np.zeros((4, len(nulls), len(block.total)))
        for number, own in enumerate(drawn):
            arrays[:, nulls == number] = own[:4]
        arrays *= (block.total > 0) & (np.asarray(self.facts.smallest_p) < 1)[:, None]
        real, products, variances, ratios = arrays
        # A sparse neuron that varies more on one side is more active there, which is a finding.
        np.minimum(ratios, 1, out=ratios, where=block.is_sparse)
        for crossing in self._crossing:
            excess = crossing.excess(block.values, products, self.squares)
            ratios += excess / np.maximum(variances * (1 - real**2), 1e-300) * (variances > 0)
        return Drawing(real, products, variances, ratios, drawn, nulls, self._places)

    def portions(self) -> Iterator[np.ndarray]:
        """The columns of `concepts`, in runs of whole families."""
        starts = np.array([run.start for run in self.families.values()])
        cuts = starts[np.unique(starts // _CONCEPTS_AT_ONCE, return_index=True)[1]]
        return (np.arange(*bounds) for bounds in pairwise([*cuts, len(self.concepts)]))

    def odds(self, real: np.ndarray) -> np.ndarray:
        """`concept × unit`: the explained over the unexplained variance, with its sign."""
        odds = real * abs(real) / np.maximum(1 - real**2, 1e-6)
        return np.asarray(odds / np.asarray(self.facts.inflation)[:, None])

    def limits(self, drawing: Drawing, baseline: float, signed: bool) -> np.ndarray:
        """`concept × unit`: the correlation past which a draw counts.

        It competes for neurons with the other real concepts of its family, and not with their
        draws. Else a draw that resembles a stronger concept would get that one's neurons.
        """
        scores = normal_scores(self.odds(drawing.real), self.facts.freedom)
        scores, least = scores if signed else scores.clip(0), np.full(scores.shape, baseline)
        for run in self.families.values():
            if run.stop - run.start > 1:
                least[run] = np.maximum(runner_up_scores(scores[run]), baseline)
        squares = -np.expm1(-(least**2) / (np.asarray(self.facts.drawn_freedom)[:, None] - 0.5))
        return np.where(drawing.variances > 0, np.sqrt(squares), np.inf).astype(np.float32)

    @property
    def _drawn_size(self) -> int:
        return self.draws * len(self.concepts) * TILE

    @property
    def _keeps_rows(self) -> bool:
        return bool(self._crossing) or list(self._nulls) != [_PERMUTED]

    def _residuals(self, readings: Readings) -> Residuals:
        from ncd.reduce.kernels.sums import design_sums, residual_sums

        fixed, width = self._ground.fixed, len(readings.scale)
        rows, design = (*readings[:3], with_slack(readings.scale)), arrays_of(fixed.design)
        sums, fit = np.zeros((2, fixed.design.shape[1], TILE))
        design_sums(rows, width, design, sums.ravel())
        fit[:, :width] = fixed.coefficients(sums[:, :width])
        flat = np.empty((len(self.rows) * width + TILE) * self._keeps_rows, np.float32)
        by_cluster = np.zeros((2, (len(self._edges) - 1) * (_PERMUTED in self._nulls), TILE))
        between, total = totals = np.zeros((2, TILE))
        out = flat, by_cluster[0].ravel(), by_cluster[1].ravel(), between, total
        residual_sums(rows, width, design, fit.ravel(), self._edges, out)
        flat[-TILE:] = 0
        totals[:, :width] *= total[:width] > _ROUNDING * (sums * fit)[:, :width].sum(axis=0)
        is_sparse = readings.are_sparse(constants.SPARSE)
        (sums, squares), (between, total) = by_cluster[..., :width], totals[:, :width]
        return Residuals(flat, sums, squares, between, total, is_sparse)


class _Crossing:
    """Clusters that cross those that are moved, and so add to the variance of a product.

    This is the two-way estimate of Cameron, Gelbach and Miller (2011), with jackknife weights.
    """

    def __init__(
        self, ground: Ground, clusters: np.ndarray, weights: sparse.csc_array, are_rare: np.ndarray
    ) -> None:
        cells = joint([clusters, ground.clusters])
        self._rows = np.flatnonzero(np.bincount(clusters)[clusters] > np.bincount(cells)[cells])
        self._groups = [renumbered(each[self._rows]) for each in (clusters, cells)]
        self._weights = []
        for column, is_rare in enumerate(are_rare):
            own = weights[:, [column]].toarray()
            own = (own if is_rare else ground.fixed.residuals(own))[self._rows, 0]
            self._weights.append((np.flatnonzero(own), own[own != 0].astype(np.float32)))

    def excess(self, values: np.ndarray, products: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """`concept × unit`: what they add, given the `products` and the concepts' `squares`."""
        slopes = products / np.maximum(squares, 1e-300)[:, None]
        found = np.zeros(slopes.shape)
        for (places, weights), own, whole, out in zip(
            self._weights, slopes, squares, found, strict=True
        ):
            for sign, groups in zip((1, -1), self._groups, strict=True):
                entries = weights, (groups[places], self._rows[places])
                summing = sparse.csr_array(entries, (groups.max() + 1, len(values)))
                shares = summing.power(2).sum(axis=1)
                sums = summing @ values - shares[:, None] * own
                # The slope takes up much of a cluster that holds much of the concept.
                out += sign * np.maximum(1 - shares / max(whole, 1e-300), 0.25) ** -2 @ sums**2
        return found


def normal_scores(odds: np.ndarray, freedom: np.ndarray | float) -> np.ndarray:
    """The z that is as rare as each `concept × unit` correlation, by Wallace's approximation."""
    sizes = np.sqrt((np.asarray(freedom)[:, None] - 0.5) * np.log1p(abs(odds)))
    return np.asarray(np.copysign(sizes, odds))


def _kinds(ground: Ground, weights: sparse.csc_array) -> np.ndarray:
    """The null of each concept."""
    sizes, concepts = np.bincount(ground.clusters), weights.shape[1]
    pieces, entries = Totals.of(weights, ground.clusters), np.diff(weights.indptr)
    touched = np.bincount(pieces.columns, minlength=concepts)
    # A concept in most clusters may go with a neuron one way in this one, and another way in that.
    is_rare = (4 * touched <= len(sizes)) | (entries <= constants.FEW_SAMPLES)
    is_rare &= (touched <= constants.MOST_PIECES) & (entries <= constants.MOST_SHIFTED)
    kinds = np.where(is_rare & (entries > 0), _SHIFTED, _FLIPPED)
    if len(sizes) <= constants.MOST_PERMUTED:
        members = indicators(ground.clusters).tocsc()
        # What a fit alone spreads inside the clusters tells nothing new.
        for fixed in (ground.fixed, FixedEffects(sizes.sum(), [])):
            squares = fixed.left(weights)
            inner = squares - (1 / sizes) @ fixed.cross(members, weights) ** 2
            inner *= sizes.sum() / max(sizes.sum() - len(sizes), 1)
            kinds[(inner <= constants.MOSTLY_BETWEEN * squares) | (sizes.max() == 1)] = _PERMUTED
    return kinds


def _period(positions: np.ndarray, ground: Ground) -> int:
    """The number of positions, if every item has them all in order. Else 0."""
    count = len(distinct := np.unique(positions))
    in_order = (positions == np.resize(distinct, len(positions))).all()
    return count * bool(in_order and not (ground.edges % count).any())
