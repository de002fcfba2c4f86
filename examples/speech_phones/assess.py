"""`assess`: Dice and weakened traits of new speakers, and their scores if the run has scorers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

import ncd

from . import healthy, traits
from .aligner import Aligner
from .alignments import to_segments
from .blocks import TooLittleSpeechError, speaker_blocks
from .corpus import Recording, by_speaker, checked, empty_speakers, list_recordings
from .outputs import new_folder
from .pages import Assessment, Pages
from .run import Run
from .scoring import Scorers, explain
from .screening import bandwidth_fault

log = logging.getLogger(__name__)


def assess(
    run: Run,
    corpus: Path,
    out: Path,
    visits: Sequence[tuple[str, str]] = (),
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `speakers.csv` and a page per speaker, and return that table."""
    if run.dissection.detectors.empty:
        raise ncd.NcdError(f"{run.folder} has no detectors. Train for longer, then dissect again.")
    scorers, ranges = Scorers.of(run), healthy.HealthyRange.of(run)
    # A sub-folder without audio is refused like any other lack of speech, not passed over.
    speakers = by_speaker(list_recordings(corpus))
    speakers |= {name: [] for name in empty_speakers(corpus)}
    if unknown := [name for pair in visits for name in pair if name not in speakers]:
        raise ncd.NcdError(
            f"The visit {unknown[0]!r} is not among {', '.join(list(speakers)[:10])}."
        )
    aligner = Aligner(run.language) if run.language.aligner else None
    run.front_end  # noqa: B018  A missing encoder is no fault of the first speaker.
    with new_folder(out, overwrite) as folder:
        assessed, refused = {}, {}
        for name, recordings in speakers.items():
            try:
                assessed[name] = _assess_speaker(run, name, recordings, scorers, ranges, aligner)
            except ncd.NcdError as error:
                refused[name] = str(error)
                log.warning("%s is refused: %s", name, error)
        if not assessed:
            reasons = [f"{name}: {reason}" for name, reason in refused.items()]
            raise ncd.NcdError("\n  ".join(["No speaker could be assessed:", *reasons]))
        table = pd.DataFrame([_summary(each) for each in assessed.values()]).round(2)
        ncd.tables.write_csv(table, folder / "speakers.csv")
        _write_details(assessed, refused, folder)
        Pages(run, assessed, refused, scorers.scales, ranges.speakers).write(folder, visits)
    return table


def _assess_speaker(
    run: Run,
    name: str,
    recordings: list[Recording],
    scorers: Scorers,
    ranges: healthy.HealthyRange,
    aligner: Aligner | None,
) -> Assessment:
    if not recordings:
        raise TooLittleSpeechError("too little speech (the folder holds no audio)")
    recordings = [checked(each, None) for each in recordings]
    if len({each.name for each in recordings}) < len(recordings):
        raise ncd.NcdError("a recording is listed twice, or in two formats")
    notes: list[str] = []
    if run.has_heard(recordings):
        notes.append("This speaker trained the network, which flatters every figure.")
    recordings = _with_phones(run, recordings, aligner, notes)
    seconds = traits.aligned_seconds(recordings)
    if too_few := seconds < traits.LEAST_ALIGNED_SECONDS:
        notes.append(
            f"Traits need {traits.LEAST_ALIGNED_SECONDS:.0f} s of aligned phones, and there are "
            f"{seconds:.1f} s. Put a TextGrid or a .txt transcript beside each recording."
        )
        if not scorers.scorers:
            raise TooLittleSpeechError(" ".join(notes))
    utterances, result = list(run.front_end.utterances(recordings)), Assessment(name, notes)
    if scorers.scorers:
        blocks = speaker_blocks(run, utterances)
        if fault := bandwidth_fault(blocks.narrowband, scorers.narrow_share):
            raise ncd.NcdError(fault)
        if any(each.is_unusual(blocks.inputs) for each in scorers.scorers.values()):
            notes.append("This speech is unlike any rated speaker's, so its score may be far off.")
        scores = {
            rating: explain(scorer, blocks.inputs, run.dissection)
            for rating, scorer in scorers.scorers.items()
        }
        result = replace(
            result, scores=scores, speech_seconds=blocks.speech_seconds, places=blocks.places
        )
    if not too_few:
        (comparison,) = traits.compare_speaker(run, name, utterances, [run.dissection])
        result = replace(
            result, comparison=comparison, judged=ranges.judge(comparison, run.dissection)
        )
    for note in notes:
        log.info("%s: %s", name, note)
    return result


def _with_phones(
    run: Run, recordings: list[Recording], aligner: Aligner | None, notes: list[str]
) -> list[Recording]:
    """The recordings with their alignments, made from the transcripts if need be."""
    found, misfits = [], 0
    for each in recordings:
        try:
            if each.alignment:
                each = checked(each, run.language)
            elif aligner and (each.text or each.transcript):
                placed = aligner.place(each)
                each = replace(each, segments=to_segments(placed.tiers["phones"], run.language))
                if placed.doubtful:
                    notes.append(
                        f"{each.name} barely fits its transcript; check that it is its own."
                    )
        except ncd.NcdError as error:
            notes.append(f"{each.name} does not count for Dice and traits: {error}.")
            misfits += not each.alignment
        found.append(each)
    if misfits > sum(each.segments is not None for each in found):
        # Some wrong transcripts pass the aligner, and would read as a severe disorder.
        notes.append("Most transcripts could not be aligned, so the others are not trusted either.")
        return recordings
    return found


def _summary(each: Assessment) -> dict[str, object]:
    """A speaker's scores, Dice in the last layer with its verdicts, and weakened traits."""
    row: dict[str, object] = {"speaker": each.name}
    row |= {rating: score.value for rating, score in each.scores.items()}
    if each.comparison is not None:
        for measure, own in each.dice.iterrows():
            row |= {str(measure): own["value"], f"{measure}: verdict": own["verdict"]}
        row["traits judged"] = each.told
        row["weakened traits"] = each.traits_that_are(healthy.LOW)
        row["weakened, perhaps by the recording"] = each.traits_that_are(healthy.CONDITIONS_SUFFICE)
    return row | {"notes": " ".join(each.notes)}


def _write_details(assessed: dict[str, Assessment], refused: dict[str, str], folder: Path) -> None:
    scored = [
        (each, rating, score) for each in assessed.values() for rating, score in each.scores.items()
    ]
    if scored:
        rows = [
            {"speaker": each.name, "rating": rating, "score": score.value}
            | dict(zip(("low", "high"), score.interval, strict=True))
            | {"speech_seconds": each.speech_seconds, "base": score.base, **score.parts}
            for each, rating, score in scored
        ]
        ncd.tables.write_csv(pd.DataFrame(rows).round(3), folder / "details.csv")
        seconds = [each.places.assign(rating=r, score=score.seconds) for each, r, score in scored]
        ncd.tables.write_csv(pd.concat(seconds).round(3), folder / "seconds.csv")
    if compared := [each.comparison for each in assessed.values() if each.comparison is not None]:
        whole = traits.joined(compared)
        ncd.tables.write_csv(traits.speaker_table(whole), folder / "measures.csv")
        ncd.tables.write_csv(
            traits.anps_table(whole).dropna(axis=1, how="all"), folder / "anps.csv"
        )
        judged = [each.judged for each in assessed.values() if each.comparison is not None]
        ncd.tables.write_csv(pd.concat(judged), folder / "verdicts.csv")
    if refused:
        reasons = pd.DataFrame({"speaker": list(refused), "reason": list(refused.values())})
        ncd.tables.write_csv(reasons, folder / "refused.csv")
