"""`assess`: scores and weakened traits of new speakers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

import ncd

from . import traits
from .align import Aligner
from .alignments import to_segments
from .blocks import TooLittleSpeechError, speaker_blocks
from .corpus import Recording, by_speaker, checked, clean_name, list_recordings, speaker_folders
from .features import utterances
from .outputs import new_folder
from .pages import Assessment, Pages
from .run import Run
from .scorer import Scorer
from .scoring import explain, load_scorers
from .screening import bandwidth_fault

SHAPLEY_ORDERS = 8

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
    scorers, narrow_share = load_scorers(run)
    if not scorers:
        log.warning("%s has no scorers, so only traits are assessed; see `regress`", run.folder)
    speakers = _speakers(corpus)
    if unknown := [name for pair in visits for name in pair if name not in speakers]:
        raise ncd.NcdError(
            f"The visit {unknown[0]!r} is not among {', '.join(list(speakers)[:10])}."
        )
    aligner = Aligner(run.language) if run.language.aligner else None
    with new_folder(out, overwrite) as folder:
        assessed, refused = {}, {}
        for name, recordings in speakers.items():
            try:
                assessed[name] = _assess_speaker(
                    run, name, recordings, scorers, narrow_share, aligner
                )
            except ncd.NcdError as error:
                refused[name] = str(error)
                log.warning("%s is refused: %s", name, error)
        if not assessed:
            reasons = [f"{name}: {reason}" for name, reason in refused.items()]
            raise ncd.NcdError("\n  ".join(["No speaker could be assessed:", *reasons]))
        table = pd.DataFrame(
            [[each.scores[rating].value for rating in scorers] for each in assessed.values()],
            pd.Index(list(assessed), name="speaker"),
            list(scorers),
        ).round(2)
        ncd.tables.write_csv(table, folder / "speakers.csv")
        _write_details(assessed, refused, folder)
        Pages(run, assessed, refused).write(folder, visits)
    return table.reset_index()


def _speakers(corpus: Path) -> dict[str, list[Recording]]:
    speakers = by_speaker(list_recordings(corpus))
    # A sub-folder without audio is refused like any other lack of speech, not passed over.
    for folder in speaker_folders(corpus) if corpus.is_dir() else ():
        speakers.setdefault(clean_name(folder.name), [])
    return speakers


def _assess_speaker(
    run: Run,
    name: str,
    recordings: list[Recording],
    scorers: dict[str, Scorer],
    narrow_share: float,
    aligner: Aligner | None,
) -> Assessment:
    if not recordings:
        raise TooLittleSpeechError("too little speech (the folder holds no audio)")
    recordings = [checked(each, None) for each in recordings]
    if len({each.name for each in recordings}) < len(recordings):
        raise ncd.NcdError("a recording is listed twice, or in two formats")
    blocks = speaker_blocks(run, recordings)
    if fault := bandwidth_fault(blocks.narrowband, narrow_share):
        raise ncd.NcdError(fault)
    inputs = torch.from_numpy(blocks.detectors)
    scores = {
        rating: explain(scorer, inputs, run.dissection.detectors, SHAPLEY_ORDERS)
        for rating, scorer in scorers.items()
    }
    notes: list[str] = []
    recordings = [_with_phones(run, each, aligner, notes) for each in recordings]
    seconds, comparison = traits.aligned_seconds(recordings), None
    if seconds >= traits.LEAST_ALIGNED_SECONDS:
        (comparison,) = traits.compare_speaker(run, name, utterances(recordings), [run.dissection])
    else:
        notes.append(
            f"Traits need {traits.LEAST_ALIGNED_SECONDS:.0f} s of aligned phones, and there are "
            f"{seconds:.1f} s. Put a TextGrid or a .txt transcript beside each recording."
        )
    for note in notes:
        log.info("%s: %s", name, note)
    return Assessment(name, blocks.speech_seconds, blocks.places, scores, comparison, notes)


def _with_phones(
    run: Run, recording: Recording, aligner: Aligner | None, notes: list[str]
) -> Recording:
    """The recording with its alignment, made from the transcript if need be."""
    try:
        if recording.alignment:
            return checked(recording, run.language)
        if not aligner or not (recording.text or recording.transcript):
            return recording
        phones = aligner.align(recording)["phones"]
        return replace(recording, segments=to_segments(phones, run.language))
    except ncd.NcdError as error:
        notes.append(f"{recording.audio.name} counts for scores, but not for traits: {error}.")
        return recording


def _write_details(assessed: dict[str, Assessment], refused: dict[str, str], folder: Path) -> None:
    scored = [
        (each, rating, score) for each in assessed.values() for rating, score in each.scores.items()
    ]
    if scored:
        rows = [
            {"speaker": each.name, "rating": rating, "score": score.value}
            | dict(zip(("low", "high"), score.interval, strict=True))
            | {"speech_seconds": each.speech_seconds, "base": score.base, **score.traits}
            for each, rating, score in scored
        ]
        ncd.tables.write_csv(pd.DataFrame(rows).round(3), folder / "details.csv")
        seconds = [each.places.assign(rating=r, score=score.seconds) for each, r, score in scored]
        ncd.tables.write_csv(pd.concat(seconds).round(3), folder / "seconds.csv")
    if comparisons := [
        each.comparison for each in assessed.values() if each.comparison is not None
    ]:
        ncd.tables.write_csv(traits.anps_table(traits.joined(comparisons)), folder / "anps.csv")
    if refused:
        reasons = pd.DataFrame({"speaker": list(refused), "reason": list(refused.values())})
        ncd.tables.write_csv(reasons, folder / "refused.csv")
