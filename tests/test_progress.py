"""Progress where nobody watches, as in the log of a batch job."""

import sys

import pytest

from ncd.core.progress import progress_bar


@pytest.fixture
def work(monkeypatch, capsys):
    """Take a step every 10 seconds, and give the lines that this wrote."""
    monkeypatch.delenv("TQDM_DISABLE", raising=False)

    def lines(steps, total):
        times = iter(range(0, 10**6, 10))
        monkeypatch.setattr("ncd.core.progress.monotonic", lambda: next(times))
        with progress_bar("Recording", total, "batches") as bar:
            for _ in range(steps):
                bar.update()
        out, err = capsys.readouterr()
        assert not out
        return err.splitlines()

    return lines


def test_a_log_gets_ever_rarer_lines_and_none_for_short_work(work):
    assert work(5, 5) == []
    lines = work(360, 360)
    assert lines[0] == "ncd: Recording: 6 of 360 batches in 1 min, about 59 min left"
    assert [int(line.split()[7]) for line in lines] == [1, 2, 4, 8, 16, 26, 36, 46, 56]
    assert work(6, None) == ["ncd: Recording: 6 batches in 1 min"]


def test_a_notebook_gets_no_lines(work, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert work(360, 360) == []


def test_the_lines_can_be_turned_off(work, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert work(360, 360) == []
