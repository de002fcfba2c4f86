"""A simulated lab: a model, its batches, and the results that later calls start from.

Its shapes are none that the code was tuned to: two layers of 700 units, 23 unequal classes of which
speakers lack some, and 50 speakers.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import ncd

CLASSES, SPEAKERS, INPUTS, UNITS = 23, 50, 40, 700
LAYERS = ["1", "3"]
COLUMNS = ["loud", "pitch", "style"]
# How the commands, which run in other processes, are told the number of samples.
SAMPLES_VARIABLE = "NCD_BENCHMARK_SAMPLES"


def model() -> nn.Module:
    """A network with random weights."""
    torch.manual_seed(0)
    hidden = (nn.Linear(INPUTS, UNITS), nn.ReLU(), nn.Linear(UNITS, UNITS), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(UNITS, CLASSES)).eval()


def concepts() -> ncd.Concepts:
    """Seven traits, in two families."""
    table = np.random.default_rng(0).permuted(np.tile(np.arange(CLASSES) < 9, (7, 1)), axis=1).T
    return ncd.Concepts(range(CLASSES), [f"{'ab'[k % 2]}:{k}" for k in range(7)], table)


def batches(samples: int | None = None, seed: int = 0) -> list[Any]:
    """Inputs that carry the traits, three attributes of single samples, and noise."""
    samples = samples or int(os.environ[SAMPLES_VARIABLE])
    random, shares = np.random.default_rng(seed), 1 / np.arange(3, CLASSES + 3)
    labels = random.choice(CLASSES, samples, p=shares / shares.sum())
    loud, pitch, style = random.random(samples) < 0.2, *random.random((2, samples))
    causes = np.c_[concepts().matrix[labels], loud, pitch, style < 0.25]
    inputs = 2 * causes @ np.eye(causes.shape[1], INPUTS) + random.normal(0, 0.4, (samples, INPUTS))
    groups = {
        "speaker": SPEAKERS * seed + np.arange(samples) * SPEAKERS // samples,
        "loud": loud,
        "pitch": pitch,
        "style": np.array(["read", "sung", "said", "told"])[(4 * style).astype(int)],
    }
    x = torch.from_numpy(inputs).float()
    return [
        (x[rows], labels[rows], {name: values[rows] for name, values in groups.items()})
        for rows in (slice(start, start + 500) for start in range(0, samples, 500))
    ]


class Lab:
    """What is needed is made on first use. With `stored`, recordings are on disk."""

    def __init__(self, folder: Path, samples: int, stored: bool) -> None:
        self.folder, self.samples, self.stored = folder, samples, stored
        self.model, self.batches, self.concepts = model(), batches(samples), concepts()
        self.ratings = pd.Series(np.random.default_rng(0).random(SPEAKERS)).rename_axis("speaker")

    def into(self, name: str) -> dict[str, Any]:
        """The arguments that put a recording where this lab keeps them."""
        return {"store": self.folder / name, "overwrite": True} if self.stored else {}

    @cached_property
    def acts(self) -> ncd.Activations:
        """The recording."""
        return ncd.record(self.model, self.batches, LAYERS, **self.into("acts.zarr"))

    @cached_property
    def held_out(self) -> ncd.Activations:
        """As many samples of other speakers."""
        others = batches(self.samples, seed=1)
        return ncd.record(self.model, others, LAYERS, **self.into("held-out.zarr"))

    @cached_property
    def found(self) -> ncd.Dissection:
        """The dissection of the traits."""
        return ncd.dissect(self.acts, self.concepts, threshold=0.12, histograms=True)

    @cached_property
    def annotated(self) -> ncd.Dissection:
        """The dissection of the attributes."""
        return ncd.dissect(self.acts, COLUMNS)

    @cached_property
    def compared(self) -> Any:
        """The speakers, without a band."""
        return ncd.compare(self.found, self.acts, "speaker")

    @cached_property
    def probes(self) -> ncd.Probes:
        """The probes of the attributes."""
        return ncd.probe(self.acts, COLUMNS[:2])

    @cached_property
    def ablated(self) -> pd.DataFrame:
        """One trait's ablation, on the first batches."""
        return ncd.ablate(self.model, self.batches[:4], self.found, concepts=["a:0"], draws=19)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The attributes, which are also written to `table.csv`."""
        table = self.acts.samples.set_index("item")[COLUMNS]
        ncd.tables.write_csv(table, self.folder / "table.csv", overwrite=True)
        return table
