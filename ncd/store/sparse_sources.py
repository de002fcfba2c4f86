"""Sources that leave something out: the zeros of sparse features, or some rows or units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ncd.store.sources import BAND_ROWS, TILE, Band, Source, occupied_bands, read_cells


@dataclass(frozen=True)
class SparseSource:
    """Features in memory, as a sparse matrix for each band of rows."""

    matrices: tuple[sparse.csc_array, ...]
    tile: int = TILE
    itemsize: int = 4

    @property
    def units(self) -> int:
        """See `Source`."""
        return int(self.matrices[0].shape[1])

    @property
    def buffer_bytes(self) -> int:
        """See `Source`."""
        return 4 * self.matrices[0].shape[0] * TILE * self.itemsize

    @property
    def nbytes(self) -> int:
        """See `Source`."""
        return sum(m.data.nbytes + m.indices.nbytes + m.indptr.nbytes for m in self.matrices)

    def of_units(self, units: slice) -> "SparseSource":
        """See `Source`."""
        return SparseSource(tuple(each[:, units] for each in self.matrices))

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        height = sum(each.shape[0] for each in self.matrices)
        for first, wanted in occupied_bands(rows, 0, height, BAND_ROWS):
            matrix = self.matrices[first // BAND_ROWS]
            starts = matrix.indptr[start : stop + 1]
            own = slice(starts[0], starts[-1])
            band = np.zeros((matrix.shape[0], stop - start), "f4")
            units = np.arange(stop - start).repeat(np.diff(starts))
            band[matrix.indices[own], units] = matrix.data[own]
            yield first, band, wanted


@dataclass(frozen=True)
class SomeRows:
    """A source that has only the sorted `rows` of a recording, read under their own numbers."""

    source: Source
    rows: np.ndarray

    @property
    def units(self) -> int:
        """See `Source`."""
        return self.source.units

    @property
    def tile(self) -> int:
        """See `Source`."""
        return self.source.tile

    @property
    def itemsize(self) -> int:
        """See `Source`."""
        return self.source.itemsize

    @property
    def buffer_bytes(self) -> int:
        """See `Source`."""
        height = min(BAND_ROWS, int(self.rows[-1]) + 1)
        return self.source.buffer_bytes + 2 * height * min(TILE, self.units) * self.itemsize

    @property
    def nbytes(self) -> int:
        """See `Source`."""
        return self.source.nbytes

    def of_units(self, units: slice) -> "SomeRows":
        """See `Source`."""
        return SomeRows(self.source.of_units(units), self.rows)

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        for first, wanted in occupied_bands(rows, 0, int(self.rows[-1]) + 1, BAND_ROWS):
            own = rows[wanted]
            band = np.zeros((own[-1] - first + 1, stop - start), f"f{self.itemsize}")
            places = np.searchsorted(self.rows, own).astype(np.int32)
            band[own - first] = read_cells(self.source, places, np.arange(start, stop))
            yield first, band, wanted


@dataclass(frozen=True)
class SomeUnits:
    """The sorted, `chosen` units of a source, side by side."""

    source: Source
    chosen: np.ndarray
    tile: int = TILE

    @property
    def units(self) -> int:
        """See `Source`."""
        return len(self.chosen)

    @property
    def itemsize(self) -> int:
        """See `Source`."""
        return self.source.itemsize

    @property
    def buffer_bytes(self) -> int:
        """See `Source`. The tiles that a block's units lie in are read together."""
        tiles = len(np.unique(self.chosen // self.source.tile))
        return self.source.buffer_bytes * (min(tiles, TILE) + 2)

    @property
    def nbytes(self) -> int:
        """See `Source`."""
        return self.source.nbytes

    def of_units(self, units: slice) -> "SomeUnits":
        """See `Source`."""
        own, tile = self.chosen[units], self.source.tile
        start, stop = (int(own[0]) // tile * tile, int(own[-1]) + 1) if len(own) else (0, 0)
        return SomeUnits(self.source.of_units(slice(start, stop)), own - start)

    def bands(self, start: int, stop: int, rows: np.ndarray) -> Iterator[Band]:
        """See `Source`."""
        own = self.chosen[start:stop]
        runs = np.split(own, np.flatnonzero(np.diff(own // self.source.tile)) + 1)
        readers = [self.source.bands(int(run[0]), int(run[-1]) + 1, rows) for run in runs]
        for bands in zip(*readers, strict=True):
            parts = [
                values.take(run - run[0], axis=1)
                for (_, values, _), run in zip(bands, runs, strict=True)
            ]
            yield bands[0][0], np.hstack(parts), bands[0][2]
