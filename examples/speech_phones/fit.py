"""The training loop of the phone network."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from .augment import augmented_energies
from .corpus import RATE, Recording, by_speaker
from .features import CONTEXT, FRAMES_PER_SECOND, mel_energies, normalised_features, with_context
from .language import SILENCE
from .network import PhoneNetwork, best_device, has_fast_bfloat16
from .settings import Settings

STEPS_PER_ROUND = 250
SESSION_SECONDS = (4, 16)
CLIP_SECONDS = 10
SILENCE_SHARE = 0.04

log = logging.getLogger(__name__)


class FrameSampler:
    """Draws frames from short sessions: one speaker, one condition, one normalisation.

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

    def draw(self, count: int, rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
        """Features of many clips end to end, and the position and class of `count` frames."""
        features, labels, speech = [], [], 0
        while speech < count:
            for frames, classes in self._session(rng):
                features.append(with_context(frames))
                labels.append(np.pad(classes, CONTEXT, constant_values=-1))
                speech += (classes > SILENCE).sum()
        label = np.concatenate(labels)
        pauses = rng.permutation(np.flatnonzero(label == SILENCE))[: int(SILENCE_SHARE * count)]
        centres = rng.permutation(np.append(np.flatnonzero(label > SILENCE), pauses))[:count]
        return tuple(map(torch.from_numpy, (np.concatenate(features), centres, label[centres])))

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
            energies, step = [mel_energies(clip) for clip in clips], 1 / FRAMES_PER_SECOND
        return [
            (frames, segments.at(start + (np.arange(len(frames)) + 0.5) * step))
            for frames, (segments, start) in zip(
                normalised_features(energies), sources, strict=True
            )
            if segments is not None
        ]


def fit(
    recordings: Sequence[Recording], classes: int, settings: Settings, checkpoint: Path
) -> PhoneNetwork:
    """Train, or go on from the checkpoint. Each round seeds itself, so both end alike."""
    device = best_device()
    torch.manual_seed(settings.seed)
    network = PhoneNetwork(classes, settings.width).to(device)
    kernels = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in network.parameters() if parameter.ndim == 1]
    # The penalty l2 × Σw² has the gradient 2 × l2 × w. AdamW's decoupled decay is not the same.
    groups: list[dict] = [{"params": kernels, "weight_decay": 2 * settings.l2}, {"params": biases}]
    optimiser = torch.optim.Adam(groups, fused=True)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        done = state["step"]
        log.info("Resuming at step %d", done)
    sampler = FrameSampler(recordings, settings.augment)
    # Weights that the penalty drives towards zero would become denormal, and slow.
    torch.set_flush_denormal(True)
    try:
        for first in range(done, settings.steps, STEPS_PER_ROUND):
            steps = range(first, min(first + STEPS_PER_ROUND, settings.steps))
            loss = _round(network, optimiser, sampler, steps, settings)
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            torch.save(state | {"step": steps.stop}, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            log.info("Step %d of %d: loss %.3f", steps.stop, settings.steps, loss)
    finally:
        torch.set_flush_denormal(False)
    for kernel in kernels:
        kernel.data[kernel.abs() < 1e-10] = 0
    return network.eval()


def _round(
    network: PhoneNetwork,
    optimiser: torch.optim.Optimizer,
    sampler: FrameSampler,
    steps: range,
    settings: Settings,
) -> float:
    device = next(network.parameters()).device
    rng = np.random.default_rng([settings.seed, steps.start])
    torch.manual_seed(int(rng.integers(2**31)))
    drawn = sampler.draw(len(steps) * settings.batch, rng)
    features, centres, labels = (tensor.to(device) for tensor in drawn)
    offsets = torch.arange(-CONTEXT, CONTEXT + 1, device=device)
    losses = []
    batches = zip(steps, centres.split(settings.batch), labels.split(settings.batch), strict=True)
    for step, rows, targets in batches:
        rate = np.interp((step + 0.5) / settings.steps, [0, 0.05, 1], [0, 1, 0])
        for group in optimiser.param_groups:
            group["lr"] = settings.learning_rate * float(rate)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            logits = network(features[rows[:, None] + offsets])
        loss = torch.nn.functional.cross_entropy(logits.float(), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()
