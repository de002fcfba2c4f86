"""Detector counts beside what random concepts get, and thresholds calibrated on those."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.analysis.detectors import ratio
from ncd.analysis.permutations import RandomTables
from ncd.analysis.scores import Scoring
from ncd.progress import progress_bar

BAND = (0.025, 0.975)
_MEASURES = ("chance", "chance_low", "chance_high", "p_value")
# A wider layer's threshold is chosen among this many of its scores.
_CANDIDATES = 4096
_GRID = np.concatenate([np.linspace(0, 1, 1001), np.geomspace(1.01, 1e6, 200)])


class _Calibration(NamedTuple):
    threshold: float
    best_fdr: float
    best_threshold: float
    # The threshold that each table would get, were it the real one.
    per_table: np.ndarray


def evidence(
    scoring: Scoring,
    scores: np.ndarray,
    layers: Mapping[str, slice],
    settings: Mapping[str, Any],
) -> xr.Dataset:
    """The thresholds, chance levels and p-values of a dissection. `scores` is neuron × concept."""
    fdr, families = settings["fdr"], scoring.families
    shape = (len(layers), len(families))
    names = (*_MEASURES, "threshold", *(("best_fdr", "best_threshold") if fdr else ()))
    per_family = {name: np.full(shape, np.nan) for name in names}
    per_concept = {name: np.full((len(layers), len(scoring.names)), np.nan) for name in _MEASURES}
    tested = [
        RandomTables(scoring, f, settings["permutations"], settings["seed"]) for f in families
    ]
    with progress_bar("Testing against chance", shape[0] * shape[1], "layers") as bar:
        for column, (tables, concepts) in enumerate(zip(tested, families.values(), strict=True)):
            scored = concepts.start + tables.scored
            for row, neurons in enumerate(layers.values()):
                threshold = settings["threshold"]
                if fdr:
                    found = _calibrate(tables, neurons, scores[neurons, scored], fdr)
                    threshold = found.threshold
                    per_family["best_fdr"][row, column] = found.best_fdr
                    per_family["best_threshold"][row, column] = found.best_threshold
                per_family["threshold"][row, column] = threshold
                if len(scored) and settings["permutations"]:
                    counts = tables.by_concept(neurons, threshold)
                    # A threshold fitted to the real table would flatter it. For the p-value,
                    # every table has its own, chosen by one rule from one grid.
                    rivals = tables.by_concept(neurons, found.per_table) if fdr else counts
                    totals = beside_chance(counts.sum(axis=1), rivals.sum(axis=1), tables.exact)
                    for name, each in beside_chance(counts, rivals, tables.exact).items():
                        per_concept[name][row, scored] = each
                        per_family[name][row, column] = totals[name]
                bar.update()
    variables: dict[str, Any] = {name: (("layer", "family"), v) for name, v in per_family.items()}
    variables |= {f"concept_{name}": (("layer", "concept"), v) for name, v in per_concept.items()}
    variables["tables"] = ("family", [len(tables) for tables in tested])
    variables["exact"] = ("family", [tables.exact for tables in tested])
    variables["smallest_p"] = ("family", [tables.smallest_p for tables in tested])
    labels = {"layer": layers, "family": families, "concept": scoring.names}
    return xr.Dataset(
        variables, {dim: np.array(list(each), object) for dim, each in labels.items()}
    )


def beside_chance(counts: np.ndarray, rivals: np.ndarray, exact: bool = False) -> dict[str, Any]:
    """Summarise counts whose first row is the real one. `rivals` are ranked for the p-value."""
    random = counts if exact else counts[1:]
    low, high = np.quantile(random, BAND, axis=0)
    p_value = (rivals >= rivals[0]).mean(axis=0)
    return dict(zip(_MEASURES, (random.mean(axis=0), low, high, p_value), strict=True))


def _calibrate(
    tables: RandomTables, neurons: slice, scores: np.ndarray, fdr: float
) -> _Calibration:
    """The lowest threshold at which chance explains at most `fdr` of the detectors."""
    from ncd.reduce.kernels.choice import TIE

    # Beside a fixed grid, try just below each real score: there chance gets the least for that set.
    tops = np.unique(np.nanmax(np.abs(scores), axis=1, initial=0)) - 4 * TIE
    tops = tops[tops > 0]
    if len(tops) > _CANDIDATES:
        tops = tops[np.unique(len(tops) - np.geomspace(1, len(tops), _CANDIDATES).astype(int))]
    if not len(tops):
        return _Calibration(np.inf, np.nan, np.nan, np.full(len(tables), np.inf))
    thresholds = np.union1d(tops, _GRID)
    counts = tables.by_threshold(neurons, thresholds)
    expected = counts.mean(axis=0)

    rates = ratio(expected, counts[0])
    best = int(np.nanargmin(rates))
    threshold = thresholds[np.argmax(rates <= fdr)] if rates[best] <= fdr else np.inf

    shared = np.searchsorted(thresholds, _GRID)
    passes = (expected[shared] <= fdr * counts[:, shared]) & (counts[:, shared] > 0)
    per_table = np.where(passes.any(axis=1), _GRID[passes.argmax(axis=1)], np.inf)
    return _Calibration(threshold, rates[best], thresholds[best], per_table)
