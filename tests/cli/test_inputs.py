import json
from pathlib import Path

import numpy as np
import pytest

from ncd.cli import main
from ncd.cli.inputs import activations
from ncd.core.errors import NcdError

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


@pytest.fixture
def labels(tmp_path):
    def labels(*lines):
        np.save(tmp_path / "x.npy", np.eye(len(lines)))
        (path := tmp_path / "y.csv").write_bytes("\n".join(["label", *lines]).encode())
        acts = activations(str(tmp_path / "x.npy"), path, None, "utf-8")
        return [acts.classes[code] for code in acts.codes]

    return labels


def test_integer_labels_as_spreadsheets_and_people_write_them(labels):
    assert labels("0E+00", "1.2E+01", "１", "1", "−100") == ["0", "12", "1", "1"]


def test_other_labels_stay_as_typed(labels):
    names = ["007", "1e5", "NA", "1", "sea otter"]
    assert labels(*names) == names


@pytest.mark.parametrize("cell", ["NaN", "n/a", "#DIV/0!"])
def test_a_missing_value_among_integer_labels_is_no_class(labels, cell):
    with pytest.raises(NcdError, match=f"label 2 is '{cell}'.*-100"):
        labels("0", cell, "1")
