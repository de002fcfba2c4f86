"""Detectors' top samples, as thumbnails or text."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from ncd.analysis.top import top_samples
from ncd.core.errors import NcdError
from ncd.store.activations import Activations

Show = Callable[[int, int], Any]

PER_NEURON = 8
MOST_SHOWN = 4000
MOST_SHOWN_BYTES = 3_000_000
_LONGEST_TEXT = 400
_THUMBNAIL = 96
_CHANNELS = (1, 3, 4)


def top_of(acts: Activations, neurons: pd.DataFrame, show: Show | None) -> dict[str, Any]:
    """The top samples of `neurons`, of which the first are shown, as long as there is room.

    Returns:
        `neurons`, each a list of `[place in samples, activation]`; `samples`, each with its place
        in `labels`, its item, its position and what `show` gave; and how many neurons have all
        their samples `shown`.
    """
    tops: dict[tuple[Any, int], list[tuple[Any, ...]]] = {}
    for layer, own in neurons.groupby("layer"):
        table = top_samples(acts, str(layer), own["unit"].tolist(), PER_NEURON)
        columns = (table[name].tolist() for name in ("unit", "activation", "sample"))
        for unit, *row in zip(*columns, strict=True):
            tops.setdefault((layer, unit), []).append(tuple(row))
    items, positions = acts.column("item"), acts.column("position")
    places: dict[int, int] = {}
    samples: list[list[Any]] = []
    listed, shown, size = [], 0, 0
    for key in zip(neurons["layer"], neurons["unit"], strict=True):
        room = len(samples) < MOST_SHOWN and size < MOST_SHOWN_BYTES
        for _, sample in tops[key]:
            if sample not in places:
                places[sample] = len(samples)
                where = int(items[sample]), int(positions[sample])
                samples.append([int(acts.codes[sample]), *where])
                if show is not None and room:
                    samples[-1].append(_content(show, *where))
                    size += len(json.dumps(samples[-1]))
        listed.append([[places[sample], float(f"{value:.3g}")] for value, sample in tops[key]])
        shown += all(len(samples[places[sample]]) > 3 for _, sample in tops[key])
    return {"neurons": listed, "samples": samples, "labels": acts.classes, "shown": shown}


def _content(show: Show, item: int, position: int) -> dict[str, str]:
    try:
        given = show(item, position)
    except Exception as error:
        error.add_note(f"The report called show({item}, {position}).")
        raise
    if given is None:
        return {}
    if isinstance(given, str):
        return {"text": given[:_LONGEST_TEXT] + "…" * (len(given) > _LONGEST_TEXT)}
    pixels = _pixels(given)
    if pixels is None:
        shape = f" of shape {tuple(given.shape)}" if hasattr(given, "shape") else ""
        raise NcdError(
            f"show({item}, {position}) gave a {type(given).__name__}{shape}. It must give text, "
            "None, or an image: height × width, with 1, 3 or 4 channels first or last if any."
        )
    return {"image": _thumbnail(pixels)}


def _pixels(given: Any) -> np.ndarray | None:
    """An image as bytes, `height × width` with any channels last; None if it is no image."""
    is_tensor = hasattr(given, "detach")
    if is_tensor:
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    elif isinstance(given, Image.Image) and given.mode[0] not in "IF" and given.mode != "L":
        given = given.convert("RGBA")
    if not (isinstance(given, Image.Image) or hasattr(given, "shape")):
        return None
    array = np.asarray(given)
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


def _thumbnail(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    # A tiny image is enlarged in the page, where lossy compression would show.
    image.save(file, "webp", lossless=max(image.size) <= 32, quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
