"""Simulated activations of the paper's size: 31 classes, 11 concepts in two families."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ncd

SAMPLES, CLASSES, GROUPS = 85_000, 31, 114
LAYERS = ("fc1", "fc2", "fc3")


def concepts() -> ncd.Concepts:
    """Five concepts over the first 10 classes, and six over the other 21."""
    random, table = np.random.default_rng(0), np.full((CLASSES, 11), np.nan)
    for column in range(11):
        rows = np.arange(10) if column < 5 else np.arange(10, CLASSES)
        table[rows, column] = random.permutation(len(rows)) < len(rows) // 2
    names = [f"{'vowel' if column < 5 else 'consonant'}:{column:02}" for column in range(11)]
    return ncd.Concepts(range(CLASSES), names, table)


def layer(samples: int, units: int, *, signed: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Values with class effects, and their labels in random order."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASSES, size=samples)
    values = random.standard_normal((samples, units), np.float32)
    for label, means in enumerate(2 * random.standard_normal((CLASSES, units), np.float32)):
        values[labels == label] += means
    return values if signed else np.maximum(values, 0, out=values), labels


def record(
    batches: Iterator[Any] | list[Any], store: Path, layers: int = len(LAYERS)
) -> ncd.Activations:
    """Record batches whose columns are shared out among the layers."""
    from torch import nn

    def forward(model: nn.Module, values: Any) -> None:
        for module, part in zip(model.children(), values.chunk(layers, 1), strict=True):
            module(part)

    model = nn.ModuleDict({name: nn.Identity() for name in LAYERS[:layers]})
    return ncd.record(model, batches, "*", store=store, forward=forward)
