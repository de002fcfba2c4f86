"""The 2024 paper's shallow network, and its Shapley values."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from .ratings import HIGHEST

BATCH = 256
BLOCKS_PER_SPEAKER = 16


@dataclass(frozen=True)
class Design:
    """One way to build and train the network.

    The paper's is average pooling, with every `second` held to its speaker's rating. With the
    `speaker` loss only the mean of several seconds is, so a typical second may sound typical.
    """

    pooling: str
    loss: str
    hidden: int


class Shallow(nn.Module):
    """Pooling over a block, one ReLU layer, and a sigmoid scaled to 0–10."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, neurons: int, design: Design) -> None:
        super().__init__()
        self.neurons = neurons
        self.attention = None
        if design.pooling == "attentive":
            self.attention = nn.Sequential(nn.Linear(neurons, 16), nn.Tanh(), nn.Linear(16, 1))
        pooled = neurons * (2 if self.attention else 1)
        self.register_buffer("centre", torch.zeros(pooled))
        self.register_buffer("scale", torch.ones(pooled))
        self.dropout = nn.Dropout(0.2)
        self.hidden = nn.Linear(pooled, design.hidden)
        self.output = nn.Linear(design.hidden, 1)

    def pool(self, blocks: torch.Tensor) -> torch.Tensor:
        """Standardised means; if attentive, weighted means and deviations (Okabe et al., 2018)."""
        if self.attention is None:
            return (blocks.mean(dim=1) - self.centre) / self.scale
        weights = self.attention(blocks).softmax(dim=1).transpose(1, 2)
        mean, square = (weights @ blocks)[:, 0], (weights @ blocks.square())[:, 0]
        deviation = (square - mean.square()).clamp(min=1e-6).sqrt()
        return (torch.cat([mean, deviation], dim=1) - self.centre) / self.scale

    def score(self, summed: torch.Tensor) -> torch.Tensor:
        """The score, given the hidden layer's input."""
        return HIGHEST * self.output(summed.relu()).sigmoid()[..., 0]

    def forward(self, blocks: torch.Tensor) -> torch.Tensor:
        """A score per block (block × slice × neuron)."""
        return self.score(self.hidden(self.dropout(self.pool(blocks))))

    @torch.no_grad()
    def shapley(self, blocks: torch.Tensor, orders: int, seed: int = 0) -> tuple[float, np.ndarray]:
        """The score of the average training block, and what each neuron adds to it here.

        An absent neuron has its training average, and attention stays as it is on the real
        speech. Each sampled order also runs backwards. The values add up exactly.
        """
        rng = np.random.default_rng(seed)
        weights = self.hidden.weight.view(self.hidden.out_features, -1, self.neurons)
        base = self.score(self.hidden.bias)
        values = torch.zeros(self.neurons)
        for chunk in blocks.split(8):
            pooled = self.pool(chunk).view(len(chunk), -1, self.neurons)
            shares = torch.einsum("bsn,hsn->nbh", pooled, weights).contiguous()
            for _ in range(orders):
                forwards = torch.from_numpy(rng.permutation(self.neurons))
                for order in (forwards, forwards.flip(0)):
                    scores = self.score(shares[order].cumsum(dim=0) + self.hidden.bias).sum(dim=1)
                    values[order] += scores.diff(prepend=base[None] * len(chunk))
        return base.item(), values.numpy() / (2 * orders * len(blocks))


def train_shallow(
    blocks: Sequence[torch.Tensor],
    ratings: Sequence[float],
    design: Design,
    stops: Sequence[int],
    seed: int,
) -> Iterator[Shallow]:
    """Train on each speaker's blocks and rating with MSE; yield a copy at each step in `stops`."""
    torch.manual_seed(seed)
    pile, targets = torch.cat(list(blocks)), torch.tensor(ratings, dtype=torch.float32)
    counts = torch.tensor([len(own) for own in blocks])
    firsts = counts.cumsum(0) - counts
    model = Shallow(pile.shape[-1], design)
    with torch.no_grad():
        pooled = torch.cat([model.pool(own) for own in blocks])
        model.centre.copy_(pooled.mean(dim=0))
        spread = pooled.std(dim=0)
        # A neuron that hardly moves in training must not be amplified without bound.
        model.scale.copy_(spread.clamp(min=0.1 * spread.mean().item() + 1e-6))
        model.output.bias.fill_((targets.mean() / HIGHEST).logit(eps=0.01))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1.0, fused=True)
    smoothed = copy.deepcopy(model).eval()
    bag = BLOCKS_PER_SPEAKER if design.loss == "speaker" else 1
    for step in range(1, max(stops) + 1):
        who = torch.randint(len(blocks), (BATCH // bag, 1))
        rows = firsts[who] + (torch.rand(len(who), bag) * counts[who]).long()
        predicted = model(pile[rows.flatten()]).view(-1, bag).mean(dim=1)
        loss = nn.functional.mse_loss(predicted, targets[who[:, 0]])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        # The average over recent steps does not depend on the last few speakers drawn.
        for slow, fast in zip(smoothed.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, min(1.0, 4 / step))
        if step in stops:
            yield copy.deepcopy(smoothed)
