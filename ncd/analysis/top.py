"""The samples that drive a neuron most."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ncd.core.checks import whole_number
from ncd.printing.containers import Frame
from ncd.store.activations import Activations, require_activations


def top_samples(
    acts: Activations,
    layer: str,
    units: int | Sequence[int],
    n: int = 10,
    *,
    lowest: bool = False,
    one_per_item: bool = False,
) -> pd.DataFrame:
    """The `n` samples with the highest (or `lowest`) activation, for one unit or for several.

    With `one_per_item`, only the best sample of each image, sentence or clip takes part.

    Returns:
        `layer, unit, rank, activation, sample`, and the sample's row of `acts.samples`: its
        label, groups, `item` and `position`. Of tied samples, the earlier ranks first.

    Example:
        >>> import numpy as np
        >>> acts = ncd.from_arrays({"relu": np.array([[0.0], [3.0], [1.0]])}, ["a", "b", "c"])
        >>> ncd.top_samples(acts, "relu", 0, n=2)["label"].tolist()
        ['b', 'c']
    """
    require_activations(acts)
    source = acts.source(layer)
    n = min(whole_number("n", n, 1), len(acts))
    items = None
    if one_per_item:
        items, names = pd.factorize(acts.column("item"))
        n = min(n, len(names))
    wanted = np.array([whole_number("unit", u, 0, source.units - 1) for u in np.ravel(units)], int)
    rows = acts.source_rows()
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    sign = 1 if lowest else -1
    best = [_Lowest(n, items) for _ in wanted]
    for tile in np.unique(wanted // source.tile):
        start, own = int(tile) * source.tile, np.flatnonzero(wanted // source.tile == tile)
        for first, band, part in source.bands(start, min(start + source.tile, source.units), rows):
            values = sign * band[np.ix_(rows[part] - first, wanted[own] - start)].T.astype(float)
            acts.require_finite(layer, values.T, rows[part])
            for index, column in zip(own, values, strict=True):
                best[index].add(column, order[part])
    keys, samples = np.zeros((len(wanted), n)), np.zeros((len(wanted), n), int)
    for row, each in enumerate(best):
        keys[row], samples[row] = each.ranked()
    table = Frame(
        {
            "layer": layer,
            "unit": wanted.repeat(n),
            "rank": np.tile(np.arange(1, n + 1), len(wanted)),
            "activation": sign * keys.ravel() + 0,
        }
    )
    rows_of = acts.rows_of_samples(samples.ravel())
    return table.join(rows_of.rename(columns={name: f"group_{name}" for name in table}))


class _Lowest:
    """The `n` samples with the lowest keys so far; with `items`, one of each item."""

    def __init__(self, n: int, items: np.ndarray | None) -> None:
        self._n, self._items = n, items
        # The highest key that can still be among them.
        self._bar = np.inf
        self._candidates: list[tuple[np.ndarray, np.ndarray]] = []
        self._count = 0

    def add(self, keys: np.ndarray, samples: np.ndarray) -> None:
        low = np.flatnonzero(keys <= self._bar)
        self._candidates.append((keys[low], samples[low]))
        self._count += len(low)
        # Sorting only once as many again have come keeps the time in step with the samples.
        if self._count >= 2 * self._n:
            self.ranked()

    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        keys, samples = map(np.concatenate, zip(*self._candidates, strict=True))
        if self._items is None and len(keys) > self._n:
            near = keys <= np.partition(keys, self._n - 1)[self._n - 1]
            keys, samples = keys[near], samples[near]
        best = np.lexsort((samples, keys))
        if self._items is not None:
            best = best[np.sort(np.unique(self._items[samples[best]], return_index=True)[1])]
        best = best[: self._n]
        self._candidates, self._count = [(keys[best], samples[best])], len(best)
        self._bar = keys[best[-1]] if len(best) == self._n else np.inf
        return self._candidates[0]
