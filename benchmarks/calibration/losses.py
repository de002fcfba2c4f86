"""How often the answer "lost" errs, on random designs: python -m benchmarks.calibration.losses

Each design has a reference of healthy speakers and three concepts with planted detectors. It is
compared twice: with healthy groups, and with groups of which some have lost part of the first
concept. For odd seeds, that loss is just what an oracle finds in 90% of the patients.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer

import ncd
from ncd.stats.constants import LEAST_LOSS
from ncd.stats.significance import LEVEL

NAMES, CLASSES, IDLE_NEURONS = ["a", "b", "c"], 24, 8
# Each setting's range. Those in `LOGARITHMIC` are even on that scale.
RANGES = {
    "controls": (5, 200),
    "groups": (2, 200),  # in a population, the speakers of its 1 to 5 groups
    "spread": (0, 0.25),  # of the healthy speakers' gains
    "tails": (0.001, 1 / 3),  # the inverse of the degrees of freedom of those gains
    "samples": (16, 200),  # of a typical speaker
    "size ratio": (1 / 3, 3),  # of the compared speakers to the controls
    "unequal": (0, 0.8),  # the standard deviation of the log of the speakers' sizes
    "rate": (0.05, 0.5),  # of the concept's rarer side
    "frames": (1, 12),  # in an item
    "dependence": (0, 0.8),  # the share of the noise that an item's frames have in common
    "strength": (0.6, 6),  # in standard deviations of the noise
    "detectors": (1, 8),
    "patients": (0.01, 0.9),  # their share of the groups
}
LOGARITHMIC = {"controls", "groups", "samples", "size ratio", "rate", "frames", "strength"}
CHOICES = {
    "reference": ["speakers"] * 5 + ["no column"] * 2 + ["population", "population of speakers"],
    "concepts": ["traits", "traits", "binary", "binary", "real"],
    "neurons": ["signed", "relu", "sparse", "heavy"],
    "concept of": ["item", "frame"],
}
_PLAIN: dict[str, Any] = {
    "reference": "speakers",
    "concepts": "binary",
    "neurons": "relu",
    "concept of": "item",
}
_PLAIN |= {"controls": 40, "groups": 40, "spread": 0.1, "tails": 0.001, "samples": 72, "rate": 0.5}
_PLAIN |= {"size ratio": 1, "unequal": 0, "frames": 1, "strength": 6, "detectors": 4}
_PLAIN |= {"patients": 0.25, "loss": 0.5}
_LUCKY: dict[str, Any] = {
    "controls": 10,
    "samples": 20,
    "groups": 5,
    "size ratio": 100,
    "spread": 0,
}
_LUCKY |= {"neurons": "signed", "detectors": 40, "dependence": 0, "loss": 1}
# Designs that are fixed in advance, by how they differ from the plain one.
CASES: dict[str, dict[str, Any]] = {
    "10 of 40 patients lose half": {},
    "total loss, 24 controls": {"controls": 24, "loss": 1},
    "total loss, 10 controls": {"controls": 10, "loss": 1},
    "total loss, 5 controls": {"controls": 5, "loss": 1},
    "half lost, no column": {"reference": "no column"},
    "five samples of the concept": {"rate": 5 / 72, "strength": 2, "loss": 1},
    "scores near the threshold": _LUCKY | {"strength": 0.55},
    "scores mostly under it": _LUCKY | {"strength": 0.35},
    "the same in a population": _LUCKY | {"strength": 0.35, "reference": "population"},
}


class Samples(NamedTuple):
    """Each sample's speaker, item and class, and its `sample × concept` values."""

    speaker: np.ndarray
    items: np.ndarray
    labels: np.ndarray
    concepts: np.ndarray


class Design:
    """The settings that a seed draws, and the data that they give."""

    def __init__(self, seed: int, fixed: dict[str, Any] | None = None) -> None:
        self.random = random = np.random.default_rng(seed)
        self.places = {name: random.random() for name in RANGES}
        self.own: dict[str, Any] = {k: str(random.choice(each)) for k, each in CHOICES.items()}
        for name, (low, high) in RANGES.items():
            place, is_log = self.places[name], name in LOGARITHMIC
            self.own[name] = low * (high / low) ** place if is_log else low + (high - low) * place
        own = self.own
        own |= fixed or {}
        own |= {k: round(own[k]) for k in ("controls", "groups", "frames", "detectors")}
        self.is_population = own["reference"].startswith("population")
        own["spread"] *= own["reference"] != "population"
        self.count = (
            min(random.integers(1, 6), own["groups"]) if self.is_population else own["groups"]
        )
        self.patients = max(round(own["patients"] * self.count), 1)
        present = np.arange(CLASSES) < max(round(own["rate"] * CLASSES), 2)
        self.table = np.array([random.permutation(present) for _ in NAMES]).T
        width = len(NAMES) * own["detectors"]
        self.concept_of = np.arange(width) % len(NAMES)
        self.signs = np.where(random.random(width) < random.choice([0, 0.5]), -1, 1)
        self.offsets = random.normal(0, random.uniform(0, 0.4), (CLASSES, width + IDLE_NEURONS))
        self.offsets *= own["concepts"] == "traits"

    def samples(self, speakers: int, size: float) -> Samples:
        """Those of speakers who have about so many each, and at least two items."""
        own, random = self.own, self.random
        sizes = size * random.lognormal(0, own["unequal"] * (speakers > 1), speakers)
        sizes = np.maximum(np.rint(sizes / own["frames"]), 2).astype(int)
        items = np.arange(sizes.sum()).repeat(own["frames"])
        speaker, count = np.arange(speakers).repeat(sizes)[items], len(items)
        source = items * own["frames"] if own["concept of"] == "item" else np.arange(count)
        # Speakers prefer different classes.
        labels = (random.beta(1, 1.5, count) * CLASSES + 7 * speaker).astype(int) % CLASSES
        concepts = {
            "traits": self.table[labels],
            "binary": random.random((count, len(NAMES))) < own["rate"],
            "real": random.normal(0.5, 0.5, (count, len(NAMES))),
        }[own["concepts"]]
        return Samples(speaker, items, labels[source], concepts[source].astype(float))

    def gains(self, *shape: int) -> np.ndarray:
        """Those of healthy speakers."""
        tails = self.own["tails"]
        noise = self.random.standard_t(1 / tails, shape) * np.sqrt(1 - 2 * tails)
        return 1 + self.own["spread"] * noise

    def values(self, samples: Samples, gains: np.ndarray) -> np.ndarray:
        """The activations of speakers with these `speaker × concept` gains."""
        own, random = self.own, self.random
        speaker, items, labels, concepts = samples
        count = len(items)
        shape, shared = (count, self.offsets.shape[1]), own["dependence"]
        noise = np.sqrt(1 - shared) * random.normal(size=shape)
        noise += np.sqrt(shared) * random.normal(size=(items[-1] + 1, shape[1]))[items]
        noise = 0.9 * noise + 0.4 * random.normal(size=(count, 1)) + self.offsets[labels]
        noise += random.normal(0, 0.3, (len(gains), shape[1]))[speaker]
        planted, driven = slice(len(self.signs)), noise.copy()
        driven[:, planted] += own["strength"] * (
            self.signs * (concepts[:, self.concept_of] - 0.5) + 0.5
        )
        fire: Callable[[np.ndarray], np.ndarray] = {
            "signed": lambda x: x,
            "relu": lambda x: x.clip(0),
            "sparse": lambda x: (x - 1 - own["strength"] / 3).clip(0),
            "heavy": lambda x: np.exp(0.7 * noise) + (x - noise).clip(0),
        }[own["neurons"]]
        values = fire(noise)
        values[:, planted] += (
            gains[speaker][:, self.concept_of] * (fire(driven) - values)[:, planted]
        )
        return values if own["neurons"] == "signed" else values.clip(0)

    def recorded(self, samples: Samples, loss: float = 0, *, is_reference: bool = False) -> Any:
        """Activations, in which the first groups are the patients."""
        speaker, kind, groups = samples.speaker, self.own["reference"], dict[str, Any]()
        gains = self.gains(speaker[-1] + 1, len(NAMES))
        gains[np.arange(len(gains)) % self.count < self.patients, 0] -= loss
        if self.own["concepts"] != "traits":
            groups |= dict(zip(NAMES, samples.concepts.T, strict=True))
        if kind != "population" and not (is_reference and kind == "no column"):
            groups["speaker"] = speaker + 1000 * is_reference
        if self.is_population and self.count > 1:
            groups["site"] = speaker % self.count
        frames = self.own["frames"]
        positions = {"positions": np.arange(len(speaker)) % frames} if frames > 1 else {}
        return ncd.from_arrays(
            {"layer": self.values(samples, gains).astype(np.float32)},
            samples.labels,
            classes=list(map(str, range(CLASSES))),
            groups=groups,
            items=samples.items,
            **positions,
        )


class Oracle:
    """Knows the planted neurons, the sampling variances, the speakers and the healthy tails.

    It estimates the centre and the spread from the controls (DerSimonian and Laird), takes its
    p-values from that statistic's true distribution, and corrects them as `ncd.answers` does.
    """

    def __init__(self, design: Design, controls: Samples, others: Samples) -> None:
        self.design, random, runs = design, design.random, 2000
        ours, theirs = self._variances(controls, others)
        seen = design.gains(runs, len(ours)) + random.normal(0, np.sqrt(ours), (runs, len(ours)))
        inverse = 1 / ours
        excess = (seen - (seen @ inverse / inverse.sum())[:, None]) ** 2 @ inverse - (len(ours) - 1)
        spreads = (excess / (inverse.sum() - inverse @ inverse / inverse.sum())).clip(0)[:, None]
        spreads *= design.own["reference"] != "population"
        precisions = 1 / (spreads + ours)
        doubts = 1 / precisions.sum(axis=1, keepdims=True)
        centres = doubts * (precisions * seen).sum(axis=1, keepdims=True)
        shares = (np.arange(len(theirs))[:, None] % design.count == range(design.count)) * 1.0
        shares /= (design.own["spread"] ** 2 + theirs)[:, None]
        shares /= shares.sum(axis=0)
        new = design.gains(runs, len(theirs)) + random.normal(
            0, np.sqrt(theirs), (runs, len(theirs))
        )
        self.distances = new @ shares - centres
        self.errors = np.sqrt((spreads + theirs) @ shares**2 + doubts)
        self.null = np.sort(self.distances / self.errors, axis=None)

    def _variances(self, *recordings: Samples) -> list[np.ndarray]:
        """Each speaker's sampling variance, given its samples. A large pilot shows the noise."""
        design = self.design
        pilot = design.samples(1, 3000 * design.own["frames"])
        values = design.values(pilot, np.ones((1, len(NAMES))))[:, : len(design.signs)]
        readout = pd.Series(values @ (design.signs * (design.concept_of == 0)))
        concept = pilot.concepts[:, 0] - pilot.concepts[:, 0].mean()
        slope = concept @ readout / (concept @ concept)
        residuals = readout - slope * concept
        residuals -= residuals.groupby(pilot.labels).transform("mean")
        sides = residuals.groupby(concept > 0).var().to_numpy()
        noise = np.sum(np.bincount(pilot.items, concept * residuals) ** 2)
        sides = sides * noise / (concept**2 @ sides[1 * (concept > 0)]) / slope**2
        found = []
        for speaker, _, _, concepts in recordings:
            own = concepts[:, 0] - pd.Series(concepts[:, 0]).groupby(speaker).transform("mean")
            squares = np.bincount(speaker, own**2)
            variances = np.bincount(speaker, own**2 * sides[1 * (own > 0)])
            # A speaker who lacks a side shows nothing.
            found.append(np.where(squares > 1e-9, variances / squares.clip(1e-9) ** 2, 1e6))
        return found

    def power(self, loss: float) -> float:
        """The share of the patients that it names."""
        design, some = self.design, slice(200)
        distances = self.distances[some] - loss * (np.arange(design.count) < design.patients)
        tested = (distances + LEAST_LOSS * design.is_population) / self.errors[some]
        p = (np.searchsorted(self.null, tested) + 1) / (len(self.null) + 1)
        limits = LEVEL / len(NAMES) * np.arange(1, design.count + 1) / design.count
        limit = np.where(np.sort(p) <= limits, limits, 0).max(axis=1, keepdims=True)
        return float(((p <= limit) & (distances <= -LEAST_LOSS))[:, : design.patients].mean())

    def loss_for(self, power: float) -> float:
        """The loss at which it has some power, or else total loss."""
        low, high = 0.0, 1.0
        for _ in range(8):
            middle = (low + high) / 2
            low, high = (middle, high) if self.power(middle) < power else (low, middle)
        return high


def run(seed: int, fixed: dict[str, Any] | None = None) -> dict[str, Any]:
    """One design's settings and outcomes."""
    warnings.simplefilter("ignore", ncd.NcdWarning)
    design = Design(seed, fixed)
    own = design.own
    controls = design.samples(own["controls"], own["samples"])
    others = design.samples(own["groups"], own["samples"] * own["size ratio"])
    oracle = Oracle(design, controls, others)
    loss = oracle.loss_for(0.9) if seed % 2 else design.random.uniform(0.1, 1)
    loss = own.get("loss", loss)
    row = {f"{name} place": place for name, place in design.places.items()} | own
    row |= {"seed": seed, "loss": loss, "oracle": oracle.power(loss), "detected": False}
    row |= {"false": False, "other concept": False, "false share": 0.0, "power": 0.0}
    reference = design.recorded(controls, is_reference=True)
    traits = ncd.Concepts(range(CLASSES), NAMES, design.table)
    by = "speaker" if not design.is_population else "site" if design.count > 1 else None
    try:
        found = ncd.dissect(
            reference, traits if own["concepts"] == "traits" else NAMES, permutations=99
        )
    except ncd.NcdError:  # too few samples on a side
        return row
    if not (ncd.answers(found)["detected"] == "yes").any():
        return row
    healthy, damaged = (
        ncd.answers(found, comparison=ncd.compare(found, acts, by, reference=reference, draws=0))
        for acts in (design.recorded(others), design.recorded(others, loss))
    )
    named = [0 if each == "all" else each for each in damaged["lost_groups"]["a"]]
    right, total = (
        sum(each < design.patients for each in named),
        damaged["lost_groups"].map(len).sum(),
    )
    return row | {
        "detected": damaged["detected"]["a"] == "yes" and damaged["lost"]["a"] != "not tested",
        "false": (healthy["lost"] == "yes").any(),
        "other concept": (damaged["lost"][NAMES[1:]] == "yes").any(),
        "false share": (total - right) / max(total, 1),
        "power": right / design.patients,
    }


def show(table: pd.DataFrame) -> None:
    """Print the rates of some designs' outcomes, in percent."""
    print(f"{len(table):,} designs. The first concept has detectors that beat chance in", end=" ")
    print(f"{table['detected'].mean():.0%}.")
    errors = table[["false", "other concept", "false share"]].astype(float)
    print(
        "false: any yes among healthy groups. other concept: a yes for one that the patients keep."
    )
    print("false share: of the groups that are named where there are patients.")
    rows = {"all": errors.mean(), "detected": errors[table["detected"]].mean()}
    for name in CHOICES:
        rows |= {f"{name}: {kind}": own.mean() for kind, own in errors.groupby(table[name])}
    print((100 * pd.DataFrame(rows).T).round(1), "\n\nfalse, by tenth of each setting's range")
    tenths = {
        k: errors["false"].groupby((10 * table[f"{k} place"]).astype(int)).mean() for k in RANGES
    }
    print((100 * pd.DataFrame(tenths).T).round(1).to_string())
    for title, own in {
        "90% or more": table[table["oracle"] >= 0.9],
        "about 90% (85% to 95%)": table[table["oracle"].between(0.85, 0.95)],
    }.items():
        parts = {"all": own, "detected": own[own["detected"]]}
        parts |= {f"detected, {k}": each for k, each in parts["detected"].groupby("reference")}
        rates = {k: [len(a), *100 * a[["oracle", "power"]].mean()] for k, a in parts.items()}
        print(f"\nPatients named, where the oracle names {title}")
        print(pd.DataFrame(rates, ["designs", "oracle", "ncd"]).T.round(1))


def main(
    designs: int = typer.Option(2000, min=1, help="How many designs to draw."),
    first_seed: int = typer.Option(0, help="The constants were chosen on seeds from 100,000."),
    cases: int = typer.Option(40, min=0, help="Runs of each of the fixed designs."),
    processes: int = typer.Option(2, min=1),
    csv: Path | None = typer.Option(None, help="Write a row per design."),
) -> None:
    """Print the false alarms and the power."""
    rates = {}
    with ProcessPoolExecutor(processes) as pool:
        table = pd.DataFrame(pool.map(run, range(first_seed, first_seed + designs), chunksize=5))
        if csv:
            table.to_csv(csv, index=False)
        show(table)
        for name, fixed in CASES.items() if cases else ():
            seeds = range(first_seed, first_seed + cases)
            table = pd.DataFrame(pool.map(partial(run, fixed=_PLAIN | fixed), seeds))
            rates[name] = 100 * table[["detected", "false", "power", "oracle"]].mean()
    print(f"\nFixed designs, {cases} runs each\n{pd.DataFrame(rates).T.round(1)}")


if __name__ == "__main__":
    typer.run(main)
