"""Padding is left out of the rows wherever it is signalled, or else refused."""

import math
from types import SimpleNamespace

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
    count_passes,
    means_alone,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("error::ncd.NcdWarning")


def pooling(real):
    """A model that pools the positions that `real` makes of its second input."""

    def run(net, x, *others, **named):
        given = [*others, *named.values()]
        mask = real(given[0], x.shape[1]) if given else torch.ones(x.shape[:2], dtype=bool)
        return (net.fc(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return Net(run, fc=nn.Linear(3, 5))


SIGNALS = {
    "valid": (MASK, lambda mask, _: mask),
    "weights": (MASK.float(), lambda mask, _: mask > 0),
    "padding_mask": (~MASK, lambda mask, _: ~mask),
    "bias": (torch.zeros(4, 6).masked_fill(~MASK, -torch.inf), lambda mask, _: mask == 0),
    "src_mask": (MASK[:, None], lambda mask, _: mask[:, 0]),
    "attn_mask": (
        MASK[:, None, None] & torch.ones(6, 6).tril().bool(),
        lambda m, _: m[:, 0].any(1),
    ),
    "text_len": (LENGTHS[:, None], lambda n, size: torch.arange(size) < n),
    "lengths": (LENGTHS, lambda n, size: torch.arange(size) < n[:, None]),
    "counts": (LENGTHS.tolist(), lambda n, size: torch.arange(size) < torch.tensor(n)[:, None]),
    "wav_lens": (LENGTHS / 6, lambda n, size: torch.arange(size) < (n * size).round()[:, None]),
}


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("name", SIGNALS)
def test_masks_and_lengths_under_any_name(name, by_name, filled):
    signal, real = SIGNALS[name]
    model, x = pooling(real), torch.randn(4, 6, 3)
    x = x.masked_fill(~MASK[..., None], 7) if filled else x
    inputs = {"x": x, name: signal} if by_name else (x, signal)
    whole = {"x": x[:1], name: signal[:1]} if by_name else (x[:1], signal[:1])
    acts = ncd.record(model, [(inputs, LABELS), (whole, LABELS[:1])], "fc")
    assert_rows(acts, means_alone(model, "fc", [*unpadded(x), x[0]]))


@pytest.mark.parametrize(
    "other",
    [
        {"token_type_ids": (~MASK).long()},
        {"speaker": torch.tensor([1, 2, 6, 3])},
        {"speaker": torch.tensor([1, 2, 4, 3])},
        {"is_prompt": torch.arange(6) < torch.tensor([2, 3, 4, 1])[:, None]},
        {"hidden_mask": torch.eye(6)[1:5].bool()},
    ],
)
def test_inputs_that_only_look_like_padding(other):
    def run(net, x, **others):
        return net.fc(x) + next(iter(others.values())).reshape(len(x), -1, 1)

    model, x = Net(run, fc=nn.Linear(3, 5)), torch.randn(4, 6, 3)
    assert_rows(ncd.record(model, [({"x": x} | other, LABELS)], "fc"), model.fc(x).mean(1))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_padding_index_of_an_embedding(side):
    model = nn.Sequential(nn.Embedding(9, 4, padding_idx=1), nn.Linear(4, 5))
    items = [torch.randint(2, 9, (n,)) for n in LENGTHS]
    items[0][2] = 1  # within an item it stands for an unknown word
    ids = pad_sequence(items, True, 1, side)
    assert_rows(ncd.record(model, [(ids, LABELS)], "1"), means_alone(model, "1", items))


def test_a_padding_index_that_stands_for_unknown_in_a_table():
    model = nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))
    table = torch.tensor([[1, 2, 0], [2, 1, 1], [0, 1, 0], [1, 0, 2]])
    assert_rows(ncd.record(model, [(table, LABELS)], "0"), model[0](table).mean(1))
    with pytest.raises(ncd.NcdError, match="may be padding"):
        ncd.record(model, [(table[:2], LABELS[:2])], "0")
    assert_rows(ncd.record(model, [(table[:2], LABELS[:2])], "2"), model(table[:2]))


def test_a_mask_overrules_the_padding_index():
    """Where the end token is also the padding token, it is still a real position."""
    model = Net(lambda net, input_ids, attention_mask: net.e(input_ids), e=nn.Embedding(9, 4, 0))
    ids = torch.randint(1, 9, (4, 6)) * (torch.arange(6) < LENGTHS[:, None] - 1)
    acts = ncd.record(model, [{"input_ids": ids, "attention_mask": MASK, "label": LABELS}], "e")
    assert_rows(acts, torch.stack([model.e(item).mean(0) for item in unpadded(ids)]))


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


def test_words_of_letters():
    def run(net, ids):
        return net.words((net.letters(ids) * (ids > 0)[..., None]).sum(2))

    model = Net(run, letters=nn.Embedding(9, 3, padding_idx=0), words=nn.Linear(3, 5))
    ids = torch.randint(1, 9, (4, 6, 3)) * MASK[..., None]
    ids[:, 1, 2] = 0
    acts = ncd.record(model, [(ids, LABELS)], ["letters", "words"])
    assert_rows(acts, torch.stack([model.letters(item[item > 0]).mean(0) for item in ids]))
    assert_rows(acts, means_alone(model, "words", unpadded(ids)), "words")


def test_two_sequences_of_one_width_with_their_own_lengths():
    model = Net(lambda net, a, len_a, b, len_b: net.e(a) + net.e(b), e=nn.Embedding(9, 3))
    ids, masks = torch.randint(1, 9, (2, 4, 6)), (MASK, MASK.flip(0))
    inputs = (ids[0] * masks[0], LENGTHS, ids[1] * masks[1], LENGTHS.flip(0))
    acts = ncd.record(model, [(inputs, LABELS)], "e")
    for layer, own, mask in zip(acts, ids, masks, strict=True):
        assert_rows(acts, torch.stack([model.e(row).mean(0) for row in unpadded(own, mask)]), layer)


def test_lengths_are_not_taken_for_those_of_another_axis():
    model = Net(lambda net, x, lengths: net.c(x), c=nn.Conv2d(1, 5, 1))
    x = torch.rand(4, 1, 4, 6) * MASK[:, None, None]
    expected = [item[..., :n].mean((1, 2)) for item, n in zip(model.c(x), LENGTHS, strict=True)]
    acts = ncd.record(model, [({"x": x, "lengths": LENGTHS}, LABELS)], "c")
    assert_rows(acts, torch.stack(expected))


def test_images_with_their_sizes():
    model = Net(lambda net, x, image_sizes: net.c(x), c=nn.Conv2d(3, 5, 1))
    images = [torch.rand(3, *size) for size in ((4, 6), (2, 3), (5, 2), (3, 3))]
    x = torch.stack([functional.pad(i, (0, 6 - i.shape[2], 0, 5 - i.shape[1])) for i in images])
    acts = ncd.record(model, [((x, torch.tensor([i.shape[1:] for i in images])), LABELS)], "c")
    assert_rows(acts, torch.stack([model.c(image).mean((1, 2)) for image in images]))


def test_images_with_a_mask_of_pixels():
    model = Net(lambda net, pixel_values, pixel_mask: net.c(pixel_values), c=nn.Conv2d(4, 5, 1))
    x, mask = torch.randn(4, 4, 4, 4), torch.ones(4, 4, 4)
    mask[1, 2:], mask[2, :, 1:] = 0, 0
    expected = [item[:, real > 0].mean(1) for item, real in zip(model.c(x), mask, strict=True)]
    batch = {"pixel_values": x, "pixel_mask": mask, "labels": LABELS}
    assert_rows(ncd.record(model, [batch], "c"), torch.stack(expected))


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


def test_each_of_two_sequences_gets_its_own_mask():
    def run(net, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask=None):
        return net.source(input_ids).sum() + net.target(decoder_input_ids).sum()

    model = Net(run, source=nn.Embedding(9, 3), target=nn.Embedding(9, 3))
    ids, others = torch.randint(9, (2, 4, 6))
    batch = {"input_ids": ids, "attention_mask": MASK, "decoder_input_ids": others}
    for mask in (MASK.flip(0), None):
        acts = ncd.record(model, [(batch | {"decoder_attention_mask": mask}, LABELS)], "*")
        targets = others if mask is None else unpadded(others, mask)
        for layer, items in (("source", unpadded(ids)), ("target", targets)):
            embed = model.get_submodule(layer)
            assert_rows(acts, torch.stack([embed(item).mean(0) for item in items]), layer)


def test_a_text_mask_is_not_applied_to_an_image_tower():
    def run(net, x, image, attention_mask):
        return net.text(x), net.vision(image.flatten(2).mT)

    model = Net(run, text=nn.Linear(3, 2), vision=nn.Linear(3, 2))
    x, image = torch.randn(4, 6, 3), torch.randn(4, 3, 1, 6)
    acts = ncd.record(model, [({"x": x, "image": image, "attention_mask": MASK}, LABELS)], "*")
    assert_rows(acts, model.vision(image.flatten(2).mT).mean(1), "vision")
    assert_rows(acts, torch.stack([model.text(item).mean(0) for item in unpadded(x)]), "text")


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
    for layer in acts:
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


def test_a_plugin_view_works_where_the_built_in_does():
    model = Net(lambda net, x, attention_mask: net.fc(x[:, ::2]), fc=nn.Linear(3, 5))
    x, labels = torch.randn(4, 6, 3), torch.where(MASK[:, ::2], 1, -100)
    batches = [({"x": x, "attention_mask": MASK}, labels)]
    for view in ("positions", lambda values, mask: values):
        assert_rows(ncd.record(model, batches, "fc", view=view), model.fc(x[:, ::2])[labels > 0])


def test_mixed_precision_is_rounding():
    model, ids = attending(lambda ids: ids == 0), torch.randint(1, 9, (4, 6)) * MASK
    with torch.autocast("cpu", torch.bfloat16):
        acts = ncd.record(model, [(ids, LABELS, {"position_mask": MASK})], "block")
    assert_rows(acts, means_alone(model, "block", unpadded(ids)), tolerance=0.05)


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


def test_the_checks_cost_a_few_passes_however_many_batches_there_are():
    model, batches = pooling(lambda mask, _: mask), []
    for size in torch.randint(8, 200, (300,)).tolist():
        mask = torch.arange(size) < torch.randint(1, size + 1, (4, 1))
        batches.append(({"x": torch.randn(4, size, 3), "attention_mask": mask}, LABELS))
    passes = count_passes(model)
    ncd.record(model, batches, "fc")
    assert 300 < len(passes) <= 315
