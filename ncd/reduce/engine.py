"""Runs some work over a recording, a block of units at a time, within the memory budget."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ncd.core.errors import NcdError
from ncd.core.threads import one_blas_thread, thread_pool
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.plan import Needs, Plan, Planner
from ncd.reduce.task import NotFinite, Work, run_task
from ncd.store.activations import Activations

Scale = tuple[np.ndarray, np.ndarray]


class Result(NamedTuple):
    """What the work gave for a run of units of one layer."""

    layer: str
    units: slice
    statistics: Any


class BlockPass:
    """Some work, planned over some layers of a recording. What cannot fit is refused here."""

    def __init__(
        self,
        acts: Activations,
        layers: Sequence[str],
        work: Work,
        arrangement: Arrangement,
        needs: Needs,
    ) -> None:
        self.acts, self.work, self.arrangement = acts, work, arrangement
        self.sources = {layer: acts.source(layer) for layer in layers}
        self.neurons = sum(source.units for source in self.sources.values())
        needs = needs._replace(held=needs.held + acts.nbytes)
        self.planner = Planner(self.sources.values(), needs, arrangement)

    def run(
        self, executor: Executor | None, scales: Mapping[str, Scale] | None = None
    ) -> Iterator[Result]:
        """Yield the results in the order of the neurons. `scales` fixes each layer's scale."""
        if executor is not None and not hasattr(executor, "submit"):
            raise NcdError(
                f"`executor` must be one such as ThreadPoolExecutor(4), not {executor!r}."
            )
        plan, shared = self._plan(executor)
        with one_blas_thread(), ExitStack() as stack:
            if executor is None:
                executor = stack.enter_context(thread_pool(self.planner.workers, "ncd-reduce"))
            pending: deque[tuple[str, slice, Future[Any]]] = deque()
            stack.callback(lambda: [future.cancel() for _, _, future in pending])
            for layer, source in self.sources.items():
                for blocks in plan.tasks(source):
                    units = slice(blocks[0][0], blocks[-1][1])
                    scale = scales and (scales[layer][0][units], scales[layer][1][units])
                    task = partial(
                        run_task,
                        layer=layer,
                        units=units,
                        source=source.of_units(units),
                        spans=[(a - units.start, b - units.start) for a, b in blocks],
                        scale=scale or None,
                    )
                    if len(pending) == plan.window:
                        yield self._finish(*pending.popleft())
                    pending.append((layer, units, executor.submit(task, *shared)))
            while pending:
                yield self._finish(*pending.popleft())

    def _plan(self, executor: Executor | None) -> tuple[Plan, Sequence[Any]]:
        """The plan for an executor, and the arrangement and the work as its tasks carry them."""
        if executor is None:
            return self.planner.for_own_threads(), (self.arrangement, self.work)
        if isinstance(executor, ThreadPoolExecutor):
            return self.planner.for_threads(), (self.arrangement, self.work)
        packed, local = self.arrangement.packed(), isinstance(executor, ProcessPoolExecutor)
        plan = self.planner.for_processes(packed.nbytes, local=local)
        # Dask's scheduler logs a thousand finished tasks per worker, so it gets each of these
        # once, as a task's result: unlike scattered data, that outlives a worker. Its executor
        # has no public way to do so.
        if type(executor).__name__ == "ClientExecutor" and hasattr(executor, "_client"):
            return plan, [executor._client.submit(copy, x, pure=False) for x in (packed, self.work)]
        return plan, (packed, self.work)

    def _finish(self, layer: str, units: slice, future: Future[Any]) -> Result:
        result = future.result()
        if isinstance(result, NotFinite):
            row, unit, value = result.args
            raise NcdError(
                f"Layer {layer!r} is {value} at {self.acts.describe_row(row)}, unit "
                f"{units.start + unit}. Activations must be finite, and below 1e150. Mend "
                "the input or the model, or leave such samples out with `select`."
            )
        return Result(layer, units, result)
