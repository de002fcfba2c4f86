"""A folder of photographs, each with a mask whose pixels index a list of names."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

import ncd

# The means and standard deviations of ImageNet's colours, which its models expect.
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_KINDS = (".jpg", ".jpeg", ".png")


class Photos(Dataset[dict[str, Any]]):
    """`photos/NAME.jpg`, `masks/NAME.png` and `labels.txt`, with a name per line from 0 on.

    Photographs and masks are brought to the size of the first photograph.
    """

    def __init__(self, folder: Path, most: int | None = None) -> None:
        self.names = [
            row.strip() for row in ncd.tables.read_text(folder / "labels.txt").splitlines()
        ]
        while self.names and not self.names[-1]:
            self.names.pop()
        found = (each for each in (folder / "photos").glob("*") if each.suffix.lower() in _KINDS)
        self._photos = sorted(found)[:most]
        self._masks = [folder / "masks" / f"{each.stem}.png" for each in self._photos]
        if not self._photos:
            raise ncd.NcdError(f"There is no photograph in {folder / 'photos'}.")
        if lacking := [each for each in self._masks if not each.is_file()]:
            raise ncd.NcdError(f"There is no mask {lacking[0]}. Each photograph needs one.")
        self._size = _opened(self._photos[0]).size

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, item: int) -> dict[str, Any]:
        pixels = (np.asarray(self.photo(item), np.float32) / 255 - _MEAN) / _DEVIATION
        mask = _opened(self._masks[item])
        if len(mask.getbands()) > 1:
            raise ncd.NcdError(f"{self._masks[item]} is in colour. Save each pixel's label number.")
        labels = np.array(mask.resize(self._size, Image.Resampling.NEAREST), np.int16)
        return {"pixel_values": torch.from_numpy(pixels).permute(2, 0, 1), "masks": labels}

    def photo(self, item: int, _position: int = 0) -> Image.Image:
        """A photograph as the model sees it."""
        return _opened(self._photos[item]).convert("RGB").resize(self._size)


def _opened(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.copy()
    except OSError as error:
        raise ncd.NcdError(f"Cannot read {path}: {error}") from error
