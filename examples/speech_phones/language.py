"""A language is a folder of data: `language.toml` (phones, merges, label sets) and `traits.csv`."""

from __future__ import annotations

import tomllib
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ncd

BUILT_IN = Path(__file__).parent / "languages"
SILENCE = 0
UNLABELLED = -100
_ALLOPHONE_KEYS = ("phoneme", "before", "unless_spelled", "without_word")


@dataclass(frozen=True)
class LabelSet:
    """One aligner's way to spell the phones."""

    classes: dict[str, tuple[int, ...]]
    suffixes: str

    def get(self, label: str) -> tuple[int, ...] | None:
        """The classes that a label stands for, or None if it is not in this set."""
        return self.classes.get(label) or self.classes.get(label.rstrip(self.suffixes) or label)


@dataclass(frozen=True)
class Language:
    """The network's classes (silence first), how aligners spell them, and their traits."""

    folder: Path
    classes: list[str]
    merges: dict[str, str]
    label_sets: dict[str, LabelSet]
    aligner: dict[str, Any]
    allophones: dict[str, dict[str, str]]
    # The classes in IPA, as far as the simulated disorders need it.
    ipa: list[str]

    @classmethod
    def load(cls, name: str | Path) -> Language:
        """Read a built-in language by name, or a folder of the same form."""
        built_in = {folder.name: folder for folder in BUILT_IN.iterdir()}
        folder = built_in.get(str(name).lower(), Path(name))
        file = folder / "language.toml"
        if not (file.is_file() and (folder / "traits.csv").is_file()):
            raise ncd.NcdError(
                f"Unknown language {str(name)!r}. Give {' or '.join(sorted(built_in))}, "
                "or a folder that holds language.toml and traits.csv."
            )
        try:
            data = tomllib.loads(unicodedata.normalize("NFC", file.read_text("utf-8-sig")))
            classes = ["sil", *data["phones"].split()]
            sets = {key: _label_set(table, classes) for key, table in data["labels"].items()}
            allophones = {
                label: {key: rule[key] for key in _ALLOPHONE_KEYS}
                for label, rule in data.get("allophones", {}).items()
            }
        except KeyError as error:
            raise ncd.NcdError(f"{file} lacks the key {error}.") from error
        except ValueError as error:
            raise ncd.NcdError(f"{file} cannot be read: {error}.") from error
        ipa = [data.get("ipa", {}).get(name, name) for name in classes]
        merges, aligner = data.get("merges", {}), data.get("aligner", {})
        return cls(folder, classes, merges, sets, aligner, allophones, ipa)

    @property
    def trait_rows(self) -> list[str]:
        """For each class, its row in the trait table."""
        return [self.merges.get(name, name) for name in self.classes]

    def concepts(self) -> ncd.Concepts:
        """The trait table."""
        return ncd.Concepts.read(self.folder / "traits.csv")

    def decode(self, labels: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Map one file's labels to classes. One set must hold them all, as sets share symbols."""
        readings = {
            name: {label: spelling.get(label) or () for label in labels}
            for name, spelling in self.label_sets.items()
        }
        unknown = {
            name: sorted(label for label, classes in reading.items() if not classes)
            for name, reading in readings.items()
        }
        fitting = [name for name in readings if not unknown[name]]
        if not fitting:
            nearest = min(unknown, key=lambda name: len(unknown[name]))
            listed = ", ".join(map(repr, unknown[nearest]))
            raise ncd.NcdError(f"unknown phone {listed} (the nearest label set is {nearest})")
        if any(readings[name] != readings[fitting[0]] for name in fitting):
            raise ncd.NcdError(
                f"its labels mean different phones in {' and '.join(fitting)}; "
                "keep only the right set in language.toml"
            )
        return readings[fitting[0]]


def _label_set(table: dict[str, Any], classes: list[str]) -> LabelSet:
    spelled = {phone: phone for phone in table.get("same", "").split()} | table.get("phones", {})
    found = {label: tuple(map(classes.index, text.split())) for label, text in spelled.items()}
    found |= dict.fromkeys(["", *table.get("silence", "").split()], (SILENCE,))
    found |= dict.fromkeys(table.get("skip", "").split(), (UNLABELLED,))
    return LabelSet(found, table.get("suffixes", ""))
