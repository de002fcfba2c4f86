"""Stores that users have. Never write the fixtures again; add one when the layout changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from torch import nn

import ncd
from tests.helpers import shard_by
from tests.store.runs import contents

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The recordings in `stores` hold these, in shards of 4 rows. ncd 0.1 wrote those named `0.1-*`.
VALUES, LABELS = np.arange(660, dtype="f4").reshape(10, 66), np.arange(10) % 3
BATCHES = list(zip(np.split(VALUES, 5), np.split(LABELS, 5), strict=True))


def record(store, **options):
    return ncd.record(nn.Sequential(nn.Identity()), BATCHES, "0", store=store, **options)


def test_a_released_recording_opens_whole():
    expected = json.loads((FIXTURES / "format1/expected.json").read_text())
    acts = ncd.open(FIXTURES / "format1/recording.zarr")
    np.testing.assert_array_equal(acts["signed"], expected["values"])
    np.testing.assert_array_equal(acts["relu"], np.maximum(expected["values"], 0))
    assert acts.codes.tolist() == expected["labels"]
    assert acts.provenance.check_rows is None
    assert ncd.verify(FIXTURES / "format1/recording.zarr") == 12


@pytest.mark.parametrize("name", ["0.1-finished", "with-checksums"])
def test_a_finished_recording_is_read_kept_on_resume_and_replaced(tmp_path, name):
    store = shutil.copytree(FIXTURES / "stores" / f"{name}.zarr", tmp_path / "run.zarr")
    before, acts = contents(store), record(store, resume=True)
    np.testing.assert_array_equal(acts["0"], VALUES)
    np.testing.assert_array_equal(xr.open_zarr(store)["0"], VALUES)
    assert acts.codes.tolist() == LABELS.tolist()
    assert ncd.verify(store) == len(before) - 1
    assert contents(store) == before
    with pytest.MonkeyPatch.context() as patch:
        shard_by(4, patch)
        np.testing.assert_array_equal(record(store, overwrite=True)["0"], VALUES)
    with pytest.raises(ncd.StoreError, match="replaced after it was opened"):
        acts["0"].load()


@pytest.mark.parametrize("suffix", ["", ".ncd-new"])
def test_an_unfinished_run_of_the_first_release_is_refused_and_kept(tmp_path, suffix):
    shutil.copytree(FIXTURES / "stores/0.1-unfinished.zarr", tmp_path / f"run.zarr{suffix}")
    before = contents(tmp_path)
    with pytest.raises(ncd.StoreError, match=r"Finish it with ncd 0\.1"):
        record(tmp_path / "run.zarr", resume=True)
    assert contents(tmp_path) == before
    np.testing.assert_array_equal(record(tmp_path / "run.zarr", overwrite=True)["0"], VALUES)


def test_format_1_still_opens(tmp_path):
    fixtures = shutil.copytree(FIXTURES / "format-1", tmp_path / "f")
    acts, found = ncd.open(fixtures / "recording.zarr"), ncd.load(fixtures / "dissection.ncd")
    labels = np.arange(20) % 4
    values = np.column_stack([labels < 2, labels % 2 * -2, np.arange(20)])
    np.testing.assert_array_equal(acts["copy"], values)
    np.testing.assert_array_equal(acts["relu"], np.maximum(values, 0))
    expected = {
        "label": np.array(list("aébc"))[labels],
        "speaker": ["s1", "s2"] * 10,
        "item": range(20),
        "position": -1,
    }
    assert acts.samples.to_dict() == pd.DataFrame(expected).to_dict()
    assert found.detectors.values.tolist() == [
        ["copy", 0, "f", "f:low", 1, 1],
        ["copy", 1, "all", "odd", -1, -1],
        ["relu", 0, "f", "f:low", 1, 1],
    ]
    assert found.summary()["p_value"].tolist() == pytest.approx([2 / 3, 2 / 3, 1, 1 / 3])
    assert ncd.compare(found, acts)["anps_global"].values.tolist() == [[1, 1]]
