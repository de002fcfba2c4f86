"""The papers' features: 40 log-mel energies and their first and second derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import kaldi_native_fbank as knf
import numpy as np
from scipy.ndimage import correlate1d

from .corpus import RATE

BANDS = 40
HOP = 160
HOP_SECONDS = HOP / RATE
CONTEXT = 5
# Both in dB below the speaker's loud frames. The floor hides the difference between a quiet room
# and digital silence; statistics of active frames alone don't depend on how long the pauses are.
FLOOR_DB = 60
ACTIVE_DB = 30


def mel_energies(samples: np.ndarray, hop: int = HOP) -> np.ndarray:
    """Energies (frames × 40) of 20 ms windows; frame i is centred on sample (i + 0.5) × hop."""
    options = knf.FbankOptions()
    options.frame_opts.frame_length_ms = 20
    # Kaldi truncates the shift to whole samples.
    options.frame_opts.frame_shift_ms = (hop + 0.25) * 1000 / RATE
    options.frame_opts.snip_edges = False
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = BANDS
    options.use_log_fbank = False
    bank = knf.OnlineFbank(options)
    bank.accept_waveform(RATE, np.pad(samples, (0, max(0, hop - len(samples)))).tolist())
    bank.input_finished()
    return np.array([bank.get_frame(index) for index in range(bank.num_frames_ready)], np.float32)


def normalised_features(energies: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Features of one speaker's recordings, with one mean and variance for them all."""
    power = np.concatenate([energy.sum(axis=1) for energy in energies])
    loud = np.percentile(power, 95)
    floor = max(loud / BANDS * 10 ** (-FLOOR_DB / 10), 1e-20)
    features = [_with_derivatives(np.log(energy + np.float32(floor))) for energy in energies]
    active = np.concatenate(features)[power >= loud * 10 ** (-ACTIVE_DB / 10)]
    mean, spread = active.mean(axis=0), np.maximum(active.std(axis=0), 0.01)
    return [(frames - mean) / spread for frames in features]


def with_context(features: np.ndarray) -> np.ndarray:
    """Repeat the first and last frame, so that every frame has a full window."""
    return np.pad(features, ((CONTEXT, CONTEXT), (0, 0)), mode="edge")


def _with_derivatives(log_energies: np.ndarray) -> np.ndarray:
    slope = np.arange(-2, 3) / 10
    first = correlate1d(log_energies, slope, axis=0, mode="nearest")
    second = correlate1d(first, slope, axis=0, mode="nearest")
    return np.hstack([log_energies, first, second])
