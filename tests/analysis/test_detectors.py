import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import ncd
from tests import oracle
from tests.analysis.levels import constant_classes


def test_equation_1_worked_on_paper():
    # The maximum is 8, so the medians are 1, 0.5, 0.25 and 0; (1 + 0.5) / 2 - 0.25 = 0.5.
    # The signed unit spans -2 to 2, so its medians are 0, 0.25, 1 and 0.5; 0.125 - 1 = -0.875.
    acts = constant_classes([[8, 4, 2, 0], [-2, -1, 2, 0], [0, 0, 0, 0]])
    concepts = ncd.Concepts.from_sets({"t": {"present": ["a", "b"], "absent": ["c"]}})
    scores = ncd.score(ncd.profile(acts), concepts)
    assert scores.values.ravel().tolist() == [0.5, -0.875, 0]
    assert ncd.detect(scores).values.tolist() == [
        ["x", 0, "all", "t", 1, 0.5],
        ["x", 1, "all", "t", -1, -0.875],
    ]
    assert ncd.detect(scores, 0.5)["unit"].tolist() == [1]


def test_equation_2_worked_on_paper():
    def table(*rows):
        return pd.DataFrame(rows, columns=["layer", "unit", "concept", "sign"])

    a = table(("x", 0, "p", 1), ("x", 1, "p", 1), ("x", 1, "v:q", 1), ("y", 0, "p", 1))
    b = table(("x", 1, "p", -1), ("y", 0, "p", 1))
    assert ncd.dice(a, b) == 2 * 2 / (3 + 2)
    assert ncd.dice(a, b, by_concept=True) == 2 * 1 / (4 + 2)
    assert ncd.dice(a, table()) == 0
    assert np.isnan(ncd.dice(table(), table()))


def test_a_neuron_keeps_its_top_concept_in_each_family_and_ties_go_by_name():
    sets = {"f:z": ["a", "b"], "f:m": ["a", "c"], "f:weak": ["b"], "g:only": ["a"]}
    found = ncd.dissect(
        constant_classes([[1, 0, 0, 0]]), ncd.Concepts.from_sets(sets, ["a", "b", "c", "d"])
    )
    assert found.detectors["concept"].tolist() == ["f:m", "g:only"]
    assert found.embed(constant_classes([[2, 0, 0, -1]])).values[::5, 0].tolist() == [2, 0, 0, -1]


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("method", "threshold"), [("median_contrast", 0.25), ("auroc", 0.95), ("pearson", 0.8)]
)
def test_planted_detectors_are_recovered_exactly(method, threshold, signed):
    simulation = ncd.testing.simulate(layers=2, signed=signed)
    found = ncd.dissect(simulation.acts, simulation.concepts, method=method, threshold=threshold)
    assert (
        found.detectors.drop(columns="score").values.tolist() == simulation.planted.values.tolist()
    )


def random_case(seed):
    random = np.random.default_rng(seed)
    labels = np.append(random.choice(7, 300, p=np.arange(1, 8) / 28), [7, 7])
    values = np.round(random.normal(size=(8, 9))[labels] + random.normal(size=(302, 9)), 1)
    values[:, 0], values[:, 1], values[:, 2] = 0, 0.3, np.maximum(values[:, 2], 0)
    table = random.choice([1, 0, np.nan], (8, 4), p=[0.4, 0.4, 0.2])
    table[5], table[6] = 1, 0
    concepts = ncd.Concepts(range(8), ["f:a", "f:b", "g:c", "g:d"], table)
    return values, labels, table, concepts


@given(seed=st.integers(0, 2**32))
def test_scores_equal_numpy_and_scikit_learn(seed):
    values, labels, table, concepts = random_case(seed)
    acts = ncd.from_arrays({"x": values}, labels, classes=range(8))
    profile = ncd.profile(acts, reducers=["median", "dominance", "moments"])
    expected = oracle.contrast(oracle.medians(oracle.normalise(values), labels, 8), table)
    np.testing.assert_allclose(ncd.score(profile, concepts), expected, atol=1e-14)

    counts = np.bincount(labels)
    auroc, pearson = (ncd.score(profile, concepts, m).values for m in ("auroc", "pearson"))
    for concept, cells in enumerate(table.T):
        rows = ~np.isnan(cells[labels]) & (counts[labels] >= 5)
        truth, weights = cells[labels][rows], 1 / counts[labels][rows]
        for unit in (2, 3):
            area = roc_auc_score(truth, values[rows, unit], sample_weight=weights)
            covariance = np.cov(values[rows, unit], truth, aweights=weights)
            r = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] or np.inf)
            assert auroc[unit, concept] == pytest.approx(2 * area - 1, abs=1e-12)
            assert pearson[unit, concept] == pytest.approx(r, abs=1e-12)
    assert not auroc[:2].any()
    assert not pearson[:2].any()


@given(seed=st.integers(0, 2**32), fdr=st.sampled_from([None, 0.5]))
def test_the_order_of_the_table_and_of_the_classes_changes_nothing(seed, fdr):
    values, labels, table, concepts = random_case(seed)
    random = np.random.default_rng(seed)
    rows, columns = random.permutation(8), random.permutation(4)
    shuffled = ncd.Concepts(rows, np.array(concepts.names)[columns], table[rows][:, columns])
    options = {"threshold": 0.1, "permutations": 50, "fdr": fdr}
    one = ncd.dissect(ncd.from_arrays({"x": values}, labels), concepts, **options)
    other = ncd.dissect(
        ncd.from_arrays({"x": values}, labels.astype(str), classes=rows[::-1]), shuffled, **options
    )
    xr.testing.assert_identical(one.scores, other.scores)
    xr.testing.assert_identical(one.evidence, other.evidence)
    pd.testing.assert_frame_equal(one.detectors, other.detectors)


def test_what_is_left_out_is_named():
    acts = ncd.from_arrays({"x": np.eye(17)}, [*"aaaaabbbbbccccc", "rare", "rare"])
    sets = {"t": ["a"], "lost": ["rare"], "twin": ["a", "ghost"]}
    text = " ".join(
        ncd.dissect(acts, ncd.Concepts.from_sets(sets, ["a", "b", "rare", "ghost"])).notes
    )
    assert "fewer than 5 samples: 'rare'" in text
    assert "table but not in the data: 'ghost'" in text
    assert "data but not in the concept table: 'c'" in text
    assert "no class left: 'lost'" in text
    assert "'t' and 'twin' are identical" in text


def test_classes_that_differ_only_in_case_are_an_error_unless_both_match():
    concepts = ncd.Concepts.from_sets({"t": ["e"]}, ["e", "a"])
    with pytest.raises(ncd.NcdError, match=r"'E' in the data and 'e' in the concept table"):
        ncd.dissect(constant_classes([[1, 0]], "Ea"), concepts)
    both = ncd.Concepts.from_sets({"t": ["e"]}, ["e", "E"])
    assert ncd.dissect(constant_classes([[1, 0]], "Ee"), both).detectors["sign"].tolist() == [-1]


def test_integer_labels_are_never_matched_to_rows_of_the_table():
    acts = ncd.from_arrays({"x": np.ones((10, 1))}, np.arange(10) % 2)
    with pytest.raises(ncd.NcdError, match="`classes`"):
        ncd.dissect(acts, ncd.Concepts.from_sets({"t": ["a"]}, ["a", "b"]))


def test_a_score_names_the_reducer_that_a_profile_lacks(simulated):
    with pytest.raises(ncd.NcdError, match="dominance"):
        ncd.score(ncd.profile(simulated.acts), simulated.concepts, "auroc")


def test_printing_shows_counts_beside_chance_and_names_stay_text():
    concepts = ncd.Concepts.from_sets({"<b>t\x1b[2J": ["a", "b"]}, list("abcd"))
    with warnings.catch_warnings(action="error"):
        found = ncd.dissect(constant_classes([[1, 1, 0, 0]]), concepts, null="classes")
        text, page = repr(found), found._repr_html_()
    assert ["x", "all", "1", "0.3"] in [row.split()[:4] for row in text.splitlines()]
    assert "\x1b" not in text
    assert "&lt;b&gt;t" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": -1}, "`threshold` must be"),
        ({"threshold": np.nan}, "`threshold` must be"),
        ({"fdr": 5}, "`fdr` must lie"),
        ({"fdr": 1e-5}, "Raise `permutations`"),
        ({"method": "t"}, "There is no 't'"),
        ({"permutations": 10**7}, "`permutations` must be"),
        ({"min_count": 10**6}, "`min_count` must be"),
    ],
)
def test_bad_settings_are_refused(simulated, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.dissect(simulated.acts, simulated.concepts, **options)


@pytest.mark.parametrize("method", ["median_contrast", "auroc"])
def test_a_reordered_or_narrowed_profile_scores_the_same(simulated, method):
    def scores(acts, change=lambda profile: profile):
        return ncd.score(
            change(ncd.profile(acts, reducers=["median", "dominance"])), simulated.concepts, method
        )

    acts = simulated.acts
    xr.testing.assert_allclose(scores(acts, lambda p: p.sortby("label").transpose()), scores(acts))
    narrowed = scores(acts, lambda p: p.drop_sel(label="class0"))
    xr.testing.assert_allclose(
        narrowed, scores(acts, lambda p: p.assign(counts=p["counts"] * (p["label"] != "class0")))
    )


def test_a_score_equal_to_the_threshold_never_passes_it_by_rounding():
    levels, labels = np.random.default_rng(0).integers(2, size=(24, 500)), np.arange(24).repeat(5)
    found = ncd.dissect(
        ncd.from_arrays({"x": levels[labels]}, labels),
        ncd.Concepts.from_sets({"t": range(12)}, range(24)),
    )
    exact = (np.abs(levels[:12].sum(0) - levels[12:].sum(0)) > 3).sum()
    assert len(found.detectors) == found.threshold_curve([0.25])["detectors"].item() == exact


def test_changing_the_detector_table_changes_no_result(found):
    table, text = found.detectors, repr(found)
    table["layer"] = "other"
    assert set(found.detectors["layer"]) == {"layer0", "layer1"}
    assert repr(found) == text


def test_a_score_that_is_not_finite_is_refused(simulated):
    class Broken:
        reducers = ()

        def __call__(self, profile, present, absent):
            return profile["medians"] @ present * np.nan

    with pytest.raises(ncd.NcdError, match="NaN"):
        ncd.dissect(simulated.acts, simulated.concepts, method=Broken())
