"""Runs some work over a recording, a block of units at a time, within the memory budget."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from ncd.core.errors import NcdError
from ncd.core.threads import one_blas_thread, thread_pool
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.plan import Needs, PassPlan, PassPlanner
from ncd.reduce.task import NotFinite, Results, Work, run_task
from ncd.store.activations import Activations


class Result(NamedTuple):
    """What the works gave for a run of `neurons`, which count through all layers, in one layer."""

    layer: int
    neurons: slice
    statistics: Results


def neuron_runs(acts: Activations) -> dict[str, slice]:
    """For each layer, its run among the neurons of all layers."""
    ends = np.cumsum([acts.source(layer).units for layer in acts.layers]).tolist()
    return dict(zip(acts.layers, map(slice, [0, *ends], ends), strict=False))


def neuron_count(acts: Activations) -> int:
    """How many neurons all layers have."""
    return sum(acts.source(layer).units for layer in acts.layers)


def itemsize_of(acts: Activations) -> int:
    """The bytes of a value in the blocks of the most precise layer."""
    return max(acts.source(layer).itemsize for layer in acts.layers)


class BlockPass:
    """Some works, planned over a recording's layers, or some. What cannot fit is refused here.

    `held` counts the bytes that the caller holds meanwhile.
    """

    def __init__(
        self,
        acts: Activations,
        arrangement: Arrangement,
        works: Sequence[Work],
        held: int = 0,
        layers: Sequence[str] | None = None,
    ) -> None:
        self.acts, self.works, self.arrangement = acts, works, arrangement
        self.sources = {layer: acts.source(layer) for layer in layers or acts.layers}
        needs = Needs.together(work.needs(arrangement, itemsize_of(acts)) for work in works)
        self.planner = PassPlanner(self.sources.values(), needs, arrangement, held + acts.nbytes)

    def run(
        self,
        executor: Executor | None,
        scale: np.ndarray | None = None,
        wanted: np.ndarray | None = None,
    ) -> Iterator[Result]:
        """Yield the results in the order of the neurons.

        `scale` fixes every neuron's `low` and `high`. A task with no `wanted` neuron is skipped.
        """
        if executor is not None and not hasattr(executor, "submit"):
            raise NcdError(
                f"`executor` must be one such as ThreadPoolExecutor(4), not {executor!r}."
            )
        plan, shared = self._plan(executor)
        with one_blas_thread(), ExitStack() as stack:
            if executor is None:
                executor = stack.enter_context(thread_pool(self.planner.workers, "ncd-reduce"))
            pending: deque[tuple[int, slice, slice, Future[Results | NotFinite]]] = deque()
            stack.callback(lambda: [future.cancel() for *_, future in pending])
            for layer, (name, run) in enumerate(neuron_runs(self.acts).items()):
                for blocks in plan.tasks(self.sources[name]) if name in self.sources else ():
                    units = slice(blocks[0][0], blocks[-1][1])
                    neurons = slice(run.start + units.start, run.start + units.stop)
                    if wanted is not None and not wanted[neurons].any():
                        continue
                    task = partial(
                        run_task,
                        layer=layer,
                        neurons=neurons,
                        source=self.sources[name].of_units(units),
                        spans=[(a - units.start, b - units.start) for a, b in blocks],
                        scale=None if scale is None else scale[:, neurons].astype(float),
                    )
                    if len(pending) == plan.window:
                        yield self._finish(*pending.popleft())
                    pending.append((layer, units, neurons, executor.submit(task, *shared)))
            while pending:
                yield self._finish(*pending.popleft())

    def _plan(self, executor: Executor | None) -> tuple[PassPlan, Sequence[object]]:
        """The plan for an executor, and the arrangement and the works as its tasks carry them."""
        if executor is None:
            return self.planner.for_own_threads(), (self.arrangement, self.works)
        if isinstance(executor, ThreadPoolExecutor):
            return self.planner.for_threads(), (self.arrangement, self.works)
        packed, local = self.arrangement.packed(), isinstance(executor, ProcessPoolExecutor)
        plan = self.planner.for_processes(packed.nbytes, local=local)
        # Dask's scheduler logs a thousand finished tasks per worker, so it gets each of these
        # once, as a task's result: unlike scattered data, that outlives a worker. Its executor
        # has no public way to do so.
        if type(executor).__name__ == "ClientExecutor" and hasattr(executor, "_client"):
            return plan, [
                executor._client.submit(copy, x, pure=False) for x in (packed, self.works)
            ]
        return plan, (packed, self.works)

    def _finish(
        self, layer: int, units: slice, neurons: slice, future: Future[Results | NotFinite]
    ) -> Result:
        result = future.result()
        if isinstance(result, NotFinite):
            row, unit, value = result.args
            raise NcdError(
                f"Layer {self.acts.layers[layer]!r} is {value} at {self.acts.describe_row(row)}, "
                f"unit {units.start + unit}. Activations must be finite, and below 1e150. Mend "
                "the input or the model, or leave such samples out with `select`."
            )
        return Result(layer, neurons, result)
