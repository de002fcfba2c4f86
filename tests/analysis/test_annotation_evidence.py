"""Which unit is moved, and what the test of annotations lists."""

from itertools import combinations

import numpy as np
import pytest

import ncd
from benchmarks.calibration import annotations as calibration


@pytest.mark.parametrize(
    "kind",
    [
        "an attribute of 30 speakers",
        "6 patients with long recordings",
        "6 patients who vary more than the others",
        "10 of 2,000 samples, sparse units",
        "frames of 10 speakers who differ",
        "a confound of 40 speakers",
        "masks and neurons in one corner, IoU",
    ],
)
def test_noise_passes_the_threshold_but_is_not_listed_and_planted_detectors_are(kind):
    empty = [calibration.dissected(kind, seed, 0) for seed in range(8)]
    assert np.mean([each.summary()["candidates"].any() for each in empty]) > 0.5
    assert sum(len(each.detectors) > 0 for each in empty) <= 2
    assert {0, 1, 2, 3, 4} <= set(calibration.dissected(kind, 0, 6).detectors["unit"])


def speakers(count, seed=0, units=40, **groups):
    random, speaker = np.random.default_rng(seed), np.arange(count).repeat(30)
    values = random.normal(size=(count, units))[speaker] + random.normal(size=(len(speaker), units))
    values[:, 0] += 8 * (speaker % 2)
    groups |= {
        "speaker": speaker,
        "sex": speaker % 2 == 1,
        "loud": random.random(len(speaker)) < 0.4,
    }
    return ncd.from_arrays({"x": values}, groups=groups, items=np.arange(len(speaker)) // 5)


def test_p_is_that_of_all_splits_of_the_speakers():
    acts = speakers(8, units=1)
    values = acts["x"].values[:, 0] - 7 * acts.column("sex")
    acts = ncd.from_arrays({"x": values[:, None]}, groups=acts.samples[["speaker", "sex"]])
    splits = [np.isin(acts.column("speaker"), each) for each in combinations(range(8), 4)]
    sizes = np.abs([np.corrcoef(values, split)[0, 1] for split in splits])
    found = ncd.dissect(acts, ["sex"], threshold=0, permutations=19_999).evidence
    exact = (sizes >= abs(np.corrcoef(values, acts.column("sex"))[0, 1]) - 1e-12).mean()
    assert 0.05 < exact < 0.45
    assert found["p_value"].item() == pytest.approx(exact, abs=0.015)
    assert found["smallest_p"].item() == pytest.approx(2 / 70)


def test_each_family_gets_the_coarsest_group_that_fixes_it():
    found = ncd.dissect(speakers(30), ["sex", "loud"])
    nulls = found.summary().set_index("family")["null"].to_dict()
    assert (nulls, found.settings["by"]) == ({"loud": "item", "sex": "speaker"}, "speaker")
    assert "For 'sex', the test held nothing fixed, and counted 30 values of 'speaker'" in str(
        found.notes
    )
    ignored = ncd.dissect(speakers(30), ["sex"], exempt=["speaker", "runs"])
    assert len(found.detectors) <= 2 < len(ignored.detectors)


def test_a_group_that_restates_the_concept_must_be_exempted():
    acts = speakers(30, female=np.arange(900) // 30 % 2 == 0)
    answer = ncd.answers(ncd.dissect(acts, ["sex"])).iloc[0]
    assert answer["detected"] == "cannot tell"
    assert "pass exempt='female'" in answer["detected_answer"]
    assert ncd.dissect(acts, ["sex"], exempt="female").detectors["unit"].tolist()[0] == 0


def test_a_site_that_goes_with_the_diagnosis_is_not_encoded_within_it():
    random = np.random.default_rng(0)
    ill = random.random(1000) < 0.5
    site = ill ^ (random.random(1000) < 0.15)
    values = random.normal(size=(1000, 30)) + 3 * ill[:, None]
    values[:, 7] += 2 * site
    acts = ncd.from_arrays({"x": values}, ill.astype(int), groups={"site": site, "ill": ill})
    assert len(ncd.dissect(acts, ["site"]).detectors) == 30
    found = ncd.dissect(acts, ["site", "ill"], within="label")
    assert found.detectors["unit"].tolist() == [7]
    assert any("do not vary within label" in note for note in found.notes)


def test_columns_do_not_hide_each_other_and_levels_do():
    random = np.random.default_rng(0)
    kind = random.choice(["cat", "dog", "car"], 600)
    values = random.normal(size=(600, 3)) + 5 * np.c_[kind == "dog", np.zeros((600, 2))]
    table = {"dog": kind == "dog", "animal": kind != "car", "kind": kind}
    found = ncd.dissect(ncd.from_arrays({"x": values}), ncd.Annotations(table))
    assert found.detectors["concept"].tolist() == ["animal", "dog", "kind:dog"]


def test_a_loud_clip_is_left_out_unless_it_is_the_concept():
    random = np.random.default_rng(0)
    present, loud = random.random(2000) < 0.3, np.arange(2000) < 8
    values = np.maximum(random.normal(size=(2000, 60)), 0)
    values[:, 0] += 2 * present
    values[loud] *= 200
    acts = ncd.from_arrays({"x": values}, groups={"c": present, "clipped": loud})
    found = ncd.dissect(acts, ["c"])
    assert found.extreme_samples["sample"].tolist() == list(range(8))
    assert found.detectors["unit"].tolist() == [0]
    assert ncd.stability(found, acts, resamples=5)["stability"].item() == 1
    assert len(ncd.dissect(acts, ["clipped"]).detectors) > 40


def test_traits_of_classes_are_taken_as_annotations_where_they_must_be(simulated):
    found = ncd.dissect(simulated.acts, simulated.concepts, within="group", permutations=39)
    name = simulated.concepts.names[0]
    column = simulated.concepts.to_frame()[name][simulated.acts.column("label")].to_numpy()
    table = ncd.Annotations({name: column}, on="sample")
    same = ncd.dissect(simulated.acts, table, within="group", permutations=39)
    np.testing.assert_allclose(found.scores.sel(concept=name), same.scores[:, 0], atol=1e-6)


def test_notes_name_codes_and_unknown_samples_and_a_unit_must_be_known():
    age = np.where(np.arange(300) < 30, np.nan, np.arange(300) / 7)
    acts = speakers(10, site=np.arange(300) % 3, age=age)
    notes = " ".join(ncd.dissect(acts, ["site", "age"]).notes)
    assert "taken as quantities: 'site'." in notes
    assert "Of 300 samples: 'age' on 270." in notes
    with pytest.raises(ncd.NcdError, match="'age' is unknown for sample 0"):
        ncd.dissect(acts, ["site"], by="age")


def test_a_concept_that_is_the_position_is_found_and_a_note_says_so():
    items, positions = np.divmod(np.arange(1600), 16)
    values = np.random.default_rng(0).normal(size=(1600, 20))
    values[:, 3] += 3 * (positions < 4)
    acts = ncd.from_arrays(
        {"x": values}, groups={"top": positions < 4}, items=items, positions=positions
    )
    found = ncd.dissect(acts, ["top"])
    assert found.detectors["unit"].tolist() == [3]
    assert any("'position' largely fixes 'top'" in note for note in found.notes)


@pytest.mark.parametrize("rare_side", [True, False])
def test_samples_that_a_concept_makes_extreme_stay_whichever_side_is_true(rare_side):
    values, loud = abs(np.random.default_rng(0).normal(size=(1200, 32))), np.arange(1200) % 120 == 0
    values[loud] *= 10
    found = ncd.dissect(ncd.from_arrays({"x": values}, groups={"c": loud == rare_side}), ["c"])
    assert found.extreme_samples.empty
    assert found.detectors["sign"].tolist() == [1 if rare_side else -1] * 32


def test_the_threshold_does_not_depend_on_the_order_of_the_neurons():
    random, speaker = np.random.default_rng(3), np.arange(30).repeat(100)
    has = random.random(3000) < 0.5
    side = (2.0 * has - 1)[:, None]
    # No draw comes near the threshold in the first 64 neurons, so that none is made for them.
    quiet = random.normal(size=(3000, 64)) + side * np.linspace(0.28, 0.36, 64)
    noisy = random.normal(0, 0.1, (3000, 64)) + side * random.normal(0, 0.12, (30, 64))[speaker]
    noisy[:, :8] += 0.24 * side
    groups = {"speaker": speaker, "has": has}
    apart, mixed = (
        ncd.dissect(ncd.from_arrays({"x": values}, groups=groups), ["has"], by="speaker")
        for values in (np.hstack([quiet, noisy]), np.dstack([quiet, noisy]).reshape(3000, 128))
    )
    assert apart.evidence["threshold"].item() == mixed.evidence["threshold"].item() > 0.25
    assert len(apart.detectors) == len(mixed.detectors) > 0
