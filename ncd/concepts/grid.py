"""Builds the parts of a concept table from cells, sets of classes or a frame, and checks them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ncd.core.errors import LimitError, NcdError, listing, unknown
from ncd.core.names import check_class_count, class_name, class_names, natural_order
from ncd.tables.rows import MAX_CELLS

MAX_CONCEPTS = 10_000
CLASS_HEADERS = ("class", "classes", "label")

# What a cell spells. The meaning of a minus and of 0 depends on the rest of the table.
PLUS, ONE, YES, MINUS, MINUS_ONE, ZERO, NO, BLANK, UNKNOWN = range(9)
_SPELLINGS = {
    PLUS: ("+",),
    ONE: ("1", "+1"),
    YES: ("yes", "true"),
    MINUS: ("-",),
    MINUS_ONE: ("-1",),
    ZERO: ("0", "-0"),
    NO: ("no", "false"),
    BLANK: ("", "na", "n/a", "#n/a", "nan", "null", "~"),
}
_MARKS = {text: mark for mark, texts in _SPELLINGS.items() for text in texts}
_NUMBER = re.compile(r"([+-]?1)(?:[.,]0+)?(?:e[+-]?0+)?|(-?0)(?:[.,]0+)?(?:e[+-]?[0-9]+)?")
# Feature tables give a segment that changes on its way, such as nd, several values: "+,-".
_CONTOUR = re.compile(r"[-+0]( ?, ?[-+0])+")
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


@lru_cache(maxsize=1024)
def mark_of(cell: str) -> int:
    """Say what one cell spells."""
    text = unicodedata.normalize("NFKC", cell).strip().casefold().translate(_DASHES)
    if number := _NUMBER.fullmatch(text):
        text = number[1] or number[2]
    elif _CONTOUR.fullmatch(text) and len(set(text) - set(", ")) > 1:
        return BLANK
    return _MARKS.get(text, UNKNOWN)


def holds_classes(cells: Sequence[object]) -> bool:
    """Tell a column of class names from one of marks, even with a mistyped mark among them."""
    distinct = set(map(str, cells))
    names = sum(mark_of(cell) == UNKNOWN for cell in distinct)
    return len(distinct) == len(cells) and 2 * names >= len(cells) > 0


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
    classes: Sequence[object],
    names: Sequence[object],
    cells: object,
    places: Places,
    absent: str | None,
) -> Grid:
    """Build a table from cells as people type them, a row per class."""
    check_size(len(classes), len(names))
    typed = np.asarray(cells, dtype=object).reshape(len(classes), len(names))
    codes, spellings = pd.factorize(np.fromiter(map(str, typed.flat), object, typed.size))
    marks = np.array([mark_of(text) for text in spellings], np.int8)[codes].reshape(typed.shape)
    marks[pd.isna(typed)] = BLANK

    def first(found: NDArray[np.bool_]) -> str:
        row, column = divmod(int(found.argmax()), len(names))
        return (
            f"{str(typed[row, column])[:60]!r} in {places.row(row)} (class "
            f"{class_name(classes[row])!r}), {places.column(column)} (concept "
            f"{concept_name(names[column])!r})"
        )

    if (marks == UNKNOWN).any():
        raise NcdError(
            f"The cell {first(marks == UNKNOWN)} is unknown. Write +, 1, yes or true for present; "
            "-, 0, no or false for absent; nothing or NA for not applicable."
        )
    if absent is None and (clash := _clashing_absents(marks)):
        a, b = (_SPELLINGS[int(marks[found][0])][0] for found in clash)
        raise NcdError(
            f"The table is ambiguous: it has {first(clash[0])} and {first(clash[1])}, and one "
            f'of them may mean "not applicable". Say which means absent: read the table with '
            f'absent="{a}", absent="{b}", or absent="{a},{b}" for both. Or use one spelling for '
            "absent in all columns, and leave the cells that do not apply empty."
        )
    if absent is None:
        absent = "-" if np.isin(marks, (MINUS, MINUS_ONE)).any() else "0"
    meanings = np.full(UNKNOWN, np.nan)
    meanings[[PLUS, ONE, YES]] = 1
    meanings[_absent_marks(absent)] = 0
    return checked(classes, names, meanings[marks], places)


def _clashing_absents(marks: NDArray[np.int8]) -> list[NDArray[np.bool_]]:
    """Find the cells of two spellings of "absent", of which one may mean "not applicable"."""
    minus, zero, no = (marks == MINUS) | (marks == MINUS_ONE), marks == ZERO, marks == NO
    # Only phonology's + - 0 has a settled meaning.
    if minus.any() and zero.any() and np.isin(marks, (ONE, YES, MINUS_ONE, NO)).any():
        return [zero, minus]
    # In a column of yes and no, a minus or 0 without its own opposite may be a third value.
    for cells, opposite in ((minus, PLUS), (zero, ONE)):
        columns = no.any(axis=0) & cells.any(axis=0) & ~(marks == opposite).any(axis=0)
        if columns.any():
            return [no & columns, cells & columns]
    return []


def _absent_marks(absent: str) -> list[int]:
    marks = {NO, *map(mark_of, str(absent).split(","))}
    if not marks <= {MINUS, MINUS_ONE, ZERO, NO}:
        raise NcdError(f'`absent` must be "0", "-", "no" or several, as in "0,-", not {absent!r}.')
    return list(marks | {MINUS, MINUS_ONE} if marks & {MINUS, MINUS_ONE} else marks)


def sets_grid(sets: Mapping[Any, Any], classes: Iterable[object] | None) -> Grid:
    """Build a table from each concept's present classes, and perhaps its absent ones."""
    if not isinstance(sets, Mapping):
        raise NcdError(
            f"`sets` must map each concept to its classes, such as {{'loop': ['0', '8']}}, "
            f"not be a {type(sets).__name__}."
        )
    check_size(0, len(sets))
    sides = [_sides(name, value) for name, value in sets.items()]
    if classes is None:
        named = (each for present, absent in sides for each in (*present, *(absent or ())))
        rows = class_names(list(dict.fromkeys(named)))
    else:
        rows = class_names(_members("`classes`", classes))
    check_size(len(rows), len(sets))
    row_of = {name: row for row, name in enumerate(rows)}
    matrix = np.full((len(rows), len(sets)), np.nan)
    for column, (name, (present, absent)) in enumerate(zip(sets, sides, strict=True)):
        try:
            matrix[slice(None) if absent is None else [row_of[c] for c in absent], column] = 0
            matrix[[row_of[c] for c in present], column] = 1
        except KeyError as error:
            raise NcdError(f"Concept {name!r}: {unknown('class', error.args[0], rows)}") from None
        if classes is None and absent is None and matrix[:, column].all():
            raise NcdError(
                f"The concept {name!r} has no absent class. "
                "Give `classes`, the list of every class."
            )
    return checked(rows, sets, matrix, Places(column=lambda index: f"entry {index + 1}"))


def frame_grid(frame: pd.DataFrame, absent: str | None) -> Grid:
    """Build a table from a frame whose classes are in its index, or else in its first column."""
    if not isinstance(frame, pd.DataFrame):
        raise NcdError(f"Expected a DataFrame with a row per class, not a {type(frame).__name__}.")
    if frame.index.nlevels > 1 or frame.columns.nlevels > 2:
        raise NcdError("Index the frame by class alone, with columns named 'family:concept'.")
    check_size(len(frame), max(frame.shape[1] - 1, 0))
    skipped = int(_classes_in_first_column(frame))
    classes = frame.iloc[:, 0].tolist() if skipped else frame.index.tolist()
    if (missing := np.flatnonzero(pd.isna(pd.Index(classes)))).size:
        raise NcdError(
            f"The class in row {missing[0] + 1} has no name. pandas reads names such as 'NA' as "
            "missing: use Concepts.read(path), which keeps them."
        )
    names = [
        ":".join(map(str, name)) if isinstance(name, tuple) else name
        for name in frame.columns[skipped:]
    ]
    places = Places(column=lambda index: f"column {index + skipped + 1}")
    return from_cells(classes, names, frame.iloc[:, skipped:].to_numpy(object), places, absent)


def _classes_in_first_column(frame: pd.DataFrame) -> bool:
    if frame.shape[1] < 2 or frame.index.name is not None or frame.index.dtype.kind != "i":
        return False
    named = str(frame.columns[0]).strip().casefold() in CLASS_HEADERS
    return named or holds_classes(frame.iloc[:, 0].dropna().tolist())


def _sides(name: object, value: object) -> tuple[list[str], list[str] | None]:
    owner = f"The concept {name!r}"
    if not isinstance(value, Mapping):
        return _members(owner, value), None
    sides = {str(key).strip().casefold(): members for key, members in value.items()}
    if len(sides) < len(value) or set(sides) - {"absent"} != {"present"}:
        raise NcdError(f"{owner} has the keys {listing(value)}. Give 'present' and 'absent'.")
    present = _members(owner, sides["present"])
    if "absent" not in sides:
        return present, None
    absent = _members(owner, sides["absent"])
    if both := sorted(set(present) & set(absent)):
        raise NcdError(f"{owner} has {listing(both)} both present and absent. Keep one side.")
    return present, absent


def _members(owner: str, members: Any) -> list[str]:
    if isinstance(members, str | bytes) or not isinstance(members, Iterable):
        raise NcdError(f"{owner} needs a list of classes, not {repr(members)[:60]}.")
    values = members.tolist() if hasattr(members, "tolist") else list(members)
    for value in values:
        if value is None or isinstance(value, list | tuple | dict | set):
            raise NcdError(f"{owner} lists {repr(value)[:60]}, which is not a class name.")
    names = list(map(class_name, values))
    return sorted(names, key=natural_order) if isinstance(members, Set) else names


def checked(
    classes: Iterable[object],
    names: Iterable[object],
    matrix: object,
    places: Places,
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
    if not two_sided(values).any():
        raise NcdError(
            "No concept has both a present and an absent class. Mark a class on each side; "
            'an empty cell means "not applicable", not "absent".'
        )
    return Grid(rows, columns, values)


def two_sided(matrix: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Say which concepts have a class on each side, and so can be scored."""
    return np.asarray((matrix == 1).any(axis=0) & (matrix == 0).any(axis=0))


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
