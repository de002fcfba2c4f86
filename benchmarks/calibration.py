"""Are the p-values and the false-discovery rate what they claim? `python -m benchmarks.calibration`

Each run simulates a layer whose neurons have class effects that ignore the concepts, so that the
paper's fixed threshold finds detectors in it. Null runs plant nothing; the others plant 30.
"""

from typing import Any

import numpy as np
import pandas as pd
import typer

import ncd

_LAYER = {"samples": 1000, "units": 128, "classes": 20, "concepts": 4, "class_effect": 2.0}
SCENARIOS: dict[str, dict[str, Any]] = {
    "class effects": _LAYER,
    "rare classes": _LAYER | {"rare_classes": 8},
    "correlated neurons": _LAYER | {"correlation": 0.6},
    "all three": _LAYER | {"rare_classes": 8, "correlation": 0.6},
}
DETECTORS: dict[str, dict[str, Any]] = {
    "strong": {"strength": 2},
    "near the threshold": {"strength": 1},
    "mostly under it, Pearson": {"strength": 0.5, "method": "pearson"},
}
LEVEL = 0.05
_BANDED = ("dice", "anps", "anps_global")
_THRESHOLDS = {"median_contrast": 0.15, "auroc": 0.4, "pearson": 0.35}


def null_runs(
    scenario: dict[str, Any], runs: int, permutations: int = 999, method: str = "median_contrast"
) -> dict[str, float]:
    """How often a layer without detectors is called significant."""
    rows = []
    for seed in range(runs):
        simulation = ncd.testing.simulate(**scenario, planted=0, seed=seed)
        options: dict[str, Any] = {"method": method, "permutations": permutations, "seed": seed}
        fixed = ncd.dissect(
            simulation.acts, simulation.concepts, threshold=_THRESHOLDS[method], **options
        )
        calibrated = ncd.dissect(simulation.acts, simulation.concepts, fdr=LEVEL, **options)
        rows.append(
            {
                "detectors": len(fixed.detectors),
                "p <= 0.05": fixed.evidence["p_value"].item() <= LEVEL,
                "concept p <= 0.05": (fixed.evidence["concept_p_value"].values <= LEVEL).mean(),
                "any found at FDR 0.05": len(calibrated.detectors) > 0,
            }
        )
    return {str(name): float(mean) for name, mean in pd.DataFrame(rows).mean().items()}


def planted_runs(
    scenario: dict[str, Any], runs: int, permutations: int = 999, method: str = "median_contrast"
) -> dict[str, float]:
    """The mean share of false detectors, and of planted ones found, with `fdr=0.05`."""
    false, recalled = [], []
    for seed in range(runs):
        simulation = ncd.testing.simulate(**scenario, planted=30, seed=seed)
        found = ncd.dissect(
            simulation.acts,
            simulation.concepts,
            fdr=LEVEL,
            method=method,
            permutations=permutations,
            seed=seed,
        )
        right = len(found.detectors.merge(simulation.planted))
        false.append(1 - right / len(found.detectors) if len(found.detectors) else 0)
        recalled.append(right / len(simulation.planted))
    return {"false-discovery rate": float(np.mean(false)), "recall": float(np.mean(recalled))}


def healthy_runs(
    scenario: dict[str, Any], size: int, runs: int, draws: int = 100
) -> dict[str, float]:
    """How often a healthy group of `size` samples falls below the band of a reference of 600."""
    options, below = dict(scenario), []
    method = options.pop("method", "median_contrast")
    for seed in range(runs):
        simulation = ncd.testing.simulate(
            samples=600 + 10 * size, units=256, planted=200, class_effect=0.1, seed=seed, **options
        )
        acts, concepts = simulation.acts, simulation.concepts
        values, labels = acts["layer0"].values, acts.column("label")
        reference = ncd.from_arrays({"x": values[:600]}, labels[:600])
        groups = {"g": np.arange(10).repeat(size)}
        healthy = ncd.from_arrays({"x": values[600:]}, labels[600:], groups=groups)
        found = ncd.dissect(reference, concepts, method=method, permutations=0)
        result = ncd.compare(found, healthy, "g", reference=reference, draws=draws, seed=seed)
        below.append({m: float((result[m] < result[f"{m}_healthy_low"]).mean()) for m in _BANDED})
    return {str(name): float(mean) for name, mean in pd.DataFrame(below).mean().items()}


def main(runs: int = 500, method: str = "median_contrast") -> None:
    """Print each scenario's `runs` null runs, and a fifth as many per strength of detector."""
    table = {}
    for name, scenario in SCENARIOS.items():
        table[name] = null_runs(scenario, runs, method=method)
        for strength in (4, 6, 8):
            results = planted_runs(scenario | {"strength": strength}, runs // 5, method=method)
            table[name] |= {f"{key}, strength {strength}": value for key, value in results.items()}
    print(pd.DataFrame(table).round(3).to_string())
    bands = {
        f"{name}, groups of {size}": healthy_runs(scenario, size, runs // 20)
        for name, scenario in DETECTORS.items()
        for size in (150, 600)
    }
    print("\nHealthy groups below their band (2.5% is nominal)")
    print(pd.DataFrame(bands).T.round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
