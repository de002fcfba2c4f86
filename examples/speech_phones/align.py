"""Forced alignment of transcripts, with SoundSwallower."""

from __future__ import annotations

import logging
import re
import unicodedata
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import soundswallower

import ncd

from . import espeak
from .alignments import write_textgrid
from .corpus import RATE, Recording, read_corpus
from .language import Language
from .outputs import new_folder, safe_name
from .textgrids import Interval

# The phone pass needs memory in proportion to the square of the length.
LONGEST_SECONDS = 180
# The models expect silence around speech, which tightly cut clips lack.
PADDING_FRAMES = 20
FRAMES_PER_SECOND = 100
BEAMS = (1e-80, 1e-200)

Pronunciation = tuple[str, ...]

log = logging.getLogger(__name__)


@dataclass
class Word:
    """A word of a transcript: how it may sound anywhere, and how only before a vowel."""

    text: str
    plain: list[Pronunciation]
    linked: list[Pronunciation]


class Aligner:
    """Finds the words and phones of a transcript in its audio."""

    def __init__(self, language: Language) -> None:
        self.settings = language.aligner
        if not {"model", "voice"} <= self.settings.keys():
            raise ncd.NcdError(
                f"{language.folder}/language.toml names no [aligner] model and voice."
            )
        self.written: dict[str, str] = self.settings.get("written", {})
        self.from_ipa = {ipa: phone for phone, ipa in self.written.items()}
        self.from_ipa |= self.settings.get("espeak", {})
        self.decoder = soundswallower.Decoder(
            hmm=soundswallower.get_model_path(self.settings["model"]),
            loglevel="FATAL",
            fsgusealtpron=False,
            bestpath=False,
        )

    def align(self, recording: Recording) -> dict[str, list[Interval]]:
        """The tiers `words` and `phones`."""
        if recording.seconds > LONGEST_SECONDS:
            raise ncd.NcdError(
                f"longer than {LONGEST_SECONDS} s; cut it into sentences or passages"
            )
        words = self.words(recording.words())
        if not words:
            raise ncd.NcdError("no transcript; put one in a .txt file of the same name")
        samples = recording.samples()
        if not samples.any():
            raise ncd.NcdError("the audio is silent")
        padded = np.pad(samples / np.abs(samples).max() * 20_000, PADDING_FRAMES * RATE // 100)
        # Digital silence has no logarithm, and is unlike any pause that the model has heard.
        padded += np.random.default_rng(0).normal(0, 2, len(padded))
        audio = padded.astype("<i2").tobytes()
        found = self._decode(words, audio)
        # A liaison cannot come before a pause, which shows only once the words are placed.
        before_pause = [
            word
            for word, phones, following in zip(words, found, found[1:], strict=False)
            if tuple(name for *_, name in phones) in word.linked and following[0][0] > phones[-1][1]
        ]
        for word in before_pause:
            word.linked = []
        if before_pause:
            found = self._decode(words, audio)
        spans = [
            (phones[0][0], phones[-1][1], word.text)
            for word, phones in zip(words, found, strict=True)
        ]
        phones = [(a, b, self.written.get(name, name)) for word in found for a, b, name in word]
        seconds = recording.seconds
        return {"words": _within(spans, seconds), "phones": _within(phones, seconds)}

    def words(self, text: str) -> list[Word]:
        """Cut a transcript into words, with the pronunciations that their neighbours allow."""
        text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
        tokens = re.findall(r"\d+(?:[.,]\d+)+|[^\W_]+(?:['-][^\W_]+)*|[%&€$]|[.,;:!?]", text)
        parts = [part for token in tokens for part in self._parts(token)]
        words = [None if part in ".,;:!?" else self._word(part) for part in parts]
        linking = self.settings.get("linking", "").split()
        for word, following in zip(words, [*words[1:], None], strict=False):
            if word and not (following and following.plain[0][0] in linking):
                word.linked = []
        return [word for word in words if word]

    def _parts(self, token: str) -> list[str]:
        if self.decoder.lookup_word(token):
            return [token]
        if "-" in token:
            return [part for piece in token.split("-") for part in self._parts(piece)]
        head, apostrophe, tail = token.partition("'")
        if tail and self.decoder.lookup_word(head + apostrophe) and self.written:
            return [head + apostrophe, *self._parts(tail)]
        return [token]

    def _word(self, text: str) -> Word:
        variants: list[Pronunciation] = []
        for number in count(1):
            phones = self.decoder.lookup_word(text if number == 1 else f"{text}({number})")
            if not phones:
                break
            variants.append(tuple(str(phones).split()))
        if not variants:
            if not (guess := self._guess(text)):
                raise ncd.NcdError(f"cannot pronounce {text!r}; spell it as it was said")
            return Word(text, [guess], [])
        liaisons = self.settings.get("liaisons", "").split()
        linked = [each for each in variants if each[-1] in liaisons and each[:-1] in variants]
        if linked:
            # Some words end in that consonant on their own too, as "huit" does.
            linked = [each for each in linked if each[-1:] != self._guess(text)[-1:]]
        return Word(text, [each for each in variants if each not in linked], linked)

    def _guess(self, text: str) -> Pronunciation:
        longest_first = "|".join(map(re.escape, sorted(self.from_ipa, key=len, reverse=True)))
        symbols = re.findall(longest_first, espeak.pronounce(text, self.settings["voice"]))
        return tuple(phone for symbol in symbols for phone in self.from_ipa[symbol].split())

    def _decode(self, words: list[Word], audio: bytes) -> list[list[Interval]]:
        """Each word's phones, in frames of the padded audio."""
        decoder = self.decoder
        transitions = []
        for state, word in enumerate(words):
            for phones in word.plain + word.linked:
                name = "=" + "_".join(phones)
                if not decoder.lookup_word(name):
                    decoder.add_word(name, " ".join(phones), update=False)
                transitions.append((state, state + 1, 1.0, name))
        for beam in BEAMS:
            for key in ("beam", "pbeam", "wbeam"):
                decoder.config[key] = beam
            decoder.set_fsg(decoder.create_fsg("transcript", 0, len(words), transitions))
            decoder.start_utt()
            decoder.process_raw(audio, full_utt=True)
            decoder.end_utt()
            if len((decoder.hyp.text or "").split()) != len(words):
                continue
            try:
                alignment = decoder.alignment
            except RuntimeError:
                continue
            return [
                [(phone.start, phone.start + phone.duration, phone.name) for phone in word]
                for word in alignment.words()
                if word.name.startswith("=")
            ]
        raise ncd.NcdError("the transcript does not fit the audio")


def _within(intervals: list[Interval], seconds: float) -> list[Interval]:
    """Frames of the padded audio as seconds of the recording."""

    def time(frame: float) -> float:
        return min(max((frame - PADDING_FRAMES) / FRAMES_PER_SECOND, 0), seconds)

    timed = [(time(start), time(end), name) for start, end, name in intervals]
    return [(start, end, name) for start, end, name in timed if end > start]


def align(corpus: Path, language: Language, out: Path | None, overwrite: bool = False) -> list[str]:
    """Write a TextGrid per recording, and return what could not be aligned.

    Without `out`, each goes beside its audio, and recordings with an alignment are left alone.
    """
    recordings = read_corpus(corpus, None)
    aligner = Aligner(language)
    if out is None:
        if overwrite:
            raise ncd.NcdError(
                "Alignments beside the audio are never replaced, as they may hold your own work. "
                "Delete those to be redone, or write to another folder with --out."
            )
        targets = {each: each.audio.with_suffix(".TextGrid") for each in recordings}
        targets = {
            each: path for each, path in targets.items() if not (each.alignment or path.exists())
        }
        if kept := len(recordings) - len(targets):
            log.info("%d recording(s) keep the alignment that they have", kept)
        return _write_all(aligner, targets)
    with new_folder(out, overwrite) as folder:
        names = {
            each: "/".join(map(safe_name, each.name.split("/"))) + ".TextGrid"
            for each in recordings
        }
        failures = _write_all(aligner, {each: folder / name for each, name in names.items()})
        rows = [
            {"audio": each.audio.resolve(), "speaker": each.speaker, "alignment": f"./{name}"}
            for each, name in names.items()
            if (folder / name).exists()
        ]
        ncd.tables.write_csv(pd.DataFrame(rows).astype(str), folder / "manifest.csv")
    return failures


def _write_all(aligner: Aligner, targets: dict[Recording, Path]) -> list[str]:
    failures = []
    for recording, path in targets.items():
        try:
            tiers = aligner.align(recording)
        except ncd.NcdError as error:
            failures.append(f"{recording.audio}: {error}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        write_textgrid(path, tiers, recording.seconds)
    log.info("Aligned %d of %d recordings", len(targets) - len(failures), len(targets))
    return failures
