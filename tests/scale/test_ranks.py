"""Two CPU ranks on loopback, under the real launchers. The scenarios are in rank.py."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import ncd

TORCHRUN = (
    "torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --master-addr=127.0.0.1 "
    "--master-port"
)
# Without MPI, Accelerate starts several processes only under this flag. The script asks for CPUs.
ACCELERATE = (
    "accelerate.commands.launch --multi_gpu --num_processes=2 --num_machines=1 "
    "--main_process_ip=127.0.0.1 --main_process_port"
)


def launch(launcher, folder, *scenarios):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = Path(__file__).with_name("rank.py")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HOME": str(folder / "no-settings"),
    }
    command = [sys.executable, "-m", *launcher.split(), port, script, folder, *scenarios]
    with subprocess.Popen(command, env=environment) as job:
        try:
            assert job.wait(300) == 0
        finally:
            job.terminate()  # the launcher then ends its ranks


def test_two_ranks_make_one_recording_and_a_dead_rank_resumes(tmp_path):
    """Starting a job is slow, so each one runs many scenarios."""
    store = tmp_path / "run.zarr"
    launch(
        TORCHRUN,
        tmp_path,
        "samplers",
        "annotated",
        "shares",
        "refusals",
        "errors",
        "own_group",
        "die",
    )
    assert (tmp_path / "survived").exists()
    with pytest.raises(ncd.StoreError, match=r"lacks rank (0, )?1 of 2.*resume=True"):
        ncd.open(store)
    again = tmp_path / "again"
    again.mkdir()
    store = store.rename(again / store.name)
    launch(ACCELERATE, again, "prepared", "resume")
    assert len(list(again.glob("passed-*"))) == 2

    acts, values = ncd.open(store), np.arange(101.0)[:, None].repeat(3, axis=1)
    assert acts.samples["item"].tolist() == list(range(101))
    np.testing.assert_array_equal(acts["0"], values)
    xr.testing.assert_identical(
        ncd.profile(acts), ncd.profile(ncd.from_arrays({"0": values}, np.arange(101) % 3))
    )
    shutil.rmtree(store / "rank-00000")
    with pytest.raises(ncd.StoreError, match="lacks rank 0 of 2"):
        ncd.open(store)
