"""Reads Fashion-MNIST's IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ncd import NcdError

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def read_split(folder: Path, split: str) -> TensorDataset:
    """The images, scaled to [0, 1], and the labels of `"train"` or `"t10k"`."""
    images = _read_idx(folder, f"{split}-images-idx3-ubyte", 3)
    labels = _read_idx(folder, f"{split}-labels-idx1-ubyte", 1)
    if images.shape != (len(labels), 28, 28):
        raise NcdError(f"{folder} has {len(labels)} {split} labels, for images of {images.shape}.")
    return TensorDataset(torch.tensor(images)[:, None] / 255, torch.tensor(labels).long())


def _read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    # torchvision keeps the files two folders down.
    places = [
        within / file
        for within in (folder, folder / "FashionMNIST" / "raw")
        for file in (f"{name}.gz", name)
    ]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise NcdError(
            f"There is no {name}.gz in {folder}. Install Debian's dataset-fashion-mnist, or name "
            "the folder with the four files of github.com/zalandoresearch/fashion-mnist as --data."
        )
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(data, ">u4", 1 + axes).tolist()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise NcdError(f"{path} is damaged: {error}.") from error
    if magic != 0x800 + axes or len(data) != 4 * (1 + axes) + math.prod(shape):
        raise NcdError(f"{path} is not a whole IDX file of bytes with {axes} axes.")
    return np.frombuffer(data, np.uint8, offset=4 * (1 + axes)).reshape(shape)
