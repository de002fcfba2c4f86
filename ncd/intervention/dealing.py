"""Makes random concepts on the samples of the batches, by moving whole independent units."""

import math

import numpy as np
import pandas as pd

from ncd.analysis.clusters import groups_of
from ncd.stats.significance import LEVEL
from ncd.store.activations import Activations

# A concept goes with the classes if they explain this share of its variance.
_EXPLAINED = 0.1


def unit_to_move(acts: Activations, values: np.ndarray, levels: np.ndarray | None) -> str:
    """`"label"` if the concept goes with the classes and they have enough splits; else `"item"`.

    The detectors of any split of the classes beat those of shuffled items. So this is stricter
    than `dissect`, which moves classes only for a concept that they fix exactly.
    """
    known = ~np.isnan(values)
    if levels is not None:
        values = values - pd.Series(values).groupby(levels).transform("mean").to_numpy()
    by_class = pd.Series(values[known]).groupby(acts.codes[known])
    means, freedom = by_class.mean(), known.sum() - by_class.ngroups
    if freedom < 1 or not (total := values[known].var(ddof=1)) > 0:
        return "item"
    left = ((values[known] - by_class.transform("mean")) ** 2).sum() / freedom
    splits = math.comb(len(means), int((means > means.mean()).sum()))
    return "label" if left < (1 - _EXPLAINED) * total and splits >= 1 / LEVEL else "item"


def deal(
    values: np.ndarray,
    acts: Activations,
    unit: str,
    levels: np.ndarray | None,
    draws: int,
    random: np.random.Generator,
) -> np.ndarray:
    """`draw × sample`: each unit has another's values, in their order, repeated if it is longer.

    Values keep to their level, and unknown ones stay where they are. No two draws are alike, and
    none is the real concept, so there may be fewer than were asked for.
    """
    known, items = np.flatnonzero(~np.isnan(values)), groups_of(acts, "item")[0]
    if not len(known) or not np.ptp(values[known]):
        return np.zeros((0, len(values)))
    units = (acts.codes if unit == "label" else groups_of(acts, unit)[0])[known]
    levels = np.zeros(len(known), int) if levels is None else levels[known]
    # A unit's items are shuffled, or the order of the batches could line two units up.
    order = np.lexsort((random.permutation(items.max() + 1)[items[known]], units, levels))
    known, units, levels = known[order], units[order], levels[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(units) != 0) | (np.diff(levels) != 0)])
    sizes = np.diff(np.append(starts, len(known)))
    turns = np.arange(len(known)) - starts.repeat(sizes)
    dealt = np.tile(values.astype(np.float32), (draws + 1, 1))
    for own in dealt[1:]:
        # One order serves all levels, so that a unit gets all its values from one other.
        ranks = random.permutation(int(units.max()) + 1)[units[starts]]
        givers = np.lexsort((ranks, levels[starts])).repeat(sizes)
        own[known] = values[known[starts[givers] + turns % sizes[givers]]]
    dealt = dealt[distinct(dealt)]
    return dealt[np.ptp(dealt[:, known], axis=1) > 0]


def distinct(rows: np.ndarray) -> np.ndarray:
    """The numbers of the rows, after the first, that differ from all before them."""
    firsts: dict[int, int] = {}
    for number, row in enumerate(rows):
        firsts.setdefault(hash(row.tobytes()), number)
    return np.array(list(firsts.values())[1:], int)
