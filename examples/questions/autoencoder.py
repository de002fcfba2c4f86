"""A small sparse autoencoder that keeps the top features of each row."""

import numpy as np
import torch
from torch import nn

_BATCH = 256


class Autoencoder(nn.Module):
    """Each row gets its `active` largest features, of which it is then rebuilt."""

    def __init__(self, rows: torch.Tensor, features: int, active: int) -> None:
        super().__init__()
        self.active = active
        self.centre, self.spread = nn.Buffer(rows.mean(0)), nn.Buffer(rows.std(0).clamp_min(1e-6))
        self.encoder = nn.Linear(rows.shape[1], features)
        self.decoder = nn.Parameter(self.encoder.weight.detach().clone())

    def encode(self, rows: torch.Tensor) -> torch.Tensor:
        """All features, of which most are 0."""
        drive = self.encoder((rows - self.centre) / self.spread)
        top = drive.topk(self.active)
        return torch.zeros_like(drive).scatter(1, top.indices, top.values.relu())

    def decode(self, features: torch.Tensor) -> torch.Tensor:
        """The rows that some features stand for."""
        return features @ self.decoder * self.spread + self.centre


def trained_autoencoder(
    values: np.ndarray, features: int = 1024, active: int = 16, epochs: int = 8
) -> Autoencoder:
    """Train on `samples × units`, without any label."""
    torch.manual_seed(0)
    rows = torch.tensor(values)
    coder = Autoencoder(rows, features, active)
    optimiser = torch.optim.Adam(coder.parameters(), lr=2e-3)
    for _ in range(epochs):
        for batch in rows[torch.randperm(len(rows))].split(_BATCH):
            optimiser.zero_grad()
            ((coder.decode(coder.encode(batch)) - batch) / coder.spread).square().mean().backward()
            optimiser.step()
    return coder
