"""One worker's share of a pass: it reads some blocks, and hands them to the work."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ncd.reduce.arrangement import Arrangement, PackedArrangement
from ncd.reduce.block import Block, aligned, read_only
from ncd.reduce.plan import Needs
from ncd.store.sources import TILE, Source

# Beyond this, differences and squares overflow double precision.
_LARGEST = 1e150
# Arrays by name, or what a work counts under a key of its own.
Results = dict[Any, Any]


class NotFinite(Exception):
    """A task met a value that it cannot use. The arguments are its row, its unit and itself."""


class Work(Protocol):
    """What is done with each block. It is pickled, if the executor has other processes."""

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """The memory that it takes."""

    def __call__(self, block: Block, neurons: slice, task: "Task") -> None:
        """Add to `task.results` what it finds in a block, which is valid only until it returns."""


@dataclass(frozen=True)
class Task:
    """Some neurons of one layer. It reads its own data.

    Attributes:
        layer: The layer's number.
        neurons: Their places among those of all layers.
        source: Those neurons alone.
        spans: The start and stop of each block in `source`.
        scale: The neurons' `low` and `high`, if they are fixed.
    """

    layer: int
    neurons: slice
    source: Source
    spans: list[tuple[int, int]]
    arrangement: Arrangement
    scale: np.ndarray | None
    results: Results = field(default_factory=dict)

    def run(self, works: Sequence[Work]) -> Results:
        """Hand each block to each work."""
        rows, first = self.arrangement.rows.size, self.neurons.start
        buffer = self._buffer(rows)
        for start, stop in self.spans:
            reach = self._read(start, stop, buffer)
            block = Block(read_only(buffer), np.array([0, rows]), *np.zeros((2, stop - start)))
            block = _on_extent(block, reach) if block.units == TILE else on_own_extent(block)
            if not (usable := block.high - block.low < _LARGEST).all():
                raise self._locate(block, start, int(np.argmin(usable)))
            if self.scale is not None:
                low, high = self.scale[:, start:stop]
                block = replace(block, low=low, high=high)
            for work in works:
                work(block, slice(first + start, first + stop), self)
        return self.results

    def put(
        self, name: str, neurons: slice, values: np.ndarray, first: int = 0, subsets: int = 0
    ) -> None:
        """Keep `subset × neuron × ...` values: those of all subsets, or of a run among so many."""
        if name not in self.results:
            self.results[name] = _room_like(values, subsets or len(values), self.source.units)
        own = slice(neurons.start - self.neurons.start, neurons.stop - self.neurons.start)
        self.results[name][first : first + len(values), own] = values

    @cached_property
    def spare(self) -> np.ndarray:
        """Room for the rows that a run of subsets copies out of a block."""
        return self._buffer(self.arrangement.gathered_rows)

    def _buffer(self, rows: int) -> np.ndarray:
        width = max(stop - start for start, stop in self.spans)
        return aligned(rows * width + TILE, np.dtype(f"f{self.source.itemsize}"))

    def _read(self, start: int, stop: int, buffer: np.ndarray) -> np.ndarray:
        """Fill the buffer, and return the extent of the values if the block has all 64 units."""
        from ncd.reduce.kernels.rows import scatter

        rows, targets = self.arrangement.rows, self.arrangement.targets
        reach = no_extent(buffer.dtype)
        for first, band, wanted in self.source.bands(start, stop, rows):
            flat, stride = _flattened(band, buffer.dtype)
            scatter(flat, stride, stop - start, rows[wanted], first, targets[wanted], buffer, reach)
        buffer[rows.size * (stop - start) :][:TILE] = 0
        return reach

    def _locate(self, block: Block, start: int, unit: int) -> NotFinite:
        column = block.values[:, unit][self.arrangement.targets]
        index = int(np.argmin(np.abs(column) < np.float64(_LARGEST / 2)))
        value = float(column[index])
        return NotFinite(int(self.arrangement.rows[index]), start + unit, value)


def run_task(
    arrangement: Arrangement | PackedArrangement, works: Sequence[Work], **fields: Any
) -> Results | NotFinite:
    """What an executor runs, in this process or in another."""
    if isinstance(arrangement, PackedArrangement):
        arrangement = arrangement.unpacked()
    try:
        return Task(arrangement=arrangement, **fields).run(works)
    except NotFinite as found:  # returned, or Dask would log it as a crash
        return found.with_traceback(None)


def on_own_extent(block: Block) -> Block:
    """Give a block the paper's scale, or NaN for a unit with a value that is not finite."""
    from ncd.reduce.kernels.rows import extent

    reach = no_extent(block.flat.dtype)
    extent(block.flat, block.units, block.bounds[-1], reach)
    return _on_extent(block, reach)


def no_extent(dtype: np.dtype) -> np.ndarray:
    """What the kernels widen to the extent of some values. The paper's scale includes 0."""
    reach = aligned(3 * TILE, dtype)
    reach[:] = 0
    return reach


def _on_extent(block: Block, reach: np.ndarray) -> Block:
    least, most, poison = reach.reshape(3, TILE)[:, : block.units].astype(float)
    return replace(block, low=least + poison, high=most + poison)


def _flattened(band: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """View a band as one read-only run of memory with a row stride, copying only if need be."""
    step, size = band.strides[0], dtype.itemsize
    if band.dtype != dtype or band.strides[1] != size or step <= 0 or step % size:
        with np.errstate(over="ignore"):
            band = np.array(band, dtype, order="C")
        step = band.shape[1] * size
    length = (len(band) - 1) * step // size + band.shape[1]
    return np.lib.stride_tricks.as_strided(band, (length,), (size,), writeable=False), step // size


def _room_like(array: np.ndarray, subsets: int, units: int) -> np.ndarray:
    """Units vary fastest in memory, as the kernels have them, unless each has a whole table."""
    if array.ndim > 3 and array.flags.c_contiguous:
        return np.empty((subsets, units, *array.shape[2:]), array.dtype)
    return np.moveaxis(np.empty((subsets, *array.shape[2:], units), array.dtype), -1, 1)
