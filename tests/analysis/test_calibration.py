"""Short runs of the calibration benchmark. Each limit would catch a rate of several times 5%."""

import numpy as np
import pandas as pd
import pytest

import ncd
from benchmarks.calibration import runs
from benchmarks.calibration.data import Scenario, World


@pytest.mark.parametrize(
    "name", ["long tail, noise alone", "two classes, 16 speakers", "alike frames"]
)
def test_false_alarms_are_rare_where_the_threshold_finds_detectors_in_noise(name):
    rates = pd.DataFrame(runs.without_detectors(runs.SCENARIOS[name], seed) for seed in range(25))
    assert rates.pop("has detectors").all()
    assert not rates.pop("extreme samples").any()
    assert rates.mean().max() <= 0.2


def test_many_layers_without_detectors_list_none():
    scenario = Scenario(layers=30, width=8, items=10, settings={"permutations": 99})
    worlds = (World(scenario, seed) for seed in range(15))
    found = [ncd.dissect(w.record(), w.concepts, fdr=0.05, permutations=99) for w in worlds]
    assert np.mean([(each.summary()["p_value"] <= 0.05).any() for each in found]) > 0.3
    assert np.mean([len(each.detectors) > 0 for each in found]) <= 0.2


def test_speakers_who_say_every_class_keep_the_null_of_classes():
    worlds = (World(runs.SCENARIOS["speakers differ"], seed) for seed in range(40))
    found = (ncd.dissect(w.record(), w.concepts, by="speaker", permutations=1) for w in worlds)
    assert {each.evidence["null"].item() for each in found} == {"classes"}


def test_short_items_in_one_class_are_no_finding():
    lengths, table = np.repeat([2, 60], 10), ncd.Concepts.from_sets({"c": [0]}, [0, 1])
    items, p_values = np.arange(20).repeat(lengths), []
    for seed in range(20):
        values = np.random.default_rng(seed).normal(size=(len(items), 500))
        acts = ncd.from_arrays({"x": values}, items // 10, items=items)
        p_values.append(
            ncd.dissect(acts, table, permutations=39, threshold=0.1).summary()["p_value"]
        )
    assert np.mean(np.array(p_values) > 0.05) >= 0.8


@pytest.mark.parametrize("null", [None, "units"])
@pytest.mark.parametrize("kind", ["items lean to a side", "one side has long tokens"])
def test_noise_that_goes_with_a_side_is_no_finding(kind, null):
    table, items = ncd.Concepts.from_sets({"c": range(6)}, range(12)), np.arange(24).repeat(144)
    p_values = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        if kind == "items lean to a side":
            sides = (items % 2) ^ (random.random(len(items)) < 0.1)
            labels, source = 6 * sides + random.integers(6, size=len(items)), items
        else:
            tokens = np.tile(np.r_[:6, np.tile(np.arange(6, 12), 6)], 24)
            source = np.arange(len(tokens)).repeat(np.where(tokens < 6, 12, 2))
            labels = tokens[source]
        values = random.normal(size=(source.max() + 1, 300))[source]
        acts = ncd.from_arrays({"x": values}, labels, items=items)
        found = ncd.dissect(acts, table, null=null, threshold=0.05, permutations=39)
        p_values.append(found.summary()["p_value"].item())
    assert np.mean(np.array(p_values) > 0.05) >= 0.8


@pytest.mark.parametrize("name", ["long tail", "two classes, 16 speakers", "sparse"])
@pytest.mark.parametrize("strength", [4, 30])
def test_planted_detectors_are_found_however_strong(name, strength):
    rates = pd.DataFrame(runs.with_detectors(runs.SCENARIOS[name], s, strength) for s in range(3))
    assert rates.pop("fdr, false").mean() <= 0.08
    assert rates.mean().min() >= 0.95


@pytest.mark.parametrize("name", ["alike frames", "speakers differ", "sparse"])
def test_healthy_groups_stay_in_the_band_and_damaged_ones_leave_it(name):
    rates = pd.DataFrame(runs.against_the_band(name, seed) for seed in range(12)).mean()
    assert rates[["dice", "concept_dice", "anps", "anps_global"]].max(skipna=False) <= 0.1
    assert rates[["has a band", "dice, 25%", "anps_global, 50%"]].min(skipna=False) >= 0.9


def test_pearsons_interval_covers_skewed_data():
    covered = [runs.interval_covers("lognormal", 60, seed)["covers"] for seed in range(150)]
    assert np.mean(covered) >= 0.9
