"""`RandomTraits`: scores every neuron for the random tables of each family of class traits."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, product, takewhile

import numpy as np
import xarray as xr

from ncd.analysis.best_neurons import BestNeurons
from ncd.analysis.clusters import evenly_spaced, only_samples
from ncd.analysis.evidence import Counts, Facts, FamilyBatch, FamilyTest
from ncd.analysis.grouping import Asked, groupings
from ncd.analysis.scorer import Piece
from ncd.analysis.trait_scorer import TraitScorer, stored_pieces
from ncd.core import budget
from ncd.core.progress import progress_bar
from ncd.core.threads import in_threads
from ncd.reduce.profile import layer_runs
from ncd.reduce.subsets import Relabelled
from ncd.stats import curves
from ncd.stats.class_nulls import (
    FamilyDraws,
    Null,
    have_enough_splits,
    permute_classes,
    permute_units,
    tested_tables,
)
from ncd.stats.counts import Limits, NullCounts
from ncd.stats.detectors import top_scores
from ncd.stats.scoring import Scoring
from ncd.stats.targets import Annotated

_CELLS_PER_TASK = 10_000_000
_MOST_AT_ONCE = 16
# The test spells the traits out for each sample, and keeps to so many values if it can.
_MOST_VALUES, _FEWEST_SAMPLES = 2**22, 2**16
# A family, a piece, and runs of its draws: the first of them, and `draw × concept × neuron` scores.
_Task = tuple[int, Piece, Iterator[tuple[int, np.ndarray]]]


def best_for_traits(
    scorer: TraitScorer, asked: Asked, null: Null | None, draws: int, seed: int
) -> BestNeurons:
    """The test of the best neurons, once it has run. Under a plugin's null, it has no draws."""
    traits, usable, acts = scorer.scoring.traits, scorer.usable, scorer.acts
    samples = evenly_spaced(acts, max(_MOST_VALUES // traits.table.shape[1], _FEWEST_SAMPLES))
    acts, targets = (
        only_samples(acts, samples),
        Annotated.of_traits(traits, usable, scorer.codes[samples]),
    )
    by_class = have_enough_splits(traits, usable)
    by_class = dict.fromkeys(by_class, null is permute_classes) if null else by_class
    draws *= null in (None, permute_classes, permute_units)
    test = BestNeurons(acts, targets, groupings(acts, targets, asked, by_class), draws, seed)
    tested = np.concatenate([concepts for _, concepts in tested_tables(traits, usable).values()])
    test.run(tested, getattr(scorer.scoring.score, "reads", "") == "ranks", scorer.executor)
    return test


class RandomTraits:
    """The `RandomConcepts` of class traits, whose `scores` are known beforehand.

    Without a `scorer` for their samples, the draws are scored on the profile's own statistics. With
    `for_fdr`, their scores are kept until they have set the thresholds.
    """

    threshold_is_floor = False

    def __init__(
        self,
        scoring: Scoring,
        profile: xr.Dataset,
        scores: np.ndarray,
        tests: Iterable[FamilyDraws],
        scorer: TraitScorer | None,
        for_fdr: bool = False,
    ) -> None:
        self._scoring, self._profile, self._scorer = scoring, profile, scorer
        self.families, self.layers = scoring.traits.families, layer_runs(profile)
        self.scores, self.smallest_p = scores, np.full(len(scores), np.nan)
        self._tests, self._for_fdr = tests, for_fdr

    def curve_steps(self, thresholds: np.ndarray) -> np.ndarray:
        """See `RandomConcepts`. A curve reaches the best score, and the threshold."""
        tops = [top_scores(self.scores[None, run])[1][0] for run in self.families.runs.values()]
        reach = np.array([[top[run].max() for top in tops] for run in self.layers.values()])
        return curves.step_for(np.maximum(reach, np.nan_to_num(thresholds, posinf=0)))

    def batches(self, held: Callable[[], int]) -> Iterator[FamilyBatch]:
        """See `RandomConcepts`."""
        for some in budget.batched(self._tests, self._load):
            yield FamilyBatch(list(map(self._describe, some)), partial(self._count, some))

    def profile(self) -> xr.Dataset:
        """See `RandomConcepts`."""
        return self._profile

    def _load(self, test: FamilyDraws) -> float:
        """Tests that are run together share a pass over the data, and each holds its draws."""
        draws, count, neurons = test.draws, len(test.draws.rows), self.scores.shape[1]
        size = len(self.layers) * NullCounts.bytes_needed(count, len(test.concepts), curves.DRAWS)
        # A rate needs all draws of a layer at once. Permuted labels come back to every layer.
        widest = max(run.stop - run.start for run in self.layers.values())
        pooled = neurons if draws.per_sample else min(neurons, 2 * widest)
        size += 5 * count * pooled * self._for_fdr + draws.rows.nbytes + draws.samples.nbytes
        budget.require(size, f"Testing {count:,} draws", "use fewer draws or layers")
        return max(4 * size / budget.budget(), 1 / _MOST_AT_ONCE)

    def _describe(self, test: FamilyDraws) -> FamilyTest:
        draws, sizes = test.draws, (len(test.draws.samples), len(test.classes))
        least, self.smallest_p[test.concepts] = draws.smallest_p(test.table)
        facts = Facts(draws.name, len(draws.rows), draws.exact, least, *sizes)
        return FamilyTest(test.family, test.concepts, facts)

    def _count(self, tests: Sequence[FamilyDraws], limits: np.ndarray) -> Counts:
        runs, lock, stop = list(self.layers.values()), threading.Lock(), threading.Event()
        counts = Counts()
        for test, layer in product(tests, range(len(runs))):
            shape, own = (len(test.draws.rows), len(test.concepts)), limits[layer, test.family]
            counts[layer, test.family] = NullCounts(shape, Limits(*own), curves.DRAWS)

        def count(task: _Task) -> None:
            family, (layer, neurons, _), scored = task
            own, (start, end, _) = counts[layer, family], runs[layer].indices(runs[-1].stop)
            for first, scores in takewhile(lambda _: not stop.is_set(), scored):
                sizes = own.add(first, scores, lock)
                units = slice(neurons.start - start, neurons.stop - start)
                with lock:
                    own.add_to_curve(first, sizes)
                    own.pool_piece(first, units, sizes, end - start)
                    bar.update(sizes.size)

        total = runs[-1].stop * sum(len(test.draws.rows) for test in tests)
        with progress_bar("Testing against chance", total, "scores") as bar:
            try:
                tasks = chain(self._permuted_classes(tests), self._permuted_labels(tests))
                list(in_threads(count, tasks))
            finally:
                stop.set()  # or the threads would work on after Ctrl-C
        return counts

    def _permuted_classes(self, tests: Sequence[FamilyDraws]) -> Iterator[_Task]:
        tests, scorer = [test for test in tests if not test.draws.per_sample], self._scorer
        pieces = (
            scorer.for_tables(tests) if scorer else product(tests, stored_pieces(self._profile))
        )
        for test, piece in pieces:
            scored = self._scoring.of_random_tables(piece.statistics, test.classes, test.table)
            # A large table's draws are shared out, or a few wide pieces would leave cores idle.
            rows, step = test.draws.rows, max(1, _CELLS_PER_TASK // test.table.size)
            for first in range(0, len(rows), step):
                yield test.family, piece, scored(rows[first : first + step], first)

    def _permuted_labels(self, tests: Sequence[FamilyDraws]) -> Iterator[_Task]:
        for test in (test for test in tests if test.draws.per_sample):
            assert self._scorer
            scorer, classes = self._scorer.of_concepts(test.concepts), test.classes.astype(np.int16)
            draws = (Relabelled(test.draws.samples, classes[row]) for row in test.draws.rows)
            done = 0
            for batch in budget.batched(draws, scorer.load):
                for piece in scorer.rescore(batch, 1):
                    yield test.family, piece, scorer.in_runs(piece, done)
                done += len(batch)
