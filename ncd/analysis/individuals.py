"""Which columns of a reference name its individuals, whose differences are healthy."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.clusters import check_clusters, groups_of, is_unknown
from ncd.analysis.study import Study
from ncd.concepts import Annotations, Concepts
from ncd.stats.constants import FEWEST_CONTROLS, FEWEST_STAND_INS
from ncd.stats.fixed import fixes
from ncd.store.activations import Activations


class Individuals(NamedTuple):
    """How some groups stand to a reference.

    Attributes:
        columns: By name, each sample's individual in the reference. The likeliest column is first.
        population: The groups are all that there are, such as two sexes, and no sample of others.
        shown: The reference shows how far healthy groups differ.
    """

    columns: dict[str, np.ndarray]
    population: bool
    shown: bool


def individuals_of(
    healthy: Study, acts: Activations, groups: np.ndarray, by: str | None, named: str | None
) -> Individuals:
    """The column `by`, or else the `named` one, or else every one that could name individuals."""
    reference, found = healthy.acts, healthy.found
    check_clusters(reference, named)
    population = by is None
    if by and by in ("item", *reference.groups):
        numbers, values = groups_of(reference, by, argument="stand_ins")
        is_unit = by == named or (by == found.settings["by"] and len(values) >= FEWEST_CONTROLS)
        population = not is_unit and _are_all(values, acts.column(by))
        if not population:
            return Individuals({by: numbers}, False, True)
    if named and named != "item":
        return Individuals(
            {named: groups_of(reference, named, argument="stand_ins")[0]}, population, True
        )

    ours = coarser_columns(reference, found.concepts, by, [found.settings["by"]])
    theirs = coarser_columns(acts, found.concepts, by)

    def has_others(name: str) -> bool:
        return name in theirs and not set(pd.unique(acts.column(name))) <= set(
            pd.unique(reference.column(name))
        )

    sizes = {name: int(each.max()) + 1 for name, each in ours.items()}
    names = [name for name in ours if sizes[name] >= FEWEST_CONTROLS or has_others(name)]
    # Under another name, the groups may be just such individuals.
    alike = [k for k in names if k in theirs and fixes(groups, theirs[k])]
    alike = [k for k in alike if fixes(theirs[k], groups)]
    unit = found.settings["by"]
    names.sort(key=lambda k: (k not in alike, k != unit, sizes[k] < FEWEST_STAND_INS, sizes[k]))
    shown = bool(alike)
    if population:
        shown = bool(names) or all(each.max() + 1 < FEWEST_CONTROLS for each in theirs.values())
    return Individuals({name: ours[name] for name in names}, population, shown)


def coarser_columns(
    acts: Activations, concepts: Concepts | Annotations, by: str | None, also: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """The numbered values of the columns that, like a speaker, gather whole items; and of `also`.

    Concepts, measurements, columns with gaps and those that follow from the class are left out.
    """
    asked = {each.column for each in concepts.concepts} if isinstance(concepts, Annotations) else ()
    items, found = pd.factorize(acts.column("item"))[0], dict[str, np.ndarray]()
    for name in acts.groups:
        column = acts.column(name)
        if name == by or is_unknown(column).any():
            continue
        numbers = pd.factorize(column)[0].astype(np.int32)
        is_measured = column.dtype.kind == "f" and (column % 1).any()
        gathers = 2 * numbers.max() < len(numbers) and fixes(items, numbers)
        if name in also or (gathers and not (name in asked or is_measured)):
            found |= {} if fixes(acts.codes, numbers) else {name: numbers}
    return found


def numbered(acts: Activations, name: str) -> np.ndarray:
    """Each sample's individual. Where that is not recorded, they all count as one."""
    if name not in ("item", *acts.groups):
        return np.zeros(len(acts), np.int32)
    return pd.factorize(acts.column(name), use_na_sentinel=False)[0].astype(np.int32)


def _are_all(ours: np.ndarray, column: np.ndarray) -> bool:
    """Whether the compared groups are a reference's own few. Numbers are often used again."""
    names, theirs = ({str(each) for each in own.tolist()} for own in (ours, pd.unique(column)))
    if all(name.removesuffix(".0").isdigit() for name in names):
        return theirs == names and len(names) <= FEWEST_CONTROLS
    return theirs <= names and len(names) < FEWEST_STAND_INS
