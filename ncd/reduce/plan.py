"""How a reduction is cut into tasks, and how many are under way, to fit the memory budget."""

import math
import pickle
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ncd.core import budget
from ncd.core.threads import cores
from ncd.reduce.arrangement import Arrangement
from ncd.store.sources import TILE, Source

# Wider results cost less Python to handle, but leave the processor's cache.
_RESULT_BYTES = 36_000_000
# Whoever takes a result may copy it a few times, outside this plan.
_LARGEST_RESULT = 64_000_000
_BLOCKS_PER_TASK = 8
# About a third of a second's work, so that Ctrl-C is answered soon.
_VALUES_PER_TASK = 250_000_000
_CLUSTER_TASKS = 256
# What is sent is pickled, passed on and kept by a scheduler, which may be in this process.
_SENT_COPIES, _RECEIVED_COPIES = 4, 2


@dataclass(frozen=True)
class PassPlan:
    """Tasks of `blocks_per_task` blocks of `width` units, of which `window` are handed over."""

    width: int
    blocks_per_task: int
    window: int

    def tasks(self, source: Source) -> Iterator[list[tuple[int, int]]]:
        """The blocks of each of a layer's tasks."""
        blocks = [
            (start, min(start + self.width, tile + source.tile, source.units))
            for tile in range(0, source.units, source.tile)
            for start in range(tile, min(tile + source.tile, source.units), self.width)
        ]
        for first in range(0, len(blocks), self.blocks_per_task):
            yield blocks[first : first + self.blocks_per_task]


class Needs(NamedTuple):
    """The bytes that some work needs, beside its blocks.

    Attributes:
        per_unit: One unit's results.
        scratch: What a worker uses, however wide its block is. `per_task` is a part of it.
        scratch_per_unit: What it uses for each unit of the block.
        per_task: A task's results that do not grow with its units.
        work: The work's own data.
        effort: Not bytes, but how many values could be reduced in the time that a unit takes.
    """

    per_unit: int = 0
    scratch: int = 0
    scratch_per_unit: int = 0
    per_task: int = 0
    work: int = 0
    effort: int = 0

    @classmethod
    def together(cls, needs: Iterable["Needs"]) -> "Needs":
        """Those of several works in one pass."""
        return cls(*map(sum, zip(*needs, strict=True)))


class PassPlanner:
    """Plans for each kind of executor. What cannot fit is refused here."""

    def __init__(
        self, sources: Collection[Source], needs: Needs, arrangement: Arrangement, held: int
    ) -> None:
        self.sources, self.needs, self.arrangement = sources, needs, arrangement
        self.unit_bytes, self.held = needs.per_unit, held + needs.work + arrangement.nbytes
        self.neurons = sum(source.units for source in sources)
        self.rows = arrangement.rows.size + arrangement.gathered_rows
        self._require(self._worker_bytes(1), "use fewer layers, classes or reducers")
        self.free, width = budget.budget() - self.held, TILE
        while self._worker_bytes(width) > self.free or (
            width > 1 and width * self.unit_bytes > _LARGEST_RESULT
        ):
            width //= 2
        self.width, self.workers = width, min(cores(), self.free // self._worker_bytes(width))

    def for_own_threads(self) -> PassPlan:
        """For a pool of `workers` threads, whose results wait in a queue twice as long."""
        spare = (self.free // self.workers - self._worker_bytes(self.width)) // 3
        blocks = self._blocks(self.width, spare // max(self.unit_bytes, 1), 2 * self.workers)
        return PassPlan(self.width, blocks, 2 * self.workers)

    def for_threads(self) -> PassPlan:
        """For a pool whose size is not public, so that every task handed over may be running."""
        own = self.for_own_threads()
        return PassPlan(own.width, own.blocks_per_task, self.workers + (self.workers == cores()))

    def for_processes(self, packed_bytes: int, *, local: bool) -> PassPlan:
        """For tasks that are pickled. Workers that are `local` share the budget with this one."""
        whole, per_unit = map(max, zip(*map(_pickled_source, self.sources), strict=True))
        row_results = self.needs.per_task
        fixed = (
            _SENT_COPIES * (packed_bytes + self.needs.work + whole) + _RECEIVED_COPIES * row_results
        )
        per_unit = _SENT_COPIES * per_unit + _RECEIVED_COPIES * self.unit_bytes + 1
        # The packed arrangement itself, and the caller's sum of the results per row.
        shared = packed_bytes + row_results
        self._require(shared + fixed + per_unit, "pass no `executor`, or read from a store")
        free, width = self.free - shared, self.width
        # Leave room for a second task, so that one is sent while another is worked on.
        while width > 1 and width * per_unit > (free - fixed) / 2:
            width //= 2
        most = self.for_threads().window if local else _CLUSTER_TASKS
        fixed += (
            self._worker_bytes(width) + self.arrangement.nbytes + self.needs.work if local else 0
        )
        # Many small tasks keep a cluster busy, but each pays the fixed part again.
        tasks = max(1, min(most, free // (fixed + width * per_unit)))
        blocks = self._blocks(width, (free // tasks - fixed) // per_unit, tasks)
        return PassPlan(width, blocks, tasks)

    def _blocks(self, width: int, room: int, tasks: int) -> int:
        """The blocks per task: `room` units at most, and few enough to make so many `tasks`."""
        brief = _VALUES_PER_TASK // max(int(self.arrangement.counts.sum()), self.needs.effort, 1)
        units = min(room, brief, _RESULT_BYTES // max(self.unit_bytes, 1))
        shared_out = math.ceil(self.neurons / width / tasks)
        return max(1, min(units // width, shared_out, _BLOCKS_PER_TASK))

    def _worker_bytes(self, width: int) -> int:
        itemsize = max(source.itemsize for source in self.sources)
        reading = max(source.buffer_bytes for source in self.sources)
        largest_class = int(self.arrangement.counts.max())
        block = width * (self.rows * itemsize + largest_class + 4 * self.unit_bytes)
        scratch = self.needs.scratch + width * self.needs.scratch_per_unit
        return block + reading + scratch + largest_class * itemsize

    def _require(self, more: int, mend: str) -> None:
        work = f"Reducing {self.rows:,} samples of {self.neurons:,} neurons"
        if self.arrangement.classes > 1:
            work += f" in {self.arrangement.classes:,} classes"
        budget.require(self.held + more, work, mend)


def _pickled_source(source: Source) -> tuple[int, int]:
    """The bytes that a source adds to any task, and those per unit: its values, if in memory."""
    try:
        none, one = (_pickled_bytes(source.of_units(slice(0, units))) for units in (0, 1))
    except (pickle.PicklingError, AttributeError, TypeError):
        # A lazy array that holds functions. Dask can pickle those; other executors will say so.
        return 0, 0
    return none, max(one - none, 0)


def _pickled_bytes(value: object) -> int:
    buffers: list[pickle.PickleBuffer] = []  # counted where they lie, without a copy
    rest = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return len(rest) + sum(each.raw().nbytes for each in buffers)
