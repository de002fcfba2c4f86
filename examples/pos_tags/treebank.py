"""Reads a CoNLL-U file into words, tags and features, and batches them for a transformer."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import conllu
import numpy as np

import ncd

TAGS = [
    "ADJ",
    "ADP",
    "ADV",
    "AUX",
    "CCONJ",
    "DET",
    "INTJ",
    "NOUN",
    "NUM",
    "PART",
    "PRON",
    "PROPN",
    "PUNCT",
    "SCONJ",
    "SYM",
    "VERB",
]
FEATURES = ["Number", "Tense", "Gender"]
_BATCH = 32


class Sentence(NamedTuple):
    """The words as they are written.

    Attributes:
        tags: Each word's index in `TAGS`, or -100.
        features: Each word's values of `FEATURES`, with "" where it has none.
    """

    words: list[str]
    tags: list[int]
    features: list[list[str]]


def read(path: Path) -> list[Sentence]:
    """Read every sentence.

    A contraction that its parts spell, such as "do" and "n't", is read as those parts. One that
    they don't spell, such as French "du", stays whole, and has no tag.
    """
    # Stripping each line lets conllu see a sentence break in a line of spaces.
    lines = [
        line.strip()
        for line in unicodedata.normalize(
            "NFC", ncd.tables.read_text(path, limit=2**30)
        ).splitlines()
    ]
    try:
        parsed = conllu.parse("\n".join(lines))
    except conllu.exceptions.ParseException as error:
        raise ncd.NcdError(f"{path} is not CoNLL-U: {error}") from error
    sentences = []
    for number, tokens in enumerate(parsed, 1):
        sentence, covered = Sentence([], [], []), 0
        for token in tokens:
            place, tag = token["id"], (token.get("upos") or "").upper()
            if isinstance(place, tuple) and place[1] == "-":
                parts = [each for each in tokens if each["id"] in range(place[0], place[2] + 1)]
                if "".join(each["form"] for each in parts) == token["form"]:
                    continue
                covered, tag = place[2], "_"
            elif not isinstance(place, int) or place <= covered:
                continue
            if tag not in (*TAGS, "X", "_"):
                raise ncd.NcdError(f"{path}, sentence {number}: {tag!r} is no Universal POS tag.")
            sentence.words.append(token["form"])
            sentence.tags.append(TAGS.index(tag) if tag in TAGS else ncd.labels.DROP)
            own = token.get("feats") or {}
            sentence.features.append([own.get(name) or "" for name in FEATURES])
        if sentence.words:
            sentences.append(sentence)
    if len(sentences) < 3:
        raise ncd.NcdError(f"{path} has {len(sentences)} sentences, and at least 3 are needed.")
    return sentences


def batches(sentences: Sequence[Sentence], tokenizer: Any) -> list[dict[str, Any]]:
    """Tokenise. Each word's first piece carries its tag and its features."""
    made = []
    for start in range(0, len(sentences), _BATCH):
        words, tags, features = zip(*sentences[start : start + _BATCH], strict=True)
        encoded = tokenizer(
            list(words),
            is_split_into_words=True,
            padding=True,
            truncation=True,
            return_tensors="pt",
        )
        labels = ncd.labels.from_word_ids(encoded, tags, words=words)
        places = ncd.labels.from_word_ids(
            encoded, [list(range(len(w))) for w in words], words=words
        )
        # Tokens without a label are dropped, so any word's values will do for them.
        values = np.array(
            [np.array(f)[p] for f, p in zip(features, np.maximum(places, 0), strict=True)]
        )
        groups = dict(zip(FEATURES, np.moveaxis(values, 2, 0), strict=True))
        made.append({**encoded, "labels": labels, **groups})
    return made
