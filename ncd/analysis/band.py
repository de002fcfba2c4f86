"""The band of Dice and ANPS that undamaged stand-ins for a group get.

A real group is independent of the reference, and the detectors were chosen for scoring high in
the reference. To mimic both facts, each draw holds whole clusters of the reference out, takes the
stand-ins from those, and chooses the detectors again on the remainder.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ncd.analysis.clusters import groups_of
from ncd.analysis.group_overlap import MAIN, GroupOverlap
from ncd.analysis.scorer import Piece
from ncd.analysis.study import Study
from ncd.core import budget
from ncd.core.errors import listing
from ncd.core.progress import progress_bar
from ncd.core.threads import in_threads
from ncd.reduce.subsets import Picks, Weights, stretches
from ncd.stats import constants
from ncd.stats.constants import FEWEST_STAND_INS
from ncd.stats.design import Cells
from ncd.stats.overlap import Overlap
from ncd.stats.scoring import SubsetStatistics
from ncd.stats.significance import healthy_range
from ncd.store.activations import Activations

Measures = dict[str, np.ndarray]
# The two sizes that a group has in each class.
_SAMPLES, _ITEMS = 0, 1


class _Draw(NamedTuple):
    """The `stand_ins` from the clusters that the `remainder` lacks, and their `sizes`."""

    remainder: Weights
    stand_ins: Picks
    sizes: np.ndarray


class HealthyBand:
    """Stand-ins for the `groups` of `acts`, from the activations of a `study`.

    Attributes:
        column: What the clusters of the reference are, of which stand-ins are made.
        draws: How many are made.
        reasons: Why some values have no band, once it has `run`.
    """

    def __init__(
        self,
        study: Study,
        acts: Activations,
        groups: Sequence[Picks],
        column: str,
        draws: int,
        seed: int,
    ) -> None:
        self._study, self._acts, self._groups = study, acts, groups
        self._random = np.random.default_rng(seed)
        self.column = column
        self._clusters = groups_of(study.acts, self.column, argument="stand_ins")[0]
        self.draws, self.reasons = draws, set[str]()
        # By dimension, the layers, families or concepts where too few stand-ins gave a value.
        self._too_few: dict[str, dict[str, None]] = defaultdict(dict)

    def run(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """The band, as the variables that `compare` gives."""
        count, theirs = int(self._clusters.max()) + 1, np.zeros(len(self._acts), int)
        if self.column in ("item", *self._acts.groups):
            theirs = groups_of(self._acts, self.column, argument="stand_ins")[0]
        if count < FEWEST_STAND_INS:
            self.reasons.add(
                f"There is no healthy band: it needs at least {FEWEST_STAND_INS} of "
                f"{self.column!r} in the reference, which has {count}. If their samples do not "
                "differ systematically, `stand_ins` can name a finer unit, such as 'item'."
            )
            empty = GroupOverlap(self._study, len(self._groups)).measures()
            bands = {name: np.full((3, *empty[name].shape), np.nan) for name in MAIN}
        elif self._are_single(theirs):
            self.draws = min(self.draws, count)
            bands = self._one_cluster_each(count)
        else:
            bands = self._several_clusters_each(theirs)
        if places := [f"{listing(at, 4)} (by {dim})" for dim, at in self._too_few.items() if at]:
            self.reasons.add(
                f"Some values for {' and '.join(places)} have no healthy band, as fewer than "
                f"{FEWEST_STAND_INS} stand-ins (parts of the reference that are scored as if they "
                "were a group) had the classes and detectors that those values need."
            )
        return {
            f"{name}_healthy{suffix}": (MAIN[name], values)
            for name, band in bands.items()
            for suffix, values in zip(("", "_low", "_high"), band, strict=True)
        }

    def _are_single(self, clusters: np.ndarray) -> bool:
        return all(len(np.unique(clusters[group.queue])) <= 1 for group in self._groups)

    def _one_cluster_each(self, count: int) -> Measures:
        """For groups that are one cluster, or are not known to be more: hold each out in turn."""
        items, their_items = (groups_of(each, "item")[0] for each in (self._study.acts, self._acts))
        sizes, size_of = np.unique(self._sizes(their_items), axis=0, return_inverse=True)
        held_out = (np.arange(count) == k for k in self._random.permutation(count)[: self.draws])
        drawn = (self._draw(each, items, sizes, in_order=True) for each in held_out)
        bands = self._bands(drawn, sizes[:, _SAMPLES], self._study.min_count)
        return {name: band[:, size_of.ravel()] for name, band in bands.items()}

    def _several_clusters_each(self, their_clusters: np.ndarray) -> Measures:
        """Hold a random share of the clusters out, as large as a group needs, up to a half."""
        sizes, size_of = np.unique(self._sizes(their_clusters), axis=0, return_inverse=True)
        available = np.maximum(self._study.found.profile["counts"].values, 1)
        # A stand-in shares the reference's own luck, which a real group does not. At this size, it
        # differs from the reference by as much as the group would.
        smaller = np.ceil(sizes / (1 + 2 * sizes[:, [_SAMPLES]] / available)).astype(int)
        needed, shares = (smaller[:, _SAMPLES] / available).max(axis=1), constants.HELD_OUT_SHARES
        tiers = np.minimum(np.searchsorted(shares, needed), len(shares) - 1)
        found = []
        for tier in np.unique(tiers):
            held_out = self._held_out(shares[tier])
            drawn = (self._draw(each, self._clusters, smaller[tiers == tier]) for each in held_out)
            found.append(self._bands(drawn, sizes[tiers == tier, _SAMPLES], 1))
        # The bands come tier by tier, and go back to the order of the groups.
        place = np.argsort(np.argsort(tiers, kind="stable"))[size_of.ravel()]
        return {name: np.hstack([each[name] for each in found])[:, place] for name in MAIN}

    def _sizes(self, items: np.ndarray) -> np.ndarray:
        """`group × (samples, items) × class`, in the classes that each is scored on."""
        classes = np.arange(len(self._study.scorer.usable))
        sizes = np.zeros((len(self._groups), 2, len(classes)), int)
        for size, (samples, (counts,)) in zip(sizes, self._groups, strict=True):
            if len(samples):
                cells = Cells.of(classes.repeat(counts), items[samples])
                size[:] = counts, np.bincount(cells.labels, minlength=len(classes))
        return sizes * ((sizes[:, [_SAMPLES]] >= self._study.min_count) & self._study.scorer.usable)

    def _held_out(self, share: float) -> Iterator[np.ndarray]:
        """Masks of a random share of the clusters, spread evenly over the classes."""
        class_of = np.zeros(count := self._clusters.max() + 1, np.int16)
        class_of[self._clusters] = self._study.scorer.codes
        for _ in range(self.draws):
            order, mask = self._random.permutation(count), np.zeros(count, bool)
            order = order[np.argsort(class_of[order], kind="stable")]
            mask[order] = (np.arange(count) * share + self._random.random()) % 1 < share
            yield mask

    def _draw(
        self, held_out: np.ndarray, items: np.ndarray, wanted: np.ndarray, in_order: bool = False
    ) -> _Draw:
        """Stand-ins from the `held_out` clusters, with at most the `wanted` sizes (see `_sizes`).

        `items` are taken whole. For groups of several clusters, the clusters serve as those. One
        speaker's items are taken `in_order`, from a random one on, as a shorter recording would be.
        """
        # Queue the samples of each class, item after item.
        samples = np.flatnonzero(held_out[self._clusters])
        names, items = np.unique(items[samples], return_inverse=True)
        cells, count = Cells.of(self._study.scorer.codes[samples], items), len(names)
        rotated = (np.arange(count) + self._random.integers(count)) % count
        order, _ = cells.by_class(rotated if in_order else self._random.permutation(count))
        queue = samples[cells.samples[stretches(cells.starts[order], cells.sizes[order])]]

        # Each stand-in takes no more items of a class than its group has, and no more samples.
        available = np.bincount(cells.labels, minlength=wanted.shape[2])
        ends, firsts = np.append(0, np.cumsum(cells.sizes[order])), np.cumsum(available) - available
        counts = ends[firsts + np.minimum(wanted[:, _ITEMS], available)] - ends[firsts]
        counts = np.minimum(counts, wanted[:, _SAMPLES])
        sizes = counts.sum(axis=1)
        # A class that the remainder lacks cannot be compared.
        counts *= ends[firsts + available] - ends[firsts] < self._study.reference.arrays["counts"]
        queue = queue[stretches(ends[firsts], counts.max(axis=0))].astype(np.int32)
        remainder = Weights(self._clusters, (~held_out).view(np.uint8))
        return _Draw(remainder, Picks(queue, counts), sizes)

    def _bands(self, drawn: Iterable[_Draw], counts: np.ndarray, least: int) -> Measures:
        """Each measure's median, low and high over the draws, for groups with these class `counts`.

        A stand-in is scored on the classes of which it has at `least` so many samples.
        """
        study, measured = self._study, list[Measures]()
        mean_sizes = np.zeros(len(counts))
        with_whole = Overlap.zeros((len(study.found.layers),), study.rule.families)

        def load(draw: _Draw) -> float:
            size = draw.remainder.times.nbytes + sum(array.nbytes for array in draw.stand_ins)
            return study.scorer.load(draw.remainder) + 4 * size / budget.budget()

        with progress_bar("Drawing healthy stand-ins", self.draws, "draws") as bar:
            for batch in budget.batched(drawn, load):
                for measures in self._measured(batch, least, with_whole):
                    measured.append({name: measures[name] for name in (*MAIN, "dice_chance")})
                    bar.update(1)
                mean_sizes += sum(draw.sizes for draw in batch) / self.draws
        count = int(self._clusters.max()) + 1
        bands = {k: healthy_range(np.array([a[k] for a in measured]), count) for k in measured[0]}
        remainders = with_whole.measures(study.rule.families, 1)
        for name, (_, dim, *_) in MAIN.items():
            known = np.isfinite([each[name] for each in measured]).sum(axis=0)
            if dim == "layer":  # where the reference has no detectors, no band is missed
                known *= remainders["reference_detectors"] > 0
            few = ((known > 0) & (known < FEWEST_STAND_INS)).any(axis=0)
            places = study.found.evidence[dim].values[few.reshape(len(few), -1).any(axis=1)]
            self._too_few[dim] |= dict.fromkeys(places)
        self._allow_for_noise(bands, remainders, counts.sum(axis=1) > 2 * mean_sizes)
        return {name: bands[name] for name in MAIN}

    def _measured(self, batch: list[_Draw], least: int, with_whole: Overlap) -> Iterator[Measures]:
        """Each draw's stand-ins beside its remainder, whose overlap `with_whole` is added up."""
        scorer = self._study.scorer
        # A remainder is scored again without the classes that its stand-ins lack.
        any_classes = any((each.stand_ins.counts[:, scorer.usable] < least).any() for each in batch)
        held = sum(a.nbytes for each in batch for a in (each.remainder.times, *each.stand_ins))
        for some in budget.batched(batch, lambda each: scorer.load(each.remainder, any_classes)):
            yield from self._in_one_pass(some, least, with_whole, held, any_classes)

    def _in_one_pass(
        self, batch: list[_Draw], least: int, with_whole: Overlap, held: int, any_classes: bool
    ) -> Iterator[Measures]:
        study, scorer, size = self._study, self._study.scorer, len(batch[0].sizes)
        load = min(len(batch) * scorer.load(batch[0].remainder, any_classes), 1)
        room = int(load * budget.budget() / 4)  # for the remainders' statistics
        pieces = scorer.rescore([each.remainder for each in batch], 1, held + room, any_classes)
        remainders = _joined(study.watched("Scoring the remainders", pieces, len(batch)), study)
        held += sum(array.nbytes for array in remainders.arrays.values())

        def add(piece: Piece, overlaps: dict[int, GroupOverlap], draw: int) -> Overlap:
            first = (draw - min(overlaps)) * size
            stand_ins = piece.some(slice(first, first + size))
            chosen = overlaps[draw].add(stand_ins, remainders.some(slice(draw, draw + 1)))
            return Overlap.of(chosen, study.detectors.of_neurons(piece.neurons))

        for draws in budget.batched(range(len(batch)), lambda k: scorer.load(batch[k].stand_ins)):
            overlaps = {draw: GroupOverlap(study, size) for draw in draws}
            for piece in scorer.rescore([batch[draw].stand_ins for draw in draws], least, held):
                for overlap in in_threads(partial(add, piece, overlaps), draws):
                    with_whole.add(piece.layer, overlap)
            yield from (overlap.measures() for overlap in overlaps.values())

    def _allow_for_noise(self, bands: Measures, remainders: Measures, larger: np.ndarray) -> None:
        """Lower the bands of Dice, or withhold them, as far as noise makes the detectors.

        Stand-ins share the luck that lifted the reference's neurons over the threshold, and the
        smaller remainder has more such neurons. `remainders` has their overlap with the whole,
        and `larger` marks the groups that are far larger than their stand-ins.
        """
        real = remainders["reference_detectors"]
        inflation = np.maximum(remainders["detectors"] / np.maximum(real, 1), 1)
        dice, chance = bands["dice"][0], bands["dice_chance"][0]
        at_chance = (dice < 1 / 2) & (dice - chance < constants.BEYOND_CHANCE * (1 - chance))
        is_noisy = larger[:, None, None] & (inflation > constants.NOISE_MADE)
        unknown = (at_chance | is_noisy) & (real > 0)
        for name in ("dice", "concept_dice"):
            bands[name][1] *= np.nan_to_num(remainders[name]) / inflation
            bands[name][:, unknown] = np.nan
        if unknown.any():
            self.reasons.add(
                "Some groups have no healthy band for Dice, as sampling noise makes many of the "
                "detectors. Raise the threshold, use `fdr`, or record more data."
            )


def _joined(pieces: Iterable[Piece], study: Study) -> SubsetStatistics:
    """The statistics of all neurons, from their pieces."""
    whole, size = None, study.found.profile.sizes["neuron"]
    for _, neurons, some in pieces:
        if whole is None:
            per_neuron = {name: each for name, each in some.arrays.items() if name != "counts"}
            budget.require(
                size * sum(a[:, 0].nbytes for a in per_neuron.values()),
                "A healthy band by this score",
            )
            arrays = {
                k: np.empty((len(a), size, *a.shape[2:]), a.dtype) for k, a in per_neuron.items()
            }
            scores = None if some.scores is None else np.empty((*some.scores.shape[:2], size))
            whole = replace(some, arrays={**some.arrays, **arrays}, scores=scores)
        for name, array in arrays.items():
            array[:, neurons] = some.arrays[name]
        if scores is not None:
            scores[..., neurons] = some.scores
    assert whole
    return whole
