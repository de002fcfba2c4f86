"""The rows of an xlsx workbook."""

import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name
from ncd.tables.rows import (
    MAX_CELLS,
    MAX_ROWS,
    MAX_XLSX_BYTES,
    Row,
    check_limit,
)


def workbook_rows(
    data: bytes, sheet: str | None, is_table: Callable[[list[Row]], bool]
) -> list[Row]:
    """The rows of the named sheet, or of the only one that could be the table."""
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
    check_limit(unpacked, MAX_XLSX_BYTES, "bytes unpacked")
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
    check_limit(spent[what], limit, what)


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
