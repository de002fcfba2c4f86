"""A recording is the same in memory, in a temporary folder and in a store."""

import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ncd
from ncd.store.memory_sink import keep
from ncd.store.stream import Rows, Step, Stream
from tests.helpers import allocating_under
from tests.store.runs import BATCHES, X, Y, assert_whole, interrupted, model

COPY = nn.Sequential(nn.Identity())


@pytest.mark.parametrize("classes", [None, ["c", "b", "a", "unused"]])
def test_a_recording_in_memory_is_like_a_stored_one(tmp_path, temporary, classes):
    batches = [
        (x, y, groups | {"age": y / 2, "ill": y > 0, "site": index, "mixed": [1, "a"][index > 3]})
        for index, (x, y, groups) in enumerate(BATCHES)
    ]
    held = ncd.record(model(), batches, "*", classes=classes, view="max")
    assert not temporary()
    stored = ncd.record(model(), batches, "*", classes=classes, view="max", store=tmp_path / "s")
    for acts in (held, pickle.loads(pickle.dumps(held))):
        assert_whole(acts)
        pd.testing.assert_frame_equal(acts.samples, stored.samples)
        assert [acts.column(k).dtype for k in acts.samples] == [
            stored.column(k).dtype for k in stored.samples
        ]
        assert (acts.classes, acts.groups, acts["0"].dtype) == (stored.classes, stored.groups, "f4")
        differing = {
            key for key, value in stored.provenance.items() if acts.provenance[key] != value
        }
        assert differing - {"created"} == {"recording"}
        assert acts.provenance.recording


def test_nothing_that_a_user_holds_can_change_a_recording_in_memory():
    def reused():
        values, labels = torch.empty(10, 70), torch.empty(10, dtype=torch.int64)
        for x, y in zip(X.split(10), Y.split(10), strict=True):
            yield values.copy_(x), labels.copy_(y), {"speaker": [f"s{v}" for v in y]}

    acts = ncd.record(model(), reused(), "*")
    acts["0"].values[:] = acts["1"][:50].values[:] = acts.column("item")[:] = 0
    assert_whole(acts)


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize(("count", "spills"), [(70, False), (85, True), (400, True)])
def test_past_half_of_the_budget_it_moves_to_disk(temporary, count, spills, sized):
    class Batches:
        def __iter__(self):  # 100 kB each
            return ((np.full((25, 1000), at, "f4"), [at % 3] * 25) for at in range(count))

    if sized:
        Batches.__len__ = lambda _: count
    ncd.record(COPY, [(X, Y)], "0", store=tempfile.mkdtemp())  # loads what is loaded on first use
    with ncd.memory_budget("16MB"), allocating_under(16e6):
        acts = ncd.record(COPY, Batches(), "0")
    assert bool(temporary()) == spills
    np.testing.assert_array_equal(acts["0"][:, -1], np.arange(count).repeat(25))
    assert acts.column("item").tolist() == list(range(25 * count))
    with ncd.memory_budget("8MB"):
        ncd.profile(acts)


def test_a_failed_run_leaves_no_temporary_folder(temporary):
    def batches():
        yield from [(torch.ones(500, 1000), [0] * 500)] * 3
        assert temporary()
        yield torch.ones(1, 1000), ["a"]

    with ncd.memory_budget("8MB"), pytest.raises(ncd.NcdError, match="one kind"):
        ncd.record(COPY, batches(), "0")
    assert not temporary()


def test_a_copy_from_a_device_is_awaited_once_the_next_batch_is_launched():
    events, reused = [], np.zeros((1, 2), "f4")

    class Copy:
        shape = (1, 2)

        def __init__(self, index):
            self.index = index

        def __array__(self, dtype=None, copy=None):
            events.append(f"wait {self.index}")
            return np.full(self.shape, self.index, "f4")

    def step(index):
        def compute():
            events.append(f"launch {index}")
            reused[:] = index
            columns = {name: np.array([index]) for name in ("label", "item", "position")}
            return Rows({"device": Copy(index), "host": reused}, columns)

        return Step(0, compute)

    acts = keep(Stream(map(step, range(4)), ncd.Provenance(), length=0, steady=bool))
    assert events[-5:] == ["launch 2", "wait 1", "launch 3", "wait 2", "wait 3"]
    assert (
        acts["device"][:, 0].values.tolist() == acts["host"][:, 0].values.tolist() == [0, 1, 2, 3]
    )


@pytest.mark.parametrize("checked", [False, True])
def test_check_rows_is_kept_and_must_be_the_same_on_resume(tmp_path, checked):
    path = interrupted(tmp_path / "s", check_rows=checked)
    with pytest.raises(ncd.StoreError, match="same check_rows"):
        ncd.record(model(), BATCHES, "*", store=path, resume=True, check_rows=not checked)
    ncd.record(model(), BATCHES, "*", store=path, resume=True, check_rows=checked)
    assert ncd.open(path).provenance.check_rows is checked
