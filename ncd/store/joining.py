"""Joins annotations to the samples of a recording, by key."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.concepts import Annotations, Concepts
from ncd.concepts.annotations import STORED_ROW
from ncd.concepts.columns import Concept, as_truths, check_not_free_text, truths_among
from ncd.concepts.matrices import compact, gathered
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.names import class_name, folded_name
from ncd.store.activations import Activations
from ncd.store.columns import OWN_COLUMNS


def names_annotations(concepts: Any, acts: Activations) -> bool:
    """Whether `concepts` are annotations or columns of the samples, and not a table of classes."""
    if isinstance(concepts, str):
        return concepts in (*OWN_COLUMNS, *acts.groups)
    if isinstance(concepts, pd.DataFrame) and len(concepts) > 2 * len(acts.classes):
        # Its first rows would pass for those of the classes 0, 1 and so on.
        is_numbered = concepts.index.dtype.kind == "i"
        return is_numbered and len(concepts) in (len(acts), len(pd.unique(acts.column("item"))))
    return isinstance(concepts, Annotations | list | tuple | pd.Index)


def as_annotations(concepts: Any, acts: Activations) -> Annotations:
    """Accept `Annotations`, names of columns or of recorded annotations, or a `Concepts` table."""
    if isinstance(concepts, Concepts):
        return _of_traits(concepts, acts)
    if isinstance(concepts, pd.DataFrame | pd.Series | Mapping) or sparse.issparse(concepts):
        raise NcdError("Wrap a table of concepts per sample in ncd.Annotations(table, on=...).")
    if not isinstance(concepts, Annotations):
        return _named(as_list(concepts), acts)
    # A group may be named "sample" too, as in biology.
    if concepts.on != ("sample",) or (concepts.keys.name == "sample" and "sample" in acts.groups):
        return concepts
    if len(concepts) != len(acts):
        raise NcdError(
            f"The annotations have {len(concepts):,} rows by sample, and there are {len(acts):,} "
            "samples. Give a row for each of `acts.samples`, or join on a key such as 'item'."
        )
    # Stored rows stay the same in every selection of the recording.
    rows = _rows(concepts.keys, [np.arange(len(acts))], "sample")
    return concepts.changed(
        values=gathered(concepts.values, rows),
        keys=pd.Index(acts.source_rows()),
        on=(STORED_ROW,),
        recording=acts.provenance.recording,
    )


def of_columns(acts: Activations, names: Sequence[str], categorical: Any = ()) -> Annotations:
    """Some columns of `acts.samples` as annotations."""
    frame = pd.DataFrame({name: acts.column(name) for name in names})
    # Text stays names, even where it is all digits, as the classes "0" to "999" are.
    names_of = [name for name in names if frame[name].dtype.kind not in "biuf"]
    names_of = [name for name in names_of if name == "label" or as_truths(frame[name]) is None]
    for name in set(names_of) - {"label", *as_list(categorical)}:
        counts = frame[name].value_counts()
        check_not_free_text(name, counts.index, counts.to_numpy())
    frame = frame.set_axis(pd.Index(acts.source_rows(), name=STORED_ROW))
    made = Annotations(frame, on=STORED_ROW, categorical=[*names_of, *as_list(categorical)])
    return made.changed(origin="columns", recording=acts.provenance.recording)


def read_like(ours: Annotations, given: Any, acts: Activations) -> Annotations | None:
    """The annotations of other data, with words for true and false read as they are in `ours`.

    They can lack a word. "absent" alone reads as a level, and two of three sentiments as truths.
    """
    levels = _by_column(ours, "level")
    if given is None and ours.origin == "columns":
        given = of_columns(acts, [*dict.fromkeys(c.column for c in ours.concepts)], [*levels])
    if given is None:
        return None
    theirs = as_annotations(given, acts)
    binary = {each.name: each for each in ours.concepts if each.kind == "binary"}
    for column, own in _by_column(theirs, "level").items():
        if column in binary and len(truths := _truths_of(own, alone=True)) == len(own):
            # NaN times 0 keeps a row unknown.
            values = theirs[column].values @ np.array([*truths.values()])[:, None]
            theirs = _replaced(theirs, column, [binary[column]], values)
    for column in levels.keys() & _by_column(theirs, "binary"):
        truths = _truths_of(levels[column], alone=False)
        if 0 < len(truths) == len(set(truths.values())):
            values = abs(theirs[column].values.toarray() - 1 + [*truths.values()])
            theirs = _replaced(theirs, column, [*truths], values)
    return theirs


def _by_column(table: Annotations, kind: str) -> dict[str, list[Concept]]:
    found: dict[str, list[Concept]] = {}
    for each in table.concepts:
        if each.kind == kind:
            found.setdefault(each.column, []).append(each)
    return found


def _replaced(table: Annotations, column: str, own: list[Concept], values: Any) -> Annotations:
    kept = [place for place, each in enumerate(table.concepts) if each.column != column]
    values = compact(sparse.hstack([table.values[:, kept], sparse.csc_array(values)], "csc"))
    return table.changed(concepts=(*(table.concepts[place] for place in kept), *own), values=values)


def _truths_of(levels: list[Concept], alone: bool) -> dict[Concept, int]:
    words = {each.name.removeprefix(f"{each.column}:"): each for each in levels}
    return {words[word]: truth for word, truth in truths_among(words, alone).items()}


def joined(annotations: Annotations, acts: Activations) -> sparse.csc_array:
    """The annotations' values, with a row for each sample. Every sample must have its key."""
    annotations = as_annotations(annotations, acts)
    on, keys = annotations.on, annotations.keys
    if on == (STORED_ROW,):
        if annotations.recording != acts.provenance.recording:
            raise NcdError(
                "These annotations belong to the samples of another recording. Pass the "
                "`annotations` of this recording, or a table that is joined to it by key."
            )
        columns = [acts.source_rows()]
    else:
        _check_meant(annotations, acts)
        columns = [acts.column(name) for name in on]
    return gathered(annotations.values, _rows(keys, columns, " and ".join(on)))


def _of_traits(concepts: Concepts, acts: Activations) -> Annotations:
    """A class that the table lacks is unknown, as it is when traits are dissected."""
    made = Annotations(concepts._for_classes(acts.classes), concepts.names)
    return made.changed(keys=pd.Index(acts.classes, name="label"), on=("label",))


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
    for name, key in zip(keys.names, on, strict=True):
        if name != key and name in (*OWN_COLUMNS, "sample", *acts.groups):
            raise NcdError(
                f"The annotations are indexed by {name!r}, and would be joined on {key!r}. "
                f"Pass on={name!r}."
            )
    if on != ("item",) or keys.name is not None or keys.dtype.kind not in "iu":
        return
    # These keys may be no more than the numbers that pandas or NumPy gives to any rows.
    items = acts.column("item")
    for name in {"label", *acts.groups} & {each.column for each in annotations.concepts}:
        own = _as_keys(annotations[name])
        if own is not None and len(keys) > 1:
            by_column = _matches(own, acts.column(name), name)
            if (by_column >= 0).any() and (by_column != _matches(keys, items, "item")).any():
                raise NcdError(
                    f"The annotations have a row per {name}, but would be joined on 'item' by "
                    f"their row numbers. Pass on={name!r}, or name their index 'item'."
                )
    # By sample, the keys would count the selected samples, or those of the whole recording.
    by_selected = len(keys) == len(acts) and (items != np.arange(len(acts))).any()
    by_stored = len(keys) == len(acts.stored_column("item"))
    if (by_selected or by_stored) and (items != acts.source_rows()).any():
        raise NcdError(
            "The annotations have as many rows as there are samples, but would be joined on "
            "'item', and the samples are not the items 0, 1, 2 and so on. Pass on='sample', or "
            "give a frame whose index is named 'item'."
        )


def _as_keys(column: Annotations) -> pd.Index | None:
    """One column's cells, if they all differ."""
    if column.concepts[0].kind != "level":
        cells = pd.Index(column.values[:, [0]].toarray().ravel())
    else:
        levels = pd.Index([each.name[len(each.column) + 1 :] for each in column.concepts])
        cells = levels[column.values.tocsr().indices]
    return cells if cells.is_unique else None


def _rows(keys: pd.Index, columns: list[np.ndarray], name: str) -> np.ndarray:
    """The row of `keys` for each sample, whose key is given as columns."""
    if keys.nlevels == 1:
        rows = _matches(keys, columns[0], name)
    else:
        assert isinstance(keys, pd.MultiIndex)
        keys = keys.remove_unused_levels()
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
    rows, listed = np.full(len(distinct), -1), (keys.tolist(), distinct.tolist())
    for spell in (class_name, folded_name):
        if len(left := np.flatnonzero(rows < 0)):
            ours, theirs = (pd.Index(list(map(spell, each))) for each in listed)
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
