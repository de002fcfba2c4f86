"""Where work is shared or skipped for speed, the answer is still the plain one."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.analysis import chance
from ncd.method.scoring import Scoring, Traits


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


def test_a_score_that_reads_the_counts_gets_each_groups_own():
    def score(profile, present, absent):
        return (profile["medians"] * profile["counts"]) @ (present - absent)

    score.reducers = ("median",)
    traits = Traits.of(ncd.Concepts.from_sets({"t": ["a"]}, ["a", "b"]), ["a", "b"])
    groups = [
        {"medians": np.ones((1, 2)), "counts": np.array(counts), "dead": np.zeros(1, bool)}
        for counts in ([5, 1], [2, 9], [5, 1])
    ]
    scoring = Scoring(score, traits, {"medians": ("unit", "label")})
    assert scoring.of_subsets(groups, np.ones(2, bool)).ravel().tolist() == [4, -7, 4]


@pytest.mark.parametrize("fdr", [None, 0.1])
def test_sharing_out_the_draws_changes_no_evidence(simulated, monkeypatch, fdr):
    whole = ncd.dissect(simulated.acts, simulated.concepts, fdr=fdr, permutations=99)
    monkeypatch.setattr(chance, "_CELLS_PER_TASK", 500)
    shared = ncd.dissect(simulated.acts, simulated.concepts, fdr=fdr, permutations=99)
    pd.testing.assert_frame_equal(shared.summary("concept"), whole.summary("concept"))


@given(st.lists(st.text("ab é\u0301", min_size=1).filter(str.strip), min_size=1, max_size=30))
def test_labels_as_a_list_and_as_numpy_text_name_the_same_classes(names):
    expected = [ncd.core.names.class_name(name) for name in names]
    for labels in (names, np.array(names), np.array(names).repeat(2)[::2]):
        acts = ncd.from_arrays({"a": np.zeros((len(names), 1))}, labels)
        assert acts.column("label").tolist() == expected


@pytest.mark.parametrize("n", [1, 40, 300])
def test_top_samples_over_many_bands(tmp_path, small_bands, n):
    values = np.random.default_rng(0).poisson(3, (300, 2)).astype(np.float32)
    acts = ncd.write_arrays([({"a": values}, np.zeros(300, int))], tmp_path / "store")
    expected = np.argsort(-values[:, 1], kind="stable")[:n]
    assert ncd.top_samples(acts, "a", 1, n)["sample"].tolist() == expected.tolist()


@pytest.mark.parametrize("small", [1, -1])
def test_groups_that_are_huge_integers_stay_apart(small):
    names = [small, 2**63, 2**63 + 1]
    acts = ncd.from_arrays({"a": np.zeros((3, 1))}, groups={"hash": names})
    assert acts.column("hash").tolist() == list(map(str, names))
