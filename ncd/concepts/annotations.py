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

from ncd.concepts.columns import (
    Concept,
    Encoded,
    check_concept_count,
    check_keys,
    encoded_frame,
    key_names,
    keyed,
    number_concepts,
    with_unknowns,
)
from ncd.concepts.matrices import compact, from_matrix
from ncd.core import budget
from ncd.core.checks import as_list
from ncd.core.display import MOST_ROWS, Display, Shown, Table, counted
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.files import FilePath
from ncd.core.names import class_name
from ncd.tables.rows import about

Names = str | Sequence[str]
Origin = Literal["table", "columns", "recorded"]
# The key of annotations that belong to one recording: the row in its store.
STORED_ROW = "stored row"
_KINDS = {
    "binary": "true or false",
    "real": "real",
    "share": "share of a cell",
    "level": "one of {}",
    "tag": "any of {}",
}


class Annotations(Shown):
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
        categorical: Columns of numbers that are codes, such as sites numbered 1, 2 and 3, or of
            text that would be refused as identifiers.

    Attributes:
        concepts: Each concept's `name`, `column`, `kind` and `family`.
        on: The names of the keys.
        keys: The key of each row.
        values: A sparse `row × concept` matrix. NaN makes a row unknown for its whole family.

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
    # Whether they were taken from a recording, and the one that they were taken from or bound to.
    origin: Origin = "table"
    recording: str | None = None
    _INTERNAL = ("changed", "origin", "recorded", "recording")

    def __init__(
        self,
        table: Any,
        names: Sequence[str] | None = None,
        *,
        on: Names = "item",
        categorical: Names = (),
    ) -> None:
        self.on = key_names(on)
        if isinstance(table, pd.DataFrame | pd.Series | Mapping):
            if names is not None:
                raise NcdError("`names` go with a matrix. A frame's columns have their own.")
            frame = keyed(_frame(table), self.on)
            check_keys(frame.index, self.on)
            self.keys = frame.index
            concepts, self.values = _of_frame(frame, categorical)
        elif as_list(categorical):
            raise NcdError("`categorical` goes with a DataFrame. Put the matrix in one.")
        elif len(self.on) > 1:
            raise NcdError(
                f"A matrix has only row numbers, and cannot be joined on {listing(self.on)}. Put "
                "it in a DataFrame with those columns, or pass on='sample'."
            )
        else:
            concepts, self.values = _of_matrix(table, names)
            self.keys = pd.RangeIndex(self.values.shape[0])
            check_keys(self.keys, self.on)
        self.concepts = _checked(concepts)

    @classmethod
    def read(
        cls,
        path: FilePath,
        *,
        on: Names = "item",
        columns: Names | None = None,
        categorical: Names = (),
        multi_label: Names = (),
        missing: Names | None = None,
        sheet: str | None = None,
        encoding: str = "utf-8",
    ) -> Self:
        r"""Read a CSV, TSV, xlsx or Parquet file that has a row per key.

        Args:
            path: The file.
            on: The column that holds the key, or several. Headers match in any letter case.
            columns: The columns to read, beside the key. By default, all.
            categorical: Columns whose cells are levels just as they are spelled, such as codes.
            multi_label: Columns with several labels in a cell, separated by `;`, `,` or `|`.
            missing: What the file writes for unknown, such as `["?", "-999"]`, beside an empty
                cell. With it, even with `[]`, "NA" in a column of names is a name unless listed.
            sheet: The sheet of a workbook, if several could be the table.
            encoding: The encoding of a CSV or TSV file.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("people.csv").write_text("speaker,smoker,age\na,yes,31\nb,no,58\n")
            >>> ncd.Annotations.read("people.csv", on="speaker").names
            ('smoker', 'age')
        """
        from ncd.concepts.annotation_files import Request, read_frame

        asked = Request.of(on, columns, categorical, multi_label, missing)
        frame = read_frame(Path(path).expanduser(), asked, sheet, encoding)
        with about(path):
            return cls(frame, on=asked.on, categorical=asked.categorical)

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
        return cls._of_parts(concepts, values, pd.Index(rows), [STORED_ROW], "recorded", recording)

    @classmethod
    def _of_parts(
        cls,
        concepts: Sequence[Concept],
        values: sparse.csc_array,
        keys: pd.Index,
        on: Sequence[str],
        origin: Origin,
        recording: str | None,
    ) -> Self:
        """Put annotations together from their attributes, as a store or a saved file has them."""
        made = cls.__new__(cls)
        made.concepts, made.values = _checked(concepts), compact(values)
        vars(made).update(keys=keys, on=tuple(on), origin=origin, recording=recording)
        return made

    @property
    def names(self) -> tuple[str, ...]:
        """The concepts' names, in the table's order.

        Example:
            >>> notes = ncd.Annotations({"sex": ["f", "m"], "age": [31, 58]})
            >>> notes.names
            ('sex:f', 'sex:m', 'age')
        """
        return tuple(each.name for each in self.concepts)

    @property
    def families(self) -> tuple[str, ...]:
        """The family of each name.

        Example:
            >>> notes = ncd.Annotations({"sex": ["f", "m"], "age": [31, 58]})
            >>> notes.families
            ('sex', 'sex', 'age')
        """
        return tuple(each.family for each in self.concepts)

    def __getitem__(self, columns: Names) -> Self:
        """Keep some columns, or some labels of a multi-label column."""
        wanted = {class_name(name) for name in as_list(columns)}
        if levels := wanted & {each.name for each in self.concepts if each.kind == "level"}:
            raise NcdError(
                f"{min(levels)!r} is a level, and a column's levels stay together. Name its column."
            )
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

        Example:
            >>> notes = ncd.Annotations({"sex": ["f", "m"], "age": [31, 58]})
            >>> notes.to_frame().eval("`sex:m` & (age > 50)").tolist()
            [False, True]
        """
        budget.require(17 * len(self) * len(self.concepts), "This frame", "select fewer columns")
        dense = with_unknowns(self.values, self.concepts, range(len(self.concepts)))
        columns = {
            each.name: values.astype(float)
            if each.kind in ("real", "share")
            else pd.arrays.BooleanArray(values == 1, np.isnan(values))
            for each, values in zip(self.concepts, dense, strict=True)
        }
        frame = pd.DataFrame(columns, copy=False)
        return frame if self.on == (STORED_ROW,) else frame.set_axis(self.keys.set_names(self.on))

    def __len__(self) -> int:
        return len(self.keys)

    def _display(self) -> Display:
        columns: dict[str, list[Concept]] = {}
        for each in self.concepts:
            columns.setdefault(each.column, []).append(each)
        key = "sample" if self.on == (STORED_ROW,) else " and ".join(self.on)
        title = (
            f"Annotations: {counted(len(self.concepts), 'concept')}, in "
            f"{counted(len(self), 'row')} by {key}"
        )
        rows = []
        for name, own in list(columns.items())[:MOST_ROWS]:
            levels = listing((each.name.removeprefix(f"{name}:") for each in own), 6)
            rows.append([name, _KINDS[own[0].kind].format(levels)])
        hidden = len(columns) - len(rows)
        remarks = [f"{counted(hidden, 'more column')}: `names` lists all."] if hidden else []
        return Display([title], [Table(["column", "values"], rows)], remarks)


def _frame(table: Any) -> pd.DataFrame:
    if isinstance(table, pd.Series) and table.name is None:
        raise NcdError("The Series has no name, which its concept needs. Use `rename`.")
    try:
        frame = pd.DataFrame(table)
    except (ValueError, TypeError) as error:
        raise NcdError(
            f"The annotations must map each concept's name to its column, all of one length "
            f"({error}). For a mapping from keys to values, pass pandas.Series(values, name=...)."
        ) from error
    names = list(map(class_name, frame.columns))
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise NcdError(
            f"The annotations repeat the columns {listing(repeated)}. Rename one of each."
        )
    return frame.set_axis(names, axis=1)


def _of_frame(frame: pd.DataFrame, categorical: Names) -> Encoded:
    codes = set(map(class_name, as_list(categorical)))
    if strangers := sorted(codes - {*frame.columns, *frame.index.names}):
        raise unknown("column of annotations", strangers[0], frame.columns)
    check_concept_count(frame.shape[1])
    parts = list(encoded_frame(frame, codes))
    concepts = list(_checked([each for own, _ in parts for each in own]))
    matrices = [values for _, values in parts]
    return concepts, compact(sparse.hstack(matrices, "csc") if len(parts) > 1 else matrices[0])


def _of_matrix(table: Any, names: Sequence[str] | None) -> Encoded:
    if isinstance(table, str | os.PathLike):
        raise NcdError(f"To read a file, use ncd.Annotations.read({str(Path(table))!r}).")
    if isinstance(names, set | frozenset | Mapping):
        raise NcdError("`names` must be a list, in the order of the matrix's columns.")
    for width in getattr(table, "shape", ())[1:2]:
        check_concept_count(width)
    values = from_matrix(table)
    listed = as_list(range(values.shape[1]) if names is None else names)
    if len(listed) != values.shape[1]:
        raise NcdError(f"The matrix has {values.shape[1]:,} columns, for {len(listed):,} names.")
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
