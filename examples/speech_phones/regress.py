"""`regress`: the 2024 paper's scores from audio alone, one model per rating."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import ncd

from . import figures
from .blocks import DETECTORS, OTHER_NEURONS, STATES, Blocks, TooLittleSpeechError, speaker_blocks
from .corpus import by_speaker, read_corpus
from .evaluation import CrossValidation, agreement, table2
from .outputs import new_folder, safe_name
from .ratings import HIGHEST, Ratings, read_ratings
from .run import Run
from .scorer import Inputs, Scorer, fit_scorer
from .scoring import Scale, Scorers, explain
from .shallow import WIDTHS

FEWEST_PEOPLE = 10
RANDOM_DRAWS = 3
OURS, PAPER = "ridge regression", "the paper's network"

log = logging.getLogger(__name__)


def regress(
    run: Run,
    corpus: Path,
    ratings_file: Path,
    *,
    columns: Sequence[str] = (),
    subsets: Sequence[str] = (),
    seed: int = 0,
    widths: Sequence[int] = WIDTHS,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Test a scorer per rating in five folds by person, then fit one to all speakers."""
    if run.dissection.detectors.empty:
        raise ncd.NcdError(
            f"{run.folder} has no detectors to score with. "
            "Train for longer, or dissect with a lower --threshold."
        )
    speakers = run.unheard(by_speaker(read_corpus(corpus, None)))
    ratings = read_ratings(ratings_file, list(speakers), columns)
    groups = ratings.groups(subsets)
    _require_enough(ratings, list(speakers))
    with new_folder(run.folder / "regress", overwrite) as out:
        log.info("Embedding %d speakers", len(ratings.scores))
        blocks = {}
        for name in ratings.scores.index:
            try:
                blocks[name] = speaker_blocks(run, list(run.front_end.utterances(speakers[name])))
            except TooLittleSpeechError as error:
                log.warning("%s is left out: %s", name, error)
        _require_enough(ratings, list(blocks))
        clarity = pd.Series({name: each.clarity for name, each in blocks.items()})
        scorers, scales, summaries = {}, {}, {}
        for column in map(str, ratings.scores):
            log.info("Fitting %r", column)
            rating = ratings.scores[column][list(blocks)].dropna()
            tested = CrossValidation(rating, ratings.persons[rating.index], seed)
            (folder := out / safe_name(column)).mkdir()
            scorers[column], predictions = _fit_rating(run, blocks, tested, widths, folder)
            scales[column] = Scale.of(rating, clarity, tested.persons)
            summaries[column] = agreement(predictions, rating, tested.persons, groups)
            if not summaries[column]["r_low"].iloc[0] > 0:
                log.warning("The speech does not predict %r beyond chance", column)
        summary = pd.concat(summaries, names=["rating"]).droplevel(-1).reset_index()
        ncd.tables.write_csv(summary, out / "summary.csv")
        narrow_share = float(np.mean([each.narrowband for each in blocks.values()]))
        Scorers(scorers, scales, narrow_share).save(out, run.dissection)
    return summary


def _require_enough(ratings: Ratings, speakers: list[str]) -> None:
    for column, values in ratings.scores[ratings.scores.index.isin(speakers)].items():
        people = ratings.persons[values.dropna().index].nunique()
        if people < FEWEST_PEOPLE:
            raise ncd.NcdError(
                f"{column!r} has {people} rated people with enough speech; "
                f"the folds need {FEWEST_PEOPLE}."
            )
        if values.nunique() == 1:
            raise ncd.NcdError(f"{column!r} is the same for all. Name the others with --rating.")


def _fit_rating(
    run: Run,
    blocks: Mapping[str, Blocks],
    tested: CrossValidation,
    widths: Sequence[int],
    folder: Path,
) -> tuple[Scorer, pd.DataFrame]:
    """The final scorer, and each method's scores of the speakers as test speakers."""
    rating = tested.rating
    own = {name: blocks[name] for name in rating.index}
    means = {
        kind: np.array([each.inputs[kind].mean(axis=0, dtype=float) for each in own.values()])
        for kind in own[rating.index[0]].inputs
    }
    seconds = tested.papers_network(
        {name: each.inputs[DETECTORS] for name, each in own.items()}, widths
    )
    papers = seconds[seconds["chosen"]].pivot_table("score", "speaker", "set")
    # Beside an encoder's states, the other neurons add nothing.
    used = {k: rows for k, rows in means.items() if k != OTHER_NEURONS or STATES not in means}
    details = _write_details(run, own, tested.scorers(used), rating, folder)
    predictions = pd.DataFrame(
        {OURS: details["score"], PAPER: papers["test"], **_baselines(own, means, tested)}
    )
    ncd.tables.write_csv(table2(seconds), folder / "table2.csv")
    speakers = predictions.join(details[["low", "high"]]).assign(rated=rating, fold=tested.folds)
    ncd.tables.write_csv(speakers.rename_axis("speaker"), folder / "speakers.csv")
    panels = {f"Validation: {PAPER}": papers["validation"]}
    figures.save(figures.predicted_against_rated(rating, panels), folder / "fig4.png")
    panels = {f"Test: {name}": predictions[name] for name in (PAPER, OURS)}
    figures.save(figures.predicted_against_rated(rating, panels), folder / "fig5.png")
    return fit_scorer(used, rating, tested.persons, tested.seed), predictions


def _baselines(
    blocks: Mapping[str, Blocks], means: Inputs, tested: CrossValidation
) -> dict[str, pd.Series]:
    """What the same regression gets from fewer inputs."""
    inputs = {f"{kind} alone": rows for kind, rows in means.items()}
    neurons = np.hstack([means[kind] for kind in (DETECTORS, OTHER_NEURONS) if kind in means])
    rng = np.random.default_rng(tested.seed)
    for draw in range(1, RANDOM_DRAWS + 1):
        drawn = rng.permutation(neurons.shape[1])[: means[DETECTORS].shape[1]]
        inputs[f"as many random neurons, draw {draw}"] = neurons[:, drawn]
    inputs["speaking time alone"] = np.array([[each.speaking_time] for each in blocks.values()])
    baselines = {name: tested.predictions({name: rows}) for name, rows in inputs.items()}
    return baselines | {"always the mean": tested.rating * 0 + tested.rating.mean()}


def _write_details(
    run: Run,
    blocks: Mapping[str, Blocks],
    scorers: Mapping[str, Scorer],
    rating: pd.Series,
    folder: Path,
) -> pd.DataFrame:
    """Write test speakers' seconds, utterances and Shapley values. Returns their scores."""
    scores = {
        name: explain(scorers[name], each.inputs, run.dissection) for name, each in blocks.items()
    }
    raw = pd.concat(
        each.places.assign(score=scorers[name].raw(each.inputs)) for name, each in blocks.items()
    )
    utterances = raw.groupby(["speaker", "recording"])[["score"]].mean()
    ncd.tables.write_csv(raw.assign(score=raw["score"].clip(0, HIGHEST)), folder / "seconds.csv")
    ncd.tables.write_csv(utterances.clip(0, HIGHEST), folder / "utterances.csv")
    shapley = pd.DataFrame({name: {"base": s.base, **s.parts} for name, s in scores.items()})
    ncd.tables.write_csv(shapley.T.rename_axis("speaker"), folder / "shapley.csv")
    ranked = rating.sort_values(ascending=False)
    middle = (ranked - (ranked.max() + ranked.min()) / 2).abs().idxmin()
    shown = {name: scores[name].seconds for name in (ranked.index[0], middle, ranked.index[-1])}
    figure = figures.scores_over_time(
        shown, {name: ranked[name] for name in shown}, "listeners' rating"
    )
    figures.save(figure, folder / "fig5_seconds.png")
    rows = [(each.value, *each.interval) for each in scores.values()]
    return pd.DataFrame(rows, list(scores), ["score", "low", "high"])
