"""A small recording that the tests of stores write, interrupt and check."""

import numpy as np
import pytest
import torch
from torch import nn

import ncd

X = torch.arange(100 * 70).reshape(100, 70).float()
Y = torch.arange(100) % 3
BATCHES = [
    (x, y, {"speaker": [f"s{v}" for v in y]}) for x, y in zip(X.split(7), Y.split(7), strict=True)
]


def model(slope=0.1):
    return nn.Sequential(nn.Identity(), nn.PReLU(init=slope))


def failing(after, batches=BATCHES):
    yield from batches[:after]
    raise KeyboardInterrupt


def interrupted(path, after=9, **options):
    with pytest.raises(KeyboardInterrupt):
        ncd.record(model(), failing(after), "*", store=path, **options)
    return path


def assert_whole(acts):
    np.testing.assert_array_equal([acts["0"], acts["1"]], [X, X])
    assert acts.samples["speaker"].tolist() == [f"s{v}" for v in Y]
    assert acts.samples["item"].tolist() == list(range(100))
    assert acts.codes.tolist() == Y.tolist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
