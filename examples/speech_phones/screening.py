"""What the audio itself shows: its noise, its bandwidth, and whether it can be speech at all."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, signal

from .corpus import RATE
from .utterances import Utterance

# Of a speaker's time, and of the rated speakers.
NARROW_SHARE = 0.2
NARROW_DB = -35
# White noise has 0.5 and a plain melody 2.0. The least among 100 learners of English is 3.4.
LEAST_VARIETY_DB = 2.5
AUDIBLE_DB = 6


def audible(energies: np.ndarray) -> np.ndarray:
    """Which frames of mel energies stand out from their recording's background."""
    sounding = energies.min(axis=1) > 0
    if not sounding.any():
        return sounding
    level = 10 * np.log10(np.maximum(energies, 1e-20)).mean(axis=1)
    return level > np.percentile(level[sounding], 5) + AUDIBLE_DB


def spectral_variety(energies: np.ndarray) -> float:
    """How much the spectrum's shape varies over frames, in dB. Noise varies in level alone.

    It asks nothing of the network, which is unsure of severely disordered speech too.
    """
    shape = 10 * np.log10(ndimage.uniform_filter(energies.astype(float), 5).clip(1e-20))
    shape -= shape.mean(axis=1, keepdims=True)
    return float(np.median(np.abs(shape - np.median(shape, axis=0)), axis=0).mean())


def above_background_db(utterances: Sequence[Utterance]) -> float:
    """The loud frames' power over the quiet ones': a proxy for the signal-to-noise ratio."""
    size = RATE // 50
    frames = [each.samples[: len(each.samples) // size * size] for each in utterances]
    power = np.concatenate(frames).reshape(-1, size).var(axis=1)
    if not power.any():
        return np.nan
    quiet, loud = np.percentile(power[power > 0], [5, 95])
    return float(10 * np.log10(loud / quiet))


def is_narrowband(utterances: Sequence[Utterance]) -> bool:
    """Whether much of the audio lacks its highest frequencies, as telephone speech does."""
    narrow = sum(each.seconds for each in utterances if _lacks_treble(each.samples))
    return narrow > NARROW_SHARE * sum(each.seconds for each in utterances)


def bandwidth_fault(narrowband: bool, narrow_share: float) -> str:
    """Why audio doesn't suit scorers whose rated speakers were narrowband in this share, or ''."""
    if narrowband and narrow_share < NARROW_SHARE:
        return (
            "the audio lacks its highest frequencies, as at 8 kHz or by telephone, and the rated "
            "speakers' had them; record at 16 kHz or more"
        )
    if not narrowband and narrow_share > 1 - NARROW_SHARE:
        return "the rated speakers' audio was narrowband, and this is not; record it as they were"
    return ""


def _lacks_treble(samples: np.ndarray) -> bool:
    if len(samples) < 512:
        return False
    hertz, power = signal.welch(samples, RATE, nperseg=512, noverlap=0)
    middle, treble = (power[(low < hertz) & (hertz < low + 1500)].mean() for low in (2000, 5700))
    return bool(treble < middle * 10 ** (NARROW_DB / 10))
