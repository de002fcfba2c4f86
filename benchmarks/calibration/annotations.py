"""Simulated recordings with annotations, and what a default `dissect` lists for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

import ncd

Random = np.random.Generator
NEURONS, PLANTED = 128, 5


@dataclass
class Data:
    """Samples with their units and concepts. Detectors are planted for the first concept.

    Attributes:
        units: Each sample's speaker, sentence or image.
        noise: `sample × neuron`, with a variance of about 1.
        sparse: If given, neurons fire only where their noise exceeds this.
    """

    units: np.ndarray
    noise: np.ndarray
    concepts: list[np.ndarray]
    sparse: float | None = None
    labels: np.ndarray | None = None
    positions: np.ndarray | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def _noise(random: Random, rows: int) -> np.ndarray:
    """Neurons that share a few factors, as a layer's do."""
    shared = random.normal(size=(rows, 4)) @ random.normal(size=(4, NEURONS)) / 2
    return (shared + random.normal(size=(rows, NEURONS))) / 2**0.5


def _clustered(random: Random, sizes: Any, alike: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    """Units of those sizes, each with an offset that makes up that share of the variance."""
    units = np.arange(len(sizes)).repeat(sizes)
    offsets = _noise(random, len(sizes))[units]
    return units, alike**0.5 * offsets + (1 - alike) ** 0.5 * _noise(random, len(units))


def _some(random: Random, count: int, among: int) -> np.ndarray:
    return random.permutation(among) < count


def speakers(random: Random, count: int, concepts: int = 1, **more: Any) -> Data:
    """Attributes that half of the speakers have."""
    units, noise = _clustered(random, random.integers(20, 80, count))
    return Data(
        units, noise, [_some(random, count // 2, count)[units] for _ in range(concepts)], **more
    )


def ages(random: Random) -> Data:
    """A skewed real attribute of 24 speakers."""
    units, noise = _clustered(random, [40] * 24)
    return Data(units, noise, [random.lognormal(sigma=0.7, size=24)[units]])


def patients(random: Random, length: int, alike: float, **more: Any) -> Data:
    """Six of 30 speakers have the attribute, and recordings of another length than the rest."""
    units, noise = _clustered(random, [length] * 6 + [30] * 24, alike)
    return Data(units, noise, [units < 6], **more)


def varied_patients(random: Random) -> Data:
    """Six of 30 speakers have the attribute, and differ 2.5 times as much among themselves."""
    data = patients(random, 30, 0.5)
    data.noise[data.concepts[0]] *= 2.5
    return data


def rare(random: Random, samples: int, count: int, concepts: int = 10, **more: Any) -> Data:
    """Concepts that `count` independent samples have."""
    own = [_some(random, count, samples) for _ in range(concepts)]
    return Data(np.arange(samples), _noise(random, samples), own, **more)


def rare_tokens(random: Random, **more: Any) -> Data:
    """Concepts of 10 tokens: five pairs of neighbours, among 150 sentences."""
    units, noise = _clustered(random, random.integers(4, 20, 150))
    starts = [np.flatnonzero(_some(random, 5, len(units))) for _ in range(10)]
    own = [np.isin(np.arange(len(units)), [each, each + 1]) for each in starts]
    return Data(units, noise, own, **more)


def frames(random: Random, count: int, **more: Any) -> Data:
    """A concept of frames, with which a neuron rises in some speakers and falls in others."""
    units, noise = _clustered(random, [120] * count, 0.3)
    concept = (random.random(len(units) // 4) < 0.3).repeat(4)
    return Data(
        units,
        noise + 1.5 * (concept[:, None] - 0.5) * _noise(random, count)[units],
        [concept],
        **more,
    )


def confound(random: Random, count: int, length: int, **more: Any) -> Data:
    """A site goes with the diagnosis in 80% of the people. The neurons see the diagnosis alone."""
    units, noise = _clustered(random, [length] * count)
    ill = _some(random, count // 2, count)
    site = ill ^ (random.random(count) < 0.2)
    noise += ill[units, None] * random.normal(0, 2, NEURONS) * (np.arange(NEURONS) >= PLANTED)
    settings = {"within": "label", **more}
    return Data(units, noise, [site[units]], labels=ill[units].astype(int), settings=settings)


def pairs(random: Random) -> Data:
    """Twelve people, each before and after a treatment, with frames that resemble each other."""
    units, noise = _clustered(random, [30] * 24)
    noise += 2 * _noise(random, 12)[units // 2]
    return Data(units, noise, [units % 2 == 1], labels=units // 2, settings={"within": "label"})


def masks(
    random: Random, present: tuple[int, ...], method: Any, favoured: float = 0, images: int = 300
) -> Data:
    """Squares in some of the 8 × 8 images each, and neurons that fire in blobs.

    If some corner is `favoured`, the squares lie near it, and half of the neurons rise there.
    """
    noise = gaussian_filter(_noise(random, images * 64).reshape(images, 8, 8, -1), 1, axes=(1, 2))
    noise = (noise / noise.std() + 0.7 * _noise(random, images)[:, None, None]) / 1.22
    noise[:, :4, :4, ::2] += favoured
    own = np.zeros((len(present), images, 8, 8), bool)
    for mask, count in zip(own, present, strict=True):
        for image, (top, left, side) in zip(
            random.permutation(images),
            random.integers((0, 0, 2), (3, 3, 4) if favoured else (6, 6, 4), (count, 3)),
            strict=False,
        ):
            mask[image, top : top + side, left : left + side] = True
    units, concepts = np.arange(images).repeat(64), list(own.reshape(len(present), -1))
    return Data(
        units,
        noise.reshape(-1, NEURONS),
        concepts,
        settings={"method": method},
        positions=np.arange(len(units)) % 64,
    )


# Where noise would not pass the threshold, it is left out, so that the test alone must hold.
_AUROC, _BARE = {"method": "auroc"}, {"threshold": 0}
KINDS: dict[str, Callable[[Random], Data]] = {
    "an attribute of 12 speakers": lambda r: speakers(r, 12),
    "an attribute of 30 speakers": lambda r: speakers(r, 30),
    "20 attributes of 30 speakers": lambda r: speakers(r, 30, 20),
    "30 speakers, sparse units, no threshold": lambda r: speakers(r, 30, sparse=2, settings=_BARE),
    "30 speakers, AUROC": lambda r: speakers(r, 30, settings=_AUROC),
    "the ages of 24 speakers": ages,
    "6 patients with long recordings": lambda r: patients(r, 200, 0.5),
    "6 patients with short recordings, no threshold": lambda r: patients(
        r, 2, 0.05, settings=_BARE
    ),
    "6 patients who vary more than the others": varied_patients,
    "10 of 150 samples": lambda r: rare(r, 150, 10),
    "10 of 2,000 samples, sparse units": lambda r: rare(r, 2000, 10, sparse=2.5),
    "10 of 2,000 samples, AUROC": lambda r: rare(r, 2000, 10, settings=_AUROC),
    "10 tokens, sparse units": lambda r: rare_tokens(r, sparse=2.3),
    "300 of 1,500 samples, sparse units, no threshold": lambda r: rare(
        r, 1500, 300, 3, sparse=2.5, settings=_BARE
    ),
    "frames of 10 speakers who differ": lambda r: frames(r, 10),
    "frames of 24 speakers, sparse units": lambda r: frames(r, 24, sparse=2),
    "a confound of 120 people": lambda r: confound(r, 120, 1),
    "a confound of 40 speakers": lambda r: confound(r, 40, 25),
    "a confound of 40 speakers, AUROC": lambda r: confound(r, 40, 25, **_AUROC),
    "12 matched pairs": pairs,
    "masks in 2 to 40 images, IoU": lambda r: masks(r, (10, 2, 5, 20, 40), "iou"),
    "masks and neurons in one corner, IoU": lambda r: masks(r, (100, 20, 200), ncd.Iou(0.02), 2),
    "masks and neurons in one corner": lambda r: masks(r, (250, 100), "pearson", 3),
    "masks in most images, IoU": lambda r: masks(r, (160, 200, 300), ncd.Iou(0.05)),
}


def dissected(kind: str, seed: int, strength: float) -> ncd.Dissection:
    """Plant detectors that rise by `strength` times their noise, and dissect by default."""
    data = KINDS[kind](np.random.default_rng(seed))
    first = data.concepts[0]
    data.noise[:, :PLANTED] += (
        strength * (first if first.dtype == bool else first / first.std() / 2)[:, None]
    )
    values = data.noise if data.sparse is None else np.maximum(data.noise - data.sparse, 0)
    groups = {f"c{index}": each for index, each in enumerate(data.concepts)}
    acts = ncd.from_arrays(
        {"layer": values.astype("f4")},
        data.labels,
        groups=groups,
        items=data.units,
        positions=data.positions,
    )
    return ncd.dissect(acts, list(groups), seed=seed, **data.settings)


def alarms_and_power(kind: str, seed: int, strength: float = 6) -> dict[str, float]:
    """One run without detectors, and one with."""
    empty, planted = (dissected(kind, seed, each) for each in (0, strength))
    listed = planted.detectors
    return {
        "passes the threshold": empty.summary()["candidates"].any(),
        "lists any": len(empty.detectors) > 0,
        "p": empty.summary()["p_value"].iloc[0] <= 0.05,
        "found": _found(planted),
        "false share": (listed["unit"] >= PLANTED).sum() / max(len(listed), 1),
    }


def weak_power(kind: str, seed: int) -> dict[str, float]:
    """One run with detectors that rise by twice their noise."""
    return {"found": _found(dissected(kind, seed, 2))}


def _found(planted: ncd.Dissection) -> float:
    return len(planted.detectors.query(f"unit < {PLANTED} & concept == 'c0' & sign == 1")) / PLANTED
