"""`train`: the phone network, and its accuracy on speakers that it has not heard."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import ncd

from . import figures
from .activations import record_frames
from .corpus import Recording, aligned, by_speaker, read_corpus
from .fit import fit
from .language import SILENCE, Language
from .network import AfterEncoder
from .outputs import new_folder
from .run import Run, fingerprint, load_encoder
from .samplers import StateSampler, WindowSampler
from .settings import CNN, Settings
from .split import masked, matching, reference_segments, split_speakers, worth_encoding
from .traits import aligned_seconds

log = logging.getLogger(__name__)


def train(
    corpus: Path,
    run: Run,
    language: Language,
    settings: Settings,
    validation: Sequence[str] = (),
    test: Sequence[str] = (),
) -> pd.DataFrame:
    """Train a run, or finish an interrupted one. Returns the accuracy of each held-out set."""
    recordings = [
        each for each in aligned(read_corpus(corpus, language)) if aligned_seconds([each])
    ]
    language.concepts()  # A faulty trait table should stop the run now, not after training.
    roles = split_speakers(list(by_speaker(recordings)), validation, test)
    heard = [each.digest() for each in recordings if roles[each.speaker] == "train"]
    held_out_digests = {e.digest(): e.speaker for e in recordings if roles[e.speaker] != "train"}
    folder, encoder_facts, whole = run.folder, None, set(recordings)
    if settings.encoder != CNN:
        encoder = load_encoder(settings.encoder, settings.layers)
        settings = replace(settings, encoder=encoder.name, layers=tuple(encoder.layers))
        encoder_facts = {"weights": encoder.weights, "width": encoder.width}
        recordings = worth_encoding(recordings, roles, settings.minutes)
    training = [each for each in recordings if roles[each.speaker] == "train"]
    reference = reference_segments(training, language, settings.seed)
    training = [masked(each, reference.get(each.name, []), keep=False) for each in training]
    if not any(each.segments and each.segments.classes.max() > SILENCE for each in training):
        raise ncd.NcdError("Too little speech: none is left after the reference set is taken.")
    plan = {
        "settings": asdict(settings),
        "encoder": encoder_facts,
        "classes": language.classes,
        "fingerprint": fingerprint(recordings),
        "roles": roles,
        "corpus": str(corpus.resolve()),
        "recordings": [each.name for each in recordings],
        "reference": reference,
        "heard": heard,
        "held_out": held_out_digests,
        "cut": {each.name: each.seconds for each in recordings if each not in whole},
    }
    _start(run, plan, language)
    if not (folder / "network.pt").exists():
        minutes = sum(each.seconds for each in training) / 60
        log.info("Training on %d speakers, %.0f minutes", len(by_speaker(training)), minutes)
        _fit(run, training)

    held_out = by_speaker(each for each in recordings if roles[each.speaker] != "train")
    tested = {speaker: _confusions(run, own) for speaker, own in held_out.items()}
    sets = {role: run.speakers(role) for role in ("validation", "test")}
    if len(test) > 1:
        sets |= {f"test: {pattern}": matching(list(roles), pattern) for pattern in test}
    summary = _accuracies("set", sets, tested)
    with new_folder(folder / "train", overwrite=True) as out:
        ncd.tables.write_csv(summary, out / "accuracy.csv")
        per_speaker = _accuracies("speaker", {name: [name] for name in tested}, tested)
        ncd.tables.write_csv(per_speaker.drop(columns="speakers"), out / "speakers.csv")
        total = np.sum([tested[name].counts for name in sets["test"]], axis=0)
        confusion = pd.DataFrame(total, pd.Index(language.classes, name="phone"), language.classes)
        ncd.tables.write_csv(confusion.reset_index(), out / "confusion.csv")
        figures.save(figures.confusion(confusion), out / "confusion.png")
    return summary


def _fit(run: Run, training: Sequence[Recording]) -> None:
    network, checkpoint = run.untrained_network(), run.folder / "checkpoint.pt"
    sampler: StateSampler | WindowSampler
    if isinstance(network, AfterEncoder):
        sampler = StateSampler(run.front_end.utterances(training))
        network.centre, network.spread = map(torch.from_numpy, sampler.scale())
    else:
        sampler = WindowSampler(training, run.settings.augment)
    fit(network, sampler, run.settings, checkpoint)
    torch.save(network.state_dict(), run.folder / "network.partial")
    (run.folder / "network.partial").replace(run.folder / "network.pt")
    checkpoint.unlink()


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
    before, plan = run.plan, json.loads(json.dumps(plan))
    same_encoder = plan["encoder"] == before.get("encoder")
    differences = [
        f"{key} {value}"
        for key, value in json.loads(json.dumps(asdict(run.settings))).items()
        # An encoder is known by its weights, so its folder may move.
        if plan["settings"][key] != value and not (key == "encoder" and same_encoder)
    ]
    others = {
        "classes": "other phones",
        "fingerprint": "other recordings",
        "roles": "another split (run.json has it; name it with --validation and --test)",
    }
    differences += [words for key, words in others.items() if plan[key] != before[key]]
    if differences:
        raise ncd.NcdError(
            f"{run.folder} was begun with {', '.join(differences)}. "
            "Repeat that command to resume it, or name a new folder."
        )
    moved = {key: plan[key] for key in ("corpus", "settings") if plan[key] != before[key]}
    if moved:
        (run.folder / "run.json").write_text(
            json.dumps(before | moved, ensure_ascii=False), "utf-8"
        )
        run.forget("plan", "settings")


class _Tested(NamedTuple):
    """A speaker's frames, aligned × predicted, and the summed log posterior of the right phones."""

    counts: np.ndarray
    log_posterior: float


def _confusions(run: Run, recordings: Sequence[Recording]) -> _Tested:
    counts = np.zeros((len(run.language.classes),) * 2, int)
    acts = record_frames(run, run.front_end.utterances(recordings), lowest=SILENCE)
    posteriors, speech = run.network.log_posteriors(acts), np.flatnonzero(acts.codes > SILENCE)
    np.add.at(counts, (acts.codes, posteriors.argmax(axis=1)), 1)
    return _Tested(counts, float(posteriors[speech, acts.codes[speech]].sum()))


def _accuracies(key: str, sets: dict[str, list[str]], tested: dict[str, _Tested]) -> pd.DataFrame:
    rows = []
    for name, speakers in sets.items():
        total = np.sum([tested[speaker].counts for speaker in speakers], axis=0)
        speech = total[1:].sum() or np.nan
        rows.append(
            {
                key: name,
                "speakers": len(speakers),
                "speech_frames": total[1:].sum(),
                "accuracy": total.diagonal()[1:].sum() / speech,
                "log_posterior": sum(tested[each].log_posterior for each in speakers) / speech,
                "accuracy_with_silence": total.trace() / (total.sum() or np.nan),
            }
        )
    return pd.DataFrame(rows)
