"""Numbers as people type them."""

import math
import re
from typing import Any

import pandas as pd

from ncd.core.errors import NcdError

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_SIGNS = str.maketrans("−–－＋．，", "---+.,")
_NUMBER_FORMS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([,\s'’]\d{3})+)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([.\s'’]\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}


def numbers(column: "pd.Series[Any]") -> "pd.Series[float]":
    """Turn a column of `read_table` into floats. Empty cells and NA become NaN.

    The decimal mark is a point or a comma. "1,234" is refused unless the column's other cells
    show decimal commas, and "1.234" is refused if they do.
    """
    readings = [number_readings(cell) for cell in column]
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


def number_readings(cell: Any) -> dict[str, float]:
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
