"""A recording: an audio file or a span of one, with its speaker, transcript and alignment."""

from __future__ import annotations

import hashlib
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
import soxr

import ncd

from . import decoding
from .alignments import Segments
from .decoding import RATE


@dataclass(frozen=True, eq=False)
class Recording:
    """`name` is `speaker/path without suffix`, or the like, and unique in its corpus.

    A span runs from `start` to `end` of its file, in seconds, and its alignment counts from
    `start`. `home` is where its TextGrid belongs if not beside the audio, without a suffix.
    """

    name: str
    speaker: str
    audio: Path
    alignment: Path | None = None
    transcript: Path | None = None
    text: str = ""
    seconds: float = 0.0
    segments: Segments | None = None
    start: float = 0.0
    end: float | None = None
    home: Path | None = None

    @property
    def is_span(self) -> bool:
        """Whether this is named as a part of its file."""
        return bool(self.span)

    @property
    def span(self) -> str:
        """What sets a span's files apart, as in `.1500-4250ms`; '' for a whole file."""
        if self.end is None:
            return f".{self.start * 1000:.0f}ms-end" if self.start else ""
        return f".{self.start * 1000:.0f}-{self.end * 1000:.0f}ms"

    @property
    def source(self) -> str:
        """The file, and the span if any, for messages."""
        end = "its end" if self.end is None else f"{self.end} s"
        return f"{self.audio} from {self.start} s to {end}" if self.is_span else str(self.audio)

    @property
    def own_textgrid(self) -> Path:
        """Where `align` writes by default. It names the span, so a new cut cannot reuse it."""
        return Path(f"{self.home or self.audio.with_suffix('')}{self.span}.TextGrid")

    def samples(self) -> np.ndarray:
        """The audio as mono float32 at 16 kHz."""
        try:
            channels, rate = decoding.read(self.audio, self.start, self.end)
        except soundfile.LibsndfileError as error:
            raise ncd.NcdError(f"{self.audio}: damaged audio ({error.error_string})") from error
        if not np.isfinite(channels).all():
            raise ncd.NcdError(f"{self.audio}: damaged audio (some samples are not numbers)")
        mono = channels.mean(axis=1)
        return mono if rate == RATE else soxr.resample(mono, rate, RATE)

    def head(self, seconds: float) -> Recording:
        """Its first seconds, under the same name."""
        if seconds >= self.seconds:
            return self
        phones = self.segments and self.segments.keeping(self.segments.ends <= seconds)
        return replace(self, end=self.start + seconds, seconds=seconds, segments=phones)

    def words(self) -> str:
        """The transcript, from the corpus's list or from the file beside the audio; '' if none."""
        if self.text or not self.transcript:
            return self.text
        with ncd.tables.about(self.transcript):
            return ncd.tables.read_text(self.transcript)

    def digest(self) -> str:
        """A digest of the file's size and first megabyte, and of the span, whatever its name."""
        with self.audio.open("rb") as file:
            head = hashlib.sha256(file.read(2**20)).hexdigest()[:16]
        return f"{self.audio.stat().st_size}-{head}{self.span}"


def clean_name(text: str) -> str:
    """A name as it is compared: macOS stores accents in file names decomposed."""
    return unicodedata.normalize("NFC", text.strip())
