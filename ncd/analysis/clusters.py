"""The samples' groups as numbers: levels, covariates and clusters."""

import re

import numpy as np
import pandas as pd

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import folded_name, natural_order
from ncd.stats import constants
from ncd.stats.design import Clusters
from ncd.stats.fixed import fixes
from ncd.store.activations import Activations

# More samples than this would not change a test, and would fill the budget with bookkeeping.
_MOST_SAMPLES = 2**20
# Recordings keep dates as text. "NaT" is a missing one.
_DATE = re.compile(r"\d{4}-\d\d-\d\d|NaT$")
_WHO_OR_WHERE = re.compile(
    r"(subject|speaker|patient|participant|person|author|animal|donor|session|site|hospital|clinic"
    r"|cent(er|re)|scanner|device|batch)s?|.+[ _.-]id",
    re.IGNORECASE,
)


def clusters_of(acts: Activations, name: str) -> Clusters:
    """The clusters that a column names."""
    check_clusters(acts, name)
    samples = evenly_spaced(acts)
    return Clusters(name, samples, *groups_of(acts, name, samples))


def numbered(column: np.ndarray) -> np.ndarray:
    """A group's levels from 0, in the order in which they appear, and -1 where it is unknown."""
    numbers, values = pd.factorize(column)
    is_known = ~is_unknown(np.asarray(values))
    return np.append(np.where(is_known, is_known.cumsum() - 1, -1), -1).astype(np.int32)[numbers]


def covariate(column: np.ndarray, is_asked: bool) -> np.ndarray | None:
    """A group's values, if they are measurements and no names.

    Whole numbers may be codes. They count here only if `within` asks for them, and hardly repeat.
    """
    if column.dtype.kind not in "f" + "iu" * is_asked:
        return None
    distinct = pd.unique(column[np.isfinite(column)])
    is_fine = len(distinct) > constants.FEW_VALUES and (distinct % 1).any()
    if is_fine or (is_asked and 4 * len(distinct) > 3 * len(column)):
        return np.where(np.isfinite(column), column, np.nan).astype(float)
    return None


def whole_numbers(column: np.ndarray) -> np.ndarray | None:
    """A group's values, if they are dates or whole numbers that may be measurements, such as ages.

    Numbers that count up from 0 or 1 without a gap are codes.
    """
    if column.dtype.kind == "U" and _DATE.match(column[(column != "").argmax()]):
        dates = pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601")
        column = np.asarray((dates - dates.min()).total_seconds()).round()
    if column.dtype.kind not in "iuf":
        return None
    distinct = pd.unique(column[known := np.isfinite(column)]).astype(float)
    if len(distinct) <= constants.FEW_VALUES or (distinct % 1).any():
        return None
    is_code = distinct.min() in (0, 1) and np.ptp(distinct) < len(distinct)
    return None if is_code else np.where(known, column, np.nan).astype(float)


def names_someone(column: str) -> bool:
    """Whether a column's name says that its values are who or where, however few they are."""
    return bool(_WHO_OR_WHERE.fullmatch(column))


def check_clusters(acts: Activations, name: str | None) -> None:
    """Refuse a name that is neither `"item"` nor a group. None leaves the choice to ncd."""
    if name not in (None, "item", *acts.groups):
        raise unknown("group", name, ("item", *acts.groups))


def groups_of(
    acts: Activations,
    by: str,
    samples: np.ndarray | slice = slice(None),
    argument: str = "by",
    *,
    judged: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's group as an index, and the groups' values in natural order.

    Values count as they are spelled. If each is `judged` on its own, a slip would halve a person.
    Otherwise an attribute of recorded people, such as their age, may be unknown for some of them,
    who then form one group.
    """
    if not isinstance(by, str):
        raise NcdError(
            f"`{argument}` must be the name of one group, not {by!r}. The groups are: "
            f"{listing(acts.groups)}."
        )
    column = acts.column(by)[samples]
    people = (numbered(acts.column(k)[samples]) for k in acts.groups if names_someone(k))
    if (lacking := is_unknown(column)).any() and (
        judged
        or argument != "by"
        or names_someone(by)
        or not any(each.min() >= 0 and fixes(each, numbered(column)) for each in people)
    ):
        row = acts.source_rows()[samples][lacking.argmax()]
        hint = (
            " If `by` was left out, ncd chose this group because it largely fixes a concept, and "
            "`exempt` can leave it out."
        )
        raise NcdError(
            f"The group {by!r} is unknown for {acts.describe_row(row)}, and `{argument}` needs it. "
            f"Fill it in, or leave such samples out with `select`."
            + (hint if argument == "by" and not judged else "")
        )
    if column.dtype.kind not in "OUT":
        values, index = np.unique(column, return_inverse=True)
        return index, values
    index, values = pd.factorize(column.astype(object, copy=False))
    if judged and by in acts.groups:
        _check_spelling(by, values, index, acts.column("item")[samples])
    order = np.array(sorted(range(len(values)), key=lambda i: natural_order(str(values[i]))))
    return np.argsort(order)[index], values[order]


def evenly_spaced(acts: Activations, most: int | None = None) -> np.ndarray:
    """All samples, or if there are too many for a test, evenly spaced ones of each huge class."""
    if len(acts) <= (most := min(most or _MOST_SAMPLES, _MOST_SAMPLES)):
        return np.arange(len(acts))
    pieces, sizes = np.split(acts.codes, range(2**18, len(acts), 2**18)), acts.class_counts()
    quota = np.minimum(sizes, max(most // int(np.count_nonzero(sizes)), 1))
    kept, before = [], np.zeros_like(sizes)
    for piece in pieces:
        ranks = before[piece] + pd.Series(piece).groupby(piece).cumcount().to_numpy()
        kept.append(ranks * quota[piece] % sizes[piece] < quota[piece])
        before += np.bincount(piece, minlength=len(sizes))
    return np.flatnonzero(np.concatenate(kept))


def only_samples(acts: Activations, samples: np.ndarray) -> Activations:
    """The activations of some sorted samples."""
    is_all = len(samples) == len(acts)
    return acts if is_all else acts.select(np.bincount(samples, minlength=len(acts)) > 0)


def is_unknown(column: np.ndarray) -> np.ndarray:
    """Where a group has NaN or empty text."""
    return column == "" if column.dtype.kind in "OUT" else column != column


def _check_spelling(by: str, values: np.ndarray, index: np.ndarray, items: np.ndarray) -> None:
    """Refuse look-alike names of whole items' sources. What varies inside items is a word."""
    seen: dict[str, str] = {}
    for value in values:
        if (first := seen.setdefault(folded_name(value), value)) != value:
            if not fixes(pd.factorize(items)[0], index):
                return
            raise NcdError(
                f"The group {by!r} has both {first!r} and {value!r}, which differ only in letter "
                "case or zeros. If they are the same, spell them alike. If not, number the groups."
            )
