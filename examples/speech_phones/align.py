"""`align`: TextGrids for a corpus with transcripts."""

from __future__ import annotations

import logging
from pathlib import Path

import pandas as pd

import ncd

from .aligner import UNPLACED_PHONE, Aligner, Placement
from .alignments import write_textgrid
from .corpus import Recording, read_corpus
from .language import Language
from .outputs import new_folder, safe_name

COLUMNS = ("audio", "start", "end", "speaker", "alignment", "words", "unplaced", "doubtful", "text")

log = logging.getLogger(__name__)


def align(corpus: Path, language: Language, out: Path | None, overwrite: bool = False) -> list[str]:
    """Write a TextGrid per recording, and return what could not be aligned.

    Without `out`, each goes where the corpus is searched for it, and recordings with an alignment
    are left alone.
    """
    recordings = read_corpus(corpus, None)
    aligner = Aligner(language)
    if out is None:
        if overwrite:
            raise ncd.NcdError(
                "Alignments within a corpus are never replaced, as they may hold your own work. "
                "Delete those to be redone, or write to another folder with --out."
            )
        targets = {
            each: each.own_textgrid
            for each in recordings
            if not (each.alignment or each.own_textgrid.exists())
        }
        if kept := len(recordings) - len(targets):
            log.info("%d recording(s) keep the alignment that they have", kept)
        return _write_all(aligner, targets)[1]
    with new_folder(out, overwrite) as folder:
        names = {
            each: "/".join(map(safe_name, each.name.split("/"))) + ".TextGrid"
            for each in recordings
        }
        done, failures = _write_all(aligner, {each: folder / name for each, name in names.items()})
        rows = [
            (
                str(each.audio.resolve()),
                *((each.start, each.end or -1) if each.is_span else (None, None)),
                *(each.speaker, f"./{names[each]}"),
                *(found.words, len(found.unplaced), "yes" if found.doubtful else "no"),
                " ".join(each.words().split()),
            )
            for each, found in done.items()
        ]
        table = pd.DataFrame(rows, columns=COLUMNS)
        if not any(each.is_span for each in done):
            table = table.drop(columns=["start", "end"])
        ncd.tables.write_csv(table, folder / "manifest.csv")
    return failures


def _write_all(
    aligner: Aligner, targets: dict[Recording, Path]
) -> tuple[dict[Recording, Placement], list[str]]:
    done, failures = {}, []
    for recording, path in targets.items():
        try:
            done[recording] = aligner.place(recording)
        except ncd.NcdError as error:
            failures.append(f"{recording.source}: {error}")
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_textgrid(path, done[recording].tiers, recording.seconds)
        except OSError as error:
            raise ncd.NcdError(
                f"{path} cannot be written ({error.strerror}). Name another folder with --out."
            ) from error
    log.info("Aligned %d of %d recordings", len(done), len(targets))
    _report(done)
    return done, failures


def _report(done: dict[Recording, Placement]) -> None:
    lines = [
        f"{each.name}: {len(found.unplaced)} of {found.words} ({' '.join(found.unplaced[:8])}"
        f"{' …' * (len(found.unplaced) > 8)})"
        for each, found in done.items()
        if found.unplaced
    ]
    log.log(
        logging.WARNING if lines else logging.INFO,
        "%d of their %d words are unplaced. Audio without a word is marked %s, and left out.%s",
        sum(len(found.unplaced) for found in done.values()),
        sum(found.words for found in done.values()),
        UNPLACED_PHONE,
        "".join(f"\n  {line}" for line in lines),
    )
    if doubtful := [each.name for each, found in done.items() if found.doubtful]:
        log.warning(
            "%d recording(s) barely fit their transcripts. Either the speech is very unclear, or "
            "the transcript is wrong; listen to them:\n  %s",
            len(doubtful),
            "\n  ".join(doubtful),
        )
