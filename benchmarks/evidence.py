"""The price of the evidence, in default dissections of the same size."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ncd
from benchmarks import data
from benchmarks.timing import Row, Setup, race


def run(setup: Setup) -> Iterator[Row]:
    """From memory, at the paper's size."""
    values, labels = data.layer(setup.samples(data.SAMPLES), 3072)
    rows, concepts = np.arange(len(labels)), data.concepts()
    layers = dict(zip(data.LAYERS, np.split(values, len(data.LAYERS), axis=1), strict=True))
    speakers = {"speaker": rows * data.GROUPS // len(rows)}
    acts = ncd.from_arrays(layers, labels, groups=speakers)
    found = ncd.dissect(acts, concepts)
    random, classes = np.random.default_rng(1), max(10, min(1000, len(rows) // 85))
    many = ncd.from_arrays(layers, random.permutation(rows % classes))
    wide = ncd.Concepts(
        range(classes), list(map(str, range(200))), random.random((classes, 200)) < 0.3
    )
    # Speakers of real speech lack rare phones, so each group is scored on classes of its own.
    rare = (labels % 3 == 0) & (random.random(len(rows)) < 0.8)
    uneven = ncd.from_arrays(layers, np.where(rare, 1, labels), groups=speakers)
    of_uneven, by_pearson = (
        ncd.dissect(uneven, concepts),
        ncd.dissect(acts, concepts, method="pearson"),
    )
    signed = ncd.from_arrays({k: v - 1 for k, v in layers.items()}, labels, groups=speakers)
    of_signed = ncd.dissect(signed, concepts)
    two, halves = ncd.from_arrays(layers, labels % 2), ncd.Concepts.from_sets({"t": [0]}, [0, 1])
    columns = {"true or false": labels < 6, "real": labels + random.normal(size=len(rows))}
    unequal = np.sort(random.choice(data.GROUPS, len(rows)))
    annotated = ncd.from_arrays(layers, groups={"speaker": unequal} | columns)
    of_columns = ncd.dissect(annotated, list(columns))
    # Only detectors are resampled, so this is the slowest case.
    every = ncd.dissect(acts, concepts, threshold=0, permutations=0)
    rivals: dict[str, Callable[[], Any]] = {
        "dissect": lambda: ncd.dissect(acts, concepts).summary(),
        "auroc": lambda: ncd.dissect(acts, concepts, method="auroc").summary(),
        "two classes": lambda: ncd.dissect(two, halves).summary(),
        "stability": lambda: ncd.stability(found, acts),
        "stability, all neurons": lambda: ncd.stability(every, acts),
        "stability, Pearson": lambda: ncd.stability(by_pearson, acts),
        "stability, annotations": lambda: ncd.stability(of_columns, annotated),
        "shuffled_control": lambda: ncd.shuffled_control(found, acts),
        "compare with a band": lambda: ncd.compare(found, acts, "speaker", reference=acts),
        "the same, with rare classes": lambda: ncd.compare(
            of_uneven, uneven, "speaker", reference=uneven
        ),
        "the same, by Pearson": lambda: ncd.compare(by_pearson, acts, "speaker", reference=acts),
        "the same, on signed values": lambda: ncd.compare(
            of_signed, signed, "speaker", reference=signed
        ),
        "the same, on annotations": lambda: ncd.compare(
            of_columns, annotated, "speaker", reference=annotated
        ),
        f"{classes:,} classes, 200 concepts": lambda: ncd.dissect(many, wide).summary(),
        "that table by Pearson": lambda: ncd.dissect(many, wide, method="pearson").summary(),
    }

    def has_evidence(name: str, result: Any) -> None:
        (column,) = {"p_value", "stability", "dice_healthy"} & set(result)
        assert np.isfinite(result[column]).any(), name

    yield from race("Evidence", rivals, setup.rounds, check=has_evidence)
