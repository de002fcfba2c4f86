"""Annotations and the grid, in every sink and through a resumed run."""

import pickle

import numpy as np
import pytest
import torch
import xarray
from torch import nn

import ncd
from ncd.store import finish
from tests.helpers import shard_by

RNG = np.random.default_rng(0)
X = torch.randn(20, 6, 2, generator=torch.Generator().manual_seed(0))
TAGS = RNG.integers(-1, 3, (20, 6))
SCORES = np.where(RNG.random((20, 2)) < 0.2, np.nan, RNG.normal(size=(20, 2)))
NAMES = {"tags": ["a", "b", "c"], "scores": ["d", "e"]}
EXPECTED = np.c_[np.r_[np.eye(3), [[np.nan] * 3]][TAGS.ravel()], SCORES.repeat(6, 0)]


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    shard_by(25, monkeypatch)
    monkeypatch.setattr(finish, "_COLUMN_ROWS", 60)


def batches(stop=None, tags=TAGS, short=None):
    for start in range(0, 20, 2):
        if start == stop:
            raise KeyboardInterrupt
        own, length = slice(start, start + 2), 4 if start == short else 6
        yield X[own, :length], {"tags": tags[own, :length], "scores": SCORES[own]}


def record(loader, **options):
    options = {"annotations": NAMES, "check_rows": False} | options
    return ncd.record(nn.Sequential(nn.Identity()), loader, "0", **options)


def assert_whole(acts, rows=slice(None)):
    assert acts.annotations.names == tuple("abcde")
    assert acts.provenance.grid == (6,)
    np.testing.assert_array_equal(acts.annotations.values.toarray(), EXPECTED[rows])
    np.testing.assert_array_equal(acts["0"], X.flatten(0, 1)[rows])


@pytest.mark.parametrize("sink", ["memory", "spilled", "disk", "arrays"])
def test_annotations_follow_their_samples(sink, tmp_path, monkeypatch, temporary):
    if sink == "spilled":
        monkeypatch.setattr("ncd.store.memory_sink._ARRAY_BYTES", 20_000_000)
    if sink == "arrays":
        acts = ncd.write_arrays(batches(), tmp_path, compute=lambda x: {"0": x}, annotations=NAMES)
    else:
        acts = record(batches(), store=tmp_path if sink == "disk" else None)
    assert bool(temporary()) == (sink == "spilled")
    assert_whole(pickle.loads(pickle.dumps(acts)))
    assert_whole(acts)
    odd = np.arange(120) % 2 == 1
    assert_whole(acts.select(odd).relabel({"all": "any"}), odd)


@pytest.mark.parametrize("stop", [2, 10, 18])
def test_an_interrupted_run_resumes_only_with_the_same_annotations(tmp_path, stop):
    with pytest.raises(KeyboardInterrupt):
        record(batches(stop), store=tmp_path)
    with pytest.raises(ncd.StoreError, match="other data"):
        record(batches(tags=TAGS[::-1]), store=tmp_path, resume=True)
    with pytest.raises(ncd.StoreError, match="other annotations"):
        record(batches(), store=tmp_path, resume=True, annotations=NAMES | {"tags": [1, 2, 3]})
    assert_whole(record(batches(), store=tmp_path, resume=True))
    assert_whole(record(batches(), store=tmp_path, overwrite=True))


def test_a_grid_that_differs_in_one_batch_is_none_also_if_that_is_skipped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        record(batches(16, short=4), store=tmp_path)
    assert record(batches(short=4), store=tmp_path, resume=True).provenance.grid is None
    assert record(batches(short=4)).provenance.grid is None


def test_stored_annotations_are_plain_arrays_with_checksums(tmp_path):
    record(batches(), store=tmp_path)
    plain = xarray.open_zarr(tmp_path)
    assert plain["annotation_counts"].values.tolist() == [3] * 120
    (path := tmp_path / "annotation_values/c/1").write_bytes(path.read_bytes()[::-1])
    for read in (ncd.verify, lambda store: ncd.open(store).annotations):
        with pytest.raises(ncd.StoreError, match="annotation_values/c/1 fails its checksum"):
            read(tmp_path)


def test_masks_that_cover_nothing_are_stored(tmp_path):
    batch = ({"0": X[:, 0]}, {"m": np.zeros((20, 2), bool)})
    acts = ncd.write_arrays([batch], tmp_path, annotations={"m": ["a", "b"]})
    assert acts.annotations.values.shape == (20, 2)
    assert not acts.annotations.values.nnz
