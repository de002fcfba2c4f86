"""Annotations in files: from the table in a file to a frame of typed columns."""

import re
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from ncd.concepts import cells
from ncd.concepts.keys import check_keys, key_names, keyed
from ncd.core.checks import as_list
from ncd.core.errors import NcdError
from ncd.core.names import class_name
from ncd.tables import about, read_table
from ncd.tables.numeric import decimal_marks, number_readings

# What pandas calls a column without a header, also when it saves that column again.
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")
_TOTAL = re.compile(r"(Grand )?([Tt]otals?|TOTALS?)|Sum|SUM|Mean|Average")
_WHOLE = r"-?(?:0|[1-9][0-9]{0,17})"
_NO_FRACTION = r"^(-?[0-9]+)[.,](?:00?|0{4,})$"


class Request(NamedTuple):
    """The arguments of `Annotations.read` that name columns and cells."""

    on: tuple[str, ...]
    columns: list[str] | None
    categorical: list[str]
    multi_label: list[str]
    missing: list[str] | None

    @classmethod
    def of(cls, on: Any, columns: Any, categorical: Any, multi_label: Any, missing: Any) -> Self:
        """Check the arguments. A column keeps the first of its spellings among them."""
        keys = key_names(on)
        spelling = {name.casefold(): name for name in keys}

        def spelled(names: Any) -> list[str]:
            given = map(class_name, as_list(names))
            own = dict.fromkeys(spelling.setdefault(name.casefold(), name) for name in given)
            return [name for name in own if name not in keys]

        chosen, codes, tagged = map(spelled, (columns, categorical, multi_label))
        if both := [name for name in codes if name in tagged]:
            raise NcdError(f"{both[0]!r} is in `categorical` and in `multi_label`. Choose one.")
        return cls(
            keys,
            None if columns is None else list(dict.fromkeys([*chosen, *codes, *tagged])),
            codes,
            tagged,
            None if missing is None else list(map(class_name, as_list(missing))),
        )

    @property
    def named(self) -> list[str]:
        """The columns that the file must have, beside its key."""
        return self.columns or [*self.categorical, *self.multi_label]


def read_frame(path: Path, asked: Request, sheet: str | None, encoding: str) -> pd.DataFrame:
    """Read the format that the extension names, with the keys as the index."""
    if path.suffix.lower() in (".parquet", ".pq"):
        with about(path):
            return _parquet(path, asked)
    required = [*asked.on, *asked.named]
    table = read_table(
        path, columns=required, sheet=sheet, encoding=encoding, unnamed="Unnamed: {}"
    )
    with about(path):
        return _typed(table if asked.columns is None else table[required], asked)


def _typed(table: pd.DataFrame, asked: Request) -> pd.DataFrame:
    # A last row of totals would make a column of 0 and 1 real. Were it a key, the join would say.
    if len(table) > 1 and _TOTAL.fullmatch(table[asked.on[0]].iloc[-1].rstrip(":")):
        table = table.iloc[:-1]
    keys = pd.DataFrame({name: _key(table[name]) for name in asked.on}).set_index([*asked.on]).index
    check_keys(keys, asked.on, table.index)
    names = [name for name in table.columns if name not in asked.on]
    for name in filter(_UNNAMED.fullmatch, names.copy()):
        if name not in asked.named:
            _check_row_numbers(table[name])
            names.remove(name)
    return typed_columns(table[names], asked).set_axis(keys)


def typed_columns(table: pd.DataFrame, asked: Request) -> pd.DataFrame:
    """Read columns of text as truths, numbers, levels or lists of labels."""
    names = list(table.columns)
    plain = [name for name in names if name not in (*asked.categorical, *asked.multi_label)]
    marks = decimal_marks(map(number_readings, set(table[plain].head(200).to_numpy().flat)))
    typed = {}
    for name in names:
        if name in asked.multi_label:
            typed[name] = cells.labels(table[name], asked.missing)
        elif name in asked.categorical:
            typed[name] = cells.codes(table[name], asked.missing)
        else:
            typed[name] = cells.values(table[name], asked.missing, marks)
    return pd.DataFrame(typed, table.index)


def _key(column: "pd.Series[str]") -> "pd.Series[Any]":
    """Whole numbers if all are, and otherwise text: "007" and "NA" are keys as they stand."""
    text = column.mask(column.isin(["#N/A", "<NA>"]), "")
    whole = text.str.replace(_NO_FRACTION, r"\1", regex=True)
    return whole.astype("int64") if whole.str.fullmatch(_WHOLE).all() else text


def _check_row_numbers(column: "pd.Series[str]") -> None:
    """pandas and R save their row numbers under no header, and only those can be left out."""
    if not (column.is_unique and column.str.fullmatch(_WHOLE).all()):
        row, cell = next(iter(column[column != ""].items()), (column.index[0], ""))
        raise NcdError(
            f"{cell[:60]!r} in row {row} is in a column that has no name. Name that column, "
            "or choose others with `columns=`."
        )


def _parquet(path: Path, asked: Request) -> pd.DataFrame:
    from ncd.tables.parquet import read_parquet

    frame = read_parquet(path, asked.named, asked.on, only=asked.columns is not None)
    frame = keyed(frame.rename(columns=class_name), asked.on)
    check_keys(frame.index, asked.on, rows := pd.RangeIndex(1, len(frame) + 1))
    frame = frame if asked.columns is None else frame[[n for n in asked.columns if n in frame]]
    for name, column in frame.items():
        is_text = pd.api.types.is_string_dtype(column.dropna())
        if asked.missing and (is_text or column.dtype.kind in "iuf"):
            spellings = asked.missing if is_text else cells.missing_numbers(asked.missing)
            frame[name] = column = column.mask(column.isin(spellings))
        if name in asked.multi_label and is_text:
            text = column.astype(object).fillna("").map(class_name).set_axis(rows)
            frame[name] = cells.labels(text, []).to_numpy()
    return frame
