"""`explain` against the beam search of the package `compositional-explanations`.

Both choose on the same half of the images, and are scored on that half and on the other. ncd's time
is that of the whole call, with the top samples, the bit sets and the p-values. The peer is handed
its top samples, masks and cache, and only its search is timed. "above first" and "below first"
count the neurons whose IoU on the choosing half differs from that of the first rival.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

import ncd
from benchmarks.timing import Row, Setup, race

_CELLS, _SIDE, _MASKS, _NEURONS, _TOP, _LENGTH = 280_000, 16, 59, 64, 0.005, 3
# The first width is the default of its search.
_PEER, _WIDTHS = "compositional-explanations", (5, 10)


def run(setup: Setup) -> Iterator[Row]:
    """Seconds per neuron, and the mean IoU on each half."""
    from compositional_explanations import beam, metrics

    images = max(setup.samples(_CELLS) // _SIDE**2, 40)
    masks, values = _blobs(images)
    acts = ncd.from_arrays({"layer": values}, items=np.arange(images).repeat(_SIDE**2))
    concepts = ncd.Annotations(masks, [f"mask{i}" for i in range(_MASKS)], on="sample")
    ours = partial(ncd.explain, acts, concepts, length=_LENGTH, top=_TOP)
    longest = ours(shorten=False)

    held_out = np.isin(acts.column("item"), longest.attrs["held_out"])
    tops = values > np.quantile(values.astype(float), 1 - _TOP, axis=0)
    (first_masks, first_tops), second = (
        [
            list(torch.from_numpy(x[half].T.copy()).view(x.shape[1], -1, _SIDE**2))
            for x in (masks, tops)
        ]
        for half in (~held_out, held_out)
    )
    chosen = masks[~held_out].astype(np.float32)
    search = partial(
        beam.compute_beam_explanations,
        masks=first_masks,
        disjoint_info=torch.from_numpy(chosen.T @ chosen == 0),
        length=_LENGTH,
        device=torch.device("cpu"),
        cache_dir=str(setup.folder / "peer"),
    )

    def theirs(width: int) -> list[Any]:
        with contextlib.redirect_stdout(io.StringIO()):
            return [search(bitmaps=each, beam_size=width) for each in first_tops]

    def ious(formulas: list[Any], own: list[Any], bitmaps: list[Any]) -> list[float]:
        return [
            metrics.compute_iou_from_masks(formula=formula, masks=own, bitmaps=each)
            if formula
            else 0
            for formula, each in zip(formulas, bitmaps, strict=True)
        ]

    figures: dict[str, Row] = {}

    def score(name: str, result: Any) -> None:
        if name.startswith(_PEER):
            chosen_iou = ious(result, first_masks, first_tops)
            result = pd.DataFrame({"chosen_iou": chosen_iou, "iou": ious(result, *second)})
        figures[name] = result[["chosen_iou", "iou"]].fillna(0).mean().to_dict()
        gaps = result["chosen_iou"] - longest["chosen_iou"]
        figures[name] |= {"above first": sum(gaps > 1e-9), "below first": sum(gaps < -1e-9)}

    rivals: dict[str, Callable[[], Any]] = {
        "ncd, shorten=False": partial(ours, shorten=False),
        "ncd": ours,
        **{f"{_PEER}, beam {width}": partial(theirs, width) for width in _WIDTHS},
    }
    work = f"formulas of {_LENGTH}, {len(masks):,} cells × {_MASKS} masks"
    for row in race(work, rivals, setup.rounds, check=score):
        yield row | {"ms per neuron": 1000 * row["seconds"] / _NEURONS} | figures[row["rival"]]


def _blobs(images: int) -> tuple[np.ndarray, np.ndarray]:
    """Discs that overlap, most of them rare; and neurons of up to three, in smooth noise."""
    random, shape = np.random.default_rng(0), (images, 1, 1, _MASKS)
    y, x = np.ogrid[:_SIDE, :_SIDE]
    across, down = random.uniform(0, _SIDE, (2, *shape)).astype(np.float32)
    discs = np.hypot(x[..., None] - across, y[..., None] - down) < random.uniform(1.5, 5, shape)
    masks = discs & (random.random(shape) < np.geomspace(0.9, 0.02, _MASKS))
    noise = random.standard_normal((images, _SIDE, _SIDE, _NEURONS), np.float32)
    values = ndimage.gaussian_filter(noise, (0, 1, 1, 0))
    values /= values.std()
    for unit in range(_NEURONS):
        a, b = (masks[..., i] for i in random.choice(np.arange(20, _MASKS), 2, replace=False))
        c = masks[..., random.integers(5)]
        values[..., unit] += 3 * (a, a | b, (a | b) & ~c, a & c, (a & c) | b, 0)[unit % 6]
    return masks.reshape(-1, _MASKS), values.reshape(-1, _NEURONS)
