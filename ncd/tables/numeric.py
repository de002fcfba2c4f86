"""Numbers as people type them."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.errors import NcdError

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_SIGNS = str.maketrans("−–－＋．，", "---+.,")
_NUMBER_FORMS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([,\s'’]\d{3})+)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([.\s'’]\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}
# Most numbers are one of these, which no thousands separator could give.
_PLAIN = re.compile(r"-?[0-9]{1,30}(?:([.,])(?:[0-9]{1,2}|[0-9]{4,30}))?|-?0([.,])[0-9]{3}")


def numbers(column: "pd.Series[Any]", *, marks: Iterable[str] = ()) -> "pd.Series[float]":
    """Turn a column of `read_table` into floats. Empty cells and NA become NaN.

    The decimal mark is a point or a comma. "1,234" is refused unless the column's other cells
    show decimal commas, and "1.234" is refused if they do. Where they show neither, `marks`
    count: those of the rest of the file.

    Example:
        >>> import pandas as pd
        >>> ncd.tables.numbers(pd.Series(["2,5", "10", "NA"])).tolist()
        [2.5, 10.0, nan]
    """
    where, distinct = pd.factorize(column, use_na_sentinel=False)
    cells = distinct.tolist()
    readings = list(map(number_readings, cells))
    shown = decimal_marks(readings) or set(marks) or {"."}
    values = []
    for index, (cell, reading) in enumerate(zip(cells, readings, strict=True)):
        options = set(reading.values())
        if len(options) > 1 and shown == {mark := "," if "," in str(cell) else "."}:
            options = {reading[mark]}
        if len(options) != 1:
            cause = "is not a number. Correct it, or leave the cell empty."
            if options:
                cause = "is ambiguous. Write decimals with a point, and no thousands separator."
            row = column.index[int(np.argmax(where == index))]
            raise NcdError(f"{str(cell)[:60]!r} in row {row}, column {column.name!r} {cause}")
        values.append(options.pop())
    return pd.Series(np.array(values, float)[where], index=column.index, name=column.name)


def decimal_marks(readings: Iterable[dict[str, float]]) -> set[str]:
    """The marks that some cells use beyond doubt."""
    return {mark for reading in readings if len(reading) == 1 for mark in reading}


def number_readings(cell: Any) -> dict[str, float]:
    """Map each decimal mark under which the cell is a number to that number."""
    if isinstance(cell, str) and (plain := _PLAIN.fullmatch(cell)):
        value, own = float(cell.replace(",", ".")), plain[1] or plain[2]
        return {own: value} if own else {".": value, ",": value}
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
