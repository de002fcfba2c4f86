"""Corpora: a folder per speaker, or a manifest."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
import soxr

import ncd

from . import alignments, decoding
from .alignments import Segments
from .language import Language

RATE = 16_000
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".mp4", ".webm")
TRANSCRIPT_SUFFIXES = (".txt", ".lab")
# Aligners round up to a frame, and MP3 decoders differ by a few frames of padding.
ALIGNMENT_SLACK = 0.06

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Recording:
    """One audio file. `name` is `speaker/path without suffix`, and unique in its corpus."""

    name: str
    speaker: str
    audio: Path
    alignment: Path | None = None
    transcript: Path | None = None
    text: str = ""
    seconds: float = 0.0
    segments: Segments | None = None

    def samples(self) -> np.ndarray:
        """The audio as mono float32 at 16 kHz."""
        try:
            channels, rate = decoding.read(self.audio)
        except soundfile.LibsndfileError as error:
            raise ncd.NcdError(f"{self.audio}: damaged audio ({error.error_string})") from error
        if not np.isfinite(channels).all():
            raise ncd.NcdError(f"{self.audio}: damaged audio (some samples are not numbers)")
        mono = channels.mean(axis=1)
        return mono if rate == RATE else soxr.resample(mono, rate, RATE)

    def words(self) -> str:
        """The transcript, from the manifest or from the file beside the audio; '' if none."""
        return self.text or (ncd.tables.read_text(self.transcript) if self.transcript else "")


def read_corpus(path: Path, language: Language | None) -> list[Recording]:
    """List and check a corpus. One error names every faulty file.

    Alignments are read only if a language is given.
    """
    recordings, problems = [], []
    seen: dict[object, Path] = {}
    for recording in list_recordings(path):
        try:
            for key in (recording.name, recording.audio.resolve()):
                if key in seen:
                    raise ncd.NcdError(
                        f"{recording.audio}: listed twice, or in two formats ({seen[key]})"
                    )
                seen[key] = recording.audio
            recordings.append(checked(recording, language))
        except ncd.NcdError as error:
            problems.append(str(error))
    if problems:
        raise ncd.NcdError("\n  ".join([f"{len(problems)} file(s) need mending:", *problems]))
    return recordings


def list_recordings(path: Path) -> list[Recording]:
    """A corpus's recordings by name, before any file is opened."""
    if not path.exists():
        raise ncd.NcdError(f"{path} does not exist. Give a folder of speakers, or a manifest.")
    listed = list(_from_folder(path) if path.is_dir() else _from_manifest(path))
    if not listed:
        raise ncd.NcdError(
            f"{path} holds no recordings. Give a folder with a sub-folder of "
            f"{', '.join(AUDIO_SUFFIXES)} files for each speaker, or a manifest."
        )
    return sorted(listed, key=lambda recording: recording.name)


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


def in_portions(recordings: Iterable[Recording], seconds: float) -> Iterator[list[Recording]]:
    """Consecutive recordings that together last `seconds` or just over; the last may be shorter."""
    portion: list[Recording] = []
    for recording in recordings:
        portion.append(recording)
        if sum(each.seconds for each in portion) >= seconds:
            yield portion
            portion = []
    if portion:
        yield portion


def speaker_folders(root: Path) -> list[Path]:
    """A corpus's sub-folders, without hidden ones."""
    return [each for each in root.glob("[!.]*") if each.is_dir() and each.name != "__MACOSX"]


def clean_name(text: str) -> str:
    """A name as it is compared: macOS stores accents in file names decomposed."""
    return unicodedata.normalize("NFC", text.strip())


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
        )
    return replace(recording, seconds=seconds, segments=segments)


def _index(files: Iterable[Path]) -> dict[tuple[Path, str], Path]:
    return {(file.with_suffix(""), file.suffix.lower()): file for file in files}


def _beside(audio: Path, suffixes: Iterable[str], index: dict) -> Path | None:
    keys = [(audio.with_suffix(""), suffix) for suffix in suffixes]
    return next((index[key] for key in keys if key in index), None)


def _from_folder(root: Path) -> Iterator[Recording]:
    suffixes = AUDIO_SUFFIXES + UNREADABLE_SUFFIXES
    entries = root.glob("[!.]*")
    if loose := sorted(entry.name for entry in entries if entry.suffix.lower() in suffixes):
        raise ncd.NcdError(
            f"{root} holds audio that belongs to no speaker ({', '.join(loose[:3])}). "
            "Put each speaker's recordings in a sub-folder of its own."
        )
    for folder in speaker_folders(root):
        files = [
            file
            for file in folder.rglob("*")
            if not any(part.startswith(".") for part in file.relative_to(folder).parts)
        ]
        index = _index(files)
        for audio in (file for file in files if file.suffix.lower() in suffixes):
            yield Recording(
                clean_name(audio.relative_to(root).with_suffix("").as_posix()),
                clean_name(folder.name),
                audio,
                _beside(audio, alignments.SUFFIXES, index),
                _beside(audio, TRANSCRIPT_SUFFIXES, index),
            )


def _from_manifest(path: Path) -> Iterator[Recording]:
    table = ncd.tables.read_table(path, columns=["audio", "speaker"])
    rows = [
        {str(key).lower(): cell for key, cell in row.items()} for row in table.to_dict("records")
    ]
    if len(blank := table.index[(table["audio"] == "") | (table["speaker"] == "")]):
        listed = ", ".join(map(str, blank[:10]))
        raise ncd.NcdError(f"{path}: row {listed} lacks its audio file or its speaker.")
    spellings = table["speaker"].drop_duplicates()
    if len(alike := spellings[spellings.str.casefold().duplicated(keep=False)]):
        raise ncd.NcdError(
            f"{path}: the speakers {', '.join(alike)} differ only in letter case. "
            "Spell each speaker in one way."
        )

    def located(cell: str) -> Path:
        return path.parent / cell.replace("\\", "/")

    folders = {located(row["audio"]).parent for row in rows}
    index = _index(file for folder in folders for file in folder.glob("*"))
    # Two visits of a speaker may reuse a file name in two folders.
    homes: dict[str, list[Path]] = {}
    for row in rows:
        homes.setdefault(row["speaker"], []).append(located(row["audio"]).absolute().parent)
    home = {speaker: os.path.commonpath(paths) for speaker, paths in homes.items()}
    for row in rows:
        audio, speaker = located(row["audio"]), row["speaker"]
        stem = audio.absolute().relative_to(home[speaker]).with_suffix("").as_posix()
        yield Recording(
            clean_name(f"{speaker}/{stem}"),
            speaker,
            audio,
            located(row["alignment"])
            if row.get("alignment")
            else _beside(audio, alignments.SUFFIXES, index),
            _beside(audio, TRANSCRIPT_SUFFIXES, index),
            row.get("text", ""),
        )
