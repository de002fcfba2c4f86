import io
import json

import numpy as np
import pandas as pd
import pytest

import ncd

LAB = """
import torch
def model():
    return torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1, bias=False), torch.nn.AvgPool2d(2)).apply(
        lambda each: hasattr(each, "weight") and torch.nn.init.dirac_(each.weight)
    )
def loader():
    random = torch.Generator().manual_seed(0)
    masks = torch.rand(60, 3, 4, generator=random) < 0.2
    masks = masks.repeat_interleave(2, 1).repeat_interleave(2, 2)
    images = torch.rand(60, 2, 6, 8, generator=random)
    images[:, 1] += 2 * masks
    return [(images, {"masks": masks.long()})]
"""


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"layer": str})


def test_layers_with_different_grids_are_dissected_and_explained_in_one_call(run, tmp_path):
    (tmp_path / "grid_lab.py").write_text(LAB)
    record = "record grid_lab:model grid_lab:loader -l 0 -l 1 --annotation masks=sky,tree -o r.zarr"
    assert "--by-grid" in run(record, 1)
    run(f"{record} --by-grid")
    assert [each["samples"] for each in json.loads(run("info r.zarr --json"))] == [2880, 720]
    line = "dissect r.zarr annotations --column tree --method iou --top 0.2 -o f.ncd"
    found = table(run(f"{line} --table detectors --csv")).query("score > 0.5")
    assert found[["layer", "unit", "concept"]].values.tolist() == [
        ["0", 1, "tree"],
        ["1", 1, "tree"],
    ]
    assert ncd.load("f-3x4.ncd").settings["method"] == "iou(top=0.2)"
    assert "f-6x8.ncd" in run(line, 1)
    formulas = table(run("explain r.zarr tree --top 0.2 -l 1 --unit 1 --csv"))
    assert formulas[["layer", "formula"]].values.tolist() == [["1", "tree"]]
    assert "Did you mean 'tree'" in run("dissect r.zarr trees", 1)


@pytest.mark.parametrize(
    "line",
    [
        "x.npy people.csv --on item --column age --categorical site",
        "x.npy age,site --labels people.csv --categorical site",
        "x.npz age,site --categorical site",
    ],
)
def test_every_way_of_naming_annotations_gives_numpys_scores(run, line):
    random = np.random.default_rng(0)
    people = pd.DataFrame({"item": range(200), "age": random.normal(50, 9, 200).round(1)})
    people["site"], values = people["item"] % 3, random.normal(size=(200, 2))
    values[:, 0] += people["age"] / 5
    people.loc[:9, "age"] = np.nan
    people.to_csv("people.csv", sep=";", decimal=",", index=False)
    np.save("x.npy", values)
    np.savez("x.npz", x=values, age=people["age"], site=people["site"])
    found = table(run(f"dissect {line} --table concept --csv -o f.ncd")).set_index("concept")
    assert found.index.tolist() == ["age", "site:0", "site:1", "site:2"]
    assert found["best_score"]["age"] == pytest.approx(people["age"].corr(pd.Series(values[:, 0])))
    if "--on" not in line:
        source = line.replace("age,site ", "").replace(" --categorical site", "")
        assert table(run(f"compare f.ncd {source} --csv"))["value"][0] == 1


def test_a_table_of_samples_without_its_key_is_not_read_as_classes(run, tmp_path):
    (tmp_path / "people.csv").write_text("item,age\n0,31\n1,58\n")
    assert "--on" in run("dissect x.npy people.csv", 1)


def test_probes_are_printed_saved_and_drawn(run, tmp_path):
    random = np.random.default_rng(0)
    present = random.random(300) < 0.5
    np.savez("x.npz", x=random.normal(size=(300, 4)) + present[:, None], present=present)
    assert ".png" in run("probe x.npz present --depth-plot d.doc", 1)
    printed = run("probe x.npz present --size 2 -o p.npz --depth-plot d.png --sizes-plot s.svg")
    assert printed == run("info p.npz")
    assert (tmp_path / "d.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "s.svg").read_text()
    rows = json.loads(run("probe x.npz present --size 2 --json"))
    assert [row["score"] for row in rows] == ncd.Probes.load("p.npz").summary()["score"].tolist()
    assert json.loads(run("probe x.npz present --table concept --json"))[0]["enough"] == 4
