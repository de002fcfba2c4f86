"""Batches of aligned speech, and of sentences that may be negated."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch

import ncd
from examples.speech_phones.textgrids import read_tiers

_RATE, _FRAMING = 16_000, {"stride": 0.020, "window": 0.025}
_NEGATION = re.compile(r"\b(not|no|never|nothing|nobody|none|neither|nor|cannot)\b|n['’]t\b", re.I)
_BATCH = 32


def clips(folder: Path, phones: Sequence[str], per_speaker: int) -> list[dict[str, Any]]:
    """The first clips in each speaker's folder: 16 kHz mono audio beside a TextGrid of its name."""
    made = []
    for speaker in sorted(each for each in folder.glob("*") if each.is_dir()):
        for grid in sorted(speaker.glob("*.TextGrid"))[:per_speaker]:
            sounds = [each for each in speaker.glob(f"{grid.stem}.*") if each != grid]
            tiers = {tier.name: tier.intervals for tier in read_tiers(grid)}
            if len(sounds) != 1 or "phones" not in tiers:
                raise ncd.NcdError(f"{grid} needs a tier 'phones', and one audio file of its name.")
            wave, rate = soundfile.read(sounds[0], dtype="float32")
            if rate != _RATE or wave.ndim > 1:
                raise ncd.NcdError(f"{sounds[0]} must be mono, at {_RATE} Hz.")
            intervals = [(*span, name.strip("012")) for *span, name in tiers["phones"]]
            known = [each for each in intervals if each[2] in phones]
            frames = ncd.labels.frame_count(len(wave) / rate, **_FRAMING)
            labels = ncd.labels.from_intervals(known, frames, **_FRAMING, classes=phones)
            inputs = torch.from_numpy((wave - wave.mean()) / (wave.std() + 1e-7))[None]
            made.append({"input_values": inputs, "labels": labels[None], "speaker": speaker.name})
    if not made:
        raise ncd.NcdError(f"{folder} has no speaker's folder with TextGrids.")
    return made


def sentences(lines: Sequence[str], tokenizer: Any) -> list[dict[str, Any]]:
    """A word list decides which are negated, so that concept is a proxy."""
    ordered, made = sorted(lines, key=len), []
    for start in range(0, len(ordered), _BATCH):
        own = ordered[start : start + _BATCH]
        encoded = tokenizer(own, padding=True, truncation=True, return_tensors="pt")
        made.append({**encoded, "negation": [bool(_NEGATION.search(line)) for line in own]})
    return made
