"""The words of a transcript, and how they may sound."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import soundswallower

import ncd

from . import espeak
from .language import Language

Pronunciation = tuple[str, ...]

# What transcribers write for a sound that is no word, or for words that they could not make out.
_MARK = re.compile(r"\[[^]\n]{0,80}]|<[^>\n]{0,80}>|{[^}\n]{0,80}}|\(\(.{0,80}?\)\)|xxx+\b|!sil\b")
_TOKEN = re.compile(_MARK.pattern + r"|\d+(?:[.,]\d+)+|[^\W_]+(?:['-][^\W_]+)*|[%&€$]|[.,;:!?]")


@dataclass
class Word:
    """A word of a transcript: how it may sound anywhere, and how only before a vowel.

    A mark such as `[laughs]` has no pronunciation, and nor has a word that cannot be pronounced.
    """

    text: str
    plain: list[Pronunciation]
    linked: list[Pronunciation]

    @property
    def is_mark(self) -> bool:
        """Whether this is a transcriber's note, and no word."""
        return bool(_MARK.fullmatch(self.text))


class Lexicon:
    """SoundSwallower's dictionary, with espeak-ng for the words that it lacks."""

    def __init__(self, language: Language) -> None:
        self.settings = language.aligner
        if not {"model", "voice"} <= self.settings.keys():
            raise ncd.NcdError(
                f"{language.folder}/language.toml names no [aligner] model and voice."
            )
        self.written: dict[str, str] = self.settings.get("written", {})
        self.from_ipa = {ipa: phone for phone, ipa in self.written.items()}
        self.from_ipa |= self.settings.get("espeak", {})
        self.folder = Path(soundswallower.get_model_path(self.settings["model"]))
        self.decoder = soundswallower.Decoder(hmm=str(self.folder), loglevel="FATAL")

    def words(self, text: str) -> list[Word]:
        """Cut a transcript into words, with the pronunciations that their neighbours allow."""
        text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
        parts = [part for token in _TOKEN.findall(text) for part in self._parts(token)]
        words = [None if part in ".,;:!?" else self._word(part) for part in parts]
        linking = self.settings.get("linking", "").split()
        for word, following in zip(words, [*words[1:], None], strict=False):
            if word and not (following and following.plain and following.plain[0][0] in linking):
                word.linked = []
        return [word for word in words if word]

    def _parts(self, token: str) -> list[str]:
        if _MARK.fullmatch(token) or self.decoder.lookup_word(token):
            return [token]
        if "-" in token:
            return [part for piece in token.split("-") for part in self._parts(piece)]
        head, apostrophe, tail = token.partition("'")
        if tail and self.decoder.lookup_word(head + apostrophe) and self.written:
            return [head + apostrophe, *self._parts(tail)]
        return [token]

    def _word(self, text: str) -> Word:
        if _MARK.fullmatch(text):
            return Word(text, [], [])
        variants: list[Pronunciation] = []
        for number in count(1):
            phones = self.decoder.lookup_word(text if number == 1 else f"{text}({number})")
            if not phones:
                break
            variants.append(tuple(str(phones).split()))
        if not variants:
            # espeak-ng reads another script by the names of its letters.
            latin = all("LATIN" in unicodedata.name(c, "") for c in text if c.isalpha())
            guess = self._guess(text) if latin else ()
            return Word(text, [guess] if guess else [], [])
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
