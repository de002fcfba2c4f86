from itertools import pairwise

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import ncd
from ncd import plot
from tests.plot.reading import drawn, legend, ticks

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
close = np.testing.assert_allclose


def test_one_layer_gives_sorted_counts_with_their_bands(found, ax):
    assert plot.detectors(found, layer="$b^$", ax=ax) is ax
    names = ticks(ax.yaxis)
    summary = found.summary("concept").query("layer == '$b^$'").set_index("concept").loc[names]
    assert len(names) == 3
    assert summary["detectors"].is_monotonic_decreasing
    for side in ("presence", "absence"):
        assert [bar.get_width() for bar in drawn(ax, side)] == list(summary[side])
    evidence = found.evidence.sel(layer="$b^$", concept=names)
    ends = np.array(drawn(ax, "band")[0].get_segments())[..., 0]
    close(ends.T, [evidence["concept_chance_low"], evidence["concept_chance_high"]])
    close(drawn(ax, "chance")[0].get_xdata(), summary["chance"])


@pytest.mark.parametrize("by", ["concept", "family"])
def test_layers_are_columns_of_bars(found, ax, by):
    plot.detectors(found, by=by, ax=ax)
    summary = found.summary(by).set_index([by, "layer"])
    rows = summary.loc[[(name, layer) for name in ticks(ax.yaxis) for layer in ticks(ax.xaxis)]]
    bars = list(zip(drawn(ax, "presence"), drawn(ax, "absence"), strict=True))
    assert len(bars) == len(summary)
    close([a.get_width() + b.get_width() for a, b in bars], rows["detectors"])
    close(drawn(ax, "chance")[0].get_xdata() - [a.get_x() for a, _ in bars], rows["chance"])


def test_many_layers_are_a_heat_map_with_names_that_do_not_collide(ax):
    made = ncd.testing.simulate(samples=200, classes=40, layers=100, units=6, planted=4)
    found = ncd.dissect(made.acts, made.concepts, permutations=39)
    plot.detectors(found, ax=ax)
    names = ticks(ax.yaxis)
    counts = found.summary("concept").pivot(index="concept", columns="layer", values="detectors")
    counts = counts.loc[names, list(found.layers)].to_numpy()
    close(ax.images[0].get_array(), counts)
    above = counts > found.evidence["concept_chance_high"].sel(concept=names).values.T
    assert above.any()
    close(drawn(ax, "marked")[0].get_offsets()[:, ::-1], np.argwhere(above))
    assert 10 < len(ticks(ax.xaxis)) < 60
    assert ticks(ax.xaxis) == [f"layer{place}" for place in ax.get_xticks()]


def test_thresholds_draws_the_counts_and_the_threshold_in_use(found, ax):
    plot.thresholds(found, family="v", values=[0.05, 0.3, 0.9], ax=ax)
    assert legend(ax)[:2] == ["_first · v", "$b^$ · v"]
    for layer, line, dot in zip(
        found.layers, drawn(ax, "detectors"), drawn(ax, "used"), strict=True
    ):
        tops = abs(found.scores.sel(concept=["v:$x^$", "v:even"])[found.layers[layer]]).max(
            "concept"
        )
        close(line.get_ydata(), [(tops > limit).sum() for limit in (0.05, 0.3, 0.9)])
        close(dot.get_xydata(), [[0.25, (tops > 0.25).sum()]])


def test_neuron_shows_each_class_on_its_side(found, acts, ax):
    plot.neuron(found, "$b^$", 3, ax=ax)
    names, raw = ticks(ax.xaxis), acts["$b^$"].values[:, 3]
    assert set(names[:3]) == {"ɑ̃", "ʁ", "ɥ"}
    assert names[-1] == "g"
    samples = [raw[acts.samples["label"] == name] / raw.max() for name in names]
    close(drawn(ax, "medians")[0].get_offsets()[:, 1], np.median(samples, axis=1))
    for place, path in enumerate(drawn(ax, "histograms")[0].get_paths()):
        counts = np.histogram(samples[place], 20, (0, 1))[0]
        close(path.vertices[:40:2, 0] - place, 0.45 * counts / counts.max(), atol=1e-9)
    gap = drawn(ax, "present")[0].get_ydata()[0] - drawn(ax, "absent")[0].get_ydata()[0]
    close(gap, found.scores.sel(concept="v:$x^$")[24 + 3])
    assert f"v:$x^$, score {gap:+.2f}" in ax.get_title()


def test_medians_groups_detectors_by_concept(found, ax):
    plot.medians(found, layer="$b^$", family="v", ax=ax)
    rows = found.detectors.query("layer == '$b^$' and family == 'v'")
    rows = rows.assign(size=rows["score"].abs()).sort_values(
        ["concept", "sign", "size"], ascending=[True, False, False]
    )
    expected = found.profile["medians"].sel(label=ticks(ax.xaxis))[24 + rows["unit"].to_numpy()]
    close(pd.DataFrame(np.array(ax.images[0].get_array())).drop_duplicates(), expected)
    sizes = rows.groupby(["concept", "sign"], sort=False).size()
    assert ticks(ax.yaxis) == [f"{'−+'[s > 0]} {c} ({n})" for (c, s), n in sizes.items()]


def test_a_thousand_classes_stay_readable():
    made = ncd.testing.simulate(samples=5000, classes=1000, units=6, planted=3)
    found = ncd.dissect(made.acts, made.concepts, permutations=0)
    with plot.canvas.detached():
        one, every = plot.neuron(found, "layer0", 0), plot.medians(found)
    for ax in (one, every):
        assert ax.images[0].get_array().shape[1] == 1000
        assert min(b - a for a, b in pairwise(ax.get_xticks())) > 12
    close(
        drawn(one, "medians")[0].get_offsets()[one.get_xticks(), 1],
        found.profile["medians"][0].sel(label=ticks(one.xaxis)),
    )


def test_tsne_is_seeded_and_puts_like_detectors_together(found, ax):
    plot.tsne(found, "$b^$", family="v", ax=ax)
    points = {dots.get_gid(): np.array(dots.get_offsets()) for dots in ax.collections}
    rows = found.detectors.query("layer == '$b^$' and family == 'v'")
    for (concept, sign), own in rows.groupby(["concept", "sign"]):
        assert len(points[f"{'−+'[sign > 0]} {concept}"]) == len(own)
    assert sum(map(len, points.values())) == 23
    even, rest = points["+ v:even"], points["no concept"]
    assert np.ptp(even, axis=0).max() < np.linalg.norm(even.mean(0) - rest.mean(0))
    ax.clear()
    plot.tsne(found, "$b^$", family="v", ax=ax)
    close(drawn(ax, "no concept")[0].get_offsets(), rest)


def test_dice_with_band_and_chance_in_the_order_of_a_rating(comparison, ax):
    rating = pd.Series({"x": 1, "u": 2, "$s^$": 3, "_t": 0, "v": 9}, name="$r^$")
    plot.dice(comparison, layer="$b^$", family="v", measure="concept_dice", order=rating, ax=ax)
    assert ticks(ax.xaxis) == ["_t", "x", "u", "$s^$", "v", "w"]
    assert ax.get_xlabel() == "speaker, by rising $r^$ (the last 1 unrated)"
    own = comparison.sel(layer="$b^$", family="v", group=ticks(ax.xaxis))
    close(drawn(ax, "concept_dice")[0].get_ydata(), own["concept_dice"])
    close(drawn(ax, "chance")[0].get_ydata(), own["concept_dice_chance"])
    bands = np.array([bar.get_bbox().intervaly for bar in drawn(ax, "band")])
    close(bands.T, [own["concept_dice_healthy_low"], own["concept_dice_healthy_high"]])


def test_dice_of_many_layers_is_a_heat_map(comparison, ax):
    deep = comparison.isel(layer=[0, 1, 0]).assign_coords(layer=["a", "b", "c"])
    plot.dice(deep, ax=ax)
    for name, row in zip(ticks(ax.yaxis), ax.images[0].get_array(), strict=True):
        layer, family = name.split(" · ")
        close(row.filled(np.nan), deep["dice"].sel(layer=layer, family=family))


def test_anps_marks_what_is_below_the_band(comparison, ax):
    plot.anps(comparison, family="v", sign=1, order=["x", "$s^$"], ax=ax)
    assert ticks(ax.yaxis) == ["+ v:$x^$", "+ v:even"]
    own = comparison.sel(concept=["v:$x^$", "v:even"], sign=1, group=["x", "$s^$"])
    close(ax.images[0].get_array(), own["anps"].T)
    marked = np.floor(drawn(ax, "marked")[0].get_offsets()[:, ::-1])
    close(marked, np.argwhere((own["anps"] < own["anps_healthy_low"]).values.T))
    assert len(marked) >= 2


def test_ratings_match_groups_by_name(comparison, ax):
    measure = comparison["anps_global"].sel(family="v")
    rating = pd.Series([1, 3, 2, 6, 7, 9.0], measure["group"].values[::-1], name="$r^$")
    plot.ratings(measure, rating, annotate=True, ax=ax)
    x, y = rating.to_numpy()[::-1], measure.values
    close(drawn(ax, "groups")[0].get_offsets(), np.c_[x, y])
    close(drawn(ax, "fit")[0].get_ydata(), np.polyval(np.polyfit(x, y, 1), [1, 9]))
    low, high = ncd.correlate(measure, rating).loc[0, ["pearson_low", "pearson_high"]]
    title = f"r = {stats.pearsonr(x, y)[0]:.2f} (95% CI {low:.2f} to {high:.2f}), n = 6"
    assert ax.get_title() == title.replace("-", "−")


def test_ratings_with_the_identity_line_and_too_few_groups(ax):
    plot.ratings({1: 2.0, 2: 5.0, 3: np.nan}, {"1": 1, "2": 4, "3": 9}, identity=True, ax=ax)
    close(drawn(ax, "identity")[0].get_xydata(), [[1, 1], [5, 5]])
    assert ax.get_title() == "r is undefined, n = 2"


def test_ablation_in_points_with_the_worst_first(ax):
    table = pd.DataFrame(
        [
            ("_a", 1, "zero", 0.1, 0.02, 0.0, 0.05),
            ("$b^$", -1, "zero", 0.6, np.nan, -0.01, 0.2),
            ("_a", 1, "mean", 0.9, 0.0, 0.0, 0.0),
        ],
        columns="concept sign mode damage_on damage_off chance_on_low chance_on_high".split(),  # noqa: SIM905
    ).assign(random_on=0.01)
    plot.ablation(table, mode="zero", ax=ax)
    assert ticks(ax.yaxis) == ["− $b^$", "+ _a"]
    close(drawn(ax, "damage_on")[0].get_xdata(), [60, 10])
    close(drawn(ax, "damage_off")[0].get_xdata(), [np.nan, 2])
    close([bar.get_bbox().intervalx for bar in drawn(ax, "band")], [[-1, 20], [0, 5]])


def test_track_places_numbered_runs_by_their_number(found, acts, ax):
    strict = ncd.dissect(acts, found.concepts, threshold=0.99, permutations=0)
    tracked = ncd.track({100: found, 3: strict}, allow="settings")
    plot.track(tracked, layer="_first", family="v", ax=ax)
    count = len(found.detectors.query("layer == '_first' and family == 'v'"))
    close(drawn(ax, "detectors")[0].get_xydata(), [[3, 0], [100, count]])
    ax.clear()
    plot.track(tracked, by="concept", ax=ax)
    lines = zip(legend(ax), drawn(ax, "detectors"), strict=False)
    totals = {name: line.get_ydata()[1] for name, line in lines}
    assert totals == found.detectors["concept"].value_counts().to_dict()


@pytest.mark.parametrize("options", [{"threshold": 2, "permutations": 0}, {"fdr": 0.002}])
def test_without_detectors(options):
    made = ncd.testing.simulate(samples=200, classes=4, concepts=2, units=5, planted=0)
    found = ncd.dissect(made.acts, made.concepts, histograms=False, **options)
    compared = ncd.compare(found, made.acts, by="group")
    with plot.canvas.detached():
        assert {bar.get_width() for bar in drawn(plot.detectors(found), "presence")} == {0}
        assert len(drawn(plot.thresholds(found), "used")) == ("threshold" in options)
        assert len(drawn(plot.neuron(found, "layer0", 0), "medians")[0].get_offsets()) == 4
        for ax in (plot.medians(found), plot.dice(compared), plot.anps(compared)):
            assert ax.texts[0].get_text().startswith("No detectors")
        with pytest.raises(ncd.NcdError, match="histograms=True"):
            plot.tsne(found, "layer0")


def test_mistakes_are_named_and_leave_no_figure(found, comparison):
    before = pyplot.get_fignums()
    for call, message in [
        (lambda: plot.detectors(found, layer="_frist"), "Did you mean '_first'"),
        (lambda: plot.thresholds(found, family="V"), "Did you mean 'v'"),
        (lambda: plot.neuron(found, "_first", 24), "from 0 to 23"),
        (lambda: plot.neuron(found, "_first", 0, concept="even"), "'v:even'"),
        (lambda: plot.medians(comparison), "Expected a Dissection"),
        (lambda: plot.dice(found), "ncd.compare"),
        (lambda: plot.anps(comparison, order=["nobody"]), "no group 'nobody'"),
        (lambda: plot.anps(comparison, order={"nobody": 1}), "name no group"),
        (lambda: plot.ratings(comparison["dice"], {"u": 1}), "select one 'layer', 'family'"),
        (lambda: plot.ablation(found.detectors), "ncd.ablate"),
        (lambda: plot.track(comparison), "ncd.track"),
    ]:
        with pytest.raises(ncd.NcdError, match=message):
            call()
    assert pyplot.get_fignums() == before


def test_own_figure_has_ipa_under_any_font_and_changes_no_setting(found):
    with mpl.rc_context({"font.family": "cmss10", "axes.unicode_minus": False}):
        pyplot.get_backend()
        before = dict(mpl.rcParams)
        ax = plot.neuron(found, "_first", 3)
        ax.figure.draw_without_rendering()
        assert dict(mpl.rcParams) == before
    assert ax.figure.number in pyplot.get_fignums()
    pyplot.close(ax.figure)


def test_a_concept_keeps_its_colour_in_the_maps_of_two_layers():
    labels = np.arange(40) % 4
    noise = np.random.default_rng(0).random((40, 8)) / 10
    a, b = labels < 2, labels % 2
    layers = {"one": noise + np.column_stack([b] * 8), "two": noise + np.column_stack([a, b] * 4)}
    found = ncd.dissect(
        ncd.from_arrays(layers, labels),
        ncd.Concepts.from_sets({"a": [0, 1], "b": [1, 3]}, range(4)),
    )
    with plot.canvas.detached():
        maps = [plot.tsne(found, layer).collections for layer in layers]
    colours = [{dots.get_gid(): dots.get_edgecolor().tolist() for dots in each} for each in maps]
    assert [set(each) for each in colours] == [{"+ b", "− b"}, {"+ a", "− a", "+ b", "− b"}]
    assert colours[0].items() <= colours[1].items()
