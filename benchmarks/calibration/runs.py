"""One seeded run of each measurement. Every value is a share, to be averaged over the runs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import ncd
from benchmarks.calibration.data import Scenario, World

LEVEL = 0.05
PLANTED = 24
# So low that chance gets detectors in every scenario. A test without any cannot raise an alarm.
LOW_THRESHOLD = 0.05
_BANDED = ("dice", "concept_dice", "anps", "anps_global")

_TWO = Scenario(classes=2, items=60, class_effect=0, settings={"permutations": 199})
SCENARIOS = {
    "equal classes": Scenario(),
    "long tail": Scenario(long_tail=True),
    "long tail, noise alone": Scenario(long_tail=True, class_effect=0, width=512),
    "two classes": _TWO,
    "two classes, 20 to 1": replace(_TWO, long_tail=True),
    "two classes, 16 speakers": replace(_TWO, speakers=16, one_class_each=True, frames=4),
    "two classes in each speaker": replace(
        _TWO, speakers=12, frames=4, settings=_TWO.settings | {"by": "speaker"}
    ),
    "alike frames": Scenario(items=10, frames=10, long_tail=True),
    "speakers differ": Scenario(speakers=12, settings={"by": "speaker"}),
    "speakers take sides": Scenario(speakers=60, lean=0.8, settings={"by": "speaker"}),
    "signed": Scenario(units="signed", long_tail=True),
    "sparse": Scenario(units="sparse", long_tail=True, settings={"method": "pearson"}),
    "heavy-tailed": Scenario(units="heavy-tailed", long_tail=True),
    "12 layers": Scenario(layers=12, width=48),
}

_SMALL = Scenario(classes=12, items=12, width=64)
_SPEAKER = replace(_SMALL, speakers=1)
_WEAK = replace(_SMALL, units="signed", class_effect=0, width=256)
# Each has the reference's number of copies, the planted strength, and the column that stands in.
BANDS = {
    "independent samples": (_SMALL, 8, 3.0, "item"),
    "long tail": (replace(_SMALL, long_tail=True, items=20), 4, 3.0, "item"),
    "two classes": (replace(_SMALL, classes=2, items=40), 8, 3.0, "item"),
    "alike frames": (replace(_SMALL, items=3, frames=10), 10, 3.0, "item"),
    "speakers differ": (_SPEAKER, 40, 3.0, "copy"),
    "signed": (replace(_SPEAKER, units="signed"), 40, 3.0, "copy"),
    "sparse": (replace(_SPEAKER, units="sparse", settings={"method": "pearson"}), 40, 4.0, "copy"),
    "heavy-tailed": (replace(_SPEAKER, units="heavy-tailed"), 40, 3.0, "copy"),
    "12 layers": (replace(_SMALL, layers=12, width=32), 8, 3.0, "item"),
    "scores near the threshold": (_WEAK, 4, 0.52, "item"),
    "scores mostly under it": (_WEAK, 4, 0.42, "item"),
}


def _dissect(world: World, acts: ncd.Activations, **options: Any) -> ncd.Dissection:
    return ncd.dissect(
        acts, world.concepts, histograms=False, **(world.scenario.settings | options)
    )


def without_detectors(scenario: Scenario, seed: int) -> dict[str, float]:
    """The false alarms on data whose neurons ignore the concepts."""
    world = World(scenario, seed)
    acts = world.record()
    found = _dissect(world, acts, threshold=LOW_THRESHOLD, seed=seed)
    families, concepts = found.summary(), found.summary("concept")
    # The shuffled control asks whether the labels matter at all, so here no class has an effect.
    noise = World(replace(scenario, class_effect=0), seed).record()
    untested = _dissect(world, noise, threshold=LOW_THRESHOLD, permutations=0)
    shuffled = ncd.shuffled_control(untested, noise, seed=seed)
    return {
        "has detectors": len(found.detectors) > 0,
        "p": (families["p_value"] <= LEVEL).mean(),
        "p, first concept": (concepts.query("concept == 'a'")["p_value"] <= LEVEL).mean(),
        "p_adjusted": bool(families["p_adjusted"].min() <= LEVEL),
        "p_adjusted, concepts": bool(concepts["p_adjusted"].min() <= LEVEL),
        "fdr": len(_dissect(world, acts, fdr=LEVEL, seed=seed).detectors) > 0,
        "shuffled": (shuffled["p_value"] <= LEVEL).mean(),
        "extreme samples": len(found.extreme_samples) > 0,
    }


def with_detectors(scenario: Scenario, seed: int, strength: float) -> dict[str, float]:
    """The power, with the default threshold, on data with planted detectors in one layer."""
    world = World(scenario, seed, PLANTED, strength)
    acts = world.record()
    found, listed = _dissect(world, acts, seed=seed), _dissect(world, acts, fdr=LEVEL, seed=seed)
    true = ((listed.detectors["layer"] == "0") & (listed.detectors["unit"] < PLANTED)).to_numpy()
    return {
        "p_adjusted": float(found.summary()["p_adjusted"][0]) <= LEVEL,
        "shuffled": ncd.shuffled_control(found, acts, seed=seed)["p_adjusted"][0] <= LEVEL,
        "fdr, found": int(true.sum()) / PLANTED,
        "fdr, false": int((~true).sum()) / max(len(true), 1),
    }


def against_the_band(name: str, seed: int) -> dict[str, float]:
    """The shares of healthy and of damaged groups below the band of a reference of their own."""
    scenario, copies, strength, column = BANDS[name]
    world = World(scenario, seed, 200 if scenario is _WEAK else PLANTED, strength)
    reference = world.record(copies)
    found = _dissect(world, reference, permutations=0)
    kept = np.array([1, 1, 1, 1, 0.5, 0.25])
    others = world.record(len(kept), kept.repeat(world.sizes.sum())[:, None])
    result = ncd.compare(
        found, others, "copy", reference=reference, stand_ins=column, draws=40, seed=seed
    )
    shares = {"has a band": float(result["dice_healthy_low"].isel(layer=0).notnull().mean())}
    for measure in _BANDED:
        low = result[f"{measure}_healthy_low"]
        below = (result[measure] < low).where(result[measure].notnull())
        shares[measure] = float(below[:4].mean())
        if measure in ("dice", "anps_global"):
            shares |= {f"{measure}, {kept[i]:.0%}": float(below.values[i].flat[0]) for i in (4, 5)}
    return shares


def interval_covers(kind: str, groups: int, seed: int) -> dict[str, float]:
    """Whether `correlate`'s interval holds the true r, for normal or for lognormal values."""
    x, noise = np.random.default_rng(seed).normal(size=(2, groups))
    y, true = 0.8 * x + 0.6 * noise, 0.8
    if kind == "lognormal":
        x, y, true = np.exp(x), np.exp(y), np.expm1(0.8) / np.expm1(1)
    row = ncd.correlate(dict(enumerate(x)), dict(enumerate(y))).iloc[0]  # type: ignore[arg-type]
    return {"covers": row["pearson_low"] <= true <= row["pearson_high"]}


def interval_covers_visits(visits: list[int], shared: float, seed: int) -> dict[str, float]:
    """Whether the interval holds a true r of 0.8 and leaves out 0, with and without `by`."""
    random, person = np.random.default_rng(seed), np.repeat(np.arange(len(visits)), visits)
    x, noise = np.sqrt(shared) * random.normal(size=(2, len(visits)))[:, person] + np.sqrt(
        1 - shared
    ) * random.normal(size=(2, len(person)))
    measure, rating = (pd.Series(each).rename_axis("group") for each in (x, 0.8 * x + 0.6 * noise))
    ours, plain = (
        ncd.correlate(measure, rating, by=by).iloc[0] for by in (dict(enumerate(person)), None)
    )
    return {
        "covers": ours["pearson_low"] <= 0.8 <= ours["pearson_high"],
        "leaves out 0": ours["pearson_low"] > 0,
        "covers without by": plain["pearson_low"] <= 0.8 <= plain["pearson_high"],
    }
