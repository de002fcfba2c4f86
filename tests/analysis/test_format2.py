"""What version 0.2.0 saved opens with its own numbers."""

import pandas as pd
import pytest

import ncd
from tests.fixtures.format2.make import FOLDER, recording


def assert_as_saved(table, name):
    pd.testing.assert_frame_equal(table, pd.read_csv(FOLDER / f"{name}.csv"), check_dtype=False)


@pytest.mark.parametrize("name", ["traits", "annotations"])
def test_a_dissection_keeps_its_numbers_and_says_that_it_held_nothing_fixed(name, tmp_path):
    ncd.load(FOLDER / f"{name}.ncd").save(tmp_path / "again.ncd")
    for found in map(ncd.load, (FOLDER / f"{name}.ncd", tmp_path / "again.ncd")):
        assert_as_saved(pd.DataFrame(found.summary("concept")), name)
        assert "held no recorded group fixed" in " ".join(found.notes)
        assert ncd.answers(found)["detected"].iloc[0] == "yes"
        assert ncd.shuffled_control(found, recording())["detectors"].item() == 1
    found.report(tmp_path / "report.html")


def test_probes_keep_their_numbers():
    probes = ncd.Probes.load(FOLDER / "probes.ncd")
    assert_as_saved(pd.DataFrame(probes.summary()), "probes")
    table = ncd.answers(ncd.load(FOLDER / "annotations.ncd"), probes=probes)
    assert table["encoded"].item() == "yes"
