"""The 2024 paper's shallow network, which scores each second from its detectors' means."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from .ratings import HIGHEST

WIDTHS = (64, 128, 256)
STOPS = (25, 50, 100, 200, 400)
BATCH = 256


class Shallow(nn.Module):
    """One ReLU layer on standardised inputs, and a sigmoid scaled to 0–10."""

    def __init__(self, blocks: torch.Tensor, hidden: int) -> None:
        super().__init__()
        self.centre, spread = blocks.mean(dim=0), blocks.std(dim=0)
        # A neuron that hardly moves in training must not be amplified without bound.
        self.scale = spread.clamp(min=0.1 * spread.mean().item() + 1e-6)
        self.hidden = nn.Sequential(nn.Dropout(0.2), nn.Linear(blocks.shape[1], hidden), nn.ReLU())
        self.output = nn.Linear(hidden, 1)

    def forward(self, blocks: torch.Tensor) -> torch.Tensor:
        """A score per block."""
        hidden = self.hidden((blocks - self.centre) / self.scale)
        return HIGHEST * self.output(hidden).sigmoid()[:, 0]

    @torch.no_grad()
    def scores(self, blocks: np.ndarray) -> np.ndarray:
        """The same, for arrays."""
        return self(torch.from_numpy(blocks)).numpy()


def train_shallow(
    blocks: Sequence[np.ndarray], ratings: Sequence[float], hidden: int, seed: int
) -> Iterator[Shallow]:
    """Hold every second to its speaker's rating, by MSE. Yields a copy at each step in `STOPS`."""
    torch.manual_seed(seed)
    pile, targets = torch.from_numpy(np.concatenate(blocks)), torch.tensor(ratings).float()
    counts = torch.tensor([len(own) for own in blocks])
    firsts = counts.cumsum(0) - counts
    model = Shallow(pile, hidden)
    model.output.bias.data.fill_((targets.mean() / HIGHEST).logit(eps=0.01))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1.0, fused=True)
    smoothed = copy.deepcopy(model).eval()
    for step in range(1, max(STOPS) + 1):
        who = torch.randint(len(blocks), (BATCH,))
        rows = firsts[who] + (torch.rand(BATCH) * counts[who]).long()
        loss = nn.functional.mse_loss(model(pile[rows]), targets[who])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        # The average over recent steps does not depend on the last few speakers drawn.
        for slow, fast in zip(smoothed.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, min(1.0, 4 / step))
        if step in STOPS:
            yield copy.deepcopy(smoothed)
