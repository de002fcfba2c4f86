import numpy as np
import pandas as pd
import pytest

import ncd
from examples.speech_phones.ratings import deal_folds, read_ratings

SPEAKERS = ["0006", "Ann", "bob", "cy"]


@pytest.fixture
def read(tmp_path):
    def read(text, speakers=SPEAKERS, columns=()):
        (path := tmp_path / "ratings.csv").write_text(text, "utf-8")
        return read_ratings(path, speakers, columns)

    return read


def test_ratings_as_people_type_them(read):
    ratings = read("Speaker;severity;age;sex\n6;7,5;8;f\nann ;NA;40;f\nBOB;10;31;m\ncy;0;22;f\n")
    assert ratings.scores.to_dict() == {"severity": {"0006": 7.5, "bob": 10, "cy": 0}}


def test_facts_are_not_ratings(read):
    rows = "6,7,6,0,1\nAnn,3,7,1,2\n"
    assert list(read("speaker,intel,Age,sex,visit\n" + rows).scores) == ["intel"]
    with pytest.raises(ncd.NcdError, match="ratings or codes"):
        read("speaker,intel,age,smoker,visit\n" + rows)
    with pytest.raises(ncd.NcdError, match="'nd' for Ann"):
        read("speaker,intel,sev\n6,7,1\nAnn,3,nd\nbob,4,nd\n")


def test_subset(read):
    ratings = read("speaker,total,age\n6,1,8\nAnn,2,40\nbob,3,18\ncy,4,100\n")
    assert list(ratings.groups(["Age >= 18"])["Age >= 18"]) == ["Ann", "bob", "cy"]
    with pytest.raises(ncd.NcdError, match="Cannot read the subset"):
        ratings.groups(["height>2"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("6,1\nAnn,85\nbob,3\ncy,4", "'85' for Ann"),
        ("6,1\nAnn,good\nbob,3\ncy,4", "'good' for Ann"),
        ("6,1\nAnn,2\nann,3", "more than once"),
        ("x,1\ny,2", "No speaker"),
        ("6,55\nAnn,80", "no column of ratings"),
        ("6,1\n,2", "without a speaker"),
    ],
)
def test_faults_are_named(read, rows, message):
    with pytest.raises(ncd.NcdError, match=message):
        read("speaker,total\n" + rows)


def test_a_name_that_fits_two_speakers_is_refused(read):
    with pytest.raises(ncd.NcdError, match="could be any of"):
        read("speaker,total\n6,1\n", ["06", "006"])


def test_visits_of_one_person_share_a_fold(read):
    names = [f"v{index}" for index in range(40)]
    values = np.random.default_rng(0).uniform(0, 10, 40)
    rows = [f"{name},{index // 2},{values[index]}" for index, name in enumerate(names)]
    ratings = read("\n".join(["speaker,Person,total", *rows]), names)
    assert list(ratings.scores) == ["total"]
    folds = deal_folds(ratings.scores["total"], ratings.persons, 5, seed=0)[names]
    assert folds.iloc[::2].tolist() == folds.iloc[1::2].tolist()
    assert pd.Series(folds).value_counts().tolist() == [8] * 5


def test_persons_are_matched_as_a_spreadsheet_may_spell_them(read):
    persons = read("speaker,total,person\n6,1,\nAnn,2,6\nbob,3,06\ncy,4,7\n").persons
    assert persons["Ann"] == persons["bob"]
    assert persons.nunique() == 3
