"""Chooses the independent unit of each family of annotations."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.clusters import (
    EXACTLY,
    MANY_GROUPS,
    NEARLY_FIXED,
    fixes,
    is_measurement,
    numbered,
)
from ncd.concepts import Annotations
from ncd.stats.annotated.aligned import Aligned
from ncd.stats.annotated.nulls import share_of_repeats
from ncd.stats.significance import LEVEL
from ncd.store.activations import Activations

_LEANING, _ALL_BUT_FIXED, _MANY_KINDS = 0.1, 0.9, 20


class Chosen(NamedTuple):
    """Per family, the name of its `units`; and of a coarser group that fixes it, or `""`."""

    units: np.ndarray
    passed_over: np.ndarray


class _Group(NamedTuple):
    """A column that is `nested` has one value in each item, as a speaker does and a word not."""

    name: str
    numbers: np.ndarray
    size: int
    nested: bool
    complete: bool

    def fixes(self, share: float) -> bool:
        if not self.nested:
            return share >= _ALL_BUT_FIXED and self.size >= _MANY_KINDS
        return share >= (NEARLY_FIXED if self.size >= MANY_GROUPS else _ALL_BUT_FIXED)

    def leans(self, share: float) -> bool:
        return self.nested and self.size >= MANY_GROUPS and share >= _LEANING


def chosen_units(
    acts: Activations,
    annotations: Annotations,
    aligned: Aligned,
    *,
    by: str | None = None,
    within: str | None = None,
    classes: bool = False,
) -> Chosen:
    """The coarsest group that fixes one of a family's concepts, or else `by`, or else the items.

    A given `by` yields to the table's key alone. With `classes`, the unit may be `"label"`.
    """
    runs, finest = list(aligned.families.runs.values()), by or "item"
    chosen = Chosen(np.full(len(runs), finest, object), np.full(len(runs), "", object))
    names = {*acts.groups, *["label"] * classes} - {within}
    if not (groups := _coarser(acts, sorted(names), finest)):
        return chosen
    explained = np.zeros((len(groups), len(aligned.concepts)))
    known_of: dict[int, np.ndarray] = {}
    complete = [row for row, group in enumerate(groups) if group.complete]
    partial = [[row] for row, group in enumerate(groups) if not group.complete]
    for concepts, known in aligned.by_known_samples():
        # Where a group is unknown says nothing: a tumour's grade does not fix who has a tumour.
        for rows in filter(None, [complete, *partial]):
            if (both := known & (groups[rows[0]].numbers >= 0)).any():
                numbers = [groups[row].numbers for row in rows]
                explained[np.ix_(np.array(rows), concepts)] = aligned.explained(
                    concepts, both, numbers
                )
        if (explained[:, concepts] >= EXACTLY).any():
            known_of |= dict.fromkeys(concepts.tolist(), known)
    dissected = {concept.column for concept in aligned.concepts}
    for family, run in enumerate(runs):
        fixing: list[str] = []
        leaning: list[str] = []
        others: list[str] = []
        for group, shares in zip(groups, explained[:, run], strict=True):
            share, name = shares.max(), group.name
            # A group with no more values than the concept is the concept under another name.
            is_itself = name == aligned.concepts[run.start].column
            is_itself |= group.size <= max(run.stop - run.start, 2)
            if name == "label":
                if not is_itself and shares[shares > 0].min(initial=share) >= EXACTLY:
                    known = known_of[run.start + int(shares.argmax())]
                    enough = _share_of_repeats(aligned, run, group, known) * len(runs) <= LEVEL
                    (fixing if enough and not by else others).append(name)
            elif name in annotations.on and share >= _ALL_BUT_FIXED:
                fixing.append(name)
            elif not is_itself and group.fixes(share):
                # A few kinds that are asked about too, such as dog and cat, are no random sample.
                is_asked = name in dissected and group.size < MANY_GROUPS
                (others if by or is_asked else fixing).append(name)
            elif not is_itself and not by and name not in dissected and group.leans(share):
                (leaning if group.complete else others).append(name)
        chosen.units[family] = unit = [*fixing, *leaning, finest][0]
        chosen.passed_over[family] = others[0] if others and unit == finest else ""
    return chosen


def _coarser(acts: Activations, names: list[str], finest: str) -> list[_Group]:
    """The columns that have fewer values than `finest`, with the coarsest first."""
    if not names:
        return []
    items, groups = pd.factorize(acts.column("item"))[0], []
    limit = len(pd.unique(acts.column(finest)))
    for name in names:
        numbers = numbered(column := acts.codes if name == "label" else acts.column(name))
        known, size = numbers >= 0, int(numbers.max()) + 1
        if 1 < size < limit and known.mean() >= 1 / 2 and not is_measurement(column, numbers):
            nested = fixes(items[known], numbers[known])
            groups.append(_Group(name, numbers, size, nested, bool(known.all())))
    return sorted(groups, key=lambda group: group.size)


def _share_of_repeats(aligned: Aligned, run: slice, group: _Group, known: np.ndarray) -> float:
    """The smallest p that a family can get, if the group's values exchange its concepts."""
    samples = np.flatnonzero(known)
    samples = samples[np.unique(group.numbers[samples], return_index=True)[1]]
    values = aligned.weights(np.arange(run.start, run.stop), samples, 8).toarray().T
    return min(share_of_repeats(own, np.zeros(len(own), int)) for own in values)
