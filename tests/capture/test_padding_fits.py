"""A mask is laid over a layer only where the padding leaves its real positions unchanged."""

import pytest
import torch
from torch import nn

import ncd
from tests.capture.nets import (
    LABELS,
    MASK,
    Net,
    assert_rows,
    by_hand,
    means_alone,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.cat([torch.ones(len(x), 2, 3), x], 1),
        lambda x: x[:, 1:] - x[:, :-1],
        lambda x: x.repeat_interleave(2, 1),
    ],
    ids=["prefix", "shorter", "stretched"],
)
def test_a_layer_with_more_or_fewer_positions_than_the_mask(change):
    model = Net(lambda net, x, attention_mask=None: net.fc(change(x)), fc=nn.Linear(3, 5))
    x = torch.randn(4, 6, 3)
    acts = ncd.record(model, [{"x": x, "attention_mask": MASK, "labels": LABELS}], "fc")
    assert_rows(acts, means_alone(model, "fc", unpadded(x)))


def test_a_stride_is_not_mistaken_for_a_shorter_output():
    model = Net(lambda net, x, attention_mask: net.fc(x[:, ::2]), fc=nn.Linear(3, 5))
    batches = [
        ({"x": torch.randn(2, n, 3), "attention_mask": torch.arange(n) < lengths}, [0, 1])
        for n, lengths in ((7, torch.tensor([[7], [6]])), (8, torch.tensor([[8], [7]])))
    ]
    with pytest.raises(ncd.NcdError, match="position_mask"):
        ncd.record(model, batches, "fc")


@pytest.mark.parametrize("leak", [1, 1e-3])
def test_any_leak_above_rounding_is_refused_also_in_a_late_batch(leak):
    def run(net, x, attention_mask):
        return net.fc(x + leak * x.mean(1, keepdim=True))

    model, x = Net(run, fc=nn.Linear(3, 5)), torch.randn(4, 6, 3)
    batches = [({"x": x, "attention_mask": mask}, LABELS) for mask in [MASK | True] * 9 + [MASK]]
    with pytest.raises(ncd.NcdError, match=r"Padding changes layer 'fc'.*check_rows=False"):
        ncd.record(model, batches, "fc")
    assert len(ncd.record(model, batches, "fc", check_rows=False)) == 40


def test_padding_on_the_left_is_tried_although_that_on_the_right_held():
    model = Net(lambda net, x, attention_mask: net.rnn(x), rnn=nn.GRU(3, 5, batch_first=True))
    x = torch.randn(4, 6, 3)
    right, left = ([({"x": x, "attention_mask": mask}, LABELS)] for mask in (MASK, MASK.flip(1)))
    assert len(ncd.record(model, right, "rnn")) == 4
    with pytest.raises(ncd.NcdError, match="Padding changes"):
        ncd.record(model, right + left, "rnn")


@pytest.mark.parametrize("leaks", [False, True])
def test_a_model_of_one_length_is_tried_with_other_values_in_the_padding(leaks):
    def run(net, x, attention_mask):
        x = x + torch.arange(6.0)[:, None]
        return net.fc(x.flip(1).cumsum(1).flip(1) if leaks else x)

    model, x = Net(run, fc=nn.Linear(3, 5)), torch.randn(4, 6, 3)
    batches = [({"x": x, "attention_mask": MASK}, LABELS)]
    if leaks:
        with pytest.raises(ncd.NcdError, match="Padding changes"):
            ncd.record(model, batches, "fc")
    else:
        rows = unpadded(by_hand(model, "fc", x, MASK))
        assert_rows(ncd.record(model, batches, "fc"), torch.stack([each.mean(0) for each in rows]))


def test_a_plugin_view_works_where_the_built_in_does():
    model = Net(lambda net, x, attention_mask: net.fc(x[:, ::2]), fc=nn.Linear(3, 5))
    x, labels = torch.randn(4, 6, 3), torch.where(MASK[:, ::2], 1, -100)
    batches = [({"x": x, "attention_mask": MASK}, labels)]
    for view in ("positions", lambda values, mask: values):
        assert_rows(ncd.record(model, batches, "fc", view=view), model.fc(x[:, ::2])[labels > 0])


@pytest.mark.parametrize("cause", ["kernels", "padding", "batch"])
def test_in_low_precision_other_kernels_are_told_from_a_leak_of_the_same_size(cause):
    def run(net, x, attention_mask):
        extra = {
            "kernels": 0.1 * (x.numel() == 4 * 6 * 30) * x.flip(2),
            "padding": 0.3 * x.mean(1, keepdim=True),
            "batch": 0.15 * x.mean(0),
        }
        return net.act(x + extra[cause])

    batches = [({"x": torch.randn(4, 6, 30).bfloat16(), "attention_mask": MASK}, LABELS)]
    if cause == "kernels":
        assert len(ncd.record(Net(run, act=nn.Tanh()), batches, "act")) == 4
    else:
        with pytest.raises(ncd.NcdError, match="check_rows=False"):
            ncd.record(Net(run, act=nn.Tanh()), batches, "act")
