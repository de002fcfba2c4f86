"""`Job`: the reducers of one pass, and the statistics that they will give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncd.core import plugins
from ncd.core.errors import NcdError
from ncd.core.specs import describe
from ncd.reduce.block import CLASS_DIMS, PER_ROW, Block, Reducer, Statistics
from ncd.reduce.reducers import MaxScale, QuantileScale


@dataclass(frozen=True)
class Job:
    """The reducers to run, and the reducer that sets the scale unless a task brings one."""

    reducers: tuple[Reducer, ...]
    scale: Reducer | None = None

    @classmethod
    def of(cls, reducers: Sequence[Any], scale: Any = None, extras: Sequence[Any] = ()) -> "Job":
        """Resolve names and drop repeats. Of `extras`, add those whose statistics are new."""
        resolved: list[Reducer] = []
        for index, each in enumerate(reducers):
            if each not in reducers[:index] and (reducer := _resolved(each)) not in resolved:
                resolved.append(reducer)
        taken = cls(tuple(resolved)).probe(2).keys() if extras else {}
        resolved += [r for r in map(_resolved, extras) if not cls((r,)).probe(2).keys() & taken]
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

    def probe(self, classes: int, itemsize: int = 4) -> Statistics:
        """Learn the names, shapes and types of the statistics per unit, from one made-up unit."""
        block = _made_up(classes, itemsize)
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
                if dims == PER_ROW:
                    continue
                if tuple(dims[:1]) != ("unit",) or len(dims) != np.ndim(array):
                    raise NcdError(f"{name!r} must name each dimension, the first being 'unit'.")
                shape = [
                    classes if dim in CLASS_DIMS else size
                    for dim, size in zip(dims, array.shape, strict=True)
                ]
                outputs[name] = (tuple(dims), np.broadcast_to(np.zeros((), array.dtype), shape))
        return outputs

    def result_row_bytes(self, classes: int) -> int:
        """The bytes per row of the statistics that have a value for each row."""
        block = _made_up(classes, 4)
        results = [each for reducer in self.reducers for each in reducer(block).values()]
        return sum(array.nbytes for dims, array in results if dims == PER_ROW) // len(block.values)


def _made_up(classes: int, itemsize: int) -> Block:
    tried = min(classes, 3)
    values = np.arange(2 * tried, dtype=f"f{itemsize}")[:, None]
    return Block.of(values, np.arange(2 * tried) // 2, tried)


def _resolved(reducer: Any) -> Reducer:
    found: Reducer = plugins.resolve("reducers", reducer)
    if not callable(found):
        raise NcdError(f"A reducer or a scale is a name or a callable, not {reducer!r}.")
    return found
