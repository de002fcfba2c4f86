"""A writer loses nothing: no earlier store, no file of the user, no work of another writer."""

import errno
import shutil

import pytest

import ncd
from tests.store.runs import BATCHES, X, Y, assert_whole, failing, interrupted, model

pytestmark = pytest.mark.usefixtures("small_bands")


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
    for folder, file, fault in (
        (tmp_path / "thesis", "text.md", "not an ncd store"),
        (tmp_path / "foreign", "zarr.json", "not an ncd store"),
        (store, "notes.md", "which ncd did not write"),
    ):
        folder.mkdir(exist_ok=True)
        (folder / file).write_text("{}")
        for path, message in ((folder, fault), (folder / file, "is a file")):
            with pytest.raises(ncd.StoreError, match=message):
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


def test_a_run_that_cannot_fit_is_refused_at_once(tmp_path):
    class Endless:
        def __len__(self):
            return 10**13

        def __iter__(self):
            return failing(1)

    for store in (None, tmp_path / "s"):
        with pytest.raises(ncd.LimitError, match=r"needs about 41440\.0 TB"):
            ncd.record(model(), Endless(), "*", store=store)
    assert not list(tmp_path.iterdir())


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


def test_a_replacement_that_another_writer_began_anew_is_not_moved_in(store, monkeypatch):
    other = interrupted(store.with_name("other"))

    def begin_anew(draft):
        shutil.rmtree(draft.path)
        other.rename(draft.path)

    monkeypatch.setattr("ncd.store.writer.remove_progress", begin_anew)
    with pytest.raises(ncd.StoreError, match="Another writer"):
        ncd.record(model(), BATCHES[:1], "*", store=store, overwrite=True)
    assert_whole(ncd.open(store))
