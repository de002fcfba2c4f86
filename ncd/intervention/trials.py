"""The second pass of an ablation, which removes every set from every batch and sums the damage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd

from ncd.capture.batches import Batch
from ncd.capture.capture import Capture
from ncd.capture.fingerprints import fingerprint
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.intervention.controls import Contest
from ncd.intervention.outcomes import Exam, Judge
from ncd.intervention.removal import Remover, Unchanged
from ncd.intervention.replay import Replay
from ncd.intervention.sides import Outputs
from ncd.intervention.subject import Subject, Units
from ncd.intervention.survey import Batches, Reading, Survey, not_the_same_items
from ncd.store.bases import Basis


class Sums:
    """Weighted sums over the outputs. A side is on or off, and measures are as in `Exam.scores`.

    Attributes:
        changes: Per contest, `entry × mode × side × measure`.
        weights: Per contest, `entry × side`.
        baselines: `contest × measure`: the intact model on the real concept's side.
        whole: The intact model on all outputs: weighted and plain, each followed by its count.
        classes: How often each class was the truth, and how often the intact model's guess.
    """

    def __init__(self, contests: Sequence[Contest], modes: int) -> None:
        self.changes = [np.zeros((len(each.entries), modes, 2, 4)) for each in contests]
        self.weights = [np.zeros((len(each.entries), 2)) for each in contests]
        self.baselines, self.whole = np.zeros((len(contests), 4)), np.zeros((2, 5))
        self.classes = [pd.Series(dtype=float)] * 2

    def add_intact(self, exam: Exam, weights: np.ndarray) -> None:
        """Count a batch of the intact model."""
        scores = np.vstack([exam.baseline, np.ones(len(weights))])
        self.whole += [scores @ weights, scores.sum(axis=1)]
        if exam.truth is not None:
            new = (pd.Series(each).value_counts() for each in (exam.truth, exam.guesses))
            self.classes = [a.add(b, fill_value=0) for a, b in zip(self.classes, new, strict=True)]


class Trials:
    """Runs contests. Sets that are the same, in whichever contest, are removed once.

    Attributes:
        replay: What runs the model.
    """

    def __init__(
        self,
        capture: Capture,
        survey: Survey,
        subject: Subject,
        judge: Judge,
        contests: Sequence[Contest],
        bases: Mapping[str, Basis],
    ) -> None:
        self._capture, self._survey, self._subject, self._judge = capture, survey, subject, judge
        self._contests, self._bases, self.replay = contests, bases, Replay(capture.hooks)
        self._uses: dict[Any, list[tuple[int, int]]] = defaultdict(list)
        for number, contest in enumerate(contests):
            for place, (units, _) in enumerate(contest.entries):
                key = tuple((layer, own.tobytes()) for layer, own in sorted(units.items()))
                self._uses[key].append((number, place))

    def run(self, batches: Batches, values: Sequence[Mapping[str, np.ndarray] | None]) -> Sums:
        """`values` has, for each mode, what the units of each layer are set to, or None for 0."""
        sums, total = Sums(self._contests, len(values)), len(self._uses) * len(values)
        with ExitStack() as stack:
            self.replay.attach(stack)
            bar = stack.enter_context(
                progress_bar("Ablating", total * self._survey.count, "passes")
            )
            for index, (batch, numbers) in enumerate(batches):
                reading, is_known = self._survey.reading(batch, numbers)
                intact = self.replay.intact((batch := batch.with_tensors()).inputs)
                exam = Exam(self._judge, self._capture.hooks.runner, batch, intact)
                if not index:
                    self._check_read(reading, intact)
                outputs, weights = self._outputs(
                    exam, batch, reading, numbers if is_known else None
                )
                sums.add_intact(exam, weights)
                remover = Remover(reading, self._bases)
                for uses in self._uses.values():
                    units = self._contests[uses[0][0]].entries[uses[0][1]].units
                    changes = np.array([self._change(exam, remover, units, v) for v in values])
                    for number, place in uses:
                        sides = self._sides(number, place, outputs, len(weights)) * weights
                        sums.changes[number][place] += (changes @ sides.T).swapaxes(1, 2)
                        sums.weights[number][place] += sides.sum(axis=1)
                        if not place:
                            sums.baselines[number] += exam.baseline @ sides[0]
                    bar.update(len(values))
        return sums

    def _change(self, exam: Exam, remover: Remover, units: Units, values: Any) -> np.ndarray:
        try:
            scores = exam.scores(self.replay.changed(units, remover.handler(units, values)))
        except Unchanged:
            scores = exam.baseline
        return scores - exam.baseline

    def _sides(self, number: int, place: int, outputs: Outputs, count: int) -> np.ndarray:
        """Which outputs are on an entry's own side, and which on the other."""
        contest = self._contests[number]
        if (sides := contest.entries[place].sides) is None:
            return np.array([np.ones(count), np.zeros(count)])
        if (own := sides.at(outputs)) is None:
            raise not_the_same_items()
        return np.array([own == contest.target.sign, own == -contest.target.sign])

    def _outputs(
        self, exam: Exam, batch: Batch, reading: Reading, numbers: np.ndarray | None
    ) -> tuple[Outputs, np.ndarray]:
        """Where the outputs lie, and their weights. For traits, every class weighs the same."""
        kept, survey, items, samples, classes = exam.kept, self._survey, None, None, None
        if numbers is not None:
            items = survey.items(numbers)[np.nonzero(kept)[0]]
            grid, own = reading.kept.shape, kept.shape
            resampled = len(grid) == len(own) and all(t.resamples for t in self._capture.readers)
            if len(grid) > 1 and (grid == own or resampled):
                pairs = zip(np.nonzero(kept), grid, own, strict=True)
                nearest = tuple((2 * at + 1) * size // (2 * among) for at, size, among in pairs)
                samples = survey.samples(reading, numbers)[nearest]
        weights = np.ones(kept.sum())
        if self._subject.has_traits and batch.labels.size == kept.size:
            classes = self._classes(batch.labels.reshape(kept.shape)[kept])
            if not self._judge.shift:
                places = self._classes(survey.label_counts.index.to_numpy()) + 1
                counts = np.bincount(places, survey.label_counts, classes.max(initial=0) + 2)
                weights = (classes >= 0) / np.maximum(counts[classes + 1], 1)
        return Outputs(items, samples, classes), weights

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        """The dissection's class for each label, or -1."""
        found, given = self._subject.found, self._judge.classes
        assert found
        where, distinct = pd.factorize(labels)
        names = [
            given[int(each)] if given and not isinstance(each, str) and each >= 0 else str(each)
            for each in distinct
        ]
        merged = [found.provenance.relabelled.get(name, name) for name in names]
        return pd.Index(found._traits.classes).get_indexer(pd.Index(merged))[where]

    def _check_read(self, reading: Reading, intact: Any) -> None:
        """Refuse a tensor that the model ignores for another of its module, as with an LSTM."""
        for tap, reader in self._capture.readers.items():
            if tap.site.tensors > 1:
                units = {tap.name: np.arange(reader.units)}
                try:
                    output = self.replay.changed(units, Remover(reading, {}).handler(units, None))
                except Unchanged:
                    continue
                if fingerprint(output) == fingerprint(intact):
                    raise NcdError(
                        f"Removing all of layer {tap.name!r} changes nothing: the model reads "
                        "another of that module's tensors. Dissect the one that it reads, such as "
                        "'rnn:output.1.0'."
                    )
