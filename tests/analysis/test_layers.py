"""Dissecting some layers of a recording is dissecting a recording of those layers."""

from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import ncd
from ncd.analysis.layers import only_layers
from tests.helpers import assert_identical

TRAITS = ncd.Concepts.from_sets({"low": [0, 1, 2, 3], "odd": [1, 3, 5, 7]}, range(8))


def network():
    torch.manual_seed(0)
    parts = {"fc1": nn.Linear(8, 40), "relu1": nn.ReLU(), "fc2": nn.Linear(40, 24)}
    return nn.Sequential(OrderedDict(parts | {"relu2": nn.ReLU(), "out": nn.Linear(24, 8)}))


def batches(seed):
    labels = torch.arange(400) % 8
    noise = torch.randn(400, 8, generator=torch.Generator().manual_seed(seed))
    inputs = 6 * torch.eye(8)[labels] + noise / 2
    inputs[7] *= 60
    return [(inputs, labels, {"low": labels < 4, "half": torch.arange(400) // 200})]


@pytest.mark.parametrize("concepts", [TRAITS, ["low"]], ids=["traits", "annotations"])
def test_later_calls_take_the_whole_recording(concepts, tmp_path):
    model = network()
    record = partial(ncd.record, model, groups=["low", "half"], check_rows=False)
    whole, others = (record(batches(seed), ["fc1", "relu1", "fc2", "relu2"]) for seed in (0, 1))
    alone, others_alone = (record(batches(seed), "relu*") for seed in (0, 1))
    expected = ncd.dissect(alone, concepts, by="item", permutations=39)
    ncd.dissect(whole, concepts, layers=["relu2", "relu*"], by="item", permutations=39).save(
        tmp_path / "f"
    )
    found = ncd.load(tmp_path / "f")
    assert len(found.detectors)
    assert found.extreme_samples["sample"].tolist() == [7]
    assert (found.fingerprint, found.settings) == (expected.fingerprint, expected.settings)
    assert repr(found) == repr(expected)

    def results(found, acts, others):
        yield ncd.stability(found, acts, resamples=4)
        yield ncd.shuffled_control(found, acts, repeats=5)
        yield ncd.untrained_control(model, batches(0), found, repeats=1)
        yield ncd.compare(found, others, by="half", reference=acts, stand_ins="item", draws=39)
        yield ncd.confirm(found, others)
        yield found.embed(others)
        yield ncd.ablate(model, batches(1), found, draws=19)

    for pair in zip(
        results(found, whole, others), results(expected, alone, others_alone), strict=True
    ):
        assert_identical(*pair)
    with pytest.raises(ncd.NcdError, match="overlap"):
        ncd.confirm(found, whole)
    found.report(tmp_path / "report.html", acts=whole)
    assert "fc1" not in (tmp_path / "report.html").read_text("utf-8")


def test_only_the_chosen_layers_choose_the_score_and_the_extreme_samples(simulated):
    values = simulated.acts["layer0"].values
    loud = values - 1
    loud[3] *= 100
    acts = ncd.from_arrays({"loud": loud, "relu": values}, simulated.acts.column("label"))
    acts = acts.project({"loud": np.eye(64), "relu": None})
    every, some = (
        ncd.dissect(acts, simulated.concepts, layers=layers, permutations=0)
        for layers in (None, "relu")
    )
    assert (every.settings["method"], len(every.extreme_samples)) == ("pearson", 1)
    assert (some.settings["method"], len(some.extreme_samples)) == ("median_contrast", 0)
    assert not some.provenance.bases


def test_a_control_follows_the_dissections_order_of_layers():
    random = np.random.default_rng(0)
    flag = random.random(200) < 0.5
    layers = {"a": random.normal(size=(200, 30)) + flag[:, None], "b": random.normal(size=(200, 2))}
    acts, turned = (
        ncd.from_arrays({name: layers[name] for name in order}, groups={"flag": flag})
        for order in ("ab", "ba")
    )
    found = ncd.dissect(acts, ["flag"], by="item", permutations=39)
    assert_identical(ncd.shuffled_control(found, turned), ncd.shuffled_control(found, acts))


@pytest.mark.parametrize(
    "layers_of",
    [
        lambda *given, **named: list(ncd.dissect(*given, permutations=0, **named).layers),
        lambda *given, **named: ncd.probe(*given, sizes=[], **named).layers,
        lambda *given, **named: ncd.explain(*given, units=0, **named)["layer"].tolist(),
    ],
    ids=["dissect", "probe", "explain"],
)
def test_layers_are_names_or_globs(layers_of):
    flag = np.arange(60) % 2 == 0
    values = np.random.default_rng(0).random((60, 2)) + flag[:, None]
    acts = ncd.from_arrays(dict.fromkeys(["h[0]", "h0", "h1"], values), groups={"flag": flag})
    assert layers_of(acts, ["flag"], layers="h[0]") == ["h[0]"]
    assert layers_of(acts, ["flag"], layers=["h1", "h?"]) == ["h0", "h1"]
    for layers, fault in (("g*", r"no recorded layer 'g\*'"), ([], "empty"), (0, "layer 0")):
        with pytest.raises(ncd.NcdError, match=fault):
            layers_of(acts, ["flag"], layers=layers)


def test_layers_that_are_left_out_still_count_against_the_budget():
    model = nn.Sequential(nn.Linear(2, 30), nn.ReLU())
    acts = ncd.record(model, [(np.ones((50, 2), "f4"), [0] * 50)], "*")
    assert only_layers(acts, ["1"]).nbytes == acts.nbytes > 2 * 50 * 30 * 4
