"""What tasks for other processes carry, and how many are handed over at once."""

import signal
import threading

import numpy as np
import pytest
import threadpoolctl
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ncd
from ncd.reduce.arrangement import Arrangement
from tests.helpers import assert_identical
from tests.reduce.cluster import Cluster

HALVES = ncd.Concepts.from_sets({"t": range(4)}, range(8))


def made_up(samples, units):
    random = np.random.default_rng(0)
    labels = random.integers(8, size=samples)
    return random.random((samples, units), "f4") + (labels < 4)[:, None], labels


def stored(folder, samples, units):
    values, labels = made_up(samples, units)
    batch = values, labels, {"speaker": np.arange(samples) % 5}
    return ncd.record(nn.Sequential(nn.Identity()), [batch], "0", store=folder / "run.zarr")


@given(
    samples=st.lists(st.integers(0, 69_999), min_size=1, max_size=50),
    order=st.sampled_from([list, sorted, lambda each: sorted(set(each)), lambda each: each * 2]),
)
def test_a_packed_arrangement_puts_the_same_rows_in_the_same_order(samples, order):
    samples = np.array(order(samples))
    cells = np.random.default_rng(0).integers(6, size=len(samples))
    acts = ncd.from_arrays({"x": np.zeros((70_000, 1))}, np.zeros(70_000, int))
    found = Arrangement.of(acts, cells, (2, 3), samples).packed().unpacked()
    block = found.rows[np.argsort(found.targets)]
    block = block if found.picks is None else block[found.picks]
    np.testing.assert_array_equal(block, samples[np.argsort(cells, kind="stable")])
    np.testing.assert_array_equal(found.rows, np.unique(samples))


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
def test_calls_send_little_for_each_sample(tmp_path):
    acts = stored(tmp_path, 40_000, 4)
    first, second = acts.select(np.arange(40_000) < 20_000), acts.select(np.arange(40_000) > 20_000)
    found = ncd.dissect(first, HALVES)
    # The test of the best neurons needs each sample's groups and weights. The rest need a byte.
    calls = [
        (60, lambda **on: ncd.dissect(first, HALVES, **on).scores),
        (1, lambda **on: ncd.compare(found, second, "speaker", **on)),
        (1, lambda **on: ncd.confirm(found, second, **on)),
        (2, lambda **on: ncd.stability(found, first, resamples=2, **on)),
        (60, lambda **on: ncd.shuffled_control(found, first, repeats=2, **on)),
    ]
    for size, call in calls:
        cluster = Cluster()
        assert_identical(call(executor=cluster), call())
        assert max(cluster.tasks) < 1.5 * 20_000 * size


@pytest.mark.parametrize("where", ["store", "memory"])
def test_tasks_and_results_under_way_fit_the_budget(tmp_path, where):
    values, labels = made_up(100_000, 192)
    acts = ncd.from_arrays({"0": values}, labels)
    expected, cluster = ncd.profile(acts), Cluster()
    acts = stored(tmp_path, 100_000, 192) if where == "store" else acts
    with ncd.memory_budget("8MB"):
        xr.testing.assert_identical(ncd.profile(acts, executor=cluster), expected)
    assert cluster.most_bytes < 4e6
    assert cluster.most_tasks > 1


def test_a_cluster_gets_every_block_of_an_ordinary_recording_at_once(tmp_path):
    ncd.profile(stored(tmp_path, 2000, 100 * 64), executor=(cluster := Cluster()))
    assert cluster.most_tasks == 100


def test_an_array_that_every_task_would_carry_whole_is_counted():
    values, labels = made_up(20_000, 128)
    acts = ncd.from_arrays({"x": xr.DataArray(values)}, labels)
    with ncd.memory_budget("9MB"), pytest.raises(ncd.LimitError, match="read from a store"):
        ncd.profile(acts, executor=Cluster())


def test_ctrl_c_does_not_wait_for_a_running_task():
    released, ended, caller = threading.Event(), [], threading.current_thread()

    def stuck(block):
        if threading.current_thread() is not caller:
            signal.pthread_kill(caller.ident, signal.SIGINT)
            ended.append(released.wait(20))
        return {"zero": (("unit",), np.zeros(block.units))}

    limits = threadpoolctl.threadpool_info()
    acts = ncd.from_arrays({"a": np.ones((9, 2))})
    with pytest.raises(KeyboardInterrupt):
        ncd.profile(acts, reducers=[stuck])
    assert not ended
    released.set()
    assert threadpoolctl.threadpool_info()[: len(limits)] == limits
