"""Runs the manual's snippets: each page's in order, in an empty folder."""

import doctest
import re
import shlex
import sys
from collections import OrderedDict
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from torch import nn

import ncd
from ncd.cli import main
from ncd.core import plugins

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]
TRAITS = "class,pet\ncat,+\ndog,+\nfox,-\n"
LAB = """
import collections, torch
def model():
    inner = torch.nn.Sequential(collections.OrderedDict(relu=torch.nn.ReLU()))
    return torch.nn.Sequential(inner)
def loader():
    labels = torch.arange(30) % 3
    return [(torch.eye(3)[labels], labels, {"speaker": "a"})]
patients = loader
def scenes():
    masks = (torch.arange(480).reshape(30, 4, 4) % 7 < 2).long()
    return [(masks[:, None].float(), {"masks": masks})]
"""


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(plugins._registered, "scores", {})


def snippets(page, language="python", marks=("",)):
    found = re.findall(
        rf"(?:<!-- (.*) -->\n)?```{language}\n((?s:.*?))```", page.read_text("utf-8")
    )
    return [code for mark, code in found if mark in marks]


@pytest.mark.parametrize(
    ("page", "marks"),
    [pytest.param(page, [""], id=page.stem) for page in PAGES]
    + [pytest.param(ROOT / "docs/models.md", ["", "pretrained"], marks=pytest.mark.pretrained)],
)
def test_a_page_runs(page, marks):
    names = {}
    for code in snippets(page, marks=marks):
        exec(compile(code, page.name, "exec"), names)
    assert "ncd" in names


def test_the_readme_runs():
    Path("traits.csv").write_text(TRAITS)
    labels = torch.arange(30) % 3
    loader = [(torch.eye(3)[labels], labels, {"speaker": "a"})]
    model = nn.Sequential(OrderedDict(relu1=nn.ReLU()))
    names = {
        "model": model,
        "loader": loader,
        "patient_loader": loader,
        "names": ["cat", "dog", "fox"],
    }
    for code in snippets(ROOT / "README.md"):
        exec(code, names)
    assert names["found"].detectors["sign"].tolist() == [1, 1, -1]


def test_the_commands_run(capsys):
    Path("lab.py").write_text(LAB)
    Path("traits.csv").write_text(TRAITS)
    Path("labels.csv").write_text("label\n" + "cat\ndog\nfox\n" * 10)
    Path("photos.csv").write_text("item,dark\n" + "".join(f"{i},{i % 2}\n" for i in range(30)))
    np.save("dense.npy", np.tile(np.eye(3), (10, 1)))
    for line in "".join(snippets(ROOT / "docs/command-line.md", "sh")).splitlines():
        assert main(shlex.split(line.partition(" > ")[0])[1:]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("name", ["dissect", "compare"])
def test_a_docstrings_example_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(ncd, name), globs={"ncd": ncd})
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried > failed == 0
