"""`Arrangement`: which stored rows a reduction reads, and the order that it puts them in."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ncd.store.activations import Activations
from ncd.store.columns import count_codes

# Subsets that share rows are copied out this many rows at a time, to stay in the cache.
_GATHERED_ROWS = 8192


@dataclass(frozen=True)
class Arrangement:
    """Samples ordered by subset, then by class. Subsets may share rows.

    Attributes:
        rows: The stored rows to read, ascending.
        targets: Where each of them goes in a block.
        counts: The number of samples per subset and class.
        picks: None if the block is then in order. Where subsets share rows, each is read once, and
            this gives the block's row for each place in the order.
    """

    rows: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    picks: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        acts: Activations,
        cells: np.ndarray,
        shape: tuple[int, int],
        samples: np.ndarray | None = None,
    ) -> "Arrangement":
        """Put each of `samples` (by default, all) in its cell: `subset * classes + class`."""
        from ncd.reduce.kernels.rows import places

        rows = acts.source_rows(samples)
        counts = count_codes(cells, shape[0] * shape[1])
        place = np.empty(rows.size, np.int32)
        places(cells, np.cumsum(counts) - counts, place)
        return cls._placed(rows, place, counts.reshape(shape))

    @classmethod
    def in_order(cls, acts: Activations) -> "Arrangement":
        """Blocks with all samples in their own order, as one class."""
        return cls.of(acts, np.zeros(len(acts), np.int16), (1, 1))

    @classmethod
    def _placed(cls, rows: np.ndarray, place: np.ndarray, counts: np.ndarray) -> "Arrangement":
        """From stored rows in any order, repeats allowed, and the place of each in the order."""
        if (rows[1:] > rows[:-1]).all():
            return cls(rows, place, counts)
        used = np.zeros(rows.max() + 1, bool)
        used[rows] = True
        index = (np.cumsum(used, dtype=np.int32) - 1)[rows]
        distinct, inverse = np.flatnonzero(used).astype(np.int32), np.empty_like(place)
        if distinct.size == rows.size:
            inverse[index] = place
            return cls(distinct, inverse, counts)
        inverse[place] = index
        return cls(distinct, np.arange(distinct.size, dtype=np.int32), counts, inverse)

    @property
    def classes(self) -> int:
        """How many classes each subset has."""
        return self.counts.shape[1]

    @property
    def nbytes(self) -> int:
        """The memory that the arrangement takes."""
        arrays = (self.rows, self.targets, self.counts, self.picks)
        return sum(array.nbytes for array in arrays if array is not None)

    def places(self, acts: Activations, samples: np.ndarray) -> np.ndarray:
        """The row that each of some samples has in a block."""
        return self.targets[np.searchsorted(self.rows, acts.source_rows(samples))]

    def packed(self) -> "PackedArrangement":
        """The same, in about a byte per sample, and far less where labels come in runs."""
        steps = np.empty(self.rows.size, "<i4")
        steps[self.targets] = self.rows
        steps = steps if self.picks is None else steps[self.picks]
        # Within a class the rows mostly ascend in small steps, whose upper bytes are all zero.
        steps[1:] -= steps[:-1]
        planes = steps.view(np.uint8).reshape(-1, 4).T
        return PackedArrangement([zlib.compress(each.tobytes(), 1) for each in planes], self.counts)

    @cached_property
    def gathered_rows(self) -> int:
        """The most rows that a run of subsets copies out of the block."""
        return 0 if self.picks is None else max(int(self.counts.sum(axis=1).max()), _GATHERED_ROWS)

    def runs(self) -> Iterator[tuple[range, np.ndarray, np.ndarray | None]]:
        """Runs of subsets, each with the bounds of its classes and the rows to copy, if any."""
        bounds = np.append(0, np.cumsum(self.counts))
        if self.picks is None:
            yield range(len(self.counts)), bounds, None
            return
        edges, first = bounds[:: self.classes], 0
        while first < len(self.counts):
            reach = int(np.searchsorted(edges, edges[first] + _GATHERED_ROWS, "right")) - 1
            stop = max(reach, first + 1)
            own = bounds[first * self.classes : stop * self.classes + 1]
            yield range(first, stop), own - own[0], self.picks[own[0] : own[-1]]
            first = stop


@dataclass(frozen=True)
class PackedArrangement:
    """An arrangement as it is sent to other processes: the stored row of each place, compressed.

    Unpickling does not unpack it, as Dask's scheduler unpickles and keeps every task.
    """

    planes: list[bytes]
    counts: np.ndarray

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(map(len, self.planes)) + self.counts.nbytes

    def unpacked(self) -> Arrangement:
        """The arrangement that was packed."""
        planes = [np.frombuffer(zlib.decompress(each), np.uint8) for each in self.planes]
        rows = np.cumsum(np.column_stack(planes).view("<i4"), dtype=np.int32)
        return Arrangement._placed(rows, np.arange(rows.size, dtype=np.int32), self.counts)
