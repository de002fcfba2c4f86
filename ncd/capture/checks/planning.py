"""Decides which batches are traced and tried, so that the checks cost a few passes in all."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch

from ncd.capture.batches import Batch
from ncd.capture.checks.closeness import base_rounding, is_coarse, rounding
from ncd.capture.checks.item_axes import splits_to_try
from ncd.capture.checks.passes import Lesson, Pass
from ncd.capture.checks.sizes import News, Sizes
from ncd.capture.checks.splitting import ItemSplit
from ncd.capture.checks.trials import UNCHECKED, Trials, stopped_twice
from ncd.capture.dry_run import DryRun
from ncd.capture.fingerprints import fingerprint
from ncd.capture.hooks import Hooks
from ncd.capture.padding.amounts import Amounts
from ncd.capture.padding.belief import Effect, Padding
from ncd.capture.padding.signals import INNER, Signal, find_signals
from ncd.capture.reading.folds import Misfit
from ncd.capture.reading.layouts import Items
from ncd.core.errors import NcdError

# Batches whose items are all alike show nothing. After this many, the rest are taken to be so too.
_MOST_FULL_TRIALS = 4


class Planner:
    """Plans each batch's pass.

    The first batch gets a full trial. So does a later one, until one has had different items, and
    whenever the inputs change their form. Otherwise only new padding is tried.

    Attributes:
        rounding: The relative difference up to which two runs count as the same.
    """

    def __init__(self, hooks: Hooks, dry: DryRun, check_rows: bool) -> None:
        self.checks = check_rows
        self.rounding = rounding(base_rounding(hooks.runner.model), dry.dtypes)
        self._hooks, self._dry = hooks, dry
        self._may_stop = dry.fails_later or not hooks.runner.keeps_state
        self._sizes, self._amounts = Sizes(), Amounts()
        self._split, self._padding = ItemSplit(), Padding([], {})
        self._full_trials, self._is_settled, self._has_new_form = 0, False, True
        self._to_try: list[int] = []

    @property
    def has_stated_padding(self) -> bool:
        """Whether an input is known to say where padding is."""
        return bool(self._padding.stated)

    def note(self, batch: Batch) -> News:
        """Take note of the next batch."""
        news = self._sizes.note(batch, self._split.axes)
        if news.other_inputs or (news.first_time and not self._split.fits(batch)):
            self._has_new_form, self._is_settled = True, False
        return news

    def routine(
        self, batch: Batch, news: News, is_known: Callable[[Hashable], bool]
    ) -> Pass | None:
        """The pass of a batch that needs no full trial. `is_known` shapes need no trace."""
        if self._has_new_form or (not self._is_settled and len(batch.labels) > 1):
            return None
        now = self._pass(batch, news)
        chosen = self._amounts.items_to_try(now.masks) if self.checks and now.masks else []
        if chosen or news.unusual or not is_known(now.shapes):
            now.lesson = Lesson(self._split.axes)
        if now.lesson and chosen:
            self._try(now, now.lesson, chosen)
        # A larger input may run a module more often, which only the whole pass can show.
        now.stops = self._dry.fails_later or (self._may_stop and not news.larger)
        may_misfit = news.first_time or now.shapes is None or self._hooks.inner.is_watched
        now.repeatable = may_misfit and (self.checks or not self._hooks.runner.keeps_state)
        return now

    def full_trials(self, batch: Batch, news: News) -> Iterator[Callable[[], Pass]]:
        """For each reading of a batch's inputs that is worth a try, what plans its pass."""
        found, may_be_time_major = [self._split], False
        if not self._is_settled:
            runs = self.checks and not self._dry.fails_later
            found, may_be_time_major = splits_to_try(self._hooks, batch, runs=runs)
        if not found and self.checks and len(batch.labels) > 1:
            raise NcdError(
                f"The batch has labels for {len(batch.labels)} items, and no input has an entry "
                "for each, so it cannot be shown that rows belong to their items. Give the labels "
                f"and the inputs their items on the first axis. {UNCHECKED}"
            )
        first, *others = found or [ItemSplit()]
        yield partial(self._full_trial, batch, news, first, may_be_time_major)
        # Another reading could seem to hold only because it overlooks the padding.
        stated = self._padding.stated
        for split in others if self.checks and not self._padding.has_shown_padding else ():
            if stated <= split.axes.keys():
                yield partial(self._full_trial, batch, news, split, False)

    def passed(self, batch: Batch) -> None:
        """Take note that a batch has stood its full trial."""
        size = len(batch.labels)
        self._full_trials, self._has_new_form = self._full_trials + 1, False
        if size > 1 and self.checks and not self._split.linked:
            ends = {fingerprint(self._split.take(batch.inputs, size, [i])) for i in (0, size - 1)}
            self._is_settled |= len(ends) > 1 or self._full_trials >= _MOST_FULL_TRIALS
        else:
            self._is_settled |= size > 1

    def with_inner_mask(self, now: Pass) -> Pass:
        """Add the model's own mask, as it is at this point of the pass."""
        mask = self._hooks.inner.latest
        if mask is None or len(mask) != now.items.size or mask.all():
            return now
        masks = {INNER: mask.cpu()}
        if self.checks and not now.masks and not (now.lesson and now.lesson.trials):
            self._to_try = self._amounts.items_to_try(masks)
            if self._to_try:
                raise Misfit("The model's own mask shows padding that has not been tried.")
        return replace(now, masks=now.masks | masks)

    def _full_trial(
        self, batch: Batch, news: News, split: ItemSplit, may_be_time_major: bool
    ) -> Pass:
        if split != self._split or self._has_new_form:
            signals = find_signals(batch, split.axes, self._hooks.runner.keywords, self._dry)
            self._split, self._padding = split, Padding(signals, split.axes)
        now, is_first = self._pass(batch, news), not self._full_trials
        lesson = now.lesson = Lesson(split.axes, now.items.size > 1 or not self._is_settled)
        lesson.may_be_time_major = may_be_time_major
        if is_first:
            self._try_first(now, lesson)
        if self.checks:
            inner = self._dry.inner.latest if is_first and self._hooks.inner.is_watched else None
            masks = now.masks or (
                {} if inner is None or len(inner) != now.items.size else {INNER: inner.cpu()}
            )
            chosen = [*self._to_try, *Amounts().items_to_try(masks), now.items.size - 1]
            self._amounts.items_to_try(masks)
            self._to_try = []
            self._try(now, lesson, chosen)
        now.stops = self._dry.fails_later or (self._may_stop and is_first)
        return now

    def _try_first(self, now: Pass, lesson: Lesson) -> None:
        """Learn what holds for the model, whatever the batch."""
        trials, can_finish = self._trials(now.batch), not self._dry.fails_later
        if self.checks:
            lesson.repeats, may_stop = trials.repeated(whole=can_finish, rounding=self.rounding)
            self._may_stop = may_stop or not can_finish
            lesson.trials = trials.labelled(stop=self._may_stop)
            lesson.ends = trials.ends_changed(stop=self._may_stop)
        elif self._may_stop and can_finish:
            self._may_stop = stopped_twice(self._hooks, now.batch.inputs, self.rounding)[1]

    def _try(self, now: Pass, lesson: Lesson, chosen: list[int]) -> None:
        """Try some items alone, and the first of them with another, in the other order."""
        trials, stop, last = self._trials(now.batch), self._may_stop, now.items.size - 1
        lesson.trials += trials.moved({0, chosen[0] or last}, stop=stop) if last else []
        if not self._split.linked:
            lesson.trials += [trials.alone(i, now.masks, stop=stop) for i in dict.fromkeys(chosen)]
            if is_coarse(self.rounding):
                lesson.twins = trials.twins(chosen[0], now.masks, stop=stop)

    def _pass(self, batch: Batch, news: News) -> Pass:
        effect = partial(self._effect, batch) if self.checks else None
        items = Items(len(batch.labels), self._split.owners(batch.inputs, len(batch.labels)))
        shapes = None if self._padding.has_ragged_inputs else news.shapes
        return Pass(batch, items, shapes, self._padding.masks(batch, effect))

    def _effect(self, batch: Batch, signal: Signal, mask: torch.Tensor) -> Effect:
        if (stop := self._dry.fails_later) and signal.named:
            return Effect.SHORTER  # what would heed it may lie in the part that fails
        return self._trials(batch).effect(signal, mask, self.rounding, stop=stop)

    def _trials(self, batch: Batch) -> Trials:
        return Trials(self._hooks, batch, self._split, self._padding)
