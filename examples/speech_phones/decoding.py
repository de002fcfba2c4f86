"""Decodes audio files to their end.

libsndfile guesses the length of an MP3 without a length header from its first frame, and stops
there. It makes no guess about a pipe, so such a file is read through one.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile

RATE = 16_000
_UNKNOWN_LENGTH = 2**63 - 1
_SHORTEST_FRAME = 576

T = TypeVar("T")


def until_changed(function: Callable[[Path], T], files: int) -> Callable[[Path], T]:
    """Keep a function's results for the latest files, for as long as those stay as they are."""
    cached = lru_cache(files)(lambda path, *_: function(path))

    def call(path: Path) -> T:
        stat = path.stat()
        return cached(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    return call


def read(path: Path, start: float = 0, end: float | None = None) -> tuple[np.ndarray, int]:
    """The samples (frames × channels, float32) between two times, and their rate."""
    whole = _headerless_mp3(path)
    rate = whole[1] if whole else soundfile.info(path).samplerate
    first, last = round(start * rate), None if end is None else round(end * rate)
    if whole:
        return whole[0][first:last].copy(), rate
    # An MP3 frame draws on those before it, so the first ones after a seek come out silent.
    lead = min(first, rate)
    samples, _ = soundfile.read(
        path, start=first - lead, stop=last, dtype="float32", always_2d=True
    )
    return samples[lead:], rate


def seconds(path: Path) -> float:
    """The length, from the header where there is one."""
    if whole := _headerless_mp3(path):
        return len(whole[0]) / whole[1]
    return soundfile.info(path).duration


def _decode_headerless_mp3(path: Path) -> tuple[np.ndarray, int] | None:
    if soundfile.info(path).format != "MP3":
        return None
    data = _without_tags(path.read_bytes())
    source, sink = os.pipe()
    with ThreadPoolExecutor(1) as pool:
        # Closing the file closes the pipe, which ends a write that is no longer wanted.
        pool.submit(_feed, data, sink)
        with soundfile.SoundFile(source) as file:
            if file.frames != _UNKNOWN_LENGTH:
                return None
            blocks = [np.empty((0, file.channels), np.float32)]
            try:
                while len(block := file.read(_SHORTEST_FRAME, "float32", always_2d=True)):
                    blocks.append(block)
            except soundfile.LibsndfileError:
                # A recorded stream often ends within a frame. Anywhere else, it is damage.
                if os.read(source, 1):
                    raise
            return np.concatenate(blocks), file.samplerate


# A pipe cannot seek, so the spans of such a file share one decoding.
_headerless_mp3 = until_changed(_decode_headerless_mp3, files=1)


def _without_tags(data: bytes) -> bytes:
    """Drop leading ID3 tags and their padding, which libsndfile cannot pass over in a pipe."""
    while data.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
        data = data[10 + size :]
    return data[max(data.find(b"\xff"), 0) :]


def _feed(data: bytes, sink: int) -> None:
    with open(sink, "wb") as pipe:
        pipe.write(data)
