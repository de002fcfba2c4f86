"""What ncd 0.1.0 stored opens with its own numbers, which `expected.json` has from that release."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ncd

FOLDER = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", ["default", "fdr", "plugin"])
def test_a_dissection_keeps_its_numbers_and_can_be_saved_again(name, tmp_path):
    ncd.load(FOLDER / f"{name}.ncd").save(tmp_path / "again")
    for found in (ncd.load(FOLDER / f"{name}.ncd"), ncd.load(tmp_path / "again")):
        tables = {"summary": found.summary(), "concepts": found.summary("concept")}
        for key, table in (tables | {"detectors": found.detectors}).items():
            expected = pd.DataFrame(EXPECTED[name][key])
            pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False)
        assert "ncd 0.1.0 made this dissection" in " ".join(found.notes)
        assert str(found.provenance.views["relu"]) == "max:channels_last"
        assert "p adjusted" in repr(found)


@pytest.mark.parametrize("name", ["default", "fdr"])
def test_later_calls_take_it(name, tmp_path):
    found, acts = ncd.load(FOLDER / f"{name}.ncd"), ncd.open(FOLDER / "recording.zarr")
    np.testing.assert_array_equal(acts["signed"], np.float32(EXPECTED["values"]))
    comparison = ncd.compare(found, acts, "speaker")
    np.testing.assert_allclose(comparison["dice"], EXPECTED[name]["dice"])
    for measure, values in EXPECTED[name]["curve"].items():
        np.testing.assert_allclose(found.threshold_curve([0.1, 0.25])[measure], values)
    stable = ncd.stability(found, acts, resamples=3)
    found.report(tmp_path / "r.html", acts=acts, comparison=comparison, stability=stable)
    assert "Holm" in (tmp_path / "r.html").read_text("utf-8")
    with pytest.raises(ncd.NcdError, match="very samples"):
        ncd.confirm(found, acts)


def test_a_plugin_named_like_a_built_in_is_not_taken_for_it():
    found = ncd.load(FOLDER / "plugin.ncd")
    with pytest.raises(ncd.NcdError, match="not the one that made"):
        ncd.compare(found, ncd.open(FOLDER / "recording.zarr"))
