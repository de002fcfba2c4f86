"""Audio that a scorer would give a number, though the number would mean nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, signal

from .corpus import RATE, Recording

# Of a speaker's time, and of the rated speakers.
NARROW_SHARE = 0.2
NARROW_DB = -35
# White noise has 0.5 and a plain melody 2.0. The least among 100 learners of English is 3.4.
LEAST_VARIETY_DB = 2.5


def spectral_variety(energies: np.ndarray) -> float:
    """How much the spectrum's shape varies over frames, in dB. Noise varies in level alone.

    It asks nothing of the network, which is unsure of severely disordered speech too.
    """
    shape = 10 * np.log10(ndimage.uniform_filter(energies.astype(float), 5).clip(1e-20))
    shape -= shape.mean(axis=1, keepdims=True)
    return float(np.median(np.abs(shape - np.median(shape, axis=0)), axis=0).mean())


def is_narrowband(recordings: Sequence[Recording]) -> bool:
    """Whether much of the audio lacks its highest frequencies, as telephone speech does."""
    narrow = sum(each.seconds for each in recordings if _lacks_treble(each))
    return narrow > NARROW_SHARE * sum(each.seconds for each in recordings)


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


def _lacks_treble(recording: Recording) -> bool:
    samples = recording.samples()
    if len(samples) < 512:
        return False
    hertz, power = signal.welch(samples, RATE, nperseg=512, noverlap=0)
    middle, treble = (power[(low < hertz) & (hertz < low + 1500)].mean() for low in (2000, 5700))
    return bool(treble < middle * 10 ** (NARROW_DB / 10))
