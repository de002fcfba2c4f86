import itertools

import numpy as np
import pytest

import ncd
from benchmarks import calibration
from tests import oracle


@pytest.fixture(scope="module")
def six_classes():
    """A case small enough to try all 720 orders of its table's rows by brute force."""
    random = np.random.default_rng(3)
    table = np.array([[1, 1], [1, 0], [1, np.nan], [0, 1], [0, 0], [0, 0]])
    labels = np.arange(120) % 6
    means = random.normal(size=(6, 50))
    means[:3, :15] += 5
    values = means[labels] + random.normal(size=(120, 50))
    medians = oracle.medians(oracle.normalise(values), labels, 6)
    scores = [oracle.contrast(medians, table[list(o)]) for o in itertools.permutations(range(6))]
    return ncd.from_arrays({"x": values}, labels), ncd.Concepts(range(6), "ab", table), scores


def test_exact_chance_equals_brute_force(six_classes):
    acts, concepts, scores = six_classes
    sets = [oracle.detectors(each) for each in scores]
    counts = np.array([[sum(c == concept for _, c, _ in s) for concept in (0, 1)] for s in sets])
    found = ncd.dissect(acts, concepts)
    assert found.evidence["exact"].item()
    assert found.evidence["tables"].item() == 360
    total = counts.sum(axis=1)
    assert found.summary().values.tolist() == [
        [
            "x",
            "all",
            total[0],
            pytest.approx(total.mean()),
            pytest.approx((total >= total[0]).mean()),
        ]
    ]
    per_concept = found.summary("concept")
    assert per_concept["detectors"].tolist() == counts[0].tolist()
    np.testing.assert_allclose(per_concept["chance"], counts.mean(axis=0))
    np.testing.assert_allclose(per_concept["p_value"], (counts >= counts[0]).mean(axis=0))

    sampled = ncd.dissect(acts, concepts, permutations=300)
    assert not sampled.evidence["exact"].item()
    assert sampled.summary()["chance"].item() == pytest.approx(total.mean(), rel=0.15)


def test_the_threshold_curve_equals_brute_force(six_classes):
    acts, concepts, scores = six_classes
    counts = (np.abs(scores).max(axis=2)[..., None] > [0.1, 0.2, 0.4]).sum(axis=1)
    curve = ncd.dissect(acts, concepts).threshold_curve([0.1, 0.2, 0.4]).squeeze()
    np.testing.assert_array_equal(curve["detectors"], counts[0])
    np.testing.assert_allclose(curve["chance"], counts.mean(axis=0))


def test_fdr_takes_the_lowest_threshold_that_reaches_the_rate(six_classes):
    acts, concepts, scores = six_classes
    tops, grid = np.abs(scores).max(axis=2), np.arange(0, 0.6, 1e-4)
    real = (tops[0, :, None] > grid).sum(axis=0)
    rates = (
        (tops.size - np.searchsorted(np.sort(tops.ravel()), grid, "right")) / 720 / real.clip(1e-9)
    )
    rates[real == 0] = np.inf
    row = ncd.dissect(acts, concepts, fdr=0.2).summary().iloc[0]
    assert row["threshold"] == pytest.approx(grid[np.argmax(rates <= 0.2)], abs=1.1e-3)
    assert row["detectors"] == real[np.argmax(rates <= 0.2)]
    assert row["chance"] <= 0.2 * row["detectors"]

    missed = ncd.dissect(acts, concepts, fdr=0.002)
    assert missed.detectors.empty
    assert missed.summary()["best_fdr"].item() == pytest.approx(rates.min(), rel=0.2)
    assert "No threshold reaches FDR 0.002" in repr(missed)


def test_a_table_too_small_for_significance_is_pointed_out():
    acts = ncd.from_arrays({"x": np.ones((50, 1))}, np.arange(50) % 10)
    one_hot = ncd.Concepts(range(10), "abcdefghij", np.eye(10))
    assert ncd.dissect(acts, one_hot).evidence["smallest_p"].item() == 1
    assert "too small for significance" in repr(ncd.dissect(acts, one_hot))
    three = ncd.dissect(acts, ncd.Concepts.from_sets({"t": [0, 1, 2]}, range(10)))
    assert three.evidence["smallest_p"].item() == 1 / 120
    assert "too small" not in repr(three)


def test_the_seed_sets_the_draws_and_is_recorded(simulated):
    runs = [ncd.dissect(simulated.acts, simulated.concepts, seed=seed) for seed in (1, 1, 2)]
    assert runs[0].evidence.equals(runs[1].evidence)
    assert not runs[0].evidence.equals(runs[2].evidence)
    assert runs[2].settings["seed"] == 2


def test_p_values_are_calibrated_where_the_fixed_threshold_finds_detectors_in_noise():
    result = calibration.null_runs(calibration.SCENARIOS["all three"], runs=120, permutations=99)
    assert result["detectors"] > 1
    assert result["p <= 0.05"] <= 0.1


def test_fdr_is_kept_and_planted_detectors_are_found():
    result = calibration.planted_runs(
        calibration.SCENARIOS["all three"] | {"strength": 8}, runs=20, permutations=199
    )
    assert result["false-discovery rate"] <= 0.08
    assert result["recall"] > 0.8


def test_fdr_and_its_p_value_do_not_depend_on_the_size_of_the_scores():
    simulation = ncd.testing.simulate()
    values = simulation.acts["layer0"].values.copy()
    values[0] = 1e4
    found = ncd.dissect(
        ncd.from_arrays({"layer0": values}, simulation.acts.samples["label"]),
        simulation.concepts,
        fdr=0.05,
    )
    assert ncd.dice(found.detectors, simulation.planted) == 1
    assert found.summary()["p_value"].item() < 0.05


def test_few_permutations_are_not_blamed_on_the_table(simulated):
    notes = ncd.dissect(simulated.acts, simulated.concepts, permutations=9).notes
    assert notes == ["9 permutations are too few for significance."]
