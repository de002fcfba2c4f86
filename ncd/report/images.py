"""Users' images, as thumbnails."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from ncd.store.columns import as_array

_CHANNELS = (1, 3, 4)


def pixels_of(given: Any) -> np.ndarray | None:
    """An image as bytes, `height × width` with any channels last; None if it is no image."""
    is_tensor = hasattr(given, "detach")
    if isinstance(given, Image.Image) and given.mode[0] not in "IF" and given.mode != "L":
        given = given.convert("RGBA")
    if not (isinstance(given, Image.Image) or hasattr(given, "shape")):
        return None
    array = as_array(given)
    if array.ndim == 3:
        # Where both ends could be channels, each library's own custom decides.
        if array.shape[0] in _CHANNELS and (is_tensor or array.shape[2] not in _CHANNELS):
            array = np.moveaxis(array, 0, 2)
        array = array[..., 0] if array.shape[2] == 1 else array
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if not is_image or not array.size or array.dtype.kind not in "buif":
        return None
    if array.dtype == np.uint8:
        return array
    array = array.astype(np.float32)
    finite = array[np.isfinite(array)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low < 0 or high > 1:
        array = (array - low) / (high - low or 1)
    return np.rint(255 * np.nan_to_num(array.clip(0, 1))).astype(np.uint8)


def thumbnail(pixels: np.ndarray, size: int) -> str:
    """A small copy of an image, as a data URI."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((size, size))
    # A tiny image is enlarged in the page, where lossy compression would show.
    image.save(file, "webp", lossless=max(image.size) <= 32, quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
