"""The columns of a frame of annotations: its keys, and the concepts that the others give."""

import datetime
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.concepts.matrices import ENTRY_BYTES, Entries, entries, from_entries
from ncd.core import budget
from ncd.core.checks import as_list
from ncd.core.errors import LimitError, NcdError, listing
from ncd.core.names import class_name, natural_order
from ncd.tables.numeric import number_readings

MAX_CONCEPTS = 30_000
# Past this many values that stand in one row each, text may be comments or identifiers.
_LONE_LEVELS = 50
# Past this many numerals, text may be measurements.
_NUMERAL_LEVELS = 20
_FORMER_INDEX = ("index", "level_0", "Unnamed: 0")
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
# A word of these is a truth only beside its opposite: "f" is also a sex, and "ja" a language.
_PAIRS = (
    "true/false yes/no t/f y/n +/- +/− vrai/faux oui/non wahr/falsch ja/nein ja/nee waar/onwaar "
    "verdadero/falso vero/falso verdadeiro/falso sí/no sì/no sim/não истина/ложь да/нет "
)
# These pairs are also levels of longer scales, so a third word, such as "neutral", is no slip.
_STATES = "present/absent presence/absence with/without positive/negative pos/neg on/off"
STATES = _STATES.replace("/", " ").split()

# A share is the part of a cell that a mask covers. A tag is one label of a multi-label column.
Kind = Literal["binary", "real", "share", "level", "tag"]
Encoded = tuple[list["Concept"], sparse.csc_array]
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
_NUMBERS = (Real, Decimal, np.bool_)
_UNFIT = (dict, complex, datetime.date, datetime.time, datetime.timedelta)


class Concept(NamedTuple):
    """One concept of a column.

    Attributes:
        name: The column's name, or `column:level`.
        column: The column that it comes from.
    """

    name: str
    column: str
    kind: Kind

    @property
    def family(self) -> str:
        """A categorical column's levels are one family, and any other concept is its own."""
        return self.column if self.kind == "level" else self.name


def key_names(on: Any) -> tuple[str, ...]:
    """Check the argument `on`."""
    names = tuple(as_list(on))
    is_text = all(isinstance(name, str) for name in names)
    if not names or not is_text or len(set(names)) < len(names):
        raise NcdError(f"`on` names a column of the samples, such as 'speaker', not {on!r}.")
    return names


def keyed(frame: pd.DataFrame, on: tuple[str, ...]) -> pd.DataFrame:
    """The frame with its keys as the index."""
    index = frame.index
    if all(name in frame or name in index.names for name in on):
        keys = [frame[name] if name in frame else index.get_level_values(name) for name in on]
        index = pd.MultiIndex.from_arrays(keys) if len(on) > 1 else pd.Index(keys[0])
        return frame.drop(columns=list(on), errors="ignore").set_axis(index)
    alike = {key.casefold() for key in on} & {name.casefold() for name in frame.columns}
    misplaced = any(name in on and name != key for name, key in zip(index.names, on, strict=False))
    # pandas numbers the rows of any frame, and keeps those numbers through filters and sorts.
    numbered = index.name is None and index.dtype.kind == "i" and on not in (("item",), ("sample",))
    if alike or misplaced or numbered or index.nlevels != len(on):
        raise NcdError(
            f"The annotations need the key {listing(on)} as a column, or as the name of their "
            f"index (see `rename_axis`). Their columns are {listing(frame.columns, 12)}."
        )
    if index.name is None and (former := [name for name in _FORMER_INDEX if name in frame]):
        raise NcdError(
            f"The annotations have the column {former[0]!r}, which pandas makes of a former index. "
            f"If it holds the {on[0]}, rename it to {on[0]!r}. If the present index does, drop it."
        )
    return frame


def check_keys(keys: pd.Index, on: Sequence[str], rows: pd.Index | None = None) -> None:
    """Refuse a blank or repeated key. `rows` are the numbers of a file's rows."""
    rows = pd.RangeIndex(len(keys)) if rows is None else rows
    if not len(keys):
        raise NcdError("The annotations have no row. They need one for each key.")
    for level, name in enumerate(on):
        own = keys.get_level_values(level)
        blank = np.asarray(own.isna())
        if own.dtype.kind not in "biuf":
            blank = blank | np.asarray(own.astype(str).str.strip() == "")
        if blank.any():
            raise NcdError(
                f"Row {rows[int(blank.argmax())]} of the annotations has no {name}. Fill it in, or "
                "remove the row."
            )
    if keys.has_duplicates:
        repeated = keys[keys.duplicated()].unique()
        first = rows[np.flatnonzero(repeated[:1].get_indexer(keys) == 0)]
        raise NcdError(
            f"The annotations have several rows for the {' and '.join(on)} {listing(repeated)}: "
            f"{str(repeated.tolist()[0])!r} is in the rows {', '.join(map(str, first[:8]))}. Keep "
            "one row for each, or join on more columns, as in on=['item', 'position']."
        )


def encoded_frame(frame: pd.DataFrame, categorical: Collection[str]) -> Iterator[Encoded]:
    """The concepts and values of a frame's columns, in order."""
    columns = ((str(name), column) for name, column in frame.items())
    # Runs of numbers go together, as making a matrix for each would take most of the time.
    for is_numbers, run in itertools.groupby(
        columns, lambda each: each[1].dtype.kind in "biuf" and each[0] not in categorical
    ):
        if is_numbers:
            yield _numbers(dict(run))
        else:
            yield from (_encoded(name, column, name in categorical) for name, column in run)


def _encoded(name: str, column: "pd.Series[Any]", categorical: bool) -> Encoded:
    """The concepts of a column of codes or objects, and their `row × concept` values.

    NaN is unknown. Of a categorical column, the first level alone holds it.
    """
    if not categorical and (truths := as_truths(column)) is not None:
        return _numbers({name: truths})
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind in "biuf":
        return _levels(name, column, categorical=True)
    if isinstance(column.dtype, pd.StringDtype):
        return _levels(name, column, categorical)
    cells = column.to_numpy(object, copy=True)
    cells[[isinstance(cell, str) and not cell.strip() for cell in cells]] = None
    column = pd.Series(cells, dtype=object)
    kinds = set(map(type, column.dropna()))
    if any(issubclass(kind, _COLLECTIONS) for kind in kinds):
        return _tags(name, column)
    for kind in kinds:
        if issubclass(kind, dict if categorical else _UNFIT):
            raise NcdError(
                f"The column {name!r} holds values of the type {kind.__name__}. Turn it into "
                "numbers or names, or leave it out."
            )
    numeric = [issubclass(kind, _NUMBERS) for kind in kinds]
    if categorical or not any(numeric):
        return _levels(name, column, categorical)
    if not all(numeric):
        text = next(cell for cell in column.dropna() if not isinstance(cell, _NUMBERS))
        raise NcdError(
            f"The column {name!r} mixes numbers with text, such as {text!r:.40}. Write NaN "
            f"for what is unknown, or pass categorical={name!r}."
        )
    return _numbers({name: column})


def truths_among(cells: Iterable[str], alone: bool = False) -> dict[str, int]:
    """The cells that mean 1 or 0. With `alone`, a word needs no opposite beside it."""
    words = {cell: cell.strip().casefold() for cell in cells}
    pairs, seen = (pair.split("/") for pair in (_PAIRS + _STATES).split()), set(words.values())
    paired = [pair for pair in pairs if alone or seen.issuperset(pair)]
    meanings = _TRUTHS | {yes: 1 for yes, _ in paired} | {no: 0 for _, no in paired}
    return {cell: meanings[word] for cell, word in words.items() if word in meanings}


def as_truths(column: "pd.Series[Any]") -> "pd.Series[float] | None":
    """A column of words for true and false as 1, 0 and NaN. Numerals in text stay names."""
    if pd.api.types.infer_dtype(cells := column.dropna().astype(object)) != "string":
        return None
    words = [cell for cell in cells.unique() if cell.strip()]
    truths = truths_among(word for word in words if not word.strip()[0].isdigit())
    return (
        column.astype(object).map(truths).astype(float) if 0 < len(truths) == len(words) else None
    )


def number_concepts(names: list[str], values: sparse.csc_array) -> list[Concept]:
    """Columns of numbers. One of nothing but 0, 1 and NaN is true or false."""
    found = []
    for name, start, stop in zip(names, values.indptr, values.indptr[1:], strict=False):
        own = values.data[start:stop]
        if np.isinf(own).any():
            raise NcdError(
                f"The column {name!r} has an infinite value. Write NaN if it is unknown."
            )
        # The first few values nearly always show that a column is real.
        is_real = any(((x != 0) & (x != 1) & ~np.isnan(x)).any() for x in (own[:8], own))
        found.append(Concept(name, name, "real" if is_real else "binary"))
    return found


def with_unknowns(values: Any, concepts: Sequence[Concept], places: Sequence[int]) -> np.ndarray:
    """Some of the `concepts` in sparse `row × concept` values, as a dense `concept × row`.

    One NaN in the sparse values makes a row unknown for every concept of that family.
    """
    families = pd.factorize(pd.Index([each.family for each in concepts]))[0]
    dense: np.ndarray = values[:, list(places)].toarray(order="F").T.astype(float, copy=False)
    own = families[list(places)]
    # A concept that is a family of its own has its NaN already.
    for family in np.intersect1d(own, np.flatnonzero(np.bincount(families) > 1)):
        members = values[:, families == family].tocoo()
        dense[np.ix_(own == family, members.row[np.isnan(members.data)])] = np.nan
    return dense


def check_not_free_text(name: str, spellings: Any, counts: np.ndarray) -> None:
    """Refuse text of which nearly every value stands in one row only."""
    lone = np.flatnonzero(counts == 1)
    if len(lone) > max(_LONE_LEVELS, 0.8 * len(counts)):
        examples = listing(str(spellings[each])[:40] for each in lone[:2])
        raise NcdError(
            f"The column {name!r} looks like identifiers or free text: {len(lone):,} of its "
            f"values, such as {examples}, are in one row only. Leave it out (`columns=` names "
            f"those to read from a file), or join on it with on={name!r}. For a concept per "
            f"value, pass categorical={name!r}."
        )


def check_concept_count(count: int, cause: str = "Use fewer at a time.") -> None:
    """Refuse more concepts than the stated limit."""
    if count > MAX_CONCEPTS:
        raise LimitError(
            f"There are {count:,} concepts, and the limit is {MAX_CONCEPTS:,}. {cause}"
        )


def _numbers(columns: "dict[str, pd.Series[Any]]") -> Encoded:
    rows = len(next(iter(columns.values())))
    matrix = from_entries(itertools.starmap(_entries, columns.items()), rows)
    return number_concepts(list(columns), matrix), matrix


def _entries(name: str, column: "pd.Series[Any]") -> Entries:
    array = column.array
    if isinstance(array, pd.arrays.SparseArray):
        fill = array.fill_value
        if pd.isna(fill) and array.npoints < len(array):
            raise NcdError(
                f"The sparse column {name!r} is filled with NaN, which would be unknown. Call "
                "`fillna(0)` if it means absent, or else `sparse.to_dense()`."
            )
        if not pd.isna(fill) and fill == 0:
            kept, values = entries(array.sp_values)
            return array.sp_index.indices[kept], values
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return entries(column.to_numpy())
    return entries(column.to_numpy(float, na_value=np.nan))


def _levels(name: str, column: "pd.Series[Any]", categorical: bool) -> Encoded:
    where, distinct = pd.factorize(column)
    if not categorical:
        _check_not_numerals(name, distinct)
        check_not_free_text(name, distinct, np.bincount(where[where >= 0]))
    levels, codes = _coded(name, where, distinct)
    if not levels:
        return _numbers({name: pd.Series(np.nan, column.index)})
    places = np.arange(len(codes), dtype=np.int32), codes.clip(0)
    matrix = sparse.csc_array((np.where(codes < 0, np.nan, 1), places), (len(codes), len(levels)))
    return [Concept(f"{name}:{level}", name, "level") for level in levels], matrix


def _check_not_numerals(name: str, distinct: pd.Index) -> None:
    """Refuse measurements that pandas left as text, for a stray word or decimal commas."""
    first = distinct[:1000].tolist()
    words = [each for each in first if not number_readings(each)]
    if len(first) - len(words) > max(_NUMERAL_LEVELS, len(words)):
        stray = f", beside {listing(words, 3)}" if words else ""
        raise NcdError(
            f"The column {name!r} holds numbers as text{stray}. Convert it with "
            f"`pandas.to_numeric`, or pass categorical={name!r} if they are codes."
        )


def _tags(name: str, cells: "pd.Series[Any]") -> Encoded:
    each = cells.dropna().explode().dropna()
    kinds = set(map(type, each))
    is_nested = any(issubclass(kind, (*_COLLECTIONS, dict)) for kind in kinds)
    if is_nested or (any(issubclass(kind, _NUMBERS) for kind in kinds) and _are_vectors(each)):
        raise NcdError(
            f"The cells of the column {name!r} are vectors or nested, and not lists of labels. "
            "List each row's labels once, or pass the vectors as a matrix with `names`."
        )
    tags, codes = _coded(name, *pd.factorize(each))
    unknown = np.flatnonzero(cells.isna())
    if not tags:
        return _numbers({name: pd.Series(np.where(cells.isna(), np.nan, 0))})
    budget.require(
        4 * ENTRY_BYTES * len(unknown) * len(tags),
        f"The column {name!r}, with {len(tags):,} labels and {len(unknown):,} unknown rows,",
        "give an empty list to the rows that have no label",
    )
    rows = each.index.to_numpy()[codes >= 0]
    shape = len(cells), len(tags)
    matrix = sparse.csc_array((np.ones(len(rows)), (rows, codes[codes >= 0])), shape).minimum(1)
    gaps = from_entries([(unknown, np.full(len(unknown), np.nan))] * len(tags), len(cells))
    return [Concept(f"{name}:{tag}", name, "tag") for tag in tags], matrix + gaps


def _are_vectors(each: "pd.Series[Any]") -> bool:
    """Whether exploded cells are scores, or flags such as [0, 1, 0], and not numbered labels."""
    values = set(each)
    if any(isinstance(value, float | np.floating) and value % 1 for value in values):
        return True
    return values <= {0, 1} and bool(each.reset_index().duplicated().any())


def _coded(name: str, where: np.ndarray, distinct: pd.Index) -> tuple[list[str], np.ndarray]:
    """The names of a factorized column in natural order, and each cell's index. Blank is -1."""
    check_concept_count(len(distinct), f"They are the values of {name!r}. Leave that column out.")
    # A column of whole numbers turns into floats as soon as it has one NaN.
    spelled = [
        class_name(int(each) if isinstance(each, float) and each.is_integer() else each)
        for each in distinct.tolist()
    ]
    names = sorted(set(spelled) - {""}, key=natural_order)
    codes = {level: code for code, level in enumerate(names)}
    return names, np.array([*(codes.get(each, -1) for each in spelled), -1], np.int32)[where]
