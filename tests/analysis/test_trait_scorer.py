from functools import partial
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.analysis.trait_scorer import TraitScorer
from ncd.reduce.reducers import Median
from ncd.reduce.reduction import Job
from ncd.reduce.subsets import Picks, Relabelled, WeightedRows, Weights
from ncd.stats.targets import Traits


def made(seed, size, units, dtype):
    random = np.random.default_rng(seed)
    values = random.normal(size=(size, units)).astype(dtype)
    values[:, ::2] = values[:, ::2].round().clip(0)
    labels = random.choice(4, size, p=[0.7, 0.28, 0.02, 0])
    return random, values, labels, ncd.from_arrays({"a": values}, labels, classes=list("abcd"))


def rescored(acts, subsets, reducers=("median", "moments"), scale=None):
    """The pieces of one pass, for a score that reads these statistics."""
    score = partial(np.add)
    score.reducers = reducers
    traits = Traits.of(ncd.Concepts.from_sets({"t": acts.classes[:1]}, acts.classes), acts.classes)
    profile = ncd.profile(acts, scale="max")
    return list(TraitScorer(acts, profile, score, traits, None, scale).rescore(subsets, 1))


def by_sample(draws):
    return [Weights(np.arange(len(times)), times) for times in draws]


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
    pieces = rescored(acts, by_sample(draws), scale=scale)
    for name, reduce in {"medians": np.median, "means": np.mean, "variances": np.var}.items():
        for found, times in zip(joined(pieces, name)[-3:], draws[-3:], strict=True):
            own = values.repeat(times, axis=0)
            expected = plain(reduce, own, labels.repeat(times), own if scale else values)
            np.testing.assert_allclose(found, expected, atol=1e-12)


@given(*CASES, st.sampled_from([0.55, 0.9, 0.999]), st.sampled_from([1, 70]))
def test_resamples_get_their_own_quantile_scale(seed, size, units, dtype, level, parts):
    random, values, labels, acts = made(seed, size, units, dtype)
    draws = [random.poisson(random.choice([0.02, 1, 40]), size).astype("u1") for _ in range(parts)]
    pieces = rescored(acts, by_sample(draws), ["median"], ncd.QuantileScale(level))
    for found, times in zip(joined(pieces, "medians")[-3:], draws[-3:], strict=True):
        own = values.repeat(times, axis=0).astype(float)
        edges = np.quantile(own, [1 - level, level], axis=0) if len(own) else 0 * values[:2]
        extent = own.min(axis=0, initial=0), own.max(axis=0, initial=0)
        scale = np.where(edges.any(axis=0), edges, extent)
        expected = plain(np.median, own, labels.repeat(times), scale)
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_a_quantile_that_falls_on_the_last_zero_keeps_the_papers_scale():
    acts = ncd.from_arrays({"a": np.c_[[0.0] * 10 + [5]]}, np.arange(11) // 10)
    pieces = rescored(acts, by_sample([np.ones(11, "u1")]), ["median"], ncd.QuantileScale(0.9))
    assert joined(pieces, "high").item() == 5


@pytest.mark.parametrize("speakers", [1, 9, 4000])
def test_resamples_of_scattered_speakers_equal_numpy(speakers):
    random, values, labels, acts = made(0, 9000, 5, "f")
    times = random.poisson(1.5, (30, speakers)).astype("u1")
    clusters = random.integers(speakers, size=9000)
    pieces = rescored(acts, [Weights(clusters, own) for own in times], ["moments"])
    draws = times[:, clusters]
    for name, reduce in {"means": np.mean, "variances": np.var}.items():
        expected = [plain(reduce, values.repeat(t, 0), labels.repeat(t), values) for t in draws]
        np.testing.assert_allclose(joined(pieces, name), expected, atol=1e-12)


@given(*CASES, st.sampled_from([3, 40, 300]), st.booleans())
def test_permuted_labels_equal_numpy(seed, size, units, dtype, draws, repeats):
    random, values, _, acts = made(seed, size, units, dtype)
    samples = random.choice(size, size // 2, replace=repeats)
    labels = random.choice(4, (draws, len(samples)), p=[0.7, 0.28, 0.02, 0]).astype(np.int16)
    subsets = [Relabelled(samples, own) for own in labels]
    last, from_one_sort = rescored(acts, subsets), rescored(acts, subsets, ["median"])
    for name, reduce in {"medians": np.median, "means": np.mean, "variances": np.var}.items():
        expected = [plain(reduce, values[samples], own, values) for own in labels[-3:]]
        np.testing.assert_allclose(joined(last, name)[-3:], expected, atol=1e-12)
    medians = joined(from_one_sort, "medians")
    np.testing.assert_allclose(medians, joined(last, "medians"), atol=1e-12)


@given(*CASES)
def test_subsets_that_share_rows_equal_numpy(seed, size, units, dtype):
    random, values, _, acts = made(seed, size, units, dtype)
    rows = [random.integers(size, size=own) for own in (size, 3, 0, 2 * size)]
    subsets = [(own, random.integers(4, size=len(own), dtype=np.int16)) for own in rows]
    pieces = rescored(acts, [Picks.of(*each, 4) for each in subsets], ["median"])
    expected = [plain(np.median, values[own], labels, values) for own, labels in subsets]
    np.testing.assert_allclose(joined(pieces, "medians"), expected, atol=1e-12)


def nested(random, labels, subsets):
    """Stand-ins of one queue, and the samples of each."""
    queues = [random.permutation(np.flatnonzero(labels == k)) for k in range(4)]
    counts = random.integers([len(each) + 1 for each in queues], size=(subsets, 4))
    taken = [np.hstack([q[:n] for q, n in zip(queues, own, strict=True)]) for own in counts]
    queue = np.hstack([q[:n] for q, n in zip(queues, counts.max(axis=0), strict=True)])
    return Picks(queue, counts), taken


@given(*CASES, st.sampled_from([1, 2, 9]))
def test_nested_subsets_equal_numpy(seed, size, units, dtype, subsets):
    random, values, labels, acts = made(seed, size, units, dtype)
    draws, taken = zip(*(nested(random, labels, subsets) for _ in range(3)), strict=True)
    found = [
        piece.statistics.take("medians", ("unit", "label"), np.arange(4)[None])
        for piece in rescored(acts, draws, ["median"])
    ]
    expected = [plain(np.median, values[own], labels[own], values) for own in chain(*taken)]
    np.testing.assert_allclose(np.hstack(found), expected, atol=1e-12)


@given(st.integers(0, 99), st.integers(4, 200), st.sampled_from([2, 9, 300]))
def test_nested_subsets_as_weights_hold_their_own_samples(seed, size, subsets):
    random, _, labels, _ = made(seed, size, 1, "f")
    draws, taken = zip(*(nested(random, labels, subsets) for _ in range(3)), strict=True)
    weighted = WeightedRows.of(draws, labels)
    times = weighted.times[weighted.clusters]
    found = [
        sorted(weighted.rows.repeat(own * (weighted.runs == run)))
        for run in range(3)
        for own in times.T
    ]
    assert found == [sorted(own) for own in chain(*taken)]


def test_a_resample_with_only_the_zeros_of_a_unit_has_means_of_exactly_zero():
    values = np.c_[np.where(np.arange(40) < 30, 0.1 + np.arange(40) / 7, 0)]
    acts = ncd.from_arrays({"a": values}, np.arange(40) % 2)
    pieces = rescored(acts, by_sample([(np.arange(40) >= 30).astype("u1") * 3]), ["moments"])
    assert joined(pieces, "means").tolist() == [[[0, 0]]]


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
