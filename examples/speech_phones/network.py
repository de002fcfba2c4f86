"""The papers' CNN."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from .features import CONTEXT, with_context

WINDOW = 2 * CONTEXT + 1
LAYERS = ("FC1", "FC2", "FC3")
CHUNK = 512


class PhoneNetwork(nn.Module):
    """Two convolutions and three dense layers, whose ReLUs are named FC1 to FC3."""

    def __init__(self, classes: int, width: int = 1024) -> None:
        super().__init__()
        first, second = max(width // 32, 4), max(width // 16, 8)
        # Pooling before the ReLU gives the same values as after it, for less work.
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, first, (3, 5)),
            nn.MaxPool2d((1, 3)),
            nn.ReLU(),
            nn.Conv2d(first, second, (3, 5)),
            nn.MaxPool2d((1, 2)),
            nn.ReLU(),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        inputs = 7 * 17 * second
        for number, name in enumerate(LAYERS, start=1):
            layers[f"linear{number}"] = nn.Linear(inputs, width)
            layers[name] = nn.ReLU()
            layers[f"dropout{number}"] = nn.Dropout(0.4)
            inputs = width
        layers["output"] = nn.Linear(width, classes)
        self.dense = nn.Sequential(layers)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Logits for windows of 11 frames × 120 features."""
        return self.dense(self.convolutions(windows[:, None]).permute(0, 2, 3, 1).flatten(1))

    def dense_inputs(self, features: np.ndarray, wanted: np.ndarray) -> Iterator[torch.Tensor]:
        """What `dense` receives for the wanted frames of an utterance, in chunks.

        Neighbouring windows overlap, so the utterance is convolved once, not once per window.
        """
        padded = torch.from_numpy(with_context(features)).to(next(self.parameters()).device)
        for start in range(0, len(features), CHUNK):
            keep = torch.from_numpy(np.flatnonzero(wanted[start : start + CHUNK]))
            if len(keep):
                with torch.no_grad():
                    maps = self.convolutions(padded[None, None, start : start + CHUNK + WINDOW - 1])
                rows = maps[0].permute(1, 2, 0).flatten(1)
                yield rows[keep[:, None] + torch.arange(7)].flatten(1)

    @torch.no_grad()
    def classify(self, features: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The likeliest class of each wanted frame."""
        chunks = [self.dense(rows).argmax(1).cpu() for rows in self.dense_inputs(features, wanted)]
        return torch.cat(chunks).numpy() if chunks else np.zeros(0, int)


def best_device() -> torch.device:
    """The GPU if there is one."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
