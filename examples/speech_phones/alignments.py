"""Phone alignments: Praat TextGrids and LIA `.lbl` files."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from praatio import textgrid
from praatio.utilities.errors import PraatioException

import ncd

from .language import UNLABELLED, Language

SUFFIXES = (".textgrid", ".lbl")
PHONE_TIERS = ("phones", "phonalign", "mau")
# LIA's aligner ends each phone one frame before the next begins.
LARGEST_GAP = 0.0101

Interval = tuple[float, float, str]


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
    is_lbl = path.suffix.lower() == ".lbl"
    return to_segments(_read_lbl(path) if is_lbl else _read_textgrid(path, speaker), language)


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
        if not 0 <= start < end:
            raise ncd.NcdError(f"{label!r} runs from {start} s to {end} s")
        if following and following[0] < end - LARGEST_GAP:
            raise ncd.NcdError(f"{label!r} and {following[2]!r} overlap at {following[0]} s")
        if following and following[0] <= end + LARGEST_GAP:
            end = following[0]
        cuts = np.linspace(start, end, len(classes_of[label]) + 1)
        rows += zip(cuts[:-1], cuts[1:], classes_of[label], strict=True)
    return Segments(*map(np.array, zip(*rows, strict=True)))


def write_textgrid(path: Path, tiers: dict[str, list[Interval]], seconds: float) -> None:
    """Write interval tiers as a long TextGrid."""
    grid = textgrid.Textgrid(0, seconds)
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, seconds))
    grid.save(str(path), format="long_textgrid", includeBlankSpaces=True)


def _read_textgrid(path: Path, speaker: str) -> list[Interval]:
    try:
        grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=True, reportingMode="silence")
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as error:
        raise ncd.NcdError(f"not a text TextGrid in UTF-8 or UTF-16 ({error})") from error
    tiers = {
        tier.name.strip().lower(): tier
        for tier in grid.tiers
        if isinstance(tier, textgrid.IntervalTier)
    }
    names = [name for name in (f"{speaker.lower()} - phones", *PHONE_TIERS) if name in tiers][:1]
    names = names or [name for name in tiers if name.endswith(" - phones")]
    if len(names) != 1:
        raise ncd.NcdError(
            f"no phone tier among {list(grid.tierNames)}; "
            f"name it phones, PhonAlign, MAU or '{speaker} - phones'"
        )
    tier = tiers[names[0]]
    # praatio reads a file that was cut short without complaint.
    if tier.entries and tier.entries[-1].end < tier.maxTimestamp - 0.1:
        raise ncd.NcdError(
            f"the phone tier stops at {tier.entries[-1].end} s of {tier.maxTimestamp} s; "
            "the file may be cut short"
        )
    return [(start, end, label) for start, end, label in tier.entries]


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
