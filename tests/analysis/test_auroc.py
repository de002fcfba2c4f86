"""Calls that share a sort under AUROC give the results of a score that has no shortcut."""

import pickle
from concurrent.futures import Executor, Future

import numpy as np
import pytest

import ncd
from ncd.stats.scores import Auroc
from tests.helpers import allocating_under, assert_identical

NAN = np.nan


class Plain(Auroc):
    """It has no shortcuts, so each resample is sorted and scored on its own."""

    def __call__(self, *given):
        return super().__call__(*given)


class Pickling(Executor):
    def submit(self, *call):
        function, *given = pickle.loads(pickle.dumps(call))
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(function(*given))))
        return future


def speakers(samples=2400, units=70):
    random = np.random.default_rng(0)
    labels = random.choice(6, samples, p=[0.3, 0.3, 0.15, 0.1, 0.13, 0.02])
    values = random.normal(size=(samples, units)) + 0.6 * random.normal(size=(6, units))[labels]
    values[:, ::2], values[:, 3], values[:, ::5] = values[:, ::2].clip(0), 0, values[:, ::5].round()
    layers = {"a": values[:, :-4].astype(np.float32), "b": values[:, -4:]}
    acts = ncd.from_arrays(layers, labels, groups={"speaker": np.arange(samples) * 40 // samples})
    table = [[1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 1], [0, 1, 1, NAN, 0, 0], [NAN, NAN, 1, 0, 0, 1]]
    return acts, ncd.Concepts(range(6), ["f:t", "f:u", "f:v", "g:w"], np.array(table).T)


CALLS = {
    "stability": lambda *given, **how: ncd.stability(*given, "speaker", resamples=30, **how),
    "control": lambda *given, **how: ncd.shuffled_control(*given, repeats=20, **how),
    "a speaker each": lambda found, acts, **how: ncd.compare(
        found, acts, "speaker", reference=acts, draws=40, **how
    ),
    "items": lambda found, acts, **how: ncd.compare(
        found, acts, "speaker", reference=acts, stand_ins="item", draws=40, **how
    ),
    "one group": lambda found, acts, **how: ncd.compare(
        found, acts.relabel(drop=[4]), reference=acts, draws=40, **how
    ),
}


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_without_shortcuts_in_any_budget_and_executor(name):
    acts, concepts = speakers()
    settings = {"permutations": 0, "threshold": 0.1 if name == "control" else 0.25}
    quick, plain = (ncd.dissect(acts, concepts, method=m, **settings) for m in (Auroc, Plain))
    found, expected = CALLS[name](quick, acts), CALLS[name](plain, acts)
    numbers = [key for key in expected if expected[key].dtype.kind in "if"]
    (main,) = {"stability", "control", "dice_healthy"} & set(numbers)
    assert (expected[main] % 1 > 0).any()
    for key in numbers:
        np.testing.assert_allclose(found[key], expected[key], atol=1e-9, err_msg=key)
    with ncd.memory_budget("16MB"), allocating_under(16e6):
        tight = CALLS[name](quick, acts)
    for other in (tight, CALLS[name](quick, acts, executor=Pickling())):
        for key in numbers:
            np.testing.assert_allclose(other[key], found[key], atol=1e-9, err_msg=key)


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
@pytest.mark.parametrize("settings", [{"method": "auroc"}, {"scale": "quantile"}])
def test_sorting_many_rows_fits_a_small_budget(settings):
    acts, concepts = speakers(12_000, 20)
    found = ncd.dissect(acts, concepts, threshold=0.02, permutations=0, **settings)
    for name in ("stability", "a speaker each"):
        CALLS[name](found, acts)  # which compiles
        with ncd.memory_budget("10MB"), allocating_under(10e6):
            CALLS[name](found, acts)


def test_the_pairs_of_many_groups_fit_the_budget():
    rows = np.arange(3600)
    values = np.random.default_rng(0).normal(size=(3600, 64))
    acts = ncd.from_arrays({"a": values}, rows % 60, groups={"g": rows // 60})
    concepts = ncd.Concepts.from_sets({"t": range(30)}, range(60))
    found = ncd.dissect(acts, concepts, method="auroc", permutations=0, min_count=1)
    ncd.compare(found, acts.select(rows < 120), "g")
    with ncd.memory_budget("64MB"), allocating_under(64e6):
        ncd.compare(found, acts, "g")


@pytest.mark.parametrize("budget", ["12MB", "1GB"])
@pytest.mark.parametrize("equal", [False, True])
def test_many_classes_get_the_same_evidence_without_their_pairs(budget, equal):
    random = np.random.default_rng(0)
    labels = np.arange(1500) % 100 if equal else random.integers(100, size=1500)
    values = random.normal(size=(1500, 80)) + random.normal(size=(100, 80))[labels]
    values[:, ::2], values[:, 3] = values[:, ::2].clip(0), 0
    table = np.where(np.arange(100)[:, None] < 9, NAN, random.random((100, 3)) < [0.5, 0.2, 0.05])
    given = ncd.from_arrays({"a": values}, labels), ncd.Concepts(range(100), list("abc"), table)
    settings = {"threshold": 0.1003, "permutations": 99, "min_count": 10, "histograms": False}
    with ncd.memory_budget(budget):
        quick = ncd.dissect(*given, method=Auroc, **settings)
    plain = ncd.dissect(*given, method=Plain, **settings)
    assert ("dominance" in quick.profile) == (budget == "1GB")
    assert plain.summary()["chance"].sum() > 0
    np.testing.assert_allclose(quick.scores, plain.scores, atol=1e-13)
    assert_identical(quick.summary("concept").round(9), plain.summary("concept").round(9))


@pytest.mark.parametrize("fdr", [None, 0.1])
def test_permuted_labels_give_the_same_evidence(fdr):
    settings = {"null": "units", "by": "item", "permutations": 299, "fdr": fdr}
    settings |= {} if fdr else {"threshold": 0.08}
    quick, plain = (ncd.dissect(*speakers(600, 12), method=m, **settings) for m in (Auroc, Plain))
    assert plain.summary()["chance"].sum() > 0
    assert_identical(quick.summary("concept").round(9), plain.summary("concept").round(9))
