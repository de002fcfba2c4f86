import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.store.sources import ArraySource
from tests import oracle
from tests.analysis.levels import constant_classes


def test_anps_and_dice_worked_on_paper():
    # Units 0 and 1 detect the presence of t (classes a, b), and unit 2 its absence (c, d).
    reference = constant_classes([[4, 2, 0, 0], [10, 10, 0, 0], [0, 0, 2, 1]], "abcd")
    found = ncd.dissect(reference, ncd.Concepts.from_sets({"t": ["a", "b"]}, list("abcd")))
    # The group lacks b. On a: (2/4 + 1/10) / (1 + 1) = 0.3. On c, d: (3/2 + 3/2) / (1 + 1/2) = 2.
    result = ncd.compare(
        found, constant_classes([[2, 0, 0], [1, 0, 0], [0, 3, 3]], "acd")
    ).squeeze()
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
        assert ncd.compare(found, acts.relabel({"class3": "new"}))["dice"].min(skipna=False) == 1


@pytest.mark.parametrize("method", [None, "median_contrast", "auroc"])
@pytest.mark.parametrize(("effect", "offset"), [(8, 0), (-8, 0), (8, -20), (8, -3)])
def test_anps_of_signed_units_is_the_share_of_their_contrast(method, effect, offset):
    random, labels = np.random.default_rng(0), np.arange(4800) % 12

    def units(share):
        return random.normal(size=(4800, 16)) + offset + share * effect * (labels < 4)[:, None]

    concepts = ncd.Concepts.from_sets({"c": range(4)}, range(12))
    found = ncd.dissect(ncd.from_arrays({"x": units(1)}, labels), concepts, method=method)
    groups = np.vstack([units(1), units(0.5), units(0), 0 * units(0), units(-1)])
    acts = ncd.from_arrays(
        {"x": groups}, np.tile(labels, 5), groups={"g": np.arange(5).repeat(4800)}
    )
    result = ncd.compare(found, acts, "g")
    np.testing.assert_allclose(result["anps_global_uncapped"][:, 0], [1, 0.5, 0, 0, -1], atol=0.01)
    assert result["anps_global"][-1] == 0


def test_anps_sees_units_that_fire_too_seldom_for_a_median():
    random, labels = np.random.default_rng(0), np.arange(6000) % 12
    values = (random.random((6000, 8)) < 0.3) * (labels < 6)[:, None] * 1.0
    concepts = ncd.Concepts.from_sets({"c": range(6)}, range(12))
    found = ncd.dissect(ncd.from_arrays({"x": values}, labels), concepts, method="pearson")
    halved = ncd.compare(found, ncd.from_arrays({"x": values / 2}, labels))
    assert halved["anps_global"].item() == pytest.approx(0.5)
