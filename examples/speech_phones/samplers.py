"""Batches of training frames, for the papers' CNN and for the layers after an encoder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from .augment import augmented_energies
from .corpus import RATE, Recording, by_speaker
from .features import CONTEXT, HOP_SECONDS, mel_energies, normalised_features, with_context
from .language import SILENCE
from .utterances import Utterance

SESSION_SECONDS = (4, 16)
CLIP_SECONDS = 10
SILENCE_SHARE = 0.04

Batch = tuple[np.ndarray, np.ndarray]


class StateSampler:
    """Draws frames of an encoder's states, which it holds in memory at half precision."""

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        states, labels = [], []
        for each in utterances:
            labelled = each.labels >= SILENCE
            states.append(each.features[labelled].clip(-6e4, 6e4).astype(np.float16))
            labels.append(each.labels[labelled])
        self.states, self.labels = np.concatenate(states), np.concatenate(labels)

    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each state, over frames of speech."""
        speech = np.flatnonzero(self.labels > SILENCE)
        some = self.states[speech[:: len(speech) // 20_000 + 1]].astype(np.float32)
        return some.mean(axis=0), some.std(axis=0) + 1e-4

    def batches(self, count: int, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """States of frames, and their classes."""
        for rows in _drawn(self.labels, count, size, rng):
            yield self.states[rows], self.labels[rows]


class WindowSampler:
    """Draws the CNN's windows from short sessions: one speaker, one condition, one normalisation.

    It holds one round of frames at a time, whatever the size of the corpus.
    """

    def __init__(self, recordings: Sequence[Recording], augment: bool) -> None:
        self.speakers = list(by_speaker(recordings).values())
        self.seconds = [np.array([each.seconds for each in own]) for own in self.speakers]
        # The root gives voices with little speech more than their share.
        weights = np.sqrt([seconds.sum() for seconds in self.seconds])
        self.weights = weights / weights.sum()
        self.augment = augment
        # Decoding costs as much as augmenting. Keep about three hours, or 700 MB.
        kept = int(3 * 3600 / np.concatenate(self.seconds).mean())
        self.samples = lru_cache(kept)(Recording.samples)

    def batches(self, count: int, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Windows of 11 frames, and the class of the frame at their centre."""
        features, labels, speech = [], [], 0
        while speech < count * size:
            for frames, classes in self._session(rng):
                features.append(with_context(frames))
                labels.append(np.pad(classes, CONTEXT, constant_values=-1))
                speech += (classes > SILENCE).sum()
        frames, label = np.concatenate(features), np.concatenate(labels)
        for centres in _drawn(label, count, size, rng):
            yield frames[centres[:, None] + np.arange(-CONTEXT, CONTEXT + 1)], label[centres]

    def _session(self, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        speaker = rng.choice(len(self.speakers), p=self.weights)
        # A long recording yields a clip at a time, so it is drawn more often.
        odds = np.maximum(self.seconds[speaker], CLIP_SECONDS)
        clips, sources, left = [], [], rng.uniform(*SESSION_SECONDS)
        while left > 0:
            recording = self.speakers[speaker][rng.choice(len(odds), p=odds / odds.sum())]
            samples = self.samples(recording)
            start = rng.integers(max(0, len(samples) - CLIP_SECONDS * RATE) + 1)
            clips.append(samples[start : start + CLIP_SECONDS * RATE])
            sources.append((recording.segments, start / RATE))
            left -= len(clips[-1]) / RATE
        if self.augment:
            energies, step = augmented_energies(clips, rng)
        else:
            energies, step = [mel_energies(clip) for clip in clips], HOP_SECONDS
        return [
            (frames, segments.at(start + (np.arange(len(frames)) + 0.5) * step))
            for frames, (segments, start) in zip(
                normalised_features(energies), sources, strict=True
            )
            if segments is not None
        ]


def _drawn(labels: np.ndarray, count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Frame numbers (count × size): speech, and a little silence. Few frames are repeated."""
    speech = np.flatnonzero(labels > SILENCE)
    pauses = rng.permutation(np.flatnonzero(labels == SILENCE))[: int(SILENCE_SHARE * len(speech))]
    return np.resize(rng.permutation(np.append(speech, pauses)), (count, size))
