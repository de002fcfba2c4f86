"""The scores of many subsets of annotated samples (groups, resamples), in few passes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xarray as xr

from ncd.analysis.annotated.passes import Annotated
from ncd.analysis.subsets import Piece, Subset, repeated
from ncd.core.errors import NcdError
from ncd.method.annotated.choosing import Tested
from ncd.method.annotated.measuring import Measures, Measuring
from ncd.method.annotated.sheet import Rows, Sheet
from ncd.method.stack import Stack
from ncd.reduce.profile import layer_runs

# A pass takes draws until one unit's scores, over all subsets and concepts, are so many.
_SCORES_PER_UNIT = 16_384


class AnnotatedSubsets:
    """What `Subsets` is to class traits. All samples are of one class.

    Subsets are on the profile's scale, with its cutoffs, unless they get their `own_scale`. With
    `like_profile`, they are scored as if their concepts were as common as in the profile.
    """

    is_stored, classwise, resample_bytes = True, True, None

    def __init__(
        self, annotated: Annotated, profile: xr.Dataset, own_scale: bool, like_profile: bool
    ) -> None:
        self.annotated, self.executor = annotated, annotated.executor
        self._layers = layer_runs(profile)
        self.codes = np.zeros(len(annotated.acts), np.int16)

        def per_layer(name: str) -> dict[str, np.ndarray]:
            return {layer: profile[name].values[run] for layer, run in self._layers.items()}

        low, high = per_layer("low"), per_layer("high")
        self._scales = None if own_scale else {k: (low[k], high[k]) for k in low}
        self._cutoffs = None if own_scale or "cutoffs" not in profile else per_layer("cutoffs")
        spread = np.array([profile[f"concept_{name}"].values for name in ("mean", "variance")])
        self._like, self._unscored = spread if like_profile else None, ~(spread[1] > 0)

    def of(self, samples: np.ndarray | None = None) -> Subset:
        """Some samples, or all."""
        samples = np.arange(len(self.codes), dtype=np.int32) if samples is None else samples
        return Subset(samples, self.codes[samples])

    def reduce(self, draws: Iterable[Sequence[Subset]]) -> Iterator[Piece]:
        """Score draws of some subsets each, as many in a pass as the budget has room for."""
        annotated, aligned = self.annotated, self.annotated.aligned
        sheets = sum(known.mean() for _, known in aligned.by_known_samples())
        per_sample = (
            2 * (4 + annotated.itemsize) * aligned.sizes.sum() / aligned.samples + 64 * sheets
        )
        per_sample += 3 * 64 * annotated.itemsize * (annotated.score.reads == "ranks")
        waiting: list[Sequence[Subset]] = []
        done = samples = parts = 0
        for draw in draws:
            waiting.append(draw)
            samples, parts = samples + sum(len(each.samples) for each in draw), parts + len(draw)
            if (
                2 * samples * per_sample > annotated.room
                or parts * len(aligned.sizes) > _SCORES_PER_UNIT
            ):
                yield from self._one_pass(waiting, done)
                done, waiting, samples, parts = done + len(waiting), [], 0, 0
        if waiting:
            yield from self._one_pass(waiting, done)

    def resample(self, draws: Iterable[np.ndarray]) -> Iterator[Piece]:
        """See `Subsets`."""
        return self.reduce([self.of(repeated(times))] for times in draws)

    def _one_pass(self, draws: list[Sequence[Subset]], first_draw: int) -> Iterator[Piece]:
        annotated, subsets = self.annotated, [each.samples for draw in draws for each in draw]
        sheets = [Tested(sheet, []) for sheet in self._sheets(subsets)]
        if not sheets:
            raise NcdError(
                "None of the dissection's concepts is known on any of these samples. Pass "
                "`annotations` that cover them."
            )
        work = Measuring(annotated.score, sheets, annotated.levels, None, self._cutoffs, self._like)
        numbers = {layer: number for number, layer in enumerate(self._layers)}
        found: Measures
        for layer, units, found in annotated.run(work, list(numbers), 0, self._scales):
            shape = (len(subsets), len(self._unscored), units.stop - units.start)
            scores, contrasts = np.full((2, *shape), np.nan)
            scores[:, work.concepts], contrasts[:, work.concepts] = found.scores, found.contrasts
            scores[:, self._unscored] = np.nan
            start, counts = self._layers[layer].start, np.array([[len(each)] for each in subsets])
            stack = Stack.of({"scores": scores.mT, "contrasts": contrasts.mT, "counts": counts})
            neurons = slice(start + units.start, start + units.stop)
            yield Piece(range(first_draw, first_draw + len(draws)), numbers[layer], neurons, stack)

    def _sheets(self, subsets: list[np.ndarray]) -> Iterator[Sheet]:
        annotated, aligned = self.annotated, self.annotated.aligned
        every = np.concatenate(subsets).astype(np.int32)
        parts = np.arange(len(subsets)).repeat(list(map(len, subsets)))
        for concepts, known in aligned.by_known_samples():
            samples, own = every[known[every]], parts[known[every]]
            if not len(samples):
                continue
            levels = own * (annotated.levels.max() + 1) + annotated.levels[samples]
            edges = np.searchsorted(own, np.arange(len(subsets) + 1))
            rows = Rows(
                samples, np.unique(levels, return_inverse=True)[1].astype(np.int32), edges, True
            )
            weights = aligned.weights(concepts, samples, annotated.itemsize)
            yield Sheet(
                aligned, concepts, rows, weights, np.ones(len(concepts), bool), annotated.min_count
            )
