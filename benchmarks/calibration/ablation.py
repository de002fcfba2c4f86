"""Print ablation's calibration table: `python -m benchmarks.calibration.ablation`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import typer
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import ncd

CONCEPTS = 4
_ITEMS, _CLASSES = 1800, 20


class Data(NamedTuple):
    """Inputs and labels. `used` is a concept that the labels rest on, where there is one."""

    inputs: np.ndarray
    labels: np.ndarray
    used: np.ndarray | None = None


def digits(random: np.random.Generator) -> Data:
    """Scikit-learn's handwritten digits."""
    pixels, labels = load_digits(return_X_y=True)
    order = random.permutation(len(labels))
    return Data(pixels[order] / 16, labels[order])


def pairs(random: np.random.Generator) -> Data:
    """20 classes in pairs, whose members differ only in one trait, which the odd ones have."""
    labels = random.permutation(_ITEMS) % _CLASSES
    centres = random.normal(size=(_CLASSES // 2, 32))[labels // 2]
    trait = np.outer(2 * (labels % 2) - 1, random.normal(size=32))
    return Data(0.6 * (centres + trait) + random.normal(size=(_ITEMS, 32)), labels, labels % 2 == 1)


def negation(random: np.random.Generator) -> Data:
    """Two classes: the sign of input 0, which is reversed in the third where input 1 is raised."""
    inputs, negated = random.normal(size=(_ITEMS, 12)), random.random(_ITEMS) < 1 / 3
    inputs[:, 1] += 5 * negated
    return Data(inputs, ((inputs[:, 0] > 0) ^ negated).astype(int), negated)


def splits(data: Data, random: np.random.Generator) -> np.ndarray:
    """Random splits of the classes, with 30% to 50% of them on one side."""
    classes = data.labels.max() + 1
    sizes = np.rint(random.uniform(0.3, 0.5, CONCEPTS) * classes)
    return np.array([random.permutation(classes) < size for size in sizes]).T[data.labels]


def noise(data: Data, random: np.random.Generator) -> np.ndarray:
    """Coin flips."""
    return random.random((len(data.labels), CONCEPTS)) < 0.4


def idle_inputs(data: Data, _: np.random.Generator) -> np.ndarray:
    """Whether an input that the labels ignore is high."""
    return data.inputs[:, 2 : 2 + CONCEPTS] > 0.3


def planes(data: Data, random: np.random.Generator) -> np.ndarray:
    """The side of a random plane through all inputs, those that the labels rest on included."""
    heights = data.inputs @ random.normal(size=(data.inputs.shape[1], CONCEPTS))
    return heights > np.quantile(heights, 0.6, axis=0)


def used(data: Data, _: np.random.Generator) -> np.ndarray:
    """The concept that the labels rest on."""
    assert data.used is not None
    return data.used[:, None]


Maker = Callable[[Data, np.random.Generator], np.ndarray]
# For each row: the data, its concepts, the form that they take, and the arguments of `dissect`.
_LAX = {"threshold": 0.04, "permutations": 0}
ROWS: dict[str, tuple[Callable[[np.random.Generator], Data], Maker, str, dict[str, Any]]] = {
    "Digits, random splits as traits": (digits, splits, "traits", {}),
    "Pairs, random splits as traits": (pairs, splits, "traits", {"threshold": 0.15}),
    "Digits, random splits as annotations": (digits, splits, "annotations", {}),
    "Digits, random splits as probes' directions": (digits, splits, "probe", {}),
    "Digits, random splits as logistic directions": (digits, splits, "logistic", {}),
    "Digits, coin flips": (digits, noise, "annotations", _LAX),
    "Negation, idle inputs": (negation, idle_inputs, "annotations", {"threshold": 0.05}),
    "Digits, random planes": (digits, planes, "annotations", {}),
    "Negation, random planes": (negation, planes, "annotations", {}),
    "Power: the pairs' trait": (pairs, used, "traits", {"threshold": 0.15}),
    "Power: the pairs' trait as an annotation": (pairs, used, "annotations", {}),
    "Power: negation as a probe's direction": (negation, used, "probe", {}),
    "Power: negation": (negation, used, "annotations", {}),
}


def trained(inputs: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    """A network with one hidden layer of 64 ReLU neurons."""
    model = nn.Sequential(
        nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, int(labels.max()) + 1)
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.03, weight_decay=1e-3)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    return model


def run(row: str, seed: int) -> pd.DataFrame:
    """Train and dissect on 1,200 items, and ablate on the other 600."""
    make, concepts, form, options = ROWS[row]
    torch.manual_seed(seed)
    data = make(random := np.random.default_rng(seed))
    frame = pd.DataFrame(concepts(data, random)).add_prefix("c")
    inputs, labels = torch.tensor(data.inputs).float(), torch.tensor(data.labels)
    seen, unseen = (
        [(inputs[part], labels[part], {k: v.to_numpy()[part] for k, v in frame.items()})]
        for part in (slice(1200), slice(1200, None))
    )
    model = trained(*seen[0][:2])
    acts = ncd.record(model, seen, "1", check_rows=False)
    if form == "probe":
        return ncd.ablate(model, unseen, ncd.probe(acts, list(frame)), seed=seed)
    if form == "logistic":
        fits = {
            k: LogisticRegression(max_iter=500)
            .fit(acts["1"].values.astype(float), v[:1200])
            .coef_[0]
            for k, v in frame.items()
        }
        return ncd.ablate(model, unseen, {"1": pd.DataFrame(fits)}, seed=seed)
    traits = frame.groupby(data.labels).first()
    traits.columns = [f"{name}/{name}" for name in frame]
    # Tested across classes, a random split would have no detectors to ablate.
    asked, by = (traits, None) if form == "traits" else (list(frame), "item")
    restating = list(map(str, frame)) if form == "traits" else None
    found = ncd.dissect(acts, asked, by=by, exempt=restating, seed=seed, **options)
    return ncd.ablate(model, unseen, found, seed=seed) if len(found.detectors) else pd.DataFrame()


def main(
    networks: int = typer.Option(16, min=1, help="Per row. Random traits get four times as many."),
    only: str = typer.Option("", help="Print only the rows whose name has this text."),
    first_seed: int = typer.Option(1000, help="The tests use the seeds below 1,000."),
) -> None:
    """Each figure is the percentage of the signed concepts that were ablated, at p ≤ 0.05."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ncd.NcdWarning)
    print("| Concepts | Tested | Zero | Mean | `p_selective` | Random neurons | Any `p_adjusted` |")
    for row in (row for row in ROWS if only in row):
        seeds = range(first_seed, first_seed + networks * (4 if row.endswith("traits") else 1))
        table = pd.concat([run(row, seed) for seed in seeds], keys=seeds)
        passed = table.filter(regex="^p_") <= 0.05
        by_mode = passed["p_value"].groupby(table["mode"]).mean()
        shares = [by_mode["zero"], by_mode["mean"], *passed[["p_selective", "p_neurons"]].mean()]
        shares.append(passed["p_adjusted"].groupby(level=0).any().mean())
        cells = [row, len(table) // 2, *(f"{100 * share:.1f}" for share in shares)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
