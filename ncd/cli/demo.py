"""The whole method on scikit-learn's digits, with no download."""

from pathlib import Path

import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

import ncd

NOISE = (0.0, 0.2, 0.4, 0.6, 0.8)


def run(report: Path, *, overwrite: bool = False) -> None:
    """Train a small network, dissect it, compare noisier digits, and write a report."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more would only slow so small a network
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(digits)[order]
    (seen, unseen), (seen_labels, unseen_labels) = images.split(1200), labels.split(1200)

    model = trained(seen, seen_labels)
    accuracy = (model(unseen).argmax(1) == unseen_labels).float().mean()
    print(f"Trained on {len(seen):,} digits. Accuracy on {len(unseen)} others: {accuracy:.1%}.\n")

    acts = ncd.record(model, [(seen, seen_labels)], layers="relu*")
    found = ncd.dissect(acts, ncd.Concepts.named("digits"))
    print(found)

    noisy = [
        ((unseen + level * torch.randn_like(unseen)).clamp(0, 1), unseen_labels, {"noise": level})
        for level in NOISE
    ]
    others = ncd.record(model, noisy, layers="relu*")
    comparison = ncd.compare(found, others, by="noise", reference=acts)
    last = comparison.sel(layer=acts.layers[-1], family="all")
    columns = {
        "dice": "Dice",
        "dice_healthy_low": "healthy from",
        "dice_chance": "by chance",
        "concept_dice": "concept Dice",
        "anps_global": "global ANPS",
    }
    table = pd.DataFrame({title: last[name].to_series() for name, title in columns.items()})
    print(f"\nThe {len(unseen)} other digits with added noise (Dice in {acts.layers[-1]}):\n")
    print(table.rename_axis("noise").reset_index().to_string(index=False, float_format="%.2f"))

    found.report(
        report,
        overwrite=overwrite,
        title="Shape traits in a network that reads digits",
        acts=acts,
        show=lambda item, _position: 1 - seen[item].reshape(8, 8),
        comparison=comparison,
        ablation=ncd.ablate(model, [(unseen, unseen_labels)], found),
        controls=[
            ncd.shuffled_control(found, acts),
            ncd.untrained_control(model, [(seen, seen_labels)], found),
        ],
    )
    print(f"\nThe report, with controls and ablations, is in {report}")


def trained(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    """Two hidden layers, with an L2 penalty, which helps detectors to emerge."""
    model = nn.Sequential()
    for index, width in enumerate((64, 128), 1):
        model.add_module(f"fc{index}", nn.Linear(width, 128))
        model.add_module(f"relu{index}", nn.ReLU())
    model.add_module("out", nn.Linear(128, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3, weight_decay=1e-3)
    for _ in range(400):
        batch = torch.randint(len(images), (128,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model
