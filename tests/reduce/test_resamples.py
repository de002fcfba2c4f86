import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncd
from ncd.reduce import arrangement, resamples
from ncd.reduce.arrangement import Arrangement
from ncd.reduce.job import Job
from ncd.reduce.reducers import Median
from ncd.reduce.reduction import Reduction


@pytest.fixture(autouse=True, scope="module")
def small_parts_count():
    with pytest.MonkeyPatch.context() as patch:
        for module in (arrangement, resamples):
            patch.setattr(module, "GATHERED_ROWS", 8)
        yield


def reduced(values, labels, parts, dealt=None):
    acts = ncd.from_arrays({"a": values}, labels, classes=list("abcd"))
    cells = [4 * part + (dealt or {}).get(part, labels)[rows] for part, rows in enumerate(parts)]
    order = Arrangement.of(acts, np.concatenate(cells), (len(parts), 4), np.concatenate(parts))
    reduction = Reduction(acts, ["a"], Job.of(["median"], "max"), order)
    results = [each.statistics["medians"] for each in reduction.run(None)]
    return np.concatenate(results, axis=1), reduction.work.resamples is not None


def plain(values, labels):
    values = values.astype(float)
    low, high = values.min(axis=0, initial=0), values.max(axis=0, initial=0)
    scaled = (values - low) / np.where(high > low, high - low, np.inf)
    nothing = np.full(values.shape[1], np.nan)
    own = (scaled[labels == k] for k in range(4))
    return np.array([np.median(each, axis=0) if len(each) else nothing for each in own]).T


@given(st.integers(0, 99), st.integers(40, 400), st.sampled_from([1, 5, 70]), st.sampled_from("fd"))
def test_resampled_medians_equal_numpy(seed, size, units, dtype):
    random = np.random.default_rng(seed)
    values = random.normal(size=(size, units)).astype(dtype)
    values[:, ::2] = values[:, ::2].round().clip(0)
    labels = random.choice(4, size, p=[0.7, 0.28, 0.02, 0])
    parts = [np.sort(random.integers(size, size=own)) for own in [size, size // 2, 3] * 7]
    medians, sorted_once = reduced(values, labels, parts)
    assert sorted_once
    np.testing.assert_allclose(medians, [plain(values[p], labels[p]) for p in parts], atol=1e-12)


def test_rows_that_change_class_or_repeat_too_often_are_reduced_as_they_are():
    random = np.random.default_rng(0)
    values, labels = random.normal(size=(60, 3)), random.integers(4, size=60)
    parts, other = [np.arange(60)] * 14, random.permutation(labels)
    medians, _ = reduced(values, labels, parts, {13: other})
    np.testing.assert_allclose(medians[[0, 13]], [plain(values, labels), plain(values, other)])
    parts[5] = np.append(np.zeros(256, int), parts[5])
    medians, _ = reduced(values, labels, parts)
    np.testing.assert_allclose(medians[5], plain(values[parts[5]], labels[parts[5]]))


def test_a_subclass_does_not_inherit_the_promise():
    assert Job.of(["median"], "max").by_rank
    assert not Job.of([type("Trimmed", (Median,), {})()]).by_rank
    assert not Job.of(["median"], "quantile").by_rank
