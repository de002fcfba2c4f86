"""The rows of CSV and TSV text, whatever its separator."""

import csv
import gc
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from ncd.core.errors import NcdError
from ncd.tables.rows import HEADER_ROWS, MAX_CELLS, MAX_ROWS, Row, check_limit
from ncd.tables.writing import is_plain, unescaped

SEPARATORS = "\t;,|"  # in order of preference: a comma may be a decimal mark


def text_rows(text: str, separators: str, is_table: Callable[[list[Row]], bool]) -> list[Row]:
    """Split text on the one of `separators` that fits it best."""
    check_limit(max(map(text.count, "\r\n")), MAX_ROWS, "rows")
    check_limit(max(map(text.count, SEPARATORS)) + text.count("\n"), MAX_CELLS, "cells")
    if declared := re.match(r'"?sep=([\t;,|])"?(?=[\r\n])', text, re.IGNORECASE):
        text, separators = text[declared.end() :], declared[1]

    def fit(separator: str) -> tuple[bool, float]:
        try:
            rows = list(itertools.islice(_split(text, separator), 2 * HEADER_ROWS))
        except NcdError:
            return False, math.ulp(0)  # wins only where nothing splits, to report its error
        if separator == "," and _one_column_of_decimals(rows):
            return False, -1
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        # Spaces also stand in titles, in names and beside other separators.
        return is_table(rows), share / 2 if separator == " " else share

    with ExitStack() as stack:
        # A million new rows would start the garbage collector again and again, for half the time.
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        return list(_split(text, max(separators, key=fit)))


def _one_column_of_decimals(rows: list[Row]) -> bool:
    split = [",".join(row.cells) for row in rows if len(row.cells) > 1]
    decimals = all(re.fullmatch(r"[-−]?\d+,\d+", text) for text in split)
    return decimals and bool(split) and len(rows[0].cells) == 1


def _split(text: str, separator: str) -> Iterator[Row]:
    # The text has no NUL, so this last line ends up inside a cell only if a quote is left open.
    lines = itertools.chain(io.StringIO(text, newline=""), ["\n", "\0"])
    number = count = 0
    clean = str.strip if is_plain(text) else unescaped
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            number += 1
            if separator == " ":
                cells = list(filter(None, cells))  # a space at a line's end starts no cell
                check_limit(count := count + len(cells), MAX_CELLS, "cells")
            if any(cells := list(map(clean, cells))):
                yield Row(number, cells)
    except csv.Error:
        pass
    raise NcdError(
        f"Row {number + 1} opens a quote that is never closed, or has a cell of more than "
        f"{csv.field_size_limit():,} characters. Close the quote, or shorten the cell."
    )
