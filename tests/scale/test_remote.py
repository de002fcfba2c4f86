"""Dask and S3, with real processes and servers that listen on the loopback address only."""

import os
import pickle
import signal
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
from torch import nn

import ncd
from tests.store.runs import failing

COPY = nn.Sequential(nn.Identity())
VALUES, LABELS = np.random.default_rng(0).normal(size=(60, 300)).astype("f4"), np.arange(60) % 4
BATCHES = list(zip(np.split(VALUES, 6), np.split(LABELS, 6), strict=True))
HALVES = ncd.Concepts.from_sets({"t": [0, 1]}, range(4))
pytestmark = pytest.mark.usefixtures("small_bands")


def test_dask_gets_small_tasks_and_gives_the_same_even_when_a_worker_is_killed(
    tmp_path, monkeypatch
):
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

        monkeypatch.undo()  # shards of the usual height
        sizes, submit = [], executor.submit
        executor.submit = lambda *task: sizes.append(len(pickle.dumps(task))) or submit(*task)
        labels = np.random.default_rng(0).integers(30, size=50_000)
        long = ncd.record(COPY, [(np.ones((50_000, 2), "f4"), labels)], "0", store=tmp_path / "b")
        counts = ncd.profile(long, executor=executor)["histograms"].sum("bin")
        np.testing.assert_array_equal(counts, [np.bincount(labels)] * 2)
        assert max(sizes) < 5000


@pytest.fixture
def s3(monkeypatch):
    """A server with one empty bucket: the options that reach it, and its file system."""
    s3fs = pytest.importorskip("s3fs")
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
    fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
    fs.mkdir("bucket")
    yield options, fs
    fs.rm("bucket", recursive=True)  # moto's servers share their buckets
    server.stop()


@pytest.fixture(params=["s3", "memory"])
def remote(request, tmp_path):
    if request.param == "memory":
        return f"memory://{tmp_path.name}/run.zarr", {}, fsspec.filesystem("memory")
    return "s3://bucket/run.zarr", *request.getfixturevalue("s3")


def on_s3(s3, batches, url="s3://bucket/run.zarr", **more):
    return ncd.record(COPY, batches, "0", store=url, storage_options=s3[0], **more)


def watch_requests(monkeypatch, watch):
    """Call `watch(operation, parameters)` before each request to S3."""
    client = pytest.importorskip("aiobotocore.client").AioBaseClient
    call = client._make_api_call

    async def watched(self, operation, parameters):
        watch(operation, parameters)
        return await call(self, operation, parameters)

    monkeypatch.setattr(client, "_make_api_call", watched)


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


def test_folder_markers_on_s3_block_nothing(s3):
    def mark(*folders):
        for folder in folders:
            s3[1].call_s3("put_object", Bucket="bucket", Key=f"run.zarr/{folder}")

    mark("")
    on_s3(s3, BATCHES)
    mark("0/", "0/c/", "progress/")
    np.testing.assert_array_equal(on_s3(s3, BATCHES[:2], overwrite=True)["0"], VALUES[:20])
    assert not s3[1].exists("bucket/run.zarr/progress")


def test_a_store_at_the_root_of_a_bucket_stays_in_that_bucket(s3, monkeypatch):
    buckets = set()
    watch_requests(monkeypatch, lambda _, parameters: buckets.add(parameters["Bucket"]))
    with pytest.raises(KeyboardInterrupt):
        on_s3(s3, failing(5, BATCHES), "s3://bucket/")
    acts = on_s3(s3, BATCHES, "s3://bucket", resume=True)
    with pytest.raises(ncd.StoreError, match="name a folder"):
        on_s3(s3, BATCHES[:2], "s3://bucket", overwrite=True)
    np.testing.assert_array_equal(acts["0"], VALUES)
    assert buckets == {"bucket"}


@pytest.mark.parametrize("cause", ["token has expired", "Could not connect"])
def test_a_fault_of_s3_is_reported_as_what_it_is(s3, monkeypatch, cause):
    from botocore.exceptions import ClientError, EndpointConnectionError

    def fail(operation, _):
        if cause == "Could not connect":
            raise EndpointConnectionError(endpoint_url=s3[0]["endpoint_url"])
        raise ClientError({"Error": {"Code": "ExpiredToken", "Message": cause}}, operation)

    acts = on_s3(s3, BATCHES)
    with monkeypatch.context() as patch:
        watch_requests(patch, fail)
        for action in (
            lambda: on_s3(s3, BATCHES[:2]),
            lambda: ncd.open("s3://bucket/run.zarr", storage_options=s3[0]),
            lambda: acts["0"].values,
            lambda: acts.samples,
        ):
            with pytest.raises(ncd.StoreError, match=f"^Cannot read .*{cause}.*try again"):
                action()
    np.testing.assert_array_equal(acts["0"], VALUES)


def test_resume_on_s3_writes_a_shard_again_that_ends_where_a_chunk_starts(s3):
    with pytest.raises(KeyboardInterrupt):
        on_s3(s3, failing(5, BATCHES))
    shard = "bucket/run.zarr/0/c/1/0"
    s3[1].pipe_file(shard, s3[1].cat_file(shard)[: 16 * 60 * 4 + 4])
    np.testing.assert_array_equal(on_s3(s3, BATCHES, resume=True)["0"], VALUES)
