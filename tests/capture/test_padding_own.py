"""Padding that the model adds, masks or packs by itself."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import ncd
from tests.capture.nets import (
    LABELS,
    LENGTHS,
    MASK,
    Net,
    assert_rows,
    by_hand,
    means_alone,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


def attending(is_padding, prepare=lambda x: x):
    def run(net, x):
        x = prepare(x)
        return net.block(net.embed(x), src_key_padding_mask=is_padding(x))

    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return Net(run, embed=nn.Embedding(9, 8), block=block)


def test_a_mask_that_the_model_makes_for_its_own_attention():
    model, ids = attending(lambda ids: ids == 0), torch.randint(1, 9, (2, 4, 6))
    batches = [(ids[0], LABELS), (ids[1] * MASK, LABELS)]
    expected = means_alone(model, "block", [*ids[0], *unpadded(ids[1])])
    assert_rows(ncd.record(model, batches, "block"), expected)
    with pytest.raises(ncd.NcdError, match="position_mask"):
        ncd.record(model, batches, "embed")
    acts = ncd.record(model, [(*batches[1], {"position_mask": MASK})], "embed")
    assert_rows(acts, means_alone(model, "embed", unpadded(ids[1])))


def test_texts_that_the_model_tokenizes_and_pads_itself():
    def tokenize(texts):
        return pad_sequence([torch.tensor([len(w) for w in t.split()]) for t in texts], True)

    model = attending(lambda ids: ids == 0, tokenize)
    texts = ["a bb ccc", "dddd e ff", "ab", "a b c d eeeee", "abc ab"]
    acts = ncd.record(model, [(texts[:2], [0, 1]), (texts[2:], [0, 1, 0])], "block")
    assert_rows(acts, torch.cat([by_hand(model, "block", [text]).mean(1) for text in texts]))


def test_a_list_of_items_that_the_model_pads():
    model = Net(lambda net, items: net.fc(pad_sequence(items, True)), fc=nn.Linear(3, 5))
    items = [torch.randn(n, 3) for n in LENGTHS]
    acts = ncd.record(model, [(items, LABELS)], "fc")
    assert_rows(acts, torch.stack([model.fc(item).mean(0) for item in items]))


@pytest.mark.parametrize("in_order", [False, True])
def test_sequences_that_the_model_packs(in_order):
    def run(net, x, lengths=None):
        lengths = [x.shape[1]] if lengths is None else lengths
        packed = pack_padded_sequence(net.fc(x), lengths, True, enforce_sorted=in_order)
        return net.act(pad_packed_sequence(net.rnn(packed)[0], True)[0])

    model = Net(run, fc=nn.Linear(3, 5), rnn=nn.GRU(5, 2, bidirectional=True), act=nn.Tanh())
    x, lengths = torch.randn(4, 6, 3), LENGTHS.sort(descending=True)[0] if in_order else LENGTHS
    acts = ncd.record(model, [({"x": x, "lengths": lengths}, LABELS)], ["fc", "act"])
    items = [item[:n] for item, n in zip(x, lengths, strict=True)]
    for layer in ("fc", "act"):
        assert_rows(acts, means_alone(model, layer, items), layer)


@pytest.mark.parametrize("view", ["mean", "last"])
@pytest.mark.parametrize("by", ["pad", "cat"])
def test_padding_that_the_model_adds_to_fill_a_window(by, view):
    def run(net, x):
        more = -x.shape[1] % 4
        filler = x.new_zeros(len(x), more, 3)
        return net.fc(
            functional.pad(x, (0, 0, 0, more)) if by == "pad" else torch.cat([x, filler], 1)
        )

    model, batches = (
        Net(run, fc=nn.Linear(3, 5)),
        [torch.randn(2, n, 3) for n in (8, 4, 6, 7, 8, 6)],
    )
    acts = ncd.record(model, [(x, [0, 1]) for x in batches], "fc", view=view)
    pool = (lambda rows: rows.mean(1)) if view == "mean" else (lambda rows: rows[:, -1])
    assert_rows(acts, torch.cat([pool(model.fc(x)) for x in batches]))


def test_padding_that_a_convolution_uses_up_stays():
    model = nn.Sequential(nn.ZeroPad1d((1, 2)), nn.Conv1d(3, 5, 4), nn.Conv1d(5, 2, 1))
    x = torch.randn(4, 3, 9)
    assert_rows(ncd.record(model, [(x, LABELS)], "2"), model(x).mean(2))


def test_mixed_precision_is_rounding():
    model, ids = attending(lambda ids: ids == 0), torch.randint(1, 9, (4, 6)) * MASK
    with torch.autocast("cpu", torch.bfloat16):
        acts = ncd.record(model, [(ids, LABELS, {"position_mask": MASK})], "block")
    assert_rows(acts, means_alone(model, "block", unpadded(ids)), tolerance=0.05)
