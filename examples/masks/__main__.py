"""Dissect a ResNet on photographs with masks: `python -m examples.masks FOLDER`."""

from pathlib import Path

import typer
from torch.utils.data import DataLoader
from transformers import AutoModel

import ncd
from examples import running
from examples.masks.photos import Photos

LAYERS = ["encoder.stages.2", "encoder.stages.3"]


def main(
    folder: Path,
    model: str = "microsoft/resnet-50",
    layer: list[str] = LAYERS,
    out: Path = Path("runs/masks"),
    photos: int | None = typer.Option(None, min=2, help="Use only the first so many."),
    seed: int = 0,
) -> None:
    """Find the units whose top 0.5% of cells overlap a mask, and give each a formula."""
    running.check_empty(out)
    data = Photos(folder, photos)
    network = running.pretrained(AutoModel, model)
    recordings = ncd.record_by_grid(
        network,
        DataLoader(data, 16),
        layer,
        annotations={"masks": data.names},
        store=out / "activations.zarr",
    )
    for acts in recordings:
        found = ncd.dissect(acts, acts.annotations, method="iou", seed=seed)
        name = "x".join(map(str, acts.provenance.grid or ()))
        print(f"\n{found}")
        found.save(out / f"dissection-{name}.ncd")
        title = f"Masks in {model}, {' and '.join(acts.layers)}"
        found.report(out / f"report-{name}.html", title=title, acts=acts, show=data.photo)
        if len(found.detectors):
            formulas = ncd.explain(acts, acts.annotations, units=found.detectors, seed=seed)
            ncd.tables.write_csv(formulas, out / f"formulas-{name}.csv")
            gains = formulas["iou"] - formulas["concept_iou"]
            running.show("Formulas that gain most", formulas.loc[gains.nlargest(8).index])
    print(f"\nThe activations, dissections, formulas and reports are in {out}")


if __name__ == "__main__":
    running.command(main)
