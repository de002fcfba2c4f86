"""Groups of samples, and the choice of the clusters that tests, controls and bands move whole."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import folded_name, natural_order
from ncd.stats import constants
from ncd.stats.design import Cells, Clusters
from ncd.stats.sample_nulls import share_of_repeats
from ncd.stats.significance import LEVEL, arrangements
from ncd.stats.targets import Annotated, Targets, Traits, variances
from ncd.store.activations import Activations

# More samples than this would not change a test, and would fill the budget with bookkeeping.
_MOST_SAMPLES = 2**20


class Group(NamedTuple):
    """A column that could be the clusters.

    Attributes:
        numbers: Each sample's value from 0, or -1 where it is unknown.
        nested: Whether it has one value in each item, as a speaker does and a word not.
        follows_class: Whether it follows from the class, as its name does, and so tells no more.
    """

    name: str
    numbers: np.ndarray
    size: int
    complete: bool
    nested: bool
    follows_class: bool


class Choice(NamedTuple):
    """Per family, the name of its `clusters`; and of a coarser group that fixes it, or `""`."""

    clusters: np.ndarray
    passed_over: np.ndarray


def choose_clusters(
    acts: Activations,
    targets: Targets,
    by: str | None,
    *,
    within: str | None = None,
    keys: Collection[str] = (),
    classes: bool = False,
) -> Choice:
    """For each family, the coarsest group that fixes one of its concepts, or else the items.

    A given `by` yields only to one of the `keys` on which annotations are joined. With `classes`,
    the clusters of an annotation may be `"label"`. All families of traits get the same.
    """
    count, finest = len(targets.families.runs), by or "item"
    choice = Choice(np.full(count, finest, object), np.full(count, "", object))
    if isinstance(targets, Traits):
        choice.clusters[:] = by or _for_traits(acts, targets)
        return choice
    names = sorted({*acts.groups, *["label"] * classes} - {within})
    if groups := sorted(coarser_groups(acts, names, finest), key=lambda group: group.size):
        _for_annotations(targets, [g for g in groups if g.size > 1], by, keys, choice)
    return choice


def clusters_of(acts: Activations, name: str) -> Clusters:
    """The clusters that a column names."""
    check_clusters(acts, name)
    samples = evenly_spaced(acts)
    return Clusters(name, samples, *groups_of(acts, name, samples))


def coarser_groups(
    acts: Activations, names: Iterable[str], finest: str, samples: np.ndarray | slice = slice(None)
) -> list[Group]:
    """The columns that have fewer values than `finest`, and are known for half of the samples."""
    if not (names := list(names)):
        return []
    items, labels = pd.factorize(acts.column("item")[samples])[0], acts.codes[samples]
    limit, groups = len(pd.unique(acts.column(finest)[samples])), []
    for name in names:
        column = labels if name == "label" else acts.column(name)[samples]
        numbers, known = np.full(len(column), -1, np.int32), ~is_unknown(column)
        own = numbers[known] = pd.factorize(column[known])[0]
        size = int(numbers.max()) + 1
        # Real values that repeat only by luck are measurements, and name no groups.
        is_measured = column.dtype.kind == "f" and (column[known] % 1).any() and 2 * size > len(own)
        if size < limit and known.mean() >= 1 / 2 and not is_measured:
            follows = fixes(items[known], own), fixes(labels[known], own)
            groups.append(Group(name, numbers, size, bool(known.all()), *follows))
    return groups


def moves_classes(values: np.ndarray, labels: np.ndarray, levels: np.ndarray) -> bool:
    """Whether an ablation's concept goes with the classes, and they have enough splits.

    The detectors of any split of the classes beat those of shuffled items. So this is stricter
    than `choose_clusters`, which moves classes only for a concept that they fix exactly.
    """
    known = ~np.isnan(values)
    own = pd.Series(values[known])
    own -= own.groupby(levels[known]).transform("mean")
    means, column = own.groupby(labels[known]).mean(), sparse.csc_array(own.to_numpy()[:, None])
    left, total = (variances(column, each) for each in (labels[known], 0 * labels[known]))
    splits = arrangements(np.bincount(means > means.mean()))
    return bool(left < (1 - constants.WITH_CLASSES) * total and splits >= 1 / LEVEL)


def _for_traits(acts: Activations, traits: Traits) -> str:
    samples, fixing = evenly_spaced(acts), dict[str, int]()
    for group in coarser_groups(acts, acts.groups, "item", samples):
        known, is_many = group.numbers >= 0, group.size >= constants.MANY_GROUPS
        if not group.follows_class:
            cells = Cells.of(acts.codes[samples[known]], group.numbers[known])
            least = constants.NEARLY_FIXED if is_many else constants.EXACTLY_FIXED
            fixing |= {group.name: group.size} if cells.explained(traits.table) >= least else {}
    return min(fixing, key=fixing.__getitem__, default="item")


def _for_annotations(
    targets: Annotated, groups: list[Group], by: str | None, keys: Collection[str], out: Choice
) -> None:
    """`docs/method.md` has these rules as a table. The groups come with the coarsest first."""
    runs, known_of = list(targets.families.runs.values()), dict[int, np.ndarray]()
    explained = np.zeros((len(groups), len(targets.concepts)))
    complete = [row for row, group in enumerate(groups) if group.complete]
    partial = [[row] for row, group in enumerate(groups) if not group.complete]
    for concepts, known in targets.by_known_samples():
        # Where a group is unknown says nothing: a tumour's grade does not fix who has a tumour.
        for rows in filter(None, [complete, *partial]):
            if (both := known & (groups[rows[0]].numbers >= 0)).any():
                shares = targets.explained(concepts, both, [groups[row].numbers for row in rows])
                explained[np.ix_(np.array(rows), concepts)] = shares
        if (explained[:, concepts] >= constants.EXACTLY_FIXED).any():
            known_of |= dict.fromkeys(concepts.tolist(), known)
    dissected = {concept.column for concept in targets.concepts}
    for family, run in enumerate(runs):
        fixing, leaning, others = list[str](), list[str](), list[str]()
        for group, shares in zip(groups, explained[:, run], strict=True):
            share, name, is_many = shares.max(), group.name, group.size >= constants.MANY_GROUPS
            least = constants.NEARLY_FIXED if is_many and group.nested else constants.ALL_BUT_FIXED
            # A group with no more values than the concept is the concept under another name.
            is_itself = name == targets.concepts[run.start].column
            is_itself |= group.size <= max(run.stop - run.start, 2)
            if name != "label" and name in keys and share >= constants.ALL_BUT_FIXED:
                fixing.append(name)
            elif is_itself:
                continue
            elif name == "label":
                if shares[shares > 0].min(initial=share) >= constants.EXACTLY_FIXED:
                    known = known_of[run.start + int(shares.argmax())]
                    enough = _smallest_p(targets, run, group, known) * len(runs) <= LEVEL
                    (fixing if enough and not by else others).append(name)
            elif share >= least and (group.nested or group.size >= constants.MANY_KINDS):
                # A few kinds that are asked about too, such as dog and cat, are no random sample.
                (others if by or (name in dissected and not is_many) else fixing).append(name)
            elif share >= constants.LEANING and group.nested and is_many and name not in dissected:
                (leaning if group.complete else others).extend([] if by else [name])
        if fixing or leaning:
            out.clusters[family] = [*fixing, *leaning][0]
        elif others:
            out.passed_over[family] = others[0]


def _smallest_p(targets: Annotated, run: slice, group: Group, known: np.ndarray) -> float:
    """The smallest p that a family can get, if the group's values exchange its concepts."""
    samples = np.flatnonzero(known)
    samples = samples[np.unique(group.numbers[samples], return_index=True)[1]]
    values = targets.weights(np.arange(run.start, run.stop), samples, 8).toarray().T
    return min(share_of_repeats(own, np.zeros(len(own), int)) for own in values)


def fixes(groups: np.ndarray, values: np.ndarray) -> bool:
    """Whether each group has just one value."""
    one = np.zeros(int(groups.max()) + 1, values.dtype)
    one[groups] = values
    return bool((one[groups] == values).all())


def check_clusters(acts: Activations, name: str | None) -> None:
    """Refuse a name that is neither `"item"` nor a group. None leaves the choice to ncd."""
    if name not in (None, "item", *acts.groups):
        raise unknown("group", name, ("item", *acts.groups))


def groups_of(
    acts: Activations, by: str, samples: np.ndarray | slice = slice(None), argument: str = "by"
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's group as an index, and the groups' values in natural order."""
    if not isinstance(by, str):
        raise NcdError(
            f"`{argument}` must be the name of one group, not {by!r}. The groups are: "
            f"{listing(acts.groups)}."
        )
    column = acts.column(by)[samples]
    if (lacking := is_unknown(column)).any():
        row = acts.source_rows()[samples][lacking.argmax()]
        hint = " If `by` was left out, ncd chose this group because it largely fixes a concept."
        raise NcdError(
            f"The group {by!r} is unknown for {acts.describe_row(row)}, and `{argument}` needs it. "
            f"Fill it in, or leave such samples out with `select`."
            + (hint if argument == "by" else "")
        )
    if column.dtype.kind not in "OUT":
        values, index = np.unique(column, return_inverse=True)
        return index, values
    index, values = pd.factorize(column.astype(object, copy=False))
    if by in acts.groups:
        _check_spelling(by, values)
    order = np.array(sorted(range(len(values)), key=lambda i: natural_order(str(values[i]))))
    return np.argsort(order)[index], values[order]


def evenly_spaced(acts: Activations) -> np.ndarray:
    """All samples, or if there are too many for a test, evenly spaced ones of each huge class."""
    if len(acts) <= _MOST_SAMPLES:
        return np.arange(len(acts))
    pieces, sizes = np.split(acts.codes, range(2**18, len(acts), 2**18)), acts.class_counts()
    quota = np.minimum(sizes, _MOST_SAMPLES // np.count_nonzero(sizes))
    kept, before = [], np.zeros_like(sizes)
    for piece in pieces:
        ranks = before[piece] + pd.Series(piece).groupby(piece).cumcount().to_numpy()
        kept.append(ranks * quota[piece] % sizes[piece] < quota[piece])
        before += np.bincount(piece, minlength=len(sizes))
    return np.flatnonzero(np.concatenate(kept))


def is_unknown(column: np.ndarray) -> np.ndarray:
    """Where a group has NaN or empty text."""
    return column == "" if column.dtype.kind in "OUT" else column != column


def _check_spelling(by: str, values: np.ndarray) -> None:
    seen: dict[str, str] = {}
    for value in values:
        if (first := seen.setdefault(folded_name(value), value)) != value:
            raise NcdError(
                f"The group {by!r} has both {first!r} and {value!r}, which differ only in letter "
                "case or zeros. If they are the same, spell them alike. If not, number the groups."
            )
