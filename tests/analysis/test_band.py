import numpy as np
import pytest
from scipy import stats

import ncd
from tests import oracle

HALF = ncd.Concepts.from_sets({"c": range(2)}, range(4))


def speakers(count, seed, size=40, **columns):
    random, labels = np.random.default_rng(seed), np.arange(count * size) % 4
    speaker = np.arange(count).repeat(size)
    values = (random.normal(size=(len(labels), 6)) + 6 * (labels < 2)[:, None]).clip(0)
    values *= random.uniform(0.7, 1, count)[speaker, None]
    return ncd.from_arrays({"x": values}, labels, groups={"speaker": speaker, **columns})


@pytest.mark.parametrize("count", [10, 45])
def test_the_band_equals_leaving_each_speaker_out_by_hand(count):
    reference = speakers(count, 0)
    result = ncd.compare(
        ncd.dissect(reference, HALF), speakers(3, 1), "speaker", reference=reference
    )
    values, labels = oracle.normalise(reference["x"].values), reference.codes
    own = reference.column("speaker")[:, None] == np.arange(count)
    anps = np.minimum(
        1,
        [
            oracle.medians(values[rows], labels[rows], 4)[:, :2].sum()
            / oracle.medians(values[~rows], labels[~rows], 4)[:, :2].sum()
            for rows in own.T
        ],
    )
    predicted = anps.mean() - stats.t.ppf(0.975, count - 1) * anps.std(ddof=1) * np.sqrt(
        1 + 1 / count
    )
    np.testing.assert_allclose(result["anps_global_healthy"], np.median(anps))
    np.testing.assert_allclose(result["anps_global_healthy_low"], min(anps.min(), predicted))
    assert (result.attrs["stand_ins"], result.attrs["draws"]) == ("speaker", count)


@pytest.mark.parametrize("by", ["speaker", None])
def test_speakers_stand_in_for_groups_of_another_name(by):
    reference, patients = speakers(45, 0), speakers(3, 1)
    found = ncd.dissect(reference, HALF, by=by)
    groups = {"patient": patients.column("speaker")}
    renamed = ncd.from_arrays({"x": patients["x"].values}, patients.codes, groups=groups)
    first = ncd.compare(found, patients, "speaker", reference=reference)
    second = ncd.compare(found, renamed, "patient", reference=reference)
    np.testing.assert_array_equal(first["anps_healthy_low"], second["anps_healthy_low"])


def test_a_group_of_many_units_gets_a_narrower_band_than_one_of_few():
    reference = speakers(80, 0)
    others = speakers(22, 1, site=np.repeat(["few", "many"], [80, 800]))
    found = ncd.dissect(reference, HALF, by="speaker")
    few, many = ncd.compare(found, others, "site", reference=reference)["anps_global_healthy_low"]
    assert few < many - 0.04


def test_stand_ins_that_lack_a_side_do_not_count():
    whole = speakers(12, 0)
    reference = whole.select((whole.column("speaker") > 2) | (whole.codes < 2))
    with pytest.warns(ncd.NcdWarning, match="fewer than 10 stand-ins"):
        result = ncd.compare(ncd.dissect(reference, HALF), speakers(1, 1), reference=reference)
    assert result["dice_healthy_low"].isnull().all()


def test_few_speakers_are_not_replaced_by_items_without_a_word():
    reference, patient = speakers(9, 0), speakers(1, 1)
    found = ncd.dissect(reference, HALF)
    with pytest.warns(ncd.NcdWarning, match="at least 10 of 'speaker'"):
        ncd.compare(found, patient, reference=reference)
    unnamed = ncd.from_arrays({"x": patient["x"].values}, patient.codes)
    with pytest.warns(ncd.NcdWarning, match="at least 10 of 'speaker'"):
        ncd.compare(found, unnamed, reference=reference, draws=39)


def test_too_few_stand_ins_give_no_band_and_the_reason():
    reference = speakers(9, 0)
    found = ncd.dissect(reference, HALF)
    with pytest.warns(ncd.NcdWarning, match="at least 10 of 'speaker'.*has 9"):
        result = ncd.compare(found, speakers(2, 1), "speaker", reference=reference)
    assert result["dice_healthy_low"].isnull().all()
    assert "has 9" in result.attrs["no_band"]
    finer = ncd.compare(
        found, speakers(2, 1), "speaker", reference=reference, stand_ins="item", draws=5
    )
    assert finer["dice_healthy_low"].notnull().all()
    assert (finer.attrs["no_band"], finer.attrs["draws"]) == ("", 39)


def test_the_band_tells_a_damaged_group_from_a_small_one():
    simulation = ncd.testing.simulate(samples=24_000, units=150, class_effect=1.5, strength=2)
    values, labels = simulation.acts["layer0"].values.copy(), simulation.acts.samples["label"]
    groups = np.repeat(["large", "damaged", *map(str, range(30))], [15_000, 1500, *[150] * 30])
    values[3000:][groups == "damaged"] *= 0.6
    reference = ncd.from_arrays({"layer0": values[:3000]}, labels[:3000])
    acts = ncd.from_arrays({"layer0": values[3000:]}, labels[3000:], groups={"g": groups})
    found = ncd.dissect(reference, simulation.concepts, threshold=0.2)
    result = ncd.compare(found, acts, "g", reference=reference, draws=39).squeeze()
    for measure in ("dice", "anps_global"):
        below = (result[measure] < result[f"{measure}_healthy_low"]).to_series()
        assert below["damaged"]
        assert not below["large"]
        assert below.drop("damaged").mean() <= 0.1
    assert result["dice_healthy"].sel(group="0") < result["dice_healthy"].sel(group="large")
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.compare(found, acts, reference=acts)


def test_a_large_group_has_no_dice_band_where_noise_makes_the_detectors():
    random, labels = np.random.default_rng(0), np.arange(4400) % 4
    values = random.normal(size=(4400, 400)) + 0.38 * (labels < 2)[:, None]
    reference, large = (ncd.from_arrays({"x": values[s]}, labels[s]) for s in np.s_[:400, 400:])
    with pytest.warns(ncd.NcdWarning, match="noise makes many of the detectors"):
        result = ncd.compare(
            ncd.dissect(reference, HALF, permutations=0), large, reference=reference
        )
    assert result["dice"].item() == 0
    assert result["dice_healthy_low"].isnull().all()


@pytest.mark.parametrize("changed", ["first", "middle", "last"])
def test_a_reference_that_differs_in_any_one_layer_is_refused(changed):
    same = speakers(45, 0)
    layers = dict.fromkeys(["first", "middle", "last"], same["x"].values)
    acts = ncd.from_arrays(layers, same.codes)
    other = ncd.from_arrays(layers | {changed: 0.4 * layers[changed]}, same.codes)
    with pytest.raises(ncd.NcdError, match="that were dissected"):
        ncd.compare(ncd.dissect(acts, HALF), acts, reference=other)


def test_a_gap_in_a_group_that_was_not_asked_for_does_not_stop_the_band():
    values, labels = speakers(45, 0)["x"].values, np.arange(1800) % 4
    site = np.array(["north", "south"], object)[np.arange(1800) // 900]
    reference = ncd.from_arrays({"x": values}, labels, groups={"site": site})
    patchy = ncd.from_arrays({"x": values}, labels, groups={"site": ["", *site[1:]]})
    found = ncd.dissect(reference, HALF)
    result = ncd.compare(found, patchy, reference=reference)
    assert np.isfinite(result["anps_global_healthy_low"]).all()
    with pytest.raises(ncd.NcdError, match="`stand_ins` needs it"):
        ncd.compare(found, patchy, reference=reference, stand_ins="site")
