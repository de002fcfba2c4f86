"""`Reduction`: runs a job's reducers over a recording."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ncd.core.errors import NcdError
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import PER_ROW, Block, Statistics
from ncd.reduce.engine import BlockPass
from ncd.reduce.job import Job
from ncd.reduce.plan import Needs
from ncd.reduce.resamples import Resamples
from ncd.reduce.task import Task, on_own_extent, read_only
from ncd.store.activations import Activations
from ncd.store.sources import TILE


class Reduction(BlockPass):
    """A pass whose results have each statistic as `(part, unit, ...)`, or as `(row,)`."""

    def __init__(
        self,
        acts: Activations,
        layers: Sequence[str],
        job: Job,
        arrangement: Arrangement,
        *,
        keeps_results: bool = False,
    ) -> None:
        sources = [acts.source(layer) for layer in layers]
        self.outputs = job.probe(arrangement.classes, max(each.itemsize for each in sources))
        unit_bytes = arrangement.parts * sum(array.nbytes for _, array in self.outputs.values())
        rows = arrangement.rows.size + arrangement.gathered_rows
        needs = Needs(
            per_unit=unit_bytes,
            scratch=job.row_bytes * rows,
            per_task=job.result_row_bytes(arrangement.classes) * rows,
            held=unit_bytes * sum(each.units for each in sources) * keeps_results,
        )
        resamples = Resamples.of(arrangement) if job.by_rank else None
        needs = resamples.added_to(needs) if resamples else needs
        super().__init__(acts, layers, _Reducing(job, resamples), arrangement, needs)


@dataclass(frozen=True)
class _Reducing:
    job: Job
    resamples: Resamples | None

    def __call__(self, task: Task) -> dict[str, np.ndarray]:
        arrangement = task.arrangement
        spare = task.buffer(arrangement.gathered_rows)
        results: dict[str, np.ndarray] = {}
        for units, block in task.blocks():
            for parts, own in _runs(block, arrangement, spare, self.resamples):
                for name, first, array in self._reduce(own, parts, arrangement):
                    if first is None:
                        if (total := results.setdefault(name, array)) is not array:
                            total += array
                        del array  # before the next block makes another
                        continue
                    if name not in results:
                        shape = (arrangement.parts, *array.shape[2:], task.source.units)
                        # Units vary fastest in memory, as they do in the kernels' outputs.
                        results[name] = np.moveaxis(np.empty(shape, array.dtype), -1, 1)
                    results[name][first : first + len(array), units] = array
        return results

    def _reduce(
        self, block: Block, parts: range, arrangement: Arrangement
    ) -> Iterator[tuple[str, int | None, np.ndarray]]:
        """Each statistic's name, the first part that it is of, and its values."""
        classes, one_by_one = arrangement.classes, []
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
                own = own if arrangement.parts == 1 else on_own_extent(own)
                statistics = dict(self.job.scale(own))
                low, high = (np.array(statistics[edge][1], float) for edge in ("low", "high"))
                if not (high - low >= 0).all() or np.isinf(high - low).any():
                    raise NcdError("A scale must give finite values, with `low` not above `high`.")
                own = replace(own, low=low, high=high)
            for reducer in one_by_one:
                statistics |= reducer(own)
            for name, (dims, array) in statistics.items():
                yield (name, None, array) if dims == PER_ROW else (name, part, array[None])


def _runs(
    block: Block, arrangement: Arrangement, spare: np.ndarray, resamples: Resamples | None
) -> Iterator[tuple[range, Block]]:
    """Runs of parts, each with a block that has its rows by part and class."""
    from ncd.reduce.kernels.rows import scatter

    ranked = resamples.blocks(block) if resamples else {}
    for parts, bounds, picks in arrangement.runs():
        if parts.start in ranked and len(parts) == 1:
            yield parts, ranked[parts.start]
            continue
        flat = block.flat
        if picks is not None:
            targets = np.arange(picks.size, dtype=np.int32)
            scatter(flat, block.units, block.units, picks, 0, targets, spare)
            spare[picks.size * block.units :][:TILE] = 0
            flat = read_only(spare)
        yield parts, replace(block, flat=flat, bounds=bounds)
