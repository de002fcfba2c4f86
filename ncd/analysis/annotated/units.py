"""Chooses the independent unit of each family of annotations."""

import numpy as np
import pandas as pd

from ncd.analysis.independence import fixes, is_unknown
from ncd.concepts import Annotations
from ncd.method.annotated.aligned import Aligned
from ncd.store.activations import Activations


def coarsest_units(
    acts: Activations, annotations: Annotations, aligned: Aligned, within: str | None
) -> np.ndarray:
    """Per family, the name of the coarsest group that fixes one of its concepts, or `"item"`."""
    families, items = aligned.families, len(pd.unique(acts.column("item")))
    groups, sizes = {}, {}
    for name in acts.groups:
        column = acts.column(name)
        numbers, values = pd.factorize(column)
        if name != within and 1 < len(values) < items and not is_unknown(column).any():
            groups[name], sizes[name] = numbers.astype(np.int32), len(values)
    chosen = np.full(len(families.runs), "item", object)
    if not groups:
        return chosen
    explained = np.zeros((len(groups), len(families.concepts)))
    for concepts, known in aligned.by_known_samples():
        if known.any():
            explained[:, concepts] = aligned.explained(concepts, known, list(groups.values()))
    for family, run in enumerate(families.runs.values()):
        fixing = [
            name
            for name, shares in zip(groups, explained[:, run], strict=True)
            if fixes(shares.max(), sizes[name])
            and name != aligned.concepts[run.start].column
            # A group with no more values than the concept is the concept under another name.
            and (name in annotations.on or sizes[name] > max(run.stop - run.start, 2))
        ]
        chosen[family] = min(fixing, key=sizes.__getitem__, default="item")
    return chosen
