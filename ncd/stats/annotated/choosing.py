"""Lays concepts out on a sheet, and chooses for each the null that suits it."""

import zlib
from typing import NamedTuple

import numpy as np

from ncd.stats.annotated.aligned import Aligned, Totals
from ncd.stats.annotated.nulls import Exchanges, Flips, Placements, SampleNull
from ncd.stats.annotated.positions import Positions
from ncd.stats.annotated.sheet import Rows, Sheet

BUNDLES = 64
_MOST_EXCHANGED = 1024
_MOST_PIECES, _MOST_PLACED, _FEW_SAMPLES = 256, 20_000, 32


class Tested(NamedTuple):
    """A sheet with the nulls of its concepts. One that is only scored has none."""

    sheet: Sheet
    nulls: list[SampleNull]
    positions: Positions | None = None


def tested_sheet(
    aligned: Aligned,
    concepts: np.ndarray,
    samples: np.ndarray,
    units: np.ndarray,
    levels: np.ndarray,
    positions: np.ndarray,
    *,
    itemsize: int,
    min_count: int,
    draws: int,
    seed: int,
) -> Tested:
    """Lay some concepts out with their nulls. The other arrays are those of `samples`."""
    random = np.random.default_rng(seed)
    units, levels = (np.unique(each, return_inverse=True)[1] for each in (units, levels))
    count = int(units.max()) + 1
    bundles = (random.permutation(count) % BUNDLES)[units]
    order = np.lexsort((levels, units, bundles))
    samples, units, levels = (each[order].astype(np.int32) for each in (samples, units, levels))
    rows = Rows(samples, levels, np.append(0, np.cumsum(np.bincount(bundles))))
    weights = aligned.weights(concepts, samples, itemsize)
    segments = np.cumsum(
        np.r_[False, (np.diff(units) != 0) | (np.diff(levels) != 0)], dtype=np.int32
    )

    exchanged, values = np.zeros(len(concepts), bool), np.zeros((len(concepts), 0))
    if count <= _MOST_EXCHANGED:
        exchanged, values = _values_of_units(Totals.of(weights, units), len(concepts), units)
    entries = np.diff(weights.indptr)
    few = np.flatnonzero(~exchanged & (entries <= _MOST_PLACED))
    touched, pieces = (
        np.bincount(Totals.of(weights[:, few], each).columns, minlength=len(few))
        for each in (units, segments)
    )
    # A concept in most units may go with a neuron one way in this unit, and another way in that.
    rare = (2 * touched <= count) | (entries[few] <= _FEW_SAMPLES)
    placed = np.isin(
        range(len(concepts)), few[rare & (pieces == touched) & (pieces <= _MOST_PIECES)]
    )
    flipped = ~exchanged & ~placed
    sheet = Sheet(aligned, concepts, rows, weights, flipped, min_count)
    places = Positions(sheet, positions[order], segments)

    nulls: list[SampleNull] = []
    if len(own := np.flatnonzero(flipped & sheet.scored[0])):
        nulls.append(Flips(sheet, own, count, draws, np.random.default_rng([seed, 1])))
    if len(own := np.flatnonzero(exchanged & sheet.scored[0])):
        nulls.append(
            Exchanges(sheet, own, units, values[own], draws, np.random.default_rng([seed, 2]))
        )
    if len(own := np.flatnonzero(placed & sheet.scored[0])):
        names = (f"{seed}/{aligned.concepts[concepts[column]].name}" for column in own)
        seeds, periods = [zlib.crc32(each.encode()) for each in names], places.period * places.kept
        nulls.append(Placements(sheet, own, segments, seeds, periods[own]))
    return Tested(sheet, nulls, places)


def _values_of_units(
    totals: Totals, count: int, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each concept is constant in every unit, and `concept × unit` its mean there."""
    sizes = np.bincount(units)
    values = np.zeros((count, len(sizes)))
    values[totals.columns, totals.groups] = means = totals.sums / sizes[totals.groups]
    varies = totals.squares - totals.sums * means > 1e-10 * totals.squares
    return np.bincount(totals.columns, varies, count) == 0, values
