import json
from pathlib import Path

import numpy as np
import pytest

from ncd.cli import main

LABELS = np.repeat(list("abc"), 10)


@pytest.fixture
def dissect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", fc=(LABELS != "c")[:, None] * 1.0, labels=LABELS)

    def dissect(table, *options, name="t.csv"):
        Path(name).write_text(table)
        return main(["dissect", "x.npz", name, *options]), *capsys.readouterr()

    return dissect


def test_an_ambiguous_table_is_refused_with_the_option_that_settles_it(dissect):
    status, out, err = dissect("class,t\na,1\nb,0\nc,-\n")
    assert (status, out) == (1, "")
    assert "--absent" in err


@pytest.mark.parametrize(("absent", "detectors"), [("0", 0), ("-", 1), ("-1", 1)])
def test_absent_reaches_the_table(dissect, absent, detectors):
    _, out, _ = dissect("class,t\na,1\nb,0\nc,-\n", "--absent", absent, "--json")
    assert len(json.loads(out)["detectors"]) == detectors


def test_a_message_names_the_option_and_leaves_the_users_text_alone(dissect):
    table = "class,t\na,+\nc,-\n"
    assert "--min-count" in dissect(table, "--min-count", "99")[2]
    assert "view=side.csv" in dissect("", name="view=side.csv")[2]


def test_csv_cannot_steer_the_terminal(dissect):
    _, out, err = dissect("class,\x1b[2Jt\na,+\nc,-\n", "--csv", "--table", "detectors")
    assert "<U+001B>[2Jt" in out
    assert "\x1b" not in out + err
