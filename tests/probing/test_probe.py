"""`probe`, against scikit-learn and on data that invite it to flatter."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ncd
from benchmarks import probing
from benchmarks.calibration.probes import SCENARIOS, run, world
from ncd.analysis.grouping import Asked
from ncd.analysis.inputs import read_concepts
from ncd.probing import layer
from ncd.probing.folds import CrossValidation
from ncd.probing.scoring import ProbeScorer
from tests.helpers import allocating_under


def tokens(samples=500, units=12, seed=0):
    random = np.random.default_rng(seed)
    values = random.normal(size=(samples, units)) @ random.normal(size=(units, units))
    real = values[:, :3].sum(axis=1) + 5 * random.normal(size=samples)
    groups = {"flag": real > 2, "real": real, "site": random.integers(3, size=samples)}
    return values + groups["site"][:, None], groups


def probed(values, groups, concepts=("flag",), **options):
    """The concepts follow from each other, so only the site is left as a group."""
    options = {"exempt": [name for name in groups if name != "site"]} | options
    return ncd.probe(ncd.from_arrays({"a": values}, groups=groups), list(concepts), **options)


def batches(acts, concepts, by=None, within=None):
    asked = Asked.of(by, within, None)
    return list(CrossValidation(acts, read_concepts(concepts, acts), asked, 5, 0).shared_folds())


def ridge(values, target):
    return make_pipeline(StandardScaler(), Ridge(0.3 * len(values))).fit(values, target)


@pytest.fixture
def _one_penalty(monkeypatch):
    monkeypatch.setattr("ncd.probing.ridge.PENALTIES", np.array([0.3]))


@pytest.mark.usefixtures("_one_penalty")
@pytest.mark.parametrize("trait", [False, True])
def test_scores_are_those_of_scikit_learns_ridge_on_the_same_folds(trait):
    name = "Trait of 20 classes, 10 speakers" if trait else "Tokens in 12 unequal documents"
    acts, concepts, options = world(SCENARIOS[name], 0, 0.7)
    (batch,), values = batches(acts, concepts, **options), acts["layer"].values
    truth = concepts.matrix[acts.codes, 0] if trait else acts.column("concept")
    scores, pairs, strata = [], [], batch.folds.strata
    for fold in range(5):
        test = batch.folds.subsets == fold
        train = np.isin(batch.folds.subsets, batch.folds.training(fold))
        for column in (options["by"], *["label"] * trait):
            assert not set(acts.column(column)[test]) & set(acts.column(column)[train])
        # The speaker or document is held fixed as well as held out.
        apart = pd.DataFrame(np.c_[values, truth][train].astype(float))
        apart = (apart - apart.groupby(batch.levels[train]).transform("mean")).to_numpy()
        predicted = ridge(apart[:, :-1], apart[:, -1]).predict(values)
        weights = 1 / np.bincount(acts.codes[test], minlength=20).clip(1)[acts.codes] ** trait
        for own in (strata == each for each in np.unique(strata[test])):
            if 0 < (sides := truth[own]).mean() < 1:
                scores.append(roc_auc_score(sides, predicted[own], sample_weight=weights[own]))
                pairs.append(
                    (weights[own] @ sides) * (weights[own] @ (1 - sides)) / weights[own].sum()
                )
    row = ncd.probe(acts, concepts, **options).summary("layer").iloc[0]
    assert row["score"] == pytest.approx(np.average(scores, weights=pairs), abs=2e-4)
    assert row["held_out"] == ("classes and speaker" if trait else "group")


@pytest.mark.usefixtures("_one_penalty")
@pytest.mark.parametrize("within", [None, "site"])
def test_directions_are_the_ridge_on_all_samples_in_raw_units(within):
    values, groups = tokens()
    values = values * np.geomspace(1e-20, 1e20, 12)
    directions = probed(values, groups, ["flag", "real"], within=within, exempt="site").directions[
        "a"
    ]
    both = pd.DataFrame(values).assign(flag=1.0 * groups["flag"], real=groups["real"])
    both -= both.groupby(groups["site"] * bool(within)).transform("mean")
    apart = both.to_numpy()[:, :12]
    for name in ("flag", "real"):
        expected = ridge(apart, both[name]).predict(apart)
        np.testing.assert_allclose(apart @ directions[name], expected / expected.std(), atol=1e-4)


def test_directions_are_a_basis():
    values, groups = tokens()
    acts = ncd.from_arrays({"a": values}, groups=groups)
    directions = ncd.probe(acts, ["real", "flag"]).directions
    projected = acts.project(directions)
    np.testing.assert_allclose(projected["a"], values @ directions["a"], atol=1e-4)
    assert ncd.probe(projected, ["real"]).best_neurons("a", "real", 1) == [0]


def test_the_widest_probe_is_as_good_as_logistic_regression():
    values, concepts = probing.layer(5000, 96)
    acts = ncd.from_arrays({"a": values[:4000]})
    directions = ncd.probe(acts, ncd.Annotations(concepts[:4000, :4]), sizes=[]).directions["a"]
    gaps = []
    for index, truth in enumerate(concepts.T[:4]):
        peer = (
            LogisticRegression().fit(values[:4000], truth[:4000]).decision_function(values[4000:])
        )
        ours = values[4000:] @ directions[str(index)]
        gaps.append(roc_auc_score(truth[4000:], ours) - roc_auc_score(truth[4000:], peer))
    assert np.mean(gaps) > -0.01


def test_neurons_are_chosen_by_forward_selection(monkeypatch):
    monkeypatch.setattr("ncd.probing.ridge.PENALTIES", np.array([1e-5]))
    values, groups = tokens()
    chosen = []
    for _ in range(4):
        trials = {unit: values[:, [*chosen, unit]] for unit in range(12) if unit not in chosen}
        fits = {
            unit: LinearRegression().fit(own, groups["real"]).score(own, groups["real"])
            for unit, own in trials.items()
        }
        chosen.append(max(fits, key=fits.get))
    probes = probed(values, groups, ["real"])
    assert probes.best_neurons("a", "real", 4) == chosen
    assert probes.summary()["size"].tolist() == [1, 2, 4, 8, 12]
    with pytest.raises(ncd.NcdError, match="Only the best 8"):
        probes.best_neurons("a", "real", 9)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from(["binary", "share", "real"]))
def test_the_scores_are_auroc_and_r(seed, kind):
    random = np.random.default_rng(seed)
    values, predicted = random.permutation(40) / 39, random.integers(-3, 4, 40).astype(float)
    values, weights = values.round() if kind == "binary" else values, np.ones(40)
    scorer = ProbeScorer(values, np.zeros(40, int), weights, [np.arange(40) // 2], kind == "real")
    expected = np.corrcoef(values, predicted)[0, 1]
    if kind != "real":
        shares = np.append(values, 1 - values)
        expected = roc_auc_score(np.arange(80) < 40, np.tile(predicted, 2), sample_weight=shares)
    estimate = scorer(predicted, 1)
    assert estimate.score == pytest.approx(expected)
    assert estimate.low < estimate.score < estimate.high


@pytest.mark.parametrize(
    "name",
    ["Attribute of 30 speakers", "Trait of 20 unequal classes", "Site within a diagnosis"],
)
def test_what_can_only_be_memorised_is_at_chance(name):
    null = pd.DataFrame([run(SCENARIOS[name], seed) for seed in range(12)]).mean()
    assert abs(null["score - chance"]) < 0.1
    assert null["adjusted"] < 20
    assert run(SCENARIOS[name], 0, 3)["adjusted"]


def test_the_unit_is_found_and_within_clears_a_confound():
    acts, concepts, _ = world(SCENARIOS["Site within a diagnosis"], 1, 0)
    probes = ncd.probe(acts, concepts, within="label")
    assert probes.concepts["held_out"].item() == "group"
    assert "counted 40 values of 'group'" in probes.notes[0]
    assert probes.summary()["p_adjusted"].min(skipna=False) > 0.05


def test_a_column_that_follows_from_the_class_is_tested_on_unseen_classes():
    acts, concepts, _ = world(SCENARIOS["Trait of 20 unequal classes"], 0, 0)
    groups = {"concept": concepts.matrix[acts.codes, 0]}
    again = ncd.from_arrays({"layer": acts["layer"].values}, acts.codes, groups=groups)
    expected = ncd.probe(acts, concepts).summary()
    pd.testing.assert_frame_equal(ncd.probe(again, ["concept"]).summary(), expected)


def test_too_few_classes_or_units_are_told():
    made = ncd.testing.simulate(classes=6, samples=120, units=8, planted=0)
    table = ncd.Concepts(made.acts.classes, ["one", "two"], np.arange(6)[:, None] < [1, 2])
    probes = ncd.probe(made.acts, table)
    assert probes.concepts[["held_out", "folds"]].values.tolist() == [["item", 5], ["classes", 2]]
    assert "No class could be held out for 'one'" in repr(probes)
    assert "no probe of 'two' can reach" in repr(probes)
    values, groups = tokens()
    groups["first"] = groups["site"] == 0
    probes = probed(values, groups, ["first", "flag"], by="site")
    assert probes.summary("concept")["score"].isna().tolist() == [True, False]
    assert "cannot tell" in repr(probes)
    assert "here 'site'" in probes.notes[0]
    with pytest.raises(ncd.NcdError, match="No concept can be probed"):
        probed(values, groups, ["first"], by="site")


def test_matched_pairs_stay_together():
    random, pair = np.random.default_rng(0), np.arange(200) // 2
    values = 20 * random.normal(size=(100, 4))[pair] + random.normal(size=(200, 4))
    values[::2, 0] += 4
    probes = probed(values, {"pair": pair, "flag": np.arange(200) % 2 == 0}, within="pair")
    assert probes.concepts["held_out"].item() == "pair"
    assert probes.summary()["low"].min(skipna=False) > 0.85


def test_unknown_samples_are_left_out_and_rare_concepts_reach_every_fold():
    values, groups = tokens()
    groups["real"][::3] = np.nan
    del groups["site"]
    known = {name: each[~np.isnan(groups["real"])] for name, each in groups.items()}
    expected = probed(values[~np.isnan(groups["real"])], known, ["real"]).summary()["score"]
    found = probed(values, groups, ["flag", "real"]).summary().query("concept == 'real'")
    np.testing.assert_allclose(found["score"], expected)
    rare = np.random.default_rng(0).random((500, 9)).argsort(axis=0) < 6
    shared = batches(ncd.from_arrays({"a": values}), ncd.Annotations(rare))
    assert len(shared) < 9 == sum(len(batch.concepts) for batch in shared)
    for batch in shared:
        assert (
            pd.DataFrame(rare[:, batch.concepts]).groupby(batch.folds.subsets).any().all(axis=None)
        )


def test_offsets_dead_units_and_copies_change_nothing():
    values, groups = tokens()
    expected = probed(values, groups).summary("layer")["score"].item()
    probes = probed(np.c_[values + 1e9, np.full(500, 0.1)], groups)
    assert probes.summary("layer")["score"].item() == pytest.approx(expected, abs=1e-3)
    assert probes.directions["a"].iloc[-1].item() == 0
    assert probed(np.ones((500, 3)), groups).summary()["score"].tolist() == [0.5] * 3
    copies = probed(values[:, [0] * 70], groups).summary()["score"]
    np.testing.assert_allclose(copies, copies[0], atol=1e-3)


def test_a_loud_sample_is_left_out():
    values, groups = tokens()
    expected = probed(values, groups).summary("layer")["score"].item()
    values[5] *= 1e6
    probes = probed(values, groups)
    assert probes.summary("layer")["score"].item() == pytest.approx(expected, abs=0.02)
    assert probes.settings["extreme_samples"] == [5]
    assert "extreme for most neurons at once: '5'" in " ".join(probes.notes)


def test_a_loud_sample_is_found_wherever_a_layers_live_neurons_lie():
    values, groups = tokens(units=300)
    values[:, :256] = 0
    values[5] *= 1e6
    assert probed(values, groups, sizes=[]).settings["extreme_samples"] == [5]


def test_wide_layers_are_narrowed_inside_the_folds(monkeypatch):
    monkeypatch.setattr(layer, "MOST_UNITS", 40)
    random = np.random.default_rng(0)
    values = random.normal(size=(200, 1500))
    probes = probed(values, {"flag": random.random(200) < 0.5, "real": values[:, 777]})
    assert probes.summary("layer")["score"].item() < 0.62
    assert "too wide" in " ".join(probes.notes)
    probes = probed(values, {"real": values[:, 777]}, ["real"])
    assert probes.best_neurons("a", "real", 1) == [777]
    assert probes.directions["a"]["real"].abs().idxmax() == 777


def test_neither_the_budget_nor_the_store_changes_a_result(tmp_path):
    values, concepts = probing.layer(12_000, 40)
    table, acts = ncd.Annotations(concepts, on="sample"), ncd.from_arrays({"a": values})
    expected = ncd.probe(acts, table).summary()
    ncd.write_arrays([({"a": values}, np.zeros(len(values), int))], tmp_path / "store")
    stored = ncd.open(tmp_path / "store")
    pd.testing.assert_frame_equal(ncd.probe(stored, table).summary(), expected, check_exact=True)
    with ncd.memory_budget("24MB"), allocating_under(24e6):
        found = ncd.probe(acts, table).summary()
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    with ncd.memory_budget("8MB"), pytest.raises(ncd.LimitError, match="Probing the 40 units"):
        ncd.probe(acts, table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "`folds`"),
        ({"sizes": [0]}, "`sizes`"),
        ({"by": "sight"}, "Did you mean 'site'"),
        ({"within": "sight"}, "Did you mean 'site'"),
        ({"within": "flag"}, "varies within 'flag'"),
        ({"layers": "b"}, "no recorded layer 'b'"),
        ({"layers": []}, "empty"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ncd.NcdError, match=message):
        probed(*tokens(), **options)


def test_a_nan_is_named():
    values, groups = tokens(20, 300)
    values[7, 299] = np.nan
    with pytest.raises(ncd.NcdError, match="at sample 7"):
        probed(values, groups)


def test_saved_probes_come_back(tmp_path):
    probes, path = probed(*tokens(), ["flag", "real"]), tmp_path / "probes.npz"
    probes.save(path)
    probes.save(path, overwrite=True)
    loaded = ncd.Probes.load(path)
    for part in (ncd.Probes.summary, lambda p: p.neurons, lambda p: p.directions["a"]):
        pd.testing.assert_frame_equal(part(loaded), part(probes))
    assert (repr(loaded), loaded.provenance) == (repr(probes), probes.provenance)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ncd.StoreError, match="damaged"):
        ncd.Probes.load(path)
    path.write_text("a thesis")
    with pytest.raises(ncd.StoreError, match="not replaced"):
        probes.save(path, overwrite=True)
