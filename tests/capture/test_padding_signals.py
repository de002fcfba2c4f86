"""Masks, lengths and padding indices say which positions are real."""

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


@pytest.mark.parametrize("layers", ["fc", ["fc", "tower"]])
def test_padding_is_noticed_in_a_model_that_fails_after_the_layers(layers):
    def run(net, x, z, **_):
        net.fc(x), net.tower(z)
        raise ValueError("The decoder has no inputs.")

    model, x = Net(run, fc=nn.Linear(3, 5), tower=nn.Linear(7, 5)), torch.randn(4, 6, 3)
    batch, zeros = {"x": x, "z": torch.randn(4, 7), "labels": LABELS}, x * MASK[..., None]
    expected = torch.stack([model.fc(item).mean(0) for item in unpadded(x)])
    for clear in ({"lengths": LENGTHS}, {"n": LENGTHS, "x": zeros}, {"kept": MASK, "x": zeros}):
        assert_rows(ncd.record(model, [batch | clear], layers), expected)
    for unclear in ({"n": LENGTHS}, {"kept": MASK}, {"x": zeros}):
        with pytest.raises(ncd.NcdError, match="'position_mask' that is all true"):
            ncd.record(model, [batch | unclear], layers)
        whole = batch | unclear | {"position_mask": MASK | True}
        assert_rows(ncd.record(model, [whole], layers), model.fc(whole["x"]).mean(1))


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


def test_the_checks_cost_a_few_passes_however_many_batches_there_are():
    model, batches = pooling(lambda mask, _: mask), []
    for size in torch.randint(8, 200, (300,)).tolist():
        mask = torch.arange(size) < torch.randint(1, size + 1, (4, 1))
        batches.append(({"x": torch.randn(4, size, 3), "attention_mask": mask}, LABELS))
    passes = count_passes(model)
    ncd.record(model, batches, "fc")
    assert 300 < len(passes) <= 315
