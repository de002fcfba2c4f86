"""What the real units are set against: random concepts' own best units, and random units."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.clusters import check_clusters, groups_of
from ncd.analysis.dissection import Dissection
from ncd.analysis.scorer import stored
from ncd.analysis.trait_scorer import scoring_for
from ncd.core import budget
from ncd.core.errors import NcdError
from ncd.intervention.first_pass import FirstPass
from ncd.intervention.removal import Units
from ncd.intervention.sides import (
    ClassSides,
    SampleSides,
    Sides,
    UnitSet,
    annotations_of,
    scores_of,
    values_of,
)
from ncd.intervention.subject import SignedConcept
from ncd.reduce.profile import usable_classes
from ncd.stats import constants
from ncd.stats.class_nulls import FamilyDraws, family_draws
from ncd.stats.design import Clusters
from ncd.stats.sample_nulls import distinct, permuted_values
from ncd.stats.significance import LEVEL, arrangements
from ncd.store.activations import Activations
from ncd.store.bases import Basis, Matrix
from ncd.store.sources import read_cells

# Random concepts are taken from a pool that is so many times as large.
_CLASS_POOL, _SAMPLE_POOL = 25, 4
# Ridge penalties, in variances of a neuron. The last gives the difference of the sides' means.
_PENALTIES = 10.0 ** np.array([-4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 6])
_VALUES_AT_ONCE = 2**22

# Random concepts, each with its units and its sides.
_Drawn = list[tuple[Units, Sides]]


class AblationTest(NamedTuple):
    """One signed concept's sets of units, by their numbers in `Controls.sets`.

    Attributes:
        null: What was permuted to make the random concepts.
        real: The concept's own units.
        concepts: The best units of random concepts.
        neurons: Random units.
    """

    concept: SignedConcept
    null: str
    real: int
    concepts: np.ndarray
    neurons: np.ndarray


class Controls:
    """Draws the controls of a subject's concepts. The arguments are those of `ablate`.

    Attributes:
        sets: All that is to be removed, for the tests so far.
        notes: What a reader should know about them.
    """

    def __init__(
        self, first: FirstPass, annotations: object, by: str | None, draws: int, seed: int
    ) -> None:
        subject, acts, found = first.subject, first.acts, first.subject.found
        check_clusters(acts, by)
        self._first, self._acts, self._found = first, acts, found
        self._by, self._draws, self._seed = by, draws, seed
        self.sets: list[UnitSet] = []
        self.notes: list[str] = []
        # Per layer, the given directions and then the random ones.
        self._directions = {
            layer: list(Matrix(frame, layer, acts.source(layer).units).given.T)
            for layer, frame in subject.directions.items()
            if layer in acts.layers
        }
        self._annotations = annotations_of(subject, acts, annotations)
        if found and subject.has_traits:
            classes = pd.Index(found._traits.classes)
            self._codes = classes.get_indexer(pd.Index(acts.classes))[acts.codes]
            if (self._codes < 0).all():
                raise NcdError(
                    "No label of the batches is a class of the dissection. Pass `classes`."
                )
            self._class_draws = dict(_class_permutations(found, draws, seed))

    def draw(self, concept: SignedConcept) -> AblationTest:
        """Add a concept's sets. They do not depend on the other concepts that are ablated."""
        random = np.random.default_rng([self._seed, zlib.crc32(concept.name.encode())])
        null, sides, drawn = self._random_concepts(concept, random)
        real = len(self.sets)
        self.sets += [UnitSet(*each, concept.sign) for each in [(concept.units, sides), *drawn]]
        concepts = np.arange(real + 1, len(self.sets))
        neurons = len(self.sets) + np.arange(self._draws)
        for _ in neurons:
            units = {k: self._random_units(k, len(own), random) for k, own in concept.units.items()}
            self.sets.append(UnitSet(units, sides, concept.sign))
        return AblationTest(concept, null, real, concepts, neurons)

    def bases(self) -> dict[str, Basis]:
        """The bases of the units in `sets`."""
        return dict(self._acts._bases) | {
            layer: Matrix(np.column_stack(own), layer, len(own[0]))
            for layer, own in self._directions.items()
        }

    def _random_units(self, layer: str, count: int, random: np.random.Generator) -> np.ndarray:
        live = self._first.live[layer]
        if layer in self._directions:
            return self._added(layer, random.normal(size=live.shape) * live)
        pool = np.flatnonzero(live) if live.sum() >= count else np.arange(len(live))
        return np.sort(random.choice(pool, count, replace=False))

    def _added(self, layer: str, direction: np.ndarray) -> np.ndarray:
        """Keep a direction, and give its number."""
        self._directions[layer].append(direction)
        return np.array([len(self._directions[layer]) - 1])

    def _random_concepts(
        self, concept: SignedConcept, random: np.random.Generator
    ) -> tuple[str, Sides | None, _Drawn]:
        """The name of the null, the real concept's sides, and the random concepts."""
        found, item_of = self._found, self._first.item_of
        sides: Sides
        if found and self._first.subject.has_traits:
            column = found._traits.table[:, found._families.concepts.index(concept.name)]
            sides = ClassSides(column, self._codes, item_of)
            if test := self._class_draws.get(_family(found, concept)):
                return test.draws.name, sides, self._of_classes(concept, column, test, random)
            values, is_quantity = np.append(column, np.nan)[self._codes], False
        elif self._annotations:
            values, is_quantity = values_of(self._annotations, concept.name)
            sides = SampleSides(values, item_of, is_quantity)
        else:
            return "", None, []
        null, drawn = self._of_samples(concept, values, random)
        return null, sides, [(best, SampleSides(own, item_of, is_quantity)) for best, own in drawn]

    def _of_classes(
        self,
        concept: SignedConcept,
        column: np.ndarray,
        test: FamilyDraws,
        random: np.random.Generator,
    ) -> _Drawn:
        """Other splits of the classes, with their best units in the dissection's own profile."""
        found = self._found
        assert found
        column = column[test.classes]
        pool = test.draws.rows[random.permutation(distinct(column[test.draws.rows]))]
        if not len(pool):
            return []

        def scored(rows: np.ndarray, layer: str) -> Iterator[np.ndarray]:
            run, step = found.layers[layer], max(_VALUES_AT_ONCE // len(rows), 1)
            for start in range(run.start, run.stop, step):
                own = stored(found.profile).of_neurons(slice(start, min(start + step, run.stop)))
                score = found._scoring.of_random_tables(own, test.classes, column[:, None])
                yield concept.sign * np.concatenate([each[:, 0] for _, each in score(rows, 0)])

        rows = pool[self._matched(concept, partial(scored, pool))]
        scores = {layer: np.hstack(list(scored(rows, layer))) for layer in concept.units}
        values = np.full((len(rows), found.profile.sizes["label"]), np.nan)
        values[:, test.classes] = column[rows]
        return [
            (_best(concept, scores, draw), ClassSides(own, self._codes, self._first.item_of))
            for draw, own in enumerate(values)
        ]

    def _of_samples(
        self, concept: SignedConcept, values: np.ndarray, random: np.random.Generator
    ) -> tuple[str, list[tuple[Units, np.ndarray]]]:
        """Cluster permutations of a concept's values, each with its best units on the batches."""
        found, acts, count = self._found, self._acts, len(self._first.subject.concepts)
        budget.require(
            self._draws * len(acts) * (2 * count + 24 * _SAMPLE_POOL),
            f"Drawing {self._draws:,} random concepts for {len(acts):,} samples",
            "use fewer batches, concepts or draws",
        )
        items = self._first.item_of
        levels = self._annotations.levels if self._annotations else np.zeros(len(acts), int)
        null = self._choose_clusters(concept, values, levels)
        clusters = acts.codes if null == "classes" else groups_of(acts, null)[0]
        pool = permuted_values(values, clusters, items, levels, _SAMPLE_POOL * self._draws, random)
        if not len(pool):
            return null, []
        if self._directions:
            pool = pool[: self._draws]
            every = np.vstack([values, pool])
            fitted = {
                layer: _fitted_directions(acts, layer, every, self._directions[layer][own[0]])
                for layer, own in concept.units.items()
            }
            return null, [
                ({layer: self._added(layer, each[draw]) for layer, each in fitted.items()}, own)
                for draw, own in enumerate(pool)
            ]
        method = found._plugin("method", "scores") if found and self._annotations else "pearson"
        scores = scores_of(acts, pool, method, levels)
        scores = {k: np.nan_to_num(concept.sign * scores[k], nan=-np.inf) for k in concept.units}
        chosen = self._matched(concept, lambda layer: [scores[layer]])
        return null, [(_best(concept, scores, draw), pool[draw]) for draw in chosen]

    def _choose_clusters(
        self, concept: SignedConcept, values: np.ndarray, levels: np.ndarray
    ) -> str:
        """What exchanges a concept's values: `"classes"`, `"item"` or a group of the batches."""
        acts = self._acts
        if found := self._found:
            null = found.evidence["null"].sel(family=_family(found, concept)).item()
            name = self._by or str(null) or found.settings["by"]
            # Copies and runs were found in the dissected data, and are no column of these.
            name = (
                name
                if name in (*acts.groups, "classes", "label", self._by)
                else found.settings["by"]
            )
        else:
            name = self._by or self._first.subject.by.get(concept.name, "item")
        if name in ("classes", "label"):
            return "classes"
        if name not in ("item", *acts.groups):
            self.notes.append(
                f"The batches lack the group {name!r}, so the random concepts do not keep the "
                "samples of each such group together, and `p_value` may be too small. Add the "
                "group to the batches."
            )
            name = "item"
        if name == "item" and self._annotations and _goes_with_classes(values, acts.codes, levels):
            return "classes"
        return name

    def _matched(
        self, concept: SignedConcept, scores: Callable[[str], Iterable[np.ndarray]]
    ) -> np.ndarray:
        """Those of a pool that have most nearly as many detectors as the real concept.

        The real concept sets how many units are removed, and all of its own pass the threshold. So
        it is one among equals only beside concepts that have as many. `scores` gives a layer's
        signed `draw × unit` scores, for some units at a time.
        """
        distances = []
        for layer in concept.units:
            threshold, real = np.inf, 0
            if found := self._found:
                cell = {"layer": layer, "family": _family(found, concept)}
                threshold = found.evidence["threshold"].sel(cell).item()
                own = found.scores.sel(concept=concept.name).values[found.layers[layer]]
                real = (concept.sign * own > threshold).sum()
            counts = sum((each > threshold).sum(axis=1) for each in scores(layer))
            distances.append(abs(counts - real))
        return np.argsort(np.sum(distances, axis=0), kind="stable")[: self._draws]


def _class_permutations(
    found: Dissection, draws: int, seed: int
) -> Iterator[tuple[str, FamilyDraws]]:
    """The families whose null permutes classes, and whose profile can score those draws."""
    _, statistics = scoring_for(found._scoring.score, found._traits, found.profile)
    if not statistics <= set(found.profile):
        return
    null = found._plugin("null", "nulls") if "null" in found.plugins else None
    # With equal classes, none is left out of the draws that the real concept has.
    codes = np.arange(found.profile.sizes["label"], dtype=np.int16).repeat(8)
    clusters = Clusters("item", *[np.arange(len(codes))] * 3)
    usable, pool = usable_classes(found.profile), max(_CLASS_POOL * draws, 999)
    for test in family_draws(found._traits, usable, codes, clusters, null or "classes", pool, seed):
        family = list(found._families.runs)[test.family]
        used = found.evidence["null"].sel(family=family).item()
        if not test.draws.per_sample and used in ("", test.draws.name):
            yield family, test


def _goes_with_classes(values: np.ndarray, labels: np.ndarray, levels: np.ndarray) -> bool:
    """Whether the classes explain some of a concept, and have enough splits to be moved.

    The detectors of any split of the classes do more harm than those of shuffled items.
    """
    known = ~np.isnan(values)
    own = pd.Series(values[known])
    own -= own.groupby(levels[known]).transform("mean")
    classes = own.groupby(labels[known])
    splits = arrangements(np.bincount((means := classes.mean()) > means.mean()))
    explains = classes.transform("mean").var() > constants.WITH_CLASSES * own.var()
    return bool(explains and splits >= 1 / LEVEL)


def _family(found: Dissection, concept: SignedConcept) -> str:
    return str(found.scores["family"].sel(concept=concept.name).item())


def _best(concept: SignedConcept, scores: dict[str, np.ndarray], draw: int) -> Units:
    """A draw's best units, as many in each layer as the real concept has."""
    return {
        layer: np.sort(np.argsort(-scores[layer][draw], kind="stable")[: len(units)])
        for layer, units in concept.units.items()
    }


def _fitted_directions(
    acts: Activations, layer: str, values: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """`draw × unit`: a ridge regression for each row of `values` after the real concept's.

    How much a removal hurts depends on how its direction was fitted. So the penalty, and whether
    neurons are standardised, are those that bring the real concept nearest to its `given` one.
    """
    covariance, products = _moments(acts, layer, values)
    spreads = np.sqrt(covariance.diagonal().clip(0))
    live = spreads > 1e-6 * spreads.max()
    best, directions = -1.0, np.zeros((len(values) - 1, len(live)))
    if not live.any():
        return directions
    covariance, products = covariance[np.ix_(live, live)], products[:, live]
    given, spreads = given[live], spreads[live]
    for scale in (spreads, np.full(len(spreads), spreads.mean())):
        sizes, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        turned = products / scale @ axes
        for penalty in _PENALTIES:
            real = turned[0] / (sizes + penalty) @ axes.T / scale
            if (cosine := abs(real @ given) / (np.linalg.norm(real) or 1)) > best:
                best, directions[:, live] = cosine, turned[1:] / (sizes + penalty) @ axes.T / scale
    return directions


def _moments(acts: Activations, layer: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The neurons' covariances with each other and with `values`, where those are known."""
    source, known = acts.source(layer), np.flatnonzero(~np.isnan(values[0]))
    units, step = np.arange(source.units), max(_VALUES_AT_ONCE // source.units, 1)
    budget.require(40 * len(units) ** 2, f"Fitting directions to the units of layer {layer!r}")
    targets = values[:, known] - values[:, known].mean(axis=1, keepdims=True)
    origin = read_cells(source, acts.source_rows(known[:1]), units).astype(float)
    squares, sums = np.zeros((len(units), len(units))), np.zeros(len(units))
    products = np.zeros((len(values), len(units)))
    for start in range(0, len(known), step):
        some = slice(start, start + step)
        rows = read_cells(source, acts.source_rows(known[some]), units) - origin
        squares += rows.T @ rows
        sums += rows.sum(axis=0)
        products += targets[:, some] @ rows
    squares -= np.outer(sums, sums / len(known))
    return squares / len(known), products / len(known)
