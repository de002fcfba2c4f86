"""The architectures. No count of positions in any of them equals one of its counts of units."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.architectures import inputs

HEADS, HEAD, HIDDEN, INNER, CHANNELS, EXPERTS, BINS = 3, 22, 66, 52, 28, 13, 26
# Fused and gated projections have multiples of a width.
_UNITS = {HEADS, HEAD, HIDDEN, 2 * HIDDEN, 3 * HIDDEN, 4 * HIDDEN, INNER, 2 * INNER, CHANNELS}


@dataclass(frozen=True)
class Architecture:
    """A model's configuration, its inputs, and what is known of its shapes."""

    modality: str
    model_type: str
    config: dict[str, Any]
    batches: Callable[[], inputs.Batches]
    more_units: tuple[int, ...] = ()
    side: str = "right"
    pads_to: int = 1  # the model itself pads its tokens to a multiple of this

    @property
    def units(self) -> set[int]:
        """The sizes of the axes that hold units, heads among them."""
        return _UNITS | set(self.more_units)

    def build(self) -> torch.nn.Module:
        """The model, with weights so large that a leak stands far above rounding."""
        config = transformers.AutoConfig.for_model(self.model_type, **self.config)
        # Eager attention passes its weights through modules, which can then be recorded.
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        with torch.no_grad():
            for weight in model.parameters():
                if weight.ndim > 1:
                    weight.normal_(std=weight[0].numel() ** -0.5)
                else:
                    weight.add_(0.3 * torch.randn_like(weight))
        return model.eval()


_BLOCK = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "intermediate_size": INNER,
}
_TOKENS = {
    "vocab_size": inputs.VOCABULARY,
    "pad_token_id": inputs.PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_LLAMA = _BLOCK | {"num_key_value_heads": HEADS, "head_dim": HEAD}
# The experts' grouped product needs rows of a multiple of 16 bytes.
_MIXTRAL = _LLAMA | {"hidden_size": 2 * HIDDEN, "num_local_experts": EXPERTS}
_GPT = {"n_embd": HIDDEN, "n_layer": 1, "n_head": HEADS, "n_inner": INNER}
_T5 = {"d_model": HIDDEN, "d_kv": HEAD, "d_ff": INNER, "num_layers": 1, "num_heads": HEADS}
_BART = {"d_model": HIDDEN} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": HEADS, "ffn_dim": INNER}.items()
}
_VIT = _BLOCK | {"image_size": 16, "patch_size": 4}
_SWIN = {
    "image_size": 32,
    "embed_dim": HIDDEN,
    "depths": [2, 1],
    "num_heads": [3, 6],
    "window_size": 4,
}
_STAGES = {"hidden_sizes": [CHANNELS, HIDDEN], "depths": [1, 1]}
_VIDEO = _BLOCK | {"image_size": 8, "patch_size": 4}
_WAVE = _BLOCK | {
    "conv_dim": [CHANNELS] * 2,
    "conv_kernel": [10, 4],
    "conv_stride": [5, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def _text(model_type: str, config: dict[str, Any], **known: Any) -> Architecture:
    return Architecture("text", model_type, _TOKENS | config, inputs.text, **known)


def _translator(model_type: str, config: dict[str, Any]) -> Architecture:
    return Architecture(
        "text", model_type, _TOKENS | config, lambda: inputs.with_targets(inputs.text())
    )


def _vision(model_type: str, config: dict[str, Any], items: int, *units: int) -> Architecture:
    """`items` is the size of the first batch: the model's count of tokens, windows or rows."""
    side = config.get("image_size", 32)
    batches = partial(inputs.fixed, (3, side, side), (items, HEADS))
    return Architecture("vision", model_type, config, batches, units)


def _video(model_type: str, config: dict[str, Any], frames: int) -> Architecture:
    """One batch has as many clips as a clip has frames, and one as many as a frame has patches."""
    batches = partial(inputs.fixed, (frames, 3, 8, 8), (frames, 4))
    return Architecture("video", model_type, _VIDEO | config | {"num_frames": frames}, batches)


def _speech(
    name: str, model_type: str, config: dict[str, Any], *units: int
) -> dict[str, Architecture]:
    return {
        name + suffix: Architecture(
            "audio", model_type, _WAVE | config, partial(inputs.waves, padded), units
        )
        for suffix, padded in (("", True), ("-equal", False))
    }


def _transcriber(padded: bool) -> Architecture:
    front = {"num_conv_layers": 1, "conv_kernel_sizes": [5], "input_feat_per_channel": BINS}
    return Architecture(
        "audio",
        "speech_to_text",
        _TOKENS | _BART | front,
        lambda: inputs.with_targets(inputs.spectra(BINS, padded)),
    )


ARCHITECTURES = {
    "bert": _text("bert", _BLOCK),
    "roberta": _text("roberta", _BLOCK),
    "distilbert": _text(
        "distilbert", {"dim": HIDDEN, "n_layers": 1, "n_heads": HEADS, "hidden_dim": INNER}
    ),
    "albert": _text("albert", _BLOCK | {"num_hidden_layers": 2, "embedding_size": CHANNELS}),
    "deberta-v2": _text(
        "deberta-v2",
        _BLOCK
        | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    ),
    "mpnet": _text("mpnet", _BLOCK),
    "modernbert": _text("modernbert", _BLOCK | {"cls_token_id": 0, "sep_token_id": 2}),
    "longformer": _text("longformer", _BLOCK | {"attention_window": 4}, pads_to=4),
    "xlnet": _text("xlnet", {"d_model": HIDDEN, "n_layer": 1, "n_head": HEADS, "d_inner": INNER}),
    "gpt2": _text("gpt2", _GPT),
    "gpt2-left": _text("gpt2", _GPT, side="left"),
    "opt": _text("opt", _BLOCK | {"ffn_dim": INNER}),
    "bloom": _text("bloom", {"hidden_size": HIDDEN, "n_layer": 1, "n_head": HEADS}),
    "llama": _text("llama", _LLAMA),
    "llama-left": _text("llama", _LLAMA, side="left"),
    "qwen3": _text("qwen3", _LLAMA),
    "mixtral": _text("mixtral", _MIXTRAL, more_units=(EXPERTS,)),
    "mixtral-loop": _text(
        "mixtral", _MIXTRAL | {"experts_implementation": "eager"}, more_units=(EXPERTS,)
    ),
    "mamba": _text(
        "mamba",
        {"hidden_size": HIDDEN, "num_hidden_layers": 1, "state_size": 11, "time_step_rank": 30},
        more_units=(30 + 2 * 11,),
    ),
    "t5": _translator("t5", _T5),
    "bart": _translator("bart", _BART),
    "vit": _vision("vit", _VIT, 17),
    "deit": _vision("deit", _VIT, 18),
    "dinov2": _vision("dinov2", _VIT | {"mlp_ratio": 2}, 17),
    "beit": _vision("beit", _VIT | {"use_relative_position_bias": True}, 17),
    "swin": _vision("swin", _SWIN, 4, 6, 8 * HIDDEN),
    "swinv2": _vision("swinv2", _SWIN, 4, 6, 8 * HIDDEN, 512),
    "convnext": _vision("convnext", _STAGES | {"num_stages": 2}, 8, 4 * CHANNELS),
    "resnet": _vision("resnet", _STAGES | {"embedding_size": CHANNELS, "layer_type": "basic"}, 8),
    "segformer": _vision(
        "segformer",
        {
            "num_encoder_blocks": 2,
            "hidden_sizes": [HIDDEN, 2 * HIDDEN],
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [HEADS, HEADS],
            "mlp_ratios": [2, 2],
        },
        16,
    ),
    "clip": Architecture(
        "vision",
        "clip",
        {"text_config": _TOKENS | _BLOCK, "vision_config": _VIT, "projection_dim": CHANNELS},
        lambda: inputs.joined(inputs.text(), inputs.fixed((3, 16, 16), (7, 3))),
    ),
    **_speech("wav2vec2-group", "wav2vec2", {}),
    **_speech("wav2vec2-layer", "wav2vec2", _LAYER_NORM),
    **_speech("hubert", "hubert", {}),
    # Its gate has 8 units a head, and an even kernel would make 8 positions of 7 frames.
    **_speech("wavlm", "wavlm", _LAYER_NORM | {"num_conv_pos_embeddings": 5}, 8),
    "speech2text": _transcriber(padded=True),
    "speech2text-equal": _transcriber(padded=False),
    "whisper": Architecture(
        "audio",
        "whisper",
        _TOKENS
        | _BART
        | {"num_mel_bins": BINS, "max_source_positions": 7, "decoder_start_token_id": 0},
        lambda: inputs.with_targets(inputs.fixed((BINS, 14), (7, 3), "input_features")),
    ),
    "ast": Architecture(
        "audio",
        "audio-spectrogram-transformer",
        _BLOCK
        | {
            "patch_size": 4,
            "frequency_stride": 4,
            "time_stride": 4,
            "num_mel_bins": 8,
            "max_length": 16,
        },
        partial(inputs.fixed, (16, 8), (10, HEADS), "input_values"),
    ),
    "timesformer": _video("timesformer", {}, 5),
    "videomae": _video("videomae", {"tubelet_size": 2}, 8),
    "vivit": _video("vivit", {"tubelet_size": [2, 4, 4]}, 8),
}
