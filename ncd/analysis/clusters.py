"""Groups of samples, and the independent unit that tests, controls and bands move whole."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import folded_name, natural_order
from ncd.stats.cells import Cells
from ncd.stats.scoring import Traits
from ncd.store.activations import Activations

# More samples than this would not change a test, and would fill the budget with bookkeeping.
_MOST_SAMPLES = 2**20
# A few exceptions, or wrong labels, do not make a speaker's samples independent.
NEARLY_FIXED, EXACTLY, MANY_GROUPS = 0.5, 1 - 1e-9, 8


class Units(NamedTuple):
    """The samples that tests draw on, each with its independent unit.

    Attributes:
        name: The column of `acts.samples` that the units come from.
        samples: Rows of `acts.samples`: all of them, or evenly spaced ones of each huge class.
        numbers: The unit of each of those, as an index into `values`.
        values: The units, as the column spells them.
    """

    name: str
    samples: np.ndarray
    numbers: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, acts: Activations, name: str) -> "Units":
        """The units that a column names."""
        check_unit(acts, name)
        samples = _evenly_spaced(acts)
        return cls(name, samples, *groups_of(acts, name, samples))

    @classmethod
    def coarsest(cls, acts: Activations, traits: Traits, usable: np.ndarray) -> "Units":
        """The items; or, if coarser groups fix a concept, the coarsest of those groups."""
        found = cls.of(acts, "item")
        table = np.where(usable[:, None], traits.cells, np.nan)
        name, count, labels = "item", len(found.values), acts.codes[found.samples]
        for group, numbers in coarser_groups(acts, found, most_unknown=1 / 2):
            known, size = numbers >= 0, numbers.max() + 1
            explained = Cells.of(labels[known], numbers[known]).explained(table)
            if size < count and explained >= (NEARLY_FIXED if size >= MANY_GROUPS else EXACTLY):
                name, count = group, size
        return found if name == "item" else cls.of(acts, name)


def is_unknown(column: np.ndarray) -> np.ndarray:
    """Where a group has NaN or empty text."""
    return column == "" if column.dtype.kind in "OUT" else column != column


def numbered(column: np.ndarray) -> np.ndarray:
    """Each sample's value as a number from 0, or -1 where it is unknown."""
    numbers, known = np.full(len(column), -1, np.int32), ~is_unknown(column)
    numbers[known] = pd.factorize(column[known])[0]
    return numbers


def is_measurement(column: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether a column has real values that repeat only by luck, and so name no groups."""
    known = numbers >= 0
    is_real = column.dtype.kind == "f" and bool((column[known] % 1).any())
    return is_real and 2 * (numbers.max() + 1) > known.sum()


def fixes(units: np.ndarray, values: np.ndarray) -> bool:
    """Whether each unit has just one value."""
    one = np.zeros(int(units.max()) + 1, values.dtype)
    one[units] = values
    return bool((one[units] == values).all())


def coarser_groups(
    acts: Activations, items: Units, most_unknown: float = 0
) -> Iterator[tuple[str, np.ndarray]]:
    """The groups that have fewer values than there are items, with each sample's as a number.

    A group that follows from the class, such as its name, tells nothing more and is left out.
    """
    labels = acts.codes[items.samples]
    for group in acts.groups:
        numbers = numbered(column := acts.column(group)[items.samples])
        if (~(known := numbers >= 0)).mean() > most_unknown or is_measurement(column, numbers):
            continue
        if numbers.max() + 1 < len(items.values) and not fixes(labels[known], numbers[known]):
            yield group, numbers


def check_unit(acts: Activations, name: str | None) -> None:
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
        raise NcdError(
            f"The group {by!r} is unknown for {acts.describe_row(row)}, and `{argument}` needs it. "
            "Fill it in, or leave such samples out with `select`."
            + " If `by` was left out, ncd chose this group because it largely fixes a concept."
            * (argument == "by")
        )
    if column.dtype.kind not in "OUT":
        values, index = np.unique(column, return_inverse=True)
        return index, values
    index, values = pd.factorize(column.astype(object, copy=False))
    if by in acts.groups:
        _check_spelling(by, values)
    order = np.array(sorted(range(len(values)), key=lambda i: natural_order(str(values[i]))))
    return np.argsort(order)[index], values[order]


def _check_spelling(by: str, values: np.ndarray) -> None:
    seen: dict[str, str] = {}
    for value in values:
        if (first := seen.setdefault(folded_name(value), value)) != value:
            raise NcdError(
                f"The group {by!r} has both {first!r} and {value!r}, which differ only in letter "
                "case or zeros. If they are the same, spell them alike. If not, number the groups."
            )


def _evenly_spaced(acts: Activations) -> np.ndarray:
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
