"""Print the calibration of `explain` on simulated neurons: `python -m benchmarks.formulas`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import typer
from scipy import signal

import ncd

_SAMPLES, _NEURONS = 20_000, 64
# Each sample's unit, and the functions that draw columns of concepts and of noise.
World = tuple[np.ndarray, Callable[[int], np.ndarray], Callable[[int], np.ndarray]]


def _world(
    random: np.random.Generator,
    units: int = _SAMPLES,
    spread: float = 0,
    memory: float = 0,
    offsets: float = 0,
    share: float = 0.02,
    of_units: bool = False,
    floor: float = -np.inf,
) -> World:
    """Units differ in size by `spread` and in mean by `offsets`; `memory` links neighbours."""
    sizes = np.exp(spread * random.normal(size=units))
    unit = np.searchsorted(np.cumsum(sizes) / sizes.sum(), (np.arange(_SAMPLES) + 0.5) / _SAMPLES)

    def field(columns: int) -> np.ndarray:
        fresh = random.standard_normal((_SAMPLES, columns), np.float32)
        own = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], fresh, axis=0)
        return (own + offsets * random.normal(size=(units, columns))[unit]) / np.hypot(1, offsets)

    def concepts(columns: int) -> np.ndarray:
        values = random.random((units, columns))[unit] if of_units else field(columns)
        return values > np.quantile(values, 1 - share, axis=0)

    return unit, concepts, lambda columns: np.maximum(field(columns), floor)


WORLDS: dict[str, Callable[..., Any]] = {
    "independent samples": _world,
    "dependent samples, 200 items": partial(_world, units=200, memory=0.9, offsets=0.5),
    "10 speakers": partial(_world, units=10, memory=0.9, offsets=0.5),
    "attributes of 10 speakers": partial(_world, units=10, offsets=1, of_units=True, share=0.4),
    "attributes of 30 speakers": partial(_world, units=30, offsets=1, of_units=True, share=0.3),
    "the same, of unequal sizes": partial(
        _world, units=30, offsets=1, of_units=True, share=0.3, spread=1
    ),
    "dependent samples, unequal items": partial(
        _world, units=200, memory=0.9, offsets=0.5, spread=1
    ),
    "sparse neurons": partial(_world, units=200, memory=0.9, floor=3),
    "concepts of 10 samples": partial(_world, share=10 / _SAMPLES),
}


def _run(name: str, seed: int, concepts: int) -> dict[str, float]:
    """Neurons of noise, of the concept `c0`, weak and strong, and of `(c0 | c1) & ~c2`."""
    random = np.random.default_rng(seed)
    unit, draw, noise = WORLDS[name](random)
    present = draw(concepts)
    # The third concept takes a third of the other two away, or it would not matter.
    either = np.flatnonzero(present[:, 0] | present[:, 1])
    present[either[np.arange(len(either)) * 30 // len(either) % 3 == 0], 2] = True
    frame = pd.DataFrame(present).add_prefix("c")
    annotations = ncd.Annotations(frame, on="sample")
    planted: Any = frame.eval("(c0 | c1) & ~c2")

    def explained(values: np.ndarray, top: float) -> pd.DataFrame:
        acts = ncd.from_arrays({"layer": values}, items=unit)
        return ncd.explain(acts, annotations, top=top, seed=seed).dropna()

    null, wide = (explained(noise(_NEURONS), top) for top in (0.005, 0.1))
    weak, single, three = (
        explained(noise(8) + strength * each.to_numpy()[:, None], each.mean())
        for strength, each in ((1, frame["c0"]), (3, frame["c0"]), (3, planted))
    )
    return {
        "noise: p ≤ 0.05": (null["p_value"] <= 0.05).mean(),
        "p ≤ 0.01": (null["p_value"] <= 0.01).mean(),
        "one term": (null["formula"] == null["concept"]).mean(),
        "top=0.1: p ≤ 0.05": (wide["p_value"] <= 0.05).mean(),
        "top=0.1: one term": (wide["formula"] == wide["concept"]).mean(),
        "weak: p ≤ 0.05": (weak["p_value"] <= 0.05).sum() / 8,
        "strong: p ≤ 0.05": (single["p_value"] <= 0.05).sum() / 8,
        "exact": (single["formula"] == "c0").sum() / 8,
        "longer": (single["formula"] != single["concept"]).sum() / 8,
        "three terms: exact": sum(planted.eq(frame.eval(f)).all() for f in three["formula"]) / 8,
    }


def main(
    runs: int = typer.Option(30, min=1, help="Data sets per row, each with 64 neurons of noise."),
    concepts: int = typer.Option(30, min=3, help="How many concepts there are to choose from."),
) -> None:
    """Each figure is a percentage of the neurons. For noise, it is of those with a formula."""
    rows = {
        name: pd.DataFrame(_run(name, seed, concepts) for seed in range(runs)).mean()
        for name in WORLDS
    }
    print((100 * pd.DataFrame(rows).T).to_string(float_format="%.1f"))


if __name__ == "__main__":
    typer.run(main)
