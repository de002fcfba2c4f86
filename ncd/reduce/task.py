"""One worker's share of a reduction: read some blocks, and run the reducers on each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ncd.core import plugins
from ncd.core.errors import NcdError
from ncd.core.specs import describe
from ncd.reduce.block import Block, Reducer, Statistics
from ncd.reduce.reducers import Dominance, MaxScale, QuantileScale
from ncd.store.activations import Activations
from ncd.store.sources import TILE, Source

# Beyond this, differences and squares overflow double precision.
_LARGEST = 1e150


@dataclass(frozen=True)
class Arrangement:
    """Which stored rows a block holds, and where: ordered by part, then by class.

    A part is a group, or one resampling of the data. A row may be in several.
    """

    rows: np.ndarray
    targets: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(
        cls,
        acts: Activations,
        cells: np.ndarray,
        shape: tuple[int, int],
        samples: np.ndarray | None = None,
    ) -> "Arrangement":
        """Put each of `samples` (by default, all) in its cell: `part * classes + class`."""
        from ncd.reduce.kernels.rows import places

        rows = acts.source_rows(samples)
        if not (rows[1:] >= rows[:-1]).all():
            order = np.argsort(rows, kind="stable")
            rows, cells = rows[order], cells[order]
        counts = np.zeros(shape[0] * shape[1], np.int64)
        for start in range(0, cells.size, 2**20):  # bincount widens its input to int64
            counts += np.bincount(cells[start : start + 2**20], minlength=counts.size)
        targets = np.empty(rows.size, np.int32)
        places(cells, np.cumsum(counts) - counts, targets)
        return cls(rows, targets, counts.reshape(shape))

    @property
    def parts(self) -> int:
        """How many parts there are."""
        return self.counts.shape[0]

    @property
    def classes(self) -> int:
        """How many classes each part has."""
        return self.counts.shape[1]

    @property
    def nbytes(self) -> int:
        """The memory that the arrangement takes."""
        return self.rows.nbytes + self.targets.nbytes + self.counts.nbytes


@dataclass(frozen=True)
class Job:
    """The reducers to run, and the reducer that sets the scale unless a task brings one."""

    reducers: tuple[Reducer, ...]
    scale: Reducer | None

    @classmethod
    def of(cls, reducers: Sequence[Any], scale: Any = None) -> "Job":
        """Resolve names and drop repeats."""
        resolved: list[Reducer] = []
        distinct = [each for index, each in enumerate(reducers) if each not in reducers[:index]]
        for reducer in (plugins.resolve("reducers", each) for each in distinct):
            if not callable(reducer):
                raise NcdError(f"A reducer is a name or a callable, not {reducer!r}.")
            if reducer not in resolved:
                resolved.append(reducer)
        return cls(tuple(resolved), scale and plugins.resolve("reducers", scale))

    @property
    def row_scratch(self) -> int:
        """The bytes per row that the reducers need beside the block."""
        if any(isinstance(reducer, Dominance) for reducer in self.reducers):
            return 20
        return TILE + 8 if isinstance(self.scale, QuantileScale) else 0

    def probe(self, classes: int, itemsize: int = 4) -> Statistics:
        """Learn the outputs' names, shapes and types from one made-up unit."""
        tried = min(classes, 3)
        values = np.arange(2 * tried, dtype=f"f{itemsize}")[:, None]
        block = Block.of(values, np.arange(2 * tried) // 2, tried)
        outputs: Statistics = {}
        if self.scale:
            if set(self.scale(block)) != {"low", "high"}:
                raise NcdError(
                    f"{describe(self.scale)} is no scale: it must give `low` and `high`. "
                    'The built-in scales are "max" and "quantile".'
                )
            outputs |= MaxScale()(block)
        for reducer in self.reducers:
            for name, (dims, array) in reducer(block).items():
                if name in outputs or name in ("counts", "dead"):
                    raise NcdError(f"Two statistics are named {name!r}. Keep one of the reducers.")
                if tuple(dims[:1]) != ("unit",) or len(dims) != np.ndim(array):
                    raise NcdError(f"{name!r} must name each dimension, the first being 'unit'.")
                shape = [
                    classes if dim in ("label", "other_label") else size
                    for dim, size in zip(dims, array.shape, strict=True)
                ]
                outputs[name] = (tuple(dims), np.broadcast_to(np.zeros((), array.dtype), shape))
        return outputs


@dataclass(frozen=True)
class NotFinite:
    """Where a task met a value that it cannot use."""

    row: int
    unit: int
    value: float


@dataclass(frozen=True)
class Task:
    """Some blocks of one layer. It can be pickled, and reads its own data."""

    source: Source
    blocks: list[tuple[int, int]]
    arrangement: Arrangement
    job: Job
    scale: tuple[np.ndarray, np.ndarray] | None

    def run(self) -> dict[str, np.ndarray] | NotFinite:
        """Return each statistic as `(part, unit, ...)`."""
        size = self.arrangement.rows.size * max(stop - start for start, stop in self.blocks)
        buffer = _aligned(size + TILE, np.dtype(f"f{self.source.itemsize}"))
        bounds = np.append(0, np.cumsum(self.arrangement.counts))
        results: dict[str, np.ndarray] = {}
        for start, stop in self.blocks:
            self._read(start, stop, buffer)
            flat = buffer.view()
            flat.flags.writeable = False
            block = _on_own_extent(Block(flat, bounds, *np.zeros((2, stop - start))))
            if not (usable := block.high - block.low < _LARGEST).all():
                return self._locate(block, start, int(np.argmin(usable)))
            if self.scale:
                low, high = (edge[start:stop].astype(float) for edge in self.scale)
                block = replace(block, low=low, high=high)
            for name, parts, array in self._reduce(block):
                if name not in results:
                    shape = (self.arrangement.parts, *array.shape[2:], self.source.units)
                    # Units vary fastest in memory, as they do in the kernels' outputs.
                    results[name] = np.moveaxis(np.empty(shape, array.dtype), -1, 1)
                results[name][parts, start:stop] = array
        return results

    def _read(self, start: int, stop: int, buffer: np.ndarray) -> None:
        from ncd.reduce.kernels.rows import scatter

        rows, targets = self.arrangement.rows, self.arrangement.targets
        for first, band, wanted in self.source.bands(start, stop, rows):
            flat, stride = _flattened(band, buffer.dtype)
            scatter(flat, stride, stop - start, rows[wanted], first, targets[wanted], buffer)
        buffer[rows.size * (stop - start) :][:TILE] = 0

    def _reduce(self, block: Block) -> list[tuple[str, slice, np.ndarray]]:
        parts, classes = self.arrangement.counts.shape
        found, one_by_one = [], []
        for reducer in self.job.reducers:
            if parts == 1 or self.job.scale or not getattr(reducer, "classwise", False):
                one_by_one.append(reducer)
                continue
            for name, (_, array) in reducer(block).items():
                split = array.reshape(block.units, parts, classes, *array.shape[2:])
                found.append((name, slice(None), split.swapaxes(0, 1)))
        for part in range(parts if one_by_one or self.job.scale else 0):
            own = block.of_classes(part * classes, (part + 1) * classes)
            statistics: Statistics = {}
            if self.job.scale:
                own = own if parts == 1 else _on_own_extent(own)
                statistics = dict(self.job.scale(own))
                low, high = (np.array(statistics[edge][1], float) for edge in ("low", "high"))
                if not (high - low >= 0).all() or np.isinf(high - low).any():
                    raise NcdError("A scale must give finite values, with `low` not above `high`.")
                own = replace(own, low=low, high=high)
            for reducer in one_by_one:
                statistics |= reducer(own)
            found += [(key, slice(part, part + 1), a[None]) for key, (_, a) in statistics.items()]
        return found

    def _locate(self, block: Block, start: int, unit: int) -> NotFinite:
        column = block.values[:, unit][self.arrangement.targets]
        index = int(np.argmin(np.abs(column) < np.float64(_LARGEST / 2)))
        value = float(column[index])
        return NotFinite(int(self.arrangement.rows[index]), start + unit, value)


def _on_own_extent(block: Block) -> Block:
    """Give a block the paper's scale, or NaN for a unit with a value that is not finite."""
    from ncd.reduce.kernels.rows import extent

    found = np.empty((3, TILE), block.flat.dtype)
    extent(block.flat, block.units, block.bounds[-1], found)
    least, most, poison = found[:, : block.units].astype(float)
    return replace(block, low=np.minimum(least, 0) + poison, high=np.maximum(most, 0) + poison)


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
