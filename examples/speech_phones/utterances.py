"""Recordings as the phone network gets them: the papers' features, or an encoder's states."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import ncd

from .corpus import Recording, by_speaker, in_portions
from .features import HOP_SECONDS, mel_energies, normalised_features
from .language import UNLABELLED

if TYPE_CHECKING:
    from .encoder import Encoder

# How to get a recording's samples. A simulation changes them on the way.
Audio = Callable[[Recording], np.ndarray]
# So much speech is encoded, stored and held in memory at a time.
PORTION_SECONDS = 300


@dataclass(frozen=True)
class Utterance:
    """A recording's samples, and a row of features per frame."""

    recording: Recording
    samples: np.ndarray
    features: np.ndarray
    frame_seconds: float

    @property
    def seconds(self) -> float:
        """How long it lasts."""
        return self.recording.seconds

    @property
    def times(self) -> np.ndarray:
        """The centre of each frame, in seconds."""
        return (np.arange(len(self.features)) + 0.5) * self.frame_seconds

    @cached_property
    def labels(self) -> np.ndarray:
        """The class of each frame."""
        if self.recording.segments is None:
            return np.full(len(self.features), UNLABELLED)
        return self.recording.segments.at(self.times)


class Filterbank:
    """The input of the papers' CNN, normalised per speaker."""

    frame_seconds = HOP_SECONDS

    def utterances(
        self, recordings: Iterable[Recording], audio: Audio = Recording.samples
    ) -> Iterator[Utterance]:
        """The recordings with their features."""
        for own in by_speaker(recordings).values():
            clips = [audio(each) for each in own]
            features = normalised_features([mel_energies(clip) for clip in clips])
            for each in zip(own, clips, features, strict=True):
                yield Utterance(*each, self.frame_seconds)


class EncoderStates:
    """An encoder's hidden states. With a folder to keep them in, no clip is encoded twice.

    The folder holds recordings of `ncd`, in which a clip is known by a digest of its samples.
    """

    def __init__(self, encoder: Encoder, folder: Path | None) -> None:
        self.encoder, self.frame_seconds = encoder, encoder.frame_seconds
        name = "-".join([encoder.weights, *map(str, encoder.layers)])
        self._folder = folder and folder / name
        self._kept: dict[str, ncd.Activations] = {}
        for store in self._folder.glob("*.zarr") if self._folder else ():
            with suppress(ncd.NcdError):  # An interrupted store is not whole, and is passed over.
                acts = ncd.open(store)
                self._kept |= dict.fromkeys(pd.unique(acts.column("clip")), acts)

    def utterances(
        self, recordings: Iterable[Recording], audio: Audio = Recording.samples
    ) -> Iterator[Utterance]:
        """The recordings with their states, the layers side by side."""
        for portion in in_portions(recordings, PORTION_SECONDS):
            clips = [audio(each) for each in portion]
            # The letter keeps a digest of digits alone from being taken for a number.
            keys = ["c" + hashlib.sha256(clip.tobytes()).hexdigest()[:24] for clip in clips]
            states = self._states(dict(zip(keys, clips, strict=True)))
            for recording, clip, key in zip(portion, clips, keys, strict=True):
                yield Utterance(recording, clip, states[key], self.frame_seconds)

    def _states(self, clips: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        holders = self._kept if self._folder else {}
        if new := {key: clip for key, clip in clips.items() if key not in holders}:
            store = self._folder and self._folder / f"{secrets.token_hex(8)}.zarr"
            holders |= dict.fromkeys(new, self.encoder.record(new, store))
        states: dict[str, np.ndarray] = {}
        for acts in {holders[key] for key in clips}:
            wanted = [key for key in clips if holders[key] is acts]
            own = acts.select(pd.Series(acts.column("clip")).isin(wanted))
            rows = np.hstack([own[layer].values for layer in own.layers], dtype=np.float32)
            keys = own.column("clip")
            starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
            states |= zip(keys[np.append(0, starts)], np.split(rows, starts), strict=True)
        return states
