"""What healthy strangers get, as recorded and under poor conditions, and who falls under that.

Dice rises with the length of the speech. So the held-out speakers are measured on portions of
several lengths, and each new speaker is set beside portions as long as their own speech.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import ncd

from . import traits
from .activations import record_frames
from .conditions import CONDITIONS, heard_under
from .corpus import Recording, by_speaker
from .run import Run

AS_RECORDED = "as recorded"
# Seconds of phones. Poor conditions are tried on fewer speakers and lengths, to save time.
LENGTHS, POOR_LENGTHS = (5, 10, 20, 40, 80, 160), (5, 10, 20, 40)
SPEAKERS, POOR_SPEAKERS = 40, 8
PORTIONS, POOR_PORTIONS = 3, 1
# A length that few of the speakers reach would give a wider range than a shorter one does.
FEWEST_SPEAKERS, ENOUGH_SPEAKERS = 3, 6
# The share of healthy speakers under each Dice's range, and with any trait under its own.
DICE_RISK, TRAITS_RISK = 0.025, 0.05

_RANGE = ["typical", "low", "high"]

WITHIN = "within the healthy range"
CONDITIONS_SUFFICE = "low, but recording conditions alone could explain it"
LOW = "lower than healthy speech in poor recordings"
NO_RANGE = "cannot tell: too few healthy speakers"
NO_DETECTORS = "not assessed: no detectors"
NO_PHONES = "not assessed: too few of its phones"
UNDER = (CONDITIONS_SUFFICE, LOW)
TOLD = (WITHIN, *UNDER)


def measure_healthy(run: Run, found: ncd.Dissection) -> pd.DataFrame:
    """A row per portion of a held-out speaker: `condition`, `speaker`, `length`, Dice and ANPS."""
    held_out = by_speaker(run.recordings("validation", "test"))
    longest = sorted(held_out, key=lambda name: -traits.aligned_seconds(held_out[name]))
    comparisons, keys = [], []
    for place, name in enumerate(longest[:SPEAKERS]):
        for condition in (AS_RECORDED, *(CONDITIONS if place < POOR_SPEAKERS else ())):
            for length, acts in _portions(run, held_out[name], condition):
                comparisons.append(ncd.compare(found, acts))
                keys.append((condition, name, length))
    table = pd.DataFrame(keys, columns=["condition", "speaker", "length"])
    if not comparisons:
        return table
    whole = traits.joined(comparisons)
    measures = [traits.dice_table(whole), traits.anps_table(whole, "anps_uncapped")]
    return pd.concat([table, *(each.reset_index(drop=True) for each in measures)], axis=1)


def _portions(
    run: Run, recordings: Sequence[Recording], condition: str
) -> Iterator[tuple[int, ncd.Activations]]:
    poor = condition != AS_RECORDED
    lengths, most = (POOR_LENGTHS, POOR_PORTIONS) if poor else (LENGTHS, PORTIONS)
    so_far = np.cumsum([traits.aligned_seconds([each]) for each in recordings])
    if so_far[-1] < lengths[0]:
        return
    needed = recordings[: int(np.searchsorted(so_far, lengths[-1] + 1)) + 1]
    audio = heard_under(condition) if poor else Recording.samples
    acts = record_frames(run, run.front_end.utterances(needed, audio))
    for length in lengths:
        frames = round(length / run.front_end.frame_seconds)
        for number in range(min(most, len(acts) // frames)):
            yield length, acts.select(np.arange(len(acts)) // frames == number)


@dataclass(frozen=True)
class HealthyRange:
    """Judges speakers by the table of `measure_healthy`."""

    portions: pd.DataFrame

    @classmethod
    def of(cls, run: Run) -> HealthyRange:
        """The range that `dissect` measured."""
        path = run.need("dissect/healthy_portions.csv", "dissect")
        table = pd.read_csv(path, keep_default_na=False, na_values="", dtype={"speaker": str})
        return cls(table)

    @property
    def speakers(self) -> int:
        """How many healthy speakers it rests on."""
        return self.portions["speaker"].nunique()

    def judge(self, comparison: xr.Dataset, found: ncd.Dissection) -> pd.DataFrame:
        """A row per speaker and Dice or signed trait, with its range and a `verdict` in words.

        A speaker who is among the healthy ones is left out of their own range.
        """
        dice, anps = traits.dice_table(comparison), traits.anps_table(comparison, "anps_uncapped")
        detectors = found.detectors
        detected = {
            *map(traits.signed, detectors["concept"], detectors["sign"]),
            *map("dice {} {}".format, detectors["layer"], detectors["family"]),
        }
        tested = max(1, len(detected.intersection(anps)))
        risks = pd.Series(
            dict.fromkeys(dice, DICE_RISK) | dict.fromkeys(anps, TRAITS_RISK / tested)
        )
        tables = {}
        for (name, values), seconds in zip(
            dice.join(anps).iterrows(), comparison["seconds"].values, strict=True
        ):
            own = self._bounds(risks, seconds, str(name))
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

    def _bounds(self, risks: pd.Series, seconds: float, without: str) -> pd.DataFrame:
        others = self.portions[self.portions["speaker"] != without]
        ranges = {
            condition: prediction_range(rows, risks, seconds)
            if condition == AS_RECORDED
            else prediction_range(rows, risks * 0 + DICE_RISK, seconds)
            for condition, rows in others.groupby("condition")
        }
        lows = pd.DataFrame({key: each["low"] for key, each in ranges.items()}, risks.index)
        clean = ranges.get(AS_RECORDED, pd.DataFrame(np.nan, risks.index, _RANGE))
        return clean.assign(poor_recording_low=lows.min(axis=1, skipna=False)).clip(0, 1)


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
    """The comparison with the ranges, under the names by which `ncd.plot` draws a band."""
    bands = {}
    for measure, kind, dims in (
        ("dice", "dice", ("group", "layer", "family")),
        ("anps", "trait", ("group", "concept", "sign")),
    ):
        rows, shape = judged[judged["kind"] == kind], [comparison.sizes[dim] for dim in dims]
        for end in ("low", "high"):
            bands[f"{measure}_healthy_{end}"] = (dims, rows[end].to_numpy().reshape(shape))
    return comparison.assign(bands)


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
            "fell as low with a simulated poor microphone, telephone or noisy room."
        )
    return text
