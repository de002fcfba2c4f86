"""Reduces many parts of a recording (groups, resamples) together, as a dissection would."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core import budget
from ncd.core.errors import NcdError, listing
from ncd.core.names import natural_order, unmatched
from ncd.core.threads import cores
from ncd.reduce.block import span_of
from ncd.reduce.engine import Reduction, Slab
from ncd.reduce.task import Arrangement, Job
from ncd.store.activations import Activations
from ncd.store.sources import TILE, read_cells

# Some samples, and for each its class in the dissection.
Part = tuple[np.ndarray, np.ndarray]

_CELLS_PER_PASS = 8192


class Parts:
    """Runs a dissection's reducers on parts of some activations.

    With `own_scale`, each part is normalised as if it were the reference. Otherwise all parts
    are on the dissection's scale.
    """

    def __init__(
        self,
        found: Dissection,
        acts: Activations,
        executor: Executor | None,
        *,
        medians: bool = False,
        own_scale: bool = False,
    ) -> None:
        require_dissection(found)
        found.check_same_model(acts, list(found.layers))
        self.found, self.acts, self.executor = found, acts, executor
        self.scoring = found.scoring()
        self.thresholds = dict(zip(found.layers, found.evidence["threshold"].values, strict=True))
        reducers = [*["median"] * medians, *self.scoring.method.reducers]
        self._job = Job.of(reducers, found.plugin("scale") if own_scale else None)
        self.labels = [str(label) for label in found.profile["label"].values]
        self.unknown, _ = unmatched(
            acts.classes, self.labels, ("these activations", "the reference")
        )
        if len(self.unknown) == len(acts.classes):
            raise NcdError(
                f"These activations ({listing(acts.classes, 5)}) share no class with the reference "
                f"({listing(self.labels, 5)}). Record both with the same `classes`."
            )
        # -1 for a class that the reference lacks.
        self.codes = (
            pd.Index(self.labels).get_indexer(pd.Index(acts.classes)).astype(np.int16)[acts.codes]
        )

    def is_reference(self) -> bool:
        """Whether these are the dissected activations, by their counts and a few medians."""
        profile = self.scoring.arrays
        counts = np.bincount(self.codes + 1, minlength=len(self.labels) + 1)
        if counts[0] or (counts[1:] != profile["counts"]).any():
            return False
        layer, neurons = list(self.found.layers.items())[-1]
        units = np.argsort(-np.nanstd(profile["medians"][neurons], axis=1))[:3]
        for unit, neuron in zip(units, neurons.start + units, strict=True):
            raw = read_cells(self.acts.source(layer), self.acts.source_rows(), unit[None])[:, 0]
            medians = pd.Series(raw).groupby(self.codes).median().reindex(range(len(self.labels)))
            low, high = profile["low"][neuron], profile["high"][neuron]
            # Another batch size or processor rounds otherwise.
            if (
                abs((medians - low) / span_of(low, high) - profile["medians"][neuron]) > 1e-3
            ).any():
                return False
        return True

    def require_reference(self) -> None:
        """Refuse activations other than those that were dissected."""
        if not self.is_reference():
            raise NcdError(
                "This needs the activations that were dissected, and these have other class "
                "counts or values. Pass those, with the same `select` and `relabel`."
            )

    def reduce(
        self, parts: np.ndarray, count: int, part: Part | None = None
    ) -> tuple[np.ndarray, Iterator[Slab]]:
        """One pass over the store. Sample `i` (of `part`, or of all) goes to part `parts[i]`.

        Returns the `part × class` counts, and the statistics.
        """
        samples, codes = part or (None, self.codes)
        if (codes < 0).any():
            known = np.flatnonzero(codes >= 0)
            if not len(known):
                raise NcdError("No sample has a class that the reference has.")
            samples, codes, parts = (
                known if samples is None else samples[known],
                codes[known],
                parts[known],
            )
        shape = (count, len(self.labels))
        budget.require(
            80 * shape[0] * shape[1], f"Counting {shape[0]:,} groups in {shape[1]:,} classes"
        )
        cells = parts.astype(np.int32) * shape[1] + codes
        arrangement = Arrangement.of(self.acts, cells, shape, samples)
        reduction = Reduction(self.acts, list(self.found.layers), self._job, arrangement)
        scales = None if self._job.scale else self.found.scales()
        return arrangement.counts, reduction.slabs(self.executor, scales)

    def reduce_draws(
        self, draws: Iterable[list[Part]]
    ) -> Iterator[tuple[np.ndarray, Iterator[Slab]]]:
        """Reduce draws of some parts each, as many in a pass as the budget has room for."""
        room = budget.budget() / (TILE * 4 * 2 * cores())
        waiting: list[Part] = []
        for draw in draws:
            rows = sum(len(samples) for samples, _ in [*waiting, *draw])
            if waiting and (rows > room or len(waiting) * len(self.labels) > _CELLS_PER_PASS):
                yield self._reduce_together(waiting)
                waiting = []
            waiting += draw
        yield self._reduce_together(waiting)

    def neurons(self, slab: Slab) -> slice:
        """A slab's run of the dissection's neurons."""
        first = self.found.layers[slab.layer].start
        return slice(first + slab.units.start, first + slab.units.stop)

    def statistics(self, slab: Slab, part: int, counts: np.ndarray) -> dict[str, np.ndarray]:
        """One part's statistics, as a score reads them."""
        neurons = self.neurons(slab)
        found = {edge: self.scoring.arrays[edge][neurons] for edge in ("low", "high")}
        found |= {name: array[part] for name, array in slab.statistics.items()}
        return found | {"counts": counts[part], "dead": found["high"] <= found["low"]}

    def usable(self, counts: np.ndarray) -> np.ndarray:
        """The classes of which both a part and the reference have enough samples."""
        return (counts >= self.scoring.min_count) & self.scoring.usable

    def _reduce_together(self, parts: list[Part]) -> tuple[np.ndarray, Iterator[Slab]]:
        samples, codes = (np.concatenate(each) for each in zip(*parts, strict=True))
        owners = np.repeat(np.arange(len(parts), dtype=np.int32), [len(each) for each, _ in parts])
        return self.reduce(owners, len(parts), (samples, codes))


def groups_of(acts: Activations, by: str) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's group as an index, and the groups' values in natural order."""
    if not isinstance(by, str):
        raise NcdError(f"`by` is the name of one group, such as {listing(acts.groups)}: {by!r}.")
    index, values = pd.factorize(acts.column(by))
    if values.dtype.kind in "OU":
        values = values.astype(object)
        order = np.array(sorted(range(len(values)), key=lambda i: natural_order(str(values[i]))))
    else:
        order = np.argsort(values)
    return np.argsort(order)[index], values[order]
