"""Train, dissect, control, ablate and compare: `python -m examples.fashion_mnist`."""

from pathlib import Path

import torch
import typer
from torch.utils.data import TensorDataset

import ncd
from examples import running
from examples.fashion_mnist import network
from examples.fashion_mnist.data import CLASSES, DEBIAN_FOLDER, read_split

LAYERS = "*_relu"
NOISE = (0.0, 0.1, 0.2, 0.4)


def batches(data: TensorDataset, most: int | None = None) -> list[tuple[torch.Tensor, ...]]:
    """The first `most` images and labels, 250 at a time."""
    return list(zip(*(tensor[:most].split(250) for tensor in data.tensors), strict=True))


def main(
    data: Path = DEBIAN_FOLDER,
    out: Path = Path("runs/fashion_mnist"),
    epochs: int = typer.Option(5, min=1),
    ablation_images: int = typer.Option(2000, min=1),
    seed: int = 0,
) -> None:
    """Dissect a CNN on its training images; confirm, ablate and compare on the test images."""
    running.check_empty(out)
    train, test = read_split(data, "train"), read_split(data, "t10k")
    concepts = ncd.Concepts.read(Path(__file__).with_name("traits.csv"))
    torch.manual_seed(seed)
    model, stages = network.build(), {}
    for epoch in network.train(model, train, epochs):
        acts = ncd.record(model, batches(train), LAYERS, classes=CLASSES)
        found = stages[epoch] = ncd.dissect(acts, concepts, seed=seed)
        print(f"After {epoch} epochs: {len(found.detectors)} detectors")
    with torch.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches(test))
    print(f"Test accuracy: {right / len(test):.1%}\n\n{found}")

    controls = [
        ncd.shuffled_control(found, acts, seed=seed),
        ncd.untrained_control(network.build, batches(train), found, seed=seed),
    ]
    stability = ncd.stability(found, acts, seed=seed)
    confirmation = ncd.confirm(found, ncd.record(model, batches(test), LAYERS, classes=CLASSES))
    running.show("Evidence", running.evidence(found, controls, stability, confirmation))

    ablation = ncd.ablate(model, batches(test, ablation_images), found, seed=seed)
    shown = ["concept", "sign", "mode", "detectors", "damage_on", "chance_on", "random_on"]
    running.show("Ablation", ablation[[*shown, "p_value", "p_adjusted"]])

    noisy = [
        ((x + level * torch.randn_like(x)).clamp(0, 1), y, {"noise": level})
        for level in NOISE
        for x, y in batches(test)
    ]
    others = ncd.record(model, noisy, LAYERS, classes=CLASSES)
    comparison = ncd.compare(found, others, by="noise", reference=acts, seed=seed)
    measures = ["dice", "dice_healthy_low", "dice_chance", "anps_global"]
    last = comparison[measures].sel(layer="fc3_relu", family="all", drop=True)
    running.show("Test images with added noise, fc3_relu", last.to_dataframe().reset_index())

    out.mkdir(parents=True, exist_ok=True)
    found.save(out / "dissection.ncd")
    running.save(ncd.plot.track(ncd.track(stages)), out / "training.png")
    found.report(
        out / "report.html",
        title="Clothing traits in a Fashion-MNIST CNN",
        acts=acts,
        show=lambda item, _position: train[item][0][0],
        comparison=comparison,
        ablation=ablation,
        stability=stability,
        confirmation=confirmation,
        controls=controls,
    )
    print(f"\nThe dissection, a plot and the report are in {out}")


if __name__ == "__main__":
    running.command(main)
