"""Detector counts beside what random concepts get, and thresholds calibrated on those."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ncd.analysis.detectors import ratio
from ncd.analysis.permutations import RandomTables
from ncd.analysis.scores import Scoring
from ncd.core.progress import progress_bar
from ncd.core.threads import cores, one_blas_thread

BAND = (0.025, 0.975)
_MEASURES = ("chance", "chance_low", "chance_high", "p_value")
# A wider layer's threshold is chosen among this many of its scores.
_CANDIDATES = 4096
_GRID = np.unique(
    np.r_[np.linspace(0, 1, 1001), np.geomspace(1e-8, 0.05, 500), np.geomspace(1, 1e6, 400)]
)
# How many families' random tables are in memory at once.
FAMILIES_AT_ONCE = 4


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
    families = list(scoring.families)

    def test(cell: tuple[RandomTables, slice]) -> dict[str, Any]:
        tables, neurons = cell
        return _test(tables, neurons, scores[neurons, tables.concepts], settings)

    results, facts = [], []
    # A calibration holds counts for every table and threshold, so those take turns.
    with (
        one_blas_thread(),
        ThreadPoolExecutor(1 if settings["fdr"] else cores(), "ncd-chance") as pool,
        progress_bar("Testing against chance", len(families) * len(layers), "tests") as bar,
    ):
        for first in range(0, len(families), FAMILIES_AT_ONCE):
            tested = [
                RandomTables(scoring, family, settings["permutations"], settings["seed"])
                for family in families[first : first + FAMILIES_AT_ONCE]
            ]
            outcomes = pool.map(test, product(tested, layers.values()))
            facts += [(len(tables), tables.exact, tables.smallest_p) for tables in tested]
            for result in outcomes:
                results.append(result)
                bar.update()
    variables: dict[str, Any] = {}
    for name in results[0]:
        rows = [
            np.hstack([each[name] for each in results[row :: len(layers)]])
            for row in range(len(layers))
        ]
        variables[name] = (("layer", "concept" if name.startswith("concept_") else "family"), rows)
    for name, values in zip(
        ("tables", "exact", "smallest_p"), zip(*facts, strict=True), strict=True
    ):
        variables[name] = ("family", list(values))
    labels = {"layer": layers, "family": families, "concept": scoring.names}
    return xr.Dataset(
        variables, {dim: np.array(list(each), object) for dim, each in labels.items()}
    )


def _test(
    tables: RandomTables, neurons: slice, scores: np.ndarray, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The evidence for one layer and family."""
    result = {"threshold": settings["threshold"]}
    if fdr := settings["fdr"]:
        result = _calibrate(tables, neurons, scores[:, tables.scored], fdr)._asdict()
    own_thresholds = result.pop("per_table", None)
    for name in _MEASURES:
        result |= {name: np.nan, f"concept_{name}": np.full(scores.shape[1], np.nan)}
    if len(tables.scored) and settings["permutations"]:
        counts = tables.by_concept(neurons, result["threshold"])
        # A threshold fitted to the real table would flatter it. For the p-value, every table
        # has its own, chosen by one rule from one grid.
        rivals = counts if own_thresholds is None else tables.by_concept(neurons, own_thresholds)
        result |= beside_chance(counts.sum(axis=1), rivals.sum(axis=1), tables.exact)
        for name, values in beside_chance(counts, rivals, tables.exact).items():
            result[f"concept_{name}"][tables.scored] = values
    return result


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
