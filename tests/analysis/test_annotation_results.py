"""Saving, the controls and `compare`, for a dissection of annotations."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import ncd

SAMPLES = 3000


def recording(seed, gain=1.0, share=0.3, levels="abc"):
    """Units 0 to 4 detect `neg`, and 5 to 9 the level `b` of `pos`."""
    random = np.random.default_rng(seed)
    groups = {"neg": random.random(SAMPLES) < share, "pos": random.choice(list(levels), SAMPLES)}
    groups["speaker"] = 100 * seed + np.arange(SAMPLES) // 60
    values = random.normal(size=(SAMPLES, 30))
    values[:, :5] += gain * 2 * groups["neg"][:, None]
    values[:, 5:10] += 2 * (groups["pos"] == "b")[:, None]
    return ncd.from_arrays({"x": values.astype("f4")}, groups=groups)


@pytest.fixture(scope="module")
def acts():
    return recording(0)


@pytest.fixture(scope="module")
def found(acts):
    return ncd.dissect(acts, ["neg", "pos"], by="speaker", permutations=99)


@pytest.mark.parametrize("on", ["columns", "item", "sample", "speaker"])
def test_a_saved_dissection_is_whole_and_finds_its_annotations_again(acts, on, tmp_path):
    concepts = ["neg", "pos"]
    if on == "speaker":
        people = pd.DataFrame(
            {"speaker": [f"{i:03}" for i in range(50)], "old": [True, False] * 25}
        )
        concepts = ncd.Annotations(people, on=on)
    elif on != "columns":
        concepts = ncd.Annotations(acts.samples[concepts], on=on)
    found = ncd.dissect(acts, concepts, permutations=39)
    found.save(tmp_path / "d.ncd")
    loaded = ncd.load(tmp_path / "d.ncd")
    assert str(loaded) == str(found)
    xr.testing.assert_identical(loaded.threshold_curve(), found.threshold_curve())
    half = acts.select(acts.column("speaker") < 30)
    xr.testing.assert_identical(ncd.compare(loaded, half), ncd.compare(found, half))
    assert len(loaded.concepts) == {"columns": 0, "speaker": 50}.get(on, SAMPLES)


@pytest.mark.parametrize("method", ["pearson", "auroc", ncd.Iou(0.2)])
@pytest.mark.parametrize("gain", [1, 0.5, 0])
def test_anps_is_the_share_of_the_response_that_is_left(acts, method, gain):
    found = ncd.dissect(acts, ["neg", "pos"], method=method, threshold=0.3, permutations=39)
    result = ncd.compare(found, recording(1, gain)).squeeze()
    assert result["anps_uncapped"].sel(concept="neg", sign=1) == pytest.approx(gain, abs=0.04)
    assert result["dice"].sel(family="pos") == 1
    if gain != 0.5:
        assert result["dice"].sel(family="neg") == gain


def test_a_group_in_which_a_concept_is_rare_or_missing_has_not_lost_it(found):
    rare = recording(1, share=0.01, levels="bcd")
    assert abs(np.corrcoef(rare["x"][:, 0], rare.column("neg"))[0, 1]) < 0.25
    assert (ncd.compare(found, rare)["dice"] == 1).all()
    without = ncd.compare(found, recording(1, share=0)).squeeze()
    assert without["dice"].sel(family="neg").isnull()
    assert without["anps"].sel(concept="neg").isnull().all()


def test_the_band_tells_damaged_speakers_from_healthy_ones(found, acts):
    for gain, flagged in ((1, False), (0.2, True)):
        other = recording(1, gain)
        other = other.select(other.column("speaker") < 106)
        result = ncd.compare(found, other, "speaker", reference=acts, draws=39).sel(family="neg")
        below = result["anps_global"] < result["anps_global_healthy_low"]
        assert below.mean().item() == pytest.approx(float(flagged), abs=0.2)


def test_held_out_scores_are_numpys_and_other_activations_are_refused(found, acts):
    other = recording(1)
    table = ncd.confirm(found, other)
    assert table["confirmed"].all()
    expected = np.corrcoef(other["x"].values.T[:5], other.column("neg"))[-1, :-1]
    np.testing.assert_allclose(table["held_out_score"][:5], expected, atol=1e-6)
    with pytest.raises(ncd.NcdError, match="share the speaker"):
        ncd.confirm(found, acts)
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.stability(found, other)


def test_a_table_by_item_is_not_joined_to_another_recording_by_accident(acts):
    table, other = ncd.Annotations(acts.samples[["neg"]]), recording(1)
    found = ncd.dissect(acts, table, permutations=39)
    with pytest.raises(ncd.NcdError, match="Pass its own as `annotations`"):
        ncd.compare(found, other)
    assert (
        ncd.compare(found, other, annotations=ncd.Annotations(other.samples[["neg"]]))["dice"] == 1
    )
    with pytest.raises(ncd.NcdError, match="lack the dissected 'neg'"):
        ncd.compare(found, other, annotations=["pos"])


def test_the_controls_take_it(found, acts):
    assert (ncd.stability(found, acts, resamples=10)["stability"] == 1).all()
    control = ncd.shuffled_control(found, acts)
    assert control[["detectors", "p_value"]].values.tolist() == [[5, 0.025]] * 2
    assert (control["control"] < 0.5).all()
    assert (ncd.track([found, found])["dice"] == 1).all()
    assert found.embed(acts).shape == (SAMPLES, 10)


def test_an_untrained_model_meets_the_same_annotations_in_any_order():
    torch.manual_seed(0)
    inputs, model = torch.randn(400, 50), nn.Sequential(nn.Linear(50, 4))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs), 100, shuffle=True)
    acts = ncd.record(model, loader, "0")
    table = ncd.Annotations({"c": acts["0"].values[:, 0] > 0}, on="sample")
    found = ncd.dissect(acts, table, threshold=0.5, permutations=39)

    def nearly_trained():
        fresh = nn.Sequential(nn.Linear(50, 4))
        fresh[0].weight.data = model[0].weight.data * 2
        return fresh

    assert ncd.untrained_control(nearly_trained, loader, found, repeats=1)["control"].item() == 1
    assert ncd.untrained_control(model, loader, found, repeats=1)["control"].item() == 0


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::ncd.NcdWarning")
@settings(max_examples=20, phases=[Phase.generate])
@given(
    samples=st.integers(12, 90),
    per_item=st.sampled_from([1, 4, 100]),
    shares=st.lists(st.sampled_from([0, 0.1, 0.5, 1]), min_size=3, max_size=3),
    unknown=st.sampled_from([0, 0.5, 1]),
    method=st.sampled_from(["pearson", "auroc", ncd.Iou(0.2)]),
    within=st.sampled_from([None, "site", "item"]),
)
def test_concepts_that_are_constant_or_unknown_in_places_break_nothing(
    samples, per_item, shares, unknown, method, within
):
    random = np.random.default_rng(samples)
    flags = random.random((3, samples)) < np.array(shares)[:, None]
    hidden = random.random(samples) < unknown
    groups = {
        "a": np.arange(samples) % 2 == 0,
        "b": np.where(hidden, np.nan, flags[0]),
        "c": flags[1],
    }
    groups |= {
        "d": np.where(hidden, "", np.where(flags[2], "x", "y")),
        "site": np.arange(samples) // 6,
    }
    values = np.c_[groups["a"] + random.random(samples), np.zeros(samples), flags[1]].astype("f4")
    acts = ncd.from_arrays({"x": values}, groups=groups, items=np.arange(samples) // per_item)
    if within == "item" and per_item == 1:
        with pytest.raises(ncd.NcdError, match="No concept can be scored"):
            ncd.dissect(acts, list("abcd"), method=method, within=within)
        return
    found = ncd.dissect(acts, list("abcd"), method=method, within=within, permutations=39)
    assert "Dissection of 3 neurons" in str(found)
    assert not (abs(found.scores) > 1).any()
    scored = found.scores["family"][found.scores.notnull().any("neuron")]
    assert set(found.summary().dropna(subset="p_value")["family"]) == set(scored.values)
    dice = ncd.compare(found, acts)["dice"].squeeze(["group", "layer"]).to_series()
    assert dice.dropna().to_dict() == dict.fromkeys(found.detectors["family"], 1)
    assert ncd.compare(found, acts, "site")["samples"].sum() == samples
    assert ncd.shuffled_control(found, acts)["detectors"].sum() == len(found.detectors)


@pytest.mark.parametrize("call", [ncd.stability, ncd.shuffled_control])
def test_a_table_by_number_is_refused_on_the_dissected_samples_in_another_order(call):
    random = np.random.default_rng(0)
    has = random.random(600) < 0.4
    values = random.normal(size=(600, 20)) + 3 * has[:, None] * (np.arange(20) < 4)
    found = ncd.dissect(ncd.from_arrays({"x": values}), ncd.Annotations({"c": has}))
    assert len(call(found, ncd.from_arrays({"x": values.copy()})))
    with pytest.raises(ncd.NcdError, match="in another order"):
        call(found, ncd.from_arrays({"x": values[::-1]}))
