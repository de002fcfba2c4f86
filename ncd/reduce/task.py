"""One worker's share of a pass: it reads some blocks, and hands them to the work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ncd.reduce.arrangement import Arrangement, PackedArrangement
from ncd.reduce.block import Block
from ncd.store.sources import TILE, Source

# Beyond this, differences and squares overflow double precision.
_LARGEST = 1e150


class NotFinite(Exception):
    """A task met a value that it cannot use. The arguments are its row, its unit and itself."""


class Work(Protocol):
    """What is done with a task's blocks. It is pickled, if the executor has other processes."""

    def __call__(self, task: "Task") -> Any:
        """Go through `task.blocks()`, and return one result for them all."""


@dataclass(frozen=True)
class Task:
    """Some units of one layer. It reads its own data.

    Attributes:
        units: Which of the layer's units.
        source: Those units alone.
        spans: The start and stop of each block in `source`.
        scale: The units' `low` and `high`, if they are fixed.
    """

    layer: str
    units: slice
    source: Source
    spans: list[tuple[int, int]]
    arrangement: Arrangement
    scale: tuple[np.ndarray, np.ndarray] | None

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """Each block's place among the task's units, and the block, valid until the next."""
        buffer, bounds = self.buffer(self.arrangement.rows.size), [0, self.arrangement.rows.size]
        for start, stop in self.spans:
            reach = self._read(start, stop, buffer)
            block = Block(read_only(buffer), np.array(bounds), *np.zeros((2, stop - start)))
            block = _on_extent(block, reach) if block.units == TILE else on_own_extent(block)
            if not (usable := block.high - block.low < _LARGEST).all():
                raise self._locate(block, start, int(np.argmin(usable)))
            if self.scale:
                low, high = (edge[start:stop].astype(float) for edge in self.scale)
                block = replace(block, low=low, high=high)
            yield slice(start, stop), block

    def buffer(self, rows: int) -> np.ndarray:
        """Room for so many rows of the widest block."""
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


def run_task(arrangement: Arrangement | PackedArrangement, work: Work, **fields: Any) -> Any:
    """What an executor runs, in this process or in another."""
    if isinstance(arrangement, PackedArrangement):
        arrangement = arrangement.unpacked()
    try:
        return work(Task(arrangement=arrangement, **fields))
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


def read_only(buffer: np.ndarray) -> np.ndarray:
    """A view that cannot be written to."""
    view = buffer.view()
    view.flags.writeable = False
    return view


def aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    raw = np.empty(size * dtype.itemsize + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: size * dtype.itemsize].view(dtype)


def _flattened(band: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """View a band as one read-only run of memory with a row stride, copying only if need be."""
    step, size = band.strides[0], dtype.itemsize
    if band.dtype != dtype or band.strides[1] != size or step <= 0 or step % size:
        with np.errstate(over="ignore"):
            band = np.array(band, dtype, order="C")
        step = band.shape[1] * size
    length = (len(band) - 1) * step // size + band.shape[1]
    return np.lib.stride_tricks.as_strided(band, (length,), (size,), writeable=False), step // size
