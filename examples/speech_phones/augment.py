"""Random recording conditions, so that a few voices stand for many."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import soxr
from scipy import fft, signal

from .corpus import RATE
from .features import BANDS, HOP, mel_energies

VOCAL_TRACT = 0.18
SPEED = (0.85, 1.45)
SIGNAL_TO_NOISE_DB = (12, 45)
CHANNEL_DB = 5


def augmented_energies(
    clips: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[list[np.ndarray], float]:
    """Mel energies of clips under one random voice, speed, room, noise and channel.

    Also returns how many seconds of the original one frame advances.
    """
    # Resampling moves formants and speed together; the hop then sets the speed on its own.
    warp = np.exp(rng.uniform(-VOCAL_TRACT, VOCAL_TRACT))
    hop = round(HOP * np.exp(rng.uniform(*np.log(SPEED))) / warp)
    clips = [soxr.resample(clip, RATE * warp, RATE, quality="LQ") for clip in clips]
    if rng.random() < 0.5:
        response = room_response(rng.uniform(0.1, 0.6), rng.uniform(3, 20), rng)
        clips = [signal.oaconvolve(clip, response)[: len(clip)] for clip in clips]
    if rng.random() < 0.7:
        level = np.concatenate(clips).std() * 10 ** (-rng.uniform(*SIGNAL_TO_NOISE_DB) / 20)
        colour = rng.uniform(0, 2)
        clips = [clip + level * coloured_noise(len(clip), colour, rng) for clip in clips]
    gains = _channel(rng)
    return [mel_energies(clip, hop) * gains for clip in clips], hop * warp / RATE


def room_response(seconds: float, below_db: float, rng: np.random.Generator) -> np.ndarray:
    """An impulse response: the direct sound, then a weaker echo that decays by 60 dB."""
    length = int(seconds * RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (-below_db / 20) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def coloured_noise(length: int, colour: float, rng: np.random.Generator) -> np.ndarray:
    """Unit noise whose power falls as frequency ** -colour: 0 is white, 2 brown."""
    size = fft.next_fast_len(max(length, HOP), real=True)
    spectrum = fft.rfft(rng.standard_normal(size, dtype=np.float32))
    spectrum *= np.maximum(fft.rfftfreq(size, 1 / RATE), 100) ** (-colour / 2)
    noise = fft.irfft(spectrum, size)
    return noise[:length] / noise.std()


def _channel(rng: np.random.Generator) -> np.ndarray:
    """A power gain per band: a smooth ripple, and at times a loss of the highest bands."""
    bands = np.arange(BANDS)
    decibels = np.interp(bands, np.linspace(0, BANDS - 1, 6), rng.normal(0, CHANNEL_DB, 6))
    if rng.random() < 0.2:
        decibels -= 8 * np.maximum(0, bands - rng.uniform(28, BANDS))
    return (10 ** (decibels / 10)).astype(np.float32)
