"""Nothing is lost, and damage is never read as data."""

import errno
import json
import pickle
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ncd
from ncd.store.folders import LocalFolder

pytestmark = pytest.mark.usefixtures("small_bands")
X = torch.arange(100 * 70).reshape(100, 70).float()
Y = torch.arange(100) % 3
BATCHES = [
    (x, y, {"speaker": [f"s{v}" for v in y]}) for x, y in zip(X.split(7), Y.split(7), strict=True)
]


def model(slope=0.1):
    return nn.Sequential(nn.Identity(), nn.PReLU(init=slope))


def failing(after, batches=BATCHES):
    yield from batches[:after]
    raise KeyboardInterrupt


@pytest.fixture
def store(tmp_path):
    ncd.record(model(), BATCHES, "*", store=tmp_path / "run.zarr")
    return tmp_path / "run.zarr"


def interrupted(path, after=9, **options):
    with pytest.raises(KeyboardInterrupt):
        ncd.record(model(), failing(after), "*", store=path, **options)
    return path


def assert_whole(acts):
    np.testing.assert_array_equal([acts["0"], acts["1"]], [X, X])
    assert acts.samples["speaker"].tolist() == [f"s{v}" for v in Y]
    assert acts.samples["item"].tolist() == list(range(100))
    assert acts.codes.tolist() == Y.tolist()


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


def assert_refused(store, message):
    with pytest.raises(ncd.StoreError, match=message):
        ncd.verify(store)
    with pytest.raises(ncd.StoreError, match=message):
        ncd.profile(ncd.open(store))


@pytest.mark.parametrize(
    "pairs",
    [
        [("a/0/c/1/0", "b/0/c/1/0")],
        [("a/0/c/1/0", "a/0/c/2/0")],
        [("a/0/c/1/0", "a/1/c/1/0")],
        [("a/0", "b/0")],
        [("a/0/c", "a/1/c"), ("a/0/checksums", "a/1/checksums")],
    ],
)
def test_files_that_changed_places_are_refused(tmp_path, pairs):
    for name, scale in (("a", -1), ("b", -2)):
        ncd.record(model(), [(X * scale, Y)], "*", store=tmp_path / name)
    for first, second in pairs:
        for old, new in ((first, "spare"), (second, first), ("spare", second)):
            (tmp_path / old).rename(tmp_path / new)
    assert_refused(tmp_path / "a", "a/0/.* belongs to another recording")


def test_chunks_that_changed_places_in_a_shard_are_refused(store):
    data, size = (store / "0/c/1/0").read_bytes(), 16 * 35 * 4 + 4
    (store / "0/c/1/0").write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    assert_refused(store, "0/c/1/0 belongs to .* another place")


def test_what_a_task_pickles_does_not_grow_with_the_store(tmp_path):
    sizes = []
    for rows in (16, 1600):
        batch = torch.ones(rows, 70), torch.arange(rows) % 3
        acts = ncd.record(model(), [batch], "0", store=tmp_path / f"{rows:04d}")
        sizes.append(len(pickle.dumps(acts.source("0").of_units(slice(0, 35)))))
    assert sizes[1] <= sizes[0] + 8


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


@pytest.mark.parametrize("damage", ["delete", "truncate", "extend", "flip"])
def test_every_damaged_file_is_named(store, damage):
    random = np.random.default_rng(0)
    files = [each for each in store.rglob("*") if each.is_file() and each.parent != store]
    assert ncd.verify(store) == len(files) == 26
    for file in files:
        data = file.read_bytes()
        place = random.choice([random.integers(len(data)), len(data) - 7])
        flipped = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        file.unlink()
        if damage != "delete":
            file.write_bytes(
                {"truncate": data[:place], "extend": data + b"0", "flip": flipped}[damage]
            )
        name = str(file.relative_to(store))
        with pytest.raises(ncd.StoreError, match=name):
            ncd.verify(store)
        if file.name != "zarr.json":
            with pytest.raises(ncd.StoreError, match=name):
                (ncd.profile(ncd.open(store)), ncd.open(store).samples)
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "newer.*Upgrade"), ({"rows": 99}, "damaged")]
)
def test_a_newer_or_altered_manifest_is_refused(store, change, message):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["ncd"] |= change
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(ncd.StoreError, match=message):
        ncd.open(store)


def test_a_store_is_replaced_only_when_asked_and_survives_a_failed_run(store):
    other = [(X[:5] * 0, Y[:5])]
    with pytest.raises(ncd.StoreError, match="overwrite=True"):
        ncd.record(model(), other, "0", store=store)
    interrupted(store, overwrite=True)
    assert_whole(ncd.open(store))
    with pytest.raises(ncd.StoreError, match="overwrite=True with resume=True"):
        ncd.record(model(), BATCHES, "*", store=store, resume=True)
    earlier = ncd.record(model(), BATCHES, "*", store=store, resume=True, overwrite=True)
    assert_whole(earlier)
    assert len(ncd.record(model(), other, "0", store=store, overwrite=True)) == 5
    assert list(store.parent.iterdir()) == [store]
    with pytest.raises(ncd.StoreError, match="replaced after it was opened"):
        earlier["0"].load()


def test_what_is_not_ours_is_never_deleted(store, tmp_path):
    for folder, file in (
        (tmp_path / "thesis", "text.md"),
        (tmp_path / "foreign", "zarr.json"),
        (store, "notes.md"),
    ):
        folder.mkdir(exist_ok=True)
        (folder / file).write_text("{}")
        for path in (folder, folder / file):
            with pytest.raises(ncd.StoreError):
                ncd.record(model(), BATCHES, "*", store=path, overwrite=True)
        assert (folder / file).read_text() == "{}"


def test_a_second_writer_is_refused(tmp_path):
    def batches():
        yield from BATCHES[:5]
        for options in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(ncd.StoreError, match="Another writer"):
                ncd.record(model(), BATCHES, "*", store=tmp_path / "s", **options)
        yield from BATCHES[5:]

    assert_whole(ncd.record(model(), batches(), "*", store=tmp_path / "s"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_the_later_writer_takes_over(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "No locks")

    def overtaken():
        yield from BATCHES[:2]
        assert_whole(ncd.record(model(), BATCHES, "*", store=tmp_path / "s", resume=True))
        yield from [(x + 1, y, groups) for x, y, groups in BATCHES[2:]]

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    (tmp_path / "s.ncd-lock").write_text("1234\nanother-node\n")
    with pytest.raises(ncd.StoreError, match="Another writer has taken over"):
        ncd.record(model(), overtaken(), "*", store=tmp_path / "s")
    assert_whole(ncd.open(tmp_path / "s"))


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


def test_a_run_that_cannot_fit_is_refused_at_once(tmp_path):
    class Endless:
        def __len__(self):
            return 10**13

        def __iter__(self):
            return failing(1)

    with pytest.raises(ncd.LimitError, match=r"needs about 41440\.0 TB"):
        ncd.record(model(), Endless(), "*", store=tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_format_1_still_opens(tmp_path):
    """Never write these fixtures again: they stand for what users have stored."""
    fixtures = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "f")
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


@pytest.mark.parametrize(
    "file", ["run.zarr/0/notes.md", "run.zarr/progress/notes.md", "run.zarr.ncd-old/notes.md"]
)
def test_files_deep_in_or_beside_a_store_are_kept(store, file):
    mine = store.parent / file
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert_whole(ncd.record(model(), BATCHES, "*", store=store, resume=True))
    with pytest.raises(ncd.StoreError, match=r"notes\.md"):
        ncd.record(model(), BATCHES, "*", store=store, overwrite=True)
    assert mine.read_text() == "mine"


def test_the_default_format_of_zarr_changes_nothing(tmp_path):
    with zarr.config.set({"default_zarr_format": 2}):
        assert_whole(ncd.record(model(), BATCHES, "*", store=tmp_path / "s"))
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "s", zarr_format=3)["0"], X)


def test_no_folder_has_a_name_that_windows_reserves(tmp_path):
    inner = nn.Sequential(OrderedDict(head=nn.Identity()))
    net = nn.Sequential(OrderedDict(aux=inner, CON=nn.Identity(), conv=nn.Identity()))
    layers = ["aux", "aux.head", "CON", "conv"]
    acts = ncd.record(net, [(X, Y, {"com1": Y})], layers, store=tmp_path / "s")
    names = {each.name for each in (tmp_path / "s").iterdir()}
    assert names >= {"x2_aux", "x2_aux.head", "x2_CON", "x2_com1", "conv"}
    np.testing.assert_array_equal([acts[layer] for layer in layers], [X] * 4)
    assert acts.samples["com1"].tolist() == Y.tolist()


@pytest.mark.parametrize("mend", ["resume", "overwrite"])
def test_the_drafts_of_a_killed_writer_block_nothing_and_are_removed(tmp_path, mend):
    path = interrupted(tmp_path / "s")
    for folder in (path, path / "0/c/1", path / "progress"):
        (folder / ".ncd-0123456789abcdef.tmp").write_text("half")
    assert_whole(ncd.record(model(), BATCHES, "*", store=path, **{mend: True}))
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_replacement_that_another_writer_began_anew_is_not_moved_in(store, monkeypatch):
    other = interrupted(store.with_name("other"))

    def begin_anew(draft):
        shutil.rmtree(draft.path)
        other.rename(draft.path)

    monkeypatch.setattr("ncd.store.writer.remove_progress", begin_anew)
    with pytest.raises(ncd.StoreError, match="Another writer"):
        ncd.record(model(), BATCHES[:1], "*", store=store, overwrite=True)
    assert_whole(ncd.open(store))
