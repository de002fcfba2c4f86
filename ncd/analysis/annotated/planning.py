"""Shares the families of annotations out among passes over the activations."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ncd.analysis.annotated.passes import Annotated
from ncd.analysis.clusters import groups_of
from ncd.stats.annotated.choosing import Tested, tested_sheet

_BYTES_PER_ROW = 64


def passes(
    annotated: Annotated,
    units: np.ndarray,
    draws: int,
    seed: int,
    per_concept: int,
    room: Callable[[], float],
) -> Iterator[list[Tested]]:
    """Sheets of whole families that share their samples and unit, as many as fit in a pass.

    `units` has each family's. A concept takes `per_concept` bytes beside its weights, and `room`
    tells how many bytes the next pass may take.
    """
    aligned, family_of = annotated.aligned, annotated.aligned.family_of
    costs = aligned.sizes * (4 + annotated.itemsize) + per_concept
    numbers = {name: groups_of(annotated.acts, name)[0] for name in set(units)}
    options: dict[str, Any] = {"itemsize": annotated.itemsize, "min_count": annotated.min_count}
    positions = annotated.acts.column("position")
    waiting: list[Tested] = []
    used = 0
    for concepts, known in aligned.by_known_samples():
        samples, names = np.flatnonzero(known), units[family_of[concepts]]
        for name in dict.fromkeys(names) if len(samples) else ():
            left, columns = concepts[names == name], (numbers[name], annotated.levels, positions)
            while len(left):
                needed = used + _BYTES_PER_ROW * len(samples) + np.cumsum(costs[left])
                fitting = np.searchsorted(needed, room())
                if not fitting and waiting:
                    yield waiting
                    waiting, used = [], 0
                    continue
                last = family_of[left[max(fitting - 1, 0)]]
                own, left = left[family_of[left] <= last], left[family_of[left] > last]
                rows = samples, *(each[samples] for each in columns)
                waiting.append(tested_sheet(aligned, own, *rows, draws=draws, seed=seed, **options))
                used = needed[len(own) - 1]
    if waiting:
        yield waiting
