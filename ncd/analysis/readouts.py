"""Read-outs, which are weighted sums of neurons, on every sample."""

from collections.abc import Iterator

import numpy as np

from ncd.core import budget
from ncd.store.activations import Activations
from ncd.store.sources import BAND_ROWS, TILE, read_cells

# What the statistics of one read-out take for each sample.
_WORKING_BYTES = 250


def readout_runs(count: int, samples: int, each: int = 1) -> Iterator[slice]:
    """Runs of so many concepts whose read-outs, `each` apiece, fit a quarter of the budget."""
    work = f"Following a concept on {samples:,} samples"
    budget.require(_WORKING_BYTES * samples, work, "`select` fewer")
    step = max(budget.budget() // (4 * 8 * each * samples), 1)
    return (slice(first, first + step) for first in range(0, count, step))


def add_readouts(
    totals: np.ndarray, acts: Activations, layer: str, units: np.ndarray, weights: np.ndarray
) -> None:
    """To `read-out × sample` totals, add some sorted units with `read-out × unit` weights."""
    source, rows = acts.source(layer), acts.source_rows()
    # As many whole tiles at once as hold about a tile's worth of these units.
    tiles = units // source.tile
    parts = np.searchsorted(tiles, tiles) // TILE
    for own in (parts == part for part in np.unique(parts)):
        used = np.flatnonzero(weights[:, own].any(axis=1))
        some_weights = weights[:, own][used]
        for first in range(0, len(rows), BAND_ROWS):
            band = slice(first, first + BAND_ROWS)
            raw = read_cells(source, rows[band], units[own])
            acts.require_finite(layer, raw, rows[band])
            totals[used, band] += some_weights @ raw.T
