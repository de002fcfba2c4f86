"""`reproduce`: every step, on a corpus or on synthetic French."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ncd

from . import synthetic
from .assess import assess
from .compare import compare
from .corpus import aligned, by_speaker, read_corpus
from .dissect import dissect
from .language import Language
from .outputs import new_folder
from .ratings import read_ratings
from .regress import regress
from .run import Run
from .settings import Settings
from .shallow import WIDTHS
from .simulate import STRENGTHS, can_simulate, simulate
from .train import train

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """The inputs and the size of a reproduction. Only `corpus` trains the phone network."""

    corpus: Path
    language: Language
    settings: Settings
    validation: Sequence[str] = ()
    test: Sequence[str] = ()
    rated: Path | None = None
    ratings: Path | None = None
    columns: Sequence[str] = ()
    subsets: Sequence[str] = ()
    new_speakers: Path | None = None
    widths: Sequence[int] = WIDTHS
    strengths: Sequence[float] = STRENGTHS  # none: no simulated disorders
    states: Path | None = None


def synthetic_study(out: Path, tiny: bool, encoder: str, seed: int = 0) -> Study:
    """Synthesise three corpora under `out`, and size the steps for them."""
    log.info("No corpus was given: all that follows is on SYNTHETIC speech, from espeak-ng")
    language, root = Language.load("french"), out / "synthetic"
    sizes = {"plain": (10, 4), "rated": (10, 3), "new": (2, 3)}
    if not tiny:
        sizes = {"plain": (30, 10), "rated": (20, 5), "new": (3, 6)}
    if not (root / "rated" / "ratings.csv").exists():
        with new_folder(root, overwrite=False) as folder:
            for kind, (speakers, sentences) in sizes.items():
                synthetic.write_corpus(folder / kind, language, speakers, sentences)
    study = Study(
        root / "plain",
        language,
        Settings.of(encoder, steps=1000, seed=seed, width=512),
        rated=root / "rated",
        ratings=root / "rated" / "ratings.csv",
        new_speakers=root / "new",
        widths=[64],
    )
    if not tiny:
        return study
    small = replace(
        study.settings, steps=300, batch=64, learning_rate=3e-3, l2=1e-3, width=128, augment=False
    )
    return replace(study, settings=small, widths=[16], strengths=[1.0])


def reproduce(study: Study, out: Path, show: Callable[..., None]) -> None:
    """Run the steps into `out/run`. A step that has finished is not run again."""
    run = Run(out / "run", study.states or out / "run" / "states")
    if (study.rated is None) != (study.ratings is None):
        raise ncd.NcdError("--rated and --ratings go together.")
    if study.rated and study.ratings:
        # Their faults should show now, not after the training.
        speakers = by_speaker(aligned(read_corpus(study.rated, study.language)))
        read_ratings(study.ratings, list(speakers), study.columns).groups(study.subsets)
    accuracy = train(
        study.corpus, run, study.language, study.settings, study.validation, study.test
    )
    show("Frame accuracy", accuracy)

    def due(folder: Path) -> bool:
        if folder.exists():
            log.info("%s exists, and is kept as it is. Delete it to run that step again.", folder)
        return not folder.exists()

    if due(run.folder / "dissect"):
        show("Detectors", dissect(run).summary())
    if study.strengths and can_simulate(run) and due(run.folder / "simulate_test"):
        show("Simulated disorders", simulate(Run(run.folder), "test", study.strengths))
    compared = run.folder / "compare"
    if not (study.rated and study.ratings):
        if due(compared):
            held_out = run.speakers("validation") + run.speakers("test")
            show("Held-out speakers", *compare(run, study.corpus, compared, patterns=held_out))
        return
    chosen: dict[str, Any] = {"columns": study.columns, "subsets": study.subsets}
    with Run(run.folder, study.states).keeping_states() as run:
        if due(compared):
            show(
                "Table 1",
                *compare(run, study.rated, compared, ratings_file=study.ratings, **chosen),
            )
        if due(run.folder / "regress"):
            scores = regress(run, study.rated, study.ratings, widths=study.widths, **chosen)
            show("Scores of test speakers", scores)
        if study.new_speakers and due(out / "assess"):
            show("New speakers", assess(run, study.new_speakers, out / "assess"))
