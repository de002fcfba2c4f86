import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ncd
from ncd import testing

CHECKS = {
    "views": testing.check_view,
    "reducers": testing.check_reducer,
    "scores": testing.check_score,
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


@pytest.mark.parametrize(
    ("seam", "plugin", "fault"),
    [
        ("views", lambda values, mask: values.mean(1), "padding"),
        ("views", lambda values, mask: values.abs_(), "changed its input"),
        ("reducers", first_row, "order of the rows"),
        ("reducers", across_units, "other units"),
        ("reducers", lambda block: first_row(block), "pickled"),
        ("scores", Unsigned, "flip the sign"),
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
    for seam, name in zip(CHECKS, ("energy", "firing", "firing_contrast", "parity"), strict=True):
        CHECKS[seam](name)

    labels = torch.arange(40) % 4
    x = torch.stack([-(labels % 2), labels * 0 + 1], 1)[:, None].repeat(1, 3, 1).float()
    acts = ncd.record(nn.Sequential(nn.Identity()), [(x, labels)], "0", view="energy:channels_last")
    assert acts["0"].values[:2].tolist() == [[0, 3], [3, 3]]
    ncd.dissect(acts, "parity", method="firing_contrast").save(tmp_path / "found.ncd")
    found = ncd.load(tmp_path / "found.ncd")
    assert found.detectors.values.tolist() == [["0", 0, "all", "odd", 1, 1]]
    assert ncd.compare(found, acts)["dice"].item() == 1


def test_a_missing_name_lists_what_is_installed_and_register_adds_one(simulated, tmp_path):
    ncd.dissect(simulated.acts, simulated.concepts, method=Unsigned()).save(tmp_path / "found.ncd")
    loaded = ncd.load(tmp_path / "found.ncd")
    with pytest.raises(ncd.NcdError, match=r"'auroc'.*register\('scores', 'Unsigned'"):
        ncd.compare(loaded, simulated.acts)
    ncd.plugins.register("scores", "Unsigned", Unsigned)
    assert (ncd.compare(loaded, simulated.acts)["dice"] == 1).all()
    with pytest.raises(ncd.NcdError, match="already installed"):
        ncd.plugins.register("scores", "auroc", Unsigned)
