"""Joins annotations to the samples of a recording, by key."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.concepts import Annotations, Concepts
from ncd.concepts.annotations import STORED_ROW
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name, folded_name
from ncd.store.activations import Activations
from ncd.store.columns import OWN_COLUMNS


def names_annotations(concepts: Any, acts: Activations) -> bool:
    """Whether `concepts` are annotations or columns of the samples, and not a table of classes."""
    if isinstance(concepts, str):
        return concepts in (*OWN_COLUMNS, *acts.groups)
    return isinstance(concepts, Annotations | list | tuple | pd.Index)


def as_annotations(concepts: Any, acts: Activations) -> Annotations:
    """Accept `Annotations`, names of columns or of recorded annotations, or a `Concepts` table."""
    if isinstance(concepts, Concepts):
        return Annotations(
            concepts.to_frame().reindex(acts.classes).rename_axis("label"), on="label"
        )
    if not isinstance(concepts, Annotations):
        return _named([concepts] if isinstance(concepts, str) else list(concepts), acts)
    if concepts.on != ("sample",):
        return concepts
    if len(concepts) != len(acts):
        raise NcdError(
            f"The annotations have {len(concepts):,} rows by sample, and there are {len(acts):,} "
            "samples. Give a row for each of `acts.samples`, or join on a key such as 'item'."
        )
    # Stored rows stay the same in every selection of the recording.
    rows = _rows(concepts.keys, [np.arange(len(acts))], "sample")
    return concepts.changed(
        values=_gathered(concepts.values, rows),
        keys=pd.Index(acts.source_rows()),
        on=(STORED_ROW,),
        recording=acts.provenance.recording,
    )


def of_columns(acts: Activations, names: Sequence[str], categorical: Any = ()) -> Annotations:
    """Some columns of `acts.samples` as annotations."""
    frame = pd.DataFrame({name: acts.column(name) for name in names})
    made = Annotations(frame, on="sample", categorical=categorical)
    return as_annotations(made, acts).changed(origin="columns")


def joined(annotations: Annotations, acts: Activations) -> sparse.csc_array:
    """The annotations' values, with a row for each sample. Every sample must have its key."""
    on, keys = annotations.on, annotations.keys
    if on == (STORED_ROW,):
        if annotations.recording != acts.provenance.recording:
            raise NcdError(
                "These annotations belong to the samples of another recording. Pass this one's own."
            )
        columns = [acts.source_rows()]
    else:
        _check_meant(annotations, acts)
        columns = [acts.column(name) for name in on]
    return _gathered(annotations.values, _rows(keys, columns, " and ".join(on)))


def _named(names: list[Any], acts: Activations) -> Annotations:
    own = (*OWN_COLUMNS, *acts.groups)
    if names and all(isinstance(name, str) and name in own for name in names):
        return of_columns(acts, names)
    recorded = acts.annotations
    known = [*own, *(recorded.names if recorded else ())]
    if strangers := [name for name in names if not isinstance(name, str) or name not in known]:
        raise unknown("column of the samples", strangers[0], known)
    if not recorded or not names or any(name not in recorded.names for name in names):
        raise NcdError(
            "Name some columns of `acts.samples`, or some of `acts.annotations`, not both."
        )
    return recorded[names]


def _check_meant(annotations: Annotations, acts: Activations) -> None:
    """Refuse a table that would join by accident, as its numbers are also those of items."""
    keys, on = annotations.keys, annotations.on
    if keys.nlevels == 1 and keys.name not in on and keys.name in ("label", "sample", *acts.groups):
        raise NcdError(
            f"The annotations are indexed by {keys.name!r}, and would be joined on {on[0]!r}. "
            f"Pass on={keys.name!r}."
        )
    is_unnamed_count = keys.name is None and keys.equals(pd.RangeIndex(len(acts)))
    if on == ("item",) and is_unnamed_count and not pd.Index(acts.column("item")).is_unique:
        raise NcdError(
            "The annotations have as many rows as there are samples, but would be joined on "
            "'item', and an item has several samples. Pass on='sample', or name their index "
            "'item'."
        )


def _rows(keys: pd.Index, columns: list[np.ndarray], name: str) -> np.ndarray:
    """The row of `keys` for each sample, whose key is given as columns."""
    if keys.nlevels == 1:
        rows = _matches(keys, columns[0], name)
    else:
        assert isinstance(keys, pd.MultiIndex)
        own = [_matches(*each, name) for each in zip(keys.levels, columns, strict=True)]
        rows = pd.MultiIndex.from_arrays(keys.codes).get_indexer(pd.MultiIndex.from_arrays(own))
    if len(lacking := np.flatnonzero(rows < 0)):
        wanted = pd.DataFrame(
            {i: each[lacking] for i, each in enumerate(columns)}
        ).drop_duplicates()
        missing = (", ".join(map(str, key)) for key in wanted.itertuples(index=False))
        raise NcdError(
            f"The annotations have no row for the {name} {listing(missing)}. Their keys are "
            f"{listing(keys[:4])} and so on. Add those rows, with NaN for what is unknown, or "
            "leave those samples out with `select`."
        )
    return rows


def _matches(keys: pd.Index, column: np.ndarray, name: str) -> np.ndarray:
    """Keys match as they are spelled, or else but for letter case and leading zeros."""
    if keys.dtype.kind in "iuf" and column.dtype.kind in "iuf":
        return keys.get_indexer(pd.Index(column))
    where, distinct = pd.factorize(column, use_na_sentinel=False)
    rows = np.full(len(distinct), -1)
    for spell in (class_name, folded_name):
        if len(left := np.flatnonzero(rows < 0)):
            ours, theirs = (pd.Index(list(map(spell, each))) for each in (keys, distinct))
            # A loose match must not choose among several, on either side.
            twice = ours[ours.duplicated()].union(theirs[theirs.duplicated()])
            if len(unclear := twice.intersection(theirs[left]).intersection(ours)):
                raise NcdError(
                    f"The {name} {listing(unclear)} is spelled in several ways, which differ only "
                    "in spaces, letter case or zeros. Spell each key one way."
                )
            places = pd.Series(np.arange(len(ours)), ours)[~ours.duplicated()]
            rows[left] = places.reindex(theirs[left], fill_value=-1).to_numpy()
    return rows[where]


def _gathered(values: sparse.csc_array, rows: np.ndarray) -> sparse.csc_array:
    if len(rows) == values.shape[0] and (rows == np.arange(len(rows))).all():
        return values
    return values.tocsr()[rows].tocsc()
