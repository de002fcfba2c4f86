"""The files of a store: their format, their names, and what a task needs of them."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
import zarr
from torch import nn

import ncd
from tests.store.runs import BATCHES, X, Y, assert_whole, model

pytestmark = pytest.mark.usefixtures("small_bands")


def test_what_a_task_pickles_does_not_grow_with_the_store(tmp_path):
    sizes = []
    for rows in (16, 1600):
        batch = torch.ones(rows, 70), torch.arange(rows) % 3
        acts = ncd.record(model(), [batch], "0", store=tmp_path / f"{rows:04d}")
        sizes.append(len(pickle.dumps(acts.source("0").of_units(slice(0, 35)))))
    assert sizes[1] <= sizes[0] + 8


def test_the_default_format_of_zarr_changes_nothing(tmp_path):
    with zarr.config.set({"default_zarr_format": 2}):
        assert_whole(ncd.record(model(), BATCHES, "*", store=tmp_path / "s"))
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "s", zarr_format=3)["0"], X)


def test_no_folder_has_a_name_that_windows_reserves(tmp_path):
    inner = nn.Sequential(OrderedDict(head=nn.Identity()))
    net = nn.Sequential(OrderedDict(aux=inner, CON=nn.Identity(), conv=nn.Identity()))
    layers = ["aux", "aux.head", "CON", "conv"]
    acts = ncd.record(net, [(X, Y, {"com1": Y})], layers, store=tmp_path / "s")
    names = {each.name for each in (tmp_path / "s").iterdir()}
    assert names >= {"x2_aux", "x2_aux.head", "x2_CON", "x2_com1", "conv"}
    np.testing.assert_array_equal([acts[layer] for layer in layers], [X] * 4)
    assert acts.samples["com1"].tolist() == Y.tolist()
