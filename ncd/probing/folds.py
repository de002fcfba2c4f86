"""Stratified group k-fold: what each concept's folds hold out, and which concepts share them."""

from collections.abc import Iterator
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from ncd.analysis.clusters import groups_of
from ncd.analysis.grouping import Asked, groupings, pruned
from ncd.analysis.inputs import annotated, grouped
from ncd.concepts import Annotations, Concepts
from ncd.probing.scoring import ProbeScorer, centred
from ncd.stats.fixed import RUNS, FixedEffects, Grouping, fixes, renumbered
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined
from ncd.store.sources import BAND_ROWS

CLASSES = "label"
# The most concepts that share folds, and the most values that they may have between them.
_MOST_SHARING, _MOST_VALUES = 128, 2**23
# With few clusters, the best of several attempts lets more concepts share their folds.
_MOST_ATTEMPTS, _CLUSTERS_ASSIGNED = 100, 20_000
_ABOVE, _BELOW, _FAR = 1, 2, 4
# A fit keeps the means of each level in each fold, so a finer group is only held fixed by the test.
_MOST_LEVELS = 1024

# By concept and by column that is held out, the kind of each cluster.
_Kinds = dict[int, dict[str, np.ndarray]]


class Folds:
    """Some samples in `count` folds.

    A sample has two folds where both classes and speakers are held out. It then trains the probes
    of all other folds, and is tested only if its two folds are the same.

    Attributes:
        subsets: Each sample's subset. A subset is the samples that are held out of the same folds,
            and subset `f` is what fold `f` tests.
        strata: Each sample's stratum: its folds and its level. Held-out samples are only ever
            compared within a stratum.
        tested: The places of the samples that are tested.
    """

    def __init__(
        self, first: np.ndarray, second: np.ndarray, levels: np.ndarray, count: int
    ) -> None:
        keys = np.abs(first - second) * count + np.minimum(first, second)
        keys, subsets = np.unique(np.append(np.arange(count), keys), return_inverse=True)
        self.count, self.subsets = count, subsets[count:]
        self.sizes = np.bincount(self.subsets, minlength=len(keys))
        self._held_out_of = keys % count, keys % count + keys // count
        strata = np.unique_all((levels * count + first) * count + second)
        self.strata, self.stratum_sizes = strata.inverse_indices, strata.counts
        self.stratum_subsets = self.subsets[strata.indices]
        self.stratum_levels = levels[strata.indices]
        self.tested = np.flatnonzero(first == second)

    def training(self, *held_out: int) -> np.ndarray:
        """The subsets that have no sample of these folds. Fold `count` holds nothing out."""
        return np.flatnonzero(~np.isin(self._held_out_of, held_out).any(axis=0))

    def bands(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, list[tuple[int, slice]]]]:
        """Cut sorted places into bands. Each is ordered by subset, and comes with their runs."""
        for start in range(0, len(places), BAND_ROWS):
            band = places[start : start + BAND_ROWS]
            band = band[np.argsort(self.subsets[band], kind="stable")]
            edges = np.searchsorted(self.subsets[band], np.arange(len(self.sizes) + 1))
            yield band, [(s, slice(a, b)) for s, (a, b) in enumerate(pairwise(edges)) if a < b]


class SharedFolds(NamedTuple):
    """Concepts that share samples and folds, and so their passes over a layer.

    Attributes:
        grouping: Its `clusters` are those of the test, and the folds keep the first two whole.
        levels: Those inside which the probes are fitted and compared.
    """

    concepts: list[int]
    grouping: Grouping
    levels: np.ndarray
    folds: Folds

    @property
    def samples(self) -> np.ndarray:
        """The rows of `acts.samples` on which the concepts are known."""
        return self.grouping.samples

    def others(self, strata: np.ndarray, places: np.ndarray | slice) -> FixedEffects | None:
        """On some places, the fit on their `strata` and on all fixed groups that `levels` lack."""
        fixed = self.grouping.fixed.values()
        others = [a[places] for a in fixed if a.dtype.kind == "f" or not fixes(self.levels, a)]
        columns = (a if a.dtype.kind == "f" else renumbered(a) for a in (strata[places], *others))
        return FixedEffects(len(others[0]), columns) if others else None


class CrossValidation:
    """The concepts on the samples, and the folds that test them.

    Attributes:
        concepts: The concepts, in the order in which they were given.
        real: Per concept, whether it is scored by r.
        facts: By concept, what `Probes.concepts` says of its design, once it has been reached.
    """

    def __init__(
        self,
        acts: Activations,
        concepts: Concepts | Annotations,
        asked: Asked,
        folds: int,
        seed: int,
    ) -> None:
        annotations = as_annotations(concepts, acts)
        acts = grouped(acts, annotations, values := joined(annotations, acts), asked)
        self._targets = annotated(acts, annotations, values, asked.within)
        # The folds hold out the classes of a trait in any case, however few they are.
        by_class = dict[int, bool]() if isinstance(concepts, Concepts) else None
        self._groupings = groupings(acts, self._targets, asked, by_class)
        self._acts, self._most, self._seed = acts, folds, seed
        self.concepts, self.facts = annotations.concepts, dict[int, dict[str, object]]()
        self.real = [each.kind == "real" for each in self.concepts]

    def shared_folds(self) -> Iterator[SharedFolds]:
        """The folds of all concepts that have both sides in at least two clusters."""
        for concepts, grouping in self._groupings:
            groups_of(self._acts, grouping.by, grouping.samples)  # refuses a gap
            name, levels = self._levels(grouping)
            samples, classes = grouping.samples, renumbered(self._acts.codes[grouping.samples])
            ways = {k: self._ways(grouping, name, levels, classes if k else None) for k in (0, 1)}
            waiting: dict[tuple[int, bool], _Kinds] = {}
            for concept in self._targets.columns[concepts]:
                values, real = self._values(concept, samples), self.real[concept]
                # Whatever follows from the class is a trait of classes, however it was given.
                is_trait = (
                    fixes(classes, values)
                    and _smaller_side(_kinds(values, levels, classes, real)) > 1
                )
                own = ways[is_trait]
                held_out = list(own.clusters.items())[:2]
                kinds = {k: _kinds(values, levels, clusters, real) for k, clusters in held_out}
                self.facts[concept] = own.facts() | {"by": own.by}
                if (count := min(self._most, *map(_smaller_side, kinds.values()))) < 2:
                    continue
                waiting.setdefault(key := (count, is_trait), {})[concept] = kinds
                if len(waiting[key]) == min(_MOST_SHARING, _MOST_VALUES // len(samples)):
                    yield from self._assigned(waiting.pop(key), own, levels, count)
            for (count, is_trait), some in waiting.items():
                yield from self._assigned(some, ways[is_trait], levels, count)

    def targets(self, shared: SharedFolds) -> np.ndarray:
        """`sample × concept`: what the fixed groups leave of each, with a range of 1."""
        targets = np.empty((len(shared.samples), len(shared.concepts)))
        others = shared.others(shared.levels, slice(None))
        for column, concept in zip(targets.T, shared.concepts, strict=True):
            column[:] = centred(self._values(concept, shared.samples), shared.levels)
            column /= np.ptp(column) or 1
            column[:] = others.residuals(column[:, None])[:, 0] if others else column
        return targets

    def scorers(self, shared: SharedFolds) -> Iterator[ProbeScorer]:
        """What scores each concept's predictions. Held-out classes weigh the same, as in Eq. 1."""
        tested, ways = shared.folds.tested, shared.grouping.clusters
        clusters, weights = [each[tested] for each in ways.values()], np.ones(len(tested))
        if CLASSES in ways:
            weights /= np.bincount(ways[CLASSES][tested])[ways[CLASSES][tested]]
        strata, others = shared.folds.strata[tested], shared.others(shared.folds.strata, tested)
        for concept in shared.concepts:
            values, real = self._values(concept, shared.samples[tested]), self.real[concept]
            values /= (np.ptp(values) or 1) if real else 1
            yield ProbeScorer(
                values, strata, weights, clusters, real, others, shared.grouping.inflation
            )

    def _values(self, concept: int, samples: np.ndarray) -> np.ndarray:
        return np.asarray(self._targets.values[:, [concept]].toarray()[samples, 0], float)

    def _levels(self, grouping: Grouping) -> tuple[str, np.ndarray]:
        """The finest fixed group that lies inside the levels of `within`, and its name."""
        within = renumbered(self._targets.levels[grouping.samples])
        most, found = max(within.max(), _MOST_LEVELS), ("", within)
        for name, own in grouping.fixed.items():
            if own.dtype.kind != "f" and found[1].max() <= own.max() <= most and fixes(own, within):
                found = name, own
        return found[0], found[1].astype(int)

    def _ways(
        self, grouping: Grouping, name: str, levels: np.ndarray, classes: np.ndarray | None
    ) -> Grouping:
        """The same with the clusters of its folds, which hold out any `classes` first."""
        ways = list(grouping.clusters.items())
        if classes is not None:
            ways = [(CLASSES, classes), *(way for way in ways if way[1].any())]
        ways = sorted(pruned(ways).items(), key=lambda way: way[0] != CLASSES)
        # Folds would tear small levels apart, such as matched pairs, and leave nothing to compare.
        first, count = ways[0][1], levels.max() + 1
        if fixes(first, levels) and first.max() / count < 2 * self._most <= count:
            ways[0] = name, levels
        return grouping._replace(clusters=dict(ways))

    def _assigned(
        self, waiting: _Kinds, grouping: Grouping, levels: np.ndarray, count: int
    ) -> Iterator[SharedFolds]:
        """Make folds for all waiting concepts at once, and again for those that are not served."""
        while waiting:
            random = np.random.default_rng(self._seed)
            concepts, assigned = list(waiting), list[np.ndarray]()
            for name, clusters in list(grouping.clusters.items())[:2]:
                if name == RUNS:  # a run is like its neighbours, so those stay in its fold
                    assigned.append(clusters.astype(int) * count // (clusters.max() + 1))
                    continue
                kinds = np.stack([waiting[concept][name] for concept in concepts])
                own, served = _stratified(kinds, clusters, levels, count, random)
                concepts = concepts if assigned else list(compress(concepts, served))
                assigned.append(own)
            folds = Folds(assigned[0], assigned[-1], levels, count)
            if len(folds.tested):
                yield SharedFolds(concepts, grouping, levels, folds)
            waiting = {each: waiting[each] for each in waiting if each not in concepts}


def _kinds(values: np.ndarray, levels: np.ndarray, clusters: np.ndarray, real: bool) -> np.ndarray:
    """What folds balance: per cluster, bits for values above, below and far from the mean."""
    apart = centred(values, levels)
    kinds = _ABOVE * (np.bincount(clusters, apart > 0) > 0)
    kinds += _BELOW * (np.bincount(clusters, apart < 0) > 0)
    if real:
        distance = np.abs(np.bincount(clusters, apart) / np.bincount(clusters))
        kinds += _FAR * (distance > np.median(distance))
    return kinds.astype(np.int8)


def _smaller_side(kinds: np.ndarray) -> int:
    """The most folds that can each have both sides of a concept."""
    return int(min(np.count_nonzero(kinds & side) for side in (_ABOVE, _BELOW)))


def _stratified(
    kinds: np.ndarray,
    clusters: np.ndarray,
    levels: np.ndarray,
    count: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's fold, given `concept × cluster` kinds; and which concepts those folds serve.

    Clusters are sorted by level and kind, and go to the folds in turn. A concept is served if every
    fold has at least half its share of each side. The rarest one is sorted by first, and always is.
    """
    sides = np.stack([kinds & _ABOVE > 0, kinds & _BELOW > 0])
    totals, size = sides.sum(axis=2), kinds.shape[1]
    ranked = np.argsort(totals.min(axis=0), kind="stable")
    level_of = np.zeros(size, int)
    level_of[clusters] = levels if fixes(clusters, levels) else 0
    attempts = []
    for attempt in range(np.clip(_CLUSTERS_ASSIGNED // size, 1, _MOST_ATTEMPTS)):
        others = random.permutation(ranked[1:]) if attempt else ranked[1:]
        # Later attempts leave more to luck, as a strict order gives the same few folds again.
        others = others[: 16 if attempt < 2 else random.integers(3)]
        keys = [random.permutation(size), *kinds[others[::-1]], kinds[ranked[0]], level_of]
        folds = np.empty(size, int)
        folds[np.lexsort(keys)] = random.permutation(count)[np.arange(size) % count]
        fewest = np.min([sides[:, :, folds == f].sum(axis=2) for f in range(count)], axis=0)
        served = (fewest >= np.maximum(totals / count // 2, 1)).all(axis=0)
        attempts.append(((served.sum(), (fewest / totals).sum()), folds, served))
        if (fewest == totals // count).all():
            break
    _, folds, served = max(attempts, key=lambda each: each[0])
    served[ranked[0]] = True
    return folds[clusters], served
