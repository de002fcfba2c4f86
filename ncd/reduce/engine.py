"""Runs reducers over a recording, a block of units at a time, within the memory budget."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncd.core import budget
from ncd.core.errors import NcdError
from ncd.core.threads import cores, one_blas_thread
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Statistics
from ncd.reduce.job import Job
from ncd.reduce.task import NotFinite, Task
from ncd.store.activations import Activations
from ncd.store.sources import TILE, Source

Scale = tuple[np.ndarray, np.ndarray]

# A task's result is handled while it is still in the processor's cache.
_RESULT_BYTES = 16_000_000
# Whoever takes a result may copy it a few times, outside this plan.
_LARGEST_RESULT = 64_000_000
_BLOCKS_PER_TASK = 8
# About a third of a second's work, so that Ctrl-C is answered soon.
_VALUES_PER_TASK = 250_000_000


@dataclass(frozen=True)
class UnitStatistics:
    """The statistics of a run of units of one layer, as `Task.run` gives them."""

    layer: str
    units: slice
    statistics: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Plan:
    width: int
    workers: int
    blocks_per_task: int


class Reduction:
    """Reducers, planned over some layers of a recording. What cannot fit is refused here."""

    def __init__(
        self,
        acts: Activations,
        layers: Sequence[str],
        job: Job,
        arrangement: Arrangement,
        *,
        keeps_results: bool = False,
    ) -> None:
        self.acts, self.job, self.arrangement = acts, job, arrangement
        self.sources = {layer: acts.source(layer) for layer in layers}
        self.neurons = sum(source.units for source in self.sources.values())
        self.itemsize = max(source.itemsize for source in self.sources.values())
        self.outputs: Statistics = job.probe(arrangement.classes, self.itemsize)
        unit_bytes = arrangement.parts * sum(array.nbytes for _, array in self.outputs.values())
        self.plan = self._plan(unit_bytes, unit_bytes * self.neurons if keeps_results else 0)

    def _plan(self, unit_bytes: int, kept: int) -> _Plan:
        arrangement = self.arrangement
        rows, itemsize = arrangement.rows.size + arrangement.gathered_rows, self.itemsize
        largest_class = int(arrangement.counts.max())
        held = kept + arrangement.nbytes + self.acts.nbytes
        reading = max(source.buffer_bytes for source in self.sources.values())

        def worker_bytes(width: int) -> int:
            block = width * (rows * itemsize + largest_class + 4 * unit_bytes)
            return block + reading + self.job.row_bytes * rows + largest_class * itemsize

        budget.require(
            held + worker_bytes(1),
            f"Reducing {rows:,} samples of {self.neurons:,} neurons in "
            f"{arrangement.classes:,} classes",
            "use fewer layers, classes or reducers",
        )
        free = budget.budget() - held
        width = TILE
        while worker_bytes(width) > free or (width > 1 and width * unit_bytes > _LARGEST_RESULT):
            width //= 2
        workers = min(cores(), free // worker_bytes(width))
        # Results wait in a queue twice as long as there are workers.
        spare = (free // workers - worker_bytes(width)) // 3
        blocks = min(spare, _RESULT_BYTES) // max(width * unit_bytes, 1)
        shared_out = math.ceil(self.neurons / width / workers / 2)
        brief = _VALUES_PER_TASK // (width * max(int(arrangement.counts.sum()), 1))
        return _Plan(width, workers, max(1, min(blocks, shared_out, brief, _BLOCKS_PER_TASK)))

    def run(
        self, executor: Executor | None, scales: Mapping[str, Scale] | None = None
    ) -> Iterator[UnitStatistics]:
        """Yield the results in the order of the neurons. `scales` fixes each layer's scale."""
        if executor is not None and not hasattr(executor, "submit"):
            raise NcdError(
                f"`executor` must be one such as ThreadPoolExecutor(4), not {executor!r}."
            )
        with one_blas_thread(), ExitStack() as stack:
            if executor is None:
                executor = stack.enter_context(ThreadPoolExecutor(self.plan.workers, "ncd-reduce"))
                window = 2 * self.plan.workers
            else:
                window = self._window(executor)
            pending: deque[tuple[str, slice, Future[Any]]] = deque()
            stack.callback(lambda: [future.cancel() for _, _, future in pending])
            for layer, source in self.sources.items():
                for blocks in self._runs(source):
                    units = slice(blocks[0][0], blocks[-1][1])
                    scale = scales and (scales[layer][0][units], scales[layer][1][units])
                    task = Task(
                        source.of_units(units),
                        [(start - units.start, stop - units.start) for start, stop in blocks],
                        self.arrangement,
                        self.job,
                        scale or None,
                    )
                    if len(pending) == window:
                        yield self._finish(*pending.popleft())
                    pending.append((layer, units, executor.submit(task.run)))
            while pending:
                yield self._finish(*pending.popleft())

    def _window(self, executor: Executor) -> int:
        """How many tasks to hand over at once."""
        if type(executor).__module__.startswith("concurrent.futures"):
            # Workers on this machine share the budget; a pool's size is not public.
            return self.plan.workers + (self.plan.workers == cores())
        return 256

    def _runs(self, source: Source) -> Iterator[list[tuple[int, int]]]:
        blocks = [
            (start, min(start + self.plan.width, tile + source.tile, source.units))
            for tile in range(0, source.units, source.tile)
            for start in range(tile, min(tile + source.tile, source.units), self.plan.width)
        ]
        for first in range(0, len(blocks), self.plan.blocks_per_task):
            yield blocks[first : first + self.plan.blocks_per_task]

    def _finish(self, layer: str, units: slice, future: Future[Any]) -> UnitStatistics:
        result = future.result()
        if isinstance(result, NotFinite):
            raise NcdError(
                f"Layer {layer!r} is {result.value} at {self.acts.describe_row(result.row)}, unit "
                f"{units.start + result.unit}. Activations must be finite, and below 1e150. Mend "
                "the input or the model, or leave such samples out with `select`."
            )
        return UnitStatistics(layer, units, result)
