"""Runs reducers over a recording, a block of units at a time, within the memory budget."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ncd.core.errors import NcdError
from ncd.core.threads import one_blas_thread
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Statistics
from ncd.reduce.job import Job
from ncd.reduce.plan import Plan, Planner
from ncd.reduce.task import NotFinite, run_task
from ncd.store.activations import Activations

Scale = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class UnitStatistics:
    """The statistics of a run of units of one layer, as `Task.run` gives them."""

    layer: str
    units: slice
    statistics: dict[str, np.ndarray]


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
        itemsize = max(source.itemsize for source in self.sources.values())
        self.outputs: Statistics = job.probe(arrangement.classes, itemsize)
        unit_bytes = arrangement.parts * sum(array.nbytes for _, array in self.outputs.values())
        held = acts.nbytes + (unit_bytes * self.neurons if keeps_results else 0)
        self.planner = Planner(self.sources.values(), job, arrangement, unit_bytes, held)

    def run(
        self, executor: Executor | None, scales: Mapping[str, Scale] | None = None
    ) -> Iterator[UnitStatistics]:
        """Yield the results in the order of the neurons. `scales` fixes each layer's scale."""
        if executor is not None and not hasattr(executor, "submit"):
            raise NcdError(
                f"`executor` must be one such as ThreadPoolExecutor(4), not {executor!r}."
            )
        plan, arrangement = self._plan(executor)
        with one_blas_thread(), ExitStack() as stack:
            if executor is None:
                pool = ThreadPoolExecutor(self.planner.workers, "ncd-reduce")
                executor = stack.enter_context(pool)
            pending: deque[tuple[str, slice, Future[Any]]] = deque()
            stack.callback(lambda: [future.cancel() for _, _, future in pending])
            for layer, source in self.sources.items():
                for blocks in plan.tasks(source):
                    units = slice(blocks[0][0], blocks[-1][1])
                    scale = scales and (scales[layer][0][units], scales[layer][1][units])
                    task = partial(
                        run_task,
                        source=source.of_units(units),
                        blocks=[(a - units.start, b - units.start) for a, b in blocks],
                        job=self.job,
                        scale=scale or None,
                    )
                    if len(pending) == plan.window:
                        yield self._finish(*pending.popleft())
                    pending.append((layer, units, executor.submit(task, arrangement)))
            while pending:
                yield self._finish(*pending.popleft())

    def _plan(self, executor: Executor | None) -> tuple[Plan, Any]:
        """The plan for an executor, and the arrangement as its tasks carry it."""
        if executor is None:
            return self.planner.for_own_threads(), self.arrangement
        if isinstance(executor, ThreadPoolExecutor):
            return self.planner.for_threads(), self.arrangement
        packed, local = self.arrangement.packed(), isinstance(executor, ProcessPoolExecutor)
        plan = self.planner.for_processes(packed.nbytes, local=local)
        # Dask's scheduler logs a thousand finished tasks per worker, so it gets the arrangement
        # once, as a task's result: unlike scattered data, that outlives a worker. Its executor
        # has no public way to do so.
        if type(executor).__name__ == "ClientExecutor" and hasattr(executor, "_client"):
            return plan, executor._client.submit(copy, packed, pure=False)
        return plan, packed

    def _finish(self, layer: str, units: slice, future: Future[Any]) -> UnitStatistics:
        result = future.result()
        if isinstance(result, NotFinite):
            raise NcdError(
                f"Layer {layer!r} is {result.value} at {self.acts.describe_row(result.row)}, unit "
                f"{units.start + result.unit}. Activations must be finite, and below 1e150. Mend "
                "the input or the model, or leave such samples out with `select`."
            )
        return UnitStatistics(layer, units, result)
