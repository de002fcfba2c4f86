"""One worker's share of a reduction: read some blocks, and run the reducers on each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ncd.core.errors import NcdError
from ncd.reduce.arrangement import Arrangement, PackedArrangement
from ncd.reduce.block import PER_ROW, Block, Statistics
from ncd.reduce.job import Job
from ncd.store.sources import TILE, Source

# Beyond this, differences and squares overflow double precision.
_LARGEST = 1e150


@dataclass(frozen=True)
class NotFinite:
    """Where a task met a value that it cannot use."""

    row: int
    unit: int
    value: float


@dataclass(frozen=True)
class Task:
    """Some blocks of one layer. It reads its own data."""

    source: Source
    blocks: list[tuple[int, int]]
    arrangement: Arrangement
    job: Job
    scale: tuple[np.ndarray, np.ndarray] | None

    def run(self) -> dict[str, np.ndarray] | NotFinite:
        """Return each statistic as `(part, unit, ...)`, or as `(row,)` if it is one per row."""
        arrangement, dtype = self.arrangement, np.dtype(f"f{self.source.itemsize}")
        width = max(stop - start for start, stop in self.blocks)
        buffer, spare = (
            _aligned(rows * width + TILE, dtype)
            for rows in (arrangement.rows.size, arrangement.gathered_rows)
        )
        results: dict[str, np.ndarray] = {}
        for start, stop in self.blocks:
            self._read(start, stop, buffer)
            bounds = np.array([0, arrangement.rows.size])
            block = _on_own_extent(Block(_read_only(buffer), bounds, *np.zeros((2, stop - start))))
            if not (usable := block.high - block.low < _LARGEST).all():
                return self._locate(block, start, int(np.argmin(usable)))
            if self.scale:
                low, high = (edge[start:stop].astype(float) for edge in self.scale)
                block = replace(block, low=low, high=high)
            for parts, own in self._runs(block, spare):
                for name, first, array in self._reduce(own, parts):
                    if first is None:
                        if (total := results.setdefault(name, array)) is not array:
                            total += array
                        del array  # before the next block makes another
                        continue
                    if name not in results:
                        shape = (arrangement.parts, *array.shape[2:], self.source.units)
                        # Units vary fastest in memory, as they do in the kernels' outputs.
                        results[name] = np.moveaxis(np.empty(shape, array.dtype), -1, 1)
                    results[name][first : first + len(array), start:stop] = array
        return results

    def _runs(self, block: Block, spare: np.ndarray) -> Iterator[tuple[range, Block]]:
        """Runs of parts, each with a block that has its rows by part and class."""
        from ncd.reduce.kernels.rows import scatter

        for parts, bounds, picks in self.arrangement.runs():
            flat = block.flat
            if picks is not None:
                targets = np.arange(picks.size, dtype=np.int32)
                scatter(flat, block.units, block.units, picks, 0, targets, spare)
                spare[picks.size * block.units :][:TILE] = 0
                flat = _read_only(spare)
            yield parts, replace(block, flat=flat, bounds=bounds)

    def _read(self, start: int, stop: int, buffer: np.ndarray) -> None:
        from ncd.reduce.kernels.rows import scatter

        rows, targets = self.arrangement.rows, self.arrangement.targets
        for first, band, wanted in self.source.bands(start, stop, rows):
            flat, stride = _flattened(band, buffer.dtype)
            scatter(flat, stride, stop - start, rows[wanted], first, targets[wanted], buffer)
        buffer[rows.size * (stop - start) :][:TILE] = 0

    def _reduce(self, block: Block, parts: range) -> Iterator[tuple[str, int | None, np.ndarray]]:
        """Each statistic's name, the first part that it is of, and its values."""
        classes, one_by_one = self.arrangement.classes, []
        for reducer in self.job.reducers:
            if len(parts) == 1 or self.job.scale or not getattr(reducer, "classwise", False):
                one_by_one.append(reducer)
                continue
            for name, (_, array) in reducer(block).items():
                split = array.reshape(block.units, len(parts), classes, *array.shape[2:])
                yield name, parts.start, split.swapaxes(0, 1)
        for index, part in enumerate(parts if one_by_one or self.job.scale else ()):
            own = block.of_classes(index * classes, (index + 1) * classes)
            statistics: Statistics = {}
            if self.job.scale:
                own = own if self.arrangement.parts == 1 else _on_own_extent(own)
                statistics = dict(self.job.scale(own))
                low, high = (np.array(statistics[edge][1], float) for edge in ("low", "high"))
                if not (high - low >= 0).all() or np.isinf(high - low).any():
                    raise NcdError("A scale must give finite values, with `low` not above `high`.")
                own = replace(own, low=low, high=high)
            for reducer in one_by_one:
                statistics |= reducer(own)
            for name, (dims, array) in statistics.items():
                yield (name, None, array) if dims == PER_ROW else (name, part, array[None])

    def _locate(self, block: Block, start: int, unit: int) -> NotFinite:
        column = block.values[:, unit][self.arrangement.targets]
        index = int(np.argmin(np.abs(column) < np.float64(_LARGEST / 2)))
        value = float(column[index])
        return NotFinite(int(self.arrangement.rows[index]), start + unit, value)


def run_task(
    arrangement: Arrangement | PackedArrangement, **fields: Any
) -> dict[str, np.ndarray] | NotFinite:
    """What an executor runs, in this process or in another."""
    if isinstance(arrangement, PackedArrangement):
        arrangement = arrangement.unpacked()
    return Task(arrangement=arrangement, **fields).run()


def _on_own_extent(block: Block) -> Block:
    """Give a block the paper's scale, or NaN for a unit with a value that is not finite."""
    from ncd.reduce.kernels.rows import extent

    found = np.empty((3, TILE), block.flat.dtype)
    extent(block.flat, block.units, block.bounds[-1], found)
    least, most, poison = found[:, : block.units].astype(float)
    return replace(block, low=np.minimum(least, 0) + poison, high=np.maximum(most, 0) + poison)


def _read_only(buffer: np.ndarray) -> np.ndarray:
    view = buffer.view()
    view.flags.writeable = False
    return view


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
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
