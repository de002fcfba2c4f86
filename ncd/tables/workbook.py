"""The rows of an xlsx workbook."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

from defusedxml import ElementTree
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name
from ncd.tables.rows import MAX_CELLS, MAX_ROWS, MAX_XLSX_BYTES, Row, check_limit


def workbook_rows(
    data: bytes, sheet: str | None, is_table: Callable[[list[Row]], bool]
) -> list[Row]:
    """The rows of the named sheet, or of the only visible one that could be the table."""
    try:
        with warnings.catch_warnings():
            # openpyxl warns of styles and extensions that it would lose on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            return _read(data, sheet, is_table)
    except (NcdError, MemoryError):
        raise
    except Exception as error:  # a damaged workbook raises zip, XML, key, type and value errors
        raise NcdError(f"This is not a readable xlsx workbook ({error}). Save it again.") from error


def _read(data: bytes, only: str | None, is_table: Callable[[list[Row]], bool]) -> list[Row]:
    # Only read-only mode streams, and so can stop at a limit.
    reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
    check_limit(
        sum(p.file_size for p in reader.archive.infolist()), MAX_XLSX_BYTES, "bytes unpacked"
    )
    reader.read()
    if only is not None and only not in reader.wb.sheetnames:
        raise unknown("sheet", only, reader.wb.sheetnames)
    parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    sizes = (reader.archive.getinfo(part).file_size for part in parts.values())
    check_limit(sum(sizes), MAX_XLSX_BYTES, "bytes unpacked")  # sheets can share one part
    visible = [each.title for each in reader.wb.worksheets if each.sheet_state == "visible"]
    sheets = dict(_sheet_rows(reader.wb, [only] if only else visible))
    filled = [name for name, rows in sheets.items() if rows]
    tables = [name for name in filled if is_table(sheets[name])] or filled or list(sheets)[:1]
    if len(tables) > 1:
        raise NcdError(
            f"Several sheets could be the table: {listing(tables)}. "
            "Name one with sheet=, or save it as a file of its own."
        )
    # Programs that cannot compute store 0 for every formula, and ask for a recalculation.
    # openpyxl reports that request even where the file does not make it.
    book = ElementTree.fromstring(reader.archive.read(reader.parser.workbook_part_name))
    stale = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.iterfind("{*}calcPr"))
    with reader.archive.open(parts[tables[0]]) as xml:
        _fill_merged(sheets[tables[0]], _merged_ranges(xml, stale))
    return sheets[tables[0]]


def _sheet_rows(book: Any, names: list[str]) -> Iterator[tuple[str, list[Row]]]:
    """Yield each sheet's name and its non-empty rows, all of one width."""
    count = 0
    for name in names:
        sheet, rows, width = book[name], [], 1
        sheet.reset_dimensions()  # the stored size is often wrong, and would cut the table
        for number, cells in enumerate(sheet.iter_rows(), 1):
            check_limit(number, MAX_ROWS, "rows")
            check_limit(count := count + max(len(cells), 1), MAX_CELLS, "cells")
            if any(texts := list(map(_cell_text, cells))):
                rows.append(Row(number, texts))
                width = max(width, len(texts))
        for row in rows:
            check_limit(count := count + width - len(row.cells), MAX_CELLS, "cells")
            row.cells.extend([""] * (width - len(row.cells)))
        yield name, rows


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


def _merged_ranges(xml: IO[bytes], stale: bool) -> Iterator[str]:
    """Read what read-only mode hides: yield merged ranges, and refuse a formula with no value."""
    for _, element in ElementTree.iterparse(xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and element.find("{*}f") is not None:
            value = element.findtext("{*}v")
            if (not value and element.get("t") != "str") or (stale and value == "0"):
                raise NcdError(
                    f"The formula in the cell {element.get('r')} has no stored value. "
                    "Open the workbook in a spreadsheet, and save it again."
                )
        elif tag == "mergeCell":
            yield element.get("ref")
        elif tag == "row":
            element.clear()


def _fill_merged(rows: list[Row], ranges: Iterator[str]) -> None:
    """Give a merged cell's value to every cell that it covers, unless it is a title."""
    cells_of, count = dict(rows), 0
    for left, top, right, bottom in map(range_boundaries, ranges):
        first = cells_of.get(top, [])
        span = max(min(right, len(first)) - left + 1, 0)
        check_limit(count := count + len(first) + span * (bottom - top), MAX_CELLS, "cells")
        if span and (right == left or Row(top, first).filled > 1):
            for number in filter(cells_of.get, range(top, bottom + 1)):
                cells_of[number][left - 1 : left - 1 + span] = [first[left - 1]] * span
