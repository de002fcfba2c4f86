"""Resamples that share a sort get the AUROC that counting every pair gives."""

import pickle
import threading
import time
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.analysis.bundles import Nested, bundles
from ncd.core.threads import thread_pool
from ncd.reduce.ranking import Asides, sorted_units
from ncd.stats.kernels import TIE
from ncd.stats.scores import Auroc
from ncd.stats.standings import RankedParts
from tests.helpers import allocating_under, assert_identical

NAN = np.nan
TABLE = np.array([[1, 0, 1, 0], [0, 0, 1, 1], [1, NAN, 0, NAN], [NAN, 1, 0, 0]]).T
TABLE = np.c_[TABLE, [NAN, 0, NAN, 1], [NAN] * 4]
CASES = st.integers(0, 99), st.integers(1, 90), st.sampled_from("fd")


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


def awkward(random, size, dtype):
    kinds = [-np.pi, -1e-40, -0.0, 0.0, 1e-40, 1, 1 + 1e-12, 3e30]
    normal = random.normal(size=size)
    columns = random.choice(kinds, size), normal, normal.clip(0), normal.round(), 0 * normal + 7
    values = np.column_stack(columns).astype(dtype)
    return values, ncd.Block.of(values, np.arange(size), size)


def dominance(values, labels):
    signs = np.sign(values.T[:, :, None] - values.T[:, None]).astype(float)
    members = labels[:, None] == np.arange(len(TABLE))
    with np.errstate(invalid="ignore"):
        return members.T @ signs @ members / np.outer(*[members.sum(axis=0)] * 2)


@given(*CASES, st.sampled_from([1, 9, 70]), st.booleans())
def test_scores_count_every_pair(seed, size, dtype, parts, is_dealt):
    random = np.random.default_rng(seed)
    (values, block), rows = awkward(random, size, dtype), random.integers(size, size=size)
    labels = random.choice(4, (size, parts if is_dealt else 1), p=[0.5, 0.3, 0.15, 0.05])
    labels = np.broadcast_to(labels, (size, parts)).astype(np.int16, order="C")
    times = np.ones_like(labels) if is_dealt else random.poisson(1, labels.shape).astype("u1")
    counts = np.array([np.bincount(*each, 4) for each in zip(labels.T, times.T, strict=True)])
    counts *= random.random(counts.shape) < 0.9
    own = (None, labels) if is_dealt else (labels[:, 0], times)
    found = RankedParts(TABLE, rows, *own, counts).scores(block)
    for part in range(parts)[-3:]:
        taken = np.arange(size).repeat(times[:, part])
        pairs = dominance(values[rows[taken]], labels[taken, part])
        for scores, trait in zip(found[part], TABLE.T, strict=True):
            present, absent = ((trait == side) & (counts[part] > 0) for side in (1, 0))
            between = pairs[:, present][..., absent]
            expected = between.mean(axis=(1, 2)) if between.size else NAN
            np.testing.assert_allclose(scores, expected, atol=1e-13)


@given(*CASES, st.sampled_from([1, 63, 64, 130]))
def test_rests_count_every_pair(seed, size, dtype, parts):
    random = np.random.default_rng(seed)
    (values, block), labels = awkward(random, size, dtype), random.integers(4, size=size)
    asides = random.random((parts, size)) < random.choice([0, 0.1, 0.5, 1], (parts, 1))
    found = Asides.of(labels.astype(np.int16), 4, asides).dominance(block)
    for own, aside in zip(found, asides, strict=True):
        np.testing.assert_allclose(own, dominance(values[~aside], labels[~aside]), atol=1e-13)


def test_rounding_does_not_build_up_over_a_million_rows():
    labels = np.r_[np.zeros(700_001), np.ones(299_999), np.full(77, 2)].astype(np.int16)
    rows = np.arange(len(labels))
    block = ncd.Block.of(rows[:, None] * [1.0, -1.0], rows, len(rows))
    times, counts = np.ones((len(rows), 1), np.uint8), np.bincount(labels)[None]
    found = RankedParts(np.c_[[0, 1, 1.0]], rows, labels, times, counts).scores(block)
    np.testing.assert_allclose(found.ravel(), [1, -1], rtol=TIE / 2)


@given(st.integers(0, 99), st.sampled_from([1, 5, 300]), st.sampled_from([0, 3, 200]))
def test_bundles_hold_each_subset_once(seed, subsets, most):
    random, draws, expected = np.random.default_rng(seed), [], []
    for _ in range(4):
        counts = (random.random((subsets, 3)) ** random.choice([1, 30]) * (most + 1)).astype(int)
        queues = random.permutation(700)[:600].reshape(3, 200)
        taken = np.arange(200) < counts[..., None]
        draws.append(Nested(queues[taken.any(axis=0)], counts))
        expected += [sorted(queues[own]) for own in taken]
    found = [
        (place, samples[own > 0].tolist())
        for places, samples, times in bundles(draws, 700)
        for place, own in zip(places, times.T, strict=True)
    ]
    assert sorted(found) == list(enumerate(expected))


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


def test_sorting_ends_soon_after_ctrl_c():
    block, interrupted = awkward(np.random.default_rng(0), 9, "f")[1], threading.Event()

    def task():
        interrupted.wait(10)
        return list(sorted_units(block, np.arange(9)))

    with suppress(KeyboardInterrupt), thread_pool(1, "test") as pool:
        running = pool.submit(task)
        while not running.running():
            time.sleep(0.001)
        raise KeyboardInterrupt
    interrupted.set()
    assert isinstance(running.exception(), CancelledError)
    assert task()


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
def test_dealt_labels_give_the_same_evidence(fdr):
    settings = {"null": "units", "by": "item", "permutations": 299, "fdr": fdr}
    settings |= {} if fdr else {"threshold": 0.08}
    quick, plain = (ncd.dissect(*speakers(600, 12), method=m, **settings) for m in (Auroc, Plain))
    assert plain.summary()["chance"].sum() > 0
    assert_identical(quick.summary("concept").round(9), plain.summary("concept").round(9))
