"""Writes CSV whose text stays text in a spreadsheet and a terminal."""

import itertools
import os
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any, TextIO

import pandas as pd

from ncd.core.files import FilePath, write_file
from ncd.core.names import class_name

_FORMULA = re.compile(r"'*\s*[=+\-@]")
# Control characters but tabs and line ends, and those that reverse the text after them.
_CONTROL = re.compile(r"[\0-\b\v\f\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|\r(?!\n)")
# Not a backslash escape, which a Windows path in a manifest could spell by chance.
_ESCAPE = re.compile(r"<U\+([0-9A-F]{4})>")


def write_csv(
    frame: pd.DataFrame,
    path_or_file: FilePath | TextIO,
    *,
    overwrite: bool = False,
    separator: str = ",",
) -> None:
    """Write a frame's columns, and its index where that has a name, as UTF-8 CSV.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, and a control
    character is spelled out, as in `<U+001B>`. `read_table` undoes both. Numbers stay numbers.

    Example:
        >>> import sys
        >>> import pandas as pd
        >>> ncd.tables.write_csv(pd.DataFrame({"name": ["=A1"], "score": [-1]}), sys.stdout)
        name,score
        '=A1,-1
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
    if _FORMULA.match(text):
        text = "'" + text
    text = _ESCAPE.sub(r"<U+003C>U+\1>", text)  # text that only looks like an escape
    text = _CONTROL.sub(lambda found: f"<U+{ord(found[0]):04X}>", text)
    # A spreadsheet may split on another separator than ours, so all of them are quoted.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[\t;,|"\r\n]', text) else text


def is_plain(text: str) -> bool:
    """Whether `unescaped` would only strip the text, and any part of it."""
    return text.isascii() and "<" not in text and "'" not in text


def unescaped(cell: str) -> str:
    """Give the text of a CSV cell, without what `write_csv` adds to keep it harmless."""
    if is_plain(cell):
        return cell.strip()  # as most cells are, and this is four times as fast
    text = class_name(_ESCAPE.sub(_character, cell))
    return text[1:].lstrip() if text.startswith("'") and _FORMULA.match(text) else text


def _character(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character == "<" or _CONTROL.match(character) else escape[0]
