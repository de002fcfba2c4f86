"""Simulated activations in which the true detectors are known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ncd.concepts import Concepts
from ncd.core.checks import whole_number
from ncd.core.display import Display, Shown, Table, counted
from ncd.core.errors import NcdError
from ncd.store.activations import Activations
from ncd.store.arrays import from_arrays


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Shown):
    """Simulated activations, with the detectors that were planted in them.

    Attributes:
        acts: The activations.
        concepts: The concept table.
        planted: A row per true detector: `layer, unit, family, concept, sign`.

    Example:
        >>> simulation = ncd.testing.simulate(planted=3)
        >>> simulation.planted["concept"].tolist()
        ['concept0', 'concept1', 'concept2']
    """

    acts: Activations
    concepts: Concepts
    planted: pd.DataFrame

    def _display(self) -> Display:
        acts, table = self.acts, self.concepts
        rows = [
            ["acts", f"{counted(len(acts), 'sample')} in {counted(len(acts.layers), 'layer')}"],
            [
                "concepts",
                f"{counted(len(table.names), 'concept')} of {len(table.classes):,} classes",
            ],
            ["planted", counted(len(self.planted), "detector")],
        ]
        return Display(["Simulated activations with planted detectors"], [Table((), rows)])


def simulate(
    *,
    samples: int = 2000,
    units: int = 64,
    layers: int = 1,
    classes: int = 12,
    concepts: int = 3,
    planted: int = 12,
    strength: float = 6.0,
    class_effect: float = 0.0,
    correlation: float = 0.0,
    rare_classes: int = 0,
    signed: bool = False,
    groups: int = 4,
    seed: int = 0,
) -> Simulation:
    """Simulate layers of noisy neurons, some of which detect a concept.

    Args:
        samples: The number of samples.
        units: The number of units per layer.
        layers: The number of layers, named `layer0` and so on.
        classes: The number of classes.
        concepts: The number of concepts. Each is a random half of the classes.
        planted: The number of detectors per layer.
        strength: What a detector adds on its side of its concept, in units of the noise.
        class_effect: The spread of each neuron's class means, which ignore the concepts.
        correlation: The share of the noise and class effects that all neurons have in common.
        rare_classes: How many classes have only five samples.
        signed: Whether to leave out the ReLU.
        groups: The number of values of the group `"group"`.
        seed: Seeds everything.

    Example:
        >>> simulation = ncd.testing.simulate(layers=2, planted=5)
        >>> simulation.acts.layers, len(simulation.planted)
        (['layer0', 'layer1'], 10)
    """
    counts = {"units": units, "layers": layers, "concepts": concepts, "groups": groups}
    for name, count in counts.items():
        whole_number(name, count, 1)
    if not 0 <= correlation <= 1:
        raise NcdError(f"`correlation` must be from 0 to 1, not {correlation!r}.")
    whole_number("classes", classes, 3)
    whole_number("planted", planted, 0, units)
    whole_number("rare_classes", rare_classes, 0, classes - 1)
    whole_number("samples", samples, 5 * classes)
    random = np.random.default_rng(seed)
    present = _distinct_halves(random, classes, concepts)
    names = [f"class{index}" for index in range(classes)]
    table = Concepts(names, [f"concept{index}" for index in range(concepts)], present.astype(float))
    common = np.arange(samples - 5 * rare_classes) % (classes - rare_classes) + rare_classes
    labels = random.permutation(np.append(np.arange(rare_classes).repeat(5), common))

    def noise(rows: int) -> np.ndarray:
        own, shared = (random.standard_normal((rows, width), np.float32) for width in (units, 1))
        return own * (1 - correlation) ** 0.5 + shared * correlation**0.5

    arrays, truth = {}, []
    for layer in (f"layer{index}" for index in range(layers)):
        means = class_effect * noise(classes)
        for index, unit in enumerate(np.sort(random.choice(units, planted, replace=False))):
            concept, sign = index % concepts, random.choice([1, -1])
            means[:, unit] += strength * (present[:, concept] == (sign > 0))
            truth.append((layer, unit, "all", table.names[concept], sign))
        values = noise(samples)
        values += means[labels]
        arrays[layer] = values if signed else np.maximum(values, 0, out=values)
    membership = {"group": random.integers(groups, size=samples)}
    return Simulation(
        from_arrays(arrays, labels, classes=names, groups=membership),
        table,
        pd.DataFrame(truth, columns=["layer", "unit", "family", "concept", "sign"]),
    )


def _distinct_halves(random: np.random.Generator, classes: int, count: int) -> np.ndarray:
    """`class × concept` splits, no two of them identical or complementary."""
    halves: dict[bytes, np.ndarray] = {}
    for _ in range(100 * count):
        half = random.permutation(classes) < classes // 2
        halves.setdefault((half ^ half[0]).tobytes(), half)
        if len(halves) == count:
            return np.column_stack(list(halves.values()))
    raise NcdError(f"{classes} classes are too few for {count} distinct concepts. Raise `classes`.")
