"""How often each column of `ncd.answers` errs: python -m benchmarks.calibration.answers

The simulated classes come in pairs. The concept "needed" tells each pair apart, "idle" has neurons
that the model ignores, and two more concepts mean nothing. Of 100 speakers, only the first is
damaged: it keeps 30% of the response to "needed".
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import nn

import ncd
from ncd.answering.verdicts import losses
from ncd.stats.significance import healthy_range

RUNS, CLASSES, UNITS, PER_SPEAKER = 30, 24, 32, 120
NAMES = ["needed", "idle", "null1", "null2"]


def run(seed: int, traits: bool) -> dict[tuple[str, str], bool]:
    """Whether each question gave any false finding, and whether it found what was planted."""
    random = np.random.default_rng(seed)
    table = random.permuted(np.tile(np.arange(CLASSES) % 2, (len(NAMES), 1)), axis=1).T
    table[:, 0] = np.arange(CLASSES) % 2
    means = random.normal(0, 1.5, (CLASSES // 2, UNITS)).repeat(2, axis=0)
    means[:, :8] = 0

    def batch(speakers: int, kept: float = 1) -> Any:
        speaker, place = np.divmod(np.arange(speakers * PER_SPEAKER), PER_SPEAKER)
        labels = place % CLASSES
        has = table[labels].astype(bool)
        if not traits:
            has[:, 1:] = random.random((len(labels), 3)) < 0.5
        strength = random.normal(5, 0.25, (speakers, 2))
        strength[0, 0] *= kept
        values = random.normal(size=(len(labels), UNITS)) + means[labels]
        values[:, :8] += (strength[speaker] * has[:, :2]).repeat(4, axis=1)
        groups = {"speaker": speaker} | dict(zip(NAMES, has.T, strict=True))
        return torch.tensor(values).float(), torch.tensor(labels), groups

    reference, readout = batch(40), nn.Linear(UNITS, CLASSES).requires_grad_(False)
    centres = torch.stack([reference[0][reference[1] == k].relu().mean(0) for k in range(CLASSES)])
    centres[:, 4:8] = 0
    readout.weight[:], readout.bias[:] = centres, -centres.square().sum(1) / 2
    model = nn.Sequential(nn.ReLU(), readout)
    acts, others = (ncd.record(model, [each], "0") for each in (reference, batch(100, 0.3)))
    concepts = ncd.Concepts(range(CLASSES), NAMES, table) if traits else NAMES
    found = ncd.dissect(acts, concepts, by="speaker")
    answers = ncd.answers(
        found,
        probes=ncd.probe(acts, concepts, by="speaker"),
        comparison=ncd.compare(found, others, "speaker", reference=acts),
    )
    yes, outcome = answers == "yes", {}
    for question in ("detected", "encoded"):
        outcome[question, "false"] = bool(yes.loc[NAMES[2:], question].any())
        outcome[question, "found"] = bool(yes.loc["needed", question])
    lost = {(name, group) for name, groups in answers["lost_groups"].items() for group in groups}
    outcome["lost", "false"] = bool(lost - {("needed", 0)})
    return outcome | {("lost", "found"): ("needed", 0) in lost}


def false_losses(freedom: int, stand_ins: int, groups: int) -> float:
    """The share of 1,000 comparisons that name a healthy group, if ANPS follows Student's t."""
    random, dims = np.random.default_rng(0), ("group", "concept", "sign")

    def healthy(count: int) -> np.ndarray:
        noise = random.standard_t(freedom, (count, 3, 2)) / np.sqrt(freedom / (freedom - 2))
        return np.minimum(1 + 0.04 * noise, 1)

    def names_one() -> bool:
        typical, low, _ = healthy_range(healthy(stand_ins))
        band = {"anps_healthy": (dims[1:], typical), "anps_healthy_low": (dims[1:], low)}
        comparison = xr.Dataset({"anps": (dims, healthy(groups)), **band}, {"concept": NAMES[:3]})
        return bool(losses(comparison, NAMES)["lost"].any())

    return float(np.mean([names_one() for _ in range(1000)]))


def main() -> None:
    """Print how many runs had a false finding, and how many found what was planted."""
    warnings.simplefilter("ignore", ncd.NcdWarning)
    counts = {
        kind: pd.DataFrame([run(seed, kind == "traits") for seed in range(RUNS)]).sum()
        for kind in ("traits", "annotations")
    }
    print(f"Of {RUNS} runs:\n{pd.DataFrame(counts)}")
    for freedom in (30, 5, 3):
        rates = {(n, g): false_losses(freedom, n, g) for n in (39, 100) for g in (2, 100)}
        print(f"False losses by (stand-ins, groups), with {freedom} degrees of freedom: {rates}")


if __name__ == "__main__":
    main()
