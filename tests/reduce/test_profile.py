from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import ncd
from tests import oracle
from tests.reduce.awkward import assert_equals_numpy, mixed_units

DTYPES = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)] + [
    "f2",
    "f4",
    "f8",
    "g",
    "?",
    ">f4",
]


@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([1, 2, 7, 64, 65, 66, 130, 255, 256, 600, 9000]),
    units=st.sampled_from([1, 3, 63, 64, 65, 130]),
    classes=st.integers(1, 4),
    dtype=st.sampled_from(["f4", "f8"]),
    bins=st.sampled_from([1, 7, 20, 256]),
)
def test_medians_and_histograms_equal_numpy_bit_for_bit(seed, rows, units, classes, dtype, bins):
    random = np.random.default_rng(seed)
    values = mixed_units(random, rows, units).astype(dtype)
    assert_equals_numpy(values, random.integers(classes, size=rows), classes, bins)


@pytest.mark.parametrize(("rows", "dtype"), [(50_000, "f4"), (25_000, "f8")])
def test_a_block_too_large_for_the_cache(rows, dtype):
    random = np.random.default_rng(0)
    values = mixed_units(random, rows, 65).astype(dtype)
    assert_equals_numpy(values, random.integers(3, size=rows), 3)


def test_every_class_size_around_the_sorting_network():
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(140).repeat(np.arange(140)))
    assert_equals_numpy(mixed_units(random, len(labels), 40).astype("f4"), labels, 140)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_every_dtype_with_extreme_values(dtype, data):
    kind = np.dtype("f8" if dtype == "g" else dtype)
    limits = {"min_value": -1e100, "max_value": 1e100} if kind == "f8" else {}
    elements = hnp.from_dtype(
        kind.newbyteorder("="), allow_nan=False, allow_infinity=False, **limits
    )
    shape = (data.draw(st.sampled_from([1, 4, 9, 150])), 2)
    values = data.draw(hnp.arrays(kind, shape, elements=elements)).astype(dtype)
    assert_equals_numpy(values, np.arange(len(values)) % 2, 2)


@pytest.mark.parametrize(
    "view", [np.asfortranarray, lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: x[:, 5:100:2]]
)
def test_any_memory_layout(view):
    random = np.random.default_rng(0)
    assert_equals_numpy(view(mixed_units(random, 300, 140).astype("f4")), np.arange(300) % 3, 3)


@given(seed=st.integers(0, 2**32), threads=st.integers(1, 4))
def test_sample_order_and_thread_count_change_nothing(seed, threads):
    random = np.random.default_rng(seed)
    values, labels = mixed_units(random, 400, 150).astype("f4"), random.integers(3, size=400)
    order = random.permutation(400)
    with ThreadPoolExecutor(threads) as pool:
        shuffled = ncd.profile(ncd.from_arrays({"x": values[order]}, labels[order]), executor=pool)
    xr.testing.assert_identical(shuffled, ncd.profile(ncd.from_arrays({"x": values}, labels)))


def test_a_process_pool_gives_the_same(simulated):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = ncd.profile(simulated.acts, executor=pool)
    xr.testing.assert_identical(result, ncd.profile(simulated.acts))


def test_a_class_larger_than_the_budget_has_an_exact_median():
    random = np.random.default_rng(0)
    values = random.normal(size=(250_000, 12)).astype("f4")
    labels = (random.random(len(values)) < 0.05).astype(int)
    assert values[labels == 0].nbytes > 9e6
    with ncd.memory_budget("9MB"):
        assert_equals_numpy(values, labels, 2)


def test_what_cannot_fit_is_refused_with_the_mend():
    acts = ncd.from_arrays({"x": np.ones((1000, 500))}, np.arange(1000))
    with ncd.memory_budget("8MB"), pytest.raises(ncd.LimitError, match="memory_budget"):
        ncd.profile(acts)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_names_its_layer_and_sample(bad):
    values = np.ones((50, 100), "f4")
    values[37, 70] = bad
    acts = ncd.from_arrays({"fine": np.ones((50, 2)), "broken": values}, np.arange(50) % 2)
    with pytest.raises(ncd.NcdError, match=r"'broken'.*sample 37 .*unit 70"):
        ncd.profile(acts)
    assert ncd.profile(acts.select(np.arange(50) != 37))["counts"].sum() == 49


def test_a_rare_class_has_no_median():
    acts = ncd.from_arrays({"x": np.ones((9, 1))}, list("aaaaabbbb"))
    np.testing.assert_array_equal(ncd.profile(acts)["medians"], [[1, np.nan]])


@given(seed=st.integers(0, 2**32), rows=st.sampled_from([5, 100, 5000]))
def test_the_quantile_scale_equals_numpy(seed, rows):
    random = np.random.default_rng(seed)
    values, labels = mixed_units(random, rows, 20), np.arange(rows) % 2
    values[:, 0] = np.arange(rows) == 3
    profile = ncd.profile(ncd.from_arrays({"x": values}, labels), scale="quantile", min_count=1)
    low, high = np.quantile(values, [0.001, 0.999], axis=0)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    low, high = np.where(high > low, (low, high), oracle.scale(values))
    np.testing.assert_allclose([profile["low"], profile["high"]], [low, high], rtol=1e-9)
    expected = oracle.medians(oracle.normalise(values, low, high), labels, 2, 1)
    np.testing.assert_allclose(profile["medians"], expected, rtol=1e-9, atol=1e-12)
    assert (profile["histograms"].sum("bin") == profile["counts"]).all()


def test_one_outlier_is_flagged_and_the_quantile_scale_resists_it():
    simulation = ncd.testing.simulate(samples=3000)
    values = simulation.acts["layer0"].values.copy()
    values[0] = 255
    acts = ncd.from_arrays({"layer0": values}, simulation.acts.samples["label"])
    spoilt = ncd.dissect(acts, simulation.concepts, scale="max")
    assert spoilt.profile["outlier_scaled"].all()
    assert spoilt.detectors.empty
    assert "a few samples set" in repr(spoilt)
    assert not ncd.dissect(simulation.acts, simulation.concepts).profile["outlier_scaled"].any()
    robust = ncd.dissect(acts, simulation.concepts, scale="quantile")
    assert ncd.dice(robust.detectors, simulation.planted, by_concept=True) == 1


def test_representation_vectors_join_the_histograms(found, simulated):
    values, labels = simulated.acts["layer0"].values, simulated.acts.codes
    expected = oracle.histograms(oracle.normalise(values), labels, 12).reshape(64, 240)
    np.testing.assert_array_equal(found.representation_vectors()[:64], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": 0}, "`bins` must be"),
        ({"bins": 257}, "`bins` must be"),
        ({"min_count": 0}, "`min_count` must be"),
        ({"scale": "median"}, "Median is no scale"),
        ({"scale": 3}, "a scale is a name or a callable"),
        ({"reducers": ["mode"]}, "There is no 'mode'"),
    ],
)
def test_bad_settings_are_refused(simulated, options, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.profile(simulated.acts, **options)
