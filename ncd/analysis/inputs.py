"""The front end that the calls share: from a user's concepts to their values on the samples."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from ncd.analysis.clusters import covariate, groups_of, names_someone
from ncd.analysis.grouping import Asked
from ncd.concepts import Annotations, Concepts, as_concepts
from ncd.concepts.annotations import STORED_ROW
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing
from ncd.core.provenance import Provenance
from ncd.reduce.extremes import extreme_samples
from ncd.stats import constants
from ncd.stats.fixed import joint
from ncd.stats.targets import Annotated
from ncd.store.activations import Activations
from ncd.store.columns import OWN_COLUMNS
from ncd.store.joining import as_annotations, joined, names_annotations, of_columns

_MOST_IDENTIFIERS = 16


def read_concepts(concepts: object, acts: Activations) -> Concepts | Annotations:
    """A table of class traits or annotations, from anything that the argument `concepts` takes."""
    if names_annotations(concepts, acts):
        return as_annotations(concepts, acts)
    return as_concepts(concepts)


def annotated(
    acts: Activations, annotations: Annotations, values: sparse.csc_array, within: object
) -> Annotated:
    """The targets, given the annotations' `values` on these samples."""
    acts = with_columns(acts, annotations, values, as_list(within))
    levels, covariates = [np.zeros(len(acts), np.int32)], []
    for name in as_list(within):
        if (own := covariate(acts.column(name), name in acts.groups)) is None or np.isnan(
            own
        ).any():
            levels.append(groups_of(acts, name, argument="within")[0])
        else:
            covariates.append(own)
    return Annotated(annotations.concepts, values, joint(levels), covariates)


def with_columns(
    acts: Activations, annotations: Annotations, values: sparse.csc_array, names: Collection[object]
) -> Activations:
    """The activations, with some columns of a table among their groups, unless they have those."""
    places: dict[str, list[int]] = {}
    for place, each in enumerate(annotations.concepts):
        if each.column in names and each.column not in (*OWN_COLUMNS, *acts.groups):
            places.setdefault(each.column, []).append(place)
    stored, rows = dict[str, np.ndarray](), acts.source_rows()
    for name, own in places.items():
        column = values[:, own] @ np.arange(1.0, len(own) + 1)
        if annotations.concepts[own[0]].kind == "level":
            levels = [annotations.names[place].removeprefix(f"{name}:") for place in own]
            column = np.array(["", *levels], object)[np.nan_to_num(column).astype(int)]
        stored[name] = np.empty(rows.max() + 1, column.dtype)
        stored[name][rows] = column
    if not stored:
        return acts
    return replace(
        acts,
        groups=(*acts.groups, *stored),
        _read_column=lambda name: stored[name] if name in stored else acts.stored_column(name),
    )


def identifiers(annotations: Annotations) -> list[str]:
    """The columns of a table that may say who or where: names, or whole numbers that repeat."""
    counts = Counter(each.column for each in annotations.concepts if each.kind == "level")
    values, codes = annotations.values, []
    for each, (start, stop) in zip(annotations.concepts, pairwise(values.indptr), strict=True):
        own = values.data[start:stop]
        if each.kind == "real" and not any(np.nan_to_num(a % 1).any() for a in (own[:8], own)):
            codes += [each.column] * (2 * len(pd.unique(own)) <= len(annotations))
    names = [name for name, count in counts.most_common(_MOST_IDENTIFIERS) if count > 2]
    names += filter(names_someone, dict.fromkeys(each.column for each in annotations.concepts))
    # Many such columns are counts.
    return names + codes * (len(codes) <= _MOST_IDENTIFIERS)


def grouped(
    acts: Activations, annotations: Annotations, values: sparse.csc_array, asked: Asked
) -> Activations:
    """The activations with the groups that a table brings. They must have all that is `asked`."""
    names = [*identifiers(annotations), asked.by, *asked.within, *asked.exempt]
    asked.check(acts := with_columns(acts, annotations, values, names))
    return acts


def stray_samples(
    acts: Activations, values: sparse.csc_array, cells: np.ndarray, executor: Executor | None
) -> np.ndarray:
    """The samples that are extreme in their cells, unless a concept's rare side explains it."""
    held = values.data.nbytes + values.indices.nbytes
    found = np.array(extreme_samples(acts, cells, executor, held), int)
    if not len(found):
        return found
    unknown = np.add.reduceat(
        np.append(np.isnan(values.data), False), values.indptr[:-1], dtype=int
    )
    entries, theirs = np.diff(values.indptr), values[found].toarray()
    is_stray = np.ones(len(found), bool)
    for side, size in ((abs(theirs) > 0, entries - unknown), (theirs == 0, len(acts) - entries)):
        explains = side.sum(axis=0) >= np.maximum(constants.OWN_SHARE * size, 2)
        is_stray &= ~side[:, explains].any(axis=1)
    return found[is_stray]


def values_on(
    ours: Annotations,
    made: Provenance,
    acts: Activations,
    given: object = None,
    same_samples: bool = False,
) -> sparse.csc_array:
    """The annotations of a dissection, whose activations were `made` so, on some others' samples.

    They are those that are `given`, or else come from where the dissected ones came. With
    `same_samples`, the caller sees to it that the items are the dissected ones.
    """
    if given is not None:
        theirs = as_annotations(given, acts)
    elif ours.origin == "columns":
        names = list(dict.fromkeys(each.column for each in ours.concepts))
        theirs = of_columns(
            acts, names, [each.column for each in ours.concepts if each.kind == "level"]
        )
    elif ours.origin == "recorded":
        if acts.annotations is None:
            raise NcdError(
                "The dissection is of recorded annotations, and these activations were recorded "
                "without `annotations`. Record them with the same ones, or pass a table of them."
            )
        theirs = acts.annotations
    else:
        theirs = ours.changed(recording=acts.provenance.recording)
        if not same_samples and counts_other_items(ours, made, acts):
            raise NcdError(
                "The dissection's annotations are joined by number, and this is another recording, "
                "whose items are numbered from 0 again. Pass its own as `annotations`, or the same "
                "table if the items are the same."
            )
    return _as_concepts_of(ours, theirs, joined(theirs, acts))


def counts_other_items(annotations: Annotations, made: Provenance, acts: Activations) -> bool:
    """Whether a table is joined by numbers that stood for other items in the dissected run."""
    if annotations.origin != "table" or acts.provenance.recording == made.recording:
        return False
    if "item" not in annotations.on:
        return annotations.on == (STORED_ROW,)
    # Items that users number themselves need not begin at 0. A selection may hide the first ones.
    items = acts.stored_column("item")
    return items.dtype.kind == "i" and (bool(acts.provenance.model) or items.min() == 0)


def _as_concepts_of(
    ours: Annotations, theirs: Annotations, values: sparse.csc_array
) -> sparse.csc_array:
    """Put `values` in our columns. Levels that we lack count as none of ours."""
    if ours.names == theirs.names:
        return values
    names, columns = set(theirs.names), {(each.column, each.kind) for each in theirs.concepts}
    if lacking := [
        each.column
        for each in ours.concepts
        if each.name not in names
        and (each.kind not in ("level", "tag") or (each.column, each.kind) not in columns)
    ]:
        raise NcdError(
            f"These annotations lack the dissected {listing(dict.fromkeys(lacking))}, or have "
            f"another kind of value there. They have {listing(theirs.names)}."
        )
    firsts = {family: index for index, family in reversed(list(enumerate(ours.families)))}
    of_name = pd.Index(ours.names).get_indexer(pd.Index(theirs.names))
    of_family = np.array([firsts.get(family, -1) for family in theirs.families])
    entries = values.tocoo()
    targets = np.where(np.isnan(entries.data), of_family[entries.col], of_name[entries.col])
    kept = targets >= 0
    shape = (values.shape[0], len(ours.names))
    return sparse.csc_array((entries.data[kept], (entries.row[kept], targets[kept])), shape=shape)
