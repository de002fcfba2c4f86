"""Decides what each concept's folds hold out, and which concepts share their folds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ncd.analysis.clusters import choose_clusters, fixes, groups_of
from ncd.analysis.inputs import annotated
from ncd.concepts import Annotations, Concepts
from ncd.probing.folds import Split, centred, deal, kinds_of, smaller_side
from ncd.probing.judging import Judge
from ncd.stats.targets import Targets, Traits
from ncd.store.activations import Activations
from ncd.store.joining import as_annotations, joined

CLASSES = "label"
# The most concepts that share folds, and the most values that they may have between them.
_MOST_SHARING, _MOST_VALUES = 128, 2**23


class Holdout(NamedTuple):
    """The one or two columns whose values a concept's folds keep whole, and how many folds."""

    columns: tuple[str, ...]
    folds: int


class Batch(NamedTuple):
    """Concepts that share samples and folds, and so their passes over a layer.

    Attributes:
        units: For each column that is held out, each sample's value as a number.
    """

    concepts: np.ndarray
    samples: np.ndarray
    holdout: Holdout
    units: list[np.ndarray]
    split: Split


class Plan:
    """The concepts on the samples, and the folds that test them.

    Attributes:
        concepts: The concepts.
        by: Per concept, the name of its independent unit.
        real: Per concept, whether it is scored by r.
    """

    def __init__(
        self, acts: Activations, concepts: Concepts | Annotations, settings: dict[str, Any]
    ) -> None:
        annotations, by, within = as_annotations(concepts, acts), settings["by"], settings["within"]
        self._targets = targets = annotated(acts, annotations, joined(annotations, acts), within)
        self.concepts, self._settings, self._levels = (
            annotations.concepts,
            settings,
            targets.levels.astype(int),
        )
        self.real = np.array([each.kind == "real" for each in self.concepts])
        self.by = np.full(len(self.concepts), by, object)
        if by is None:
            own: Targets = (
                Traits.of(concepts, acts.classes) if isinstance(concepts, Concepts) else targets
            )
            names = choose_clusters(acts, own, None, within=within, keys=annotations.on).clusters
            # The targets are sorted, and the result keeps the concepts as they were given.
            self.by[targets.columns] = names[targets.family_of] if own is targets else names[0]
        self._numbers = {CLASSES: acts.codes} | ({} if within is None else {within: self._levels})
        self._numbers |= {name: groups_of(acts, name)[0] for name in set(self.by)}

    def values(self, concept: int, samples: np.ndarray) -> np.ndarray:
        """A concept's values on some samples."""
        return np.asarray(self._targets.values[:, [concept]].toarray()[samples, 0], float)

    def batches(self) -> Iterator[Batch]:
        """All concepts that have both sides in at least two units."""
        for concepts, known in self._targets.by_known_samples():
            samples = np.flatnonzero(known)
            if not len(samples):
                continue
            units = {name: _renumbered(each[samples]) for name, each in self._numbers.items()}
            levels = self._levels[samples]
            waiting: dict[Holdout, list[tuple[int, list[np.ndarray]]]] = {}
            for concept in self._targets.columns[concepts]:
                holdout, kinds = self._holdout(concept, samples, units)
                if holdout.folds < 2:
                    continue
                waiting.setdefault(holdout, []).append((concept, kinds))
                if len(waiting[holdout]) == min(_MOST_SHARING, _MOST_VALUES // len(samples)):
                    yield from self._dealt(waiting.pop(holdout), samples, holdout, units, levels)
            for holdout, own in waiting.items():
                yield from self._dealt(own, samples, holdout, units, levels)

    def targets(self, batch: Batch) -> np.ndarray:
        """`sample × concept`, centred within levels and with a range of 1."""
        targets = np.empty((len(batch.samples), len(batch.concepts)))
        for column, concept in zip(targets.T, batch.concepts, strict=True):
            column[:] = centred(self.values(concept, batch.samples), self._levels[batch.samples])
            column /= np.ptp(column) or 1
        return targets

    def judge(self, batch: Batch, concept: int) -> Judge:
        """What scores a concept's predictions. Held-out classes weigh the same, as in Eq. 1."""
        tested = batch.split.tested
        units, weights = [each[tested] for each in batch.units], np.ones(len(tested))
        if batch.holdout.columns[0] == CLASSES:
            weights /= np.bincount(units[0])[units[0]]
        values = self.values(concept, batch.samples[tested])
        if self.real[concept]:
            values /= np.ptp(values) or 1
        return Judge(values, batch.split.strata[tested], weights, units, self.real[concept])

    def _holdout(
        self, concept: int, samples: np.ndarray, units: dict[str, np.ndarray]
    ) -> tuple[Holdout, list[np.ndarray]]:
        """What a concept's folds hold out, and the kinds of those units."""
        values, levels = self.values(concept, samples), self._levels[samples]
        by, within, folds = self.by[concept], self._settings["within"], self._settings["folds"]

        def kinds(name: str) -> np.ndarray:
            return kinds_of(values, levels, units[name], self.real[concept])

        columns: tuple[str, ...] = (by,)
        # Whatever follows from the class is a trait of classes, however it was given.
        if fixes(units[CLASSES], values) and smaller_side(kinds(CLASSES)) > 1:
            if fixes(units[by], units[CLASSES]) or not units[by].any():
                columns = (CLASSES,)
            elif not fixes(units[CLASSES], units[by]):
                columns = (CLASSES, by)
        # Folds would tear small levels apart, such as matched pairs, and leave nothing to compare.
        if within is not None and fixes(units[columns[0]], levels):
            count = units[within].max() + 1
            if count >= 2 * folds and units[columns[0]].max() < 2 * folds * count:
                columns = (within, *columns[1:])
        own = [kinds(name) for name in columns]
        return Holdout(columns, min(folds, *map(smaller_side, own))), own

    def _dealt(
        self,
        waiting: list[tuple[int, list[np.ndarray]]],
        samples: np.ndarray,
        holdout: Holdout,
        units: dict[str, np.ndarray],
        levels: np.ndarray,
    ) -> Iterator[Batch]:
        """Deal folds for all concepts at once, and again for those that they do not serve."""
        own = [units[name] for name in holdout.columns]
        while waiting:
            random, folds = np.random.default_rng(self._settings["seed"]), []
            for axis, numbers in enumerate(own):
                of_unit = np.zeros(numbers.max() + 1, int)
                of_unit[numbers] = levels if fixes(numbers, levels) else 0
                kinds = np.stack([each[axis] for _, each in waiting])
                dealt, served = deal(kinds, of_unit, holdout.folds, random)
                folds.append(dealt[numbers])
                if not axis:
                    pairs = list(zip(waiting, served, strict=True))
                    waiting, left = ([each for each, ok in pairs if ok == b] for b in (True, False))
            split = Split(folds[0], folds[-1], levels, holdout.folds)
            if len(split.tested):
                yield Batch(np.array([each for each, _ in waiting]), samples, holdout, own, split)
            waiting = left


def _renumbered(numbers: np.ndarray) -> np.ndarray:
    return np.asarray((np.cumsum(np.bincount(numbers) > 0) - 1)[numbers])
