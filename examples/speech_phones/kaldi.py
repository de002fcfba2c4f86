"""Kaldi data folders: `wav.scp` and `utt2spk`, with `text` and `segments` where they exist."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import ncd

from .outputs import safe_name
from .recording import Recording, clean_name

# Where `align` puts the TextGrids, within the data folder. The audio is often not the user's own.
TEXTGRIDS = "textgrids"

log = logging.getLogger(__name__)


def is_kaldi(folder: Path) -> bool:
    """Whether this is a data folder, even one that lacks a file."""
    return (folder / "wav.scp").exists() or (folder / "utt2spk").exists()


def from_kaldi(folder: Path) -> Iterator[Recording]:
    """A recording for each utterance, without its alignment. No command is ever run."""
    audio = _audio(folder / "wav.scp")
    listing = "segments" if (folder / "segments").exists() else "wav.scp"
    spans = _spans(folder / listing) if listing == "segments" else {k: (k, 0, None) for k in audio}
    speakers = _entries(folder / "utt2spk")
    texts = _entries(folder / "text", blank=True) if (folder / "text").exists() else {}
    _require([file for file, *_ in spans.values()], audio, folder / "segments", "wav.scp")
    _require(spans, speakers, folder / listing, "utt2spk")
    _require(speakers, spans, folder / "utt2spk", listing)
    _require(texts, spans, folder / "text", listing)
    if several := [key for key, speaker in speakers.items() if len(speaker.split()) > 1]:
        raise ncd.NcdError(f"{folder / 'utt2spk'}: {several[0]} needs one word for its speaker.")
    if len(speakers) > 1 and all(key == speaker for key, speaker in speakers.items()):
        log.warning("%s makes each utterance a speaker of its own", folder / "utt2spk")
    for key, (file, start, end) in spans.items():
        yield Recording(
            f"{speakers[key]}/{key}",
            speakers[key],
            audio[file],
            text=texts.get(key, ""),
            start=start,
            end=end,
            home=folder / TEXTGRIDS / safe_name(key),
        )


def read_entries(path: Path) -> dict[str, str]:
    """Each line's first word, and the rest of it."""
    entries: dict[str, str] = {}
    with ncd.tables.about(path):
        for number, line in enumerate(re.split("\r\n?|\n", ncd.tables.read_text(path)), start=1):
            if fields := line.lstrip("\ufeff").split(maxsplit=1):
                if (key := clean_name(fields[0])) in entries:
                    raise ncd.NcdError(f"Line {number} lists {key} again. Keep one line for it.")
                entries[key] = "".join(fields[1:]).strip()
    return entries


def _entries(path: Path, blank: bool = False) -> dict[str, str]:
    if not path.is_file():
        raise ncd.NcdError(f"{path} is missing. A Kaldi data folder needs wav.scp and utt2spk.")
    entries = read_entries(path)
    if not blank and (bare := [key for key, value in entries.items() if not value]):
        raise ncd.NcdError(f"{path}: nothing follows {bare[0]!r}. Put a space after each id.")
    return entries if path.name == "wav.scp" else {k: clean_name(v) for k, v in entries.items()}


def _require(keys: Collection[str], known: Collection[str], path: Path, other: str) -> None:
    if missing := sorted({key for key in keys if key not in known}):
        raise ncd.NcdError(
            f"{path} names {len(missing)} id(s) that {other} lacks ({', '.join(missing[:5])}). "
            "Add them there, or drop them, as Kaldi's utils/fix_data_dir.sh does."
        )


def _audio(path: Path) -> dict[str, Path]:
    entries = _entries(path)
    for key, entry in entries.items():
        if entry.endswith("|") or entry.startswith("|") or entry == "-":
            raise ncd.NcdError(
                f"{path}: {key} is a command ({entry[:80]}), and commands are never run. Put the "
                "audio file's own path there: WAV, FLAC, Ogg and MP3 are read at any rate. If the "
                "command picks a channel or changes the audio, save its output and name that file."
            )
        if re.search(r"^(ark|scp)(,\w+)*:|:\d+(\[.*])?$", entry):
            raise ncd.NcdError(
                f"{path}: {key} points into an archive ({entry[:80]}), which cannot be read. Save "
                "each recording as a file, as Kaldi's wav-copy does, and put its path there."
            )
    files = {key: Path(entry.strip("\"'").replace("\\", "/")) for key, entry in entries.items()}
    files = {
        key: file.expanduser() if file.parts[:1] == ("~",) else file for key, file in files.items()
    }
    base = _base(path, [file for file in files.values() if not file.is_absolute()])
    return {key: base / file for key, file in files.items()}


def _base(path: Path, relative: list[Path]) -> Path:
    """The folder that relative paths start from. In a recipe, it lies above the data folder."""
    if not relative:
        return path.parent
    above = [*path.absolute().parents, *path.parent.resolve().joinpath(path.name).parents]
    for bases in (above, [Path.cwd()]):
        for file in relative:
            found = {(base / file).resolve(): base for base in bases if (base / file).is_file()}
            if len(found) > 1:
                raise ncd.NcdError(
                    f"{path}: {file} could be {' or '.join(map(str, found))}. Write whole paths."
                )
            if found:
                return next(iter(found.values()))
    raise ncd.NcdError(
        f"{path}: {relative[0]} is not in that folder, one above it, or the current one. "
        "Run from the recipe's folder, or write whole paths."
    )


def _spans(path: Path) -> dict[str, tuple[str, float, float | None]]:
    spans: dict[str, tuple[str, float, float | None]] = {}
    for key, entry in _entries(path).items():
        try:
            file, start, end = entry.split()
            spans[key] = (file, float(start), None if float(end) == -1 else float(end))
        except ValueError:
            raise ncd.NcdError(
                f"{path}: '{key} {entry[:80]}' is not 'utterance recording start end', with "
                "seconds such as 1.5. A channel cannot be chosen; save it as a file of its own."
            ) from None
    return spans
