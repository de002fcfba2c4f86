"""Finds the keys of a table of annotations, and refuses those that could not be joined."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing

_FORMER_INDEX = ("index", "level_0", "Unnamed: 0")


def key_names(on: Any) -> tuple[str, ...]:
    """Check the argument `on`."""
    names = tuple(as_list(on))
    is_text = all(isinstance(name, str) for name in names)
    if not names or not is_text or len(set(names)) < len(names):
        raise NcdError(f"`on` names a column of the samples, such as 'speaker', not {on!r}.")
    return names


def keyed(frame: pd.DataFrame, on: tuple[str, ...]) -> pd.DataFrame:
    """The frame with its keys as the index."""
    index = frame.index
    if all(name in frame or name in index.names for name in on):
        keys = [frame[name] if name in frame else index.get_level_values(name) for name in on]
        index = pd.MultiIndex.from_arrays(keys) if len(on) > 1 else pd.Index(keys[0])
        return frame.drop(columns=list(on), errors="ignore").set_axis(index)
    alike = {key.casefold() for key in on} & {name.casefold() for name in frame.columns}
    misplaced = any(name in on and name != key for name, key in zip(index.names, on, strict=False))
    # pandas numbers the rows of any frame, and keeps those numbers through filters and sorts.
    numbered = index.name is None and index.dtype.kind == "i" and on not in (("item",), ("sample",))
    if alike or misplaced or numbered or index.nlevels != len(on):
        raise NcdError(
            f"The annotations need the key {listing(on)} as a column, or as the name of their "
            f"index (see `rename_axis`). Their columns are {listing(frame.columns, 12)}."
        )
    if index.name is None and (former := [name for name in _FORMER_INDEX if name in frame]):
        raise NcdError(
            f"The annotations have the column {former[0]!r}, which pandas makes of a former index. "
            f"If it holds the {on[0]}, rename it to {on[0]!r}. If the present index does, drop it."
        )
    return frame


def check_keys(keys: pd.Index, on: Sequence[str], rows: pd.Index | None = None) -> None:
    """Refuse a blank or repeated key. `rows` are the numbers of a file's rows."""
    rows = pd.RangeIndex(len(keys)) if rows is None else rows
    if not len(keys):
        raise NcdError("The annotations have no row. They need one for each key.")
    for level, name in enumerate(on):
        own = keys.get_level_values(level)
        blank = np.asarray(own.isna())
        if own.dtype.kind not in "biuf":
            blank = blank | np.asarray(own.astype(str).str.strip() == "")
        if blank.any():
            raise NcdError(
                f"Row {rows[int(blank.argmax())]} of the annotations has no {name}. Fill it in, or "
                "remove the row."
            )
    if keys.has_duplicates:
        repeated = keys[keys.duplicated()].unique()
        first = rows[np.flatnonzero(repeated[:1].get_indexer(keys) == 0)]
        raise NcdError(
            f"The annotations have several rows for the {' and '.join(on)} {listing(repeated)}: "
            f"{str(repeated.tolist()[0])!r} is in the rows {', '.join(map(str, first[:8]))}. Keep "
            "one row for each, or join on more columns, as in on=['item', 'position']."
        )
