"""Layers with different grids, in one call."""

import numpy as np
import pytest
import torch
from torch import nn

import ncd

torch.manual_seed(0)
X, MASKS = torch.randn(6, 3, 8, 12), torch.randint(2, (6, 8, 12))
BATCHES = [(x, {"masks": masks}) for x, masks in zip(X.split(2), MASKS.split(2), strict=True)]
MODEL = nn.Sequential(nn.Conv2d(3, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Tanh())


def record(layers=("3", "0", "1"), batches=BATCHES, **options):
    options |= {"annotations": {"masks": ["off", "on"]}, "check_rows": False}
    return ncd.record_by_grid(MODEL, batches, layers, **options)


def assert_whole(found):
    assert [acts.layers for acts in found] == [["3"], ["0", "1"]]
    for acts, depth, side in zip(found, (4, 2), (4, 2), strict=True):
        rows = MODEL[:depth](X).detach().movedim(1, -1).flatten(0, 2)
        np.testing.assert_allclose(acts[acts.layers[-1]], rows, atol=1e-6)
        shares = nn.functional.avg_pool2d(MASKS.float(), side).flatten()
        np.testing.assert_array_equal(acts.annotations.to_frame()["on"], shares)


def test_each_grid_gets_a_recording_and_its_layers_views():
    assert_whole(record(view={"3": "pixels", "[01]": "pixels:channels_first"}))
    with pytest.raises(ncd.NcdError, match="generator"):
        record(batches=iter(BATCHES))
    with pytest.raises(ncd.NcdError, match="no batches"):
        record(batches=[])


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_store_of_grids_is_resumed_and_replaced_as_a_whole(tmp_path, scheme):
    store, passes = f"{scheme}{tmp_path}/run", []

    class Failing:
        def __iter__(self):
            passes.append(None)
            yield from BATCHES[:2]
            if len(passes) == 3:
                raise KeyboardInterrupt
            yield BATCHES[2]

    with pytest.raises(KeyboardInterrupt):
        record(batches=Failing(), store=store)
    with pytest.raises(ncd.StoreError, match="unfinished"):
        ncd.open_by_grid(store)
    with pytest.raises(ncd.StoreError, match="other layers"):
        record(["3"], store=store, resume=True)
    assert_whole(record(store=store, resume=True))
    assert ncd.verify(store) == ncd.verify(f"{store}/2x3") + ncd.verify(f"{store}/4x6")
    assert [acts.layers for acts in ncd.open_by_grid(f"{store}/2x3")] == [["3"]]
    with pytest.raises(ncd.StoreError, match="open_by_grid"):
        ncd.open(store)
    with pytest.raises(ncd.StoreError, match="overwrite=True"):
        record(store=store)
    assert len(record("2", store=store, overwrite=True)) == 1
    with pytest.raises(ncd.StoreError, match="no store"):
        ncd.open(f"{store}/4x6")
