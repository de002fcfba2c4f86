"""The second pass of an ablation, which removes every set from every batch and sums the damage."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd

from ncd.capture.fingerprints import fingerprint
from ncd.core.errors import NcdError
from ncd.core.progress import progress_bar
from ncd.intervention.first_pass import FirstPass
from ncd.intervention.outcomes import MEASURES, Criterion, OutputScorer
from ncd.intervention.removal import BatchLayout, Remover, Unchanged, Units
from ncd.intervention.replay import Replay
from ncd.intervention.sides import UnitSet
from ncd.store.bases import Basis

# What the units of each layer are set to, or None for 0.
Fill = Mapping[str, np.ndarray] | None


class SecondPass:
    """Building it runs every batch without each set, once with each of the `fills`.

    It keeps weighted sums over the outputs. A side is on or off, and measures are as in
    `OutputScorer.scores`.

    Attributes:
        changes: `set × fill × side × measure`.
        weights: `set × side`.
        baselines: `set × measure`: the intact model on the set's own side.
        truths: How often each class was the right answer.
        replay: What ran the model.
    """

    def __init__(
        self,
        first: FirstPass,
        criterion: Criterion,
        sets: Sequence[UnitSet],
        bases: Mapping[str, Basis],
        fills: Sequence[Fill],
    ) -> None:
        self._capture, self.replay = first.capture, Replay(first.capture.hooks)
        self.changes = np.zeros((len(sets), len(fills), 2, 4))
        self.weights, self.baselines = np.zeros((len(sets), 2)), np.zeros((len(sets), 4))
        self.truths, self._guesses = Counter[Hashable](), Counter[Hashable]()
        # The intact model's measures on all outputs, and then the number of those.
        self._weighted, self._plain = np.zeros(5), np.zeros(5)
        # Sets that have the same units are removed once.
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for number, each in enumerate(sets):
            alike[frozenset((k, own.tobytes()) for k, own in each.units.items())].append(number)
        with ExitStack() as stack:
            self.replay.attach(stack)
            passes = len(alike) * len(fills) * first.count
            bar = stack.enter_context(progress_bar("Ablating", passes, "passes"))
            for index, (batch, items) in enumerate(first.batches):
                layout, is_known = first.layout(batch, items)
                intact = self.replay.intact((batch := batch.with_tensors()).inputs)
                scorer = OutputScorer(criterion, first.capture.hooks.runner, batch, intact)
                if not index:
                    self._check_read(layout, intact)
                outputs = first.locate(scorer.kept, batch, layout, items if is_known else None)
                weights = np.ones(scorer.kept.sum())
                if outputs.classes is not None and not criterion.shift:
                    weights = first.weights(outputs.classes)
                self._add_intact(scorer, weights)
                remover = Remover(layout, bases)
                for numbers in alike.values():
                    units = sets[numbers[0]].units
                    changes = np.array([self._change(scorer, remover, units, f) for f in fills])
                    for number in numbers:
                        sides = sets[number].on_and_off(outputs, len(weights)) * weights
                        self.changes[number] += (changes @ sides.T).swapaxes(1, 2)
                        self.weights[number] += sides.sum(axis=1)
                        self.baselines[number] += scorer.baseline @ sides[0]
                    bar.update(len(fills))

    def intact_measures(self) -> dict[Hashable, float]:
        """The `MEASURES` on all outputs. Only the accuracy is weighted."""
        accuracy = self._weighted[1] / max(self._weighted[-1], 1e-30)
        others = self._plain[2:-1] / max(self._plain[-1], 1e-30)
        return dict(zip(MEASURES, map(float, (accuracy, *others)), strict=True))

    def accuracy_and_chance(self) -> tuple[float, float]:
        """The intact model's accuracy, and that of its answers if they were permuted."""
        agreements = sum(count * self._guesses[truth] for truth, count in self.truths.items())
        return self._plain[1] / self._plain[-1], agreements / max(self.truths.total(), 1) ** 2

    def _add_intact(self, scorer: OutputScorer, weights: np.ndarray) -> None:
        scores = np.vstack([scorer.baseline, np.ones(len(weights))])
        self._weighted += scores @ weights
        self._plain += scores.sum(axis=1)
        if scorer.truth is not None:
            self.truths.update(pd.Series(scorer.truth).value_counts().to_dict())
            self._guesses.update(pd.Series(scorer.guesses).value_counts().to_dict())

    def _change(
        self, scorer: OutputScorer, remover: Remover, units: Units, fill: Fill
    ) -> np.ndarray:
        try:
            scores = scorer.scores(self.replay.changed(units, remover.handler(units, fill)))
        except Unchanged:
            scores = scorer.baseline
        return scores - scorer.baseline

    def _check_read(self, layout: BatchLayout, intact: Any) -> None:
        """Refuse a tensor that the model ignores for another of its module, as with an LSTM."""
        for tap, reader in self._capture.readers.items():
            if tap.site.tensors > 1:
                units = {tap.name: np.arange(reader.units)}
                try:
                    output = self.replay.changed(units, Remover(layout, {}).handler(units, None))
                except Unchanged:
                    continue
                if fingerprint(output) == fingerprint(intact):
                    raise NcdError(
                        f"Removing all of layer {tap.name!r} changes nothing: the model reads "
                        "another of that module's tensors. Dissect the one that it reads, such as "
                        "'rnn:output.1.0'."
                    )
