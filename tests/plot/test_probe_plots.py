"""The plots of probes show the numbers of the summary."""

import numpy as np
import pytest

import ncd
from ncd.plot import canvas
from tests.plot.reading import drawn, ticks


@pytest.fixture(scope="module")
def probes():
    made = ncd.testing.simulate(layers=3, units=8, planted=5, concepts=5, samples=240)
    arrays = {f"model.$\\bad{{$.{name}.output": made.acts[name].values for name in made.acts}
    acts = ncd.from_arrays(arrays, made.acts.codes, classes=made.acts.classes)
    return ncd.probe(acts, made.concepts)


def heights(ax, gid):
    return [line.get_ydata() for line in drawn(ax, gid)]


def test_depth_has_each_concepts_scores_intervals_and_chance(probes):
    with canvas.detached():
        ax = ncd.plot.probe_depth(probes, size=2)
    ax.figure.draw_without_rendering()
    table = probes.summary().query("size == 2").set_index(["concept", "layer"]).sort_index()
    np.testing.assert_allclose(np.ravel(heights(ax, "score")), table["score"])
    bars = [each.get_segments() for each in drawn(ax, "interval")]
    np.testing.assert_allclose(np.array(bars)[..., 1].reshape(-1, 2), table[["low", "high"]])
    assert heights(ax, "chance") == [[0.5, 0.5]]
    assert ticks(ax.xaxis) == ["layer0", "layer1", "layer2"]


def test_sizes_shows_the_best_layer(probes):
    with canvas.detached():
        ax = ncd.plot.probe_sizes(probes, concept="concept1")
    best = probes.summary("concept").iloc[[1]][["layer", "concept"]]
    np.testing.assert_allclose(*heights(ax, "score"), probes.summary().merge(best)["score"])
    assert ticks(ax.xaxis) == ["1", "2", "4", "8"]


@pytest.mark.parametrize("options", [{"size": 3}, {"concept": "x"}, {"layer": "x"}])
def test_unknown_names_are_refused(probes, options):
    with pytest.raises(ncd.NcdError, match="There is no"):
        ncd.plot.probe_depth(probes, **options)
