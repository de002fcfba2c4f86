"""Read tables as people save them (CSV, TSV, xlsx), and write CSV that holds no formula.

table = ncd.tables.read_table("ratings.xlsx", columns=["speaker", "severity"])
severity = ncd.tables.numbers(table["severity"])
"""

import csv
import io
import itertools
import math
import os
import re
import secrets
import statistics
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd
import webencodings

from ncd.errors import LimitError, NcdError, listing, unknown
from ncd.names import class_name

MAX_BYTES = 64 * 2**20
MAX_XLSX_BYTES = 128 * 2**20  # once unpacked
MAX_CELLS = 10_000_000
MAX_ROWS = 2**20
HEADER_ROWS = 100  # a header is sought among this many non-empty rows

_SEPARATORS = "\t;,|"  # in order of preference: a comma may be a decimal mark
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_SIGNS = str.maketrans("−–－＋．，", "---+.,")
_NUMBER_FORMS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([,\s'’]\d{3})+)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([.\s'’]\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}

FilePath = str | os.PathLike[str]


class Row(NamedTuple):
    """A row's number in its file, counted from 1, and its cells from the first column on."""

    number: int
    cells: list[str]


def read_table(
    path: FilePath,
    *,
    columns: Iterable[str] = (),
    sheet: str | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read a CSV, TSV or xlsx file as stripped NFC strings, indexed by the file's row numbers.

    `columns` are required headers. They match without regard to case or outer spaces, come back
    spelled as asked, and settle which row is the header and which sheet is the table.
    """
    asked = {_folded(name): name for name in ([columns] if isinstance(columns, str) else columns)}

    def matches(row: Row) -> int:
        return len(asked.keys() & map(_folded, row.cells))

    def has_header(rows: list[Row]) -> bool:
        return any(matches(row) == len(asked) for row in rows[:HEADER_ROWS])

    rows = read_rows(path, sheet=sheet, encoding=encoding, is_table=has_header)
    with about(path):
        top = rows[:HEADER_ROWS]
        most = max(map(matches, top))
        header = _first_wide([row for row in top if matches(row) == most])
        if most < len(asked):
            found = set(map(_folded, header.cells))
            raise NcdError(
                f"There is no column {listing(v for k, v in asked.items() if k not in found)}. "
                f"Row {header.number} has {listing(filter(None, header.cells), 20)}. "
                "Add or rename the column."
            )
        body = rows[rows.index(header) + 1 :]
        used = used_columns(header, body)
        names = [header.cells[index] or f"column {index + 1}" for index in used]
        names = [asked.get(_folded(name), name) for name in names]
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise NcdError(f"Row {header.number} repeats {listing(repeated)}. Rename one of each.")
    index = pd.Index([row.number for row in body], name="row", dtype="int64")
    return pd.DataFrame([[row.cells[i] for i in used] for row in body], index, names, dtype=str)


def read_rows(
    path: FilePath,
    *,
    sheet: str | None = None,
    encoding: str = "utf-8",
    is_table: Callable[[list[Row]], bool] = bool,
) -> list[Row]:
    """Return a file's non-empty rows as `(number, cells)`, titles and header included.

    `is_table` says whether some rows could be the table sought. It picks among a workbook's
    sheets, and among the separators that a text file may use.
    """
    file = Path(path).expanduser()
    with about(path):
        if file.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
            raise NcdError("This format cannot be read. Save the table as .xlsx or CSV UTF-8.")
        if file.suffix.lower() in (".xlsx", ".xlsm"):
            rows = _workbook_rows(_read_bytes(file, MAX_BYTES), sheet, is_table)
        else:
            rows = _text_rows(read_text(file, encoding=encoding), is_table)
        if not rows:
            raise NcdError("The table is empty. It needs a header and rows under it.")
    return rows


def read_text(path: FilePath, *, encoding: str = "utf-8", limit: int = MAX_BYTES) -> str:
    """Read a text file of at most `limit` bytes. A byte-order mark overrides `encoding`."""
    mend = "Save it as UTF-8 (in Excel: CSV UTF-8, or xlsx)."
    try:
        text: str = webencodings.decode(_read_bytes(Path(path), limit), encoding, "strict")[0]
    except LookupError:
        raise NcdError(f"The encoding {encoding!r} is unknown. Try 'windows-1252'.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NcdError(f"Line {line} is not in the {error.encoding} encoding. {mend}") from None
    if "\0" in text:
        raise NcdError(f"The file holds NUL bytes, so it is not in the {encoding} encoding. {mend}")
    return text


def used_columns(header: Row, body: Sequence[Row]) -> list[int]:
    """List the columns that hold anything, and refuse a row that does not fit its header."""
    width = _reach(header)
    for number, cells in body:
        if len(cells) < width:
            raise NcdError(
                f"Row {number} has {len(cells)} cells, but the header in row {header.number} has "
                f"{width}. Give each column a cell, even an empty one, or remove the row."
            )
        if any(cells[width:]):
            extra = next(index for index in range(width, len(cells)) if cells[index])
            raise NcdError(
                f"Row {number} has {cells[extra][:60]!r} in column {extra + 1}, past the header "
                f"in row {header.number}. Name that column, or quote text that holds a separator."
            )
    return [i for i in range(width) if header.cells[i] or any(row.cells[i] for row in body)]


def numbers(column: "pd.Series[Any]") -> "pd.Series[float]":
    """Turn a column of `read_table` into floats. Empty cells and NA become NaN.

    The decimal mark is a point or a comma. "1,234" is refused unless the column's other cells
    show decimal commas, and "1.234" is refused if they do.
    """
    readings = [_readings(cell) for cell in column]
    marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
    values = []
    for (row, cell), reading in zip(column.items(), readings, strict=True):
        mark = "," if "," in str(cell) else "."
        options = set(reading.values())
        if len(options) > 1 and (marks or {"."}) == {mark}:
            options = {reading[mark]}
        if len(options) != 1:
            cause = "is not a number. Correct it, or leave the cell empty."
            if options:
                cause = "is ambiguous. Write decimals with a point, and no thousands separator."
            raise NcdError(f"{str(cell)[:60]!r} in row {row}, column {column.name!r} {cause}")
        values.append(options.pop())
    return pd.Series(values, index=column.index, name=column.name, dtype="float64")


def write_csv(
    frame: pd.DataFrame,
    path_or_file: FilePath | TextIO,
    *,
    overwrite: bool = False,
    separator: str = ",",
) -> None:
    """Write a frame's columns, and its index where that has a name, as UTF-8 CSV.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table`
    takes off again. Numbers stay numbers.
    """
    if named := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(named)
    cells = [frame.iloc[:, index].array for index in range(frame.shape[1])]
    rows: Iterable[Any] = itertools.chain([frame.columns], zip(*cells, strict=True))
    text = "".join((separator.join(map(_csv_cell, row)) or '""') + "\n" for row in rows)
    if isinstance(path_or_file, str | os.PathLike):
        # Without a byte-order mark, Excel shows anything beyond ASCII as mojibake.
        data = text.encode("ascii" if text.isascii() else "utf-8-sig")
        write_file(path_or_file, data, overwrite=overwrite)
    else:
        path_or_file.write(text)


def write_file(path: FilePath, data: bytes, *, overwrite: bool = False) -> None:
    """Write a whole file or nothing. An existing one is replaced only with `overwrite`."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    draft = target.parent / f".ncd-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise NcdError(f"{path} is not a plain file. Choose another path.")
        if target.exists() and not overwrite:
            raise NcdError(f"{path} exists. Choose another path, or pass overwrite=True.")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise NcdError(f"{path} cannot be written: {error.strerror}.") from error


@contextmanager
def about(path: FilePath) -> Iterator[None]:
    """Put a file's path before the message of any `NcdError` raised inside."""
    try:
        yield
    except NcdError as error:
        error.args = (f"{path}: {error}",)
        raise


def _folded(name: str) -> str:
    return class_name(name).casefold()


def _reach(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)


def _first_wide(rows: list[Row]) -> Row:
    """Skip titles: they stop short of the table's right edge, or leave most of it unnamed."""
    reach = statistics.median_high(map(_reach, rows))
    filled = [sum(map(bool, row.cells)) for row in rows]
    least = statistics.median_low(filled) - 1
    wide = (
        r for r, count in zip(rows, filled, strict=True) if _reach(r) >= reach and count >= least
    )
    header = next(wide, rows[0])
    if any(_readings(cell) for cell in header.cells if cell):
        # Numbers suggest data, under a header that lacks some names.
        return next((row for row, count in zip(rows, filled, strict=True) if count > 1), header)
    return header


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise NcdError(f"The file cannot be read: {error.strerror}. Check the path.") from error
    _check_limit(len(data), limit, "bytes")
    return data


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"The file is past the limit of {limit:,} {what}. Split or trim it.")


def _text_rows(text: str, is_table: Callable[[list[Row]], bool]) -> list[Row]:
    _check_limit(max(map(text.count, "\r\n")), MAX_ROWS, "rows")
    _check_limit(max(map(text.count, _SEPARATORS)) + text.count("\n"), MAX_CELLS, "cells")
    if declared := re.match(r'"?sep=([\t;,|])"?(?=[\r\n])', text, re.IGNORECASE):
        return list(_split(text[declared.end() :], declared[1]))

    def fit(separator: str) -> tuple[bool, float]:
        try:
            rows = list(itertools.islice(_split(text, separator), 2 * HEADER_ROWS))
        except NcdError:
            return False, math.ulp(0)  # wins only where nothing splits, to report its error
        if separator == "," and _one_column_of_decimals(rows):
            return False, -1
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return is_table(rows), max(widths.values(), default=0) / max(len(rows), 1)

    return list(_split(text, max(_SEPARATORS, key=fit)))


def _one_column_of_decimals(rows: list[Row]) -> bool:
    split = [",".join(row.cells) for row in rows if len(row.cells) > 1]
    decimals = all(re.fullmatch(r"[-−]?\d+,\d+", text) for text in split)
    return decimals and bool(split) and len(rows[0].cells) == 1


def _split(text: str, separator: str) -> Iterator[Row]:
    # The text has no NUL, so this last line ends up inside a cell only if a quote is left open.
    lines = itertools.chain(io.StringIO(text, newline=""), ["\n", "\0"])
    number = 0
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            number += 1
            if any(cells := [_unescaped(class_name(cell)) for cell in cells]):
                yield Row(number, cells)
    except csv.Error:
        pass
    raise NcdError(
        f"Row {number + 1} opens a quote that is never closed, or has a cell of more than "
        f"{csv.field_size_limit():,} characters. Close the quote, or shorten the cell."
    )


def _unescaped(cell: str) -> str:
    return cell[1:].lstrip() if cell.startswith("'") and _FORMULA.match(cell) else cell


def _csv_cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    text = str(value)
    if isinstance(value, Real):
        return "'-inf" if text == "-inf" else text
    if _FORMULA.match(text):
        text = "'" + text
    # A spreadsheet may split on another separator than ours, so all of them are quoted.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[\t;,|"\r\n]', text) else text


def _readings(cell: Any) -> dict[str, float]:
    """Map each decimal mark under which the cell is a number to that number."""
    text = str(cell).strip().casefold().translate(_SIGNS)
    if pd.isna(cell) or text in _MISSING:
        return dict.fromkeys(_NUMBER_FORMS, math.nan)
    readings = {}
    for mark, form in _NUMBER_FORMS.items():
        if form.fullmatch(text) and re.match(r"[^e]*?\d", text):
            value = float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
            if math.isfinite(value):
                readings[mark] = value
    return readings


def _workbook_rows(
    data: bytes, sheet: str | None, is_table: Callable[[list[Row]], bool]
) -> list[Row]:
    try:
        with warnings.catch_warnings():
            # openpyxl warns of styles and extensions that it would lose on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            sheets = dict(_sheets(data, sheet))
    except (NcdError, MemoryError):
        raise
    except Exception as error:  # a damaged workbook raises zip, XML, key, type and value errors
        raise NcdError(f"This is not a readable xlsx workbook ({error}). Save it again.") from error
    tables = [name for name, (rows, _) in sheets.items() if rows and is_table(rows)]
    tables = tables or [name for name, (rows, fault) in sheets.items() if rows or fault]
    if len(tables) > 1:
        raise NcdError(
            f"Several sheets could be the table: {listing(tables)}. "
            "Name one with sheet=, or save it as a file of its own."
        )
    rows, fault = sheets[tables[0]] if tables else ([], "")
    if fault:
        raise NcdError(fault)
    return rows


def _sheets(data: bytes, only: str | None) -> Iterator[tuple[str, tuple[list[Row], str]]]:
    """Yield each visible sheet's name, its rows, and what is wrong with it, if anything."""
    from openpyxl import load_workbook

    archive = zipfile.ZipFile(io.BytesIO(data))
    unpacked = sum(part.file_size for part in archive.infolist())
    _check_limit(unpacked, MAX_XLSX_BYTES, "bytes unpacked")
    with (
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
        closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
    ):
        if only is not None and only not in values.sheetnames:
            raise unknown("sheet", only, values.sheetnames)
        # Programs that cannot compute store 0 for every formula, and ask for a recalculation.
        stale = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
        spent: Counter[str] = Counter()
        for sheet, twin in zip(values.worksheets, formulas.worksheets, strict=True):
            if sheet.title == only or (only is None and sheet.sheet_state == "visible"):
                xml = archive.read(sheet._worksheet_path)
                _spend(spent, len(xml), "bytes unpacked")
                has_formulas = re.search(rb"<(\w+:)?f[ >/]", xml)
                rows, fault = _sheet_rows(sheet, twin if has_formulas else None, bool(stale), spent)
                width = max((len(row.cells) for row in rows), default=0)
                for row in rows:
                    _spend(spent, width - len(row.cells), "cells")
                    row.cells.extend([""] * (width - len(row.cells)))
                _fill_merged(rows, xml, spent)
                yield sheet.title, (rows, fault)


def _spend(spent: Counter[str], count: int, what: str) -> None:
    spent[what] += count
    limit = {"rows": 4 * MAX_ROWS, "cells": MAX_CELLS}.get(what, MAX_XLSX_BYTES)
    _check_limit(spent[what], limit, what)


def _sheet_rows(sheet: Any, twin: Any, stale: bool, spent: Counter[str]) -> tuple[list[Row], str]:
    for each in filter(None, (sheet, twin)):
        each.reset_dimensions()  # the stored size is often wrong, and would cut the table
    rows, fault = [], ""
    sources = twin.iter_rows() if twin else itertools.repeat(())
    for number, (cells, written) in enumerate(zip(sheet.iter_rows(), sources, strict=False), 1):
        _spend(spent, 1, "rows")
        _spend(spent, len(cells), "cells")
        for cell, source in zip(cells, written, strict=False):
            missing = cell.value is None and cell.data_type != "str"
            if source.data_type == "f" and (missing or (stale and cell.value == 0)):
                fault = fault or (
                    f"The formula in row {number}, column {source.column} ({source.coordinate}) "
                    "has no stored value. Open the workbook in a spreadsheet, and save it again."
                )
        if any(texts := [_cell_text(cell) for cell in cells]):
            rows.append(Row(number, texts))
    return rows, fault


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0{2,30}", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # shown as 007
    if cell.is_date:
        return str(value).removesuffix(" 00:00:00")
    return class_name(value)


def _fill_merged(rows: list[Row], xml: bytes, spent: Counter[str]) -> None:
    """Give a merged cell's value to every cell that it covers, unless it is a title."""
    from openpyxl.worksheet.cell_range import CellRange

    cells_of = dict(rows)
    for reference in re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml):
        left, top, right, bottom = CellRange(reference.decode()).bounds
        first = cells_of.get(top, [])
        _spend(spent, len(first), "cells")
        if left > len(first) or (right > left and sum(map(bool, first)) == 1):
            continue
        span = min(right, len(first)) - left + 1
        _spend(spent, span * (bottom - top + 1), "cells")
        for number in range(top, bottom + 1):
            if number in cells_of:
                cells_of[number][left - 1 : left - 1 + span] = [first[left - 1]] * span
