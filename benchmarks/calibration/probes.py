"""False alarms and power of `probe`: `python -m benchmarks.calibration.probes`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import typer

import ncd


@dataclass(frozen=True)
class Scenario:
    """Simulated activations, in which groups have strong offsets of their own.

    Attributes:
        concept: `"attribute"`, `"age"` (real), `"trait"`, `"token"` (varies within a group), or
            `"site"` (goes with a label that the neurons encode).
        groups: The number of speakers, or of classes for a trait.
        share: The share of the groups, or of the samples, that have the concept.
        effect: For power, how far the concept shifts each of four neurons, where noise has sd 1.
        speakers: For a trait, the number of speakers that are held out as well.
    """

    concept: str
    groups: int
    effect: float
    samples: int = 600
    neurons: int = 32
    share: float = 0.5
    offset: float = 1
    unequal: bool = False
    sparse: bool = False
    speakers: int = 0


SCENARIOS = {
    "Attribute of 10 speakers": Scenario("attribute", 10, 2.5),
    "Attribute of 30 speakers": Scenario("attribute", 30, 1),
    "Attribute of 5 in 40 speakers": Scenario("attribute", 40, 2, share=0.125),
    "Age of 20 speakers": Scenario("age", 20, 2),
    "Trait of 12 classes, 128 neurons": Scenario("trait", 12, 3, neurons=128),
    "Trait of 16 classes, sparse units": Scenario("trait", 16, 3, offset=2, sparse=True),
    "Trait of 20 unequal classes": Scenario("trait", 20, 1.5, unequal=True),
    "Trait of 20 classes, 10 speakers": Scenario("trait", 20, 1.5, samples=1000, speakers=10),
    "Trait of 20 classes, 2 neurons": Scenario("trait", 20, 2, neurons=2),
    "Tokens in 12 unequal documents": Scenario("token", 12, 1, unequal=True),
    "Independent samples": Scenario("token", 600, 0.2, offset=0),
    "Rare concept (2%), sparse units": Scenario("token", 600, 1.5, share=0.02, sparse=True),
    "Sparse units, 30 speakers": Scenario("attribute", 30, 1.5, sparse=True),
    "200 neurons, 100 samples": Scenario("token", 100, 0.8, samples=100, neurons=200, offset=0),
    "Site within a diagnosis": Scenario("site", 40, 1),
}


def world(scenario: Scenario, seed: int, effect: float) -> tuple[Any, Any, dict[str, Any]]:
    """The activations, concepts and options of one run."""
    s, random = scenario, np.random.default_rng(seed)
    groups = np.arange(s.samples) % s.groups
    if s.unequal:
        odds = 1 / np.arange(1, s.groups + 1) ** 1.3
        groups[3 * s.groups :] = random.choice(
            s.groups, s.samples - 3 * s.groups, p=odds / sum(odds)
        )
    values = random.standard_normal((s.samples, s.neurons))
    values += s.offset * random.standard_normal((s.groups, s.neurons))[groups]
    present = random.permutation(s.groups) < s.share * s.groups
    concept: np.ndarray = present[groups]
    labels, columns = None, dict[str, np.ndarray](group=groups)
    options: dict[str, Any] = {"by": "group"}
    if s.concept == "age":
        concept = random.normal(0, 0.5, s.groups)[groups]
    elif s.concept == "token" and s.groups < s.samples:
        concept = random.random(s.samples) < random.beta(2, 2, s.groups)[groups]
    elif s.concept == "site":
        labels, options["within"] = present[groups].astype(int), "label"
        concept = (present ^ (random.permutation(s.groups) < 0.3 * s.groups))[groups]
        values += 2 * labels[:, None] * random.standard_normal(s.neurons)
    values[:, :4] += effect * concept[:, None]
    concepts: Any = ["concept"]
    if s.concept == "trait":
        labels, options, columns = groups, {}, {}
        concepts = ncd.Concepts(range(s.groups), ["concept"], present[:, None])
    else:
        columns["concept"] = concept
    if s.speakers:
        columns["speaker"], options["by"] = random.integers(s.speakers, size=s.samples), "speaker"
        values += random.standard_normal((s.speakers, s.neurons))[columns["speaker"]]
    values = np.maximum(values - 2, 0) ** 2 if s.sparse else values
    return ncd.from_arrays({"layer": values}, labels, groups=columns), concepts, options


def run(scenario: Scenario, seed: int, effect: float = 0) -> dict[str, float]:
    """What one run finds."""
    acts, concepts, options = world(scenario, seed, effect)
    table = ncd.probe(acts, concepts, sizes=[1, 8], seed=seed, **options).summary()
    one, widest = table.iloc[0], table.iloc[-1]
    return {
        "score - chance": widest["score"] - widest["chance"],
        "1 neuron": 100.0 * (one["p_value"] <= 0.05),
        "all": 100.0 * (widest["p_value"] <= 0.05),
        "adjusted": 100.0 * (table["p_adjusted"] <= 0.05).any(),
        "low": widest["low"] - widest["chance"],
        "high": widest["high"] - widest["chance"],
    }


def _misses(runs: pd.DataFrame, lead: float) -> float:
    """The percentage of intervals that do not hold this lead over chance."""
    return float(100 * ((runs["low"] > lead) | (runs["high"] < lead)).mean())


def main(
    runs: int = typer.Option(300, min=1, help="Runs per scenario. Power gets a quarter as many."),
    only: str = typer.Option("", help="Only the scenarios whose names have this text."),
    first_seed: int = typer.Option(1000, help="The tests use the seeds below 1,000."),
) -> None:
    """Print the percentages of runs with p ≤ 0.05, where nothing is encoded and where it is."""
    rows = {}
    for name, scenario in SCENARIOS.items():
        if only in name:
            seeds = range(first_seed, first_seed + runs)
            null = pd.DataFrame([run(scenario, seed) for seed in seeds])
            real = pd.DataFrame([run(scenario, seed, scenario.effect) for seed in seeds[::4]])
            lead = real["score - chance"].mean()
            rows[name] = null.drop(columns=["low", "high"]).mean().to_dict() | {
                "misses chance": _misses(null, 0),
                "planted lead": lead,
                "power": real["adjusted"].mean(),
                "misses the lead": _misses(real, lead),
            }
    error = 196 * math.sqrt(0.05 * 0.95 / runs)
    print(f"False alarms: 5 is nominal, and shows as up to {5 + error:.1f}")
    print(pd.DataFrame(rows).T.to_string(float_format="%.3g"))


if __name__ == "__main__":
    typer.run(main)
