"""The price of the evidence, in default dissections of the same size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race


def run(setup: Setup) -> Iterator[Row]:
    """From memory, at the paper's size, for each score and each kind of concept."""
    values, labels = data.layer(setup.samples(data.SAMPLES), 3072)
    rows, traits, random = np.arange(len(labels)), data.concepts(), np.random.default_rng(1)
    layers = dict(zip(data.LAYERS, np.split(values, len(data.LAYERS), axis=1), strict=True))
    speakers = {"speaker": rows * data.GROUPS // len(rows)}
    acts = ncd.from_arrays(layers, labels, groups=speakers)
    classes = max(10, min(1000, len(rows) // 85))
    many = ncd.from_arrays(layers, random.permutation(rows % classes))
    wide = ncd.Concepts(
        range(classes), list(map(str, range(200))), random.random((classes, 200)) < 0.3
    )
    # Speakers of real speech lack rare phones, so each group is scored on classes of its own.
    rare = (labels % 3 == 0) & (random.random(len(rows)) < 0.8)
    uneven = ncd.from_arrays(layers, np.where(rare, 1, labels), groups=speakers)
    signed = ncd.from_arrays({k: v - 1 for k, v in layers.items()}, labels, groups=speakers)
    two, halves = ncd.from_arrays(layers, labels % 2), ncd.Concepts.from_sets({"t": [0]}, [0, 1])
    columns = {"true or false": labels < 6, "share": (labels + random.random(len(rows))) / 32}
    unequal = np.sort(random.choice(data.GROUPS, len(rows)))
    annotated = ncd.from_arrays(layers, groups={"speaker": unequal} | columns)

    def raced(work: str, rivals: dict[str, Callable[[], Any]]) -> list[Row]:
        unit = {"dissect": partial(_dissected, acts, traits)}
        return race(f"Evidence, {work}", unit | rivals, setup.rounds, check=_has_evidence)

    for method in ("median_contrast", "pearson", "auroc"):
        # Only detectors are resampled, so a threshold of 0 is the slowest case.
        dissect = partial(ncd.dissect, method=method, permutations=0)
        found, every = dissect(acts, traits), dissect(acts, traits, threshold=0)
        rivals: dict[str, Callable[[], Any]] = {
            "dissect by this score": partial(_dissected, acts, traits, method=method),
            "two classes": partial(_dissected, two, halves, method=method),
            "stability": partial(ncd.stability, found, acts),
            "stability, all neurons": partial(ncd.stability, every, acts),
            "shuffled_control": partial(ncd.shuffled_control, found, acts),
            "band": _band(found, acts, "speaker"),
            "band, with rare classes": _band(dissect(uneven, traits), uneven, "speaker"),
            "band, signed values": _band(dissect(signed, traits), signed, "speaker"),
            "band, one group": _band(found, acts, None),
            f"{classes:,} classes, 200 concepts": partial(_dissected, many, wide, method=method),
        }
        if method == "median_contrast":
            scaled = dissect(acts, traits, threshold=0, scale="quantile")
            rivals["stability, quantile scale"] = partial(ncd.stability, scaled, acts)
        yield from raced(method, rivals)
    for method in ("pearson", "auroc"):
        found = ncd.dissect(annotated, list(columns), method=method)
        rivals = {
            "dissect by this score": partial(_dissected, annotated, list(columns), method=method),
            "stability": partial(ncd.stability, found, annotated),
            "shuffled_control": partial(ncd.shuffled_control, found, annotated),
            "band": _band(found, annotated, "speaker"),
            "band, one group": _band(found, annotated, None),
        }
        yield from raced(f"annotations by {method}", rivals)


def _dissected(acts: ncd.Activations, concepts: Any, **settings: Any) -> Any:
    return ncd.dissect(acts, concepts, **settings).summary()


def _band(found: ncd.Dissection, acts: ncd.Activations, by: str | None) -> Callable[[], Any]:
    return partial(ncd.compare, found, acts, by, reference=acts)


def _has_evidence(name: str, result: Any) -> None:
    (column,) = {"p_value", "stability", "dice_healthy"} & set(result)
    assert np.isfinite(result[column]).any(), name
