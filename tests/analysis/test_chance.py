import itertools
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ncd
from ncd.stats.significance import adjusted_p_values, holm
from tests import oracle


@pytest.fixture(scope="module")
def six_classes():
    """A case small enough to try all 720 orders of its table's rows by brute force."""
    random = np.random.default_rng(3)
    table = np.array([[1, 1], [1, 0], [1, np.nan], [0, 1], [0, 0], [0, 0]])
    labels = np.arange(120) % 6
    means = random.normal(size=(6, 50))
    means[:3, :15] += 5
    values = np.maximum(means[labels] + random.normal(size=(120, 50)), 0)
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
    total, row = counts.sum(axis=1), found.summary().iloc[0]
    assert row[["detectors", "chance", "null"]].tolist() == [
        total[0],
        pytest.approx(total.mean()),
        "classes",
    ]
    per_concept = found.summary("concept")
    assert per_concept["detectors"].tolist() == counts[0].tolist()
    np.testing.assert_allclose(per_concept["chance"], counts.mean(axis=0))
    best = np.abs(scores[0]).argmax(axis=0)
    assert per_concept["best_unit"].tolist() == best.tolist()
    np.testing.assert_allclose(per_concept["best_score"], scores[0][best, [0, 1]])

    sampled = ncd.dissect(acts, concepts, permutations=300)
    assert not sampled.evidence["exact"].item()
    assert sampled.summary()["chance"].item() == pytest.approx(total.mean(), rel=0.15)


def test_the_threshold_curve_equals_brute_force(six_classes):
    acts, concepts, scores = six_classes
    counts = (np.abs(scores).max(axis=2)[..., None] > [0.1, 0.2, 0.4]).sum(axis=1)
    curve = ncd.dissect(acts, concepts).threshold_curve([0.1, 0.2, 0.4]).squeeze()
    np.testing.assert_array_equal(curve["detectors"], counts[0])
    np.testing.assert_allclose(curve["chance"], counts.mean(axis=0))
    excess = (np.abs(scores).max(axis=2)[..., None] - [0.1, 0.2, 0.4]).clip(0) ** 2
    expected = (excess.sum(axis=1) >= excess[0].sum(axis=0) - 1e-12).mean(axis=0)
    np.testing.assert_allclose(curve["p_value"], expected, atol=0.003)


def test_fdr_takes_the_lowest_threshold_that_reaches_the_rate(six_classes):
    acts, concepts, scores = six_classes
    tops, grid = np.abs(scores).max(axis=2), np.arange(0, 0.9, 1e-4)
    real = (tops[0, :, None] > grid).sum(axis=0)
    quiet = (tops >= tops[0] - 1e-9).mean(axis=0) > 0.2
    # Each distinct table comes twice among the 720 orders.
    drawn = np.sort(tops[:, quiet], axis=None)
    others = drawn.size - np.searchsorted(drawn, grid, "right")
    others = (others - 2 * (tops[0, quiet, None] > grid).sum(axis=0)) / quiet.mean()
    rates = np.where(real > 0, (2 * real + others) / 720 / real.clip(1), np.inf)
    row = ncd.dissect(acts, concepts, fdr=0.2).summary().iloc[0]
    assert row["threshold"] == pytest.approx(grid[np.argmax(rates <= 0.2)], abs=1.1e-3)
    assert row["detectors"] == real[np.argmax(rates <= 0.2)]

    missed = ncd.dissect(acts, concepts, fdr=0.002)
    assert missed.detectors.empty
    assert missed.summary()["best_fdr"].item() >= 1 / 360
    assert "No threshold reaches FDR 0.002" in repr(missed)


def test_a_table_too_small_for_significance_is_tested_on_units_or_pointed_out():
    acts = ncd.from_arrays({"x": np.eye(10).repeat(5, 0)}, np.arange(10).repeat(5))
    one_hot = ncd.Concepts(range(10), "abcdefghij", np.eye(10))
    forced = ncd.dissect(acts, one_hot, null="classes")
    assert forced.evidence["smallest_p"].item() == 1
    assert "too small for significance" in " ".join(forced.notes)
    assert ncd.dissect(acts, one_hot).summary()[["null", "p_value"]].values.tolist() == [
        ["item", 0.001]
    ]
    three = ncd.dissect(acts, ncd.Concepts.from_sets({"t": [0, 1, 2]}, range(10)))
    assert three.evidence["smallest_p"].item() == 1 / 120
    assert three.notes == ["The test held nothing fixed, and counted 10 classes as independent."]


def test_the_seed_sets_the_draws_and_is_recorded(simulated):
    runs = [ncd.dissect(simulated.acts, simulated.concepts, seed=seed) for seed in (1, 1, 2)]
    assert runs[0].evidence.equals(runs[1].evidence)
    assert not runs[0].evidence.equals(runs[2].evidence)
    assert runs[2].settings["seed"] == 2


def test_fdr_and_its_p_value_do_not_depend_on_the_size_of_the_scores():
    simulation = ncd.testing.simulate()
    values = simulation.acts["layer0"].values.copy()
    values[0] = 1e4
    found = ncd.dissect(
        ncd.from_arrays({"layer0": values}, simulation.acts.samples["label"]),
        simulation.concepts,
        fdr=0.05,
        scale="max",
    )
    assert ncd.dice(found.detectors, simulation.planted) == 1
    assert found.summary()["p_value"].item() < 0.05


def test_few_permutations_are_not_blamed_on_the_table(simulated):
    notes = ncd.dissect(simulated.acts, simulated.concepts, permutations=9).notes
    assert notes[1:] == [
        "9 permutations are too few for significance. Pass permutations=19 or more."
    ]


@pytest.mark.parametrize("options", [{}, {"fdr": 0.05}, {"method": "auroc"}], ids=str)
def test_p_does_not_rise_with_the_strength_of_the_detectors(options):
    labels, noise = np.arange(1000) % 10, np.random.default_rng(0).normal(size=(1000, 128))
    table = ncd.Concepts.from_sets({"c": [1, 4, 7]}, range(10))
    for strength in (2, 8, 50):
        values = noise + strength * np.outer(np.isin(labels, [1, 4, 7]), np.arange(128) < 40)
        found = ncd.dissect(ncd.from_arrays({"x": values.clip(0)}, labels), table, **options)
        assert found.summary()["p_value"].item() == 1 / 120


@pytest.mark.parametrize("strong", [2, 30])
def test_strong_detectors_do_not_hide_weak_ones(strong):
    labels = np.arange(2400) % 12
    table = ncd.Concepts.from_sets({"a": range(6), "b": [0, 1, 2, 6, 7, 8]}, range(12))
    values = np.random.default_rng(0).normal(size=(2400, 300))
    values[:, :60] += strong * table.matrix[labels, :1]
    values[:, 60:66] += 0.7 * table.matrix[labels, 1:]
    acts = ncd.from_arrays({"x": values}, labels)
    assert (ncd.dissect(acts, table).summary("concept")["p_adjusted"] < 0.02).tolist() == [True] * 2
    listed = set(ncd.dissect(acts, table, fdr=0.05).detectors["unit"])
    assert listed >= set(range(66))
    assert len(listed) <= 74


def test_families_too_many_for_their_classes_are_tested_on_units():
    labels = np.arange(400) % 8
    table = ncd.Concepts.from_sets({"f:a": range(4), "g:b": [0, 1, 4, 5]}, range(8))
    values = np.random.default_rng(0).normal(size=(400, 2)) + 5 * table.matrix[labels]
    rows = ncd.dissect(ncd.from_arrays({"x": values}, labels), table).summary()
    assert rows["null"].tolist() == ["item"] * 2
    assert (rows["p_adjusted"] < 0.01).all()


def test_one_rare_class_does_not_cut_the_test_down_and_a_cut_is_named():
    def found(sizes):
        labels = np.arange(8).repeat(sizes)
        acts = ncd.from_arrays({"x": np.eye(8)[labels]}, labels)
        return ncd.dissect(acts, ncd.Concepts.from_sets({"c": [0, 2, 4, 6]}, range(8)))

    assert found([5] + [500] * 7).evidence["test_samples"].item() == 3500
    assert "few of the samples (40 of 2,020" in " ".join(found([5] * 4 + [500] * 4).notes)


def test_a_concept_that_cannot_be_significant_alone_is_named():
    labels = np.arange(100) % 10
    table = ncd.Concepts.from_sets({"zero": [0], "odd": range(1, 10, 2)}, range(10))
    found = ncd.dissect(ncd.from_arrays({"x": np.eye(10)[labels]}, labels), table)
    assert found.evidence["concept_smallest_p"].sel(concept="zero") == pytest.approx(0.1, abs=0.03)
    assert "significant alone: 'zero'" in " ".join(found.notes)


def test_dealt_labels_equal_every_split_of_the_speakers():
    random, speaker = np.random.default_rng(1), np.arange(8).repeat(12)
    values = (random.normal(size=(8, 60))[speaker] + random.normal(size=(96, 60))).clip(0)
    acts = ncd.from_arrays({"x": values}, speaker % 2, groups={"speaker": speaker})
    table, scaled = ncd.Concepts.from_sets({"c": [1]}, [0, 1]), oracle.normalise(values)

    def scores(patients):
        labels = np.isin(speaker, patients).astype(int)
        return oracle.contrast(oracle.medians(scaled, labels, 2), table.matrix)

    every = [scores(each) for each in itertools.combinations(range(8), 4)]
    row = ncd.dissect(acts, table).summary().iloc[0]
    assert row["null"] == "speaker"
    # The test of the best neurons, on the speakers' means and by Student's t.
    means = values.reshape(8, 12, 60).mean(axis=1)

    def excess(patients):
        ill = np.isin(range(8), patients)
        z = stats.norm.isf(stats.ttest_ind(means[ill], means[~ill]).pvalue / 2)
        return ((z - stats.norm.isf(1 / 60)).clip(0) ** 2).sum()

    splits = np.array([excess(each) for each in itertools.combinations(range(8), 4)])
    assert row["p_value"] == pytest.approx((splits >= excess([1, 3, 5, 7]) - 1e-9).mean(), abs=0.1)
    assert row["chance"] == pytest.approx(
        np.mean([len(oracle.detectors(s)) for s in every]), rel=0.1
    )


@pytest.mark.parametrize(("layers", "families"), [(150, 1), (3, 40)])
def test_the_corrected_p_reaches_the_level_however_many_rows_there_are(layers, families):
    random, labels = np.random.default_rng(0), np.arange(300) % 30
    table = np.column_stack([random.permutation(30) < 15 for _ in range(families)])
    values = random.normal(size=(30, 8 * layers))[labels] + random.normal(size=(300, 8 * layers))
    values[:, :6] += 5 * table[labels, :1]
    acts = ncd.from_arrays(dict(enumerate(np.split(values, layers, axis=1))), labels)
    names = [f"f{index:02}:c" for index in range(families)]
    found = ncd.dissect(acts, ncd.Concepts(range(30), names, table), permutations=199)
    for by in ("family", "concept"):
        rows = found.summary(by)
        assert np.flatnonzero(rows["p_adjusted"] <= 0.05).tolist() == [0]
        assert (rows["p_adjusted"] >= rows["p_value"]).all()


def test_the_step_down_equals_its_definition():
    sizes = np.random.default_rng(0).gamma(np.arange(1, 8), size=(200, 7))
    sizes[0] *= 1.8
    strength = sizes / np.quantile(sizes * (sizes < 0.999 * sizes.max(axis=0)), 0.99, axis=0)
    expected, so_far = np.zeros(7), 0
    for row in np.argsort(-strength[0]):
        best = np.where(strength[0] <= strength[0, row], strength, -np.inf)
        beaten = [(part.max(axis=1) >= strength[0, row]).mean() for part in np.split(best, [3], 1)]
        expected[row] = so_far = max(so_far, 1 - np.prod(1 - np.array(beaten)))
    found = adjusted_p_values([sizes[:, :3] ** 2, sizes[:, 3:] ** 2])
    np.testing.assert_allclose(np.concatenate(found), expected)


def test_rows_in_which_nearly_nothing_happens_do_not_hide_a_large_damage():
    damages = np.random.default_rng(0).uniform(0, 1e-5, (40, 7))
    damages[:, 0] = [0.4, *np.linspace(0.05, 0.2, 39)]
    damages[range(1, 7), range(1, 7)] = 1e-3
    assert adjusted_p_values([damages], same_unit=True)[0][0] == 1 / 40


def test_holm_on_a_worked_example():
    adjusted = holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(adjusted, [0.04, 0.09, np.nan, 0.09, 0.025, 0.9])
    np.testing.assert_allclose(
        holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06]
    )


def test_a_concept_hidden_by_its_twin_is_not_called_insignificant(simulated):
    table = simulated.concepts.to_frame().assign(twin=lambda frame: 1 - frame["concept0"])
    found = ncd.dissect(simulated.acts, ncd.Concepts(table.index, table.columns, table))
    rows = found.summary("concept").set_index(["concept", "layer"])
    assert rows.loc["twin", "p_value"].isna().all()
    assert rows.loc["twin", "best_score"].equals(-rows.loc["concept0", "best_score"])


@pytest.mark.parametrize("classes", [2, 12])
def test_the_evidence_does_not_depend_on_the_budget(classes):
    random = np.random.default_rng(0)
    labels = random.choice(classes, 3000, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    acts = ncd.from_arrays(
        {"x": random.normal(size=(classes, 150))[labels] / 4 + random.normal(size=(3000, 150))},
        labels,
    )
    table = ncd.Concepts.from_sets({"c": range(0, classes, 2)}, range(classes))
    roomy = ncd.dissect(acts, table, fdr=0.2, permutations=49)
    with ncd.memory_budget("8MB"):
        tight = ncd.dissect(acts, table, fdr=0.2, permutations=49)
    xr.testing.assert_allclose(roomy.evidence.drop_vars("null"), tight.evidence.drop_vars("null"))


def test_an_interrupt_does_not_wait_for_the_remaining_tables(simulated, monkeypatch):
    calls, started, interrupted = [], threading.Event(), threading.Event()

    def slow(profile, present, absent):
        if threading.current_thread() is not threading.main_thread():
            calls.append(started.set())
            interrupted.wait(10)
            time.sleep(0.01)
        return profile["medians"] @ (present - absent)

    def interrupt(job):
        if job.done() or not started.wait(0.5):
            return result(job)
        interrupted.set()
        raise KeyboardInterrupt

    slow.reducers, result = ("median",), Future.result
    monkeypatch.setattr(Future, "result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ncd.dissect(simulated.acts, simulated.concepts, method=slow, permutations=99_999)
    assert len(calls) < 20  # of about 200
