"""What `dissect` chooses when the call leaves it open: the score, the scale and the unit."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

import ncd
from tests import oracle

HALF = ncd.Concepts.from_sets({"c": range(6)}, range(12))
LABELS = np.arange(6000) % 12


def planted(seed=0, units=96, shift=0):
    values = np.random.default_rng(seed).normal(size=(len(LABELS), units)) + shift
    values[:, :20] += 5 * (LABELS < 6)[:, None]
    return values


def dissect(values, labels=LABELS, **options):
    return ncd.dissect(ncd.from_arrays({"x": values}, labels), HALF, permutations=0, **options)


@pytest.mark.parametrize("units", [3, 16, 100])
@pytest.mark.parametrize("samples", [120, 3000])
@pytest.mark.parametrize(
    "kind", ["plain", "sparse", "heavy tails", "correlated", "gains", "rare class"]
)
def test_clean_relu_data_get_exactly_the_papers_scores(units, samples, kind):
    # Not any seed: among 120 samples, chance makes one extreme in up to 1 of 200 recordings.
    random, labels = np.random.default_rng(0), np.arange(samples) % 12
    noise = random.normal(size=(samples, units))
    if kind == "rare class":
        labels[60:] %= 11
    values = {
        "plain": noise + 4 * (labels < 6)[:, None],
        "sparse": (noise > 2) * random.lognormal(size=noise.shape),
        "heavy tails": random.standard_t(2, noise.shape),
        "correlated": noise + random.normal(size=(samples, 1)),
        "gains": noise * random.lognormal(0, 0.25, (samples, 1)),
        "rare class": noise + 12 * (labels == 11)[:, None],
    }[kind].clip(0)
    found = dissect(values, labels)
    expected = oracle.contrast(oracle.medians(oracle.normalise(values), labels, 12), HALF.matrix)
    assert found.extreme_samples.empty
    np.testing.assert_allclose(found.scores, expected, atol=1e-14)


@pytest.mark.parametrize("where", [(0, 0), (-1, -1)])
def test_any_value_below_zero_in_any_layer_brings_pearson(where):
    values = planted().clip(0)
    signed = values.copy()
    signed[where] = -0.1
    acts = ncd.from_arrays({"relu": values, "gelu": signed}, LABELS)
    found = ncd.dissect(acts, HALF)
    xr.testing.assert_identical(found.scores, ncd.dissect(acts, HALF, method="pearson").scores)
    assert found.settings["method"] == "pearson"
    assert "go below 0 ('gelu')" in found.notes[0]


def test_classes_too_small_for_medians_bring_pearson_and_a_few_rare_ones_do_not():
    values = planted().clip(0)
    found = dissect(values[:36], LABELS[:36], threshold=0.7)
    assert (found.settings["method"], found.settings["min_count"]) == ("pearson", 1)
    assert found.detectors["unit"].tolist() == list(range(20))
    common = (LABELS > 0) | (np.arange(len(LABELS)) < 24)
    assert dissect(values[common], LABELS[common]).settings["method"] == "median_contrast"
    with pytest.raises(ncd.NcdError, match="at least 5 samples"):
        dissect(values[:36], LABELS[:36], method="median_contrast")


@pytest.mark.parametrize(("floor", "shift"), [(0, 0), (0, -1), (-np.inf, 0)])
@pytest.mark.parametrize(
    ("loud", "gain"), [([7], 255), ([7], 12), (range(60), 4), (range(0, 600, 12), 4)]
)
def test_loud_samples_are_left_out_and_named(floor, shift, loud, gain):
    values = planted(shift=shift).clip(floor)
    values[loud] *= gain
    found = dissect(values)
    named = set(found.extreme_samples["sample"])
    assert named <= set(loud)
    assert len(named) >= 0.9 * len(loud) or shift  # in a sparse layer, a harmless one can stay
    assert found.detectors["unit"].tolist() == list(range(20))
    clean = (np.delete(each, found.extreme_samples["sample"], 0) for each in (values, LABELS))
    np.testing.assert_array_equal(found.scores, dissect(*clean, scale="max").scores)
    assert ("extreme for most neurons" in " ".join(found.notes)) == bool(named)
    assert dissect(values, scale="max").extreme_samples.empty


def test_a_loud_clip_that_is_most_of_its_class_is_left_out():
    keep = (LABELS > 0) | (np.arange(len(LABELS)) < 1200)
    values = planted().clip(0)
    values[:720:12] *= 5
    found = dissect(values[keep], LABELS[keep])
    assert (len(found.extreme_samples), len(found.detectors)) == (60, 20)


def test_samples_stay_if_few_neurons_or_many_samples_are_extreme():
    for rows, units in ((slice(3), slice(30, 38)), (slice(300), slice(None))):
        values = planted().clip(0)
        values[rows, units] = 60
        assert dissect(values).extreme_samples.empty


@pytest.mark.parametrize("floor", [0, -np.inf])
def test_later_calls_leave_the_same_samples_out(floor, tmp_path):
    values = planted().clip(floor)
    values[:30] *= 255
    acts = ncd.from_arrays({"x": values}, LABELS, items=np.arange(len(LABELS)) // 30)
    ncd.dissect(acts, HALF).save(tmp_path / "f")
    found = ncd.load(tmp_path / "f")
    assert found.extreme_samples["item"].tolist() == [0] * 30
    assert ncd.stability(found, acts, resamples=5)["stability"].min(skipna=False) == 1
    assert ncd.compare(found, acts)["dice"].item() == 1
    assert ncd.shuffled_control(found, acts)["p_value"].item() == 1 / 40


def test_the_coarsest_group_that_fixes_a_concept_is_the_unit():
    random, clip = np.random.default_rng(0), np.arange(6000) // 25
    speaker = clip // 24
    labels = 6 * (speaker % 2) + LABELS % 6
    groups = {"clip": clip, "speaker": speaker, "room": clip % 3, "corpus": 0 * clip}
    values = random.normal(size=(10, 200))[speaker] + random.normal(size=(6000, 200))
    acts = ncd.from_arrays({"x": values}, labels, groups=groups)
    found = ncd.dissect(acts, HALF, permutations=199)
    assert (found.settings["by"], found.summary()["null"].item()) == ("speaker", "speaker")
    assert found.summary()["p_value"].item() > 0.05
    assert "counted 10 values of 'speaker'" in " ".join(found.notes)
    assert ncd.stability(found, acts, resamples=2).attrs["by"] == "speaker"
    assert ncd.shuffled_control(found, acts).attrs["by"] == "speaker"
    ignored = ncd.dissect(acts, HALF, exempt=["speaker", "runs"])
    assert ignored.summary()["p_value"].item() < 0.05


def test_a_wrong_label_does_not_hide_the_unit_and_a_copy_of_the_label_is_none():
    speaker = np.arange(40).repeat(20)
    labels = speaker % 2
    labels[0] = 1
    groups = {"speaker": speaker, "ill": labels == 1}
    acts = ncd.from_arrays({"x": planted()[:800]}, labels, groups=groups)
    found = ncd.dissect(acts, ncd.Concepts.from_sets({"c": [1]}, [0, 1]), permutations=0)
    assert found.settings["by"] == "speaker"


def test_huge_classes_are_thinned_for_the_test_and_rare_ones_are_kept(monkeypatch):
    monkeypatch.setattr("ncd.analysis.clusters._MOST_SAMPLES", 1200)
    keep = (LABELS > 0) | (np.arange(6000) < 480)
    found = ncd.dissect(ncd.from_arrays({"x": planted()[keep]}, LABELS[keep]), HALF)
    assert found.settings["units"] == 11 * 100 + 40
    assert found.summary()["p_value"].item() == 2 / 924


@pytest.mark.parametrize("names", [["Anna", "ANNA"], ["007", "7"], ["P01", "p1"]])
def test_one_group_in_two_spellings_is_refused(names):
    groups = {"speaker": np.repeat(names, 3000)}
    acts = ncd.from_arrays({"x": planted()}, LABELS, groups=groups)
    with pytest.raises(ncd.NcdError, match=f"both {names[0]!r} and {names[1]!r}"):
        ncd.compare(ncd.dissect(acts, HALF, permutations=0), acts, by="speaker")


@pytest.mark.parametrize("applies", [120, 100])
def test_auroc_streams_where_the_pairs_of_classes_do_not_fit(applies):
    random, labels = np.random.default_rng(0), np.arange(600) % 120
    values = random.normal(size=(600, 100)).round(1)
    values[:, :5] += 3 * (labels < 40)[:, None]
    sides = {"present": range(40), "absent": range(40, applies)}
    table = ncd.Concepts.from_sets({"c": sides, "d": range(0, 120, 2)}, range(120))
    acts, options = ncd.from_arrays({"x": values}, labels), {"method": "auroc", "permutations": 39}
    with ncd.memory_budget("16MB"):
        found = ncd.dissect(acts, table, **options)
        assert ncd.compare(found, acts)["dice"].item() == 1
        with pytest.raises(ncd.LimitError, match="too large to keep"):
            ncd.compare(found, acts.select(labels > 0))
    assert "dominance" not in found.profile
    rows = labels < applies
    areas = [roc_auc_score(labels[rows] < 40, unit[rows]) for unit in values.T[:8]]
    np.testing.assert_allclose(found.scores[:8, 0], 2 * np.array(areas) - 1, atol=1e-12)
    pd.testing.assert_frame_equal(found.summary(), ncd.dissect(acts, table, **options).summary())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda found, acts: acts.relabel("class0"), "`merge` maps"),
        (lambda found, acts: found.threshold_curve([]), "`thresholds` is empty"),
        (lambda found, acts: found.threshold_curve(["high"]), "`thresholds` must be"),
        (
            lambda found, acts: ncd.shuffled_control(found, acts, repeats=10**10),
            "`repeats` must be",
        ),
        (lambda found, acts: ncd.stability(found, acts, resamples=10**10), "`resamples` must be"),
        (
            lambda found, acts: ncd.compare(found, acts, reference=acts, draws=10**10),
            "`draws` must be",
        ),
        (lambda found, acts: ncd.compare(found, acts, allow="everything"), "`allow` takes"),
        (lambda found, acts: ncd.dissect(acts, found.concepts, by="label"), "no group 'label'"),
        (lambda found, acts: ncd.dissect(acts, found.concepts, null=3), "A null is a name"),
    ],
)
def test_mistakes_get_an_error_of_ours(found, simulated, mistake, message):
    with pytest.raises(ncd.NcdError, match=message):
        mistake(found, simulated.acts)
