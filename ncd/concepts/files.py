"""Concept tables in files: the choice of format, and the formats made of rows."""

import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from ncd import tables
from ncd.concepts import documents
from ncd.concepts.grid import (
    BLANK,
    CLASS_HEADERS,
    UNKNOWN,
    Grid,
    Places,
    check_size,
    from_cells,
    holds_classes,
    mark_of,
)
from ncd.core.errors import LimitError, NcdError
from ncd.tables.delimited import SEPARATORS
from ncd.tables.reading import read_rows, split_header, used_columns
from ncd.tables.rows import HEADER_ROWS, MAX_XLSX_BYTES, Row

_DOCUMENTS = (".json", ".yaml", ".yml")
_DELIMITED = {".csv": ",", ".tsv": "\t"}
_NOTES = re.compile(r"(note|comment|remark|description|example)s?", re.IGNORECASE)
_LAYOUT = "Put the concepts' names in one row, and under it a row per class, its name first."


def read_grid(path: Path, sheet: str | None, encoding: str, absent: str | None) -> Grid:
    """Read a concept table in the format that its extension names."""
    if path.suffix.lower() in _DOCUMENTS:
        with tables.about(path):
            return documents.read_document(path, encoding, absent)
    rows = read_rows(
        path, sheet=sheet, encoding=encoding, is_table=_has_marks, separators=SEPARATORS + " "
    )
    with tables.about(path):
        return _rows_grid(rows, absent)


def write_grid(grid: Grid, path: Path, overwrite: bool) -> None:
    """Write a concept table in the format that the extension names."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITED:
        frame = pd.DataFrame(_cells(grid), columns=["class", *grid.names], dtype=object)
        tables.write_csv(frame, path, overwrite=overwrite, separator=_DELIMITED[suffix])
    elif suffix == ".xlsx":
        tables.write_file(path, _workbook(grid), overwrite=overwrite)
    elif suffix in _DOCUMENTS:
        tables.write_file(path, documents.document_bytes(grid, suffix), overwrite=overwrite)
    else:
        raise NcdError(f"{path}: End the name in .csv, .tsv, .xlsx, .json or .yaml.")


def _has_marks(rows: list[Row]) -> bool:
    """Tell a concept table, even a faulty one, from a sheet of notes."""
    return any(map(_marks, rows[: 2 * HEADER_ROWS])) or any(map(_is_class_header, rows[:1]))


def _rows_grid(rows: list[Row], absent: str | None) -> Grid:
    header, body = _header_and_body(rows)
    check_size(len(body), header.filled - 1)
    columns = {i: [row.cells[i] for row in body] for i in used_columns(header, body)}
    first, used = _roles(header, columns)
    return from_cells(
        columns[first],
        [header.cells[column] for column in used],
        [[row.cells[column] for column in used] for row in body],
        Places(lambda row: f"row {body[row].number}", lambda column: f"column {used[column] + 1}"),
        absent,
    )


def _header_and_body(rows: list[Row]) -> tuple[Row, list[Row]]:
    header, body = split_header(rows, _header_score)
    # A title that holds separators can be as wide as the header. An empty row sets it apart.
    apart = body and body[0].number > header.number + 1
    if apart and _names(body[0]) > 1 and not _marks(body[0]):
        header, *body = body
    if not any(_header_score(header)):
        raise NcdError(f"No header names the concepts. {_LAYOUT}")
    titles = rows[: rows.index(header)]
    if lost := [row for row in titles if _marks(row) > 1]:
        raise NcdError(f"Row {lost[0].number} has marks, but no header above it. {_LAYOUT}")
    left = min(row.cells.index(next(filter(None, row.cells))) for row in (header, *body[:1]))
    if titles and titles[-1].filled > 1 and not any(titles[-1].cells[: left + 1]):
        raise NcdError(
            f"Rows {titles[-1].number} and {header.number} both look like headers. "
            "Keep one, with names such as 'vowel:nasal'."
        )
    return header, body


def _roles(header: Row, columns: dict[int, list[str]]) -> tuple[int, list[int]]:
    """Pick the column of classes and those of concepts. A column of notes is neither."""
    marks = {index: set(map(mark_of, cells)) for index, cells in columns.items()}
    notes = {
        i for i in columns if _NOTES.fullmatch(header.cells[i]) and marks[i] <= {BLANK, UNKNOWN}
    }
    kept = [index for index in columns if index not in notes]
    first = min(columns)
    # The classes come first, unless that column repeats itself and holds marks or notes.
    repeats = len(set(columns[first])) < len(columns[first])
    if repeats and (first in notes or UNKNOWN not in marks[first]):
        first = next((index for index in kept if holds_classes(columns[index])), first)
    return first, [index for index in kept if index != first]


def _header_score(row: Row) -> tuple[int, int]:
    """Prefer the most names, then the fewest marks: a title has fewer names, a class has marks."""
    if _names(row) >= max(_marks(row), 1):
        return _names(row), -_marks(row)
    return 0, _is_class_header(row)  # beside the word "class", even 1 and no are names


def _names(row: Row) -> int:
    return sum(mark_of(cell) == UNKNOWN for cell in row.cells[1:])


def _marks(row: Row) -> int:
    return sum(mark_of(cell) not in (BLANK, UNKNOWN) for cell in row.cells[1:])


def _is_class_header(row: Row) -> bool:
    return row.cells[0].casefold() in CLASS_HEADERS and row.filled > 1


def _cells(grid: Grid) -> list[list[object]]:
    marks = np.array([0, 1, None])[np.nan_to_num(grid.matrix, nan=2).astype(np.int8)]
    return [[name, *row] for name, row in zip(grid.classes, marks.tolist(), strict=True)]


def _workbook(grid: Grid) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    for name in (*grid.classes, *grid.names):
        if len(name) > 32_767 or re.search("[\0-\b\v-\x1f\ufffe\uffff]", name):
            raise NcdError(f"An xlsx cell cannot hold the name {name[:60]!r}. Write JSON instead.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("concepts")
    sheet.freeze_panes = "B2"

    def text(name: str) -> object:
        cell = WriteOnlyCell(sheet, name)
        cell.data_type, cell.number_format = "s", "@"
        return cell

    sheet.append([text(name) for name in ("class", *grid.names)])
    for label, *marks in _cells(grid):
        sheet.append([text(str(label)), *marks])
    book.save(buffer := io.BytesIO())
    if sum(part.file_size for part in zipfile.ZipFile(buffer).infolist()) > MAX_XLSX_BYTES:
        raise LimitError("As xlsx, the table is too large to be read back. Write CSV.")
    return buffer.getvalue()
