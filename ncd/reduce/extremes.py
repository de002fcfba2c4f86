"""Finds the few samples that are extreme for most neurons at once, such as a loud clip.

Suspects are the samples that are far louder than the rest of their class, which any pass over the
data can tell. Only if there are some does a second pass ask whether they distort the scale.
"""

from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ncd.reduce.arrangement import Arrangement
from ncd.reduce.block import Block
from ncd.reduce.engine import BlockPass, Result, neuron_runs
from ncd.reduce.plan import Needs
from ncd.reduce.task import Task
from ncd.store.activations import Activations

# At most this share of the samples is suspected, in one layer.
_MOST = 0.015
# How much louder a suspect is than any sample outside that share, and how far it lifts a maximum.
_MARGIN = 1.5
# With fewer raised neurons than this per suspect, they are single neurons' own outliers.
_FEWEST_NEURONS = 5
# A natural tail lifts fewer maxima than these shares of the neurons that one sample activates:
# for each of its samples, and for all of them together.
_LIFTED_SHARE, _LIFTED_TOGETHER = 0.05, 1 / 3
# Loudness is summed in whole steps, so that the width of the blocks cannot change it.
_MOST_STEPS = 2**20


@dataclass(frozen=True)
class _Loudness:
    """The `Work` that sums each row's absolute values, as shares of their units' largest."""

    steps: int

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        # The sums of a block, of its task and of the layer.
        return Needs(scratch=12 * arrangement.rows.size, per_task=4 * arrangement.rows.size)

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        from ncd.reduce.kernels.rows import loudness

        largest = np.maximum(block.high, -block.low)
        factors = self.steps / np.where(largest > 1e-30, largest, np.inf)
        sums = task.results.setdefault("loudness", np.zeros(block.bounds[-1], np.int32))
        loudness(block.values, factors.astype(block.flat.dtype), sums)


class _Distortion:
    """The `Work` that counts, for each suspect (class 1): its active units, those at twice their
    usual level among the others (class 0), and those whose maximum it lifts."""

    def needs(self, arrangement: Arrangement, itemsize: int) -> Needs:
        return Needs(scratch_per_unit=3 * itemsize * int(arrangement.counts[0, 1]))

    def __call__(self, block: Block, neurons: slice, task: Task) -> None:
        from ncd.reduce.kernels.rows import magnitudes

        others, suspects = np.split(block.values, task.arrangement.counts[0, :1])
        largest, total, nonzero = found = np.zeros((3, block.units))
        magnitudes(others, found)
        sizes, usual = np.abs(suspects) * (nonzero > 0), total / np.maximum(nonzero, 1)
        counts = np.array(
            [(sizes > each).sum(axis=1) for each in (0, 2 * usual, _MARGIN * largest)]
        )
        task.results["counts"] = task.results.get("counts", 0) + counts


class Screen:
    """Watches a pass over all samples, each of which is judged against the others of its cell.

    The pass needs its `arrangement` and its `work`.
    """

    def __init__(self, acts: Activations, cells: np.ndarray, count: int) -> None:
        self.acts, self._layers = acts, list(neuron_runs(acts).items())
        self.arrangement = Arrangement.of(acts, cells, (1, count))
        widest = max(acts.source(layer).units for layer in acts.layers)
        self.work = _Loudness(min(_MOST_STEPS, 2**30 // widest))  # so that a sum fits 32 bits
        self._loudness: np.ndarray | None = None
        self._suspects: dict[str, np.ndarray] = {}

    def add(self, result: Result) -> None:
        """Take in the next result of a pass over `arrangement`."""
        if self._loudness is None:
            self._loudness = np.require(result.statistics.pop("loudness"), requirements="W")
        else:
            self._loudness += result.statistics.pop("loudness")
        layer, run = self._layers[result.layer]
        if result.neurons.stop == run.stop:
            if (loud := self._too_loud(self._loudness)).any():
                self._suspects[layer] = self.arrangement.rows[loud[self.arrangement.targets]]
            self._loudness = None

    def extreme_samples(self, executor: Executor | None, held: int = 0) -> list[int]:
        """The suspects of each layer whose scale they distort. This ends the screening."""
        del self.arrangement  # or the budget would have to hold two
        found = [self._distorting(*each, executor, held) for each in self._suspects.items()]
        return np.unique(np.concatenate(found)).tolist() if found else []

    def _too_loud(self, sums: np.ndarray) -> np.ndarray:
        """Rows that are loud beside their cell's lower quartile, which a long clip cannot set.

        A quiet cell's loudness varies widely, so the rows are judged once more with no cell counted
        as quieter than the average.
        """
        cells = [
            (slice(start, stop), np.quantile(sums[start:stop], 0.25, method="lower"))
            for start, stop in pairwise(np.append(0, np.cumsum(self.arrangement.counts)))
            if stop > start
        ]
        ordinary = max(len(sums) - 1 - max(int(_MOST * len(sums)), 1), 0)
        loud, scratch = np.zeros(len(sums), bool), np.empty(len(sums), np.float32)
        for floor in (1, max(sums.mean(), 1)):
            for rows, usual in cells:
                np.divide(sums[rows], max(usual, floor), out=scratch[rows], casting="unsafe")
            scratch.partition(ordinary)
            for rows, usual in cells:
                loud[rows] |= sums[rows] > _MARGIN * float(scratch[ordinary]) * max(usual, floor)
        return loud

    def _distorting(
        self, layer: str, rows: np.ndarray, executor: Executor | None, held: int
    ) -> np.ndarray:
        suspects = np.zeros(self.acts.source_rows().max() + 1, bool)
        suspects[rows] = True
        suspects = suspects[self.acts.source_rows()]
        arrangement = Arrangement.of(self.acts, suspects.astype(np.int16), (1, 2))
        walk = BlockPass(self.acts, arrangement, [_Distortion()], held, [layer])
        results = walk.run(executor)
        active, raised, lifted = counts = np.sum([r.statistics["counts"] for r in results], 0)
        kept = (raised > active / 2) | (lifted > 0)
        active, raised, lifted = counts[:, kept].sum(axis=1)
        broad = raised > active / 2 and raised >= _FEWEST_NEURONS * kept.sum()
        harmful = lifted >= active * max(_LIFTED_SHARE, _LIFTED_TOGETHER / max(kept.sum(), 1))
        return np.flatnonzero(suspects)[kept & (broad and harmful)]


def extreme_samples(
    acts: Activations, cells: np.ndarray, executor: Executor | None, held: int = 0
) -> list[int]:
    """Screen a recording in a pass of their own. `cells` number the samples' cells from 0.

    `held` counts the bytes that the caller holds meanwhile.
    """
    screen = Screen(acts, cells, int(cells.max()) + 1)
    for result in BlockPass(acts, screen.arrangement, [screen.work], held).run(executor):
        screen.add(result)
    return screen.extreme_samples(executor, held)
