"""Blocks of 100 frames of detector embeddings: the input of the 2024 paper's regressor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import binary_opening

import ncd

from .activations import every_frame
from .corpus import Recording
from .features import FRAMES_PER_SECOND, utterances
from .network import LAYERS
from .run import Run
from .screening import LEAST_VARIETY_DB, is_narrowband, spectral_variety

BLOCK = 100
# A block is kept as the means of 50 ms slices: its mean is the same, in a fifth of the memory.
SLICE = 5
# In frames. A longer pause is left out, as silence at a file's edges is: else the score would
# depend on where the audio was cut into files. A shorter sound is a click.
LONGEST_PAUSE = 50
SHORTEST_SOUND = 5
SHORTEST_STRETCH = 25
LEAST_SPEECH_SECONDS = 5.0


class TooLittleSpeechError(ncd.NcdError):
    """A speaker cannot be scored."""


@dataclass(frozen=True)
class Blocks:
    """One speaker's blocks."""

    places: pd.DataFrame  # speaker, recording, start, end
    detectors: np.ndarray  # block × slice × detector
    all_neurons: np.ndarray  # block × neuron
    narrowband: bool
    speech_seconds: float
    speaking_time: float  # seconds per recording, pauses within speech included


def stretches(speech: np.ndarray) -> list[range]:
    """The spans from first to last speech frame, cut at long pauses."""
    frames = np.flatnonzero(binary_opening(speech, np.ones(SHORTEST_SOUND)))
    parts = np.split(frames, np.flatnonzero(np.diff(frames) > LONGEST_PAUSE) + 1)
    return [range(part[0], part[-1] + 1) for part in parts if len(part) >= SHORTEST_STRETCH]


def block_frames(stretch: range) -> np.ndarray:
    """Frame numbers (block × 100), spread evenly over a stretch. A short one is repeated."""
    count = max(1, round(len(stretch) / BLOCK))
    spare = max(0, len(stretch) - BLOCK)
    starts = np.linspace(0, spare, count).astype(int) if count > 1 else np.array([spare // 2])
    return stretch.start + (starts[:, None] + np.arange(BLOCK)) % len(stretch)


def speaker_blocks(run: Run, recordings: Sequence[Recording]) -> Blocks:
    """Embed one speaker's speech, from the audio alone."""
    places, detectors, all_neurons = [], [], []
    speech_frames, spans, spectra = 0, [], []
    for utterance in utterances(recordings):
        acts, speech = every_frame(run, utterance)
        if not (found := stretches(speech)):
            continue
        speech_frames += sum(speech[stretch].sum() for stretch in found)
        spectra.append(utterance.energies[speech])
        spans.append(sum(map(len, found)))
        frames = np.concatenate([block_frames(stretch) for stretch in found])
        embedded = np.asarray(run.dissection.embed(acts), np.float32)[frames]
        detectors.append(embedded.reshape(len(frames), BLOCK // SLICE, SLICE, -1).mean(axis=2))
        all_neurons.append(np.hstack([acts[name].values[frames].mean(axis=1) for name in LAYERS]))
        places += [
            (utterance.recording.speaker, utterance.recording.name, start, end)
            for start, end in zip(
                frames.min(axis=1) / FRAMES_PER_SECOND,
                (frames.max(axis=1) + 1) / FRAMES_PER_SECOND,
                strict=True,
            )
        ]
    seconds = speech_frames / FRAMES_PER_SECOND
    if seconds < LEAST_SPEECH_SECONDS:
        raise TooLittleSpeechError(
            f"too little speech ({seconds:.1f} s, and a score needs {LEAST_SPEECH_SECONDS:.0f} s)"
        )
    if spectral_variety(np.concatenate(spectra)) < LEAST_VARIETY_DB:
        raise TooLittleSpeechError("too little speech (the sound keeps one timbre, as noise does)")
    return Blocks(
        pd.DataFrame(places, columns=["speaker", "recording", "start", "end"]),
        np.concatenate(detectors),
        np.concatenate(all_neurons),
        is_narrowband(recordings),
        seconds,
        float(np.mean(spans)) / FRAMES_PER_SECOND,
    )
