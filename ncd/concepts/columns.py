"""Turns one column of annotations into concepts: true or false, real, or a set of levels."""

from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.core.errors import LimitError, NcdError
from ncd.core.names import class_name, natural_order

MAX_CONCEPTS = 30_000

# A share is the part of a cell that a mask covers. A tag is one label of a multi-label column.
Kind = Literal["binary", "real", "share", "level", "tag"]
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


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


def encoded(
    name: str, column: "pd.Series[Any]", categorical: bool
) -> tuple[list[Concept], sparse.csc_array]:
    """A column's concepts, and their `row × concept` values with NaN for unknown.

    Of a categorical column, the first level alone holds the NaN.
    """
    if column.dtype.kind in "cmM":
        raise NcdError(
            f"The column {name!r} holds {column.dtype}. Turn it into numbers, or leave it out."
        )
    if not categorical and not isinstance(column.dtype, pd.CategoricalDtype):
        if column.dtype.kind in "biuf":
            return _numbers(name, column)
        if column.dtype == object:
            kinds = set(map(type, column.dropna()))
            if any(issubclass(kind, _COLLECTIONS) for kind in kinds):
                return _tags(name, column)
            numeric = [issubclass(kind, Real | np.bool_) for kind in kinds]
            if all(numeric):
                return _numbers(name, column)
            if any(numeric):
                text = next(cell for cell in column.dropna() if not isinstance(cell, Real))
                raise NcdError(
                    f"The column {name!r} mixes numbers with text, such as {text!r:.40}. Write NaN "
                    f"for what is unknown, or pass categorical={name!r}."
                )
    return _levels(name, column)


def number_concepts(names: list[str], values: sparse.csc_array) -> list[Concept]:
    """Columns of numbers. One of nothing but 0, 1 and NaN is true or false."""
    found = []
    for name, start, stop in zip(names, values.indptr, values.indptr[1:], strict=False):
        own = values.data[start:stop]
        if np.isinf(own).any():
            raise NcdError(
                f"The column {name!r} has an infinite value. Write NaN if it is unknown."
            )
        found.append(Concept(name, name, "real" if ((own < 1) | (own > 1)).any() else "binary"))
    return found


def check_concept_count(count: int, cause: str = "Use fewer at a time.") -> None:
    """Refuse more concepts than the stated limit."""
    if count > MAX_CONCEPTS:
        raise LimitError(
            f"There are {count:,} concepts, and the limit is {MAX_CONCEPTS:,}. {cause}"
        )


def _numbers(name: str, column: "pd.Series[Any]") -> tuple[list[Concept], sparse.csc_array]:
    values = column.to_numpy(float, na_value=np.nan)
    rows = np.flatnonzero(values != 0).astype(np.int32)
    bounds = np.array([0, len(rows)], np.int32)
    matrix = sparse.csc_array((values[rows], rows, bounds), shape=(len(values), 1))
    return number_concepts([name], matrix), matrix


def _levels(name: str, column: "pd.Series[Any]") -> tuple[list[Concept], sparse.csc_array]:
    levels, codes = _coded(name, column)
    if not levels:
        return _numbers(name, pd.Series(np.nan, column.index))
    entries = np.where(codes < 0, np.nan, 1), (np.arange(len(codes)), codes.clip(0))
    matrix = sparse.csc_array(entries, shape=(len(codes), len(levels)))
    return [Concept(f"{name}:{level}", name, "level") for level in levels], matrix


def _tags(name: str, column: "pd.Series[Any]") -> tuple[list[Concept], sparse.csc_array]:
    cells = column.reset_index(drop=True)
    each = cells.dropna().explode()
    tags, codes = _coded(name, each)
    rows = each.index.to_numpy()[codes >= 0]
    entries = np.ones(len(rows)), (rows, codes[codes >= 0])
    matrix = sparse.csc_array(entries, shape=(len(cells), len(tags))).minimum(1)
    unknown = sparse.csc_array(np.where(cells.isna(), np.nan, 0)[:, None])
    matrix = matrix + unknown @ sparse.csc_array(np.ones((1, len(tags))))
    return [Concept(f"{name}:{tag}", name, "tag") for tag in tags], sparse.csc_array(matrix)


def _coded(name: str, column: "pd.Series[Any]") -> tuple[list[str], np.ndarray]:
    """The distinct names in natural order, and each cell's index in them. Blank is -1."""
    where, distinct = pd.factorize(column)
    check_concept_count(len(distinct), f"They are the values of {name!r}. Leave that column out.")
    # A column of whole numbers turns into floats as soon as it has one NaN.
    spelled = [
        class_name(int(each) if isinstance(each, float) and each.is_integer() else each)
        for each in distinct
    ]
    names = sorted(set(spelled) - {""}, key=natural_order)
    return names, np.append(pd.Index(names).get_indexer(pd.Index(spelled)), -1)[where]
