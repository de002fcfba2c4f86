"""`ncd.compare` on frozen probes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ncd


def made(seed, kept=(1, 1, 0), size=300, sway=0.0):
    """Three sites of six speakers. Every neuron follows `flag` and `depth` a little."""
    random, site = np.random.default_rng(seed), np.arange(len(kept)).repeat(size)
    speaker = np.arange(len(site)) // (size // 6)
    flag, depth = random.random(len(site)) < 0.4, random.normal(size=len(site))
    gain = np.array(kept)[site] + sway * random.normal(size=speaker.max() + 1)[speaker]
    values = random.normal(size=(len(site), 12)) + 0.5 * (gain * flag)[:, None]
    values += 0.3 * depth[:, None] * np.resize([1, -1], 12)
    groups = {"site": site, "speaker": speaker, "flag": flag, "depth": depth}
    return ncd.from_arrays({"early": values[:, :2], "late": values}, groups=groups)


@pytest.fixture(scope="module")
def probes():
    return ncd.probe(made(0, (1, 1, 1)), ["flag", "depth"], sizes=[])


def test_scores_equal_those_of_the_directions_by_hand(probes):
    acts = made(1)
    result = ncd.compare(probes, acts, by="site")
    assert result["score"].dims == ("group", "layer", "concept")
    for site in range(3):
        own = acts.select(acts.column("site") == site)
        for layer, frame in probes.directions.items():
            flag, depth = (own[layer].values @ frame[["flag", "depth"]].to_numpy()).T
            sides = flag[own.column("flag")], flag[~own.column("flag")]
            auroc = stats.mannwhitneyu(*sides).statistic / len(sides[0]) / len(sides[1])
            r = stats.pearsonr(depth, own.column("depth")).statistic
            np.testing.assert_allclose(result["score"].loc[site, layer], [auroc, r], atol=1e-3)
    flag = result.sel(layer="late", concept="flag")
    assert flag["low"][2] < 0.5 < flag["high"][2] < flag["low"][0] < flag["score"][0]
    assert f"{flag['score'][2].item():.2f}" in repr(result)
    assert "'speaker' and 'item'" in result.attrs["intervals"]


def test_intervals_count_speakers(probes):
    acts = made(1, size=3000, sway=0.7)
    groups = {name: acts.column(name) for name in ("site", "flag", "depth")}
    unnamed = ncd.from_arrays({name: acts[name].values for name in acts.layers}, groups=groups)
    wide, narrow = (
        ncd.compare(probes, each, "site").sel(concept="flag") for each in (acts, unnamed)
    )
    assert (wide["high"] - wide["low"] > 2 * (narrow["high"] - narrow["low"])).all()


def test_a_group_without_both_sides_has_no_score_and_one_item_no_interval(probes):
    acts = made(1)
    lacking = acts.select((acts.column("site") > 0) | acts.column("flag"))
    scores = ncd.compare(probes, lacking, "site")["score"].sel(layer="late")
    assert scores.isnull().values.tolist() == [[True, False], [False, False], [False, False]]
    groups = {name: acts.column(name) for name in ("flag", "depth")}
    layers = {name: acts[name].values for name in acts.layers}
    whole = ncd.from_arrays(layers, groups=groups, items=[0] * 900, positions=range(900))
    result = ncd.compare(probes, whole)
    assert result["score"].notnull().all()
    assert result["low"].isnull().all()


@pytest.mark.parametrize("kind", ["columns", "table", "traits"])
def test_saved_probes_keep_their_concepts(kind, tmp_path):
    simulation = ncd.testing.simulate(samples=600, units=16)
    acts, concepts = made(0), ["flag"]
    if kind == "table":
        concepts = ncd.Annotations(pd.DataFrame({"flag": acts.column("flag")}), on="item")
    elif kind == "traits":
        acts, concepts = simulation.acts, simulation.concepts
    first = ncd.probe(acts, concepts, sizes=[])
    first.save(tmp_path / "new.npz")
    expected = ncd.compare(first, acts)
    assert ncd.compare(ncd.Probes.load(tmp_path / "new.npz"), acts).identical(expected)
    assert (expected["score"].max("layer") > 0.7).all()

    replace(first, _asked=None).save(tmp_path / "old.npz")  # as version 0.2.0 wrote it
    old = ncd.Probes.load(tmp_path / "old.npz")
    with pytest.raises(ncd.NcdError, match="as `annotations`"):
        ncd.compare(old, acts)
    assert ncd.compare(old, acts, annotations=concepts).identical(expected)


def test_what_does_not_belong_to_the_probes_is_refused(probes):
    acts = made(1)
    narrow = ncd.from_arrays(dict.fromkeys(acts.layers, acts["early"].values))
    with pytest.raises(ncd.NcdError, match="has 2 units here"):
        ncd.compare(probes, narrow)
    with pytest.raises(ncd.NcdError, match="without `reference`"):
        ncd.compare(probes, acts, reference=acts)
    ours = replace(probes, provenance=replace(probes.provenance, weights="one"))
    other = replace(acts, provenance=replace(acts.provenance, weights="another"))
    with pytest.raises(ncd.NcdError, match="allow='weights'"):
        ncd.compare(ours, other)
    assert ncd.compare(ours, other, allow="weights").attrs["allowed"] == "weights"
