"""Dask and S3, with real processes and servers that listen on the loopback address only."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from torch import nn

import ncd

COPY = nn.Sequential(nn.Identity())
VALUES, LABELS = np.random.default_rng(0).normal(size=(60, 300)).astype("f4"), np.arange(60) % 4
BATCHES = list(zip(np.split(VALUES, 6), np.split(LABELS, 6), strict=True))
HALVES = ncd.Concepts.from_sets({"t": [0, 1]}, range(4))
pytestmark = pytest.mark.usefixtures("small_bands")


def test_dask_gives_the_same_result_even_when_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")

    @dataclass
    class KillOnce:
        mark: Path
        client: int

        def __call__(self, block):
            if os.getpid() != self.client and not self.mark.exists():
                self.mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return {}

    acts = ncd.record(COPY, BATCHES, "0", store=tmp_path / "run.zarr")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, **local
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = client.get_executor(pure=False)
        reducers = ["median", "histogram", KillOnce(tmp_path / "killed", os.getpid())]
        xr.testing.assert_identical(
            ncd.profile(acts, reducers=reducers, executor=executor), ncd.profile(acts)
        )
        assert (tmp_path / "killed").exists()
        found = ncd.dissect(acts, HALVES, threshold=0.1, executor=executor)
        xr.testing.assert_identical(
            ncd.compare(found, acts, executor=executor), ncd.compare(found, acts)
        )


@pytest.fixture(params=["s3", "memory"])
def remote(request, monkeypatch, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    if request.param == "memory":
        yield f"memory://{tmp_path.name}/run.zarr", {}, fsspec.filesystem("memory")
        return
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "test-key",
        "secret": "test-secret",
        "client_kwargs": {"region_name": "eu-west-3"},
    }
    fs = fsspec.filesystem("s3", **options)
    fs.mkdir("bucket")
    yield "s3://bucket/run.zarr", options, fs
    server.stop()


def test_a_store_at_a_url_resumes_is_replaced_and_shows_damage(remote):
    url, options, fs = remote

    def record(batches, **more):
        return ncd.record(COPY, batches, "0", store=url, storage_options=options, **more)

    def overtaken():
        yield from BATCHES[:3]
        with pytest.raises(ncd.StoreError, match="unfinished"):
            record(BATCHES)
        record(BATCHES, resume=True)
        yield from BATCHES[3:]

    with pytest.raises(ncd.StoreError, match="Another writer"):
        record(overtaken())
    acts = ncd.open(url, storage_options=options)
    xr.testing.assert_identical(
        ncd.profile(acts), ncd.profile(ncd.from_arrays({"0": VALUES}, LABELS))
    )
    assert b"test-secret" not in fs.cat_file(f"{url}/zarr.json")

    np.testing.assert_array_equal(record(BATCHES[:2], overwrite=True)["0"], VALUES[:20])
    assert len(fs.find(url.rpartition("/")[0])) == ncd.verify(url, storage_options=options) + 1
    fs.rm_file(f"{url}/0/c/1/0")
    with pytest.raises(ncd.StoreError, match="0/c/1/0 is missing"):
        ncd.profile(ncd.open(url, storage_options=options))
