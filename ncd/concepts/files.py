"""Concept tables in files: the choice of format, and the formats made of rows."""

import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from ncd import tables
from ncd.concepts import documents
from ncd.concepts.grid import BLANK, UNKNOWN, Grid, Places, check_size, from_cells, mark_of
from ncd.concepts.sources import CLASS_HEADERS
from ncd.core.errors import LimitError, NcdError
from ncd.tables import Row
from ncd.tables.delimited import SEPARATORS
from ncd.tables.rows import HEADER_ROWS, MAX_XLSX_BYTES

_DOCUMENTS = (".json", ".yaml", ".yml")
_DELIMITED = {".csv": ",", ".tsv": "\t"}
_NOTES = re.compile(r"(note|comment|remark|description|example)s?", re.IGNORECASE)
_LAYOUT = "Put the concepts' names in one row, and under it a row per class, its name first."


def read_grid(path: Path, sheet: str | None, encoding: str, absent: str | None) -> Grid:
    """Read a concept table in the format that its extension names."""
    if path.suffix.lower() in _DOCUMENTS:
        with tables.about(path):
            return documents.read_document(path, encoding, absent)
    rows = tables.read_rows(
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
    marked = (
        any(mark_of(cell) not in (BLANK, UNKNOWN) for cell in row.cells[1:])
        for row in rows[: 2 * HEADER_ROWS]
    )
    return any(marked) or _is_class_header(rows[0]) if rows else False


def _rows_grid(rows: list[Row], absent: str | None) -> Grid:
    start = _header_index(rows[:HEADER_ROWS])
    header, body = rows[start], rows[start + 1 :]
    check_size(len(body), sum(map(bool, header.cells)) - 1)
    filled = tables.used_columns(header, body)
    first, used = _roles(header, {index: [row.cells[index] for row in body] for index in filled})
    if start and not any((above := rows[start - 1].cells)[: filled[0] + 1]) and _filled(above) > 1:
        raise NcdError(
            f"Rows {rows[start - 1].number} and {header.number} both look like headers. "
            "Keep one, with names such as 'vowel:nasal'."
        )
    return from_cells(
        [row.cells[first] for row in body],
        [header.cells[column] for column in used],
        [[row.cells[column] for column in used] for row in body],
        Places(lambda row: f"row {body[row].number}", lambda column: f"column {used[column] + 1}"),
        absent,
    )


def _roles(header: Row, columns: dict[int, list[str]]) -> tuple[int, list[int]]:
    """Pick the column of classes and those of concepts. A column of notes is neither."""

    def spelled(index: int) -> set[int]:
        return set(map(mark_of, set(columns[index])))

    def could_be_classes(index: int) -> bool:
        return len(set(columns[index]) - {""}) == len(columns[index])

    first, *rest = columns
    rest = [
        index
        for index in rest
        if not (_NOTES.fullmatch(header.cells[index]) and spelled(index) <= {BLANK, UNKNOWN})
    ]
    if not could_be_classes(first) and UNKNOWN not in spelled(first):
        named = [index for index in rest if could_be_classes(index) and UNKNOWN in spelled(index)]
        if len(named) == 1 and header.cells[first].casefold() not in CLASS_HEADERS:
            return named[0], [index for index in (first, *rest) if index != named[0]]
    return first, rest


def _header_index(rows: list[Row]) -> int:
    """Find the row with the most names: a title has fewer, and a class's row has marks."""
    if _is_class_header(rows[0]):
        return 0
    names = [sum(mark_of(cell) == UNKNOWN for cell in row.cells[1:]) for row in rows]
    start = names.index(max(names))
    # A title that holds separators can be as wide as the header. An empty row sets it apart.
    for later in range(start + 1, len(rows)):
        if _filled(rows[later].cells) > 1:
            apart = rows[later].number - rows[start].number > later - start
            if apart and names[later] == names[start] == _filled(rows[later].cells[1:]) > 1:
                start = later
            break
    if 2 * names[start] < _filled(rows[start].cells[1:]) or not names[start]:
        start = next((index for index, row in enumerate(rows) if _is_class_header(row)), -1)
    if start < 0:
        raise NcdError(f"No header names the concepts. {_LAYOUT}")
    return start


def _is_class_header(row: Row) -> bool:
    return row.cells[0].casefold() in CLASS_HEADERS and _filled(row.cells) > 1


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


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
