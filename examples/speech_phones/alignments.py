"""Phone alignments: Praat TextGrids and LIA `.lbl` files."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from praatio import textgrid

import ncd

from .language import SILENCE, UNLABELLED, Language
from .textgrids import Interval, Tier, read_tiers

SUFFIXES = (".textgrid", ".lbl")
# In order of preference: beside PhonAlign, SPPAS's Phones holds whole pronunciations.
PHONE_TIERS = ("phonalign", "phones", "mau")
# LIA's aligner ends each phone one frame before the next begins.
LARGEST_GAP = 0.0101


@dataclass(frozen=True)
class Segments:
    """A recording's phones in order: times in seconds, and indices into the language's classes."""

    starts: np.ndarray
    ends: np.ndarray
    classes: np.ndarray

    def at(self, times: np.ndarray) -> np.ndarray:
        """The class at each time, or UNLABELLED outside every segment."""
        index = np.searchsorted(self.starts, times, side="right") - 1
        inside = (index >= 0) & (times < self.ends[index])
        return np.where(inside, self.classes[index], UNLABELLED)

    def keeping(self, mask: np.ndarray) -> Segments:
        """A copy in which the segments outside `mask` have no label."""
        return replace(self, classes=np.where(mask, self.classes, UNLABELLED))


def read_alignment(path: Path, language: Language, speaker: str = "") -> Segments:
    """Read the phones of a TextGrid or `.lbl` file, in any label set of the language."""
    if path.suffix.lower() == ".lbl":
        return to_segments(_read_lbl(path), language)
    tiers = read_tiers(path)
    name = _phone_tier(tiers, speaker)
    phones = sorted(_intervals(tiers, name))
    return to_segments(_phonemes(phones, tiers, name, language), language)


def to_segments(intervals: list[Interval], language: Language) -> Segments:
    """Turn labelled intervals into classes, dropping those without length."""
    intervals = sorted(
        (start, end, unicodedata.normalize("NFC", label.strip()))
        for start, end, label in intervals
        if end != start
    )
    if not intervals:
        raise ncd.NcdError("it holds no phones")
    classes_of = language.decode({label for _, _, label in intervals})
    rows: list[tuple[float, float, int]] = []
    for (start, end, label), following in zip(intervals, [*intervals[1:], None], strict=True):
        if not start < end:
            raise ncd.NcdError(f"{label!r} runs from {start} s to {end} s")
        if end <= 0 and classes_of[label] != (SILENCE,):
            raise ncd.NcdError(
                f"{label!r} ends at {end} s, before the audio starts; shift the times to start at 0"
            )
        if following and following[0] < end - LARGEST_GAP:
            raise ncd.NcdError(f"{label!r} and {following[2]!r} overlap at {following[0]} s")
        if following and following[0] <= end + LARGEST_GAP:
            end = following[0]
        cuts = np.linspace(start, end, len(classes_of[label]) + 1)
        rows += zip(cuts[:-1], cuts[1:], classes_of[label], strict=True)
    rows = [(max(start, 0.0), end, index) for start, end, index in rows if end > 0]
    if not rows:
        raise ncd.NcdError("it ends before the audio starts; shift the times to start at 0")
    return Segments(*map(np.array, zip(*rows, strict=True)))


def write_textgrid(path: Path, tiers: dict[str, list[Interval]], seconds: float) -> None:
    """Write interval tiers as a long TextGrid."""
    grid = textgrid.Textgrid(0, seconds)
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, seconds))
    grid.save(str(path), format="long_textgrid", includeBlankSpaces=True)


def _phone_tier(tiers: list[Tier], speaker: str) -> str:
    present = {tier.name.lower() for tier in tiers}
    names = [name for name in (f"{speaker.lower()} - phones", *PHONE_TIERS) if name in present][:1]
    names = names or [name for name in present if name.endswith(" - phones")]
    if len(names) != 1:
        raise ncd.NcdError(
            f"no phone tier among {[tier.name for tier in tiers]}; "
            f"name it phones, PhonAlign, MAU or '{speaker} - phones'"
        )
    return names[0]


def _intervals(tiers: list[Tier], name: str) -> list[Interval]:
    """The intervals of the tier of that name, if there is one. Of several, blank ones yield."""
    found = [tier.intervals for tier in tiers if tier.name.lower() == name]
    found = [each for each in found if any(label for *_, label in each)] or found[:1]
    if any(each != found[0] for each in found):
        raise ncd.NcdError(f"{len(found)} different tiers are named {name!r}; rename all but one")
    return found[0] if found else []


def _phonemes(
    phones: list[Interval], tiers: list[Tier], name: str, language: Language
) -> list[Interval]:
    """Tell, by the word's spelling, an allophone from the phoneme that is written the same."""
    found = list(phones)
    for index, ((start, end, label), following) in enumerate(pairwise(phones)):
        rule = language.allophones.get(label)
        if rule is None or following[2] not in rule["before"].split():
            continue
        words = _intervals(tiers, name.removesuffix("phones") + "words")
        word = next((each for each in words if each[0] <= (start + end) / 2 < each[1]), None)
        if word is None or not word[2]:
            found[index] = (start, end, rule["without_word"])
        elif (following[0] + following[1]) / 2 < word[1] and not re.search(
            rule["unless_spelled"], unicodedata.normalize("NFC", word[2].lower())
        ):
            found[index] = (start, end, rule["phoneme"])
    return found


def _read_lbl(path: Path) -> list[Interval]:
    intervals = []
    for number, line in enumerate(ncd.tables.read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            start, end, label = line.split()
            intervals.append((float(start.replace(",", ".")), float(end.replace(",", ".")), label))
        except ValueError as error:
            raise ncd.NcdError(f"line {number} is not 'start end label': {line[:60]!r}") from error
    return intervals
