"""Reads Praat's text TextGrids, long or short.

praatio refuses exponents and repeated tier names, and drops the sign of a negative time.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import ncd

Interval = tuple[float, float, str]

# To Praat, both forms are the same run of texts and numbers; the rest is comment.
_TOKEN = re.compile(r'"(?P<text>(?:[^"]|"")*)"|!.*|\[.*?\]|(?<![^\s=])(?P<number>[-+.\d][^\s!]*)')
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Tier(NamedTuple):
    """An interval tier. Its name need not be unique."""

    name: str
    intervals: list[Interval]


def read_tiers(path: Path) -> list[Tier]:
    """The interval tiers of a file."""
    tokens = _Tokens(ncd.tables.read_text(path))
    if not tokens.text().startswith("ooTextFile") or tokens.text() != "TextGrid":
        raise ncd.NcdError("not a TextGrid; save one from Praat as a text file")
    tiers = []
    for _ in range(tokens.count_after_domain()):
        kind, name, entries = tokens.text(), tokens.text(), range(tokens.count_after_domain())
        if kind == "IntervalTier":
            intervals = [(tokens.number(), tokens.number(), tokens.text()) for _ in entries]
            tiers.append(Tier(name, intervals))
        else:
            for _ in entries:
                tokens.number(), tokens.text()
    if next(tokens.matches, None):
        raise ncd.NcdError("it holds more tiers or intervals than its `size` lines say; mend those")
    return tiers


class _Tokens:
    def __init__(self, content: str) -> None:
        self.matches = (match for match in _TOKEN.finditer(content) if match.lastgroup)

    def text(self) -> str:
        return self._next("text").replace('""', '"').strip()

    def number(self) -> float:
        return float(self._next("number"))

    def count_after_domain(self) -> int:
        """Pass over a start and an end, and give the number of entries that follow."""
        self.number(), self.number()
        return int(self.number())

    def _next(self, kind: str) -> str:
        if not (match := next(self.matches, None)):
            raise ncd.NcdError("not a whole TextGrid; the file may be cut short")
        if match.lastgroup != kind or (kind == "number" and not _NUMBER.fullmatch(match[kind])):
            line = match.string.count("\n", 0, match.start()) + 1
            raise ncd.NcdError(
                f"line {line} has {match[0][:30]!r} where a TextGrid has a {kind}; correct it"
            )
        return match[kind]
