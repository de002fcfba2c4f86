"""`simulate`: do Dice and ANPS find a simulated disorder, and what does a microphone do to them?"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

import ncd

from . import figures, traits
from .corpus import Recording, by_speaker, in_portions
from .disorders import DISORDERS, MICROPHONES
from .features import utterances
from .outputs import new_folder
from .run import Run

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
VOICE_SECONDS = 60
MOST_VOICES = 12

log = logging.getLogger(__name__)


def simulate(
    run: Run, role: str = "test", strengths: Sequence[float] = STRENGTHS, overwrite: bool = False
) -> pd.DataFrame:
    """Damage held-out speech, a minute at a time, and compare it with the reference."""
    if not can_simulate(run):
        raise ncd.NcdError("The simulated disorders need the French phones and traits.")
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
        figures.save(figures.dice_by_strength(cases), out / "dice.png")
    return summary


def can_simulate(run: Run) -> bool:
    """Whether the run's language has the phones and traits that the disorders damage."""
    known = {*run.language.classes, *run.dissection.concepts.names}
    return all(known.issuperset([*each.phones, each.trait]) for each in DISORDERS.values())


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
    measures = ["dice", "concept_dice", "lowest_anps"]
    clean = cases[cases["strength"] == 0].drop_duplicates("voice")
    rows = [{"condition": "as recorded", **clean[measures].mean()}]
    for condition, own in cases.groupby("condition", sort=False):
        row = {"condition": condition, **own.groupby("voice").tail(1)[measures].mean()}
        if condition in DISORDERS:
            damaged = own[own["strength"] > 0]
            ranks = own.groupby("voice")[["strength", *measures]].corr("spearman")
            # A Dice that does not move has no correlation, and counts as none.
            spearman = ranks["strength"].unstack().fillna(0).mean()
            row |= {
                "spearman_dice": spearman["dice"],
                "spearman_concept_dice": spearman["concept_dice"],
                "cases": len(damaged),
                "among_two_lowest": (damaged["rank"] <= 2).mean(),
                "among_two_largest_falls": (damaged["rank_of_fall"] <= 2).mean(),
            }
        rows.append(row)
    return pd.DataFrame(rows)


def _cases(run: Run, recordings: list[Recording], strengths: Sequence[float]) -> Iterator[dict]:
    samples = {each: each.samples() for each in recordings}

    def measure(audio: dict[Recording, np.ndarray]) -> tuple[dict, pd.Series]:
        heard = [
            utterance
            for own in by_speaker(recordings).values()
            for utterance in utterances(own, [audio[each] for each in own])
        ]
        (result,) = traits.compare_speaker(run, "", heard, [run.dissection])
        anps = traits.anps_table(result, "anps_uncapped").iloc[0]
        return {
            "accuracy": result["accuracy"].item(),
            "dice": result["dice"].sel(layer="FC3", family="consonant").item(),
            "concept_dice": result["concept_dice"].sel(layer="FC3", family="consonant").item(),
            "lowest_anps": anps.min(),
            "two_lowest": ", ".join(anps.nsmallest(2).index),
        }, anps

    clean, clean_anps = measure(samples)
    for name, disorder in DISORDERS.items():
        trait = traits.signed(disorder.trait, disorder.sign)
        for strength in (0, *strengths):
            rng = np.random.default_rng(0)
            row, anps = clean, clean_anps
            if strength:
                row, anps = measure(
                    {
                        each: disorder.apply(
                            audio, each.segments, run.language.classes, strength, rng
                        )
                        for each, audio in samples.items()
                        if each.segments
                    }
                )
            yield row | {
                "condition": name,
                "strength": strength,
                "damaged_anps": anps.get(trait),
                "rank": anps.rank(method="max").get(trait, np.nan),
                "rank_of_fall": (anps / clean_anps).rank(method="max").get(trait, np.nan),
            }
    for name, microphone in MICROPHONES.items():
        rng = np.random.default_rng(0)
        row, _ = measure({each: microphone(audio, rng) for each, audio in samples.items()})
        yield row | {"condition": name}
