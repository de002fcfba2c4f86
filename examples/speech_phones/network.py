"""The phone network: the papers' three dense layers, after their convolutions or an encoder."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import ncd

from .features import CONTEXT, with_context

WINDOW = 2 * CONTEXT + 1
DENSE_LAYERS = 3
CHUNK = 512


class PhoneNetwork(nn.Module):
    """From the features of frames to logits of phones. `dense` holds all that is dissected."""

    def __init__(self, inputs: int, classes: int, width: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number in range(1, DENSE_LAYERS + 1):
            layers[f"linear{number}"] = nn.Linear(inputs, width)
            layers[f"FC{number}"] = nn.ReLU()
            layers[f"dropout{number}"] = nn.Dropout(0.4)
            inputs = width
        layers["output"] = nn.Linear(width, classes)
        self.dense = nn.Sequential(layers)

    @property
    def layers(self) -> list[str]:
        """The names of the ReLUs, in order."""
        return [name for name, each in self.dense.named_children() if isinstance(each, nn.ReLU)]

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    def dense_inputs(self, features: np.ndarray, wanted: np.ndarray) -> Iterator[torch.Tensor]:
        """What `dense` receives for the wanted frames of an utterance, in chunks."""
        raise NotImplementedError

    @torch.no_grad()
    def log_posteriors(self, acts: ncd.Activations) -> np.ndarray:
        """Sample × class, from a recording of the last ReLU."""
        last = torch.tensor(acts[self.layers[-1]].values, device=self.device)
        return self.dense[-1](last).log_softmax(dim=1).cpu().numpy()


class AfterEncoder(PhoneNetwork):
    """The dense layers on an encoder's hidden states, joined and standardised."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, inputs: int, classes: int, width: int = 1024) -> None:
        super().__init__(inputs, classes, width)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))

    def standardised(self, states: torch.Tensor) -> torch.Tensor:
        """States on the scale of the training frames."""
        return (states - self.centre) / self.spread

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """Logits for the states of frames."""
        return self.dense(self.standardised(states))

    def dense_inputs(self, features: np.ndarray, wanted: np.ndarray) -> Iterator[torch.Tensor]:
        """The standardised states of the wanted frames."""
        for start in range(0, len(features), CHUNK):
            if len(rows := features[start : start + CHUNK][wanted[start : start + CHUNK]]):
                yield self.standardised(torch.from_numpy(rows).to(self.device))


class PapersCnn(PhoneNetwork):
    """Two convolutions over 11 frames of 120 features, and then the dense layers."""

    def __init__(self, classes: int, width: int = 1024) -> None:
        first, second = max(width // 32, 4), max(width // 16, 8)
        # Pooling before the ReLU gives the same values as after it, for less work.
        convolutions = nn.Sequential(
            nn.Conv2d(1, first, (3, 5)),
            nn.MaxPool2d((1, 3)),
            nn.ReLU(),
            nn.Conv2d(first, second, (3, 5)),
            nn.MaxPool2d((1, 2)),
            nn.ReLU(),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        super().__init__(7 * 17 * second, classes, width)
        self.convolutions = convolutions

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Logits for windows of 11 frames × 120 features."""
        return self.dense(self.convolutions(windows[:, None]).permute(0, 2, 3, 1).flatten(1))

    def dense_inputs(self, features: np.ndarray, wanted: np.ndarray) -> Iterator[torch.Tensor]:
        """Neighbouring windows overlap, so the utterance is convolved once, not once per window."""
        padded = torch.from_numpy(with_context(features)).to(self.device)
        for start in range(0, len(features), CHUNK):
            keep = torch.from_numpy(np.flatnonzero(wanted[start : start + CHUNK]))
            if len(keep):
                with torch.no_grad():
                    maps = self.convolutions(padded[None, None, start : start + CHUNK + WINDOW - 1])
                rows = maps[0].permute(1, 2, 0).flatten(1)
                yield rows[keep[:, None] + torch.arange(7)].flatten(1)


def best_device() -> torch.device:
    """The GPU if there is one."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
