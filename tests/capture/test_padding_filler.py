"""Runs of one value that no other input signals may be padding, or data."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import ncd
from tests.capture.nets import (
    LABELS,
    LENGTHS,
    MASK,
    Net,
    assert_rows,
    means_alone,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("filler", "shape"), [(0, (3,)), (-1, (3,)), (0, (1,)), (0, (3, 2, 2))])
def test_filler_that_nothing_signals_is_neither_pooled_nor_dropped(filler, shape, side):
    model = Net(lambda net, x: net.fc(x.flatten(2)), fc=nn.Linear(math.prod(shape), 5))
    items = [torch.randn(n, *shape) for n in LENGTHS]
    x, real = pad_sequence(items, True, filler, side), MASK if side == "right" else MASK.flip(1)
    for batches in ([(x, LABELS)], list(zip(x.split(1), LABELS.split(1), strict=True))):
        with pytest.raises(ncd.NcdError, match=r"end in runs.*all true.*check_rows=False"):
            ncd.record(model, batches, "fc")
        assert_rows(ncd.record(model, batches, "fc", check_rows=False), model(x).mean(1))
    for mask, rows in ((real, means_alone(model, "fc", items)), (real | True, model(x).mean(1))):
        assert_rows(ncd.record(model, [(x, LABELS, {"position_mask": mask})], "fc"), rows)


def test_filler_that_the_model_itself_leaves_out():
    def run(net, ids):
        return (net.e(ids) * (ids != 0)[..., None]).sum(1)

    model, ids = Net(run, e=nn.Embedding(9, 3)), torch.randint(1, 9, (4, 6)) * MASK
    assert_rows(ncd.record(model, [(ids, LABELS)], "e"), means_alone(model, "e", unpadded(ids)))


def test_an_end_token_that_is_also_the_padding_token():
    model, ids = nn.Sequential(nn.Embedding(9, 3, 2)), torch.randint(3, 9, (4, 6))
    model.config, ids[:, -1] = SimpleNamespace(pad_token_id=2, eos_token_id=2), 2
    assert_rows(ncd.record(model, [(ids, LABELS)], "0", view="last"), model(ids)[:, -1])


def test_zeros_that_are_data():
    conv, x = nn.Sequential(nn.Conv1d(6, 2, 3)), torch.randn(4, 6, 9)
    x[1, -1] = 0  # a dead sensor
    assert_rows(ncd.record(conv, [(x, LABELS)], "0"), conv(x).mean(2))

    grey, x = nn.Sequential(nn.Conv2d(1, 2, 3)), torch.rand(4, 1, 6, 6) * MASK[:, None, :, None]
    assert_rows(ncd.record(grey, [(x, LABELS)], "0"), grey(x).mean((2, 3)))

    x = torch.rand(20, 1, 6, 6)
    x[13, ..., 4:] = 0  # one photograph with a border
    acts = ncd.record(grey, [(each, LABELS) for each in x.split(4)], "0")
    assert_rows(acts, grey(x).mean((2, 3)))

    table = Net(lambda net, x, mask: net.fc(torch.cat([x, mask], 1)), fc=nn.Linear(12, 2))
    inputs = (torch.randn(4, 6) * MASK, MASK.float())
    assert_rows(ncd.record(table, [(inputs, LABELS)], "fc"), table(*inputs))

    flat = nn.Sequential(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 2, 3, padding=1))
    digits = functional.pad(torch.rand(4, 20, 12), (8, 8, 2, 6)).flatten(1)
    assert_rows(ncd.record(flat, [(digits, LABELS)], "1"), flat(digits).mean((2, 3)))
