"""Where work is shared or skipped for speed, the answer is still the plain one."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

import ncd
from ncd.analysis import chance
from ncd.analysis.references import dissected
from ncd.stats import scoring as scoring_module
from ncd.stats.scores import Auroc, MedianContrast, Pearson
from ncd.stats.scoring import Scoring, Traits
from ncd.stats.stack import Stack


@given(st.integers(0, 99), st.sampled_from("fd"))
def test_dominance_counts_every_pair(seed, dtype):
    random = np.random.default_rng(seed)
    kinds = [-np.pi, -1e-40, -0.0, 0.0, 1e-40, 1, 1 + 1e-12, 3e30]
    values = np.c_[random.choice(kinds, 60), random.normal(size=60), random.poisson(1, 60)]
    values, labels = values.astype(dtype), np.arange(60) % 3
    acts = ncd.from_arrays({"a": values}, labels)
    own = ncd.profile(acts, reducers=["dominance"], scale="max")["dominance"].values
    by_class = values.reshape(20, 3, 3).T
    signs = np.sign(by_class[:, :, None, :, None] - by_class[:, None, :, None, :])
    np.testing.assert_allclose(own, signs.mean(axis=(3, 4), dtype=float), atol=1e-12)


@pytest.mark.parametrize(("classes", "each"), [(2, 70_000), (130, 7)])
def test_dominance_holds_for_more_pairs_than_32_bits_count_and_for_many_classes(classes, each):
    random, labels = np.random.default_rng(0), np.arange(classes * each) % classes
    values = (random.normal(size=len(labels)) + 2 * labels / classes).round(2)
    acts = ncd.from_arrays({"a": values[:, None]}, labels)
    (own,) = ncd.profile(acts, reducers=["dominance"], scale="max")["dominance"].values
    by_class = values.reshape(each, classes).T
    wins = mannwhitneyu(by_class[:, None], by_class[None], axis=2, method="asymptotic").statistic
    np.testing.assert_allclose(own, 2 * wins / each**2 - 1, atol=1e-12)


def test_a_score_that_reads_the_counts_gets_each_groups_own():
    def score(profile, present, absent):
        return (profile["medians"] * profile["counts"]) @ (present - absent)

    score.reducers = ("median",)
    traits = Traits.of(ncd.Concepts.from_sets({"t": ["a"]}, ["a", "b"]), ["a", "b"])
    counts, dead = np.array([[5, 1], [2, 9], [5, 1]]), np.zeros((3, 1), bool)
    groups = Stack.of({"medians": np.ones((3, 1, 2)), "counts": counts, "dead": dead})
    scoring = Scoring(score, traits, {"medians": ("unit", "label")})
    assert scoring.of_subsets(groups, np.ones(2, bool)).ravel().tolist() == [4, -7, 4]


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
    stack = Stack(arrays | {"dead": np.zeros((3, neurons), bool)}, parts)
    traits = Traits.of(ncd.Concepts(range(6), list("abc"), table), range(6))
    dims = dict.fromkeys(arrays, ("unit", "label"))
    pearson, contrast = (
        Scoring(score, traits, dims).of_subsets(stack, usable)
        for score in (Pearson, MedianContrast)
    )
    for subset, concept in np.ndindex(5, 3):
        classes = np.flatnonzero(usable[subset] & ~np.isnan(table[:, concept]))
        own, present = values[parts[subset, classes], classes], table[classes, concept] == 1
        expected = np.corrcoef(present.repeat(8), own.reshape(-1, neurons).T)[0, 1:]
        np.testing.assert_allclose(pearson[subset, concept], expected, atol=1e-12)
        medians = np.median(own, 1)
        expected = medians[present].mean(0) - medians[~present].mean(0)
        np.testing.assert_allclose(contrast[subset, concept], expected, atol=1e-12)


@pytest.mark.parametrize(("means", "variances"), [((9, 3), (9, 3)), ((9, 4), (8, 4))])
def test_statistics_that_do_not_fit_the_sides_are_refused(means, variances):
    profile, present = {"means": np.ones(means), "variances": np.ones(variances)}, np.eye(4)
    with pytest.raises(ncd.NcdError, match="same classes"):
        Pearson()(profile, present, 1 - present)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("scale", ["max", "quantile"])
@pytest.mark.parametrize("rest", [0, 1e-16, 1e-9, 1])
def test_a_row_that_a_resample_lacks_leaves_no_trace_in_its_scores(dtype, scale, rest):
    random, labels = np.random.default_rng(0), np.arange(2000) % 2
    values = (rest * (random.random((2000, 70)) + labels[:, None])).astype(dtype)
    values[0] = 1 + random.random(70)
    acts, traits = (
        ncd.from_arrays({"a": values}, labels),
        ncd.Concepts.from_sets({"t": [1]}, [0, 1]),
    )
    found = ncd.dissect(acts, traits, method="pearson", scale=scale, permutations=0)
    times = random.poisson(1, (3, 1000)).astype("u1").repeat(2, axis=1)
    times[:, :2] = 0
    reference = dissected(found, acts, None)
    pieces = reference.subsets.resample(times)
    scores = np.dstack([reference.scores(each.statistics, np.ones(2, bool)) for each in pieces])
    for (own,), taken in zip(scores, times, strict=True):
        rows = np.c_[labels, values].repeat(taken, axis=0)
        np.testing.assert_allclose(own, np.corrcoef(rows.T)[0, 1:] if rest else 0, atol=1e-9)


@pytest.mark.parametrize("fdr", [None, 0.1])
def test_sharing_out_the_draws_changes_no_evidence(simulated, monkeypatch, fdr):
    whole = ncd.dissect(simulated.acts, simulated.concepts, fdr=fdr, permutations=99)
    monkeypatch.setattr(chance, "_CELLS_PER_TASK", 500)
    shared = ncd.dissect(simulated.acts, simulated.concepts, fdr=fdr, permutations=99)
    pd.testing.assert_frame_equal(shared.summary("concept"), whole.summary("concept"))


@given(
    st.lists(
        st.text("ab é\u0301\x1f\xa0\x85", min_size=1).filter(str.strip), min_size=1, max_size=30
    )
)
def test_labels_as_a_list_and_as_numpy_text_name_the_same_classes(names):
    expected = [unicodedata.normalize("NFC", name).strip() for name in names]
    for labels in (names, np.array(names), np.array(names).repeat(2)[::2]):
        acts = ncd.from_arrays({"a": np.zeros((len(names), 1))}, labels)
        assert acts.column("label").tolist() == expected


@pytest.mark.parametrize("n", [1, 40, 300])
def test_top_samples_over_many_bands(tmp_path, small_bands, n):
    values = np.random.default_rng(0).poisson(3, (300, 2)).astype(np.float32)
    acts = ncd.write_arrays([({"a": values}, np.zeros(300, int))], tmp_path / "store")
    expected = np.argsort(-values[:, 1], kind="stable")[:n]
    assert ncd.top_samples(acts, "a", 1, n)["sample"].tolist() == expected.tolist()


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
    ((_, scores),) = scoring.of_random_tables(arrays, rows, table)(draws)
    np.testing.assert_array_equal(scores[1:], [scores[0], -scores[0]])
    np.testing.assert_allclose(scores[0], score()(arrays, table, 1 - table).T, atol=1e-5)


@pytest.mark.parametrize("score", [MedianContrast, Pearson])
@pytest.mark.parametrize("stand_ins", ["speaker", "item"])
def test_a_band_is_the_same_without_any_shortcut(score, stand_ins):
    def plainly(plugin):
        return lambda *arguments: plugin(*arguments)

    plain = plainly(score())
    plain.centre = getattr(score, "centre", "means")
    plain.reducers = [plainly(ncd.plugins.resolve("reducers", score.reducers[0]))]
    random = np.random.default_rng(0)
    labels = random.choice(6, 2400, p=[0.3, 0.3, 0.15, 0.1, 0.1, 0.05])
    values = random.normal(size=(2400, 9)) + 3 * random.normal(size=(6, 9))[labels]
    values[:, :5] = values[:, :5].clip(0)
    acts = ncd.from_arrays({"a": values}, labels, groups={"speaker": np.arange(2400) // 60})
    concepts = ncd.Concepts.from_sets({"t": [0, 2, 4], "u": [5], "v": [1, 2]}, range(6))
    quick, slow = (
        ncd.compare(found, acts, "speaker", reference=acts, stand_ins=stand_ins, draws=40)
        for found in (ncd.dissect(acts, concepts, method=m, permutations=0) for m in (score, plain))
    )
    assert np.isfinite(slow["dice_healthy"]).any()
    assert (slow["counts"] < 5).any()
    for name in slow:
        np.testing.assert_allclose(quick[name], slow[name], atol=1e-9, err_msg=name)


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
def test_groups_too_small_for_any_class_get_no_band():
    made = ncd.testing.simulate(samples=400, units=8, planted=4)
    found = ncd.dissect(made.acts, made.concepts, permutations=0)
    few = made.acts.select(made.acts.samples["item"] < 3)
    assert ncd.compare(found, few, "item", reference=made.acts)["anps_healthy"].isnull().all()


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
