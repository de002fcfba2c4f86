"""Blocks of one second of speech, each as the mean of its frames: the input of the scorers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import binary_opening

import ncd

from .activations import record_unaligned
from .corpus import in_portions
from .features import HOP_SECONDS, mel_energies
from .language import SILENCE
from .run import Run
from .screening import LEAST_VARIETY_DB, audible, is_narrowband, spectral_variety
from .utterances import PORTION_SECONDS, EncoderStates, Utterance

# All in seconds. A longer pause is left out, as silence at a file's edges is: else the score would
# depend on where the audio was cut into files. A shorter sound is a click.
BLOCK = 1.0
LONGEST_PAUSE = 0.5
SHORTEST_SOUND = 0.05
SHORTEST_STRETCH = 0.25
LEAST_SPEECH_SECONDS = 5.0

DETECTORS, OTHER_NEURONS, STATES = "detectors", "other neurons", "the encoder's states"


class TooLittleSpeechError(ncd.NcdError):
    """A speaker cannot be scored."""


@dataclass(frozen=True)
class Blocks:
    """One speaker's blocks."""

    places: pd.DataFrame  # speaker, recording, start, end
    inputs: dict[str, np.ndarray]  # block × input, for each kind of input
    narrowband: bool
    speech_seconds: float
    speaking_time: float  # seconds per recording, pauses within speech included
    clarity: float  # the mean log posterior of the likeliest phone


def stretches(speech: np.ndarray, frame_seconds: float) -> list[range]:
    """The spans from first to last speech frame, cut at long pauses."""
    sound = np.ones(max(1, round(SHORTEST_SOUND / frame_seconds)))
    frames = np.flatnonzero(binary_opening(speech, sound))
    parts = np.split(frames, np.flatnonzero(np.diff(frames) * frame_seconds > LONGEST_PAUSE) + 1)
    long = [part for part in parts if len(part) * frame_seconds >= SHORTEST_STRETCH]
    return [range(part[0], part[-1] + 1) for part in long]


def block_spans(stretch: range, frame_seconds: float) -> list[np.ndarray]:
    """A stretch's frames, cut evenly into blocks of about a second."""
    return np.array_split(np.array(stretch), max(1, round(len(stretch) * frame_seconds / BLOCK)))


def detector_mask(found: ncd.Dissection) -> np.ndarray:
    """Whether each neuron of the dissection's profile detects something."""
    neurons = pd.MultiIndex.from_arrays([found.profile[key].values for key in ("layer", "unit")])
    return neurons.isin(pd.MultiIndex.from_frame(found.detectors[["layer", "unit"]]))


def speaker_blocks(run: Run, utterances: Sequence[Utterance]) -> Blocks:
    """Embed one speaker's speech, from the audio alone."""
    places, means = [], defaultdict(list)
    spans, spectra, clarities = [], [], []
    for utterance, neurons, posteriors in _frames(run, utterances):
        step, energies = utterance.frame_seconds, mel_energies(utterance.samples)
        nearest = np.minimum(utterance.times // HOP_SECONDS, len(energies) - 1).astype(int)
        speech = (posteriors.argmax(axis=1) != SILENCE) & audible(energies)[nearest]
        if not (found := stretches(speech, step)):
            continue
        speech &= np.isin(np.arange(len(speech)), np.concatenate(found))
        spectra.append(
            energies[
                np.isin(np.arange(len(energies)) * HOP_SECONDS // step, np.flatnonzero(speech))
            ]
        )
        clarities.append(posteriors[speech].max(axis=1))
        spans.append(step * sum(map(len, found)))
        for frames in (each for stretch in found for each in block_spans(stretch, step)):
            means["neurons"].append(neurons[frames].mean(axis=0))
            means["features"].append(utterance.features[frames].mean(axis=0))
            recording = utterance.recording
            places.append((recording.speaker, recording.name, *step * (frames[[0, -1]] + [0, 1])))
    seconds = sum(map(len, clarities)) * run.front_end.frame_seconds
    if seconds < LEAST_SPEECH_SECONDS:
        raise TooLittleSpeechError(
            f"too little speech ({seconds:.1f} s, and a score needs {LEAST_SPEECH_SECONDS:.0f} s)"
        )
    if spectral_variety(np.concatenate(spectra)) < LEAST_VARIETY_DB:
        raise TooLittleSpeechError("too little speech (the sound keeps one timbre, as noise does)")
    found_in = run.dissection
    living, detects = ~found_in.profile["dead"].values, detector_mask(found_in)
    # On the reference's scale, as the paper's embeddings are.
    scaled = np.array(means["neurons"]) / np.where(living, found_in.profile["high"].values, 1)
    inputs = {DETECTORS: scaled[:, detects], OTHER_NEURONS: scaled[:, living & ~detects]}
    if isinstance(run.front_end, EncoderStates):
        inputs[STATES] = np.array(means["features"])
    return Blocks(
        pd.DataFrame(places, columns=["speaker", "recording", "start", "end"]),
        {kind: values.astype(np.float32) for kind, values in inputs.items() if values.size},
        is_narrowband(utterances),
        seconds,
        float(np.mean(spans)),
        float(np.concatenate(clarities).mean()),
    )


def _frames(
    run: Run, utterances: Sequence[Utterance]
) -> Iterator[tuple[Utterance, np.ndarray, np.ndarray]]:
    """Each utterance with its frames' neurons and log posteriors."""
    for portion in in_portions(utterances, PORTION_SECONDS):
        acts = record_unaligned(run, portion)
        cuts = np.cumsum([len(each.features) for each in portion])[:-1]
        neurons = np.hstack([acts[layer].values for layer in acts.layers])
        posteriors = run.network.log_posteriors(acts)
        yield from zip(portion, np.split(neurons, cuts), np.split(posteriors, cuts), strict=True)
