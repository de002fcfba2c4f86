"""The scores of many subsets of annotated samples (groups, resamples), in few passes."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import islice

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.annotated.passes import Annotated
from ncd.analysis.bundles import Bundle, Nested, bundles
from ncd.analysis.layers import only_neurons
from ncd.analysis.subsets import MOST_RESAMPLES, Piece, Subset, stored_pieces
from ncd.core.errors import NcdError
from ncd.reduce.profile import layer_runs
from ncd.stats.annotated.choosing import Tested
from ncd.stats.annotated.measuring import Measures, Measuring
from ncd.stats.annotated.resampled import ResampledSheet
from ncd.stats.annotated.sheet import Rows, Sheet
from ncd.stats.stack import Stack

# A pass takes draws until one unit's scores, over all subsets and concepts, are so many.
_SCORES_PER_UNIT = 16_384
# What a resample's totals take, for each level and concept.
_BYTES_PER_LEVEL = 128


class AnnotatedSubsets:
    """What `Subsets` is to class traits. All samples are of one class.

    Subsets are on the profile's scale, with its cutoffs, unless they get their `own_scale`. With
    `like_profile`, they are scored as if their concepts were as common as in the profile.
    """

    is_stored, classwise = True, True

    def __init__(
        self, annotated: Annotated, profile: xr.Dataset, own_scale: bool, like_profile: bool
    ) -> None:
        self.annotated, self.executor = annotated, annotated.executor
        self._profile, self._layers = profile, layer_runs(profile)
        self.codes = np.zeros(len(annotated.acts), np.int16)

        def per_layer(name: str) -> dict[str, np.ndarray]:
            return {layer: profile[name].values[run] for layer, run in self._layers.items()}

        low, high = per_layer("low"), per_layer("high")
        self._scales = None if own_scale else {k: (low[k], high[k]) for k in low}
        self._cutoffs = None if own_scale or "cutoffs" not in profile else per_layer("cutoffs")
        spread = np.array([profile[f"concept_{name}"].values for name in ("mean", "variance")])
        self._like, self._unscored = spread if like_profile else None, ~(spread[1] > 0)
        aligned, self._ranks = annotated.aligned, annotated.score.reads == "ranks"
        shares = [known.mean() for _, known in aligned.by_known_samples()]
        self._patterns, sheets = len(shares), sum(shares)
        if not sheets:
            raise NcdError(
                "None of the dissection's concepts is known on any of these samples. Pass "
                "`annotations` that cover them."
            )
        entries = aligned.sizes.sum() / aligned.samples
        self._sample_bytes = 2 * (4 + annotated.itemsize) * entries + 64 * sheets
        self.resample_bytes = 16 * profile["contrasts"].size

    def of(self, samples: np.ndarray | None = None) -> Subset:
        """Some samples, or all."""
        samples = np.arange(len(self.codes), dtype=np.int32) if samples is None else samples
        return Subset(samples, self.codes[samples])

    def of_neurons(self, neurons: np.ndarray) -> "AnnotatedSubsets":
        """See `Subsets`."""
        annotated = copy(self.annotated)
        annotated.acts, profile = only_neurons(annotated.acts, self._profile, neurons)
        return AnnotatedSubsets(annotated, profile, self._scales is None, self._like is not None)

    def reduce(self, draws: Iterable[Sequence[Subset]], held: int = 0) -> Iterator[Piece]:
        """Score draws of some subsets each, as many in a pass as the budget has room for."""
        concepts, room = len(self._unscored), self.annotated.room - held / 2
        each_sample = self._sample_bytes + 3 * 64 * self.annotated.itemsize * self._ranks
        waiting: list[Sequence[Subset]] = []
        done = samples = parts = 0
        for draw in draws:
            waiting.append(draw)
            samples, parts = samples + sum(len(each.samples) for each in draw), parts + len(draw)
            if 2 * samples * each_sample > room or parts * concepts > _SCORES_PER_UNIT:
                yield from self._of_subsets(waiting, done, held)
                done, waiting, samples, parts = done + len(waiting), [], 0, 0
        if waiting:
            yield from self._of_subsets(waiting, done, held)

    def reduce_nested(self, draws: Sequence[Sequence[Subset]], held: int) -> Iterator[Piece]:
        """The same for draws whose subsets are all beginnings of their last one."""
        if not self._ranks:  # with no sort to share, a sheet for each bundle would gain little
            yield from self.reduce(draws, held)
            return
        sizes = [np.array([[len(each.samples)] for each in draw]) for draw in draws]
        nested = [Nested(draw[-1].samples, own) for draw, own in zip(draws, sizes, strict=True)]
        step = max(1, _SCORES_PER_UNIT // len(self._unscored) // max(map(len, draws)))
        first = 0
        while own := nested[first : first + step]:
            if not (fitting := self._fitting(own, held)):
                step = len(own) // 2
                continue
            counts = np.vstack([each.counts for each in own]).ravel().tolist()
            yield from self._of_bundles(fitting, counts, range(first, first + len(own)), held)
            first += len(own)

    def resample(self, draws: Iterable[np.ndarray], held: int = 0) -> Iterator[Piece]:
        """See `Subsets`."""
        samples, draws, done = np.arange(len(self.codes)), iter(draws), 0
        fixed, each = self._bytes(samples)
        most = (self.annotated.room - held / 2 - fixed) // each
        most = min(most, _SCORES_PER_UNIT // len(self._unscored), MOST_RESAMPLES)
        while batch := list(islice(draws, max(1, int(most)))):
            sizes, numbers = [own.sum() for own in batch], range(done, done + len(batch))
            bundle = [Bundle(np.arange(len(batch)), samples, np.column_stack(batch))]
            del batch
            yield from self._of_bundles(bundle, sizes, numbers, held)
            done = numbers.stop

    def _bytes(self, samples: np.ndarray) -> tuple[float, int]:
        """What the resamples of some samples take in common, and what each one takes."""
        levels = len(pd.unique(self.annotated.levels[samples]))
        each = (4 + self._patterns * (1 + self._ranks)) * len(samples)
        each += _BYTES_PER_LEVEL * levels * (len(self._unscored) + self._patterns)
        return 2 * len(samples) * self._sample_bytes, 2 * each

    def _fitting(self, draws: Sequence[Nested], held: int) -> list[Bundle] | None:
        """The bundles of some draws, or None if there are several and a pass lacks the room."""
        found, room = [], self.annotated.room - held / 2
        for bundle in bundles(draws, len(self.codes)):
            fixed, each = self._bytes(bundle.samples)
            found.append(bundle)
            if (room := room - fixed - each * len(bundle.places)) < 0 and len(draws) > 1:
                return None
        return found

    def _of_bundles(
        self, waiting: list[Bundle], sizes: list[int], draws: range, held: int
    ) -> Iterator[Piece]:
        """Score some bundles. Their list is emptied, as the sheets need far less memory."""
        annotated, sheets, places = self.annotated, [], []
        while waiting:
            parts, samples, times = waiting.pop()
            for concepts, known in annotated.aligned.by_known_samples():
                if (own := known[samples]).any():
                    rows = samples[own], annotated.levels[samples[own]], times[own]
                    settings = annotated.itemsize, annotated.min_count
                    sheets.append(ResampledSheet(annotated.aligned, concepts, *rows, *settings))
                    places.append(parts)
        return self._one_pass(sheets, sizes, draws, held, places)

    def _of_subsets(self, draws: list[Sequence[Subset]], first: int, held: int) -> Iterator[Piece]:
        subsets = [each.samples for draw in draws for each in draw]
        numbers = range(first, first + len(draws))
        return self._one_pass(list(self._sheets(subsets)), list(map(len, subsets)), numbers, held)

    def _one_pass(
        self,
        sheets: Sequence[Sheet],
        sizes: list[int],
        draws: range,
        held: int,
        places: list[np.ndarray] | None = None,
    ) -> Iterator[Piece]:
        """Score the sheets of some draws, whose subsets have these sizes."""
        annotated, counts = self.annotated, np.array(sizes, int)[:, None]
        if not sheets:
            yield from self._unknown(counts, draws)
            return
        tested = [Tested(sheet, []) for sheet in sheets]
        work = Measuring(
            annotated.score, tested, annotated.levels, None, self._cutoffs, self._like, places
        )
        numbers = {layer: number for number, layer in enumerate(self._layers)}
        found: Measures
        for layer, units, found in annotated.run(work, list(numbers), held, self._scales):
            shape = (len(counts), len(self._unscored), units.stop - units.start)
            scores, contrasts = np.full((2, *shape), np.nan)
            own = np.s_[: work.parts, work.concepts]
            scores[own], contrasts[own] = found.scores, found.contrasts
            scores[:, self._unscored] = np.nan
            start = self._layers[layer].start
            stack = Stack.of({"scores": scores.mT, "contrasts": contrasts.mT, "counts": counts})
            neurons = slice(start + units.start, start + units.stop)
            yield Piece(draws, numbers[layer], neurons, stack)

    def _unknown(self, counts: np.ndarray, draws: range) -> Iterator[Piece]:
        """Subsets on which no concept is known have no scores."""
        for piece in stored_pieces(self._profile):
            shape = (len(counts), *piece.statistics[0]["contrasts"].shape)
            none = dict.fromkeys(("scores", "contrasts"), np.broadcast_to(np.nan, shape))
            yield piece._replace(draws=draws, statistics=Stack.of(none | {"counts": counts}))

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
