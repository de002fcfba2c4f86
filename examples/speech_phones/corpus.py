"""Corpora: checked recordings, and ways to group them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import soundfile

import ncd

from . import alignments, decoding
from .decoding import RATE
from .language import Language
from .layouts import empty_speakers, list_recordings
from .recording import Recording, clean_name

__all__ = [
    "RATE",
    "Recording",
    "aligned",
    "by_speaker",
    "checked",
    "clean_name",
    "empty_speakers",
    "in_portions",
    "list_recordings",
    "read_corpus",
]

# Aligners round up to a frame, and MP3 decoders differ by a few frames of padding.
ALIGNMENT_SLACK = 0.06
# Kaldi lets a span end this far past its file, so its corpora have such spans.
SPAN_SLACK = 0.5

log = logging.getLogger(__name__)


class _Lasting(Protocol):
    @property
    def seconds(self) -> float: ...


Lasting = TypeVar("Lasting", bound=_Lasting)


def read_corpus(path: Path, language: Language | None) -> list[Recording]:
    """List and check a corpus. One error names every faulty file.

    Alignments are read only if a language is given.
    """
    recordings, problems = [], []
    seen: dict[object, Path] = {}
    for recording in list_recordings(path):
        try:
            for key in (recording.name, (recording.audio.resolve(), recording.span)):
                if key in seen:
                    raise ncd.NcdError(
                        f"{recording.source}: listed twice, or in two formats ({seen[key]})"
                    )
                seen[key] = recording.audio
            recordings.append(checked(recording, language))
        except ncd.NcdError as error:
            problems.append(str(error))
    if problems:
        raise ncd.NcdError("\n  ".join([f"{len(problems)} file(s) need mending:", *problems]))
    return recordings


def aligned(recordings: list[Recording]) -> list[Recording]:
    """The recordings that have an alignment; the others are reported."""
    missing = [recording.name for recording in recordings if recording.segments is None]
    if len(missing) == len(recordings):
        raise ncd.NcdError("No recording has a TextGrid or .lbl file. Run `align` first.")
    if missing:
        log.warning("Left out, without alignment (%d): %s", len(missing), ", ".join(missing[:10]))
    return [recording for recording in recordings if recording.segments is not None]


def by_speaker(recordings: Iterable[Recording]) -> dict[str, list[Recording]]:
    """Group recordings by speaker, in order of first appearance."""
    groups: dict[str, list[Recording]] = {}
    for recording in recordings:
        groups.setdefault(recording.speaker, []).append(recording)
    return groups


def in_portions(recordings: Iterable[Lasting], seconds: float) -> Iterator[list[Lasting]]:
    """Consecutive recordings that together last `seconds` or just over; the last may be shorter."""
    portion, so_far = [], 0.0
    for recording in recordings:
        portion.append(recording)
        if (so_far := so_far + recording.seconds) >= seconds:
            yield portion
            portion, so_far = [], 0.0
    if portion:
        yield portion


def checked(recording: Recording, language: Language | None) -> Recording:
    """The recording with its length and, given a language, its phones."""
    audio, alignment = recording.audio, recording.alignment
    if not audio.is_file():
        raise ncd.NcdError(f"{audio}: no such file")
    if not audio.stat().st_size:
        raise ncd.NcdError(f"{audio}: the file is empty")
    try:
        seconds = decoding.seconds(audio)
    except soundfile.LibsndfileError as error:
        raise ncd.NcdError(f"{audio}: not WAV, FLAC, Ogg or MP3 audio; convert it") from error
    if recording.is_span:
        start, end = recording.start, seconds if recording.end is None else recording.end
        if not 0 <= start < min(end, seconds) or end > seconds + SPAN_SLACK:
            raise ncd.NcdError(
                f"{recording.source}: no such span in its {seconds:.2f} s. "
                "Give a start and a later end, in seconds."
            )
        seconds = min(end, seconds) - start
    if language is None or alignment is None:
        return replace(recording, seconds=seconds)
    if not alignment.is_file():
        raise ncd.NcdError(f"{alignment}: no such file")
    try:
        segments = alignments.read_alignment(alignment, language, recording.speaker)
    except ncd.NcdError as error:
        raise ncd.NcdError(f"{alignment}: {error}") from error
    if segments.ends[-1] > seconds + ALIGNMENT_SLACK:
        raise ncd.NcdError(
            f"{alignment}: the alignment ({segments.ends[-1]:.2f} s) "
            f"is longer than its audio ({seconds:.2f} s)"
            + "; a span's alignment counts from the span's start"
            * recording.is_span
        )
    return replace(recording, seconds=seconds, segments=segments)
