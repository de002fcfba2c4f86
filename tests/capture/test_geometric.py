"""PyTorch Geometric's own containers and layers."""

import pytest
import torch
from torch import nn

import ncd
from tests.capture.nets import Net, assert_rows, by_hand

geometric = pytest.importorskip("torch_geometric")


def graphs(per_node):
    return [
        geometric.data.Data(
            x=torch.randn(size, 3),
            edge_index=torch.randint(size, (2, size - 1)),
            y=torch.arange(size if per_node else 1) % 2,
        )
        for size in (1, 5, 3, 4, 4, 6, 2)
    ]


def model(**options):
    def run(net, data):
        nodes = net.conv(data.x, data.edge_index)
        size = getattr(data, "num_graphs", 1)
        return net.head(geometric.nn.global_add_pool(nodes, data.batch, size))

    return Net(run, conv=geometric.nn.GCNConv(3, 5, **options), head=nn.Linear(5, 2))


def test_a_label_for_each_graph():
    data, net = graphs(per_node=False), model()
    acts = ncd.record(net, geometric.loader.DataLoader(data, 3, shuffle=True), ["conv", "head"])
    order = [data[item] for item in acts.samples["item"]]
    assert_rows(acts, torch.stack([by_hand(net, "conv", each).mean(0) for each in order]))
    assert_rows(acts, torch.cat([net(each) for each in order]), "head")


def test_a_label_for_each_node():
    data, net = graphs(per_node=True), model()
    acts = ncd.record(net, geometric.loader.DataLoader(data, 3), "conv")
    assert_rows(acts, torch.cat([by_hand(net, "conv", each) for each in data]))


def test_a_layer_that_has_cached_its_graph():
    data, net = graphs(per_node=True)[5], model(cached=True)
    expected = by_hand(net, "conv", data)
    assert_rows(ncd.record(net, [data], "conv"), expected)


@pytest.mark.parametrize(("shape", "unit"), [((2, 3), 1), ((2, 3), 4), ((), 0)])
def test_the_unit_that_is_ablated_is_the_one_that_is_recorded(shape, unit):
    units, seen = torch.Size(shape).numel(), []

    def run(net, data):
        seen.append(net.act(net.fc(data.x).view(-1, *shape)).reshape(-1, units))
        return net.head(geometric.nn.global_add_pool(seen[-1], data.batch, data.num_graphs))

    net = Net(run, fc=nn.Linear(3, units), act=nn.Tanh(), head=nn.Linear(units, 2))
    batch = geometric.data.Batch.from_data_list(graphs(per_node=False))
    ncd.ablate(net, [batch], {"act": [unit]}, modes=["zero"], draws=1)
    removed = {tuple((rows == 0).all(0).nonzero()[:, 0].tolist()) for rows in seen}
    assert (unit,) in removed
    assert max(map(len, removed)) == 1  # the others are a random unit's, or none
