"""Reads and writes concept tables: as rows in CSV, TSV and xlsx, or as JSON and YAML documents.

In a document, numbers and every YAML scalar are kept as the text that was typed: `no`, `007` and
`1.10` are class names, and only a cell's place in the table makes it a mark.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from ncd import tables
from ncd.concepts.grid import (
    BLANK,
    CLASS_HEADERS,
    UNKNOWN,
    Grid,
    Places,
    check_size,
    concept_name,
    from_cells,
    holds_classes,
    mark_of,
    sets_grid,
)
from ncd.core.errors import LimitError, NcdError, listing
from ncd.core.names import class_name
from ncd.tables.delimited import SEPARATORS
from ncd.tables.reading import read_rows, split_header, used_columns
from ncd.tables.rows import HEADER_ROWS, MAX_BYTES, MAX_XLSX_BYTES, Row

MAX_YAML_BYTES = 16 * 2**20
MAX_VALUES = 10_000_000
MAX_DEPTH = 20

_DOCUMENTS = (".json", ".yaml", ".yml")
_DELIMITED = {".csv": ",", ".tsv": "\t"}
_NOTES = re.compile(r"(note|comment|remark|description|example)s?", re.IGNORECASE)
_LAYOUT = "Put the concepts' names in one row, and under it a row per class, its name first."
_SHAPES = (
    'Write {"classes": [...], "concepts": {concept: [its classes]}}, '
    'or a row per class: {class: {concept: "+"}}.'
)


class _TextLoader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Keeps every scalar as text, as a base loader does, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        """Build one mapping of the file."""
        return _mapping(self.construct_pairs(node, deep), f" from line {node.start_mark.line + 1}")


def read_grid(path: Path, sheet: str | None, encoding: str, absent: str | None) -> Grid:
    """Read a concept table in the format that its extension names."""
    if path.suffix.lower() in _DOCUMENTS:
        with tables.about(path):
            return _read_document(path, encoding, absent)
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
        tables.write_file(path, _document_bytes(grid, suffix), overwrite=overwrite)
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


def _read_document(path: Path, encoding: str, absent: str | None) -> Grid:
    """Read a JSON or YAML file that holds sets of classes, or a row per class."""
    if path.suffix.lower() == ".json":
        document = _json(tables.read_text(path, encoding=encoding))
    else:
        document = _yaml(tables.read_text(path, encoding=encoding, limit=MAX_YAML_BYTES))
    return _document_grid(document, absent)


def _json(text: str) -> Any:
    _check_values(sum(map(text.count, ",[{")))
    try:
        return json.loads(
            text, object_pairs_hook=_mapping, parse_int=str, parse_float=str, parse_constant=str
        )
    except json.JSONDecodeError as error:
        raise NcdError(
            f"Line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise _too_deep() from None


def _yaml(text: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _TextLoader):  # the loader recurses in C, with no limit
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep()
        found = list(filter(None, yaml.load_all(text, _TextLoader)))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = ' A lone "-" needs quotes.' if "sequence entries" in cause else ""
        raise NcdError(f"This is not valid YAML: {cause}.{hint}") from None
    if len(found) > 1:
        raise NcdError("The file holds several YAML documents. Keep one.")
    _check_values(_expanded_size(found, {}))
    return found[0] if found else None


def _expanded_size(value: Any, sizes: dict[int, int]) -> int:
    """Count the values, an alias for all that it stands for, and a long text by its length."""
    if isinstance(value, str):
        return 1 + len(value) // 100
    if id(value) not in sizes:
        parts = chain(value, value.values()) if isinstance(value, dict) else value
        sizes[id(value)] = 1 + sum(_expanded_size(part, sizes) for part in parts)
    return sizes[id(value)]


def _too_deep() -> LimitError:
    return LimitError(f"The file is nested past the limit of {MAX_DEPTH} levels. {_SHAPES}")


def _check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise LimitError(f"The file expands past the limit of {MAX_VALUES:,} values. Split it.")


def _mapping(pairs: Iterable[tuple[Any, Any]], where: str = "") -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise NcdError(f"A key in the mapping{where} is not a name. {_SHAPES}")
        if (name := class_name(key)) in mapping:
            raise NcdError(f"The key {name!r} is repeated in a mapping{where}. Keep one.")
        mapping[name] = value
    return mapping


def _document_grid(document: Any, absent: str | None) -> Grid:
    if not document or not isinstance(document, list | dict):
        raise NcdError(f"The file holds no table. {_SHAPES}")
    if isinstance(document, list):
        return _marks_grid(*_split_records(document), absent)
    rows: list[Any] = [{} if row == "" else row for row in document.values()]  # empty in YAML
    if all(map(_is_row, rows)):
        if all(":" in name for name in document) and not any(":" in key for key in chain(*rows)):
            raise NcdError(f"The outer keys look like concepts, not classes. {_SHAPES}")
        return _marks_grid(list(document), rows, absent)
    keys = {key.casefold(): key for key in document}
    classes = document.pop(keys.get("classes"), None)
    if isinstance(document.get(key := keys.get("concepts", keys.get("sets"))), dict):
        concepts = document.pop(key)
        # Text beside the concepts is a title or a note. Anything more may be a misplaced concept.
        if stray := [key for key, value in document.items() if isinstance(value, list | dict)]:
            raise NcdError(f"{listing(stray)} is outside 'concepts' and 'classes'. {_SHAPES}")
        document = concepts
    if not document:
        raise NcdError(f"The file holds no concepts. {_SHAPES}")
    return sets_grid(_mapping(_full_names(document)), classes)


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and not any(isinstance(cell, list | dict) for cell in row.values())


def _full_names(sets: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten `{family: {concept: ...}}`."""
    for name, value in sets.items():
        keys = {key.casefold() for key in value} if isinstance(value, dict) else set()
        if keys and not keys & {"present", "absent"} and ":" not in name:
            yield from ((f"{name}:{concept}", sides) for concept, sides in value.items())
        else:
            yield name, value


def _split_records(records: list[Any]) -> tuple[list[str], list[dict[str, Any]]]:
    """Part each record's class from its marks."""
    if not all(map(_is_row, records)):
        raise NcdError(f"Each entry of the list must map concepts to marks. {_SHAPES}")
    check_size(len(records), len(records[0]) - 1)
    named = (key for key in records[0] if key.casefold() in CLASS_HEADERS)
    likely = (key for key in records[0] if holds_classes([row.get(key) for row in records]))
    key = next(chain(named, likely), "class")
    classes = [row.get(key) for row in records]
    if nameless := [index for index, name in enumerate(classes, 1) if not isinstance(name, str)]:
        raise NcdError(f"Entry {nameless[0]} needs its class's name, as text, under {key!r}.")
    return classes, [{k: v for k, v in row.items() if k != key} for row in records]


def _marks_grid(classes: list[str], rows: list[dict[str, Any]], absent: str | None) -> Grid:
    rows = [_mapping((concept_name(key), cell) for key, cell in row.items()) for row in rows]
    names = list(dict.fromkeys(chain(*rows)))
    check_size(len(rows), len(names))
    cells = [[row.get(name) for name in names] for row in rows]
    return from_cells(classes, names, cells, Places(), absent)


def _document_bytes(grid: Grid, suffix: str) -> bytes:
    """Spell a table as JSON or YAML: every class, then each concept's two sides."""
    classes = np.array(grid.classes, dtype=object)
    concepts = {
        name: {"present": classes[column == 1].tolist(), "absent": classes[column == 0].tolist()}
        for name, column in zip(grid.names, grid.matrix.T, strict=True)
    }
    document = {"classes": list(grid.classes), "concepts": concepts}
    if suffix == ".json":
        text, limit = json.dumps(document, ensure_ascii=False, indent=1) + "\n", MAX_BYTES
    else:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        text = yaml.dump(
            document, Dumper=dumper, allow_unicode=True, sort_keys=False, default_flow_style=None
        )
        limit = MAX_YAML_BYTES
    if len(data := text.encode()) > limit:
        raise LimitError(f"As {suffix}, the table is past the limit of {limit:,} bytes. Write CSV.")
    return data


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
