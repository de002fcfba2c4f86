"""Many subsets and tables that are scored at once get the scores that each gets alone."""

import numpy as np
import pandas as pd
import pytest

import ncd
from ncd.stats import scoring as scoring_module
from ncd.stats.scores import Auroc, MedianContrast, Pearson
from ncd.stats.scoring import Scoring, SubsetStatistics
from ncd.stats.targets import Traits


def test_a_score_that_reads_the_counts_gets_each_groups_own():
    def score(profile, present, absent):
        return (profile["medians"] * profile["counts"]) @ (present - absent)

    score.reducers = ("median",)
    traits = Traits.of(ncd.Concepts.from_sets({"t": ["a"]}, ["a", "b"]), ["a", "b"])
    counts, dead = np.array([[5, 1], [2, 9], [5, 1]]), np.zeros((3, 1), bool)
    arrays = {"medians": np.ones((3, 1, 2)), "counts": counts, "dead": dead}
    groups = SubsetStatistics(arrays, np.c_[:3], np.ones((3, 2), bool))
    scoring = Scoring(score, traits, {"medians": ("unit", "label")})
    assert scoring.scores(groups).ravel().tolist() == [4, -7, 4]


@pytest.mark.parametrize("neurons", [1, 63, 64, 130])
@pytest.mark.parametrize("in_place", [False, True])
def test_subsets_that_share_classes_are_scored_as_numpy_would(neurons, in_place):
    random = np.random.default_rng(neurons)
    values = random.normal(size=(3, 6, 8, neurons)) + random.normal(size=(6, 1, neurons))
    table = np.array([[1, 0, 1, 0, 1, 0], [0, 0, 1, 1, 1, 0], [1, np.nan, 0, np.nan, 0, 1]]).T
    parts, usable = random.integers(3, size=(5, 6)), np.ones((5, 6), bool)
    usable[1, 0] = usable[3, 4] = False
    arrays = {"means": values.mean(2), "variances": values.var(2), "medians": np.median(values, 2)}
    arrays = {name: each.mT if in_place else each.mT.copy() for name, each in arrays.items()}
    stack = SubsetStatistics(arrays | {"dead": np.zeros((3, neurons), bool)}, parts, usable)
    traits = Traits.of(ncd.Concepts(range(6), list("abc"), table), range(6))
    dims = dict.fromkeys(arrays, ("unit", "label"))
    pearson, contrast = (
        Scoring(score, traits, dims).scores(stack) for score in (Pearson, MedianContrast)
    )
    for subset, concept in np.ndindex(5, 3):
        classes = np.flatnonzero(usable[subset] & ~np.isnan(table[:, concept]))
        own, present = values[parts[subset, classes], classes], table[classes, concept] == 1
        expected = np.corrcoef(present.repeat(8), own.reshape(-1, neurons).T)[0, 1:]
        np.testing.assert_allclose(pearson[subset, concept], expected, atol=1e-12)
        medians = np.median(own, 1)
        expected = medians[present].mean(0) - medians[~present].mean(0)
        np.testing.assert_allclose(contrast[subset, concept], expected, atol=1e-12)


def many_classes():
    random = np.random.default_rng(0)
    labels, table = np.arange(900) % 150, random.random((150, 4)) < [0.5, 0.3, 0.1, 0.02]
    values = random.normal(size=(900, 20)) + 3 * random.normal(size=(150, 20))[labels]
    values[:, :4] += 9 * table[labels]
    values[:, 4], values[:, 5] = 0, 7
    return ncd.from_arrays({"a": values}, labels), ncd.Concepts(range(150), list("abcd"), table)


@pytest.mark.parametrize("method", ["median_contrast", "pearson", "auroc"])
def test_single_precision_gives_a_large_table_the_same_evidence(method, monkeypatch):
    settings = {"method": method, "threshold": 0.1, "permutations": 99}
    quick = ncd.dissect(*many_classes(), **settings).summary("concept")
    monkeypatch.setattr(scoring_module, "_MANY_CLASSES", 1000)
    plain = ncd.dissect(*many_classes(), **settings).summary("concept")
    assert plain["chance"].sum() > 0
    pd.testing.assert_frame_equal(quick, plain, atol=0.011)


@pytest.mark.parametrize("score", [MedianContrast, Pearson, Auroc])
def test_a_split_and_its_complement_tie_exactly_in_single_precision(score):
    acts, concepts = many_classes()
    profile = ncd.profile(acts, reducers=score.reducers)
    scoring = Scoring(
        score, Traits.of(concepts, acts.classes), {k: v.dims for k, v in profile.items()}
    )
    table, rows = np.c_[np.arange(150) % 2].astype(float), np.arange(150)
    arrays = {name: each.values for name, each in profile.items()}
    draws = np.array([rows, np.roll(rows, 2), rows[::-1]])
    whole = SubsetStatistics.single(arrays, rows >= 0)
    ((_, scores),) = scoring.of_random_tables(whole, rows, table)(draws, 0)
    np.testing.assert_array_equal(scores[1:], [scores[0], -scores[0]])
    np.testing.assert_allclose(scores[0], score()(arrays, table, 1 - table).T, atol=1e-5)


def test_a_subclass_with_its_own_score_does_not_inherit_the_shortcuts():
    class Doubled(MedianContrast):
        def __call__(self, profile, present, absent):
            return 2 * super().__call__(profile, present, absent)

    class Renamed(MedianContrast):
        pass

    traits = Traits.of(ncd.Concepts.from_sets({"t": ["a"]}, ["a", "b"]), ["a", "b"])
    assert Scoring(Renamed, traits, {}).many
    assert not Scoring(Doubled, traits, {}).many
    assert not Scoring(Doubled, traits, {}).summed


@pytest.mark.parametrize("shortcut", ["many", "summed"])
def test_a_wrong_shortcut_fails_the_check(shortcut):
    wrong = {
        "many": lambda self, *given: 2 * MedianContrast.many(self, *given),
        "summed": lambda self, profile: (MedianContrast.summed(self, profile)[0], 2),
    }
    with pytest.raises(AssertionError, match=shortcut):
        ncd.testing.check_score(type("Wrong", (MedianContrast,), {shortcut: wrong[shortcut]}))
