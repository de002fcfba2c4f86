import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import ncd
from ncd import plot
from ncd.plot.selection import concepts_in
from tests.plot.reading import drawn, legend, ticks

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
close = np.testing.assert_allclose
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "$neg^$": RANDOM.random(600) < 0.3,
        "length": RANDOM.normal(size=600),
        "a:pos": RANDOM.choice(["noun", "verb", "other", None], 600),
    }
).rename_axis("item")
VALUES = RANDOM.normal(size=(600, 12))
VALUES[:, :3] += np.c_[3 * TABLE["$neg^$"], -2 * TABLE["length"], 4 * (TABLE["a:pos"] == "verb")]


@pytest.fixture(scope="module")
def acts():
    return ncd.from_arrays({"x": VALUES}, groups={"half": np.arange(600) % 2})


@pytest.fixture(scope="module")
def found(acts):
    return ncd.dissect(acts, ncd.Annotations(TABLE), permutations=99)


def test_neuron_ranks_its_concepts_beside_their_thresholds(found, ax):
    plot.neuron(found, "x", 1, ax=ax)
    assert ticks(ax.yaxis)[0] == "length"
    (bar,) = drawn(ax, "detects its absence")
    close(bar.get_width(), np.corrcoef(VALUES[:, 1], TABLE["length"])[0, 1], 1e-6)
    assert len(drawn(ax, "not a detector")) == 4
    assert drawn(ax, "threshold")[0].get_segments()[0][0, 0] == -0.25


def test_activations_by_side_leave_the_unknown_out(found, acts, ax):
    plot.neuron(found, "x", 2, acts=acts, ax=ax)
    verbs = TABLE["a:pos"] == "verb"
    for side, own in (("present", verbs), ("absent", ~verbs & TABLE["a:pos"].notna())):
        shares, edges, _ = drawn(ax, side)[0].get_data()
        close(shares, np.histogram(VALUES[own, 2], edges)[0] / own.sum())


def test_activations_against_a_real_concept(found, acts, ax):
    plot.neuron(found, "x", 1, acts=acts, ax=ax)
    counts, centres = ax.collections[0].get_array(), ax.collections[0].get_offsets()
    assert counts.sum() == 600
    close(
        np.average(centres, 0, counts.data),
        [VALUES[:, 1].mean(), TABLE["length"].mean()],
        atol=0.02,
    )


def test_medians_are_scores(found, ax):
    plot.medians(found, ax=ax)
    assert ticks(ax.yaxis) == ["+ $neg^$ (1)", "+ a:pos:verb (1)", "− length (1)"]
    rows = ax.images[0].get_array()[ax.get_yticks().astype(int)]
    close(rows, found.scores.sel(concept=ticks(ax.xaxis))[[0, 2, 1]])


def test_a_family_is_found_from_its_concepts_names(found, acts, ax):
    compared = ncd.compare(found, acts, "half")
    for family in found.evidence["family"].values:
        assert list(concepts_in(compared, family)) == list(found.scores["family"] == family)
    plot.anps(compared, ax=ax)
    assert ticks(ax.yaxis) == ["+ $neg^$", "+ a:pos:verb", "− length"]


def test_the_map_needs_two_concepts(found, acts):
    one = ncd.dissect(acts, ncd.Annotations(TABLE[["length"]]), permutations=0)
    with plot.canvas.detached():
        assert "two concepts" in plot.tsne(one, "x").texts[0].get_text()
        assert len(drawn(plot.tsne(found, "x"), "no concept")[0].get_offsets()) == 9


def test_many_families_show_those_with_detectors():
    masks = np.random.default_rng(1).random((600, 100)) < 0.05
    acts = ncd.from_arrays({"x": VALUES[:, :1].repeat(50, 1) + 20 * masks[:, 50:]})
    names = [f"c{index:02}" for index in range(100)]
    found = ncd.dissect(
        acts, ncd.Annotations(masks, names), method=ncd.Iou(0.05), threshold=0.4, permutations=0
    )
    compared = ncd.compare(found, acts)
    with plot.canvas.detached():
        for ax, said in [
            (plot.detectors(found), "40 of 100"),
            (plot.medians(found), "40 of 50"),
            (plot.dice(compared), "50 of 100"),
            (plot.anps(compared, ax=Figure().subplots()), "23 of 50"),
        ]:
            assert said in ax.get_title()
            assert min(name[name.index("c") :] for name in ticks(ax.yaxis)) >= "c50"
        assert legend(plot.thresholds(found))[:-1] == [f"x · {n}" for n in names[50:57]]
        assert legend(plot.detectors(found)) == ["detectors"]
