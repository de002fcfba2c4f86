"""Reads annotations from a file, and its cells as truths, numbers, levels or labels.

A column is text that is indexed by its file's row numbers. Each distinct cell is read once.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ncd.concepts.columns import (
    STATES,
    check_keys,
    check_not_free_text,
    key_names,
    keyed,
    truths_among,
)
from ncd.core.checks import as_list
from ncd.core.errors import NcdError
from ncd.core.names import class_name, folded_name
from ncd.tables import about, read_table
from ncd.tables.numeric import decimal_marks, number_readings, numbers

# What pandas calls a column without a header, also when it saves that column again.
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")
_TOTAL = re.compile(r"(Grand )?([Tt]otals?|TOTALS?)|Sum|SUM|Mean|Average")
_WHOLE = r"-?(?:0|[1-9][0-9]{0,17})"
_NO_FRACTION = r"^(-?[0-9]+)[.,](?:00?|0{4,})$"
_UNKNOWN = {"", "n/a", "#n/a", "<na>", "n.a."}
# These are also North America, sodium, a syllable, the code of a language, and so on.
_MOSTLY_UNKNOWN = {"na", "nan", "null"}
_DECIMAL_OR_UNKNOWN = r"(?:-?[0-9]{1,30}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?|NA|)"
_NO_LABEL = {"-", "none", "[]", "()", "{}", "set()"}
_SEPARATOR = re.compile("[;,|]")
# A list or an array, as pandas saves it.
_LISTED = re.compile(r"""[\[({](?:\s*(?:'[^']*'|"[^"]*"|\d+\b),?)+\s*[\])}]""")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+)""")

Counts = Mapping[str, int]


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
            typed[name] = _read_labels(table[name], asked.missing)
        elif name in asked.categorical:
            typed[name] = _read_codes(table[name], asked.missing)
        else:
            typed[name] = _read_values(table[name], asked.missing, marks)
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
    rows = pd.RangeIndex(1, len(frame) + 1)
    check_keys(frame.index, asked.on, rows)
    frame = frame if asked.columns is None else frame[[n for n in asked.columns if n in frame]]
    for name, column in frame.items():
        is_text = pd.api.types.is_string_dtype(column.dropna())
        if asked.missing and (is_text or column.dtype.kind in "iuf"):
            spellings = asked.missing if is_text else _missing_numbers(asked.missing)
            frame[name] = column = column.mask(column.isin(spellings))
        if name in asked.multi_label and is_text:
            text = column.astype(object).fillna("").map(class_name).set_axis(rows)
            frame[name] = _read_labels(text, []).to_numpy()
    return frame


def _read_values(column: "pd.Series[str]", missing: list[str] | None, marks: set[str]) -> Any:
    """Read a column as what most of its cells are. `marks` are the file's decimal marks."""
    # Measurements are all distinct, and as programs write them they need no look at each cell.
    if missing is None and "," not in marks and column.str.fullmatch(_DECIMAL_OR_UNKNOWN).all():
        return column.mask(column.isin(["", "NA"])).astype(float)
    counts = _counts(column, missing)
    plain = {cell: n for cell, n in counts.items() if not _is_unknown(cell)}
    if (truths := _truths(column, plain)) is not None:
        return column.map(truths).astype(float)
    is_percent = all(cell.endswith("%") for cell in plain)
    if is_percent or _are_numbers(plain):
        known = column.where(np.array([cell in plain for cell in column.tolist()], bool), "")
        try:
            read = numbers(known.str.rstrip("%") if is_percent else known, marks=marks)
        except NcdError as error:
            raise NcdError(f"{error} {_mends(column)}") from None
        return read / 100 if is_percent else read
    counts = _names(column, counts, missing)
    check_not_free_text(str(column.name), list(counts), np.fromiter(counts.values(), int))
    for cell in counts:
        parts = _split(cell)
        if parts != [cell] and (_LISTED.fullmatch(cell) or any(part in counts for part in parts)):
            raise NcdError(
                f"{_place(column, cell)} looks like several labels. Pass "
                f"multi_label={column.name!r} to split it, or categorical={column.name!r} not to."
            )
    return column.map(_spellings(column, counts)).astype("category")


def _read_codes(column: "pd.Series[str]", missing: list[str] | None) -> Any:
    """Read levels as they are spelled. Among whole numbers, 1, 01 and 1.0 are one level."""
    counts = _counts(column, missing)
    plain = [cell for cell in counts if not _is_unknown(cell)]
    if all(re.fullmatch(r"[0-9]+([.,]00?)?", cell) for cell in plain):
        whole = {cell: re.sub("[.,].*", "", cell) for cell in plain}
        commonest = {folded_name(text): text for text in reversed(whole.values())}
        spelled = {cell: commonest[folded_name(text)] for cell, text in whole.items()}
        return column.map(spelled).astype("category")
    return column.map({name: name for name in _names(column, counts, missing)}).astype("category")


def _read_labels(column: "pd.Series[str]", missing: list[str] | None) -> "pd.Series[Any]":
    """Read each cell as a list of labels."""
    cells = _counts(column, missing)
    lists = {cell: [] if cell.casefold() in _NO_LABEL else _split(cell) for cell in cells}
    counts: dict[str, int] = {}
    for cell, own in lists.items():
        for label in own:
            counts[label] = counts.get(label, 0) + cells[cell]
    spelled = _spellings(column, _names(column, counts, missing))
    lists = {
        cell: [spelled[label] for label in own if label in spelled]
        for cell, own in lists.items()
        if not own or any(label in spelled for label in own)
    }
    return pd.Series([lists.get(cell) for cell in column.tolist()], column.index, object)


def _missing_numbers(missing: list[str] | None) -> list[float]:
    """The numbers among the spellings of unknown: -999 also stands for -999.0."""
    found = (number_readings(each).get(".", math.nan) for each in missing or ())
    return list(filter(math.isfinite, found))


def _counts(column: "pd.Series[str]", missing: list[str] | None) -> Counts:
    """How often each cell occurs, the commonest first, without those that are `missing`."""
    counts = column.value_counts()
    cells = counts.index.str.lower()
    kept = counts[(cells != "") & ~cells.isin([each.lower() for each in missing or ()])]
    if sentinels := _missing_numbers(missing):
        amounts = pd.to_numeric(kept.index.to_series().str.replace(",", "."), errors="coerce")
        kept = kept[~amounts.isin(sentinels)]
    return dict(zip(kept.index.tolist(), kept.tolist(), strict=True))


def _is_unknown(cell: str) -> bool:
    return (text := cell.casefold()) in _UNKNOWN or text in _MOSTLY_UNKNOWN


def _truths(column: "pd.Series[str]", counts: Counts) -> dict[str, int] | None:
    """Each cell as 1 or 0, if the column is true or false."""
    if len(counts) > 100:
        return None
    truths = truths_among(counts)
    if len(truths) == len(counts):
        return truths
    sides = {
        truths[cell] for cell in truths if not cell[0].isdigit() and cell.casefold() not in STATES
    }
    if len(sides) == 2 and 2 * sum(counts[cell] for cell in truths) > sum(counts.values()):
        stray = next(cell for cell in counts if cell not in truths)
        raise NcdError(
            f"{_place(column, stray)} is neither true nor false, as most of that column is. "
            f"Correct it, or leave the cell empty. {_mends(column)}"
        )
    return None


def _are_numbers(counts: Counts) -> bool:
    """Whether half of the cells are numbers, or half of the distinct ones. A sample tells."""
    cells = list(counts)
    cells = cells[:500] + cells[500 :: len(cells) // 500 + 1]
    found = [cell for cell in cells if number_readings(cell.rstrip("%"))]
    weight, total = (sum(counts[cell] for cell in each) for each in (found, cells))
    return 2 * len(found) >= len(cells) or 2 * weight >= total


def _names(column: "pd.Series[str]", counts: Counts, missing: list[str] | None) -> Counts:
    """Leave out what means unknown. "NA" among "EU" and "AS" may not, and is refused."""
    if missing is not None:
        return counts
    names = {cell: n for cell, n in counts.items() if not _is_unknown(cell)}
    for cell in counts:
        if cell.casefold() in _MOSTLY_UNKNOWN and (like := _first_like(cell, names)):
            raise NcdError(
                f"{_place(column, cell)} may mean unknown, or be a name as {like!r} is. Pass "
                f"missing={cell!r} if it is unknown, or missing=[] if it is a name."
            )
    return names


def _first_like(cell: str, names: Iterable[str]) -> str | None:
    """A name of the same length and letter case, or an abbreviation beside "NA"."""
    case = list(map(str.isupper, cell))
    for name in filter(str.isalpha, names):
        is_abbreviation = cell == "NA" and name.isupper() and 2 <= len(name) <= 5
        if is_abbreviation or list(map(str.isupper, name)) == case:
            return name
    return None


def _spellings(column: "pd.Series[str]", counts: Counts) -> dict[str, str]:
    """Map names that differ only in case or spaces to their commonest spelling."""
    folded = {name: " ".join(name.casefold().split()) for name in counts}
    is_sex = set(folded.values()) <= {"f", "m"}
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        first = commonest.setdefault(folded[name], name)
        # Case tells short codes apart: the phones E and e, or the genotypes AA and Aa.
        if first != name and len(name) < 3 and not is_sex:
            raise NcdError(
                f"{_place(column, name)} differs from {first!r} only in letter case. Spell them "
                f"alike, or pass categorical={column.name!r} if they are two levels."
            )
    return {name: " ".join(commonest[folded[name]].split()) for name in counts}


def _split(cell: str) -> list[str]:
    if _LISTED.fullmatch(cell):
        parts = ["".join(groups) for groups in _ITEM.findall(cell)]
    else:
        parts = _SEPARATOR.split(cell)
    return list(filter(None, map(str.strip, parts)))


def _place(column: "pd.Series[str]", text: str) -> str:
    """Point at the first cell that is this text, or that has it as a label."""
    found = column == text
    row = (found if found.any() else column.map(lambda cell: text in _split(cell))).idxmax()
    return f"{text[:60]!r} in row {row}, column {column.name!r}"


def _mends(column: "pd.Series[str]") -> str:
    return (
        "Words for unknown can be listed in `missing=`. For a column of codes or names, pass "
        f"categorical={column.name!r}."
    )
