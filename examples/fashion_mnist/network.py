"""The CNN and its training."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import TensorDataset

_BATCH = 128


def build() -> nn.Module:
    """Two convolutions and three dense layers of 256. Each ReLU is named after its layer."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, (before, after) in enumerate([(1, 16), (16, 32)], 1):
        layers[f"conv{index}"] = nn.Conv2d(before, after, 5)
        layers[f"conv{index}_relu"], layers[f"pool{index}"] = nn.ReLU(), nn.MaxPool2d(2)
    layers["flatten"] = nn.Flatten()
    for index, before in enumerate([512, 256, 256], 1):
        layers[f"fc{index}"], layers[f"fc{index}_relu"] = nn.Linear(before, 256), nn.ReLU()
        layers[f"dropout{index}"] = nn.Dropout(0.2)
    layers["out"] = nn.Linear(256, 10)
    return nn.Sequential(layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def train(model: nn.Module, data: TensorDataset, epochs: int) -> Iterator[int]:
    """Train with Adam and an L2 penalty. Yields how many epochs are done, from 0 on."""
    optimiser = torch.optim.Adam(model.parameters(), weight_decay=2e-4)
    steps = epochs * -(-len(data) // _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    yield 0
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(data)).split(_BATCH):
            images, labels = data[batch]
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
        yield epoch
    model.eval()
