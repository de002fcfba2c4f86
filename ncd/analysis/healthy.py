"""The band of Dice and ANPS that undamaged samples of a group's size get.

A real group is independent of the reference, and the detectors were chosen for scoring high in
the reference. To mimic both facts, each draw sets some of the reference aside, takes the group's
stand-in from that, and chooses the detectors again on the rest. A stand-in that overlapped its
reference would give too high a band, and make healthy groups look damaged.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ncd.analysis.chance import BAND
from ncd.analysis.overlap import DIMS, Overlap
from ncd.analysis.parts import Part, Parts
from ncd.core.progress import progress_bar

MEASURES = ("dice", "concept_dice", "anps", "anps_global")
# Groups that need about the same share set aside use the same rest, which saves most of the work.
_SHARES = np.array([1 / 10, 1 / 4, 1 / 2])


def healthy_band(parts: Parts, wanted: np.ndarray, draws: int, seed: int) -> dict[str, Any]:
    """The variables of the band, for groups with the `group × class` counts `wanted`."""
    available = parts.found.profile["counts"].values
    distinct, owner = np.unique(wanted, axis=0, return_inverse=True)
    needed = (distinct / np.maximum(available, 1)).max(axis=1)
    tiers = np.minimum(np.searchsorted(_SHARES, needed), len(_SHARES) - 1)
    levels: dict[str, list[np.ndarray]] = {name: [] for name in MEASURES}
    with progress_bar("Drawing healthy samples", draws * len(set(tiers)), "draws") as bar:
        for tier in np.unique(tiers):
            aside = np.ceil(available * _SHARES[tier]).astype(int)
            counts = np.minimum(distinct[tiers == tier], aside)
            random = np.random.default_rng([seed, tier])
            measured = []
            for overlap in _compared(
                parts, _draws(parts, aside, counts, draws, random), counts > 0
            ):
                measures = overlap.measures()
                measured.append([measures[name] for name in MEASURES])
                bar.update()
            for name, values in zip(MEASURES, zip(*measured, strict=True), strict=True):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "All-NaN slice")  # no detectors in any draw
                    levels[name].append(np.nanquantile(values, (0.5, *BAND), 0, method="weibull"))
    place = np.argsort(np.argsort(tiers, kind="stable"))[owner.ravel()]
    return {
        f"{name}_healthy{suffix}": (DIMS[name], values[place])
        for name in MEASURES
        for suffix, values in zip(("", "_low", "_high"), np.hstack(levels[name]), strict=True)
    }


def _draws(
    parts: Parts, aside: np.ndarray, wanted: np.ndarray, draws: int, random: np.random.Generator
) -> Iterator[list[Part]]:
    """Each draw is the rest of the reference, and then each group's stand-in."""
    available = parts.found.profile["counts"].values
    starts = np.cumsum(available) - available

    def runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = np.repeat(np.arange(len(counts), dtype=np.int16), counts)
        return codes, np.arange(len(codes)) - (np.cumsum(counts) - counts)[codes]

    # A class of one sample has it on both sides.
    kept = np.where(available == 1, 1, available - aside)
    rest_codes, rest_ranks = runs(kept)
    stand_ins = [runs(counts) for counts in wanted]
    for _ in range(draws):
        shuffled = random.permutation(len(parts.codes))
        shuffled = shuffled[np.argsort(parts.codes[shuffled], kind="stable")]
        draw = [(shuffled[(starts + available - kept)[rest_codes] + rest_ranks], rest_codes)]
        for codes, ranks in stand_ins:
            # Each starts somewhere else among the samples set aside, and goes round.
            turn = random.integers(np.maximum(aside, 1))[codes]
            draw.append((shuffled[starts[codes] + (turn + ranks) % aside[codes]], codes))
        yield draw


def _compared(parts: Parts, draws: Iterator[list[Part]], usable: np.ndarray) -> Iterator[Overlap]:
    size = len(usable) + 1
    for counts, slabs in parts.reduce_draws(draws):
        firsts = range(0, len(counts), size)
        overlaps = [Overlap(parts, counts, slice(i + 1, i + size), usable) for i in firsts]
        for slab in slabs:
            for first, overlap in zip(firsts, overlaps, strict=True):
                overlap.add(slab, parts.statistics(slab, first, counts))
        yield from overlaps
