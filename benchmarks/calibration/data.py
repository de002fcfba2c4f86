"""Simulated recordings with the traits of real ones, in which the true detectors are known."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

import ncd


@dataclass(frozen=True)
class Scenario:
    """A kind of data. Effects and strengths are in units of the noise.

    Attributes:
        items: The number of items in each class.
        long_tail: Whether class sizes fall to a twentieth of `3 * items`. The first concept then
            has the rarest quarter of the classes, which is the hardest case.
        frames: An item has from half as many to this many samples, which share 80% of their noise.
        speakers: How many there are. Each has an offset per neuron, and one per neuron and class.
        one_class_each: Whether a speaker's items are all of one class, as with a diagnosis.
        lean: The share of a speaker's items that keep to one side of the first concept.
        class_effect: The spread of each neuron's class means, which ignore the concepts.
        settings: Arguments of `dissect` that a user with such data would give.
    """

    classes: int = 20
    items: int = 40
    long_tail: bool = False
    frames: int = 1
    speakers: int = 0
    one_class_each: bool = False
    lean: float = 0
    units: Literal["relu", "signed", "sparse", "heavy-tailed"] = "relu"
    layers: int = 1
    width: int = 128
    class_effect: float = 0.7
    settings: dict[str, Any] = field(default_factory=dict)


class World:
    """One model and concept table, from which any number of recordings can be drawn.

    The first `planted` units of the first layer detect a concept, by `strength`.
    """

    def __init__(
        self, scenario: Scenario, seed: int, planted: int = 0, strength: float = 0
    ) -> None:
        self.scenario, self._random = scenario, np.random.default_rng(seed)
        classes, count = scenario.classes, 1 if scenario.classes == 2 else 3
        present = np.column_stack(
            [self._random.permutation(classes) < classes / 2 for _ in range(count)]
        )
        self.sizes = np.full(classes, scenario.items)
        if scenario.long_tail:
            self.sizes = np.rint(3 * scenario.items / np.geomspace(1, 20, classes)).astype(int)
            present[:, 0] = np.arange(classes) >= 0.75 * classes - 0.5
        self.concepts = ncd.Concepts(range(classes), list("abc")[:count], present.astype(float))
        self._means = scenario.class_effect * self._noise(classes)
        self._signal = np.zeros_like(self._means)
        self._signal[:, :planted] = strength * present[:, np.arange(planted) % count]

    def record(self, copies: int = 1, kept: Any = 1) -> ncd.Activations:
        """Draw the items `copies` times, numbered by the group `copy`, with a share of the signal.

        `kept` is one share, or a column with one per item.
        """
        scenario, random = self.scenario, self._random
        labels = np.tile(np.arange(scenario.classes).repeat(self.sizes), copies)
        groups = {"copy": np.arange(copies).repeat(self.sizes.sum())}
        values = (self._means[labels] + kept * self._signal[labels]).astype(np.float32)
        if speakers := scenario.speakers:
            own = random.integers(speakers, size=len(labels))
            if scenario.one_class_each:
                own = own - own % scenario.classes + labels
            sided = own - own % 2 + self.concepts.matrix[labels, 0].astype(int)
            own = np.where(random.random(len(own)) < scenario.lean, sided, own)
            own = groups["speaker"] = own + speakers * groups["copy"]
            values += 0.7 * self._noise(copies * speakers)[own]
            pairs = np.unique(own * scenario.classes + labels, return_inverse=True)[1]
            values += 0.3 * self._noise(pairs.max() + 1)[pairs]
        lengths = random.integers((scenario.frames + 1) // 2, scenario.frames + 1, len(labels))
        items, shared = np.arange(len(labels)).repeat(lengths), 0.8 * (scenario.frames > 1)
        values = (values + shared**0.5 * self._noise(len(labels)))[items]
        values += (1 - shared) ** 0.5 * self._noise(len(items))
        if scenario.units in ("relu", "sparse"):
            values = np.maximum(values - 2.5 * (scenario.units == "sparse"), 0)
        layers = dict(enumerate(np.split(values, scenario.layers, axis=1)))
        groups = {name: each[items] for name, each in groups.items()}
        return ncd.from_arrays(layers, labels[items], groups=groups, items=items)  # type: ignore[arg-type]

    def _noise(self, rows: int) -> np.ndarray:
        """Values of spread 1, a fifth of whose variance is common to all neurons."""
        shape = (rows, self.scenario.layers * self.scenario.width)
        if self.scenario.units == "heavy-tailed":
            own = (self._random.standard_t(3, shape) / 3**0.5).astype(np.float32)
        else:
            own = self._random.standard_normal(shape, np.float32)
        return 0.8**0.5 * own + 0.2**0.5 * self._random.standard_normal((rows, 1), np.float32)
