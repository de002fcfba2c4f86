import io
import json

import numpy as np
import pandas as pd
import pytest

import ncd

LABELS = np.arange(40) % 4
NAMES = np.array(list("abcd"))[LABELS]
DETECTOR = {"unit": 0, "family": "all", "concept": "t", "sign": 1, "score": 1}


def test_from_a_model_to_a_report(run, tmp_path):
    assert json.loads(run("layers cli_lab:model cli_lab.py:loader --json"))[0]["shape"] == [40, 2]
    record = "record cli_lab:model cli_lab:loader -l 0 --store run.zarr --classes a,b,c,d"
    run(record)
    assert "--overwrite" in run(record, 1)
    assert json.loads(run("info run.zarr --json"))["classes"] == dict.fromkeys("abcd", 10)
    assert "Intact" in run("verify run.zarr")
    result = json.loads(run("dissect run.zarr t.csv --out found.ncd --json"))
    assert result["detectors"] == [{"layer": "0", **DETECTOR}]
    assert run("info found.ncd").strip() == repr(ncd.load("found.ncd"))

    table = pd.read_csv(io.StringIO(run("compare found.ncd run.zarr --by speaker --csv")))
    assert table.query("measure == 'dice'")[["group", "value"]].values.tolist() == [
        ["'=p", 1],
        ["q", 1],
    ]
    anps = json.loads(run("compare found.ncd run.zarr --json"))["anps"]
    assert [row["anps"] for row in anps] == [1, None]
    assert "healthy_low" in run("compare found.ncd run.zarr --reference run.zarr --draws 5")

    run("report found.ncd --reference run.zarr --compare run.zarr --by speaker --title Mine")
    assert "Mine" in (tmp_path / "report.html").read_text()
    for line in ("report found.ncd", "dissect run.zarr t.csv -o found.ncd"):
        assert "--overwrite" in run(line, 1)
    assert "named twice" in run("dissect run.zarr t.csv --report t.csv --overwrite", 1)
    (tmp_path / "run.zarr/0/c/0/0").write_bytes(b"")
    assert "0/c/0/0 is truncated" in run("verify run.zarr", 1)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\n".join(NAMES), ""),
        ("My labels\n\nLabel\n" + "\n\n".join(NAMES), ""),
        ("speaker;CLASS\r\n" + "".join(f"s;{name} \r\n" for name in NAMES), ""),
        ("\n".join(map(str, LABELS)), "--classes a,b,c,d"),
        ("\n".join(f"{label:.18e}" for label in LABELS), "--classes a,b,c,d"),
    ],
)
def test_arrays_with_a_label_file_as_people_save_it(run, tmp_path, text, options):
    (tmp_path / "y.txt").write_text(text)
    printed = run(f"dissect x.npy t.csv --labels y.txt {options} --table detectors --csv")
    assert pd.read_csv(io.StringIO(printed)).to_dict("records") == [{"layer": "x", **DETECTOR}]


def test_an_npz_holds_layers_labels_and_groups(run):
    np.savez("all.npz", fc=np.load("x.npy"), labels=NAMES, Half=np.arange(40) // 20)
    run("dissect all.npz t.csv -o found.ncd")
    rows = json.loads(run("compare found.ncd all.npz --by half --json"))["dice"]
    assert [(row["group"], row["layer"], row["dice"]) for row in rows] == [
        (0, "fc", 1),
        (1, "fc", 1),
    ]


@pytest.mark.parametrize(
    ("line", "message", "status"),
    [
        ("dissect", "Missing argument", 2),
        ("disect", "No such command", 2),
        ("dissect x.npy t.csv --threshold high", "--threshold", 2),
        ("dissect x.npy t.csv", "--labels", 1),
        ("dissect x.npy t.csv --labels short.txt", "39 lines, for 40 samples", 1),
        ("dissect x.npy t.csv --labels shifted.txt", "39 labels under 'y'", 1),
        ("dissect objects.npy t.csv --labels short.txt", "never loaded", 1),
        ("dissect nowhere.zarr t.csv", "no store", 1),
        ("info t.csv", "not a saved dissection", 1),
        ("layers cli_lab:modle cli_lab:loader", "Cannot load cli_lab:modle", 1),
        ("record cli_lab:model cli_lab:loader -l relu -o s", "no layer 'relu'", 1),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, line, message, status):
    (tmp_path / "short.txt").write_text("\n".join(NAMES[1:]))
    (tmp_path / "shifted.txt").write_text("\n".join(["y", *map(str, LABELS[1:])]))
    np.save("objects.npy", np.array([[print]]))
    assert message in run(line, status)


def test_plugins_are_listed(run):
    assert "ncd.stats.scores:Auroc" in run("plugins")


def test_the_demo_gives_the_known_answers_and_overwrites_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "ncd-demo.html").write_text("mine")
    said = []
    monkeypatch.setattr("ncd.cli._say", lambda _, message: said.append(message))
    printed = " ".join(run("demo").split())
    assert not said
    for row in (
        "neurons Yes, in 2 layers Cannot tell 1 of 3 groups underline",
        "Cannot tell No evidence faint speck No evidence Yes",
        "coin toss No evidence No evidence Not tested Not tested",
        "of their contrast in scanner “C”.",
    ):
        assert row in printed
    assert (tmp_path / "ncd-demo.html").read_text() == "mine"
    assert "data:image" in (tmp_path / "ncd-demo-2.html").read_text()


def test_a_label_table_gives_the_unit_and_the_stand_ins(run, tmp_path):
    random, speaker = np.random.default_rng(0), np.arange(40).repeat(20)
    np.save("x.npy", random.normal(size=(800, 6)) + 4 * (speaker % 2)[:, None])
    rows = (f"{s % 2},s{s},{index // 5}\n" for index, s in enumerate(speaker))
    (tmp_path / "rows.csv").write_text("label,Speaker,item\n" + "".join(rows))
    text = (tmp_path / "rows.csv").read_text()
    (tmp_path / "gap.csv").write_text(text.replace("s0,", ",", 1))
    (tmp_path / "ill.csv").write_text("class,ill\n0,0\n1,1\n")
    found = json.loads(run("dissect x.npy ill.csv --labels rows.csv --out f.ncd --json"))
    assert (found["settings"]["by"], found["summary"][0]["null"]) == ("Speaker", "Speaker")
    with_a_gap = json.loads(run("dissect x.npy ill.csv --labels gap.csv --json"))
    assert with_a_gap["settings"]["units"] == 41
    by_item = json.loads(run("dissect x.npy ill.csv --labels rows.csv --by item --json"))
    assert by_item["settings"]["units"] == 160
    both = "--labels rows.csv --reference x.npy --reference-labels rows.csv"
    compared = json.loads(run(f"compare f.ncd x.npy {both} --json"))
    assert compared["settings"]["stand_ins"] == "Speaker"


def test_dissect_takes_layers(run):
    labels = np.arange(40) % 4
    values = np.column_stack([labels < 2, labels > 0]).astype(float)
    np.savez("two.npz", fc=values, relu=values, labels=np.array(list("abcd"))[labels])
    rows = run("dissect two.npz t.csv --layer r* --csv").splitlines()
    assert [row.split(",")[0] for row in rows] == ["layer", "relu"]
    assert "no recorded layer 'gelu'" in run("dissect two.npz t.csv -l gelu", 1)
