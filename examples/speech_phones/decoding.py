"""Decodes audio files to their end.

libsndfile guesses the length of an MP3 without a length header from its first frame, and stops
there. It makes no guess about a pipe, so such a file is read through one.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

_UNKNOWN_LENGTH = 2**63 - 1
_SHORTEST_FRAME = 576


def read(path: Path) -> tuple[np.ndarray, int]:
    """The samples (frames × channels, float32) and their rate."""
    return _headerless_mp3(path) or soundfile.read(path, dtype="float32", always_2d=True)


def seconds(path: Path) -> float:
    """The length, from the header where there is one."""
    if whole := _headerless_mp3(path):
        return len(whole[0]) / whole[1]
    return soundfile.info(path).duration


def _headerless_mp3(path: Path) -> tuple[np.ndarray, int] | None:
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


def _without_tags(data: bytes) -> bytes:
    """Drop leading ID3 tags and their padding, which libsndfile cannot pass over in a pipe."""
    while data.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
        data = data[10 + size :]
    return data[max(data.find(b"\xff"), 0) :]


def _feed(data: bytes, sink: int) -> None:
    with open(sink, "wb") as pipe:
        pipe.write(data)
