"""Words that look alike, and words for true and false."""

import numpy as np
import pandas as pd
import pytest

import ncd
from ncd import Annotations, NcdError
from ncd.analysis.inputs import values_on
from ncd.concepts.columns import with_unknowns
from ncd.store.joining import of_columns, read_like

rng = np.random.default_rng
VEIL = rng(0).random(400) < 0.3
WORDS = np.where(VEIL, "present", "absent")


def recording(items=None, **groups):
    values = rng(1).normal(size=(400, 8))
    values[:, 3] += 3 * VEIL
    return ncd.from_arrays({"l": values}, groups=groups, items=items)


def test_words_that_look_alike_are_different_words():
    word = rng(2).choice(["4", "4.0", "US", "us", *"abcdefghijklmnop"], 400)
    acts = recording(word=word, veil=VEIL)
    assert ncd.probe(acts, ["veil"], by="word").concepts["units"].item() == 20
    found = ncd.dissect(acts, ["veil"], within="word")
    sentences = recording(np.arange(400) // 5, word=word, veil=VEIL)
    assert set(ncd.compare(found, sentences, by="word")["group"].values) == set(word)


@pytest.mark.parametrize("names", [["Ann", "ann"], ["07", "7"]])
@pytest.mark.parametrize("items", [None, np.arange(400) // 5])
def test_compare_does_not_split_a_person(names, items):
    acts = recording(items, speaker=np.repeat(names, 200), veil=VEIL)
    with pytest.raises(NcdError, match="differ only in letter case or zeros"):
        ncd.compare(ncd.dissect(acts, ["veil"]), acts, by="speaker")


@pytest.mark.parametrize("pair", ["present/absent", "YES/no", "With/Without", "positive/negative"])
def test_words_for_true_and_false_are_one_concept(pair, tmp_path):
    yes, no = pair.split("/")
    cells = [yes, no, "", no.upper()]
    frame = pd.DataFrame({"item": range(4), "veil": cells})
    frame.to_csv(path := tmp_path / "veils.csv", index=False)
    kinds = (object, "string", "category")
    for table in (Annotations.read(path), *(Annotations(frame.astype({"veil": k})) for k in kinds)):
        assert table.names == ("veil",)
        np.testing.assert_array_equal(table.values.toarray().ravel(), [1, 0, np.nan, 0])
    assert f"veil:{yes}" in Annotations(frame, categorical="veil").names
    assert f"veil:{yes}" in Annotations.read(path, categorical="veil").names
    (row,) = ncd.dissect(recording(veil=np.where(VEIL, yes, no)), ["veil"]).detectors.itertuples()
    assert (row.concept, row.unit, row.sign) == ("veil", 3, 1)


@pytest.mark.parametrize("words", ["negative neutral positive", "past present", "f m", "f"])
def test_other_words_stay_levels(words, tmp_path):
    frame = pd.DataFrame({"x": words.split()}).rename_axis("item")
    frame.to_csv(path := tmp_path / "x.csv")
    levels = tuple(f"x:{word}" for word in words.split())
    assert Annotations(frame).names == Annotations.read(path).names == levels


@pytest.mark.parametrize("as_levels", [False, True])
@pytest.mark.parametrize("kept", [["present", "absent"], ["absent"], ["present"]])
@pytest.mark.parametrize("pair", [("present", "absent"), ("y", "n"), ("yes", "no")])
def test_other_data_are_read_as_the_dissected_were(pair, kept, as_levels):
    words, codes = np.where(VEIL, *pair), ["veil"] * as_levels
    others = np.where(np.isin(WORDS, kept), words, "")
    acts = recording(veil=others)
    wanted = np.c_[~VEIL, VEIL] if as_levels else VEIL[:, None]
    wanted = np.where(others[:, None] == "", np.nan, wanted)
    for ours, given in [
        (Annotations({"veil": words}, categorical=codes), Annotations({"veil": others})),
        (of_columns(recording(veil=words), ["veil"], codes), None),
        (of_columns(recording(veil=words), ["veil"], codes), ["veil"]),
    ]:
        values = values_on(ours, acts.provenance, acts, read_like(ours, given, acts))
        got = with_unknowns(values, ours.concepts, range(len(ours.names)))
        np.testing.assert_array_equal(got.T, wanted)


def test_a_dissection_of_two_levels_is_compared_with_a_plain_table():
    acts = recording()
    found = ncd.dissect(acts, Annotations({"veil": WORDS}, categorical="veil"))
    assert ncd.compare(found, acts, annotations=Annotations({"veil": WORDS}))["dice"].item() == 1
