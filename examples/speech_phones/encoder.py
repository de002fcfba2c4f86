"""A frozen, pretrained speech encoder, whose hidden states `ncd.record` collects."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

import ncd

from .corpus import RATE
from .network import best_device

# A longer clip is heard in windows, each with context on both sides. Whisper takes at most 30 s.
WINDOW_SECONDS = 20
CONTEXT_SECONDS = 2
# The default layers, as shares of the depth: where phones were told apart best.
WHISPER_DEPTHS = (2 / 3, 5 / 6, 1.0)
WAV2VEC2_DEPTHS = (1 / 4, 1 / 2, 2 / 3)


class Encoder:
    """wav2vec2 and its kin, or Whisper, from Hugging Face or from a folder.

    Frame i is centred on `(i + 0.5) × frame_seconds`. Layers count the transformer's blocks from 1.
    """

    def __init__(self, name: str, layers: Sequence[int] = ()) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        model, self._extractor = _load(self.name)
        depth = model.config.num_hidden_layers
        if model.config.model_type == "whisper":
            self._model: nn.Module = _AnyLength(model.encoder)
            self._hop = self._field = 2 * self._extractor.hop_length
            self._lead = 0  # Whisper pads its input, and centres frame 0 on the first sample.
            depths = WHISPER_DEPTHS
        else:
            self._model, strides = model, model.config.conv_stride
            steps = [math.prod(strides[:index]) for index in range(len(strides))]
            self._field = 1 + int(np.dot(np.subtract(model.config.conv_kernel, 1), steps))
            self._hop, self._lead = math.prod(strides), self._field // 2
            depths = WAV2VEC2_DEPTHS
        self.layers = sorted(set(layers) or {max(1, round(share * depth)) for share in depths})
        if not 1 <= self.layers[0] <= self.layers[-1] <= depth:
            raise ncd.NcdError(f"{name} has the layers 1 to {depth}, and not all of {self.layers}.")
        blocks = next(
            path
            for path, module in self._model.named_modules()
            if isinstance(module, nn.ModuleList) and path.endswith("encoder.layers")
        )
        self._names = [f"{blocks}.{number - 1}" for number in self.layers]
        self._model.to(best_device())
        self.frame_seconds = self._hop / RATE

        try:
            trial = self.record({"silence": np.zeros(RATE, np.float32)})
        except ncd.NcdError as error:
            raise ncd.NcdError(f"{name} does not work as wav2vec2 does. ({error})") from error
        self.weights = str(trial.provenance.weights)
        self.width = sum(trial[layer].sizes["unit"] for layer in trial.layers)

    def record(self, clips: Mapping[str, np.ndarray], store: Path | None = None) -> ncd.Activations:
        """A sample for each frame of the clips. The group `clip` has their keys."""
        # `record` runs its first batch several times, so that is a short one, and is left out.
        inputs, labels, groups = next(self._batches("trial", np.zeros(RATE // 10, np.float32)))
        batches = (batch for key, clip in clips.items() for batch in self._batches(key, clip))
        return ncd.record(
            self._model,
            chain([(inputs, labels - 1, groups)], batches),
            self._names,
            view="positions:channels_last",
            groups="clip",
            store=store,
            # Each window runs alone and unpadded, which is what the check would try.
            check_rows=False,
        )

    def _batches(self, key: str, clip: np.ndarray) -> Iterator[tuple]:
        """A window at a time. Its context gets a negative label, and so is not recorded."""
        hop, frames = self._hop, max(1, round(len(clip) / self._hop))
        windows = math.ceil(frames * hop / (WINDOW_SECONDS * RATE))
        context = CONTEXT_SECONDS * RATE // hop
        padded = np.pad(clip, (self._lead, hop + self._field))
        for kept in np.array_split(np.arange(frames), windows):
            first, stop = max(0, kept[0] - context), min(frames, kept[-1] + 1 + context)
            start, length = first * hop + hop // 2, (stop - first - 1) * hop + self._field
            labels = np.where(np.isin(np.arange(first, stop), kept), 0, -1)
            yield self._input(padded[start : start + length]), labels[None], {"clip": [key]}

    def _input(self, samples: np.ndarray) -> torch.Tensor:
        inputs = self._extractor(samples, sampling_rate=RATE, padding=False, return_tensors="pt")
        return inputs[self._extractor.model_input_names[0]]


class _AnyLength(nn.Module):
    """Whisper's encoder on a clip as it is. Its own `forward` pads every clip to 30 s."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, spectrogram: torch.Tensor) -> torch.Tensor:
        encoder, gelu = self.encoder, nn.functional.gelu
        states = gelu(encoder.conv2(gelu(encoder.conv1(spectrogram)))).transpose(1, 2)
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        for block in encoder.layers:
            states = block(states, None)
        return states


def _load(name: str) -> tuple[Any, Any]:
    """The model without any head, and its feature extractor. No code comes with either."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "whisper" and not hasattr(config, "conv_stride"):
            raise ncd.NcdError(
                f"{name} is a {config.model_type} model. Give wav2vec2 or one of its kin "
                "(HuBERT, WavLM, XLS-R, data2vec), Whisper, or `cnn`."
            )
        # Masking is for training. Its vector would be made at random, and change the fingerprint.
        config.mask_time_prob = config.mask_feature_prob = 0
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ncd.NcdError(
            f"Cannot load the encoder {name!r}. Give a model of Hugging Face, a folder that "
            f"`save_pretrained` wrote with its feature extractor, or `cnn`. ({error})"
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("decoder.")):
        raise ncd.NcdError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if extractor.sampling_rate != RATE:
        raise ncd.NcdError(f"{name} takes audio at {extractor.sampling_rate} Hz, not at {RATE}.")
    return model, extractor
