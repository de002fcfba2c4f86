"""`Annotations`: concepts per sample, in a table that is joined to the samples by key."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.concepts.columns import Concept, check_concept_count, encoded, number_concepts
from ncd.core import budget
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name, printable

Names = str | Sequence[str]
# The key of annotations that belong to one recording: the row in its store.
STORED_ROW = "stored row"
_SHOWN = 30


class Annotations:
    """Concepts per sample: attributes, confounds, masks, or the scores of another model.

    A column is true or false, real, categorical (text or a pandas category) or multi-label (lists
    of names). NaN, None and empty text are unknown. Each column is a family of its own. The levels
    of a categorical column are one family, and are named as in `"pos:NOUN"`.

    Args:
        table: A DataFrame, a Series, a dict of columns, or a dense or sparse `rows × concepts`
            matrix.
        names: The names of a matrix's columns.
        on: The column of `acts.samples` that rows are joined by, or several, as in
            `["item", "position"]`. The table has them as columns, or else as its index. The rows of
            a matrix count from 0. `"sample"` is for a table with a row for each of `acts.samples`.
        categorical: Columns of numbers that are codes, such as sites numbered 1, 2 and 3.

    Attributes:
        concepts: Each concept's `name`, `column`, `kind` and `family`.
        on: The names of the keys.
        keys: The key of each row.
        values: A sparse `row × concept` matrix. NaN makes a row unknown for its whole family.
        origin: `"table"`; or `"columns"` or `"recorded"`, if they were taken from a recording.
        recording: The recording that they were taken from or bound to, if any.

    Example:
        >>> import pandas as pd
        >>> people = pd.DataFrame({"speaker": ["a", "b"], "sex": ["f", "m"], "age": [31, 58]})
        >>> ncd.Annotations(people, on="speaker").names
        ('sex:f', 'sex:m', 'age')
    """

    concepts: tuple[Concept, ...]
    on: tuple[str, ...]
    keys: pd.Index
    values: sparse.csc_array
    origin: Literal["table", "columns", "recorded"] = "table"
    recording: str | None = None

    def __init__(
        self,
        table: Any,
        names: Sequence[str] | None = None,
        *,
        on: Names = "item",
        categorical: Names = (),
    ) -> None:
        self.on = tuple(as_list(on))
        if not self.on or not all(isinstance(name, str) for name in self.on):
            raise NcdError(f"`on` names a column of the samples, such as 'speaker', not {on!r}.")
        if isinstance(table, pd.DataFrame | pd.Series | Mapping):
            if names is not None:
                raise NcdError("`names` go with a matrix. A frame's columns have their own.")
            frame = _keyed(_frame(table), self.on)
            self.keys, (concepts, self.values) = frame.index, _of_frame(frame, as_list(categorical))
        elif as_list(categorical):
            raise NcdError("`categorical` goes with a DataFrame. Put the matrix in one.")
        else:
            concepts, self.values = _of_matrix(table, names)
            self.keys = pd.RangeIndex(self.values.shape[0])
        self.concepts = _checked(concepts)
        _check_keys(self.keys, self.on)

    @classmethod
    def recorded(
        cls, names: Sequence[str], values: Any, rows: np.ndarray, recording: str | None
    ) -> Self:
        """What was recorded beside the activations: the `values` of some stored `rows`."""
        values = sparse.csc_array(values)
        concepts = number_concepts(list(names), values)
        # Masks are shares of cells, also where a mask happens to cover only whole ones.
        if any(each.kind == "real" for each in concepts):
            within = ~((values < 0) + (values > 1)).sum(axis=0).astype(bool)
            pairs = zip(concepts, within, strict=True)
            concepts = [each._replace(kind="share") if is_in else each for each, is_in in pairs]
        made = {"origin": "recorded", "recording": recording}
        return cls.of_parts(concepts, values, pd.Index(rows), [STORED_ROW], **made)

    @classmethod
    def of_parts(
        cls,
        concepts: Sequence[Concept],
        values: Any,
        keys: pd.Index,
        on: Sequence[str],
        **rest: Any,
    ) -> Self:
        """Put annotations together from their attributes, as a store or a saved file has them."""
        made = cls.__new__(cls)
        made.concepts, made.values = _checked(concepts), sparse.csc_array(values)
        vars(made).update(keys=keys, on=tuple(on), **rest)
        return made

    @property
    def names(self) -> tuple[str, ...]:
        """The concepts' names, in the table's order."""
        return tuple(each.name for each in self.concepts)

    @property
    def families(self) -> tuple[str, ...]:
        """The family of each name."""
        return tuple(each.family for each in self.concepts)

    def __getitem__(self, columns: Names) -> Self:
        """Keep some columns, or some labels of a multi-label column."""
        wanted = {class_name(name) for name in as_list(columns)}
        known = dict.fromkeys(name for each in self.concepts for name in (each.column, each.family))
        if strangers := sorted(wanted - known.keys()):
            raise unknown("column of annotations", strangers[0], known)
        kept = [i for i, each in enumerate(self.concepts) if wanted & {each.column, each.family}]
        return self.changed(
            concepts=_checked([self.concepts[i] for i in kept]), values=self.values[:, kept]
        )

    def changed(self, **attributes: Any) -> Self:
        """A copy with other values for some attributes."""
        made = copy.copy(self)
        vars(made).update(attributes)
        return made

    def to_frame(self) -> pd.DataFrame:
        """A row per key and a column per concept, as `DataFrame.eval` needs them for a formula.

        Real concepts and the shares of masks are floats. All others are booleans, with NA for
        unknown. Annotations of a recording have a row for each of its samples, in order.
        """
        budget.require(10 * np.prod(self.values.shape), "This frame", "select fewer columns")
        frame = pd.DataFrame(self.values.toarray(), columns=list(self.names))
        for _, own in pd.Series(self.names).groupby(list(self.families)):
            if len(own) > 1:
                frame.loc[frame[own].isna().any(axis=1), own] = np.nan
        flags = [each.name for each in self.concepts if each.kind not in ("real", "share")]
        frame = frame.astype(dict.fromkeys(flags, "boolean"))
        return frame if self.on == (STORED_ROW,) else frame.set_axis(self.keys.set_names(self.on))

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        columns: dict[str, list[Concept]] = {}
        for each in self.concepts:
            columns.setdefault(each.column, []).append(each)
        key = "sample" if self.on == (STORED_ROW,) else " and ".join(self.on)
        count = f"{len(self.concepts):,} concept{'s' * (len(self.concepts) > 1)}"
        lines = [f"Annotations: {count}, in {len(self):,} rows by {key}"]
        for name, own in list(columns.items())[:_SHOWN]:
            levels = listing((each.name.removeprefix(f"{name}:") for each in own), 6)
            kinds = {"binary": "true or false", "real": "real", "share": "share of a cell"}
            kinds |= {"level": f"one of {levels}", "tag": f"any of {levels}"}
            lines.append(f"  {name}: {kinds[own[0].kind]}")
        lines += [f"  and {len(columns) - _SHOWN:,} more columns"] * (len(columns) > _SHOWN)
        return "\n".join(map(printable, lines))


def _frame(table: Any) -> pd.DataFrame:
    if isinstance(table, pd.Series) and table.name is None:
        raise NcdError("The Series has no name, which its concept needs. Use `rename`.")
    try:
        frame = pd.DataFrame(table)
    except ValueError as error:
        raise NcdError(f"The annotations are not columns of equal length: {error}.") from error
    names = list(map(class_name, frame.columns))
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise NcdError(
            f"The annotations repeat the columns {listing(repeated)}. Rename one of each."
        )
    return frame.set_axis(names, axis=1)


def _keyed(frame: pd.DataFrame, on: tuple[str, ...]) -> pd.DataFrame:
    """The frame with its keys as the index."""
    levels = [name for name in on if name in frame.index.names and name not in frame]
    if all(name in frame or name in levels for name in on):
        return (
            frame.reset_index(levels).set_index(list(on)) if levels else frame.set_index(list(on))
        )
    alike = [name for name in frame if str(name).casefold() in {key.casefold() for key in on}]
    unnamed = isinstance(frame.index, pd.RangeIndex) and on not in (("item",), ("sample",))
    if alike or unnamed or frame.index.nlevels != len(on):
        raise NcdError(
            f"The annotations need the key {listing(on)} as a column or as their index. Their "
            f"columns are {listing(frame.columns, 12)}."
        )
    return frame


def _of_frame(frame: pd.DataFrame, categorical: list[str]) -> tuple[list[Concept], Any]:
    if strangers := [name for name in categorical if name not in frame]:
        raise unknown("column of annotations", strangers[0], frame.columns)
    check_concept_count(frame.shape[1])
    parts = [encoded(str(name), column, name in categorical) for name, column in frame.items()]
    concepts = [each for own, _ in parts for each in own]
    return concepts, sparse.hstack([values for _, values in parts], "csc") if parts else None


def _of_matrix(table: Any, names: Sequence[str] | None) -> tuple[list[Concept], sparse.csc_array]:
    if isinstance(table, str | os.PathLike):
        raise NcdError(f"To read a file, use ncd.Annotations.read({str(Path(table))!r}).")
    if hasattr(table, "detach"):
        table = table.detach().cpu().double().numpy()
    matrix = table if sparse.issparse(table) else np.asarray(table)
    matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise NcdError(
            f"A matrix of annotations is rows × concepts of numbers, not {matrix.dtype} of the "
            f"shape {matrix.shape}. Put text in a DataFrame."
        )
    listed = as_list(range(matrix.shape[1]) if names is None else names)
    if len(listed) != matrix.shape[1]:
        raise NcdError(f"The matrix has {matrix.shape[1]:,} columns, for {len(listed):,} names.")
    check_concept_count(len(listed))
    if not sparse.issparse(matrix):
        return _of_frame(_frame(pd.DataFrame(matrix, columns=listed, copy=False)), [])
    values = sparse.csc_array(matrix, dtype=float, copy=True)
    values.sum_duplicates()
    values.eliminate_zeros()
    return number_concepts(list(map(class_name, listed)), values), values


def _checked(concepts: Sequence[Concept]) -> tuple[Concept, ...]:
    names = [each.name for each in concepts]
    if not names:
        raise NcdError("The annotations have no concept. They need a column beside their key.")
    check_concept_count(len(names))
    if "" in names:
        raise NcdError("A column of the annotations has no name. Give each one a name.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise NcdError(f"These concepts are named twice: {listing(repeated)}. Rename one of each.")
    return tuple(concepts)


def _check_keys(keys: pd.Index, on: tuple[str, ...]) -> None:
    name = " and ".join(on)
    if (blank := keys.to_frame().isna().any(axis=1).to_numpy()).any():
        raise NcdError(f"Row {blank.argmax()} of the annotations has no {name}. Fill it in.")
    if keys.has_duplicates:
        raise NcdError(
            f"The annotations have several rows for the {name} "
            f"{listing(keys[keys.duplicated()].unique())}. Keep one row for each, or join on more "
            "columns, as in on=['item', 'position']."
        )
