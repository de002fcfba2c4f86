"""What an ablation cannot change does not run again, and the result is as if it did."""

import pandas as pd
import pytest
import torch
from torch import nn

import ncd
from tests.capture.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore:There are too few draws", "ignore:The whole model")


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x)


def in_place(net, x):
    early = net.first(x)
    net.relu(early)
    early += net.late(net.tapped(early))
    return early


def shared(net, x):
    return net.late(net.tapped(net.first(net.tapped(net.first(x)))))


def by_side_effect(net, x):
    net.writer.box.clear()
    early = net.writer(net.first(x))
    return net.late(net.tapped(early)) + sum(net.writer.box)


def write(net, x):
    net.box.append(torch.arange(5.0))
    return x + 1


@pytest.mark.parametrize(
    ("run", "layer", "replayed"),
    [(in_place, "tapped", True), (shared, "tapped#1", True), (by_side_effect, "tapped", False)],
)
def test_a_replay_gives_what_plain_passes_give(run, layer, replayed):
    parts = {"first": Counting(5, 5), "tapped": nn.Tanh(), "late": nn.Linear(5, 5)}
    model = Net(run, **parts, relu=nn.ReLU(inplace=True), writer=Net(write))
    model.writer.box = []
    x, labels = torch.randn(40, 5), torch.arange(40) % 5
    batches = list(zip(x.split(15), labels.split(15), strict=True))

    def ablated(draws):
        Counting.calls = 0
        table = ncd.ablate(model, batches, {layer: [1, 3]}, modes="zero", draws=draws)
        return table, Counting.calls

    (_, few), (table, many) = ablated(1), ablated(30)
    assert table.attrs["replayed"] == (many == few) == replayed
    assert not any("forward" in vars(module) for module in model.modules())
    turns = iter([layer == "tapped", True])
    with torch.no_grad():
        before = nn.functional.cross_entropy(model(x), labels)
        kept = torch.tensor([1, 0, 1, 0, 1])
        model.tapped.register_forward_hook(lambda *a: a[2] * kept if next(turns) else None)
        after = nn.functional.cross_entropy(model(x), labels)
    assert table["loss_change"].item() == pytest.approx(float(after - before), abs=1e-6)


def test_sets_that_are_the_same_or_change_nothing_do_not_run():
    model, x = nn.Sequential(nn.ReLU(), Counting(4, 3)), torch.rand(20, 4) - torch.eye(4)[0]

    def calls(units, draws):
        Counting.calls = 0
        ncd.ablate(model, [(x, torch.arange(20) % 3)], {"0": units}, modes="zero", draws=draws)
        return Counting.calls

    assert calls([1, 2, 3], 1) == calls([1, 2, 3], 50)
    assert calls([0], 50) == calls([1], 50)


def test_features_of_a_later_layer_are_those_that_the_earlier_removal_leaves():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    x, labels, turn = torch.randn(30, 4), torch.arange(30) % 3, torch.randn(6, 6).svd().U
    units = {"layer": ["1", "0", "1"], "unit": [2, 0, 2], "concept": ["alone", "both", "both"]}
    options = {"bases": {"1": turn}, "modes": "zero", "draws": 2}
    table = ncd.ablate(model, [(x, labels)], pd.DataFrame(units), **options)
    for row, kept in zip(table.itertuples(), (1, torch.arange(6) > 0), strict=True):
        hidden = model[1](model[0](x) * kept)
        logits = model[2](hidden - (hidden @ turn[:, 2:3]) * turn[:, 2])
        expected = nn.functional.cross_entropy(logits, labels).item()
        assert row.loss + row.loss_change == pytest.approx(expected, abs=1e-5)
