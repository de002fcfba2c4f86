"""`Annotated`: activations beside their annotations, and passes that score them."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse

from ncd.analysis.clusters import groups_of
from ncd.concepts.columns import Concept
from ncd.core import budget
from ncd.core.errors import NcdError, listing
from ncd.core.specs import describe
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.engine import BlockPass, Result, Scale
from ncd.reduce.extremes import extreme_samples
from ncd.stats.annotated.aligned import Aligned
from ncd.stats.annotated.measuring import Measuring
from ncd.stats.scores import resolve_sample_score
from ncd.store.activations import Activations

# Extreme samples that hold this share of a concept may be extreme because of it.
_OWN_SHARE = 0.2


class Annotated:
    """Some activations, the `values` of some concepts on their samples, and a score.

    Attributes:
        levels: Each sample's level of `within`, numbered from 0.
        room: The bytes that the concepts of one pass may take.
    """

    def __init__(
        self,
        acts: Activations,
        concepts: Sequence[Concept],
        values: sparse.csc_array,
        method: Any,
        within: str | None,
        min_count: int,
        executor: Executor | None,
    ) -> None:
        self.acts, self.within, self.min_count, self.executor = acts, within, min_count, executor
        self.aligned, self.score = Aligned(concepts, values), resolve_sample_score(method)
        self.families = self.aligned.families
        if self.score.reads != "values" and not self.aligned.are_shares.all():
            real = np.array(self.families.concepts)[~self.aligned.are_shares]
            raise NcdError(
                f"The score {describe(method)} needs concepts that are true or false, or shares "
                f"from 0 to 1, and {listing(real)} is not. Use method='pearson', or cut the "
                "column at a value."
            )
        self.levels = np.zeros(len(acts), np.int32)
        if within is not None:
            self.levels[:] = groups_of(acts, within, argument="within")[0]
        self.itemsize = max(acts.source(layer).itemsize for layer in acts.layers)
        # Other processes get copies of the concepts.
        shares_memory = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._held = _bytes(values)
        self.room = (budget.budget() - acts.nbytes - self._held) // (2 if shares_memory else 24)

    def run(
        self,
        work: Measuring,
        layers: Sequence[str],
        held: int = 0,
        scales: Mapping[str, Scale] | None = None,
    ) -> Iterator[Result]:
        """One pass over some layers, while the caller holds so many bytes."""
        needs = work.needs(held + self._held)
        walk = BlockPass(self.acts, layers, work, Arrangement.in_order(self.acts), needs)
        return walk.run(self.executor, scales)


def stray_samples(
    acts: Activations,
    layers: Sequence[str],
    values: sparse.csc_array,
    cells: np.ndarray,
    executor: Executor | None,
) -> np.ndarray:
    """The samples that are extreme within their cells, unless a rare concept accounts for it."""
    found = np.array(extreme_samples(acts, list(layers), cells, executor, _bytes(values)), int)
    if not len(found):
        return found
    theirs = np.nan_to_num(values[found].toarray()) != 0
    unknown = np.add.reduceat(
        np.append(np.isnan(values.data), False), values.indptr[:-1], dtype=int
    )
    own = theirs.sum(axis=0) >= np.maximum(_OWN_SHARE * (np.diff(values.indptr) - unknown), 2)
    return found[~theirs[:, own].any(axis=1)]


def _bytes(values: sparse.csc_array) -> int:
    return int(values.data.nbytes + values.indices.nbytes)
