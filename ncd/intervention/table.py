"""Turns the sums of an ablation into its table, with p-values and notes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ncd.core.errors import listing
from ncd.intervention.controls import AblationTest
from ncd.intervention.outcomes import MEASURES
from ncd.intervention.second_pass import SecondPass
from ncd.printing.containers import Frame
from ncd.stats.overlap import ratio
from ncd.stats.significance import BAND, LEVEL, adjusted_p_values

# Damage that differs by less than this is the same, but for the order of a sum.
_SLACK = 1e-9
# Below this agreement beyond chance (Cohen's kappa), the model does no more than guess.
_GUESSING = 0.05


def table_of(
    tests: Sequence[AblationTest], modes: Sequence[str], sums: SecondPass, has_labels: bool
) -> Frame:
    """A row for each test and mode, with Westfall and Young's adjusted p-values."""
    rows: list[dict[str, Any]] = []
    # Rows with as many draws are corrected together. Each has its damages, the real one first.
    by_draws: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    changes = ratio(sums.changes, sums.weights[:, None, :, None])
    for (name, sign, units), null, real, concepts, neurons in tests:
        baselines = ratio(sums.baselines[real], sums.weights[real, 0])
        # A random concept none of whose side is in the batches has no damage to compare.
        concepts = concepts[sums.weights[concepts, 0] > 0]
        for index, mode in enumerate(modes):
            on, off = 0 - changes[:, index, :, 0].T
            row: dict[str, Any] = {"concept": name, "sign": sign, "mode": mode}
            row |= {"detectors": sum(map(len, units.values()))}
            row |= {"damage_on": on[real], "damage_off": off[real]}
            row |= _band("chance_on", on[concepts])
            row |= {"p_value": _p_value(on, real, concepts), "p_adjusted": np.nan}
            row |= {"p_selective": _p_value(on - off, real, concepts), "draws": len(concepts)}
            row |= {"null": null, **_band("random_on", on[neurons])}
            row |= {"random_off": off[neurons].mean(), "p_neurons": _p_value(on, real, neurons)}
            for place, measure in enumerate(MEASURES, 1):
                row[measure] = baselines[place]
                row[f"{measure}_change"] = changes[real, index, 0, place]
            if not np.isnan(row["p_value"]):
                by_draws[len(concepts)][len(rows)] = np.nan_to_num(on[[real, *concepts]]).clip(0)
            rows.append(row)
    table = Frame(rows)
    accuracy, chance = sums.accuracy_and_chance()
    can_guess = has_labels and len(sums.truths) > 1
    table["guessing"] = can_guess and accuracy - chance < _GUESSING * (1 - chance)
    if by_draws:
        damages = [np.transpose(list(each.values())) for each in by_draws.values()]
        corrected = adjusted_p_values(damages, same_unit=True)
        for own, adjusted in zip(by_draws.values(), corrected, strict=True):
            table.loc[list(own), "p_adjusted"] = np.maximum(adjusted, table["p_value"][list(own)])
    return table


def doubts(table: pd.DataFrame, sums: SecondPass, draws: int) -> Iterator[str]:
    """What keeps the table from answering the question."""
    if table["guessing"].any():
        accuracy, chance = sums.accuracy_and_chance()
        yield (
            f"The whole model is only {accuracy:.0%} accurate, where guessing would give "
            f"{chance:.0%}, so there is little to damage. Check `classes`, `predict` and `shift`."
        )
    if len(empty := table["concept"][table["damage_on"].isna()].unique()):
        yield (
            f"The damage is NaN in some rows of {listing(empty)}: these batches have no scored "
            "output where the concept is present (for sign 1) or absent (for sign -1). Pass "
            "batches that have both."
        )
    few = table[(table["draws"] + 1 < 1 / LEVEL) & (table["null"] != "")].dropna(subset="damage_on")
    if len(few):
        least = round(1 / LEVEL) - 1
        mend = (
            f"Pass draws={least} or more."
            if draws < least
            else "These batches allow no more distinct random concepts. That takes more classes, "
            "items or groups on each side of the concept."
        )
        yield (
            f"There are too few draws to tell for {listing(few['concept'].unique())}: with "
            f"{few['draws'].max()} random concepts at most, p cannot reach {LEVEL}. {mend}"
        )


def notes(table: pd.DataFrame, has_traits: bool) -> Iterator[str]:
    """What the p-values do not mean."""
    if len(bare := table["concept"][table["null"] == ""].unique()):
        yield (
            f"It is not known where {listing(bare)} is present, so the damage is on all outputs, "
            "and there are no random concepts to give a `p_value`. `p_neurons` compares with "
            "random units, a weak test that even the detectors of a meaningless concept often "
            "pass. Pass `annotations` to say which samples have the concept."
        )
    weak = table[~table["null"].isin(["", "classes"])]
    if len(weak) and has_traits:
        yield (
            f"The random concepts for {listing(weak['concept'].unique())} were made by the null "
            f"{weak['null'].iloc[0]!r}, and not by splitting the classes in other ways. If that "
            "null shuffles labels between items or groups, a small `p_value` may show only that "
            "the model needs to tell the classes apart, and not that it uses this trait."
        )


def _band(name: str, damages: np.ndarray) -> dict[str, float]:
    damages = damages if len(damages) else np.array([np.nan])
    low, high = np.quantile(damages, BAND)
    return {name: damages.mean(), f"{name}_low": low, f"{name}_high": high}


def _p_value(damages: np.ndarray, real: int, controls: np.ndarray) -> float:
    """The share of the sets, the real one included, that are not known to do less damage."""
    if np.isnan(damages[real]) or not len(controls):
        return np.nan
    less = damages[controls] < damages[real] - _SLACK
    return float(1 + (~less).sum()) / (1 + len(controls))
