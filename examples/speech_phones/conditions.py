"""Simulated poor recording conditions, which lower Dice and ANPS without any disorder."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np
from scipy import signal

from .augment import coloured_noise, room_response
from .corpus import RATE, Recording
from .utterances import Audio


def _filtered(samples: np.ndarray, low: int, high: int, order: int) -> np.ndarray:
    sections = signal.butter(order, (low, high), "bandpass", fs=RATE, output="sos")
    return signal.sosfilt(sections, samples)


def _with_noise(
    samples: np.ndarray, below_db: float, colour: float, rng: np.random.Generator
) -> np.ndarray:
    level = samples.std() * 10 ** (-below_db / 20)
    return samples + level * coloured_noise(len(samples), colour, rng)


def _noisy_room(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Half a second of echo, 5 dB below the direct sound, and pink noise 15 dB below both."""
    heard = signal.oaconvolve(samples, room_response(0.5, 5, rng))[: len(samples)]
    return _with_noise(heard, 15, 1, rng)


CONDITIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "duller microphone": lambda samples, _: _filtered(samples, 60, 1500, order=1),
    "small microphone with hiss": lambda samples, rng: _with_noise(
        _filtered(samples, 200, 6000, order=2), 30, 0, rng
    ),
    "telephone band": lambda samples, _: _filtered(samples, 300, 3400, order=6),
    "noisy room": _noisy_room,
}


def own_random(recording: Recording) -> np.random.Generator:
    """Random numbers that depend on the recording alone, so that a simulation repeats."""
    return np.random.default_rng(zlib.crc32(recording.name.encode()))


def heard_under(condition: str) -> Audio:
    """Reads recordings as they would sound under a condition."""
    change = CONDITIONS[condition]
    return lambda each: change(each.samples(), own_random(each)).astype(np.float32)
