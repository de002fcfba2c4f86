"""The rules that every concept table obeys, whatever it was made from."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ncd.core.errors import LimitError, NcdError
from ncd.core.names import check_class_count, class_name
from ncd.tables.rows import MAX_CELLS

MAX_CONCEPTS = 10_000

# What a cell says before the rest of the table is known: the meaning of ZERO depends on it.
PRESENT, ABSENT, MINUS, ZERO, BLANK, UNKNOWN = range(6)
_SPELLINGS = {
    PRESENT: ("+", "1", "+1", "yes", "true"),
    ABSENT: ("no", "false"),
    MINUS: ("-", "-1"),
    ZERO: ("0", "-0"),
    BLANK: ("", "na", "n/a", "#n/a", "nan", "null", "~"),
}
_MARKS = {text: mark for mark, texts in _SPELLINGS.items() for text in texts}
_NUMBER = re.compile(r"([+-]?1)(?:[.,]0+)?(?:e[+-]?0+)?|(-?0)(?:[.,]0+)?(?:e[+-]?[0-9]+)?")
_DASHES = str.maketrans("−–—‐‑", "-----")


class Grid(NamedTuple):
    """The parts of a table: class names, concept names, and a class × concept array."""

    classes: tuple[str, ...]
    names: tuple[str, ...]
    matrix: NDArray[np.float64]


class Places(NamedTuple):
    """How a message points at a table's row or column, given its index."""

    row: Callable[[int], str] = lambda index: f"row {index + 1}"
    column: Callable[[int], str] = lambda index: f"column {index + 1}"


def mark_of(cell: object) -> int:
    """Say what one cell spells."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold().translate(_DASHES)
    if number := _NUMBER.fullmatch(text):
        text = number[1] or number[2]
    return _MARKS.get(text, UNKNOWN)


def concept_name(value: object) -> str:
    """Spell a concept's full name, without spaces around it or around its family's colon."""
    return ":".join(part.strip() for part in class_name(value).split(":", 1))


def family_of(name: str) -> str:
    """Return the part of a full name before its colon, or "all"."""
    return name.partition(":")[0] if ":" in name else "all"


def check_size(classes: int, concepts: int) -> None:
    """Refuse a table past the stated limits, before it is built."""
    check_class_count(classes)
    if concepts > MAX_CONCEPTS or (classes + 1) * (concepts + 1) > MAX_CELLS:
        raise LimitError(
            f"The table has {classes:,} classes and {concepts:,} concepts. The limit is "
            f"{MAX_CONCEPTS:,} concepts and {MAX_CELLS:,} cells. Split it by family."
        )


def from_cells(
    classes: Sequence[object], names: Sequence[object], cells: object, places: Places
) -> Grid:
    """Build a table from cells as people type them, a row per class."""
    check_size(len(classes), len(names))
    flat = np.asarray(cells, dtype=object).ravel()
    codes, spellings = pd.factorize(np.fromiter(map(str, flat), object, len(flat)))
    marks = np.array([mark_of(text) for text in spellings], np.int8)[codes]
    marks[pd.isna(flat)] = BLANK
    marks = marks.reshape(len(classes), len(names))
    if (bad := np.flatnonzero(marks == UNKNOWN)).size:
        row, column = divmod(int(bad[0]), len(names))
        raise NcdError(
            f"The cell {str(flat[bad[0]])[:60]!r} in {places.row(row)} (class "
            f"{class_name(classes[row])!r}), {places.column(column)} (concept "
            f"{concept_name(names[column])!r}) is unknown. Write +, 1, yes or true for present; "
            "-, 0, no or false for absent; nothing or NA for not applicable."
        )
    minus = bool((marks == MINUS).any())
    matrix = np.array([1, 0, 0, np.nan if minus else 0, np.nan])[marks]
    hint = ""
    if minus and (marks == ZERO).any():
        hint = " This table marks absence with a minus, so 0 means not applicable."
    return checked(classes, names, matrix, places, hint)


def checked(
    classes: Iterable[object],
    names: Iterable[object],
    matrix: object,
    places: Places,
    hint: str = "",
) -> Grid:
    """Spell the names, copy the matrix, and refuse a table that cannot be scored."""
    rows, columns = tuple(map(class_name, classes)), tuple(map(concept_name, names))
    check_size(len(rows), len(columns))
    if not rows or not columns:
        raise NcdError(
            f"The table has no {'classes' if columns else 'concepts'}. "
            "It needs a row per class and a column per concept."
        )
    _check_distinct("class", rows, rows, places.row)
    _check_distinct("concept", columns, [n.removeprefix("all:") for n in columns], places.column)
    _check_families(columns, places)
    values = _values(matrix, (len(rows), len(columns)))
    for side, value in (("present", 1), ("absent", 0)):
        if (empty := np.flatnonzero(~(values == value).any(axis=0))).size:
            raise NcdError(
                f"The concept {columns[empty[0]]!r} in {places.column(int(empty[0]))} has no "
                f"{side} class. Mark a class on each side, or remove the concept.{hint}"
            )
    return Grid(rows, columns, values)


def _values(matrix: object, shape: tuple[int, int]) -> NDArray[np.float64]:
    mend = f"The matrix must hold 1, 0 or NaN for {shape[0]} classes × {shape[1]} concepts"
    try:
        values = np.asarray(matrix, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise NcdError(f"{mend}: {error}") from error
    if values.shape != shape:
        raise NcdError(f"{mend}, but its shape is {values.shape}.")
    if (bad := values[(values != 0) & (values != 1) & ~np.isnan(values)]).size:
        raise NcdError(f"{mend}, but it holds {bad[0]}.")
    # An array over bytes cannot be made writable again.
    return np.frombuffer(np.abs(values).tobytes(), np.float64).reshape(shape)


def _check_distinct(
    kind: str, names: Sequence[str], keys: Sequence[str], place: Callable[[int], str]
) -> None:
    seen: dict[str, int] = {}
    for index, (name, key) in enumerate(zip(names, keys, strict=True)):
        if not name:
            raise NcdError(f"The {kind} in {place(index)} has no name. Name it, or remove it.")
        if (first := seen.setdefault(key, index)) != index:
            raise NcdError(
                f"The {kind} {name!r} is repeated, in {place(first)} and {place(index)}. "
                "Keep one, or rename one."
            )


def _check_families(names: Sequence[str], places: Places) -> None:
    spellings: dict[str, str] = {}
    for index, name in enumerate(names):
        family = family_of(name)
        if not family or name == f"{family}:":
            raise NcdError(
                f"The concept {name!r} in {places.column(index)} has nothing on one side of its "
                "colon. Write 'family:concept', or a name without a colon."
            )
        if (first := spellings.setdefault(family.casefold(), family)) != family:
            raise NcdError(
                f"The families {first!r} and {family!r} ({places.column(index)}) differ only in "
                "letter case. Spell them alike."
            )
