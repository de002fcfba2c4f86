"""The samples that drive a neuron most."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ncd.core.checks import whole_number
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
    """
    require_activations(acts)
    source, n = acts.source(layer), min(whole_number("n", n, 1), len(acts))
    if one_per_item:
        items, names = pd.factorize(acts.column("item"))
        n = min(n, len(names))
    wanted = np.array([whole_number("unit", u, 0, source.units - 1) for u in np.ravel(units)], int)
    rows = acts.source_rows()
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    sign = 1 if lowest else -1
    keys, samples = np.full((len(wanted), n), np.inf), np.zeros((len(wanted), n), int)
    for tile in np.unique(wanted // source.tile):
        start, own = int(tile) * source.tile, np.flatnonzero(wanted // source.tile == tile)
        for first, band, part in source.bands(start, min(start + source.tile, source.units), rows):
            values = sign * band[np.ix_(rows[part] - first, wanted[own] - start)].T.astype(float)
            acts.require_finite(layer, values.T, rows[part])
            for index, column in zip(own, values, strict=True):
                rivals = np.flatnonzero(column <= keys[index, -1])
                merged = np.append(keys[index], column[rivals])
                owners = np.append(samples[index], order[part][rivals])
                best = np.lexsort((owners, merged))
                if one_per_item:
                    best = best[np.sort(np.unique(items[owners[best]], return_index=True)[1])]
                best = best[:n]
                keys[index, : len(best)], samples[index, : len(best)] = merged[best], owners[best]
    table = pd.DataFrame(
        {
            "layer": layer,
            "unit": wanted.repeat(n),
            "rank": np.tile(np.arange(1, n + 1), len(wanted)),
            "activation": sign * keys.ravel() + 0,
        }
    )
    rows_of = acts.rows_of_samples(samples.ravel())
    return table.join(rows_of.rename(columns={name: f"group_{name}" for name in table}))
