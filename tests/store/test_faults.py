"""A file system's fault is never taken for an absent or a damaged file."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from torch import nn

import ncd
from ncd.core.files import write_file
from ncd.store.folders import LocalFolder
from tests.store.runs import contents

pytestmark = pytest.mark.usefixtures("small_bands")
VALUES, LABELS = np.arange(80, dtype="f4").reshape(40, 2), np.arange(40) % 2
BATCHES = list(zip(np.split(VALUES, 4), np.split(LABELS, 4), strict=True))


class ServerError(Exception):
    """Like botocore's and aiohttp's errors, this is no OSError."""


class Disk(fsspec.AbstractFileSystem):
    """The least that a file system defines. fsspec derives `exists`, `find` and `rm` from it."""

    protocol, root_marker, local = "disk", "/", LocalFileSystem()

    def ls(self, path, detail=True, **_):
        return self.local.ls(path, detail)

    def cat_file(self, path, start=None, end=None):
        return Path(path).read_bytes()[start:end]

    def pipe_file(self, path, value):
        Path(path).write_bytes(value)

    def makedirs(self, path, exist_ok):
        os.makedirs(path, exist_ok=exist_ok)

    def rm_file(self, path):
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)


fsspec.register_implementation("disk", Disk, clobber=True)
FAULTS = {
    "": (LocalFolder, ["names", "read", "read_into"], OSError(errno.EIO, "a passing fault")),
    "disk://": (Disk, ["ls", "cat_file"], ServerError("a passing fault")),
    "disk:///": (Disk, ["ls", "cat_file"], PermissionError("a passing fault")),
}


@contextmanager
def failing(scheme, first, count):
    """Make `count` reads or listings fail, from the `first` on. Yields those that did."""
    (owner, names, error), calls, failed = FAULTS[scheme], itertools.count(), []

    def unreliable(method):
        def call(*args, **options):
            if first <= next(calls) < first + count:
                failed.append(args)
                raise error
            return method(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(owner, name, unreliable(getattr(owner, name)))
        yield failed


def under_each_fault(scheme, folder, action, count=1, step=1):
    """Run `action` on the same files, with the fault `step` calls later each time."""
    before = shutil.copytree(folder, folder.with_name("before"))
    for first in itertools.count(0, step):
        with failing(scheme, first, count) as failed:
            try:
                action()
                message = ""
            except ncd.StoreError as error:
                message = str(error)
        if not failed:
            assert first > 1
            return
        yield message
        shutil.rmtree(folder)
        shutil.copytree(before, folder)


def record(url, batches=BATCHES, **options):
    model = nn.Sequential(nn.Identity())
    return ncd.record(model, batches, "0", store=url, check_rows=False, **options)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "stores"


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("scheme", FAULTS)
def test_a_fault_never_lets_a_store_be_replaced(folder, scheme, count):
    url = f"{scheme}{folder}/run"
    record(url)
    before = contents(folder)
    for message in under_each_fault(scheme, folder, lambda: record(url, BATCHES[:1]), count):
        assert "a passing fault" in message
        assert contents(folder) == before


@pytest.mark.parametrize("scheme", FAULTS)
def test_a_failed_read_is_not_called_damage(folder, scheme):
    url = f"{scheme}{folder}/run"
    record(url)

    def read():
        return ncd.verify(url), ncd.open(url)["0"].values, ncd.open(url).samples

    for message in under_each_fault(scheme, folder, read):
        assert "a passing fault" in message
        assert "damaged" not in message


@pytest.mark.parametrize("scheme", ["", "disk://"])
def test_a_fault_on_resume_loses_no_finished_work(folder, scheme):
    url, seen = f"{scheme}{folder}/run", set()

    def interrupted():
        yield from BATCHES
        raise KeyboardInterrupt

    def resume():
        return record(url, resume=True, forward=lambda m, x: seen.add(int(x[0, 0])) or m(x))

    with pytest.raises(KeyboardInterrupt):
        record(url, interrupted())
    for message in under_each_fault(scheme, folder, resume):
        assert "damaged" not in message
        assert "Another writer" not in message
        np.testing.assert_array_equal(resume()["0"], VALUES)
        assert seen == {0}  # only the first batch, which every run checks


@pytest.mark.parametrize("step", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_fault_while_a_url_is_replaced_leaves_one_whole_store(folder, step):
    url = f"disk://{folder}/run"
    record(url, BATCHES[:2])
    for message in under_each_fault(
        "disk://", folder, lambda: record(url, BATCHES[:1], overwrite=True), step=step
    ):
        if message:
            record(url, BATCHES[:1], overwrite=True, resume=True)
        np.testing.assert_array_equal(ncd.open(url)["0"], VALUES[:10])
        assert ncd.verify(url) == len(contents(folder / "run")) - 1


def test_a_store_that_has_gone_is_not_called_damaged(folder):
    acts = record(folder)
    shutil.rmtree(folder)
    with pytest.raises(ncd.StoreError, match="no longer there"):
        acts["0"].load()


def test_a_file_that_cannot_be_examined_is_not_replaced(tmp_path, monkeypatch):
    path, stat = tmp_path / "table.csv", os.stat
    path.write_text("mine")

    def unreliable(name, **options):
        if Path(name) == path:
            raise OSError(errno.EIO, "a passing fault")
        return stat(name, **options)

    monkeypatch.setattr(os, "stat", unreliable)
    with pytest.raises(ncd.NcdError, match="a passing fault"):
        write_file(path, b"new")
    assert path.read_text() == "mine"


def test_writing_a_shard_lists_nothing(folder, monkeypatch):
    listed, ls = [], Disk.ls

    def batches():
        yield BATCHES[0]
        listed.clear()
        yield from BATCHES * 10
        assert (folder / "0/c/20/0").exists()
        assert not listed

    def watched(fs, path, **options):
        listed.append(path)
        return ls(fs, path, **options)

    monkeypatch.setattr(Disk, "ls", watched)
    assert len(record(f"disk://{folder}", batches())) == 410


def test_a_deletion_that_silently_fails_is_reported(folder, monkeypatch):
    url = f"disk://{folder}"
    record(url)
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "rm_file", lambda *_: None)
        with pytest.raises(ncd.StoreError, match="could not be deleted"):
            record(url, BATCHES[:1], overwrite=True)
    np.testing.assert_array_equal(record(url, BATCHES[:1], resume=True)["0"], VALUES[:10])
