"""Runs the manual's snippets, each page's in order, and the docstrings' examples, in empty folders.

`python tests/test_docs.py` writes the worked pages' printed results and pictures anew.
"""

import contextlib
import doctest
import inspect
import io
import re
import shlex
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ncd
from ncd.cli import main
from ncd.core import plugins

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]
WORKED = ["images", "text", "speech", "tables"]
# A block of text shows what the code before it prints, and a picture is one that the code saves.
PRINTED = re.compile(r"```text\n((?s:.*?))```")
PICTURE = re.compile(r"\]\(images/(.+?)\)")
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
    for seam in plugins.SEAMS:
        monkeypatch.setitem(plugins._registered, seam, {})
    yield
    plt.close("all")


def snippets(page, language="python", marks=("",)):
    found = re.findall(
        rf"(?:<!-- (.*) -->\n)?```{language}\n((?s:.*?))```", page.read_text("utf-8")
    )
    return [code for mark, code in found if mark in marks]


def run(page, marks=("",)):
    """The names that a page's code defines, and the output of each snippet that prints."""
    names, printed = {}, []
    for code in snippets(page, marks=marks):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, page.name, "exec"), names)
        printed.append(output.getvalue())
    return names, list(filter(None, printed))


@pytest.mark.parametrize(
    ("page", "marks"),
    [pytest.param(page, [""], id=page.stem) for page in PAGES if page.stem not in WORKED]
    + [pytest.param(ROOT / "docs/models.md", ["", "pretrained"], marks=pytest.mark.pretrained)],
)
def test_a_page_runs(page, marks):
    assert "ncd" in run(page, marks)[0]


def worked(name):
    """Run a worked page, and check that it shows what its code gives."""

    def verdicts(text):  # the table at the top, less the figures that another processor may change
        return re.sub(r"\d+", "", text.partition("\n\n")[0]).split()

    page = ROOT / f"docs/{name}.md"
    names, printed = run(page)
    text = page.read_text("utf-8")
    assert list(map(verdicts, PRINTED.findall(text))) == list(map(verdicts, printed))
    assert PICTURE.findall(text) == [path.name for path in Path().glob("*.png")]
    return names


def findings(answers):
    """For each concept, the questions whose answer is yes."""
    return {name: list(row.index[row == "yes"]) for name, row in answers.iterrows()}


def test_the_image_classifier_needs_the_stamps_neurons():
    page = worked("images")
    assert findings(page["answers"]) == {
        "stamp": ["detected", "encoded", "lost"],
        "scratch": ["detected", "encoded"],
    }
    assert "needs those neurons" in page["answers"].loc["stamp", "used_answer"]
    assert page["answers"].loc["stamp", "lost_groups"] == ["cropping"]
    assert (page["ablation"].query("mode == 'mean'")["p_adjusted"] > 0.05).all()


def test_the_text_classifier_needs_the_neurons_of_negation_and_not_of_tense():
    page = worked("text")
    assert findings(page["answers"]) == {
        "negation": ["detected", "encoded", "lost"],
        "past": ["detected", "encoded"],
    }
    needed = page["answers"]["used_answer"].str.contains("needs those neurons")
    assert needed.to_dict() == {"negation": True, "past": False}
    assert page["answers"].loc["negation", "lost_groups"] == ["Bo"]
    assert page["comparison"]["anps"].sel(group="Bo", concept="negation").min() < 0.25


def test_two_speakers_have_lost_voicing():
    page = worked("speech")
    assert findings(page["answers"]) == {
        "voiced": ["detected", "encoded", "lost"],
        "fricative": ["detected", "encoded"],
    }
    assert page["answers"].loc["voiced", "lost_groups"] == ["Bo", "Cy"]
    kept = page["comparison"]["anps"].sel(concept="voiced", sign=1).to_series()
    assert kept["Cy"] < kept["Bo"] < kept["Ann"]


def test_the_cultivar_explains_the_alcohol():
    page = worked("tables")
    both = ["detected", "encoded"]
    assert findings(page["answers"]) == {"alcohol": both, "proline": both}
    said = page["answers_within"].loc["alcohol", "detected_answer"]
    assert said.startswith("Yes, below the threshold.")
    assert "goes with proline" in said
    plain, within = (
        page[name].summary("concept").set_index("concept")["score"]
        for name in ("probes", "probes_within")
    )
    assert plain["alcohol"] > 0.7
    assert within["alcohol"] < 0.35
    assert within["proline"] > 0.6


def test_the_readme_runs():
    Path("traits.csv").write_text(TRAITS)
    labels = torch.arange(60) % 3
    loader = [(torch.eye(3)[labels], labels, {"speaker": torch.arange(60)})]
    names = {
        "model": nn.Sequential(OrderedDict(relu1=nn.ReLU())),
        **dict.fromkeys(["loader", "test_loader", "patient_loader"], loader),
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


def public():
    """Every public function and class, and the classes' own public methods and properties."""
    for module in (ncd, ncd.plot, ncd.labels, ncd.report, ncd.tables, ncd.testing, ncd.plugins):
        for name in module.__all__:
            if callable(each := getattr(module, name)):
                yield f"{module.__name__}.{name}", each
            if inspect.isclass(each):
                for key, member in inspect.getmembers(each):
                    code = getattr(member, "fget", member)
                    if key[0] != "_" and str(getattr(code, "__module__", "")).startswith("ncd."):
                        yield f"{module.__name__}.{name}.{key}", member


PUBLIC = dict(public())
# These methods serve only inside a plugin, and need no example. docs/plugins.md has whole plugins.
FOR_PLUGINS = ("ncd.Block.", "ncd.Design.", "ncd.Draws.", "ncd.Sums.", "ncd.Iou.of_sums")


def needs_example(name):
    each = PUBLIC[name]
    is_call = inspect.isfunction(each) or inspect.ismethod(each)
    return ">>>" in (each.__doc__ or "") or (is_call and not name.startswith(FOR_PLUGINS))


@pytest.mark.parametrize("name", list(filter(needs_example, PUBLIC)))
def test_a_docstrings_example_runs(name):
    text = inspect.getdoc(PUBLIC[name]) or ""
    example = doctest.DocTestParser().get_doctest(text, {"ncd": ncd}, name, None, None)
    failed, tried = doctest.DocTestRunner(verbose=False).run(example)
    assert tried, f"{name} has no example in its docstring."
    assert not failed


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: ncd\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(listed) == set(ncd.__all__) - {"__version__"}


def refresh(page):
    """Put what a page's code prints and draws into the manual."""
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        printed = iter(run(page)[1])
        page.write_text(PRINTED.sub(lambda _: f"```text\n{next(printed)}```", text), "utf-8")
        for name in PICTURE.findall(text):  # a small palette keeps the files small
            picture = Image.open(name).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            picture.save(ROOT / "docs/images" / name, optimize=True)


if __name__ == "__main__":
    matplotlib.use("Agg")
    for name in WORKED:
        refresh(ROOT / f"docs/{name}.md")
