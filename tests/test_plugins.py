import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ncd
import ncd.core.plugins
from ncd import testing

CHECKS = {
    "views": testing.check_view,
    "reducers": testing.check_reducer,
    "scores": testing.check_score,
    "nulls": testing.check_null,
    "concepts": testing.check_concepts,
}


@pytest.mark.parametrize(
    ("seam", "name"), [(s, name) for s in CHECKS for name in ncd.plugins.available(s)]
)
def test_the_built_ins_conform(seam, name):
    assert CHECKS[seam](name) is None


class Unsigned:
    reducers = ("median",)

    def __call__(self, profile, present, absent):
        return np.abs(profile["medians"] @ (present - absent))


def first_row(block):
    return {"first": (("unit",), block.values[0])}


def across_units(block):
    return {"centred": (("unit",), block.high - block.high.mean())}


def on_all_samples(design, draws, random):
    rows = [np.arange(len(design.table))]
    rows += [random.permutation(rows[0]) for _ in range(draws)]
    return ncd.Draws("classes", np.arange(len(design.labels)), np.array(rows))


@pytest.mark.parametrize(
    ("seam", "plugin", "fault"),
    [
        ("views", lambda values, mask: values.mean(1), "padding"),
        ("views", lambda values, mask: values.abs_(), "changed its input"),
        ("reducers", first_row, "order of the rows"),
        ("reducers", across_units, "other units"),
        ("reducers", lambda block: first_row(block), "pickled"),
        ("scores", Unsigned, "flip the sign"),
        ("nulls", on_all_samples, "equal_classes"),
        ("nulls", lambda design, *_: on_all_samples(design, 9, np.random.default_rng()), "seed"),
        ("nulls", lambda design, *_: ncd.Draws("x", [0, 9], np.ones((5, 12), int)), "draw 0"),
        ("concepts", ncd.Concepts("ab", ["x", "y"], np.eye(2)), "hide"),
    ],
)
def test_conformance_checks_catch_faults(seam, plugin, fault):
    with pytest.raises(AssertionError, match=fault):
        CHECKS[seam](plugin)


def test_an_installed_package_is_used_by_name(tmp_path, monkeypatch):
    package, site = Path(__file__).with_name("outside_plugin"), tmp_path / "site"
    install = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, *install, package], check=True, capture_output=True)
    monkeypatch.syspath_prepend(site)
    assert ncd.plugins.available("scores")["firing_contrast"] == "ncd_extras:FiringContrast"
    assert "ncd_extras" not in sys.modules
    for seam, name in zip(
        CHECKS, ("energy", "firing", "firing_contrast", "by_pairs", "parity"), strict=True
    ):
        CHECKS[seam](name)

    labels = torch.arange(40) % 4
    x = torch.stack([-(labels % 2), labels * 0 + 1], 1)[:, None].repeat(1, 3, 1).float()
    acts = ncd.record(nn.Sequential(nn.Identity()), [(x, labels)], "0", view="energy:channels_last")
    assert acts["0"].values[:2].tolist() == [[0, 3], [3, 3]]
    ncd.dissect(acts, "parity", method="firing_contrast").save(tmp_path / "found.ncd")
    found = ncd.load(tmp_path / "found.ncd")
    assert found.detectors.values.tolist() == [["0", 0, "all", "odd", 1, 1]]
    assert ncd.compare(found, acts)["dice"].item() == 1


def test_a_missing_name_lists_what_is_installed_and_register_adds_one(
    simulated, tmp_path, monkeypatch
):
    monkeypatch.setitem(ncd.core.plugins._registered, "scores", {})
    ncd.dissect(simulated.acts, simulated.concepts, method=Unsigned()).save(tmp_path / "found.ncd")
    loaded = ncd.load(tmp_path / "found.ncd")
    with pytest.raises(ncd.NcdError, match=r"register\('scores', 'Unsigned'"):
        ncd.compare(loaded, simulated.acts)
    ncd.plugins.register("scores", "Unsigned", Unsigned)
    assert (ncd.compare(loaded, simulated.acts)["dice"] == 1).all()
    with pytest.raises(ncd.NcdError, match="already installed"):
        ncd.plugins.register("scores", "auroc", Unsigned)


def scaled(by):
    def pearson(profile, present, absent):
        return by * profile["medians"] @ (present / present.sum(0) - absent / absent.sum(0))

    pearson.reducers = ("median", "moments")
    return pearson


def test_a_saved_plugin_comes_back_only_as_itself(simulated, tmp_path, monkeypatch):
    monkeypatch.setitem(ncd.core.plugins._registered, "scores", {})
    own = scaled(0.5)
    own.__qualname__ = "pearson"
    found = ncd.dissect(simulated.acts, simulated.concepts, method=own, threshold=0.1)
    found.save(tmp_path / "f")
    ncd.plugins.register("scores", "other_parameter", scaled(0.6))
    with pytest.raises(ncd.NcdError, match=r"'pearson' in ncd\.scores is another one"):
        ncd.compare(ncd.load(tmp_path / "f"), simulated.acts)
    ncd.plugins.register("scores", "mine", scaled(0.5))
    assert ncd.compare(ncd.load(tmp_path / "f"), simulated.acts).equals(
        ncd.compare(found, simulated.acts)
    )


def test_built_ins_passed_as_objects_come_back_with_their_parameters(simulated, tmp_path):
    options = {"method": ncd.plugins.resolve("scores", "auroc"), "scale": ncd.QuantileScale(0.9)}
    found = ncd.dissect(simulated.acts, simulated.concepts, **options)
    found.save(tmp_path / "f")
    loaded = ncd.load(tmp_path / "f")
    assert loaded.plugins["scale"].load("reducers") == ncd.QuantileScale(0.9)
    assert "Detectors by auroc, |score|" in repr(loaded)
    first, second = (ncd.stability(each, simulated.acts, resamples=2) for each in (found, loaded))
    assert first.equals(second)


def test_a_score_may_bring_its_own_histograms(simulated):
    class UpperHalf:
        reducers = (type(ncd.plugins.resolve("reducers", "histogram"))(50),)

        def __call__(self, profile, present, absent):
            rates = profile["histograms"][..., 25:].sum(-1) / profile["counts"]
            return rates @ (present / present.sum(0) - absent / absent.sum(0))

    found = ncd.dissect(simulated.acts, simulated.concepts, method=UpperHalf())
    assert found.profile.sizes["bin"] == 50
    assert (ncd.compare(found, simulated.acts)["dice"] == 1).all()


def test_a_block_refuses_more_units_than_its_kernels_take():
    with pytest.raises(ncd.NcdError, match="at most 64"):
        ncd.Block.of(np.ones((10, 65)), np.zeros(10, int), 1)
