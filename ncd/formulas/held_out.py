"""`HeldOut`: the rule for groups, for concepts that all share two halves of the samples."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ncd.analysis.clusters import groups_of
from ncd.analysis.grouping import Asked, Columns, groupings
from ncd.core.errors import NcdError
from ncd.formulas.literals import Halves
from ncd.formulas.shifts import ShiftTest
from ncd.formulas.text import Literal
from ncd.stats.fixed import CELLS, Grouping, fixes, renumbered
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations


class HeldOut:
    """Splits the coarsest clusters of any concept, and keeps what each concept holds fixed.

    Attributes:
        by: The name of those clusters.
        values: The held-out ones, as their column spells them, or else their items.
        design: What the test holds fixed and counts, in a sentence.
    """

    def __init__(
        self, acts: Activations, targets: Annotated, asked: Asked, random: np.random.Generator
    ) -> None:
        # A class that is held out could be in no formula.
        has_classes = any(each.column == "label" for each in targets.concepts)
        self._roles: dict[str, tuple[set[str], set[str]]] = {}
        items, fixed = groups_of(acts, "item")[0], Columns()
        ways, sizes = {asked.by or "item": items}, dict[str, int]()
        for concepts, grouping in groupings(acts, targets, asked, {} if has_classes else None):
            for each in (targets.concepts[concept] for concept in concepts):
                self._roles[each.name] = {*grouping.fixed}, {each.column, grouping.passed_over}
            samples, unit = grouping.samples, grouping.unit
            for name, own in grouping.fixed.items():
                if len(samples) > sizes.get(name, 0):
                    blank = np.full(len(acts), np.nan if own.dtype.kind == "f" else own.max() + 1)
                    fixed[name], sizes[name] = (
                        _filled(blank.astype(own.dtype), samples, own),
                        len(own),
                    )
            ways[unit] = _filled(len(acts) + items, samples, grouping.clusters[unit])
        columns = ways.keys() & {"item", "label", *acts.groups}
        spelled = {name: groups_of(acts, name) for name in columns}
        ways = {k: spelled[k][0] if k in spelled else renumbered(v) for k, v in ways.items()}
        self.by = asked.by or min(ways, key=lambda name: ways[name].max())
        if not (clusters := ways[self.by]).any():
            raise NcdError(
                f"All samples have the same {self.by!r}, so none can be held out to score the "
                "formulas. Record more of them, or name a finer unit with `by`."
            )
        self.halves = halves = Halves.of(clusters, random)
        held_out = np.flatnonzero(halves.is_held_out[clusters])
        held_out = held_out[np.argsort(halves.places[held_out])]
        names = spelled[self.by][1][halves.is_held_out] if self.by in spelled else None
        self.values = (
            pd.unique(acts.column("item")[held_out]) if names is None else names
        ).tolist()
        fixed = {k: v for k, v in fixed.items() if v.dtype.kind == "f" or not fixes(v, clusters)}
        whole = Grouping(np.arange(len(acts)), fixed, {self.by: clusters})
        self.design, self._fixed = whole.facts()["design"], whole.of_rows(held_out).fixed

    def test(self, literals: Sequence[Literal], draws: int, seed: int) -> ShiftTest:
        """The test of formulas that are made of these literals."""
        held, spared = np.zeros((2, len(literals), len(self._fixed)), bool)
        for column, name in enumerate(self._fixed):
            roles, parts = [self._roles[each.name] for each in literals], {*name.split(CELLS)}
            held[:, column] = [name in own for own, _ in roles]
            spared[:, column] = [bool(parts & own) for _, own in roles]
        return ShiftTest(self.halves, list(self._fixed.values()), held, spared, draws, seed)


def _filled(blank: np.ndarray, samples: np.ndarray, values: np.ndarray) -> np.ndarray:
    blank[samples] = values
    return blank
