import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import ncd
from tests.capture.nets import LABELS, assert_same_rows

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")
N = len(LABELS)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_axes_are_followed_when_every_size_is_the_same():
    model = nn.Sequential(
        nn.Conv1d(N, N, 1),
        nn.ReLU(),
        Apply(lambda x: x.transpose(1, 2).contiguous()),
        nn.GELU(),
        nn.Linear(N, N),
        Apply(lambda x: x.permute(1, 0, 2) * 2),
        nn.GRU(N, N),
    )
    x = torch.randn(N, N, N)
    acts = ncd.record(model, [(x, LABELS)], list("123456"))
    for layer, time_axis in zip("12345", (2, 1, 1, 1, 0), strict=True):
        assert_same_rows(acts, model[: int(layer) + 1](x).mean(time_axis), layer)
    assert_same_rows(acts, model(x)[0].mean(0), "6")


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_with_as_many_items_as_positions(batch_first):
    model, x = (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first).eval(),
        torch.randn(N, N, 8),
    )
    acts = ncd.record(model, [(x, LABELS)], ["norm2", "self_attn", "linear1"])
    assert_same_rows(acts, model(x).mean(int(batch_first)), "norm2", tolerance=1e-5)
    assert_same_rows(
        acts, model.self_attn(x, x, x)[0].mean(int(batch_first)), "self_attn", tolerance=1e-5
    )


def test_unsettled_axes_are_refused_and_the_named_view_settles_them():
    linear, x = nn.Sequential(nn.Linear(3, 5)), torch.randn(N, N, 3)
    with pytest.raises(ncd.NcdError, match=r"view='channels_last'.*view='sequence_first'"):
        ncd.record(linear, [(x, LABELS)], "0")
    assert_same_rows(
        ncd.record(linear, [(x, LABELS)], "0", view="sequence_first"), linear(x).mean(0), "0"
    )

    plain, x = nn.Sequential(nn.Identity(), nn.Tanh()), torch.randn(N, 6, 3)
    with pytest.raises(ncd.NcdError, match=r"view='channels_first'.*view='channels_last'"):
        ncd.record(plain, [(x, LABELS)], "0")
    acts = ncd.record(
        plain, [(x, LABELS)], "*", view={"*": "max:channels_first", "1": "channels_last"}
    )
    assert_same_rows(acts, x.amax(2), "0")
    assert_same_rows(acts, x.tanh().mean(1), "1")


def test_axes_that_the_trace_loses_are_not_guessed():
    model = nn.Sequential(nn.Conv1d(5, 5, 1), Apply(lambda x: torch.from_numpy(x.numpy()).mT))
    with pytest.raises(ncd.NcdError, match="does not settle"):
        ncd.record(model, [(torch.randn(N, 5, 5), LABELS)], "1")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 3)

    def forward(self, input_ids, attention_mask=None, decoder_input_ids=None):
        return self.embed(input_ids if decoder_input_ids is None else decoder_input_ids)


MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 1, 0]])


@pytest.mark.parametrize(
    ("view", "pool"),
    [
        (None, lambda x: x.mean(0)),
        ("max", lambda x: x.amax(0)),
        ("first", lambda x: x[0]),
        ("last", lambda x: x[-1]),
    ],
)
def test_pooling_leaves_out_padding_on_either_side(view, pool):
    model, ids = Tokens(), torch.randint(1, 10, (N, 4)) * MASK
    model.embed.weight.data[0] = torch.nan
    acts = ncd.record(
        model, [{"input_ids": ids, "attention_mask": MASK, "labels": LABELS}], "embed", view=view
    )
    assert_same_rows(acts, torch.stack([pool(model.embed(row[row > 0])) for row in ids]), "embed")


def test_positions_drop_what_labels_or_the_mask_mark():
    model, ids, labels = Tokens(), torch.randint(10, (N, 4)), torch.arange(16).reshape(N, 4) % 3
    labels[0, 0] = -100
    batch = {
        "input_ids": ids,
        "attention_mask": MASK,
        "labels": labels,
        "doc": [5, 6, 7, 8],
        "word": ids,
    }
    acts = ncd.record(model, [batch], "embed", groups=["doc", "word"])
    keep = (labels >= 0) & (MASK > 0)
    assert_same_rows(acts, model.embed(ids[keep]), "embed")
    assert acts.samples[["item", "position"]].values.tolist() == keep.nonzero().tolist()
    assert acts.codes.tolist() == labels[keep].tolist()
    assert acts.samples["word"].tolist() == ids[keep].tolist()
    assert (acts.samples["doc"] == acts.samples["item"] + 5).all()

    spread = ncd.record(
        model,
        [{"input_ids": ids, "attention_mask": MASK, "labels": LABELS}],
        "embed",
        view="positions",
    )
    assert_same_rows(spread, model.embed(ids[MASK > 0]), "embed")
    assert spread.codes.tolist() == LABELS[MASK.nonzero()[:, 0]].tolist()


def test_positions_of_channels_first_and_sequence_first_layers():
    labels = torch.arange(N * 5).reshape(N, 5)
    conv, x = nn.Sequential(nn.Conv1d(2, 5, 1)), torch.randn(N, 2, 5)
    assert_same_rows(
        ncd.record(conv, [(x, labels)], "0"), conv(x).transpose(1, 2).flatten(0, 1), "0"
    )
    rnn, x = nn.Sequential(nn.RNN(2, 3)), torch.randn(5, N, 2)
    assert_same_rows(
        ncd.record(rnn, [(x, labels)], "0"), rnn(x)[0].transpose(0, 1).flatten(0, 1), "0"
    )
    with pytest.raises(ncd.NcdError, match=r"\(4, 4\).*positions \(5,\)"):
        ncd.record(rnn, [(x, labels[:, :4])], "0")


def test_a_class_mask_is_brought_to_the_layers_grid():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, stride=3), nn.ReLU(), nn.MaxPool2d(2))
    x, mask = torch.randn(N, 1, 6, 12), torch.randint(-1, 3, (N, 6, 12))
    with pytest.raises(ncd.NcdError, match="view='pixels'"):
        ncd.record(model, [(x, mask)], "1")
    acts, centres = ncd.record(model, [(x, mask)], "1", view="pixels"), mask[:, 1::3, 1::3]
    assert_same_rows(acts, model[:2](x).movedim(1, -1)[centres >= 0], "1")
    assert acts.codes.tolist() == centres[centres >= 0].tolist()
    with pytest.raises(ncd.NcdError, match="record them apart"):
        ncd.record(model, [(x, mask)], ["1", "2"], view="pixels")


@pytest.mark.parametrize("kind", ["packed", "nested"])
def test_packed_and_nested_tensors(kind):
    x, lengths = torch.randn(N, 6, 3), [2, 5, 1, 3]
    items = [item[:length] for item, length in zip(x, lengths, strict=True)]
    if kind == "packed":
        model = nn.Sequential(nn.GRU(3, 2))
        inputs, rows = (
            pack_padded_sequence(x, lengths, True, False),
            [model(item)[0] for item in items],
        )
    else:
        model = nn.Sequential(nn.Linear(3, 2))
        inputs, rows = (
            torch.nested.nested_tensor(items, layout=torch.jagged),
            [model(item) for item in items],
        )
    assert_same_rows(
        ncd.record(model, [(inputs, LABELS)], "0"), torch.stack([r.mean(0) for r in rows]), "0"
    )
    ragged = [list(range(length)) for length in lengths]
    padded = np.array([row + [-100] * (6 - len(row)) for row in ragged])
    for labels in (ragged, padded):
        acts = ncd.record(model, [(inputs, labels)], "0")
        assert_same_rows(acts, torch.cat(rows), "0")
        assert acts.codes.tolist() == acts.samples["position"].tolist()


@pytest.mark.parametrize(
    "pack", [pack_sequence, lambda items: torch.nested.nested_tensor(items, layout=torch.jagged)]
)
def test_ragged_positions_are_never_taken_for_units(pack):
    model, items = nn.Sequential(nn.Identity()), [torch.rand(size) for size in (4, 3, 2, 2)]
    means = torch.stack([item.mean(0, keepdim=True) for item in items])
    assert_same_rows(ncd.record(model, [(pack(items), LABELS)], "0"), means)
    acts = ncd.record(model, [(pack(items), LABELS)], "0", view="positions")
    assert_same_rows(acts, torch.cat(items)[:, None])
    blocks = [torch.rand(len(item), 4, 5) for item in items]
    with pytest.raises(ncd.NcdError, match=r"has the shape \(4, 5\).*which axes hold units"):
        ncd.record(model, [(pack(blocks), LABELS)], "0", view="max")


@pytest.mark.parametrize("masked", [False, True])
def test_padding_that_changes_real_frames_is_noticed_on_the_first_padded_batch(masked):
    model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 10, 10), nn.GroupNorm(4, 4))
    wave, labels = torch.randn(N, 400), torch.zeros(N, 40, dtype=int)
    short, real = wave.clone(), torch.ones(N, 400)
    short[2, 100:] = real[2, 100:] = 0
    labels[2, 10:] = -100
    batches = [
        ({"wave": x} | ({"attention_mask": mask} if masked else {}), labels)
        for x, mask in ((wave, real * 0 + 1), (short, real))
    ]
    options = {"forward": lambda m, inputs: m(inputs["wave"])}
    with pytest.raises(ncd.NcdError, match=r"Padding changes layer '2'.*batch size of 1"):
        ncd.record(model, batches, "2", **options)
    assert len(ncd.record(model, batches, "1", **options)) == 260
    assert len(ncd.record(model, batches, "2", check_rows=False, **options)) == 260


def test_a_view_object_gets_items_positions_units():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 1)), torch.randn(N, 1, 3, 5)
    acts = ncd.record(model, [(x, LABELS)], "0", view=lambda values, mask: values[:, 1, 2])
    assert_same_rows(acts, model(x)[:, :, 1, 2], "0")
