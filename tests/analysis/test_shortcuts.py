"""Where work is shared or skipped for speed, the answer is still the plain one."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

import ncd
from ncd.analysis import random_traits
from ncd.analysis.study import Study
from ncd.reduce.subsets import Weights
from ncd.stats.scores import MedianContrast, Pearson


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
    scorer = Study.of_dissected(found, acts, None).scorer
    pieces = scorer.rescore([Weights(np.arange(2000), own) for own in times], 1)
    scores = np.dstack([scorer.scores(each.statistics) for each in pieces])
    for (own,), taken in zip(scores, times, strict=True):
        rows = np.c_[labels, values].repeat(taken, axis=0)
        np.testing.assert_allclose(own, np.corrcoef(rows.T)[0, 1:] if rest else 0, atol=1e-9)


@pytest.mark.parametrize("fdr", [None, 0.1])
def test_sharing_out_the_draws_changes_no_evidence(simulated, monkeypatch, fdr):
    whole = ncd.dissect(simulated.acts, simulated.concepts, fdr=fdr, permutations=99)
    monkeypatch.setattr(random_traits, "_CELLS_PER_TASK", 500)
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
