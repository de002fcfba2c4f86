"""espeak-ng's C library: pronunciations of unknown words, and synthetic speech."""

from __future__ import annotations

import ctypes
import re
from functools import cache

import espeakng_loader
import numpy as np
import soxr

import ncd

from .decoding import RATE
from .textgrids import Interval

# Constants of speak_lib.h.
SYNCHRONOUS = 2
PHONEME_EVENTS_IN_IPA = 0x0003
DONT_EXIT = 0x8000
UTF8 = 1
IPA = 2
RATE_PARAMETER = 1
LIST_TERMINATED, PHONEME = 0, 7


class _Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("unique_identifier", ctypes.c_uint),
        ("text_position", ctypes.c_int),
        ("length", ctypes.c_int),
        ("audio_position", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user_data", ctypes.c_void_p),
        ("name", ctypes.c_char * 8),
    )


_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event)
)


@cache
def _library() -> tuple[ctypes.CDLL, int]:
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    data = espeakng_loader.get_data_path().encode()
    rate = library.espeak_Initialize(SYNCHRONOUS, 0, data, PHONEME_EVENTS_IN_IPA | DONT_EXIT)
    library.espeak_ng_SetRandSeed(1)  # Otherwise the clock seeds its noise.
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    return library, rate


def _speaking(voice: str) -> tuple[ctypes.CDLL, int]:
    library, rate = _library()
    if rate <= 0 or library.espeak_SetVoiceByName(voice.encode()):
        raise ncd.NcdError(f"espeak-ng cannot load the voice {voice!r}.")
    return library, rate


def pronounce(text: str, voice: str) -> str:
    """The text in IPA, with `_` between phones."""
    library, _ = _speaking(voice)
    encoded = text.encode()  # Must outlive the pointer, which espeak-ng moves along it.
    rest = ctypes.c_char_p(encoded)
    clauses = []
    while rest.value:
        clauses.append(library.espeak_TextToPhonemes(ctypes.byref(rest), UTF8, ord("_") << 8 | IPA))
    # A switch of language is marked as in "(en)".
    return re.sub(r"\(.*?\)", "", b" ".join(clauses).decode())


def speak(text: str, voice: str, words_per_minute: int) -> tuple[np.ndarray, list[Interval]]:
    """Samples at 16 kHz, and the phones as the synthesiser timed them."""
    library, rate = _speaking(voice)
    chunks, onsets = [], []

    @_Callback
    def collect(wave: ctypes.Array, count: int, events: ctypes.Array) -> int:
        if count > 0:
            chunks.append(np.ctypeslib.as_array(wave, (count,)).copy())
        index = 0
        while (event := events[index]).type != LIST_TERMINATED:
            if event.type == PHONEME:
                onsets.append((event.audio_position / 1000, event.name.decode()))
            index += 1
        return 0

    library.espeak_SetSynthCallback(collect)
    library.espeak_SetParameter(RATE_PARAMETER, words_per_minute, 0)
    encoded = text.encode()
    library.espeak_Synth(encoded, ctypes.c_size_t(len(encoded) + 1), 0, 1, 0, UTF8, None, None)
    samples = soxr.resample(np.concatenate(chunks).astype(np.float32) / 2**15, rate, RATE)
    seconds = len(samples) / RATE
    ends = [min(start, seconds) for start, _ in onsets[1:]] + [seconds]
    phones = [(start, end, name) for (start, name), end in zip(onsets, ends, strict=True)]
    return samples, [(start, end, name.strip("ˈˌː-")) for start, end, name in phones if end > start]
