"""The scores of annotations, against NumPy, SciPy and scikit-learn."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import jaccard_score, roc_auc_score

import ncd
from tests.reduce.cluster import Cluster

SAMPLES = 700


def made_up(seed, units=7):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "rare": random.random(SAMPLES) < 0.03,
            "usual": random.random(SAMPLES) < 0.9,
            "share": random.random(SAMPLES) * (random.random(SAMPLES) < 0.3),
            "partly": np.where(random.random(SAMPLES) < 0.4, np.nan, random.random(SAMPLES) < 0.5),
            "kind": random.choice(["a", "b", "c", None], SAMPLES),
        }
    )
    values = random.normal(size=(SAMPLES, units)) + 2 * table[["rare"]].to_numpy()
    values[:, 1], values[:, 2] = np.maximum(values[:, 1] - 1, 0), values[:, 2].round()
    groups = {"speaker": np.sort(random.integers(20, size=SAMPLES))}
    labels = random.integers(3, size=SAMPLES)
    return ncd.from_arrays({"x": values.astype("f4")}, labels, groups=groups), table


def columns_of(table):
    for name, column in table.items():
        if name == "kind":
            for level in "abc":
                yield f"kind:{level}", (column == level).astype(float).mask(column.isna())
        else:
            yield name, column.astype(float)


def scores(acts, table, **options):
    found = ncd.dissect(acts, ncd.Annotations(table), permutations=0, scale="max", **options)
    return found.scores.to_pandas()


@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    within=st.sampled_from([None, "label", "speaker"]),
    by=st.sampled_from(["item", "speaker"]),
)
def test_pearson_is_numpys_on_the_known_samples_less_their_levels_means(seed, within, by):
    acts, table = made_up(seed)
    table["year"] = 1.7e9 + np.random.default_rng(seed).normal(size=SAMPLES)
    found = scores(acts, table, within=within, by=by)
    levels = acts.column(within) if within else np.zeros(SAMPLES)
    for name, column in columns_of(table):
        both = pd.DataFrame(acts["x"].values, dtype=float).assign(y=column - column.median())
        both, own = both.dropna(), levels[column.notna()]
        expected = np.corrcoef((both - both.groupby(own).transform("mean")).T)[-1, :-1]
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


@pytest.mark.parametrize("within", [None, "label"])
def test_auroc_is_scikit_learns_over_the_pairs_within_a_level(within):
    acts, table = made_up(0, 3)
    found, values = scores(acts, table, method="auroc", within=within), acts["x"].values
    levels = acts.codes if within else np.zeros(SAMPLES)
    for name, column in columns_of(table):
        parts, pairs = [], []
        for own in (column.notna() & (levels == level) for level in np.unique(levels)):
            # A share is a sample that is present with that weight, and absent with the rest.
            y, weights = np.repeat([1, 0], own.sum()), np.r_[column[own], 1 - column[own]]
            parts.append(
                [roc_auc_score(y, np.r_[x, x], sample_weight=weights) for x in values[own].T]
            )
            pairs.append(column[own].sum() * (1 - column[own]).sum())
        np.testing.assert_allclose(found[name], 2 * np.average(parts, 0, pairs) - 1, atol=1e-6)


@pytest.mark.parametrize("within", [None, "label"])
def test_iou_is_the_jaccard_index_of_the_top_share(within):
    acts, table = made_up(1)
    found = scores(acts, table.drop(columns="share"), method=ncd.Iou(0.1), within=within)
    values = pd.DataFrame(acts["x"].values, dtype=float)
    values = values - values.groupby(acts.codes).transform("mean") if within else values
    tops = (values > values.quantile(0.9)).to_numpy()
    for name, column in columns_of(table.drop(columns="share")):
        own = column.notna()
        expected = [jaccard_score(column[own], top) for top in tops[own].T]
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_iou_of_shares_is_a_count_of_pixels_at_full_resolution():
    random = np.random.default_rng(0)
    cells, pixels = (
        random.normal(size=(300, 8, 8, 6)).astype("f4"),
        random.random((300, 24, 32)) < 0.2,
    )
    cells[..., 1] = np.maximum(cells[..., 1] - 2.8, 0)  # fires more seldom than its top share
    cells[..., 2] = np.maximum(cells[..., 2] - 2, 0)
    shares = pixels.reshape(300, 8, 3, 8, 4).mean(axis=(2, 4)).ravel()
    acts = ncd.from_arrays({"x": cells.reshape(-1, 6)}, items=np.arange(300).repeat(64))
    found = ncd.dissect(acts, ncd.Annotations({"mask": shares}, on="sample"), method="iou")
    tops = (cells > np.quantile(cells, 0.995, axis=(0, 1, 2))).repeat(3, 1).repeat(4, 2)
    both, either = (
        (f(tops, pixels[..., None])).sum(axis=(0, 1, 2)) for f in (np.minimum, np.maximum)
    )
    np.testing.assert_allclose(found.scores[:, 0], both / either, atol=1e-7)
    np.testing.assert_allclose(found.profile["cutoffs"], np.quantile(cells, 0.995, (0, 1, 2)), 1e-6)


def test_a_unit_that_saturates_on_its_concept_has_an_iou_of_one():
    present = np.arange(2000) % 50 == 0
    acts = ncd.from_arrays({"x": np.c_[6.0 * present, np.ones(2000)]}, groups={"c": present})
    np.testing.assert_allclose(
        ncd.dissect(acts, ["c"], method="iou").scores[:, 0], [1, 0], atol=1e-9
    )


def test_constant_units_score_zero_and_offsets_cost_no_precision():
    random = np.random.default_rng(0)
    present = random.random(500) < 0.3
    signal = random.normal(size=500) + present
    values = np.c_[np.zeros(500), np.full(500, 0.1), 3e4 + signal, 1e-20 * signal, 1e30 * signal]
    values = values.astype("f4")
    found = ncd.dissect(ncd.from_arrays({"x": values}, groups={"c": present}), ["c"])
    expected = [np.corrcoef(each, present)[0, 1] for each in values.T[2:].astype(float)]
    np.testing.assert_allclose(found.scores[:, 0], [0, 0, *expected], atol=1e-6)
    assert found.detectors["unit"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("method", ["pearson", "auroc", ncd.Iou(0.05)])
def test_no_result_depends_on_the_budget_the_executor_or_the_other_columns(method):
    acts, table = made_up(2, 130)
    table["sex"] = acts.column("speaker") % 2 == 0
    options = {"method": method, "permutations": 39}
    plain = ncd.dissect(acts, ncd.Annotations(table), **options)
    assert len(plain.detectors)
    with ncd.memory_budget("8MB"), ThreadPoolExecutor(3) as pool:
        for executor in (pool, Cluster()):
            other = ncd.dissect(
                acts, ncd.Annotations(table.iloc[::-1, ::-1]), executor=executor, **options
            )
            xr.testing.assert_equal(other.scores, plain.scores)
            xr.testing.assert_allclose(other.evidence, plain.evidence)
    alone = ncd.dissect(acts, ncd.Annotations(table["rare"]), **options).summary()
    assert alone["p_value"].item() == plain.evidence["p_value"].sel(family="rare")


def test_many_sparse_concepts_take_several_passes():
    random = np.random.default_rng(0)
    table = sparse.random_array((3000, 2100), density=0.01, rng=random).tocsc() > 0
    values = random.normal(size=(3000, 8)) + 12 * table[:, 2090:2098].toarray()
    with ncd.memory_budget("40MB"):
        found = ncd.dissect(ncd.from_arrays({"x": values}), ncd.Annotations(table), permutations=99)
    assert found.detectors["concept"].tolist() == [str(each) for each in range(2090, 2098)]
    assert "Concepts that have detectors or beat chance: 8 of 2,100." in str(found)
    assert found.threshold_curve([0.25])["chance"].isnull().all()


def test_scores_that_do_not_fit_the_concepts_are_refused():
    acts, table = made_up(0)
    with pytest.raises(ncd.NcdError, match="'speaker' is not"):
        ncd.dissect(acts, ["speaker"], method="auroc")
    for options, cause in (
        ({"method": "median_contrast"}, "does not take annotations"),
        ({"null": "classes"}, "annotations have none"),
        ({"scale": "quantile"}, "depends on the scale"),
        ({"permutations": 5}, "at least 19 permutations"),
        ({"within": "nothing"}, "no group 'nothing'"),
        ({"min_count": 600}, "No concept can be scored"),
    ):
        with pytest.raises(ncd.NcdError, match=cause):
            ncd.dissect(acts, ncd.Annotations(table), **options)
