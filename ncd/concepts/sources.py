"""Concept tables from Python objects: sets of classes, and DataFrames."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from ncd.concepts.grid import (
    CLASS_HEADERS,
    Grid,
    Places,
    check_size,
    checked,
    from_cells,
    holds_classes,
)
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name, class_names, natural_order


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
