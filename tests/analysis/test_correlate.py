import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import ncd

SCORES = np.random.default_rng(0).random(12)
TABLE = pd.DataFrame({"Speaker": np.arange(12), "score": SCORES})


def measure(groups=range(12)):
    return xr.Dataset({"dice": ("group", SCORES)}, {"group": list(groups)}, {"by": "speaker"})


def correlation(ratings, groups=range(12)):
    return ncd.correlate(measure(groups), ratings, measures="dice").iloc[0]


def test_correlations_equal_scipy_and_match_groups_by_name():
    random = np.random.default_rng(0)
    values = xr.DataArray(random.random((12, 2)), {"group": range(12), "layer": ["a", "b"]})
    rating = values.values[:, 1] + random.random(12)
    ratings = pd.DataFrame({"severity": rating}, index=map(str, range(12))).iloc[:0:-1]
    with pytest.warns(ncd.NcdWarning, match="no rating: '0'"):
        row = ncd.correlate(values, ratings).set_index("layer").loc["b"]
    x, y = values.values[1:, 1], rating[1:]
    pearson = stats.pearsonr(x, y)
    assert row[["n", "pearson", "pearson_p"]].tolist() == pytest.approx([11, *pearson])
    assert row["pearson_p_adjusted"] >= 2 * pearson.pvalue
    assert row["spearman"] == pytest.approx(stats.spearmanr(x, y).statistic)
    assert row["spearman_low"] < row["spearman"] < row["spearman_high"]
    with pytest.raises(ncd.NcdError, match="several rows"):
        ncd.correlate(values, pd.concat([ratings, ratings]))


@pytest.mark.parametrize("seed", range(4))
def test_pearsons_interval_is_the_wider_of_fishers_and_the_jackknifes(seed):
    x, y = np.exp(
        seed / 2 * np.random.default_rng(seed).normal(size=(2, 30)).cumsum(axis=0)
        + [SCORES[:10].repeat(3), np.arange(30) / 30]
    )
    z = np.arctanh([np.corrcoef(np.delete(x, i), np.delete(y, i))[0, 1] for i in range(30)])
    freedom = min(28, 60 / max(stats.kurtosis(z, fisher=False) - 1, 1))
    reach = max(stats.norm.ppf(0.975) / 27**0.5, stats.t.ppf(0.975, freedom) * 29**0.5 * z.std())
    row = ncd.correlate(dict(enumerate(x)), dict(enumerate(y))).iloc[0]
    expected = np.tanh(np.arctanh(np.corrcoef(x, y)[0, 1]) + np.array([-reach, reach]))
    assert [row["pearson_low"], row["pearson_high"]] == pytest.approx(expected)


def test_a_correlation_that_one_group_makes_has_no_bounds():
    row = ncd.correlate(dict(enumerate([1, 1, 1, 1, 0.2])), dict(enumerate([9, 8, 9, 8, 1]))).iloc[
        0
    ]
    assert row[["pearson_low", "pearson_high", "pearson_p_adjusted"]].tolist() == [-1, 1, 1]


@pytest.mark.parametrize("ratings", [[0, 1, 2, 3], [3, 1, 1, 0, 2, 2]])
def test_spearman_on_few_groups_is_exact(ratings):
    values = SCORES[: len(ratings)]
    row = ncd.correlate(dict(enumerate(values)), dict(enumerate(ratings))).iloc[0]
    exact = stats.permutation_test(
        [values],
        lambda x: abs(stats.spearmanr(x, ratings)[0]),
        permutation_type="pairings",
        alternative="greater",
    )
    assert row["spearman_p"] == pytest.approx(exact.pvalue)


def test_ratings_are_matched_by_a_column_or_a_named_index():
    shuffled = TABLE.sort_values("score", ignore_index=True)
    for ratings in (shuffled, shuffled.set_index("Speaker")["score"], dict(enumerate(SCORES))):
        assert correlation(ratings)["pearson"] == pytest.approx(1)


@pytest.mark.parametrize(
    "ratings",
    [
        TABLE[["score"]],
        TABLE["score"].sort_values(),
        TABLE["score"][1:],
        TABLE["score"].set_axis(pd.RangeIndex(2, 14, name="row")),
        SCORES,
    ],
)
def test_row_numbers_are_never_taken_for_groups(ratings):
    with pytest.raises(ncd.NcdError, match="row numbers"):
        correlation(ratings)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("{:03}", "{}"), ("Anna{}", "ANNA{:02}"), ("{}", "{}.0")]
)
def test_case_and_zeros_do_not_lose_a_group(ours, theirs):
    ratings = {theirs.format(index): score for index, score in enumerate(SCORES)}
    row = correlation(ratings, map(ours.format, range(12)))
    assert (row["n"], row["pearson"]) == pytest.approx((12, 1))


def test_repeating_each_persons_visit_adds_no_certainty():
    rating = SCORES + np.random.default_rng(1).random(12)
    once = ncd.correlate(dict(enumerate(SCORES)), dict(enumerate(rating))).iloc[0]
    person = {visit: f"P{visit % 12}" if visit < 12 else f"p{visit % 12}" for visit in range(60)}
    visits = [dict(enumerate(np.tile(each, 5))) for each in (SCORES, rating)]
    again = ncd.correlate(*visits, by=person).iloc[0]
    assert (again["n"], again["units"]) == (60, 12)
    same = ["pearson", "pearson_low", "pearson_high", "pearson_p_adjusted", "spearman"]
    assert again[same].tolist() == pytest.approx(once[same].tolist())
    assert again["pearson_p"] >= once["pearson_p"]
    assert again["spearman_low"] <= once["spearman_low"] + 1e-12
    assert ncd.correlate(*visits).iloc[0]["pearson_low"] > again["pearson_low"] + 0.1


def test_a_correlation_that_rests_on_one_person_is_uncertain():
    random, person = np.random.default_rng(0), np.r_[np.zeros(8, int), 1:13]
    x, y = (dict(enumerate(random.normal(size=20) + 8 * (person == 0))) for _ in range(2))
    row = ncd.correlate(x, y, by=dict(enumerate(person))).iloc[0]
    assert row["pearson"] > 0.9
    assert row["pearson_low"] < 0
    assert row["pearson_p"] > 0.05


def test_every_rated_group_needs_its_unit():
    values = dict(enumerate(SCORES))
    with pytest.raises(ncd.NcdError, match="names no unit for the groups '11'"):
        ncd.correlate(values, values, by=dict(enumerate("abcdefghijk")))
    with pytest.raises(ncd.NcdError, match="as a Series"):
        ncd.correlate(values, values, by="person")
    assert np.isnan(ncd.correlate(values, values, by=dict(enumerate("abc" * 4)))["pearson"]).all()
