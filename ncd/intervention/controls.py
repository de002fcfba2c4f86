"""What the real units are set against: random concepts' own best units, and random units."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.clusters import check_clusters, groups_of, moves_classes
from ncd.analysis.scorer import stored
from ncd.analysis.trait_scorer import scoring_for
from ncd.core import budget
from ncd.core.errors import NcdError
from ncd.intervention.directions import fitted_directions
from ncd.intervention.sides import ClassSides, SampleSides, Sides
from ncd.intervention.subject import Subject, Target, Units
from ncd.intervention.survey import Survey
from ncd.intervention.values import scores_of, values_of
from ncd.reduce.profile import usable_classes
from ncd.stats.class_nulls import FamilyDraws, family_draws
from ncd.stats.design import Clusters
from ncd.stats.sample_nulls import distinct, permuted_values
from ncd.store.activations import Activations
from ncd.store.bases import Basis, Matrix

# Random concepts are taken from a pool that is so many times as large.
_CLASS_POOL, _SAMPLE_POOL = 25, 4
_SCORES_AT_ONCE = 2**22

Scores = dict[str, np.ndarray]


class Entry(NamedTuple):
    """Some units, and the concept on whose side their damage counts. With None, all of it does."""

    units: Units
    sides: Sides | None


class Contest(NamedTuple):
    """One signed concept's units and their controls.

    Attributes:
        entries: The real one, then those of so many random concepts as `draws`, then random units.
        null: What was dealt out to make the random concepts.
    """

    target: Target
    entries: list[Entry]
    draws: int
    null: str


class Controls:
    """Draws the contests of a subject. `acts` has its units on the batches.

    Attributes:
        notes: What a reader should know about them.
    """

    def __init__(
        self,
        subject: Subject,
        survey: Survey,
        acts: Activations,
        given: Any,
        by: str | None,
        draws: int,
        seed: int,
    ) -> None:
        self._subject, self._acts, self._item_of = subject, acts, survey.item_of
        self._draws, self._seed, self._found = draws, seed, subject.found
        self._by = by
        self.notes: list[str] = []
        if by is not None:
            check_clusters(acts, by)
        self._directions = {
            layer: [Matrix(frame, layer, acts.source(layer).units).given]
            for layer, frame in subject.directions.items()
            if layer in acts.layers
        }
        self._values = None if subject.has_traits else values_of(subject, acts, given)
        self._tests: dict[str, FamilyDraws] = {}
        if self._found and subject.has_traits:
            if given is not None:
                raise NcdError("This dissection is of traits of classes: leave `annotations` out.")
            labels = pd.Index(self._found._traits.classes)
            self._codes = labels.get_indexer(pd.Index(acts.classes))[acts.codes]
            if (self._codes < 0).all():
                raise NcdError(
                    "No label of the batches is a class of the dissection. Pass `classes`."
                )
            self._tests = dict(self._class_tests())

    def contest(self, target: Target, live: dict[str, np.ndarray]) -> Contest:
        """Draw one. Its draws do not depend on the other concepts that are ablated."""
        random = np.random.default_rng([self._seed, zlib.crc32(target.concept.encode())])
        null, real, controls = self._random_concepts(target, random)
        entries = [Entry(target.units, real), *controls]
        for _ in range(self._draws):
            units = {k: self._any(k, len(own), live, random) for k, own in target.units.items()}
            entries.append(Entry(units, real))
        return Contest(target, entries, len(controls), null)

    def bases(self) -> dict[str, Basis]:
        """The bases of the units in all contests so far."""
        return dict(self._acts._bases) | {
            layer: Matrix(np.hstack(parts), layer, len(parts[0]))
            for layer, parts in self._directions.items()
        }

    def _any(
        self, layer: str, count: int, live: dict[str, np.ndarray], random: np.random.Generator
    ) -> np.ndarray:
        if layer in self._directions:
            return self._added(layer, random.normal(size=live[layer].shape) * live[layer])
        pool = np.flatnonzero(live[layer] | (live[layer].sum() < count))
        return np.sort(random.choice(pool, count, replace=False))

    def _added(self, layer: str, direction: np.ndarray) -> np.ndarray:
        """Keep a direction, and give its number."""
        parts = self._directions[layer]
        parts.append(direction[:, None])
        return np.array([parts[0].shape[1] + len(parts) - 2])

    def _random_concepts(
        self, target: Target, random: np.random.Generator
    ) -> tuple[str, Sides | None, list[Entry]]:
        found, real, is_quantity = self._found, None, False
        family = found and str(found.scores["family"].sel(concept=target.concept).item())
        unit = str(found.evidence["null"].sel(family=family).item()) if found else ""
        if found and self._subject.has_traits:
            concept = found._families.concepts.index(target.concept)
            column = found._traits.table[:, concept]
            real = ClassSides(column, self._codes, self._item_of)
            if test := self._tests.get(str(family)):
                return test.draws.name, real, self._of_classes(target, test, concept, random)
            values = np.append(column, np.nan)[self._codes]
        elif self._values:
            values, is_quantity = self._values.of(target.concept)
        else:
            return "", None, []
        usual = found.settings["by"] if found else self._subject.by.get(target.concept, "item")
        unit = self._by or unit or usual
        null, controls = self._of_samples(target, values, is_quantity, unit, random)
        return null, real or SampleSides(values, self._item_of, is_quantity), controls

    def _class_tests(self) -> Iterator[tuple[str, FamilyDraws]]:
        """The families whose null deals out classes, and whose profile can score those draws."""
        found = self._found
        assert found
        if not scoring_for(found._scoring.score, found._traits, found.profile)[1] <= set(
            found.profile
        ):
            return
        null = found._plugin("null", "nulls") if "null" in found.plugins else None
        # With equal classes, none is left out of the draws that the real concept has.
        codes = np.arange(found.profile.sizes["label"], dtype=np.int16).repeat(8)
        clusters = Clusters("item", *[np.arange(len(codes))] * 3)
        usable, pool = usable_classes(found.profile), max(_CLASS_POOL * self._draws, 999)
        draws = family_draws(
            found._traits, usable, codes, clusters, null or "classes", pool, self._seed
        )
        for test in draws:
            family = list(found._families.runs)[test.family]
            used = found.evidence["null"].sel(family=family).item()
            if not test.draws.per_sample and used in ("", test.draws.name):
                yield family, test

    def _of_classes(
        self, target: Target, test: FamilyDraws, concept: int, random: np.random.Generator
    ) -> list[Entry]:
        """Other splits of the classes, with their best units in the dissection's own profile."""
        found = self._found
        assert found
        column = found._traits.table[test.classes, concept]
        others = random.permutation(distinct(column[test.draws.rows]))
        if not len(rows := test.draws.rows[others]):
            return []

        def scored(layer: str, rows: np.ndarray) -> Iterator[np.ndarray]:
            run, step = found.layers[layer], max(_SCORES_AT_ONCE // len(rows), 1)
            for start in range(run.start, run.stop, step):
                own = stored(found.profile).of_neurons(slice(start, min(start + step, run.stop)))
                parts = found._scoring.of_random_tables(own, test.classes, column[:, None])(rows, 0)
                yield target.sign * np.concatenate([scores[:, 0] for _, scores in parts])

        rows = rows[self._peers(target, lambda layer: scored(layer, rows))]
        scores = {layer: np.hstack(list(scored(layer, rows))) for layer in target.units}
        values = np.full((len(rows), found.profile.sizes["label"]), np.nan)
        values[:, test.classes] = column[rows]
        return [
            Entry(_best(target, scores, draw), ClassSides(own, self._codes, self._item_of))
            for draw, own in enumerate(values)
        ]

    def _of_samples(
        self,
        target: Target,
        values: np.ndarray,
        is_quantity: bool,
        unit: str,
        random: np.random.Generator,
    ) -> tuple[str, list[Entry]]:
        """The concept dealt to other units of the batches, with its best units on the batches."""
        found, acts = self._found, self._acts
        within = found.settings.get("within") if found else None
        budget.require(
            self._draws * len(acts) * (2 * len(self._subject.targets) + 24 * _SAMPLE_POOL),
            f"Dealing {self._draws:,} random concepts to {len(acts):,} samples",
            "use fewer batches, concepts or draws",
        )
        if unit in ("classes", "label"):
            unit = "label"
        elif unit not in ("item", *acts.groups):
            self.notes.append(
                f"The batches lack the group {unit!r}, so the random concepts do not keep the "
                "samples of each such group together, and `p_value` may be too small. Add the "
                "group to the batches."
            )
            unit = "item"
        levels = (
            groups_of(acts, within, argument="within")[0] if within else np.zeros(len(acts), int)
        )
        if (
            unit == "item"
            and not self._subject.has_traits
            and moves_classes(values, acts.codes, levels)
        ):
            unit = "label"
        clusters = acts.codes if unit == "label" else groups_of(acts, unit)[0]
        items, pool = groups_of(acts, "item")[0], _SAMPLE_POOL * self._draws
        drawn = permuted_values(values, clusters, items, levels, pool, random)
        null = "classes" if unit == "label" else unit
        if not len(drawn):
            return null, []
        if self._directions:
            drawn = drawn[: self._draws]
            every = np.vstack([values, drawn])
            fitted = {
                layer: fitted_directions(acts, layer, every, self._directions[layer][0][:, own[0]])
                for layer, own in target.units.items()
            }
            sets = [
                {layer: self._added(layer, own[draw]) for layer, own in fitted.items()}
                for draw in range(len(drawn))
            ]
        else:
            annotated = found and not self._subject.has_traits
            method = found._plugin("method", "scores") if found and annotated else "pearson"
            scores = scores_of(acts, drawn, method, levels)
            scores = {k: np.nan_to_num(target.sign * scores[k], nan=-np.inf) for k in target.units}
            chosen = self._peers(target, lambda layer: [scores[layer]])
            drawn, sets = drawn[chosen], [_best(target, scores, draw) for draw in chosen]
        sides = (SampleSides(own, self._item_of, is_quantity) for own in drawn)
        return null, list(map(Entry, sets, sides))

    def _peers(self, target: Target, scores: Callable[[str], Iterable[np.ndarray]]) -> np.ndarray:
        """Those of a pool that have most nearly as many detectors as the real concept.

        The real concept sets how many units are removed, and all of its own pass the threshold. So
        it is one among equals only beside concepts that have as many. `scores` gives a layer's
        signed `draw × unit` scores, in pieces.
        """
        distances: Any = 0
        for layer in target.units:
            threshold, count = np.inf, 0
            if found := self._found:
                own = found.scores.sel(concept=target.concept)
                cell = {"layer": layer, "family": own["family"].item()}
                threshold = found.evidence["threshold"].sel(cell).item()
                count = (target.sign * own.values[found.layers[layer]] > threshold).sum()
            distances += abs(sum((each > threshold).sum(axis=1) for each in scores(layer)) - count)
        return np.argsort(distances, kind="stable")[: self._draws]


def _best(target: Target, scores: Scores, draw: int) -> Units:
    """A draw's best units, as many in each layer as the real concept has."""
    return {
        layer: np.sort(np.argsort(-scores[layer][draw], kind="stable")[: len(units)])
        for layer, units in target.units.items()
    }
