"""How well each 10 ms of audio fits each state of a CMU Sphinx acoustic model.

SoundSwallower ships the models, but its decoder does not give out these scores.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

import numba
import numpy as np
from scipy import fft, ndimage

import ncd

from .decoding import RATE

FRAMES_PER_SECOND = 100
# The models expect silence around speech, which tightly cut clips lack.
PADDING_FRAMES = 20
# No part of a frame counts for less than this share of its best fit, so odd sounds cost little.
FLOOR = 1e-6
PAUSE_SHARE = 0.2
SILENT_PHONE = "SIL"
# Sphinx's front end: 13 cepstra and two derivatives, each a stream with its own mixtures.
HOP, WINDOW, FFT_SIZE, CEPSTRA, STREAMS = RATE // FRAMES_PER_SECOND, 410, 512, 13, 3


class AcousticModel:
    """Phones of three states. The states of one phone mix the same Gaussians in their own way."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "mdef.txt").is_file():
            raise ncd.NcdError(f"{folder} is not an acoustic model of SoundSwallower.")
        self.settings = json.loads((folder / "feat_params.json").read_bytes())
        lines = (folder / "mdef.txt").read_text("utf-8").splitlines()
        rows = [row for row in map(str.split, lines) if row[-1:] == ["N"]]
        # By phone, its two neighbours and its place in the word. A phone alone has "-" for those.
        self.states = {" ".join(row[:4]): tuple(map(int, row[6:9])) for row in rows}
        self.phones = [row[0] for row in rows if row[1] == "-"]
        self.phone_of = np.zeros(max(map(max, self.states.values())) + 1, int)
        self.phone_of[list(self.states.values())] = [[int(row[5])] for row in rows]
        self.silence = self.states[f"{SILENT_PHONE} - - -"]
        self.speech = [
            int(state) for row in rows if row[1:5:3] == ["-", "n/a"] for state in row[6:9]
        ]

        shape = (len(self.phones), STREAMS, -1, CEPSTRA)
        means = _floats(folder / "means").reshape(shape).swapaxes(0, 1)
        variances = _floats(folder / "variances").reshape(shape).swapaxes(0, 1).clip(1e-4)
        constant = (np.log(variances) + means**2 / variances).sum(-1, keepdims=True)
        # A Gaussian's logarithm is linear in (x², x, 1).
        terms = np.concatenate([1 / variances, -2 * means / variances, constant], -1) / -2
        self.gaussians = terms.reshape(STREAMS, -1, terms.shape[-1])
        shape = (STREAMS, means.shape[2], len(self.phone_of), 1)
        packed = np.fromfile(folder / "sendump", np.uint8)[-np.prod(shape) :].reshape(shape[:3])
        self.weights = (1.0001 ** (-1024.0 * packed)).astype(np.float32).swapaxes(1, 2).copy()

    def states_of(self, phone: str, left: str, right: str, place: str) -> tuple[int, ...]:
        """A phone's states between two others, or the nearest that the model has."""
        keys = [f"{phone} {left} {right} {each}" for each in place + "ibes"] + [f"{phone} - - -"]
        return next(self.states[key] for key in keys if key in self.states)

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Frames × streams × cepstra, for samples that are not all zero."""
        wave = np.pad(samples * (20_000 / np.abs(samples).max()), PADDING_FRAMES * HOP)
        # Digital silence has no logarithm, and is unlike any pause that the model has heard.
        wave += 2 * np.random.default_rng(0).standard_normal(len(wave), np.float32)
        wave[1:] -= 0.97 * wave[:-1]
        frames = np.lib.stride_tricks.sliding_window_view(wave, WINDOW)[::HOP]
        filters = self._mel_filters()
        energies = np.concatenate(
            [
                np.abs(fft.rfft(block * np.hamming(WINDOW), FFT_SIZE)) ** 2 @ filters
                for block in np.array_split(frames, len(frames) // 1000 + 1)
            ]
        )
        gains = _noise_gains(energies)
        energies *= ndimage.uniform_filter1d(gains, 9, mode="constant") / ndimage.uniform_filter1d(
            np.ones(gains.shape[1]), 9, mode="constant"
        )
        cepstra = fft.dct(np.log(energies + 1e-4), norm="ortho")[:, :CEPSTRA]
        lifter = self.settings["lifter"]
        cepstra *= 1 + lifter / 2 * np.sin(np.pi * np.arange(CEPSTRA) / lifter)
        cepstra -= _usual_mean(cepstra)
        slope = np.roll(cepstra, -2, 0) - np.roll(cepstra, 2, 0)
        bend = np.roll(slope, -1, 0) - np.roll(slope, 1, 0)
        inside = slice(PADDING_FRAMES, PADDING_FRAMES + -(-len(samples) // HOP))
        return np.stack([cepstra, slope, bend], 1)[inside].astype(np.float32)

    def scores(self, features: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Log likelihoods (frames × states), up to a constant for each frame."""
        scores = np.zeros((len(states), len(features)), np.float32)
        phones = self.phone_of[states]
        groups = {phone: np.flatnonzero(phones == phone) for phone in np.unique(phones)}
        for stream, x in enumerate(features.transpose(1, 2, 0)):
            logs = self.gaussians[stream] @ np.concatenate([x**2, x, np.ones_like(x[:1])])
            logs -= logs.max(0)
            # Clipping keeps out denormal numbers, which are slow.
            densities = np.exp(logs.clip(-40, None, logs), logs).reshape(
                len(self.phones), -1, len(x.T)
            )
            for phone, rows in groups.items():
                scores[rows] += np.log(
                    self.weights[stream, states[rows]] @ densities[phone] + FLOOR
                )
        return scores.T

    def _mel_filters(self) -> np.ndarray:
        """Triangles of unit area, with their corners on bins of the spectrum."""
        low, high = (np.log(1 + self.settings[key] / 700) for key in ("lowerf", "upperf"))
        hertz = 700 * np.expm1(np.linspace(low, high, self.settings["nfilt"] + 2))
        corners = np.lib.stride_tricks.sliding_window_view(np.round(hertz * FFT_SIZE / RATE), 3)
        bins = np.arange(FFT_SIZE // 2 + 1)
        filters = np.stack([np.interp(bins, each, [0, 1, 0]) for each in corners], 1)
        return filters / filters.sum(0) * FFT_SIZE / RATE


load_model = cache(AcousticModel)


def _usual_mean(cepstra: np.ndarray) -> np.ndarray:
    """The mean as it would be with no more pauses than the models were trained on."""
    quiet = cepstra[:, 0] < np.percentile(cepstra[:, 0], [1, 99]) @ [0.65, 0.35]
    weight = min(1, PAUSE_SHARE / (1 - PAUSE_SHARE) * (~quiet).sum() / max(quiet.sum(), 1))
    return np.average(cepstra, 0, np.where(quiet, weight, 1))


def _floats(path: Path) -> np.ndarray:
    """A file of Gaussians: after its header come 8 integers, the numbers, and a checksum."""
    return np.frombuffer(path.read_bytes().partition(b"endhdr\n")[2], "<f4")[8:-1]


@numba.njit(cache=True)
def _noise_gains(energies: np.ndarray) -> np.ndarray:
    """The suppression of steady noise and of echoes with which the models were trained."""
    gains = np.empty_like(energies)
    for band in range(energies.shape[1]):
        power = energies[0, band]
        noise, floor, peak = power / 20, power / 20, 0.0
        for frame in range(len(energies)):
            power += 0.3 * (energies[frame, band] - power)
            noise += (0.005 if power >= noise else 0.5) * (power - noise)
            signal = max(power - noise, 1.0)
            floor += (0.005 if signal >= floor else 0.5) * (signal - floor)
            peak *= 0.85
            heard = signal if signal >= 0.85 * peak else 0.2 * peak
            peak = max(peak, signal)
            gains[frame, band] = min(max(max(heard, floor) / power, 1 / 20), 20)
    return gains
