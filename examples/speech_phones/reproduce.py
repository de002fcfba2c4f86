"""`reproduce`: every step, on a corpus or on synthetic French."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

import ncd

from . import synthetic
from .assess import assess
from .compare import compare
from .corpus import aligned, by_speaker, read_corpus
from .dissect import dissect
from .language import Language
from .outputs import new_folder
from .ratings import read_ratings
from .regress import Search, regress
from .run import Run
from .scorer import DESIGNS
from .settings import Settings
from .shallow import Design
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
    subset: str | None = None
    new_speakers: Path | None = None
    search: Search = field(default_factory=Search)
    strengths: Sequence[float] = STRENGTHS
    best_rated: bool = True


def synthetic_study(out: Path, tiny: bool, seed: int = 0) -> Study:
    """Synthesise three corpora under `out`, and size the steps for them."""
    log.info("No corpus was given: all that follows is on SYNTHETIC speech, from espeak-ng")
    language, root = Language.load("french"), out / "synthetic"
    sizes = {"plain": (6, 5), "rated": (10, 3), "new": (2, 3)}
    if not tiny:
        sizes = {"plain": (30, 10), "rated": (20, 5), "new": (3, 6)}
    if not (root / "rated" / "ratings.csv").exists():
        with new_folder(root, overwrite=False) as folder:
            for kind, (speakers, sentences) in sizes.items():
                synthetic.write_corpus(folder / kind, language, speakers, sentences)
    study = Study(
        root / "plain",
        language,
        Settings(steps=1000, seed=seed, width=512),
        rated=root / "rated",
        ratings=root / "rated" / "ratings.csv",
        new_speakers=root / "new",
        search=Search([each for each in DESIGNS if each.hidden == 64], stops=(25, 50)),
    )
    if not tiny:
        return study
    return replace(
        study,
        settings=Settings(300, seed, batch=64, learning_rate=3e-3, width=128, augment=False),
        search=Search([Design("average", "second", 64), Design("attentive", "speaker", 64)], [20]),
        strengths=[1.0],
        best_rated=False,
    )


def reproduce(study: Study, out: Path, show: Callable[[str, pd.DataFrame], None]) -> None:
    """Run the steps into `out/run`. A step that has finished is not run again."""
    run = Run(out / "run")
    if (study.rated is None) != (study.ratings is None):
        raise ncd.NcdError("--rated and --ratings go together.")
    if study.rated and study.ratings:
        # Their faults should show now, not after the training.
        speakers = by_speaker(aligned(read_corpus(study.rated, study.language)))
        read_ratings(study.ratings, list(speakers), study.columns).groups(study.subset)
    accuracy = train(
        study.corpus, run.folder, study.language, study.settings, study.validation, study.test
    )
    show("Frame accuracy", accuracy)

    def step(title: str, folder: Path, work: Callable[[], pd.DataFrame]) -> None:
        if folder.exists():
            log.info("%s exists, and is kept as it is. Delete it to run that step again.", folder)
        else:
            show(title, work())

    step("Detectors", run.folder / "dissect", lambda: dissect(run).summary())
    if can_simulate(run):
        step(
            "Simulated disorders",
            run.folder / "simulate_test",
            lambda: simulate(run, "test", study.strengths),
        )
    compared = run.folder / "compare"
    if not (study.rated and study.ratings):
        held_out = run.speakers("validation") + run.speakers("test")
        step(
            "Held-out speakers",
            compared,
            lambda: compare(run, study.corpus, compared, patterns=held_out),
        )
        return
    rated, ratings, columns, subset = study.rated, study.ratings, study.columns, study.subset
    step(
        "Table 1",
        compared,
        lambda: compare(
            run,
            rated,
            compared,
            ratings_file=ratings,
            columns=columns,
            subset=subset,
            best_rated=study.best_rated,
        ),
    )
    step(
        "Scores of test speakers",
        run.folder / "regress",
        lambda: regress(run, rated, ratings, columns=columns, subset=subset, search=study.search),
    )
    if new_speakers := study.new_speakers:
        step("New speakers", out / "assess", lambda: assess(run, new_speakers, out / "assess"))
