import numpy as np
import pytest
from matplotlib.figure import Figure

import ncd

CLASSES = ["ɑ̃", "ʁ", "ɥ", "$a^$", "_b", "c", "d", "e", "f", "g"]
SETS = {
    "v:$x^$": {"present": CLASSES[:3], "absent": CLASSES[3:9]},
    "v:even": CLASSES[::2],
    "_late": CLASSES[6:],
}
LAYERS = ["_first", "$b^$"]


def record(seed, speakers=None):
    """Units 0-11 follow the concepts; speaker k has lost a share k/6 of that signal."""
    random = np.random.default_rng(seed)
    labels = np.arange(1200) % 10
    who = np.arange(1200) // 200
    table = ncd.Concepts.from_sets(SETS, CLASSES).matrix
    arrays = {}
    for depth, layer in enumerate(LAYERS):
        values = random.normal(size=(1200, 24))
        for unit in range(7 + 5 * depth):
            signal = 6.0 * (table[labels, unit % 3] == (unit % 4 > 0))
            values[:, unit] += signal * (1 - who / 6 if speakers else 1)
        values[:, -1] = 0
        arrays[layer] = np.maximum(values, 0)
    groups = {"speaker": np.array(speakers)[who]} if speakers else None
    return ncd.from_arrays(arrays, labels, classes=CLASSES, groups=groups)


@pytest.fixture(scope="session")
def acts():
    return record(0)


@pytest.fixture(scope="session")
def found(acts):
    return ncd.dissect(acts, ncd.Concepts.from_sets(SETS, CLASSES), permutations=99)


@pytest.fixture(scope="session")
def others():
    return record(1, ["$s^$", "_t", "u", "v", "w", "x"])


@pytest.fixture(scope="session")
def comparison(found, acts, others):
    return ncd.compare(found, others, by="speaker", reference=acts, draws=5)


@pytest.fixture
def ax():
    """Axes that must also render: a name taken for TeX, or a missing glyph, fails only then."""
    figure = Figure((10, 6), dpi=40)
    yield figure.subplots()
    figure.draw_without_rendering()
