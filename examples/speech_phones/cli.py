"""The command line. Each command imports its own step, so that `--help` is quick."""

import logging
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ncd

from .settings import CNN, DEFAULT_ENCODER, Settings

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer(
    help="From audio to detectors of phonetic traits, and to the traits that a speaker has lost.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

CORPUS = "A folder with a sub-folder per speaker, a Kaldi data folder, LibriSpeech, or a manifest."
RATINGS = "A table with `speaker` and columns of ratings from 0 to 10."
Corpus = Annotated[Path, Argument(help=CORPUS)]
RunFolder = Annotated[Path, Option("--run", help="The folder of the trained network.")]
LanguageName = Annotated[str, Option(help="french, english, or a folder of the same form.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace this command's earlier output.")]
Speakers = Annotated[
    list[str] | None, Option(help="A speaker or a glob; repeatable. Default: a tenth to a fifth.")
]
Columns = Annotated[
    list[str] | None, Option("--rating", help="A column to use; repeatable. Default: all ratings.")
]
Subset = Annotated[
    list[str] | None, Option(help="Also report these speakers alone, as in 'age>=18'; repeatable.")
]
ENCODER = (
    "wav2vec2, its kin or Whisper, from Hugging Face or a folder; or cnn, the papers' network."
)
States = Annotated[
    Path | None,
    Option(help="Keep the encoder's output in this folder, for other commands and runs."),
]
Seed = Annotated[int, Option(min=0, max=2**31)]


def show(title: str, table: "pd.DataFrame", notes: Sequence[str] = ()) -> None:
    """Print a table of results, and notes on it."""
    text = table.to_string(index=False, max_colwidth=40, na_rep="", float_format="{:.3f}".format)
    print(f"\n{title}", text, *map(textwrap.fill, notes), "", sep="\n", flush=True)


@app.command()
def align(
    corpus: Corpus,
    language: LanguageName = "french",
    out: Annotated[
        Path | None, Option(help="Write here, with a manifest, and not beside the audio.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make TextGrids from audio and transcripts."""
    from .align import align
    from .language import Language

    if failures := align(corpus, Language.load(language), out, overwrite):
        raise ncd.NcdError("\n  ".join([f"{len(failures)} recording(s) not aligned:", *failures]))


@app.command()
def train(
    corpus: Corpus,
    run: RunFolder,
    language: LanguageName = "french",
    validation: Speakers = None,
    test: Speakers = None,
    encoder: Annotated[str, Option(help=ENCODER)] = DEFAULT_ENCODER,
    layer: Annotated[
        list[int] | None, Option(min=1, help="A layer of the encoder, from 1; repeatable.")
    ] = None,
    minutes: Annotated[
        float | None, Option(min=1, help="The most training speech to encode. Default: 60.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Batches of 256 frames. Default: 1200, or 4000 for cnn.")
    ] = None,
    seed: Seed = 0,
    l2: Annotated[
        float | None,
        Option(min=0, help="The penalty on kernels. Default: 0.003, or 0.001 for cnn."),
    ] = None,
    width: Annotated[int, Option(min=8, help="Neurons per dense layer.")] = Settings.width,
    augment: Annotated[
        bool | None,
        Option(help="For cnn: vary voice, speed, room, noise and channel. Default: on."),
    ] = None,
    states: States = None,
) -> None:
    """Train the phone network on healthy speech. Repeat the command to resume."""
    from .language import Language
    from .run import Run
    from .train import train

    settings = Settings.of(
        encoder,
        layers=tuple(layer or ()),
        minutes=minutes,
        steps=steps,
        seed=seed,
        l2=l2,
        width=width,
        augment=augment,
    )
    own = Run(run, states or run / "states")
    table = train(corpus, own, Language.load(language), settings, validation or (), test or ())
    show(f"Frame accuracy (more in {run / 'train'})", table)


@app.command()
def dissect(
    run: RunFolder,
    threshold: Annotated[float, Option(min=0, max=1, help="The least score of a detector.")] = 0.25,
    states: States = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the neurons that detect phonetic traits, and the range of healthy speakers."""
    from .dissect import dissect
    from .run import Run

    print(dissect(Run(run, states or run / "states"), threshold, overwrite))
    print(f"Tables and figures are in {run / 'dissect'}")


@app.command()
def compare(
    corpus: Corpus,
    run: RunFolder,
    ratings: Annotated[Path | None, Option(help=RATINGS)] = None,
    rating: Columns = None,
    subset: Subset = None,
    speakers: Annotated[list[str] | None, Option(help="A speaker or a glob; repeatable.")] = None,
    best_rated: Annotated[
        bool, Option("--best-rated", help="Also take the best-rated speakers as the reference.")
    ] = False,
    out: Annotated[Path | None, Option(help="Default: RUN/compare.")] = None,
    states: States = None,
    overwrite: Overwrite = False,
) -> None:
    """Give Dice and ANPS per speaker, and their correlation with ratings."""
    from .compare import compare
    from .run import Run

    out = out or run / "compare"
    table, notes = compare(
        Run(run, states),
        corpus,
        out,
        ratings_file=ratings,
        columns=rating or (),
        subsets=subset or (),
        patterns=speakers or (),
        best_rated=best_rated,
        overwrite=overwrite,
    )
    show(f"Comparison with the reference (more in {out})", table, notes)


@app.command()
def simulate(
    run: RunFolder,
    validation: Annotated[
        bool, Option("--validation", help="Use the validation speakers, not the test speakers.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Test Dice and ANPS on simulated disorders and microphones."""
    from .run import Run
    from .simulate import simulate

    role = "validation" if validation else "test"
    table = simulate(Run(run), role, overwrite=overwrite)
    show(f"Simulated disorders (more in {run / f'simulate_{role}'})", table)


@app.command()
def regress(
    corpus: Corpus,
    run: RunFolder,
    ratings: Annotated[Path, Option(help=RATINGS)],
    rating: Columns = None,
    subset: Subset = None,
    seed: Seed = 0,
    states: States = None,
    overwrite: Overwrite = False,
) -> None:
    """Train and test a scorer for each rating."""
    from .regress import regress
    from .run import Run

    table = regress(
        Run(run, states),
        corpus,
        ratings,
        columns=rating or (),
        subsets=subset or (),
        seed=seed,
        overwrite=overwrite,
    )
    show(f"Test speakers of five folds (more in {run / 'regress'})", table)


@app.command()
def assess(
    folder: Corpus,
    run: RunFolder,
    out: Annotated[Path, Option(help="The folder to write.")],
    visits: Annotated[
        list[str] | None, Option(help="BEFORE,AFTER: two sub-folders side by side; repeatable.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a page per new speaker: Dice, weakened traits, and scores if `regress` was run."""
    from .assess import assess
    from .corpus import clean_name
    from .run import Run

    pairs = []
    for pair in visits or ():
        before, _, after = map(clean_name, pair.partition(","))
        if not after or before == after:
            raise ncd.NcdError(f"--visits takes two names, as in ann_may,ann_june, not {pair!r}.")
        pairs.append((before, after))
    show(f"Speakers (open {out / 'index.html'})", assess(Run(run), folder, out, pairs, overwrite))


@app.command()
def reproduce(
    corpus: Annotated[Path | None, Argument(help=f"{CORPUS} Default: synthetic French.")] = None,
    out: Annotated[Path, Option(help="The folder to write.")] = Path("reproduction"),
    language: LanguageName = "french",
    validation: Speakers = None,
    test: Speakers = None,
    rated: Annotated[Path | None, Option(help="A second corpus, of rated speakers.")] = None,
    ratings: Annotated[Path | None, Option(help=RATINGS)] = None,
    rating: Columns = None,
    subset: Subset = None,
    encoder: Annotated[
        str | None, Option(help=f"{ENCODER} Default: {DEFAULT_ENCODER}, or cnn without a corpus.")
    ] = None,
    simulate: Annotated[bool, Option(help="Also run the simulated disorders.")] = True,
    states: States = None,
    steps: Annotated[int | None, Option(min=1, help="Batches of frames to train on.")] = None,
    seed: Seed = 0,
    tiny: Annotated[bool, Option("--tiny", help="The synthetic run at its smallest.")] = False,
) -> None:
    """Run every step. Repeat the command to resume."""
    from dataclasses import replace

    from .language import Language
    from .reproduce import Study, reproduce, synthetic_study

    if corpus is None:
        if validation or test or rated or ratings or rating or subset or language != "french":
            raise ncd.NcdError("Name a corpus. The synthetic run has its own speakers and ratings.")
        study = synthetic_study(out, tiny, encoder or CNN, seed)
    elif tiny:
        raise ncd.NcdError("--tiny is for the synthetic run. With a corpus, lower --steps.")
    else:
        study = Study(
            corpus,
            Language.load(language),
            Settings.of(encoder or DEFAULT_ENCODER, seed=seed),
            validation or (),
            test or (),
            rated,
            ratings,
            rating or (),
            subset or (),
        )
    study = replace(
        study,
        settings=replace(study.settings, steps=steps or study.settings.steps),
        strengths=study.strengths if simulate else (),
        states=states,
    )
    label = "" if corpus else " (synthetic speech)"
    reproduce(study, out, lambda title, *results: show(title + label, *results))
    print(f"Tables and figures are in {out}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error that the user can mend is printed without a traceback."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    # As on Ctrl-C, so that a cluster's time limit leaves no speaker's states in a temporary folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(arguments, prog_name="python -m examples.speech_phones")
    except (ncd.NcdError, OSError) as error:
        sys.exit(f"Error: {error}")
