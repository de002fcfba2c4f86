"""`simulate`: do Dice and ANPS find a simulated disorder, and what does a microphone do to them?"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

import ncd

from . import figures, healthy, traits
from .activations import record_frames
from .conditions import CONDITIONS, heard_under, own_random
from .corpus import Recording, by_speaker, in_portions
from .disorders import DISORDERS, Disorder
from .outputs import new_folder
from .run import Run
from .utterances import Audio

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
VOICE_SECONDS = 60
MOST_VOICES = 12

log = logging.getLogger(__name__)


def simulate(
    run: Run, role: str = "test", strengths: Sequence[float] = STRENGTHS, overwrite: bool = False
) -> pd.DataFrame:
    """Damage held-out speech, a minute at a time, and compare it with the reference."""
    if not can_simulate(run):
        raise ncd.NcdError(
            "The simulated disorders need the consonant traits voiced, nasal and continuant, "
            "and phones in IPA, or a table `ipa` in language.toml."
        )
    with new_folder(run.folder / f"simulate_{role}", overwrite) as out:
        rows = []
        for name, recordings in voices(run.recordings(role)).items():
            log.info("Simulating on %s", name)
            rows += [{"voice": name, **case} for case in _cases(run, recordings, strengths)]
        if not rows:
            raise ncd.NcdError(f"The {role} speakers have too little aligned speech.")
        cases = pd.DataFrame(rows)
        summary = summarise(cases)
        ncd.tables.write_csv(cases, out / "cases.csv")
        ncd.tables.write_csv(summary, out / "summary.csv")
        figures.save(figures.dice_by_strength(cases, run.network.layers[-1]), out / "dice.png")
    return summary


def can_simulate(run: Run) -> bool:
    """Whether the run's language has the traits that the disorders damage, and their phones."""
    return all(
        each.trait in run.dissection.concepts.names
        and len({*each.phones} & {*run.language.ipa}) > 1
        for each in DISORDERS.values()
    )


def voices(recordings: Sequence[Recording]) -> dict[str, list[Recording]]:
    """Portions of about a minute. Speakers with under half of that are pooled."""
    speakers = by_speaker(recordings)
    short = [
        name for name, own in speakers.items() if sum(r.seconds for r in own) < VOICE_SECONDS / 2
    ]
    pooled = [each for name in short for each in speakers.pop(name)]
    portions = [
        (number, name, portion)
        for name, own in [*speakers.items(), ("pooled speakers", pooled)]
        for number, portion in enumerate(in_portions(own, VOICE_SECONDS), start=1)
        if number == 1 or sum(each.seconds for each in portion) >= VOICE_SECONDS / 2
        if traits.aligned_seconds(portion) >= traits.LEAST_ALIGNED_SECONDS
    ]
    portions.sort(key=lambda portion: portion[0])
    return {f"{name} {number}": portion for number, name, portion in portions[:MOST_VOICES]}


def summarise(cases: pd.DataFrame) -> pd.DataFrame:
    """Per condition, means over voices: the measures at full strength, and how they follow it."""
    measures = ["dice", "concept_dice", "lowest_anps", "dice_low", "any_trait_low"]
    clean = cases[cases["strength"] == 0].drop_duplicates("voice")
    rows = [{"condition": "as recorded", **clean[measures].mean()}]
    for condition, own in cases.groupby("condition", sort=False):
        row = {"condition": condition, **own.groupby("voice").tail(1)[measures].mean()}
        if condition in DISORDERS:
            damaged = own[own["strength"] > 0]
            ranks = own.groupby("voice")[["strength", "dice", "concept_dice"]].corr("spearman")
            # A Dice that does not move has no correlation, and counts as none.
            spearman = ranks["strength"].unstack().fillna(0).mean()
            row |= {
                "spearman_dice": spearman["dice"],
                "spearman_concept_dice": spearman["concept_dice"],
                "damaged_trait_low": own.groupby("voice").tail(1)["damaged_trait_low"].mean(),
                "cases": len(damaged),
                "among_two_lowest": (damaged["rank"] <= 2).mean(),
                "among_two_largest_falls": (damaged["rank_of_fall"] <= 2).mean(),
            }
        rows.append(row)
    return pd.DataFrame(rows)


def _cases(run: Run, recordings: list[Recording], strengths: Sequence[float]) -> Iterator[dict]:
    last = {"layer": run.network.layers[-1], "family": "consonant"}
    ranges = healthy.HealthyRange.of(run)

    def measure(audio: Audio) -> tuple[dict, pd.Series, pd.Series]:
        acts = record_frames(run, run.front_end.utterances(recordings, audio))
        result = traits.compare_phones(run, recordings[0].speaker, acts, run.dissection)
        result["held_out_as"] = ("group", [recordings[0].speaker])
        anps = traits.anps_table(result, "anps_uncapped").iloc[0].dropna()
        verdicts = ranges.judge(result, run.dissection)["verdict"].droplevel("speaker")
        low = verdicts.isin(healthy.UNDER).astype(float).where(verdicts.isin(healthy.TOLD))
        row = {
            "accuracy": result["accuracy"].item(),
            "dice": result["dice"].sel(last).item(),
            "concept_dice": result["concept_dice"].sel(last).item(),
            "lowest_anps": anps.min(),
            "two_lowest": ", ".join(anps.nsmallest(2).index),
            "dice_low": low[traits.dice_name(**last)],
            "any_trait_low": low[anps.index].max(),
        }
        return row, anps, low

    clean = measure(Recording.samples)
    for name, disorder in DISORDERS.items():
        trait = traits.signed(disorder.trait, disorder.sign)
        for strength in (0, *strengths):
            row, anps, low = measure(_damaged(run, disorder, strength)) if strength else clean
            yield row | {
                "condition": name,
                "strength": strength,
                "damaged_anps": anps.get(trait),
                "damaged_trait_low": low[trait],
                "rank": anps.rank(method="max").get(trait, np.nan),
                "rank_of_fall": (anps / clean[1]).rank(method="max").get(trait, np.nan),
            }
    for name in CONDITIONS:
        yield measure(heard_under(name))[0] | {"condition": name}


def _damaged(run: Run, disorder: Disorder, strength: float) -> Audio:
    def audio(each: Recording) -> np.ndarray:
        assert each.segments is not None
        phones = run.language.ipa
        return disorder.apply(each.samples(), each.segments, phones, strength, own_random(each))

    return audio
