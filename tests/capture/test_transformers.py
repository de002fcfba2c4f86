"""Hugging Face models against hand-written extractions: tiny random ones, and the real ones."""

from functools import partial

import numpy as np
import pytest
import torch

import ncd
from tests.capture import nets

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.filterwarnings("error::ncd.NcdWarning"),
    pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.pretrained)]),
]
assert_rows = partial(nets.assert_rows, tolerance=1e-4, rtol=1e-4)


def build(real, name, kind, **tiny):
    model = getattr(transformers, f"{kind}Model")
    if real:
        return model.from_pretrained(name).eval().requires_grad_(False)
    return model(getattr(transformers, f"{kind}Config")(**tiny)).eval().requires_grad_(False)


def test_resnet(real):
    model = build(
        real, "microsoft/resnet-50", "ResNet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    )
    x = torch.randn(3, 3, 64, 64)
    # The residual is added in place to the output of `layer`.
    layers = [
        "encoder.stages.*[0-9].activation",
        "encoder.stages.0.layers.0.layer",
        "encoder.stages.1",
        "pooler",
    ]
    acts = ncd.record(model, [{"pixel_values": x, "labels": [0, 1, 0]}], layers)
    output = model(x, output_hidden_states=True)
    block = model.encoder.stages[0].layers[0]
    assert_rows(
        acts, block.layer(output.hidden_states[0]).mean((2, 3)), "encoder.stages.0.layers.0.layer"
    )
    assert_rows(
        acts, block(output.hidden_states[0]).mean((2, 3)), "encoder.stages.0.layers.0.activation"
    )
    assert_rows(acts, output.hidden_states[2].mean((2, 3)), "encoder.stages.1")
    assert_rows(acts, output.pooler_output.flatten(1), "pooler")


def test_distilbert(real, tmp_path):
    name = "distilbert/distilbert-base-uncased"
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "cat",
        "##s",
        "sleep",
        "un",
        "##furl",
        "##ed",
        "a",
        "flag",
    ]
    model = build(
        real,
        name,
        "DistilBert",
        vocab_size=len(pieces),
        dim=8,
        n_layers=2,
        n_heads=2,
        hidden_dim=16,
    )
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    tokenizer = transformers.DistilBertTokenizerFast.from_pretrained(name if real else tmp_path)
    words = [["the", "cats", "unfurled", "a", "flag"], ["cats", "sleep"]]
    tags = [["DET", "NOUN", "VERB", "DET", "NOUN"], ["NOUN", "VERB"]]
    classes = ["DET", "NOUN", "VERB"]
    encoded = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    inputs = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    labels = ncd.labels.from_word_ids(encoded, tags, classes=classes)
    layers = ["transformer.layer.1", "transformer.layer.*.ffn.activation"]
    per_word = ncd.record(model, [{**inputs, "labels": labels}], layers, classes=classes)
    pooled = ncd.record(model, [{**inputs, "labels": [0, 1]}], layers)

    rows, means = [], []
    for sentence in words:
        ids = tokenizer(" ".join(sentence), return_tensors="pt")["input_ids"]
        hidden = model(ids, output_hidden_states=True).hidden_states[2][0]
        starts = np.cumsum([1] + [len(tokenizer.tokenize(word)) for word in sentence])[:-1]
        rows.append(hidden[starts])
        means.append(hidden.mean(0))
    assert_rows(per_word, torch.cat(rows), "transformer.layer.1")
    assert_rows(pooled, torch.stack(means), "transformer.layer.1")
    assert per_word.samples["label"].tolist() == tags[0] + tags[1]

    square = torch.randint(5, len(pieces), (4, 4))
    acts = ncd.record(model, [{"input_ids": square, "labels": [0, 1, 0, 1]}], layers)
    assert_rows(
        acts,
        model(square, output_hidden_states=True).hidden_states[2].mean(1),
        "transformer.layer.1",
    )


def test_wav2vec2(real):
    model = build(
        real,
        "facebook/wav2vec2-base-960h",
        "Wav2Vec2",
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_conv_pos_embedding_groups=2,
    )
    wave = torch.randn(2, 16_000)
    framing = {"stride": 0.02, "window": 0.025}
    frames = ncd.labels.frame_count(1.0, **framing)
    labels = ncd.labels.from_intervals([(0, 0.5, 0), (0.5, 1, 1)], frames, **framing)
    layers = ["feature_extractor", "encoder.layers.0"]
    acts = ncd.record(model, [(wave, np.stack([labels] * 2))], layers)
    assert acts.codes.tolist() == ([0] * 25 + [1] * 24) * 2
    assert_rows(
        acts, model.feature_extractor(wave).transpose(1, 2).flatten(0, 1), "feature_extractor"
    )
    assert_rows(
        acts,
        model(wave, output_hidden_states=True).hidden_states[1].flatten(0, 1),
        "encoder.layers.0",
    )
    with pytest.raises(ncd.NcdError, match=r"\(2, 50\).*\(49,\)"):
        ncd.record(model, [(wave, torch.zeros(2, 50))], layers)

    wave[1, 5000:] = 0
    for mask in ({}, {"attention_mask": (wave != 0).long()}):
        with pytest.raises(ncd.NcdError, match="Padding changes"):
            ncd.record(model, [{"input_values": wave, **mask, "labels": [0, 1]}], layers)


def test_whisper_encoder(real):
    encoder = build(
        real,
        "openai/whisper-tiny",
        "Whisper",
        d_model=12,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=8,
        decoder_ffn_dim=8,
    ).encoder
    features = torch.randn(1, 80, 3000)
    labels = ncd.labels.from_intervals(
        [(0.01, 1.01, 0), (1.01, 2.01, 1)], 1500, stride=0.02, offset=-0.01
    )
    acts = ncd.record(encoder, [(features, labels[None])], ["conv2", "layers.0"])
    assert acts.samples["position"].tolist() == list(range(1, 101))
    convolved = encoder.conv2(torch.nn.functional.gelu(encoder.conv1(features)))
    assert_rows(acts, convolved[0].T[1:101], "conv2")
    assert_rows(
        acts, encoder(features, output_hidden_states=True).hidden_states[1][0, 1:101], "layers.0"
    )
