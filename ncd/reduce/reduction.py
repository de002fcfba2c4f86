"""`Reduction`: runs a job's reducers over a recording."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ncd.core.errors import NcdError
from ncd.core.plugins import declared
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import PER_ROW, Block, Statistics
from ncd.reduce.engine import BlockPass
from ncd.reduce.job import Job
from ncd.reduce.plan import Needs
from ncd.reduce.reducers import scale_between
from ncd.reduce.resamples import Resamples
from ncd.reduce.task import Task, no_extent, on_own_extent, read_only
from ncd.store.activations import Activations
from ncd.store.sources import TILE


class Reduction(BlockPass):
    """A pass whose results have each statistic as `(part, unit, ...)`, or as `(row,)`.

    The parts are those of `resamples`, if there are any. `held` counts bytes that the caller holds.
    """

    def __init__(
        self,
        acts: Activations,
        layers: Sequence[str],
        job: Job,
        arrangement: Arrangement,
        *,
        resamples: Resamples | None = None,
        keeps_results: bool = False,
        held: int = 0,
    ) -> None:
        sources = [acts.source(layer) for layer in layers]
        self.counts = (resamples or arrangement).counts
        self.outputs = job.probe(self.counts.shape[1], max(each.itemsize for each in sources))
        unit_bytes = len(self.counts) * sum(array.nbytes for _, array in self.outputs.values())
        rows = arrangement.rows.size + arrangement.gathered_rows
        needs = Needs(
            per_unit=unit_bytes,
            scratch=job.row_bytes * rows,
            per_task=job.result_row_bytes(arrangement.classes) * rows,
            held=held + unit_bytes * sum(each.units for each in sources) * keeps_results,
        )
        if resamples:
            needs = resamples.added_to(needs, arrangement, quantiles=bool(job.quantile))
        super().__init__(acts, layers, _Reducing(job, resamples), arrangement, needs)


def _room_like(array: np.ndarray, parts: int, units: int) -> np.ndarray:
    """Units vary fastest in memory, as the kernels have them, unless each has a whole table."""
    if array.ndim > 3 and array.flags.c_contiguous:
        return np.empty((parts, units, *array.shape[2:]), array.dtype)
    return np.moveaxis(np.empty((parts, *array.shape[2:], units), array.dtype), -1, 1)


# The block that the scale reads, if there is one, and then each reducer's.
_Views = list[Block]


@dataclass(frozen=True)
class _Reducing:
    job: Job
    resamples: Resamples | None

    def __call__(self, task: Task) -> dict[str, np.ndarray]:
        parts, classes = (self.resamples or task.arrangement).counts.shape
        spare = task.buffer(task.arrangement.gathered_rows)
        results: dict[str, np.ndarray] = {}
        for units, block in task.blocks():
            scales = self._scales(block, parts)
            for run, views in self._runs(block, task.arrangement, spare):
                for name, first, array in self._reduce(views, run, scales, classes):
                    if first is None:
                        if (total := results.setdefault(name, array)) is not array:
                            total += array
                        del array  # before the next block makes another
                        continue
                    if name not in results:
                        results[name] = _room_like(array, parts, task.source.units)
                    results[name][first : first + len(array), units] = array
        return results

    def _scales(self, block: Block, parts: int) -> list[Any]:
        """What gives each part's scale from its view."""
        if self.resamples and self.job.quantile:
            found = self.resamples.quantiles(block, self.job.quantile)
            return [partial(scale_between, *each) for each in found]
        return [self.job.scale] * parts

    def _runs(
        self, block: Block, arrangement: Arrangement, spare: np.ndarray
    ) -> Iterator[tuple[range, _Views]]:
        """Runs of parts, each with its rows by part and class."""
        from ncd.reduce.kernels.rows import scatter

        if self.resamples:
            block = replace(block, bounds=np.append(0, np.cumsum(arrangement.counts)))
            kinds = self.job.summaries
            made = {kind: self.resamples.summary(str(kind), block) for kind in set(kinds)}
            yield range(len(self.resamples.counts)), [made[kind] for kind in kinds]
            return
        follows = not self.job.scale and all(
            declared(reducer, "follows_picks") for reducer in self.job.reducers
        )
        for parts, bounds, picks in arrangement.runs():
            flat = block.flat
            if picks is not None and not follows:
                targets = np.arange(picks.size, dtype=np.int32)
                scatter(
                    flat, block.units, block.units, picks, 0, targets, spare, no_extent(spare.dtype)
                )
                spare[picks.size * block.units :][:TILE] = 0
                flat = read_only(spare)
            view = replace(block, flat=flat, bounds=bounds, picks=picks if follows else None)
            yield parts, [view] * (len(self.job.reducers) + bool(self.job.scale))

    def _reduce(
        self, views: _Views, run: range, scales: list[Any], classes: int
    ) -> Iterator[tuple[str, int | None, np.ndarray]]:
        """Each statistic's name, the first part that it is of, and its values."""
        one_by_one, first = [], len(views) - len(self.job.reducers)
        for reducer, view in zip(self.job.reducers, views[first:], strict=True):
            if len(run) == 1 or self.job.scale or not getattr(reducer, "classwise", False):
                one_by_one.append((reducer, view))
                continue
            for name, (_, array) in reducer(view).items():
                split = array.reshape(view.units, len(run), classes, *array.shape[2:])
                yield name, run.start, split.swapaxes(0, 1)
        for index, part in enumerate(run if one_by_one or self.job.scale else ()):
            own, edges = (index * classes, (index + 1) * classes), {}
            statistics: Statistics = {}
            if self.job.scale:
                scaled = views[0].of_classes(*own)
                whole = len(scales) == 1 and not self.resamples
                statistics = dict(scales[part](scaled if whole else on_own_extent(scaled)))
                edges = {edge: np.array(statistics[edge][1], float) for edge in ("low", "high")}
                if not ((span := edges["high"] - edges["low"]) >= 0).all() or np.isinf(span).any():
                    raise NcdError("A scale must give finite values, with `low` not above `high`.")
            for reducer, view in one_by_one:
                statistics |= reducer(replace(view.of_classes(*own), **edges))
            for name, (dims, array) in statistics.items():
                yield (name, None, array) if dims == PER_ROW else (name, part, array[None])
