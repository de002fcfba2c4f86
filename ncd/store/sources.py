"""Where a layer's rows come from: the interface, and arrays in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

# The most units that are stored, read and reduced together.
TILE = 64
MAX_SAMPLES = 2**31 - 1
MAX_NEURONS = 10_000_000
BAND_ROWS = 8192

Band = tuple[int, np.ndarray, slice]


class Source(Protocol):
    """One layer's `rows × units` values."""

    @property
    def units(self) -> int:
        """The number of units."""

    @property
    def tile(self) -> int:
        """Units are best read in runs of this many, starting at its multiples."""

    @property
    def itemsize(self) -> int:
        """The size of the float type that holds the values: 4 or 8."""

    @property
    def buffer_bytes(self) -> int:
        """The memory that reading takes."""

    @property
    def nbytes(self) -> int:
        """The memory of the values that ncd itself holds."""

    def of_units(self, units: slice) -> "Source":
        """The same rows of a run of units, with no more data than that to pickle."""

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """Read units `start:stop`, of one tile, wherever the sorted `rows` lie.

        Yields a band's first row, its values (valid until the next band), and the part of
        `rows` that falls in it.
        """


def tile_width(units: int) -> int:
    """Share the units out evenly over as few tiles as can be."""
    return math.ceil(units / math.ceil(units / TILE))


def occupied_bands(rows: np.ndarray, first: int, stop: int, height: int) -> list[tuple[int, slice]]:
    """Cut `first:stop` into bands; list those that hold some of the sorted `rows`, and which."""
    edges = np.append(np.arange(first, stop, height), stop).astype(rows.dtype)
    cuts = np.searchsorted(rows, edges)
    return [
        (int(edges[band]), slice(int(cuts[band]), int(cuts[band + 1])))
        for band in np.flatnonzero(np.diff(cuts))
    ]


def read_cells(source: Source, rows: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Read `rows × units`, in any order, touching each needed chunk once."""
    out = np.empty((len(rows), len(units)), f"f{source.itemsize}")
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    tiles = units // source.tile
    for tile in np.unique(tiles):
        start = int(tile) * source.tile
        columns = np.flatnonzero(tiles == tile)
        within, columns = as_slice(units[columns] - start), as_slice(columns)
        stop = min(start + source.tile, source.units)
        for first, band, wanted in source.bands(start, stop, ordered):
            values = band[as_slice(ordered[wanted] - first)][:, within]
            targets = as_slice(order[wanted])
            both_listed = not isinstance(targets, slice) and not isinstance(columns, slice)
            out[targets[:, None] if both_listed else targets, columns] = values
    return out


def as_slice(indices: np.ndarray) -> Any:
    """Consecutive indices as a slice, which NumPy serves without copying."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


@dataclass(frozen=True)
class ArraySource:
    """A NumPy array or memmap, or a chunked array that NumPy's slicing reads."""

    array: Any
    start: int
    units: int
    # Whether ncd made the array: it then counts against the budget, and users get copies of it.
    owned: bool = False

    @property
    def tile(self) -> int:
        """See `Source`."""
        return TILE

    @property
    def itemsize(self) -> int:
        """See `Source`."""
        return 4 if np.can_cast(self.array.dtype, np.float32) else 8

    @property
    def buffer_bytes(self) -> int:
        """See `Source`."""
        return min(BAND_ROWS, self.array.shape[0]) * min(TILE, self.units) * self.itemsize

    @property
    def nbytes(self) -> int:
        """See `Source`."""
        return int(self.array.nbytes) if self.owned else 0

    def of_units(self, units: slice) -> "ArraySource":
        """See `Source`."""
        start, count = self.start + units.start, units.stop - units.start
        if isinstance(self.array, np.ndarray):
            return ArraySource(self.array[:, start : start + count], 0, count)
        return ArraySource(self.array, start, count)

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        units = slice(self.start + start, self.start + stop)
        for first, wanted in occupied_bands(rows, 0, self.array.shape[0], BAND_ROWS):
            yield first, np.asarray(self.array[first : first + BAND_ROWS, units]), wanted
