import dataclasses

import numpy as np
import pytest

import ncd

# Names that a page, a plot or a spreadsheet could take for something other than text.
CLASSES = ["ɑ̃", "<b>x</b>", "</script>", "$a^$", "猫", "&amp;", "d", "e", "f", "g", "rare"]
LAYERS = ["=1+1", '<i id="stray">deep</i>']
SETS = {"<u>low</u>": CLASSES[:5], '@even,"x"': CLASSES[:10:2], "f:middle": CLASSES[3:7]}


@pytest.fixture(scope="session")
def acts():
    random = np.random.default_rng(0)
    labels = np.append(np.arange(600) % 10, [10, 10])
    table = ncd.Concepts.from_sets(SETS, CLASSES).matrix
    arrays = {}
    for layer in LAYERS:
        values = random.normal(size=(602, 30))
        for unit in range(20):
            values[:, unit] += random.uniform(3, 8) * (table[labels, unit % 3] == unit % 2)
        values[:, -1] = 0
        arrays[layer] = np.maximum(values, 0)
    speakers = [f"<s>{index}" for index in random.integers(5, size=602)]
    return ncd.from_arrays(arrays, labels, classes=CLASSES, groups={"speaker": speakers})


@pytest.fixture(scope="session")
def found(acts):
    return ncd.dissect(acts, ncd.Concepts.from_sets(SETS, CLASSES), permutations=199)


@pytest.fixture
def undrawn(monkeypatch):
    """Skip the plots, which take most of a report's time."""
    monkeypatch.setattr("ncd.report.page.figures", lambda *_: {})


@pytest.fixture
def write(tmp_path):
    def written(found, **options):
        found.report(tmp_path / "report.html", overwrite=True, **options)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return written


@pytest.fixture(scope="session")
def scenes():
    """30 images of 3 × 4 cells. Unit 0 follows the sky, which is a class and a column."""
    random = np.random.default_rng(0)
    labels, values = random.choice(["sky", "tree", "road"], 360), random.normal(size=(360, 4))
    values[:, 0] += 9 * (labels == "sky")
    items, positions = np.divmod(np.arange(360), 12)
    acts = ncd.from_arrays(
        {"x": values}, labels, groups={"sky": labels == "sky"}, items=items, positions=positions
    )
    return dataclasses.replace(acts, provenance=dataclasses.replace(acts.provenance, grid=(3, 4)))
