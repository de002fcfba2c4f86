"""Writes CSV that holds no formula."""

import itertools
import os
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any, TextIO

import pandas as pd

from ncd.core.files import FilePath, write_file

FORMULA = re.compile(r"'*\s*[=+\-@]")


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


def _csv_cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    text = str(value)
    if isinstance(value, Real):
        return "'-inf" if text == "-inf" else text
    if FORMULA.match(text):
        text = "'" + text
    # A spreadsheet may split on another separator than ours, so all of them are quoted.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[\t;,|"\r\n]', text) else text
