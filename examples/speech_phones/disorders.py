"""Simulated disorders: signal processing on real speech, not patients' speech."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from .alignments import Segments
from .corpus import RATE

WINDOW = torch.hann_window(256)
HOP = 64
HERTZ = np.fft.rfftfreq(len(WINDOW), 1 / RATE)[:, None]
# Frication by place of articulation: level against the loud speech in dB, and a spectrum in dB.
LABIAL = (-26, {0: -20, 1000: -3, 8000: 0})
ALVEOLAR = (-16, {0: -35, 2500: -25, 4500: 0, 8000: 0})
VELAR = (-16, {0: -35, 1200: -20, 2300: 0, 4000: 0, 8000: -15})
PLACES = {"p": LABIAL, "b": LABIAL, "t": ALVEOLAR, "d": ALVEOLAR, "k": VELAR, "g": VELAR}
OBSTRUENTS = ("b", "d", "g", "v", "ð", "z", "ʒ", "dʒ")
NASALS = ("m", "n", "ɲ", "ŋ")
SONORANTS = (*NASALS, "l", "ɹ", "j", "w", "ɥ")

Change = Callable[[np.ndarray, str, float, float, np.random.Generator], np.ndarray]


def _spectra(samples: np.ndarray) -> np.ndarray:
    wave = torch.tensor(samples, dtype=torch.float32)
    return torch.stft(wave, len(WINDOW), HOP, window=WINDOW, return_complex=True).numpy()


def _gain(decibels: dict[int, int], strength: float = 1) -> np.ndarray:
    return 10 ** (strength * np.interp(HERTZ, list(decibels), list(decibels.values())) / 20)


def _noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Spectra of white noise, with unit power in each bin."""
    spectra = _spectra(rng.standard_normal((shape[1] + 8) * HOP))[:, 4 : 4 + shape[1]]
    return spectra / WINDOW.norm().item()


def _devoice(
    spectra: np.ndarray, phone: str, strength: float, loud: float, rng: np.random.Generator
) -> np.ndarray:
    """Noise takes the place of the harmonics, and the voice bar fades."""
    envelope = np.sqrt(ndimage.uniform_filter1d(np.abs(spectra) ** 2, 5, axis=0).clip(0))
    mixed = np.sqrt(1 - strength) * spectra + np.sqrt(strength) * envelope * _noise(
        spectra.shape, rng
    )
    return mixed * _gain({400: -30, 1200: 0}, strength)


def _denasalise(
    spectra: np.ndarray, phone: str, strength: float, loud: float, rng: np.random.Generator
) -> np.ndarray:
    """With the nose shut, all that leaves a closed mouth is a faint voice bar."""
    return spectra * _gain({150: -10, 350: -22, 800: -35}, strength)


def _spirantise(
    spectra: np.ndarray, phone: str, strength: float, loud: float, rng: np.random.Generator
) -> np.ndarray:
    """The closure leaks: frication fills it and hides the burst."""
    level, spectrum = PLACES[phone]
    shape = _gain(spectrum) / np.linalg.norm(_gain(spectrum))
    decibels = level - 24 * (1 - strength) - (6 if phone in "bdg" else 0)
    return spectra + loud * 10 ** (decibels / 20) * shape * _noise(spectra.shape, rng)


@dataclass(frozen=True)
class Disorder:
    """A change to some phones, and the signed trait that it should weaken."""

    phones: tuple[str, ...]
    trait: str
    sign: int
    change: Change

    def apply(
        self,
        samples: np.ndarray,
        segments: Segments,
        classes: list[str],
        strength: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """The audio with these phones changed, by a strength from 0 to 1. `classes` are in IPA."""
        spectra = _spectra(np.pad(samples, (0, len(WINDOW))))
        labels = segments.at(np.arange(spectra.shape[1]) * HOP / RATE)
        loud = float(np.percentile(np.linalg.norm(spectra, axis=0), 90))
        for index, phone in enumerate(classes):
            frames = labels == index
            if phone in self.phones and strength and frames.any():
                spectra[:, frames] = self.change(spectra[:, frames], phone, strength, loud, rng)
        wave = torch.istft(torch.from_numpy(spectra), len(WINDOW), HOP, window=WINDOW)
        return wave.numpy()[: len(samples)]


DISORDERS = {
    "devoiced obstruents": Disorder(OBSTRUENTS, "consonant:voiced", +1, _devoice),
    "devoiced consonants": Disorder(OBSTRUENTS + SONORANTS, "consonant:voiced", +1, _devoice),
    "lost nasality": Disorder(NASALS, "consonant:nasal", +1, _denasalise),
    "weakened stops": Disorder(tuple(PLACES), "consonant:continuant", -1, _spirantise),
}
