"""Which independent unit a family of annotations gets."""

import numpy as np
import pandas as pd
import pytest

import ncd

SPEAKER = np.arange(20).repeat(30)
FEMALE = SPEAKER % 2 == 0


def recording(labels=None, items=None, **groups):
    random = np.random.default_rng(2)
    values = random.normal(size=(600, 20)) + 2 * random.normal(size=(20, 20))[SPEAKER]
    return ncd.from_arrays({"x": values}, labels, groups=groups, items=items)


def units(found):
    return found.summary().set_index("family")["null"].to_dict()


@pytest.mark.parametrize("call", [ncd.dissect, ncd.probe, ncd.explain])
def test_a_speaker_that_is_unknown_once_is_asked_for_and_not_passed_over(call):
    acts = recording(speaker=np.r_[np.nan, SPEAKER[1:]], female=FEMALE)
    with pytest.raises(ncd.NcdError, match="'speaker' is unknown for sample 0"):
        call(acts, ["female"])


def test_it_is_asked_for_with_traits_of_classes_too():
    acts = recording(FEMALE.astype(int), speaker=[None, *map(str, SPEAKER[1:])])
    with pytest.raises(ncd.NcdError, match="'speaker' is unknown for sample 0"):
        ncd.dissect(acts, ncd.Concepts.from_sets({"female": ["1"]}, ["0", "1"]))


@pytest.mark.parametrize("call", [ncd.dissect, ncd.probe, ncd.explain])
@pytest.mark.parametrize("kind", [float, str])
def test_an_attribute_that_some_speakers_lack_needs_no_filling_in(call, kind):
    height = np.where(SPEAKER < 3, np.nan, 150 + 3 * SPEAKER % 17)
    height = height if kind is float else np.where(SPEAKER < 3, "", height.astype(str))
    acts = recording(speaker=SPEAKER, height=height, female=FEMALE)
    result = call(acts, ["female"])
    assert "height" in (result.attrs["by"] if call is ncd.explain else repr(result))
    if call is ncd.dissect:
        with pytest.raises(ncd.NcdError, match="'height' is unknown for sample 0"):
            ncd.compare(result, acts, by="height")


def test_new_speakers_confirm_detectors_although_they_have_the_same_ages():
    age = 20 + 7 * (SPEAKER // 4 * 2 + SPEAKER % 2)
    acts = recording(speaker=SPEAKER, age=age, female=FEMALE)
    found = ncd.dissect(acts, ["female"])
    assert found.settings["by"] == "speaker"
    values = {"x": acts["x"].values + 1}
    groups = {"speaker": SPEAKER + 20, "age": age, "female": FEMALE}
    assert len(ncd.confirm(found, ncd.from_arrays(values, groups=groups))) == len(found.detectors)


def test_a_group_that_only_one_side_has_is_no_unit():
    ill = SPEAKER < 12
    acts = recording(ill.astype(int), ill=ill, grade=np.where(ill, SPEAKER % 9, np.nan))
    for concepts in (["ill"], ncd.Concepts.from_sets({"ill": ["1"]}, ["0", "1"])):
        assert ncd.dissect(acts, concepts).settings["by"] == "item"


def test_what_follows_from_the_class_is_tested_across_classes():
    acts = recording(SPEAKER, trait=FEMALE)
    table = ncd.Annotations(pd.DataFrame({"label": range(20), "trait": FEMALE[::30]}), on="label")
    for concepts in (["trait"], table):
        found = ncd.dissect(acts, concepts)
        assert units(found) == {"trait": "label"}
        assert found.summary()["candidates"].item() > 0
        assert found.detectors.empty
    assert ncd.shuffled_control(found, acts)["p_value"].item() > 0.05
    assert found.settings["by"] == "item"


def test_too_few_classes_to_move_are_named():
    found = ncd.dissect(recording(SPEAKER % 4, trait=FEMALE), ["trait"], exempt="runs")
    assert units(found) == {"trait": "item"}
    assert any("'label' largely fixes 'trait'" in note for note in found.notes)
    assert "Other splits of the classes" in ncd.answers(found)["detected_answer"].item()


def test_a_finer_by_does_not_hide_a_coarser_group():
    acts = recording(speaker=SPEAKER, female=FEMALE, document=np.arange(600) // 5)
    table = pd.DataFrame({"speaker": range(20), "female": FEMALE[::30]})
    for concepts in (ncd.Annotations(table, on="speaker"), ["female"]):
        assert units(ncd.dissect(acts, concepts, by="document")) == {"female": "speaker"}


def test_speakers_are_held_fixed_for_what_only_leans_on_them():
    leaning = np.random.default_rng(1).random(600) < np.where(FEMALE, 0.8, 0.2)
    found = ncd.dissect(recording(speaker=SPEAKER, leaning=leaning), ["leaning"])
    assert found.notes[0] == "The test held 'speaker' fixed, and counted 600 items as independent."
    answer = ncd.answers(found).iloc[0]
    assert answer["detected"] == "cannot tell"
    assert "goes with 'speaker'" in answer["detected_answer"]


def test_a_kind_that_is_asked_about_is_no_cluster_of_another_concept():
    tag = np.random.default_rng(1).choice(["noun", "verb", "auxiliary", "adverb", "name"], 600)
    acts = recording(tag=tag, verb=np.isin(tag, ["verb", "auxiliary"]))
    assert units(ncd.dissect(acts, ["tag", "verb"]))["verb"] == "item"
    assert units(ncd.dissect(acts, ["verb"]))["verb"] == "tag"
    assert units(ncd.dissect(acts, ["verb"], exempt="tag"))["verb"] == "item"


@pytest.mark.parametrize("call", [ncd.dissect, ncd.probe])
@pytest.mark.parametrize(("column", "count"), [("who", 20), ("Subject", 2), ("ward_id", 5)])
def test_a_column_of_the_table_that_identifies_someone_is_a_group(call, column, count):
    random, who = np.random.default_rng(0), np.random.default_rng(1).integers(count, size=600)
    values = random.normal(size=(600, 20)) + 2 * random.normal(size=(count, 20))[who]
    table = pd.DataFrame({"item": range(600), column: [f"s{k}" for k in who], "coin": who % 2 == 0})
    made = call(ncd.from_arrays({"x": values}), ncd.Annotations(table))
    rows = made.summary("concept").query("concept == 'coin'")
    assert not (rows["p_adjusted"] <= 0.05).any()


def test_numbered_pairs_stay_levels_when_some_have_lost_a_member():
    random, pair = np.random.default_rng(0), np.r_[np.arange(280).repeat(2), 280:320]
    flag = np.arange(600) % 2 == 0
    values = 0.3 * flag[:, None] + 9 * random.normal(size=(320, 2))[pair]
    acts = ncd.from_arrays({"x": values}, groups={"pair": pair, "flag": flag})
    np.testing.assert_allclose(ncd.dissect(acts, ["flag"], within="pair").scores, 1, atol=1e-3)


def test_a_table_that_could_be_joined_wrongly_is_refused():
    frame = pd.DataFrame({"female": FEMALE})
    with pytest.raises(ncd.NcdError, match="former index"):
        ncd.Annotations(frame.sort_values("female").reset_index())
    with pytest.raises(ncd.NcdError, match=r"ncd\.Annotations"):
        ncd.dissect(recording(SPEAKER), frame)


@pytest.mark.parametrize("dtype", ["str", "boolean", object])
def test_a_group_may_have_gaps(dtype):
    column = pd.Series(np.where(FEMALE, "f", "m") if dtype == "str" else FEMALE, dtype=dtype)
    acts = recording(sex=column.mask(SPEAKER == 0))
    found = ncd.dissect(acts, ["sex"], permutations=0)
    expected = np.corrcoef(acts["x"].values[30:, 0], FEMALE[30:])[0, 1]
    assert found.scores.values[0, 0] == pytest.approx(expected, abs=1e-6)


def test_no_formula_is_true_of_every_sample():
    formulas = ncd.explain(recording(female=np.arange(600) % 5 == 0), ["female"], top=0.2)
    assert set(formulas["formula"]) <= {"female", "~female"}
