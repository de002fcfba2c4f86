"""Synthetic French from espeak-ng. It shows that the steps run, and nothing about real speech."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

import ncd

from . import espeak
from .alignments import to_segments, write_textgrid
from .corpus import RATE
from .disorders import DISORDERS
from .language import Language

PREFIX = "synthetic_"
VOICES = ("m1", "f1", "m2", "f2", "m3", "f3", "m4", "f4", "m5", "f5", "m6", "m7")
# One phrase from each list makes a sentence.
PHRASES = (
    "le vigneron, ma cousine, un jeune berger, la chanteuse, mon voisin, une vieille dame, "
    "ton grand frère, le gardien du zoo, cinq enfants sages et leur oncle",
    "cherche, dessine, regarde, achète, veut cacher, a bien vu, soigne, goûte, oublie, a conduit",
    "des oiseaux blancs, un gâteau rond, douze poules, du vin rouge, une bague fine, "
    "trois chevaux, le pain chaud, un singe jaune, des fruits mûrs",
    "dans la montagne, pendant la nuit, chaque jeudi, sous un pont, au fond du bois, "
    "depuis juin, avec plaisir, loin de la ville, à la campagne",
)


def write_corpus(folder: Path, language: Language, speakers: int, sentences: int) -> None:
    """Write a folder per voice, with audio, transcripts and TextGrids.

    Unless the folder is named `plain`, the voices get ever stronger simulated disorders, and
    `ratings.csv` holds that strength reversed.
    """
    disordered = folder.name != "plain"
    rng = np.random.default_rng(list(folder.name.encode()))
    # Each voice comes at several strengths, or so few speakers could not tell the two apart.
    voices = VOICES[: max(1, speakers // 6)] if disordered else VOICES
    ratings = {}
    for number, strength in enumerate(np.linspace(0, int(disordered), speakers)):
        name = f"{PREFIX}{folder.name}_{number:02}"
        voice, pace = (
            f"fr+{voices[number % len(voices)]}",
            160 if disordered else int(rng.integers(140, 190)),
        )
        ratings[name] = round(9.5 - 7 * strength, 2)
        (folder / name).mkdir(parents=True)
        for index in range(sentences):
            text = " ".join(rng.choice(choices.split(", ")) for choices in PHRASES)
            samples, phones = espeak.speak(text, voice, pace)
            pause = 0.2
            samples = np.pad(samples, int(pause * RATE))
            seconds = len(samples) / RATE
            phones = [(start + pause, end + pause, label) for start, end, label in phones]
            segments = to_segments(phones, language)
            for disorder in DISORDERS.values() if strength else ():
                samples = disorder.apply(samples, segments, language.ipa, strength, rng)
            samples = samples / 2 + rng.normal(0, 1e-4, len(samples))
            stem = folder / name / f"{index:03}"
            soundfile.write(stem.with_suffix(".flac"), samples, RATE)
            stem.with_suffix(".txt").write_text(text, "utf-8")
            write_textgrid(stem.with_suffix(".TextGrid"), {"phones": phones}, seconds)
    if disordered:
        table = pd.DataFrame({"speaker": list(ratings), "simulated": list(ratings.values())})
        ncd.tables.write_csv(table, folder / "ratings.csv")
