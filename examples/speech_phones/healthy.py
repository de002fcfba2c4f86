"""The range of healthy speakers on speech of a given length, and who falls under it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import ncd

from . import traits
from .held_out import AS_RECORDED
from .run import Run

# A length that few of the speakers reach would give a wider range than a shorter one does.
FEWEST_SPEAKERS, ENOUGH_SPEAKERS = 3, 6
# The share of healthy speakers under each Dice's range, and with any trait under its own.
DICE_RISK, TRAITS_RISK = 0.025, 0.05

_RANGE = ["typical", "low", "high"]

WITHIN = "within the healthy range"
CONDITIONS_SUFFICE = "low, but recording conditions alone could explain it"
LOW = "lower than healthy speech in poor recordings"
NO_RANGE = "cannot tell: the healthy speakers are too few, or vary too much"
NO_DETECTORS = "not assessed: no detectors"
NO_PHONES = "not assessed: too few of its phones"
UNDER = (CONDITIONS_SUFFICE, LOW)
TOLD = (WITHIN, *UNDER)


@dataclass(frozen=True)
class HealthyRange:
    """Judges speakers by the table of `measure_healthy`."""

    portions: pd.DataFrame

    @classmethod
    def of(cls, run: Run) -> HealthyRange:
        """The range that `dissect` measured."""
        path = run.need("dissect/healthy_portions.csv", "dissect --overwrite")
        table = pd.read_csv(path, keep_default_na=False, na_values="", dtype={"speaker": str})
        return cls(table)

    @property
    def speakers(self) -> int:
        """How many healthy speakers it rests on."""
        return self.portions["speaker"].nunique()

    def judge(self, comparison: xr.Dataset, found: ncd.Dissection) -> pd.DataFrame:
        """A row per speaker and Dice or signed trait, with its range and a `verdict` in words.

        A speaker who is `held_out_as` one of the healthy is left out of their own range.
        """
        dice, anps = traits.dice_table(comparison), traits.anps_table(comparison, "anps_uncapped")
        detectors = found.detectors
        detected = {
            *map(traits.signed, detectors["concept"], detectors["sign"]),
            *map(traits.dice_name, detectors["layer"], detectors["family"]),
        }
        risks = _risks(dice.columns, anps.columns, len(detected.intersection(anps)))
        tables = {}
        for name, values in dice.join(anps).iterrows():
            facts = comparison.sel(group=name)
            own = self._bounds(risks, facts["seconds"].item(), facts["held_out_as"].item())
            verdicts: dict[Any, Any] = {
                NO_DETECTORS: ~values.index.isin(detected),
                NO_PHONES: values.isna(),
                NO_RANGE: ~(own["low"] > 0),
                WITHIN: values >= own["low"],
                CONDITIONS_SUFFICE: ~(values < own["poor_recording_low"]),
            }
            tables[name] = own.assign(
                kind=np.where(values.index.isin(dice.columns), "dice", "trait"),
                value=values.clip(upper=1),
                verdict=np.select(list(verdicts.values()), list(verdicts), LOW),
            )
        columns = ["kind", "value", "typical", "low", "high", "poor_recording_low", "verdict"]
        return pd.concat(tables, names=["speaker", "measure"])[columns]

    def false_alarms(self) -> pd.DataFrame:
        """Per length, how often a healthy portion is under the range of the other speakers."""
        clean = self.portions[self.portions["condition"] == AS_RECORDED].dropna(axis=1, how="all")
        dice, anps = (clean.filter(regex=each).columns for each in ("^dice ", r"\]$"))
        risks, rows = _risks(dice, anps, len(anps)), []
        for _, own in clean.groupby(["speaker", "length"]):
            name, length = own[["speaker", "length"]].iloc[0]
            low = prediction_range(clean[clean["speaker"] != name], risks, length)["low"]
            under = own[risks.index] < low
            shares = {"dice": under[dice].mean(axis=1), "any_trait": under[anps].any(axis=1)}
            rows.append(pd.DataFrame({"length": length, "portions": 1, **shares}))
        means = {"portions": "sum", "dice": "mean", "any_trait": "mean"}
        return pd.concat(rows).groupby("length").agg(means)

    def _bounds(self, risks: pd.Series, seconds: float, without: str) -> pd.DataFrame:
        others = self.portions[self.portions["speaker"] != without]
        conditions = others.groupby("condition")
        ranges = {name: prediction_range(rows, risks, seconds) for name, rows in conditions}
        lows = pd.DataFrame({key: each["low"] for key, each in ranges.items()}, risks.index)
        clean = ranges.get(AS_RECORDED, pd.DataFrame(np.nan, risks.index, _RANGE))
        return clean.assign(poor_recording_low=lows.min(axis=1, skipna=False)).clip(0, 1)


def _risks(dice: pd.Index, anps: pd.Index, tested: int) -> pd.Series:
    """The risk for each measure. The traits that have detectors share one."""
    each_trait = TRAITS_RISK / max(1, tested)
    return pd.Series(dict.fromkeys(dice, DICE_RISK) | dict.fromkeys(anps, each_trait))


def prediction_range(portions: pd.DataFrame, risks: pd.Series, seconds: float) -> pd.DataFrame:
    """Per measure, Student's range for one more speaker, with its `risk` on each side.

    Between two lengths it is interpolated. Past the longest, that one's holds, which is lenient.
    """
    values = portions.set_index(["length", "speaker"])[risks.index]
    speakers = values.groupby(["length", "speaker"]).mean().groupby("length")
    count, mean = speakers.count(), speakers.mean()
    count = count.where(count >= count.max().clip(FEWEST_SPEAKERS, ENOUGH_SPEAKERS))
    reach = stats.t.isf(risks, count - 1) * np.sqrt(1 + 1 / count) * values.groupby("length").std()
    table = pd.DataFrame(np.nan, risks.index, _RANGE)
    for measure in risks.index:
        if (known := reach[measure].notna()).any():
            at, own = np.log(mean.index[known]), mean.loc[known, measure]
            typical, half = (
                np.interp(np.log(seconds), at, x) for x in (own, reach[measure][known])
            )
            table.loc[measure] = typical, typical - half, typical + half
    return table


def with_bands(comparison: xr.Dataset, judged: pd.DataFrame) -> xr.Dataset:
    """The comparison with the traits' bounds, named as `ncd.plot.anps` expects them."""
    anps = comparison["anps"].transpose("group", "concept", "sign")
    lows = judged.loc[judged["kind"] == "trait", "low"].to_numpy()
    return comparison.assign(anps_healthy_low=(anps.dims, lows.reshape(anps.shape)))


def in_words(judged: pd.DataFrame, measure: str) -> str:
    """How many speakers are low on one Dice, and whether their recordings could be the cause."""
    verdicts = judged.xs(measure, level="measure")["verdict"]
    counts, (_, layer, family) = verdicts.value_counts(), measure.split(" ", 2)
    text = f"Dice of the {family} detectors in {layer}: "
    if not (told := verdicts.isin(TOLD).sum()):
        return text + f"{counts.index[0]}."
    low = counts.get(LOW, 0) + (excused := counts.get(CONDITIONS_SUFFICE, 0))
    text += f"{low} of {told} speakers are under the healthy range."
    if excused:
        text += (
            f" For {excused} of them, recording conditions alone could explain it: healthy speech "
            "could fall as low with a simulated poor microphone, telephone or noisy room."
        )
    return text
