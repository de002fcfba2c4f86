"""Reads a CoNLL-U file into words and tags, and batches them for a transformer."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import conllu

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
_BATCH = 32


class Sentence(NamedTuple):
    """The words as they are written, and for each its index in `TAGS`, or -100."""

    words: list[str]
    tags: list[int]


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
        sentence, covered = Sentence([], []), 0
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
        if sentence.words:
            sentences.append(sentence)
    if len(sentences) < 3:
        raise ncd.NcdError(f"{path} has {len(sentences)} sentences, and at least 3 are needed.")
    return sentences


def batches(sentences: Sequence[Sentence], tokenizer: Any) -> list[dict[str, Any]]:
    """Tokenise. Each word's first piece carries its tag."""
    made = []
    for start in range(0, len(sentences), _BATCH):
        words, tags = zip(*sentences[start : start + _BATCH], strict=True)
        encoded = tokenizer(
            list(words),
            is_split_into_words=True,
            padding=True,
            truncation=True,
            return_tensors="pt",
        )
        labels = ncd.labels.from_word_ids(encoded, tags, words=words)
        made.append({**encoded, "labels": labels})
    return made
