"""Finds a table's header and body among a file's rows."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.errors import NcdError, listing
from ncd.core.files import FilePath
from ncd.core.names import class_name
from ncd.tables.delimited import SEPARATORS, text_rows
from ncd.tables.numeric import number_readings
from ncd.tables.rows import HEADER_ROWS, MAX_BYTES, Row, about, read_bytes, read_text


def read_table(
    path: FilePath,
    *,
    columns: Iterable[str] = (),
    sheet: str | None = None,
    encoding: str = "utf-8",
    unnamed: str = "column {}",
) -> pd.DataFrame:
    r"""Read a CSV, TSV or xlsx file as stripped NFC strings, indexed by the file's row numbers.

    `columns` are required headers. They match without regard to case or outer spaces, come back
    spelled as asked, and settle which row is the header and which sheet is the table. A column
    without a header is named by `unnamed` and its number.

    Example:
        >>> ncd.tables.write_file("ratings.csv", b"Speaker;Severity\n007;2,5\n")
        >>> ncd.tables.read_table("ratings.csv", columns=["speaker"]).to_dict("records")
        [{'speaker': '007', 'Severity': '2,5'}]
    """
    asked = [columns] if isinstance(columns, str) else list(columns)

    def has_header(rows: list[Row]) -> bool:
        return any(not _missing(asked, row) for row in rows[:HEADER_ROWS])

    rows = read_rows(path, sheet=sheet, encoding=encoding, is_table=has_header)
    return table_of(rows, path, asked, unnamed)


def table_of(
    rows: list[Row], path: FilePath, asked: list[str], unnamed: str = "column {}"
) -> pd.DataFrame:
    """What `read_table` makes of a file's rows."""
    with about(path):
        header, body = split_header(rows, lambda row: -len(_missing(asked, row)))
        if missing := _missing(asked, header):
            first = "" if header.cells[0] else ", after a column without a name"
            raise NcdError(
                f"There is no column {listing(missing)}. Row {header.number} has "
                f"{listing(filter(None, header.cells), 20)}{first}. Add or rename the column."
            )
        used = used_columns(header, body)
        spelling = {_folded(name): name for name in asked}
        names = [header.cells[index] or unnamed.format(index + 1) for index in used]
        names = [spelling.get(_folded(name), name) for name in names]
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise NcdError(f"Row {header.number} repeats {listing(repeated)}. Rename one of each.")
    index = pd.Index(np.fromiter((row.number for row in body), np.int64, len(body)), name="row")
    columns = {name: [row.cells[i] for row in body] for name, i in zip(names, used, strict=True)}
    return pd.DataFrame(columns, index, dtype=str)


def read_rows(
    path: FilePath,
    *,
    sheet: str | None = None,
    encoding: str = "utf-8",
    is_table: Callable[[list[Row]], bool] = bool,
    separators: str = SEPARATORS,
) -> list[Row]:
    r"""Return a file's non-empty rows as `(number, cells)`, titles and header included.

    `is_table` says whether some rows could be the table sought. It picks among a workbook's
    sheets, and among the `separators` that a text file may use.

    Example:
        >>> ncd.tables.write_file("rows.csv", b"name;age\n\nann;31\n")
        >>> ncd.tables.read_rows("rows.csv")[1]
        Row(number=3, cells=['ann', '31'])
    """
    file = Path(path).expanduser()
    with about(path):
        if file.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
            raise NcdError("This format cannot be read. Save the table as .xlsx or CSV UTF-8.")
        if file.suffix.lower() in (".xlsx", ".xlsm"):
            from ncd.tables.workbook import workbook_rows  # openpyxl is slow to import

            rows = workbook_rows(read_bytes(file, MAX_BYTES), sheet, is_table)
        else:
            rows = text_rows(read_text(file, encoding=encoding), separators, is_table)
        if not rows:
            raise NcdError("The table is empty. It needs a header and rows under it.")
    return rows


def split_header(rows: list[Row], score: Callable[[Row], Any]) -> tuple[Row, list[Row]]:
    """Return the header and the rows under it. `score` says how much a row looks like a header.

    Of the rows with the best score, the header is the first that is not a title. A title stops
    short of the table's right edge, or leaves most of it unnamed.
    """
    most = max(map(score, rows[:HEADER_ROWS]))
    best = [row for row in rows[:HEADER_ROWS] if score(row) == most]
    reach = statistics.median_high(map(_reach, best))
    least = statistics.median_low(row.filled for row in best) - 1
    header = next((row for row in best if _reach(row) >= reach and row.filled >= least), best[0])
    if any(number_readings(cell) for cell in header.cells if cell):
        # Numbers suggest data, under a header that lacks some names.
        header = next((row for row in best if row.filled > 1), header)
    return header, rows[rows.index(header) + 1 :]


def used_columns(header: Row, body: Sequence[Row]) -> list[int]:
    """List the columns that hold anything, and refuse a row that does not fit its header."""
    width = _reach(header)
    for number, cells in body:
        if len(cells) < width:
            raise NcdError(
                f"Row {number} has {len(cells)} cells, but the header in row {header.number} has "
                f"{width}. Give each column a cell, even an empty one, or remove the row."
            )
        if len(cells) > width and any(cells[width:]):
            extra = next(index for index in range(width, len(cells)) if cells[index])
            raise NcdError(
                f"Row {number} has {cells[extra][:60]!r} in column {extra + 1}, past the header "
                f"in row {header.number}. Name that column, or quote text that holds a separator."
            )
    return [i for i in range(width) if header.cells[i] or any(row.cells[i] for row in body)]


def _missing(names: list[str], header: Row) -> list[str]:
    found = set(map(_folded, header.cells))
    return [name for name in names if _folded(name) not in found]


def _folded(name: str) -> str:
    return class_name(name).casefold()


def _reach(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)
