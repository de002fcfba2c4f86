"""`train`: the phone network, and its accuracy on speakers that it has not heard."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import ncd

from . import figures
from .corpus import Recording, aligned, by_speaker, read_corpus
from .features import utterances
from .fit import fit
from .language import SILENCE, Language
from .outputs import new_folder
from .run import Run, audio_digest, fingerprint
from .settings import Settings
from .split import masked, matching, reference_segments, split_speakers

log = logging.getLogger(__name__)


def train(
    corpus: Path,
    folder: Path,
    language: Language,
    settings: Settings,
    validation: Sequence[str] = (),
    test: Sequence[str] = (),
) -> pd.DataFrame:
    """Train a run, or finish an interrupted one. Returns the accuracy of each held-out set."""
    recordings = aligned(read_corpus(corpus, language))
    language.concepts()  # A faulty trait table should stop the run now, not after training.
    roles = split_speakers(list(by_speaker(recordings)), validation, test)
    training = [each for each in recordings if roles[each.speaker] == "train"]
    reference = reference_segments(training, language, settings.seed)
    training = [masked(each, reference.get(each.name, []), keep=False) for each in training]
    if not any(each.segments and each.segments.classes.max() > SILENCE for each in training):
        raise ncd.NcdError("Too little speech: none is left after the reference set is taken.")
    run = Run(folder)
    plan = {
        "settings": asdict(settings),
        "classes": language.classes,
        "fingerprint": fingerprint(recordings),
        "roles": roles,
        "corpus": str(corpus.resolve()),
        "recordings": [each.name for each in recordings],
        "reference": reference,
        "heard": [audio_digest(each) for each in training],
    }
    _start(run, plan, language)
    if not (folder / "network.pt").exists():
        minutes = sum(each.seconds for each in training) / 60
        log.info("Training on %d speakers, %.0f minutes", len(run.speakers("train")), minutes)
        network = fit(training, len(language.classes), settings, folder / "checkpoint.pt")
        torch.save(network.state_dict(), folder / "network.partial")
        (folder / "network.partial").replace(folder / "network.pt")
        (folder / "checkpoint.pt").unlink()

    held_out = by_speaker(each for each in recordings if roles[each.speaker] != "train")
    counts = {speaker: _confusions(run, own) for speaker, own in held_out.items()}
    sets = {role: run.speakers(role) for role in ("validation", "test")}
    if len(test) > 1:
        sets |= {f"test: {pattern}": matching(list(roles), pattern) for pattern in test}
    summary = _accuracies("set", sets, counts)
    with new_folder(folder / "train", overwrite=True) as out:
        ncd.tables.write_csv(summary, out / "accuracy.csv")
        per_speaker = _accuracies("speaker", {name: [name] for name in counts}, counts)
        ncd.tables.write_csv(per_speaker.drop(columns="speakers"), out / "speakers.csv")
        total = np.sum([counts[name] for name in sets["test"]], axis=0)
        confusion = pd.DataFrame(total, pd.Index(language.classes, name="phone"), language.classes)
        ncd.tables.write_csv(confusion.reset_index(), out / "confusion.csv")
        figures.save(figures.confusion(confusion), out / "confusion.png")
    return summary


def _start(run: Run, plan: dict, language: Language) -> None:
    """Create the run, or check that this is the training that it began."""
    if not (run.folder / "run.json").exists():
        if run.folder.exists() and (run.folder.is_file() or any(run.folder.iterdir())):
            raise ncd.NcdError(f"{run.folder} exists and is not a run. Name a new folder.")
        with new_folder(run.folder, overwrite=False) as out:
            (out / "language").mkdir()
            for name in ("language.toml", "traits.csv"):
                shutil.copyfile(language.folder / name, out / "language" / name)
            (out / "run.json").write_text(json.dumps(plan, ensure_ascii=False), "utf-8")
        return
    before = run.plan
    differences = [
        f"{key} {value}"
        for key, value in before["settings"].items()
        if plan["settings"][key] != value
    ]
    others = {
        "classes": "other phones",
        "fingerprint": "other recordings",
        "roles": "another split",
    }
    differences += [words for key, words in others.items() if plan[key] != before[key]]
    if differences:
        raise ncd.NcdError(
            f"{run.folder} was begun with {', '.join(differences)}. "
            "Repeat that command to resume it, or name a new folder."
        )
    if plan["corpus"] != before["corpus"]:  # The same recordings, moved.
        (run.folder / "run.json").write_text(json.dumps(plan, ensure_ascii=False), "utf-8")


def _confusions(run: Run, recordings: Sequence[Recording]) -> np.ndarray:
    counts = np.zeros((len(run.language.classes),) * 2, int)
    for utterance in utterances(recordings):
        labelled = utterance.labels >= SILENCE
        predicted = run.network.classify(utterance.features, labelled)
        np.add.at(counts, (utterance.labels[labelled], predicted), 1)
    return counts


def _accuracies(
    key: str, sets: dict[str, list[str]], counts: dict[str, np.ndarray]
) -> pd.DataFrame:
    rows = []
    for name, speakers in sets.items():
        total = np.sum([counts[speaker] for speaker in speakers], axis=0)
        speech = total[1:].sum()
        rows.append(
            {
                key: name,
                "speakers": len(speakers),
                "speech_frames": speech,
                "accuracy": total.diagonal()[1:].sum() / speech if speech else np.nan,
                "accuracy_with_silence": total.trace() / total.sum() if total.any() else np.nan,
            }
        )
    return pd.DataFrame(rows)
