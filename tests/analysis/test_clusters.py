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
    found = ncd.dissect(recording(SPEAKER % 4, trait=FEMALE), ["trait"])
    assert units(found) == {"trait": "item"}
    assert any("'label' sets much of 'trait'" in note for note in found.notes)


def test_a_finer_by_yields_to_the_key_and_else_gets_a_note():
    acts = recording(speaker=SPEAKER, female=FEMALE, document=np.arange(600) // 5)
    table = pd.DataFrame({"speaker": range(20), "female": FEMALE[::30]})
    keyed = ncd.dissect(acts, ncd.Annotations(table, on="speaker"), by="document")
    assert units(keyed) == {"female": "speaker"}
    named = ncd.dissect(acts, ["female"], by="document")
    assert units(named) == {"female": "document"}
    assert any("'speaker' sets much of 'female'" in note for note in named.notes)


def test_speakers_are_the_unit_of_what_only_leans_on_them():
    draws = np.random.default_rng(1).random(600)
    leaning, free = draws < np.where(FEMALE, 0.8, 0.2), draws < 0.5
    found = ncd.dissect(recording(speaker=SPEAKER, leaning=leaning, free=free), ["leaning", "free"])
    assert units(found) == {"leaning": "speaker", "free": "item"}
    few = recording(speaker=SPEAKER % 6, almost=FEMALE ^ (np.arange(600) == 0))
    assert units(ncd.dissect(few, ["almost"])) == {"almost": "speaker"}


@pytest.mark.parametrize(
    ("asked", "items"), [(["verb"], np.arange(600) // 10), (["tag", "verb"], None)]
)
def test_another_concept_is_no_unit(asked, items):
    tag = np.random.default_rng(1).choice(["noun", "verb", "auxiliary", "adverb", "name"], 600)
    acts = recording(items=items, tag=tag, verb=np.isin(tag, ["verb", "auxiliary"]))
    assert units(ncd.dissect(acts, asked))["verb"] == "item"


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
