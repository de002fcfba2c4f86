from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ncd
from benchmarks import calibration
from ncd.store.sources import ArraySource
from tests import oracle


def activations(levels, names):
    return ncd.from_arrays(
        {"x": np.array(levels, float).T.repeat(5, 0)}, np.array(list(names)).repeat(5)
    )


def test_anps_and_dice_worked_on_paper():
    # Units 0 and 1 detect the presence of t (classes a, b), and unit 2 its absence (c, d).
    reference = activations([[4, 2, 0, 0], [10, 10, 0, 0], [0, 0, 2, 1]], "abcd")
    found = ncd.dissect(reference, ncd.Concepts.from_sets({"t": ["a", "b"]}, list("abcd")))
    # The group lacks b. On a: (2/4 + 1/10) / (1 + 1) = 0.3. On c, d: (3/2 + 3/2) / (1 + 1/2) = 2.
    result = ncd.compare(found, activations([[2, 0, 0], [1, 0, 0], [0, 3, 3]], "acd")).squeeze()
    assert result["anps_uncapped"].sel(sign=[1, -1]).values.tolist() == pytest.approx([0.3, 2])
    assert result["anps"].sel(sign=[1, -1]).values.tolist() == pytest.approx([0.3, 1])
    assert result["anps_global_uncapped"].item() == pytest.approx((0.6 + 3) / (2 + 1.5))
    assert result["anps_global"].item() == 1
    # Unit 1 scores 0.1 in the group, which so keeps two of the three detectors.
    assert result["dice"].item() == 2 * 2 / (2 + 3)
    assert result["dice_chance"].item() == 2 * (2 * 3 / 3) / (2 + 3)


@given(seed=st.integers(0, 2**32))
def test_compare_equals_numpy_with_missing_classes_and_several_layers(seed):
    random = np.random.default_rng(seed)
    means = random.normal(size=(8, 100)) * 2
    means[:, 0] = -100

    def draw(labels, gain):
        return np.maximum(gain * means[labels] + random.normal(size=(len(labels), 100)), 0)

    labels, other = np.arange(200) % 8, random.integers(8, size=200)
    values, groups = draw(labels, 1), random.choice(["s1", "s10", "s2"], 200, p=[0.6, 0.2, 0.2])
    damaged = draw(other, 0.7) + (np.arange(100) == 0)
    table = random.choice([1, 0, np.nan], (8, 4), p=[0.4, 0.4, 0.2])
    table[:2] = [[1], [0]]
    concepts = ncd.Concepts(range(8), ["f:a", "f:b", "g:c", "g:d"], table)

    def layers(x):
        return {"one": x[:, :70], "two": x[:, 70:]}

    found = ncd.dissect(ncd.from_arrays(layers(values), labels), concepts, permutations=0)
    acts = ncd.from_arrays(
        layers(damaged), other.astype(str), classes=range(7, -1, -1), groups={"s": groups}
    )
    result = ncd.compare(found, acts, by="s")
    assert result["group"].values.tolist() == ["s1", "s2", "s10"]

    full = oracle.medians(oracle.normalise(values), labels, 8)
    for group in result["group"].values:
        rows, own = groups == group, result.sel(group=group)
        medians = oracle.medians(
            oracle.normalise(damaged[rows], *oracle.scale(values)), other[rows], 8
        )
        matched = np.where(np.isnan(medians), np.nan, full)
        for family, columns in (("f", [0, 1]), ("g", [2, 3])):
            for layer, units in (("one", slice(70)), ("two", slice(70, None))):
                a, b = (
                    oracle.detectors(oracle.contrast(m[units], table[:, columns]))
                    for m in (medians, matched)
                )
                cell = own.sel(layer=layer, family=family)
                np.testing.assert_allclose(cell["concept_dice"], oracle.dice(a, b))
                np.testing.assert_allclose(
                    cell["dice"], oracle.dice({d[0] for d in a}, {d[0] for d in b})
                )
            sums = np.zeros((2, 2, 2))
            for unit, concept, sign in oracle.detectors(oracle.contrast(full, table[:, columns])):
                side = table[:, columns[concept]] == (sign > 0)
                sums[:, concept, int(sign < 0)] += np.nansum(
                    [medians[unit, side], matched[unit, side]], axis=1
                )
            sums[1][sums[1] == 0] = np.nan if not sums[0][sums[1] == 0].any() else 0
            with np.errstate(all="ignore"):
                local, overall = sums[0] / sums[1], sums[0].sum() / np.nansum(sums[1])
            np.testing.assert_allclose(
                own["anps_uncapped"][columns], np.where(np.isinf(local), np.nan, local)
            )
            np.testing.assert_allclose(
                own["anps_global_uncapped"].sel(family=family),
                overall if np.isfinite(overall) else np.nan,
            )


@pytest.mark.parametrize(
    "options", [{}, {"method": "auroc"}, {"method": "pearson", "scale": "quantile"}, {"fdr": 0.2}]
)
def test_groups_at_once_equal_groups_one_by_one_and_the_reference_equals_itself(simulated, options):
    acts = simulated.acts
    found = ncd.dissect(acts, simulated.concepts, **options)
    itself = ncd.compare(found, acts)
    assert (itself["concept_dice"] == 1).all()
    np.testing.assert_allclose(itself["anps_global_uncapped"], 1)
    alone = ncd.compare(found, acts.select(acts.samples["group"] == 2)).isel(group=0, drop=True)
    xr.testing.assert_allclose(ncd.compare(found, acts, by="group").sel(group=2, drop=True), alone)


def test_many_groups_take_one_pass(found, simulated, monkeypatch):
    read, bands = [], ArraySource.bands
    monkeypatch.setattr(
        ArraySource, "bands", lambda s, a, b, r: read.append((b - a) * len(r)) or bands(s, a, b, r)
    )
    assert ncd.compare(found, simulated.acts, by="item").sizes["group"] == 2000
    assert sum(read) == 2000 * 128


def test_the_healthy_band_tells_a_damaged_group_from_a_small_one():
    simulation = ncd.testing.simulate(samples=24_000, units=150, class_effect=1.5, strength=2)
    values, labels = simulation.acts["layer0"].values.copy(), simulation.acts.samples["label"]
    groups = np.repeat(
        ["reference", "large", "damaged", *map(str, range(30))], [3000, 15_000, 1500, *[150] * 30]
    )
    values[groups == "damaged"] *= 0.6
    acts = ncd.from_arrays({"layer0": values}, labels, groups={"g": groups})
    reference = acts.select(groups == "reference")
    found = ncd.dissect(reference, simulation.concepts, threshold=0.2)
    result = ncd.compare(
        found, acts.select(groups != "reference"), "g", reference=reference
    ).squeeze()
    for measure in ("dice", "anps_global"):
        below = (result[measure] < result[f"{measure}_healthy_low"]).to_series()
        assert below["damaged"]
        assert not below["large"]
        assert below.drop("damaged").mean() <= 0.1
    assert result["dice_healthy"].sel(group="0") < result["dice_healthy"].sel(group="large")
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.compare(found, acts, reference=acts)


@pytest.mark.parametrize(
    ("kind", "most"), [("near the threshold", 0.05), ("mostly under it, Pearson", 0.2)]
)
def test_healthy_groups_stay_in_the_band_as_the_manual_says(kind, most):
    below = calibration.healthy_runs(calibration.DETECTORS[kind], size=600, runs=4, draws=40)
    assert below["dice"] <= most
    assert max(below["anps"], below["anps_global"]) <= 0.05


def test_spearman_on_few_groups_is_exact():
    row = ncd.correlate(
        {"a": 0.1, "b": 0.2, "c": 0.5, "d": 0.9}, dict(zip("abcd", range(4), strict=True))
    ).iloc[0]
    assert (row["spearman"], row["spearman_p"]) == pytest.approx((1, 2 / 24))
    assert np.isnan(row["spearman_low"])


def test_mismatched_activations_are_refused_or_pointed_out(found, simulated):
    acts, labels = simulated.acts, simulated.acts.samples["label"]
    values = acts["layer0"].values
    for layers, names, message in (
        ({"layer0": values}, labels, "lack the dissected layers 'layer1'"),
        ({"layer0": values, "layer1": values[:, 1:]}, labels, "63 units"),
        ({"layer0": values, "layer1": values}, acts.codes, "share no class"),
        ({"layer0": values, "layer1": values}, labels.replace("class1", "Class1"), "letter case"),
    ):
        with pytest.raises(ncd.NcdError, match=message):
            ncd.compare(found, ncd.from_arrays(layers, names))
    with pytest.raises(ncd.NcdError, match=r"no group 'grup'\. Did you mean 'group'"):
        ncd.compare(found, acts, by="grup")
    with pytest.warns(ncd.NcdWarning, match="'new'"):
        assert ncd.compare(found, acts.relabel({"class3": "new"}))["dice"].min() == 1
    made = {"views": dict.fromkeys(acts.layers, "mean")}
    with pytest.warns(ncd.NcdWarning, match="other weights"):
        ncd.compare(
            replace(found, provenance=made | {"weights": "a"}),
            replace(acts, provenance=made | {"weights": "b"}),
        )


def test_correlations_equal_scipy_and_match_groups_by_name():
    random = np.random.default_rng(0)
    measure = xr.DataArray(
        random.random((12, 2)), {"group": range(12), "layer": ["a", "b"]}, name="dice"
    )
    rating = measure.values[:, 1] + random.random(12)
    ratings = pd.DataFrame({"severity": rating}, index=map(str, range(12))).iloc[:0:-1]
    with pytest.warns(ncd.NcdWarning, match="no rating: '0'"):
        row = ncd.correlate(measure, ratings).set_index("layer").loc["b"]
    pearson = stats.pearsonr(measure.values[1:, 1], rating[1:])
    expected = [11, pearson.statistic, *pearson.confidence_interval(), pearson.pvalue]
    assert row[
        ["n", "pearson", "pearson_low", "pearson_high", "pearson_p"]
    ].tolist() == pytest.approx(expected)
    assert row["spearman"] == pytest.approx(
        stats.spearmanr(measure.values[1:, 1], rating[1:]).statistic
    )
    assert row["spearman_low"] < row["spearman"] < row["spearman_high"]
    with pytest.raises(ncd.NcdError, match="several rows"):
        ncd.correlate(measure, pd.concat([ratings, ratings]))
