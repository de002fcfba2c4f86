import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import ncd


def run_ranks(folder, step):
    script, loopback = (
        Path(__file__).with_name("rank.py"),
        "lo0" if sys.platform == "darwin" else "lo",
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, script, folder, rank, step], env=environment)
        for rank in "01"
    ]
    return [rank.wait(120) for rank in ranks]


def test_two_ranks_make_one_recording_without_padding_and_a_missing_rank_resumes(tmp_path):
    store = tmp_path / "run.zarr"
    assert run_ranks(tmp_path, "die")[1] == 9
    with pytest.raises(ncd.StoreError, match=r"lacks rank 1 of 2.*resume=True"):
        ncd.open(store)
    assert run_ranks(tmp_path, "resume") == [0, 0]

    acts, values = ncd.open(store), np.arange(101.0)[:, None].repeat(3, axis=1)
    assert acts.samples["item"].tolist() == list(range(101))
    np.testing.assert_array_equal(acts["0"], values)
    xr.testing.assert_identical(
        ncd.profile(acts), ncd.profile(ncd.from_arrays({"0": values}, np.arange(101) % 3))
    )
    shutil.rmtree(store / "rank-00000")
    with pytest.raises(ncd.StoreError, match="lacks rank 0 of 2"):
        ncd.open(store)
