"""Hugging Face architectures that fold, pad or shift their items in ways of their own."""

import pytest
import torch

import ncd
from tests.capture.nets import LABELS, MASK, assert_rows, by_hand

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("longformer", ["encoder.layer.0", "encoder.layer.0.attention.self.query"]),
        ("opt", ["decoder.layers.0.activation_fn"]),
        ("qwen3", ["layers.0.self_attn.q_norm"]),
        ("mixtral", ["layers.0.mlp.gate", "layers.0.mlp.experts"]),
        ("timesformer", ["encoder.layer.0.temporal_attention"]),
        ("wav2vec2-layer", ["encoder.layers.0"]),
        ("speech2text-equal", ["encoder.layers.0", "decoder.layers.0"]),
    ],
)
def test_layers_equal_those_of_items_run_alone(name, layers):
    from benchmarks.architectures.judge import judge
    from benchmarks.architectures.models import ARCHITECTURES

    verdicts = judge(ARCHITECTURES[name], layers)
    assert [verdict[1:] for verdict in verdicts] == [("right", "")] * len(layers)


def test_left_padding_needs_position_ids():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    model, mask, ids = transformers.GPT2Model(config), MASK.flip(1), torch.randint(9, (4, 6))
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": LABELS}
    with pytest.raises(ncd.NcdError, match=r"Padding changes.*position_ids"):
        ncd.record(model, [batch], "ln_f")
    acts = ncd.record(model, [batch | {"position_ids": (mask.cumsum(1) - 1).clamp(0)}], "ln_f")
    alone = [by_hand(model, "ln_f", row[real][None]) for row, real in zip(ids, mask, strict=True)]
    assert_rows(acts, torch.cat([each.mean(1) for each in alone]))


def test_an_encoder_is_recorded_without_the_inputs_that_its_decoder_needs():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model, ids = transformers.T5Model(config), torch.randint(2, 9, (4, 6))
    batches = [{"input_ids": ids, "labels": LABELS}]
    expected = by_hand(model.encoder, "block.0", ids).mean(1)
    assert_rows(ncd.record(model, batches, "encoder.block.0"), expected)
    with pytest.raises(ncd.NcdError, match="needs `decoder_input_ids`"):
        ncd.record(model, batches, "decoder.block.0")


def test_a_decoder_that_would_read_the_labels_needs_its_inputs():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=20, d_model=16, **sizes)
    model, layer = transformers.BartForConditionalGeneration(config), "model.decoder.layers.0"
    ids, targets = torch.randint(3, 20, (2, 4, 6))
    batch = {"input_ids": ids, "labels": targets}
    with pytest.raises(ncd.NcdError, match="decoder_input_ids"):
        ncd.record(model, [batch], layer)
    assert len(ncd.record(model, [batch], "model.encoder.layers.0")) == 24
    shifted = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(targets)}
    acts = ncd.record(model, [batch | shifted], layer)
    assert_rows(acts, by_hand(model, layer, **batch).flatten(0, 1))
