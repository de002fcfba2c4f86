"""Lists a corpus: a folder per speaker, LibriSpeech, a Kaldi data folder, or a manifest."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import ncd

from . import alignments, kaldi
from .recording import Recording, clean_name

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
# Listed too, so that they are refused by name and not passed over.
UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".mp4", ".webm")
TRANSCRIPT_SUFFIXES = (".txt", ".lab")


def list_recordings(path: Path) -> list[Recording]:
    """A corpus's recordings by name, before any audio is opened."""
    if not path.exists():
        raise ncd.NcdError(f"{path} does not exist. Give a folder of speakers, or a manifest.")
    if path.name == "wav.scp":
        path = path.parent
    read = (
        _from_manifest
        if path.is_file()
        else kaldi.from_kaldi
        if kaldi.is_kaldi(path)
        else _from_folders
    )
    if not (listed := list(_with_own_files(read(path)))):
        raise ncd.NcdError(
            f"{path} holds no recordings. Give a folder with a sub-folder of "
            f"{', '.join(AUDIO_SUFFIXES)} files for each speaker, a Kaldi data folder, "
            "LibriSpeech, or a manifest."
        )
    return sorted(listed, key=lambda recording: recording.name)


def speaker_folders(root: Path) -> list[Path]:
    """A corpus's sub-folders, without hidden ones."""
    return [each for each in root.glob("[!.]*") if each.is_dir() and each.name != "__MACOSX"]


def empty_speakers(path: Path) -> list[str]:
    """The sub-folders without audio of a folder-per-speaker corpus. Other layouts have none."""
    if not path.is_dir() or kaldi.is_kaldi(path) or _librispeech_depth(path):
        return []
    return sorted(clean_name(each.name) for each in speaker_folders(path) if not _audio_in(each))


def _with_own_files(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """Add the alignment and the transcript that are named as the audio, or as its span."""

    @cache
    def files(folder: Path) -> dict[tuple[str, str], Path]:
        return {(clean_name(file.stem), file.suffix.lower()): file for file in folder.glob("*")}

    def find(places: list[Path], suffixes: Iterable[str]) -> Path | None:
        found = (
            files(place.parent).get((clean_name(place.stem), suffix))
            for place in places
            for suffix in suffixes
        )
        return next(filter(None, found), None)

    for each in recordings:
        places = [each.own_textgrid, replace(each, home=None).own_textgrid]
        yield replace(
            each,
            alignment=each.alignment or find(places, alignments.SUFFIXES),
            transcript=find(places, TRANSCRIPT_SUFFIXES),
        )


def _is_audio(file: Path) -> bool:
    return file.suffix.lower() in AUDIO_SUFFIXES + UNREADABLE_SUFFIXES


def _audio_in(folder: Path) -> list[Path]:
    return [
        file
        for file in filter(_is_audio, folder.rglob("*"))
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def _librispeech_depth(folder: Path) -> int:
    """How far down the chapters lie: 1 in a speaker's folder, 2 in a subset, 0 if nowhere."""
    for depth in range(1, 6):
        for file in folder.resolve().glob("[!.]*/" * (depth - 1) + "[0-9]*/[0-9]*-[0-9]*"):
            if file.stem.split(".")[0].split("-")[:2] == list(file.parts[-3:-1]):
                return depth
    return 0


def _speakers(root: Path) -> Iterator[Path]:
    """Each speaker's folder. In LibriSpeech, neither a subset nor a chapter is one."""
    if _librispeech_depth(root) == 1:
        yield root.resolve()
        return
    depths = {folder: _librispeech_depth(folder) for folder in speaker_folders(root)}
    if data := sorted(folder.name for folder in depths if kaldi.is_kaldi(folder)):
        raise ncd.NcdError(f"{root} holds Kaldi data folders ({', '.join(data[:5])}). Name one.")
    if loose := sorted(entry.name for entry in root.glob("[!.]*") if _is_audio(entry)):
        raise ncd.NcdError(
            f"{root} holds audio that belongs to no speaker ({', '.join(loose[:3])}). "
            "Put each speaker's recordings in a sub-folder of its own."
        )
    has_subsets = any(depth > 1 for depth in depths.values())
    for folder, depth in depths.items():
        if depth > 1:
            yield from _speakers(folder)
        elif depth or not has_subsets:
            yield folder
        elif _audio_in(folder):
            raise ncd.NcdError(
                f"{folder} lies among LibriSpeech's subsets, but is not laid out as one. "
                "Move it away, or name one subset."
            )


def _from_folders(root: Path) -> Iterator[Recording]:
    for folder in _speakers(root):
        texts: dict[tuple[Path, str], str] = {
            (file.parent, key): text
            for file in folder.rglob("[0-9]*-[0-9]*.trans.txt")
            for key, text in kaldi.read_entries(file).items()
        }
        for audio in _audio_in(folder):
            name = audio.relative_to(folder.parent).with_suffix("").as_posix()
            text = texts.get((audio.parent, audio.stem), "")
            yield Recording(clean_name(name), clean_name(folder.name), audio, text=text)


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

    with ncd.tables.about(path):
        times = {
            str(key).lower(): ncd.tables.numbers(table[key]).tolist()
            for key in table.columns
            if str(key).lower() in ("start", "end")
        }
    blanks = [math.nan] * len(rows)
    # Two visits of a speaker may reuse a file name in two folders.
    homes: dict[str, list[Path]] = {}
    for row in rows:
        homes.setdefault(row["speaker"], []).append(located(row["audio"]).absolute().parent)
    home = {speaker: os.path.commonpath(paths) for speaker, paths in homes.items()}
    for row, start, end in zip(
        rows, times.get("start", blanks), times.get("end", blanks), strict=True
    ):
        audio, speaker = located(row["audio"]), row["speaker"]
        if math.isnan(start) != math.isnan(end):
            raise ncd.NcdError(
                f"{path}: a row of {row['audio']} has only one of `start` and `end`. Give both, "
                "with -1 for the file's end, or neither, for the whole file."
            )
        stem = audio.absolute().relative_to(home[speaker]).with_suffix("").as_posix()
        recording = Recording(
            clean_name(f"{speaker}/{stem}"),
            speaker,
            audio,
            located(row["alignment"]) if row.get("alignment") else None,
            text=row.get("text", ""),
            start=0.0 if math.isnan(start) else start,
            end=None if math.isnan(end) or end == -1 else end,
        )
        yield replace(recording, name=recording.name + recording.span)
