"""`Job` and `Reduction`: the reducers of one pass, and running them on each subset of a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ncd.core import plugins
from ncd.core.errors import NcdError
from ncd.core.specs import describe
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import CLASS_DIMS, Block, Reducer, Statistics, read_only
from ncd.reduce.plan import Needs
from ncd.reduce.reducers import MaxScale, QuantileScale, scale_between
from ncd.reduce.resamples import Resamples
from ncd.reduce.task import Task, no_extent, on_own_extent
from ncd.store.sources import TILE


@dataclass(frozen=True)
class Job:
    """The reducers to run, and the reducer that sets the scale unless a task brings one."""

    reducers: tuple[Reducer, ...]
    scale: Reducer | None = None

    @classmethod
    def of(
        cls, reducers: Sequence[object], scale: object = None, extras: Sequence[object] = ()
    ) -> "Job":
        """Resolve names and drop repeats. Of `extras`, add those whose statistics are new."""
        resolved: list[Reducer] = []
        for index, each in enumerate(reducers):
            if each not in reducers[:index] and (reducer := _resolved(each)) not in resolved:
                resolved.append(reducer)
        taken = cls(tuple(resolved)).outputs(2).keys() if extras else {}
        resolved += [r for r in map(_resolved, extras) if not cls((r,)).outputs(2).keys() & taken]
        return cls(tuple(resolved), None if scale is None else _resolved(scale))

    @property
    def row_bytes(self) -> int:
        """The bytes per row that the reducers need beside the block."""
        return max(getattr(each, "row_bytes", 0) for each in (*self.reducers, self.scale))

    @property
    def classwise(self) -> bool:
        """Whether a class's statistics depend on that class alone."""
        return not self.scale and all(getattr(each, "classwise", False) for each in self.reducers)

    @property
    def quantile(self) -> float:
        """The level of the built-in quantile scale, or 0. Resamples find it beside a summary."""
        return self.scale.quantile if type(self.scale) is QuantileScale else 0

    @property
    def summaries(self) -> list[str | None]:
        """What the scale, if any, and each reducer read of a class; None for all of its rows."""
        # A scale is handed the extent of the values, which moments do not keep.
        known = [(MaxScale() if self.quantile else self.scale, ["ranks"])] * bool(self.scale)
        known += [(reducer, ["ranks", "moments"]) for reducer in self.reducers]
        return [
            own if (own := plugins.declared(each, "summary")) in kinds else None
            for each, kinds in known
        ]

    def outputs(self, classes: int, itemsize: int = 4) -> Statistics:
        """Learn the names, shapes and types of the statistics per unit, from one made-up unit."""
        rows = np.arange(2 * min(classes, 3))
        block = Block.of(rows[:, None].astype(f"f{itemsize}"), rows // 2, min(classes, 3))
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
                    classes if dim in CLASS_DIMS else size
                    for dim, size in zip(dims, array.shape, strict=True)
                ]
                outputs[name] = (tuple(dims), np.broadcast_to(np.zeros((), array.dtype), shape))
        return outputs

    def unit_bytes(self, classes: int, itemsize: int = 4) -> int:
        """The bytes of one unit's statistics."""
        return sum(array.nbytes for _, array in self.outputs(classes, itemsize).values())


@dataclass(frozen=True)
class Reduction:
    """The `Work` that gives each of a job's statistics as `(subset, unit, ...)`.

    The subsets are those of the arrangement, unless there are `resamples`.
    """

    job: Job
    resamples: Resamples | None = None

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        """See `Work`."""
        job, (subsets, classes) = self.job, (self.resamples or arrangement).counts.shape
        rows = arrangement.rows.size + arrangement.gathered_rows
        own = Needs(subsets * job.unit_bytes(classes, itemsize), scratch=job.row_bytes * rows)
        if not self.resamples:
            return own
        sorting = self.resamples.needs(arrangement.counts, quantiles=bool(job.quantile))
        return Needs.together([own, sorting])

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        """See `Work`."""
        subsets, classes = (self.resamples or task.arrangement).counts.shape
        scales: Sequence[Reducer | None] = [self.job.scale] * subsets
        if self.resamples and self.job.quantile:
            found = self.resamples.quantiles(block, self.job.quantile)
            scales = [partial(scale_between, *each) for each in found]
        for run, views in self._runs(block, task):
            for name, first, array in self._reduce(views, run, scales, classes):
                task.put(name, neurons, array, first, subsets)

    def _runs(self, block: Block, task: Task) -> Iterator[tuple[range, list[Block]]]:
        """Runs of subsets, with the block that the scale reads, if any, and then each reducer's."""
        from ncd.reduce.kernels.rows import scatter

        if self.resamples:
            block = replace(block, bounds=np.append(0, np.cumsum(task.arrangement.counts)))
            made = {kind: self.resamples.summary(kind, block) for kind in set(self.job.summaries)}
            yield range(len(self.resamples.counts)), [made[kind] for kind in self.job.summaries]
            return
        follows = all(plugins.declared(reducer, "follows_picks") for reducer in self.job.reducers)
        follows &= not self.job.scale
        for run, bounds, picks in task.arrangement.runs():
            flat, width = block.flat, block.units
            if picks is not None and not follows:
                targets, spare = np.arange(picks.size, dtype=np.int32), task.spare
                scatter(flat, width, width, picks, 0, targets, spare, no_extent(spare.dtype))
                spare[picks.size * width :][:TILE] = 0
                flat = read_only(spare)
            view = replace(block, flat=flat, bounds=bounds, picks=picks if follows else None)
            yield run, [view] * (len(self.job.reducers) + bool(self.job.scale))

    def _reduce(
        self, views: list[Block], run: range, scales: Sequence[Reducer | None], classes: int
    ) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each statistic's name, the first subset that it is of, and its values."""
        one_by_one, first = [], len(views) - len(self.job.reducers)
        for reducer, view in zip(self.job.reducers, views[first:], strict=True):
            if len(run) == 1 or self.job.scale or not getattr(reducer, "classwise", False):
                one_by_one.append((reducer, view))
                continue
            for name, (_, array) in reducer(view).items():
                split = array.reshape(view.units, len(run), classes, *array.shape[2:])
                yield name, run.start, split.swapaxes(0, 1)
        for index, subset in enumerate(run if one_by_one or self.job.scale else ()):
            own, edges = (index * classes, (index + 1) * classes), {}
            statistics: Statistics = {}
            if scale := scales[subset]:
                scaled = views[0].of_classes(*own)
                whole = len(scales) == 1 and not self.resamples
                statistics = dict(scale(scaled if whole else on_own_extent(scaled)))
                edges = {edge: np.array(statistics[edge][1], float) for edge in ("low", "high")}
                if not ((span := edges["high"] - edges["low"]) >= 0).all() or np.isinf(span).any():
                    raise NcdError("A scale must give finite values, with `low` not above `high`.")
            for reducer, view in one_by_one:
                statistics |= reducer(replace(view.of_classes(*own), **edges))
            yield from ((name, subset, array[None]) for name, (_, array) in statistics.items())


def _resolved(reducer: object) -> Reducer:
    found: Reducer = plugins.resolve("reducers", reducer)
    if not callable(found):
        raise NcdError(f"A reducer or a scale is a name or a callable, not {reducer!r}.")
    return found
