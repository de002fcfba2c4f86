"""Small models, and the rows that plain hooks give for their items one at a time."""

from functools import partial

import numpy as np
import torch
from torch import nn

LABELS = torch.arange(4) % 2
LENGTHS = torch.tensor([6, 2, 3, 5])
MASK = torch.arange(6) < LENGTHS[:, None]


class Net(nn.Module):
    """Some named modules, and a function that is their forward pass."""

    def __init__(self, run, /, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def by_hand(model, layer, /, *args, **kwargs):
    """A layer's first output tensor."""
    got = []

    def keep(_module, _args, output):
        got.append((output if torch.is_tensor(output) else output[0]).clone())

    with model.eval().get_submodule(layer).register_forward_hook(keep), torch.no_grad():
        model(*args, **kwargs)
    return got[0]


def means_alone(model, layer, items, axis=1):
    """Each item's mean over one axis. An item is its arguments, without a batch axis."""
    items = [item if isinstance(item, tuple) else (item,) for item in items]
    return torch.cat([by_hand(model, layer, *(x[None] for x in item)).mean(axis) for item in items])


def unpadded(x, mask=MASK):
    return [item[real] for item, real in zip(x, mask, strict=True)]


def count_passes(module):
    passes = []
    module.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


def assert_rows(acts, expected, layer=None, tolerance=1e-5, rtol=1e-7):
    values = acts[layer or acts.layers[0]].values
    np.testing.assert_allclose(values, expected.detach().float(), rtol, tolerance, strict=True)


# For a layer that is worked out by the same operations as in the model.
assert_same_rows = partial(assert_rows, tolerance=1e-6, rtol=0)
