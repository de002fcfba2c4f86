"""Stratified group k-fold: what each concept's folds hold out, and which concepts share them."""

from collections.abc import Iterator
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from ncd.analysis.clusters import choose_clusters, fixes, groups_of
from ncd.analysis.inputs import annotated
from ncd.concepts import Annotations, Concepts
from ncd.probing.scoring import ProbeScorer, centred
from ncd.stats.targets import Traits
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined
from ncd.store.sources import BAND_ROWS

CLASSES = "label"
# The most concepts that share folds, and the most values that they may have between them.
_MOST_SHARING, _MOST_VALUES = 128, 2**23
# With few clusters, the best of several attempts lets more concepts share their folds.
_MOST_ATTEMPTS, _CLUSTERS_ASSIGNED = 100, 20_000
_ABOVE, _BELOW, _FAR = 1, 2, 4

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
        held_out: The one or two columns whose values the folds keep whole, numbered from 0.
    """

    concepts: list[int]
    samples: np.ndarray
    held_out: dict[str, np.ndarray]
    folds: Folds


class CrossValidation:
    """The concepts on the samples, and the folds that test them.

    Attributes:
        concepts: The concepts, in the order in which they were given.
        by: Per concept, the name of its clusters.
        real: Per concept, whether it is scored by r.
    """

    def __init__(
        self,
        acts: Activations,
        concepts: Concepts | Annotations,
        by: str | None,
        within: str | None,
        folds: int,
        seed: int,
    ) -> None:
        annotations = as_annotations(concepts, acts)
        self._targets = targets = annotated(acts, annotations, joined(annotations, acts), within)
        self._within, self._most, self._seed = within, folds, seed
        self._levels = targets.levels.astype(int)
        self.concepts = annotations.concepts
        self.real = [each.kind == "real" for each in self.concepts]
        self.by = np.full(len(self.concepts), by, object)
        if by is None and isinstance(concepts, Concepts):
            self.by[:] = choose_clusters(acts, Traits.of(concepts, acts.classes), None).clusters[0]
        elif by is None:
            names = choose_clusters(acts, targets, None, within=within, keys=annotations.on)
            self.by[targets.columns] = names.clusters[targets.family_of]
        self._groups = {CLASSES: acts.codes} | ({} if within is None else {within: self._levels})
        self._groups |= {name: groups_of(acts, name)[0] for name in set(self.by)}

    def shared_folds(self) -> Iterator[SharedFolds]:
        """The folds of all concepts that have both sides in at least two clusters."""
        for concepts, known in self._targets.by_known_samples():
            samples = np.flatnonzero(known)
            if not len(samples):
                continue
            groups = {name: _renumbered(each[samples]) for name, each in self._groups.items()}
            waiting: dict[tuple[int, tuple[str, ...]], _Kinds] = {}
            for concept in self._targets.columns[concepts]:
                kinds = self._held_out(concept, samples, groups)
                count = min(self._most, *map(_smaller_side, kinds.values()))
                if count < 2:
                    continue
                key = count, tuple(kinds)
                waiting.setdefault(key, {})[concept] = kinds
                if len(waiting[key]) == min(_MOST_SHARING, _MOST_VALUES // len(samples)):
                    yield from self._assigned(waiting.pop(key), samples, groups, *key)
            for key, own in waiting.items():
                yield from self._assigned(own, samples, groups, *key)

    def targets(self, shared: SharedFolds) -> np.ndarray:
        """`sample × concept`, centred within levels and with a range of 1."""
        targets = np.empty((len(shared.samples), len(shared.concepts)))
        for column, concept in zip(targets.T, shared.concepts, strict=True):
            column[:] = centred(self._values(concept, shared.samples), self._levels[shared.samples])
            column /= np.ptp(column) or 1
        return targets

    def scorer(self, shared: SharedFolds, concept: int) -> ProbeScorer:
        """What scores a concept's predictions. Held-out classes weigh the same, as in Eq. 1."""
        tested = shared.folds.tested
        clusters = [each[tested] for each in shared.held_out.values()]
        weights = np.ones(len(tested))
        if CLASSES in shared.held_out:
            weights /= np.bincount(clusters[0])[clusters[0]]
        values = self._values(concept, shared.samples[tested])
        if self.real[concept]:
            values /= np.ptp(values) or 1
        strata = shared.folds.strata[tested]
        return ProbeScorer(values, strata, weights, clusters, self.real[concept])

    def _values(self, concept: int, samples: np.ndarray) -> np.ndarray:
        return np.asarray(self._targets.values[:, [concept]].toarray()[samples, 0], float)

    def _held_out(
        self, concept: int, samples: np.ndarray, groups: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The columns that a concept's folds hold out, each with the kinds of its clusters."""
        values, levels = self._values(concept, samples), self._levels[samples]
        by, within, classes = self.by[concept], self._within, groups[CLASSES]

        def kinds(name: str) -> np.ndarray:
            return _kinds(values, levels, groups[name], self.real[concept])

        columns = [by]
        # Whatever follows from the class is a trait of classes, however it was given.
        if fixes(classes, values) and _smaller_side(kinds(CLASSES)) > 1:
            if fixes(groups[by], classes) or not groups[by].any():
                columns = [CLASSES]
            elif not fixes(classes, groups[by]):
                columns = [CLASSES, by]
        # Folds would tear small levels apart, such as matched pairs, and leave nothing to compare.
        if within is not None and fixes(groups[columns[0]], levels):
            count = groups[within].max() + 1
            if count >= 2 * self._most and groups[columns[0]].max() < 2 * self._most * count:
                columns[0] = within
        return {name: kinds(name) for name in columns}

    def _assigned(
        self,
        waiting: _Kinds,
        samples: np.ndarray,
        groups: dict[str, np.ndarray],
        count: int,
        columns: tuple[str, ...],
    ) -> Iterator[SharedFolds]:
        """Make folds for all waiting concepts at once, and again for those that are not served."""
        levels, held_out = self._levels[samples], {name: groups[name] for name in columns}
        while waiting:
            random = np.random.default_rng(self._seed)
            concepts, assigned = list(waiting), []
            for name, clusters in held_out.items():
                kinds = np.stack([waiting[concept][name] for concept in concepts])
                own, served = _stratified(kinds, clusters, levels, count, random)
                assigned.append(own)
                if name == columns[0]:
                    concepts = list(compress(concepts, served))
            folds = Folds(assigned[0], assigned[-1], levels, count)
            if len(folds.tested):
                yield SharedFolds(concepts, samples, held_out, folds)
            waiting = {each: waiting[each] for each in waiting if each not in concepts}


def _renumbered(numbers: np.ndarray) -> np.ndarray:
    return np.asarray((np.cumsum(np.bincount(numbers) > 0) - 1)[numbers])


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
