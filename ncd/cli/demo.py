"""The four questions, asked of a small network that reads digits. Nothing is downloaded.

The digits are scikit-learn's. The marks around them and the scanners are simulated, so the right
answers are known: the network needs the dash, and has no use for any other mark.
"""

from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import ncd

LAYERS = "relu*"
# Each mark's rows and columns on a page of 10 × 12 pixels, and its ink. A coin toss leaves none.
MARKS = {
    "dash": (slice(3, 5), slice(0, 3), 1.0),
    "underline": (slice(8, 10), slice(0, 12), 1.0),
    "faint speck": (slice(0, 2), slice(0, 2), 0.3),
    "coin toss": (slice(0), slice(0), 0.0),
}
CLASSES = ["no", "yes"]
STORY = """\
A small network tells whether a handwritten digit is 5 or more. A dash before the digit negates the
answer. It gets {accuracy:.0%} of new images right. Four simulated concepts each hold for half of
the images: the dash, which it needs; an underline and a faint speck, which it does not; and a coin
toss, which leaves no trace. Images come from scanners A, B and C, and C cuts off the dash.
"""

Batch = tuple[torch.Tensor, torch.Tensor, dict[str, Any]]


def run(report: Path, *, overwrite: bool = False, seed: int = 0) -> None:
    """Train the network, print the four answers for each concept, and write a report."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # more would only slow so small a network
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16).float().reshape(-1, 8, 8)[order]
    training, reference, test = zip(
        images.chunk(3), torch.tensor(digits)[order].chunk(3), strict=True
    )
    model, dissected, held_out = trained(*training), marked(*reference), marked(*test)
    print(STORY.format(accuracy=(model(held_out[0]).argmax(1) == held_out[1]).float().mean()))

    acts = ncd.record(model, [dissected], LAYERS, classes=CLASSES)
    scans = ncd.record(model, [scanned(held_out)], LAYERS, classes=CLASSES)
    found = ncd.dissect(acts, list(MARKS), by="item")
    comparison = ncd.compare(found, scans, by="scanner", reference=acts)
    results: dict[str, Any] = {
        "probes": ncd.probe(acts, list(MARKS), by="item"),
        "ablation": ncd.ablate(model, [held_out], found, draws=99),
        "comparison": comparison,
    }
    print(ncd.answers(found, **results))

    found.report(
        report,
        overwrite=overwrite,
        title="Simulated marks in a network that reads digits",
        acts=acts,
        show=lambda item, _position: 1 - dissected[0][item].reshape(10, 12),
        **results,
    )
    print(f"\nThe report is in {report}")


def marked(images: torch.Tensor, digits: torch.Tensor) -> Batch:
    """The digits on noisy pages, each mark on a random half; the right answers; and the marks."""
    pages = nn.functional.pad(images, (4, 0, 0, 2))
    marks = {name: torch.rand(len(pages)) < 0.5 for name in MARKS}
    for name, (rows, columns, ink) in MARKS.items():
        pages[marks[name], rows, columns] = ink
    pages = (pages + 0.05 * torch.randn_like(pages)).clamp(0, 1)
    return pages.flatten(1), ((digits >= 5) ^ marks["dash"]).long(), marks


def scanned(batch: Batch) -> Batch:
    """The pages, shared among three scanners. The last leaves the place of the dash blank."""
    pages, labels, marks = batch
    pages, scanners = pages.reshape(-1, 10, 12).clone(), torch.arange(len(pages)) % 3
    pages[scanners == 2, :8, :3] = 0
    return pages.flatten(1), labels, marks | {"scanner": ["ABC"[each] for each in scanners]}


def trained(images: torch.Tensor, digits: torch.Tensor) -> nn.Module:
    """A network of two hidden layers, which sees new marks at every step."""
    model = nn.Sequential()
    for index, width in enumerate((120, 128), 1):
        model.add_module(f"fc{index}", nn.Linear(width, 128))
        model.add_module(f"relu{index}", nn.ReLU())
    model.add_module("out", nn.Linear(128, len(CLASSES)))
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(400):
        some = torch.randint(len(images), (128,))
        pages, labels, _ = marked(images[some], digits[some])
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(pages), labels).backward()
        optimiser.step()
    return model
