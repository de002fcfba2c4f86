import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.analysis.subsets import Subset, Subsets
from ncd.reduce.job import Job
from ncd.reduce.reducers import Median


def made(seed, size, units, dtype):
    random = np.random.default_rng(seed)
    values = random.normal(size=(size, units)).astype(dtype)
    values[:, ::2] = values[:, ::2].round().clip(0)
    labels = random.choice(4, size, p=[0.7, 0.28, 0.02, 0])
    return random, values, labels, ncd.from_arrays({"a": values}, labels, classes=list("abcd"))


def joined(pieces, name):
    return np.concatenate([piece.statistics.arrays[name] for piece in pieces], axis=1)


def plain(reduce, values, labels, scale):
    low, high = (edge(scale.astype(float), axis=0, initial=0) for edge in (np.min, np.max))
    scaled = (values - low) / np.where(high > low, high - low, np.inf)
    nothing = np.full(values.shape[1], np.nan)
    own = (scaled[labels == k] for k in range(4))
    return np.array([reduce(each, axis=0) if len(each) else nothing for each in own]).T


CASES = st.integers(0, 99), st.integers(4, 600), st.sampled_from([1, 5, 70]), st.sampled_from("fd")


@given(*CASES, st.sampled_from([None, "max"]), st.sampled_from([1, 7, 70]))
def test_resamples_equal_numpy(seed, size, units, dtype, scale, parts):
    random, values, labels, acts = made(seed, size, units, dtype)
    draws = [random.poisson(random.choice([0.02, 1, 40]), size).astype("u1") for _ in range(parts)]
    subsets = Subsets(
        acts, ncd.profile(acts, scale="max"), Job.of(["median", "moments"], scale), None
    )
    assert subsets.resample_bytes
    pieces = list(subsets.resample(draws))
    for name, reduce in {"medians": np.median, "means": np.mean, "variances": np.var}.items():
        for found, times in zip(joined(pieces, name)[-3:], draws[-3:], strict=True):
            own = values.repeat(times, axis=0)
            expected = plain(reduce, own, labels.repeat(times), own if scale else values)
            np.testing.assert_allclose(found, expected, atol=1e-12)


@given(*CASES, st.sampled_from([0.55, 0.9, 0.999]), st.sampled_from([1, 70]))
def test_resamples_get_their_own_quantile_scale(seed, size, units, dtype, level, parts):
    random, values, labels, acts = made(seed, size, units, dtype)
    draws = [random.poisson(random.choice([0.02, 1, 40]), size).astype("u1") for _ in range(parts)]
    job = Job.of(["median"], ncd.QuantileScale(level))
    pieces = list(Subsets(acts, ncd.profile(acts, scale="max"), job, None).resample(draws))
    for found, times in zip(joined(pieces, "medians")[-3:], draws[-3:], strict=True):
        own = values.repeat(times, axis=0).astype(float)
        edges = np.quantile(own, [1 - level, level], axis=0) if len(own) else 0 * values[:2]
        extent = own.min(axis=0, initial=0), own.max(axis=0, initial=0)
        scale = np.where(edges.any(axis=0), edges, extent)
        expected = plain(np.median, own, labels.repeat(times), scale)
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_a_quantile_that_falls_on_the_last_zero_keeps_the_papers_scale():
    acts = ncd.from_arrays({"a": np.c_[[0.0] * 10 + [5]]}, np.arange(11) // 10)
    job = Job.of(["median"], ncd.QuantileScale(0.9))
    pieces = Subsets(acts, ncd.profile(acts), job, None).resample([np.ones(11, "u1")])
    assert joined(pieces, "high").item() == 5


@pytest.mark.parametrize("speakers", [1, 9, 4000])
def test_resamples_of_scattered_speakers_equal_numpy(speakers):
    random, values, labels, acts = made(0, 9000, 5, "f")
    draws = random.poisson(1.5, (30, speakers)).astype("u1")[
        :, random.integers(speakers, size=9000)
    ]
    subsets = Subsets(acts, ncd.profile(acts, scale="max"), Job.of(["moments"]), None)
    pieces = list(subsets.resample(draws))
    for name, reduce in {"means": np.mean, "variances": np.var}.items():
        expected = [plain(reduce, values.repeat(t, 0), labels.repeat(t), values) for t in draws]
        np.testing.assert_allclose(joined(pieces, name), expected, atol=1e-12)


@given(*CASES, st.sampled_from([3, 40, 1100]), st.booleans())
def test_dealt_labels_equal_numpy(seed, size, units, dtype, draws, repeats):
    random, values, _, acts = made(seed, size, units, dtype)
    samples = random.choice(size, size // 2, replace=repeats)
    labels = random.choice(4, (draws, len(samples)), p=[0.7, 0.28, 0.02, 0]).astype(np.int16)
    subsets = Subsets(acts, ncd.profile(acts, scale="max"), Job.of(["median", "moments"]), None)
    last = [each for each in subsets.deal(samples, labels) if each.draws.stop == draws]
    for name, reduce in {"medians": np.median, "means": np.mean, "variances": np.var}.items():
        expected = [plain(reduce, values[samples], own, values) for own in labels[-3:]]
        np.testing.assert_allclose(joined(last, name)[-3:], expected, atol=1e-12)


@given(*CASES)
def test_subsets_that_share_rows_equal_numpy(seed, size, units, dtype):
    random, values, _, acts = made(seed, size, units, dtype)
    rows = [random.integers(size, size=own) for own in (size, 3, 0, 2 * size)]
    parts = [Subset(own, random.integers(4, size=len(own), dtype=np.int16)) for own in rows]
    subsets = Subsets(acts, ncd.profile(acts, scale="max"), Job.of(["median"]), None)
    expected = [plain(np.median, values[own], labels, values) for own, labels in parts]
    np.testing.assert_allclose(joined(subsets.reduce([parts]), "medians"), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("job", "summaries"),
    [
        (Job.of(["median", "moments"], "max"), ["ranks", "ranks", "moments"]),
        (Job.of(["median"], "quantile"), ["ranks", "ranks"]),
        (Job.of(["median"], type("Own", (ncd.QuantileScale,), {})()), [None, "ranks"]),
        (Job.of([type("Trimmed", (Median,), {"__call__": lambda self, block: {}})()]), [None]),
    ],
)
def test_only_what_is_declared_is_summarised(job, summaries):
    assert job.summaries == summaries
