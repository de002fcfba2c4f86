"""Models that reorder, mask, mix or remember, where rows could be wrong without a sign."""

import copy
from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import ncd
from tests.capture.nets import LABELS, MASK, Net, assert_same_rows

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


def test_a_model_that_sorts_its_batch():
    def run(net, x):
        order = x[:, 0].argsort()
        return net.after(net.inside(x[order])[order.argsort()])

    model, x = Net(run, inside=nn.Linear(3, 3), after=nn.ReLU()), torch.randn(4, 3)
    with pytest.raises(ncd.NcdError, match="'inside' do not follow their items"):
        ncd.record(model, [(x, LABELS)], ["after", "inside"])
    assert_same_rows(ncd.record(model, [(x, LABELS)], "after"), model.inside(x).relu(), "after")


def test_a_mask_among_positional_inputs_or_inside_the_model():
    x = torch.randn(4, 6, 8) * MASK[..., None]
    model = Net(
        lambda net, x, mask=None: net.block(net.embed(x), src_key_padding_mask=~x.any(2)),
        embed=nn.Linear(8, 8),
        block=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    )
    embedded = [model.embed(item[real][None]) for item, real in zip(x, MASK, strict=True)]
    assert_same_rows(
        ncd.record(model, [(x, LABELS)], "block"),
        torch.cat([model.block(e).mean(1) for e in embedded]),
        "block",
        tolerance=1e-5,
    )
    with pytest.raises(ncd.NcdError, match="position_mask"):
        ncd.record(model, [(x, LABELS)], "embed")
    for batch in (((x, MASK), LABELS), (x, LABELS, {"position_mask": MASK})):
        assert_same_rows(
            ncd.record(model, [batch], "embed"), torch.cat([e.mean(1) for e in embedded]), "embed"
        )


def test_stacked_recurrent_states_are_not_averaged():
    model, x = nn.Sequential(nn.GRU(3, 5, 2, batch_first=True)), torch.randn(4, 6, 3)
    with pytest.raises(ncd.NcdError, match="stacks 2 layers"):
        ncd.record(model, [(x, LABELS)], "0:output.1")
    assert_same_rows(
        ncd.record(model, [(x, LABELS)], "0:output.1", view="last"), model(x)[1][-1], "0:output.1"
    )


def test_shared_position_embeddings_are_refused():
    placed = Net(lambda net, x: x + net.places(torch.arange(4)[None]), places=nn.Embedding(4, 3))
    with pytest.raises(ncd.NcdError, match="cannot be matched"):
        ncd.record(placed, [(torch.randn(4, 4, 3), LABELS)], "places")


def test_a_square_batch_with_a_mask_has_its_items_first():
    model = Net(
        lambda net, x, attention_mask=None: net.act(
            net.fc(x.reshape(-1, 3)).view(*x.shape[:2], -1)
        ),
        fc=nn.Linear(3, 6),
        act=nn.ReLU(),
    )
    x = torch.randn(4, 4, 3)
    batch = {"x": x, "attention_mask": torch.ones(4, 4), "labels": LABELS}
    assert_same_rows(ncd.record(model, [batch], "act"), model(x).mean(1), "act")


def test_state_is_refused_unless_unchecked_and_is_put_back(tmp_path):
    def run(net, x):
        net.memory = net.cell(x, getattr(net, "memory", None))
        net.steps += 1
        return net.memory

    model, x = Net(run, cell=nn.GRUCell(3, 2)), torch.randn(4, 3)
    model.register_buffer("steps", torch.zeros(()))
    twin = copy.deepcopy(model)
    with pytest.raises(ncd.NcdError, match=r"keeps state.*check_rows=False"):
        ncd.record(model, [(x, LABELS)] * 2, "cell")
    record = partial(ncd.record, model, layers="cell", check_rows=False)
    assert_same_rows(record([(x, LABELS)] * 2), torch.cat([twin(x), twin(x)]), "cell")
    assert model.steps == 0
    assert not hasattr(model, "memory")
    with pytest.raises(RuntimeError, match="inconsistent input_size"):
        record([(x, LABELS), (x[:, 1:], LABELS)], store=tmp_path / "s")
    with pytest.raises(ncd.StoreError, match="keeps state"):
        record([(x, LABELS)] * 2, store=tmp_path / "s", resume=True)


def test_an_overridden_train_is_called_and_undone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1000 if mode else 1000
            return super().train(mode)

    model, x = nn.Sequential(Merging(3, 2)), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    acts = ncd.record(model, [(x, LABELS)], "0")
    assert torch.equal(model[0].weight, twin[0].weight)
    assert model[0].training
    assert_same_rows(acts, twin.eval()(x), "0")


def test_inputs_keep_their_type_and_are_changed_in_place_only_once():
    @dataclass
    class Picture:
        pixels: torch.Tensor

    class Encoding(UserDict):
        pixels = property(lambda self: self["x"])

    for inputs in (Picture(torch.ones(4, 2)), Encoding(x=torch.ones(4, 2))):
        acts = ncd.record(
            nn.Sequential(nn.ReLU()),
            [(inputs, LABELS)],
            "0",
            forward=lambda m, x: m(x.pixels.div_(2)),
        )
        assert_same_rows(acts, torch.full((4, 2), 0.5), "0")


def test_a_model_that_uses_vmap():
    model, x = (
        Net(lambda net, x: net.fc(torch.vmap(torch.sin)(x)), fc=nn.Linear(3, 2)),
        torch.randn(4, 3),
    )
    assert_same_rows(ncd.record(model, [(x, LABELS)], "fc"), model(x), "fc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": None}, "at least one layer"),
        ({"layers": 0}, "Layers are named by text"),
        ({"classes": 3}, "`classes` must be"),
        ({"store": 5}, "A store is named by"),
        ({"forward": "run"}, "`forward` must be"),
        ({"view": lambda values: values}, "A view is a name"),
        ({"view": 3}, "A view is a name"),
    ],
)
def test_arguments_of_the_wrong_kind_are_named(options, message):
    with pytest.raises(ncd.NcdError, match=message):
        ncd.record(
            nn.Sequential(nn.ReLU()), [(torch.ones(4, 2), LABELS)], **({"layers": "0"} | options)
        )
