"""An interrupted run ends whole, and never takes in the work of another."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ncd
from ncd.store.folders import LocalFolder
from tests.store.runs import BATCHES, X, Y, assert_whole, failing, interrupted, model

pytestmark = pytest.mark.usefixtures("small_bands")


@pytest.mark.parametrize("after", [1, 2, 9, 15])
def test_resume_skips_finished_work_and_ends_whole(tmp_path, after):
    path = interrupted(tmp_path / "run.zarr", after)
    with pytest.raises(ncd.StoreError, match=r"unfinished.*resume=True"):
        ncd.open(path)
    with pytest.raises(ncd.StoreError, match="resume=True"):
        ncd.record(model(), BATCHES, "*", store=path)
    seen = []
    acts = ncd.record(
        model(),
        BATCHES,
        "*",
        store=path,
        resume=True,
        forward=lambda m, x: seen.append(int(x[0, 0]) // 490) or m(x),
    )
    assert_whole(acts)
    assert [index for index in seen if index] == list(range(after, 15))
    assert [each.name for each in tmp_path.iterdir()] == ["run.zarr"]
    assert not (path / "progress").exists()


@pytest.mark.parametrize("file", ["0/c/1/0", "progress/1", "progress/tail"])
def test_resume_writes_damaged_work_again(tmp_path, file):
    path = interrupted(tmp_path / "run.zarr")
    (path / file).write_bytes((path / file).read_bytes()[:-9])
    assert_whole(ncd.record(model(), BATCHES, "*", store=path, resume=True))


@pytest.mark.parametrize(
    "files", [["0/c/1/0"], ["progress/1"], ["progress/tail"], ["0/c/1/0", "1/c/1/0", "progress/1"]]
)
def test_resume_does_not_adopt_the_work_of_another_run(tmp_path, files):
    path, other = interrupted(tmp_path / "run.zarr"), tmp_path / "other.zarr"
    batches = [(x + 1, y + 1, groups) for x, y, groups in BATCHES]
    with pytest.raises(KeyboardInterrupt):
        ncd.record(model(), failing(9, batches), "*", store=other)
    for file in files:
        shutil.copy(other / file, path / file)
    assert_whole(ncd.record(model(), BATCHES, "*", store=path, resume=True))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"model": model(0.2)}, "weights"),
        ({"layers": "0"}, "layers"),
        ({"view": "max"}, "views"),
        ({"classes": list("abc")}, "classes"),
        ({"forward": lambda m, x: m(x * 2)}, "forward"),
        ({"batches": [BATCHES[0], BATCHES[2], BATCHES[1], *BATCHES[3:]]}, "data"),
        (
            {
                "batches": [
                    *BATCHES[:3],
                    (BATCHES[3][0], BATCHES[4][1], BATCHES[3][2]),
                    *BATCHES[4:],
                ]
            },
            "data",
        ),
        ({"batches": BATCHES[:5]}, "data"),
    ],
)
def test_resume_refuses_another_run_and_keeps_the_first(store, finished, change, what):
    path = store if finished else interrupted(store.with_name("other.zarr"))
    with pytest.raises(ncd.StoreError, match=f"Cannot resume.*{what}"):
        ncd.record(
            **({"model": model(), "batches": BATCHES, "layers": "*"} | change),
            store=path,
            resume=True,
        )
    assert_whole(ncd.record(model(), BATCHES, "*", store=path, resume=True))


def test_resume_refuses_a_reshuffled_loader(tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 7, shuffle=True)
    with pytest.raises(KeyboardInterrupt):
        ncd.record(model(), failing(9, list(loader)), "*", store=tmp_path / "s")
    with pytest.raises(ncd.StoreError, match="shuffling"):
        ncd.record(model(), loader, "*", store=tmp_path / "s", resume=True)


@pytest.mark.parametrize("files", [0, 1, 8, 20, 25, 29, 33])
def test_a_full_disk_is_an_error_and_can_be_resumed(tmp_path, files):
    room, write = iter(range(files)), LocalFolder.write

    def limited(folder, key, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, key, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFolder, "write", limited)
        with pytest.raises(ncd.StoreError, match="No space left"):
            ncd.record(model(), BATCHES, "*", store=tmp_path / "s")
    with pytest.raises(ncd.StoreError, match="resume=True"):
        ncd.open(tmp_path / "s")
    assert_whole(ncd.record(model(), BATCHES, "*", store=tmp_path / "s", resume=True))


@pytest.mark.parametrize("mend", ["resume", "overwrite"])
def test_the_drafts_of_a_killed_writer_block_nothing_and_are_removed(tmp_path, mend):
    path = interrupted(tmp_path / "s")
    for folder in (path, path / "0/c/1", path / "progress"):
        (folder / ".ncd-0123456789abcdef.tmp").write_text("half")
    assert_whole(ncd.record(model(), BATCHES, "*", store=path, **{mend: True}))
    assert not list(tmp_path.rglob("*.tmp"))


def test_resume_tells_files_apart(tmp_path):
    def record(*names):
        batches = [([Path(name)], [0]) for name in names]
        return ncd.record(
            nn.Sequential(nn.ReLU()),
            batches,
            "0",
            store=tmp_path / "s",
            resume=True,
            forward=lambda m, _: m(torch.ones(1, 1)),
        )

    record("a", "b")
    with pytest.raises(ncd.StoreError, match="other data"):
        record("a", "c")
