"""`regress`: the 2024 paper's scores from detector embeddings, one model per rating."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import ncd

from . import figures
from .blocks import Blocks, TooLittleSpeechError, speaker_blocks
from .corpus import by_speaker, read_corpus
from .evaluation import CrossValidation, agreement, line_predictions
from .outputs import new_folder, safe_name
from .ratings import Ratings, read_ratings
from .run import Run
from .scorer import DESIGNS, STOPS, Candidate, Scorer, best, fit_candidate
from .scoring import explain, save_scorers
from .shallow import Design

FEWEST_PEOPLE = 10
RANDOM_DRAWS = 3
SHAPLEY_ORDERS = 2
OURS, PAPER = "chosen and calibrated", "the paper's network"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    """The designs and training lengths that the inner folds choose from."""

    designs: Sequence[Design] = DESIGNS
    stops: Sequence[int] = STOPS
    seed: int = 0

    @property
    def papers(self) -> list[Design]:
        """The designs that the paper has."""
        return [each for each in self.designs if (each.pooling, each.loss) == ("average", "second")]


def regress(
    run: Run,
    corpus: Path,
    ratings_file: Path,
    *,
    columns: Sequence[str] = (),
    subset: str | None = None,
    search: Search | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Test a scorer per rating in five folds by speaker, then fit one to all speakers."""
    if run.dissection.detectors.empty:
        raise ncd.NcdError(
            f"{run.folder} has no detectors to score with. "
            "Train for longer, or dissect with a lower --threshold."
        )
    speakers = run.unheard(by_speaker(read_corpus(corpus, None)))
    ratings = read_ratings(ratings_file, list(speakers), columns)
    groups = ratings.groups(subset)
    _require_enough(ratings, list(speakers))
    with new_folder(run.folder / "regress", overwrite) as out:
        log.info("Embedding %d speakers", len(ratings.scores))
        blocks = {}
        for name in ratings.scores.index:
            try:
                blocks[name] = speaker_blocks(run, speakers[name])
            except TooLittleSpeechError as error:
                log.warning("%s is left out: %s", name, error)
        _require_enough(ratings, list(blocks))
        scorers, summaries = {}, {}
        for column in map(str, ratings.scores):
            log.info("Fitting %r", column)
            rating = ratings.scores[column][list(blocks)].dropna()
            (folder := out / safe_name(column)).mkdir()
            scorers[column], predictions = _fit_rating(
                run, blocks, rating, ratings.persons[rating.index], search or Search(), folder
            )
            if scorers[column].slope == 0:
                log.warning("The speech does not predict %r: all will get its mean", column)
            summaries[column] = agreement(predictions, rating, groups)
        summary = pd.concat(summaries, names=["rating"]).droplevel(-1).reset_index()
        ncd.tables.write_csv(summary, out / "summary.csv")
        narrow_share = float(np.mean([each.narrowband for each in blocks.values()]))
        save_scorers(scorers, run.dissection, narrow_share, out)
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
    rating: pd.Series,
    persons: pd.Series,
    search: Search,
    folder: Path,
) -> tuple[Scorer, pd.DataFrame]:
    """The final scorer, and each method's scores of the speakers as test speakers."""
    inputs = {name: torch.from_numpy(blocks[name].detectors) for name in rating.index}
    tested = CrossValidation.run(inputs, rating, persons, search.designs, search.stops, search.seed)
    predictions = pd.DataFrame(
        {
            OURS: tested.predictions(),
            "chosen, before calibration": tested.predictions(calibrated=False),
            PAPER: tested.predictions(search.papers, calibrated=False),
            **_baselines(run, blocks, tested, persons, search),
        }
    )
    final = [
        fit_candidate(inputs, rating, persons, design, search.stops, search.seed)
        for design in search.designs
    ]
    ncd.tables.write_csv(tested.table2(), folder / "table2.csv")
    chosen = {f"fold {k}": best(fold).scorer for k, fold in enumerate(tested.candidates)}
    chosen["all speakers"] = best(final).scorer
    choices = [
        {"fitted_for": name, **vars(each.design), "steps": each.steps, "slope": each.slope}
        for name, each in chosen.items()
    ]
    ncd.tables.write_csv(pd.DataFrame(choices), folder / "choices.csv")
    speakers = predictions.assign(rated=rating, fold=tested.folds).rename_axis("speaker")
    ncd.tables.write_csv(speakers, folder / "speakers.csv")
    _write_details(run, blocks, tested, folder)
    _draw_validation(final, rating, search, folder / "fig4.png")
    panels = {f"Test: {name}": predictions[name] for name in (PAPER, OURS)}
    figures.save(figures.predicted_against_rated(rating, panels), folder / "fig5.png")
    return chosen["all speakers"], predictions


def _baselines(
    run: Run,
    blocks: Mapping[str, Blocks],
    tested: CrossValidation,
    persons: pd.Series,
    search: Search,
) -> dict[str, pd.Series]:
    """What other inputs give. All sets of neurons get the same average-pooling designs."""
    rating, found = tested.rating, run.dissection
    averaging = [each for each in search.designs if each.pooling == "average"]
    designs = [each for each in averaging if each.hidden == averaging[0].hidden]

    def from_neurons(neurons: np.ndarray) -> pd.Series:
        # On the reference's scale, as the detectors are.
        scale = found.profile["high"].values[neurons].astype(np.float32)
        inputs = {
            name: torch.from_numpy(blocks[name].all_neurons[:, None, neurons] / scale)
            for name in rating.index
        }
        fitted = CrossValidation.run(inputs, rating, persons, designs, search.stops, search.seed)
        return fitted.predictions()

    living = np.flatnonzero(~found.profile["dead"].values)
    layer = found.profile["layer"].values
    counts = found.detectors.groupby("layer", observed=True)["unit"].nunique()
    rng = np.random.default_rng(search.seed)
    baselines = {"detectors, average pooling": tested.predictions(designs)}
    for draw in range(1, RANDOM_DRAWS + 1):
        drawn = [rng.permutation(living[layer[living] == name])[:n] for name, n in counts.items()]
        baselines[f"as many random neurons, draw {draw}"] = from_neurons(np.concatenate(drawn))
    time = pd.Series({name: each.speaking_time for name, each in blocks.items()})
    return baselines | {
        "all neurons": from_neurons(living),
        "speaking time alone": line_predictions(time, rating, tested.folds),
        "the mean rating": line_predictions(0 * time, rating, tested.folds),
    }


def _write_details(
    run: Run, blocks: Mapping[str, Blocks], tested: CrossValidation, folder: Path
) -> None:
    """Scores per second and utterance, and Shapley values, of the speakers as test speakers."""
    scores, seconds, recordings = {}, [], []
    for name, scorer in tested.scorers().items():
        scores[name] = explain(
            scorer, tested.blocks[name], run.dissection.detectors, SHAPLEY_ORDERS
        )
        seconds.append(blocks[name].places.assign(score=scores[name].seconds))
        raw = blocks[name].places.assign(score=scorer.raw(tested.blocks[name]))
        recordings.append(
            scorer.calibrated(raw.groupby(["speaker", "recording"])[["score"]].mean())
        )
    ncd.tables.write_csv(pd.concat(seconds), folder / "seconds.csv")
    ncd.tables.write_csv(pd.concat(recordings), folder / "utterances.csv")
    shapley = pd.DataFrame({name: {"base": s.base, **s.traits} for name, s in scores.items()})
    ncd.tables.write_csv(shapley.T.rename_axis("speaker"), folder / "shapley.csv")
    ranked = tested.rating.sort_values(ascending=False)
    middle = (ranked - (ranked.max() + ranked.min()) / 2).abs().idxmin()
    shown = {name: scores[name].seconds for name in (ranked.index[0], middle, ranked.index[-1])}
    figure = figures.scores_over_time(
        shown, {name: ranked[name] for name in shown}, "listeners' rating"
    )
    figures.save(figure, folder / "fig5_seconds.png")


def _draw_validation(final: list[Candidate], rating: pd.Series, search: Search, path: Path) -> None:
    def means(candidate: Candidate) -> pd.Series:
        return pd.Series({name: scores.mean() for name, scores in candidate.held_out.items()})

    papers, ours = (
        best([each for each in final if each.scorer.design in search.papers]),
        best(final),
    )
    panels = {
        f"Validation: {PAPER}": means(papers),
        f"Validation: {OURS}": ours.scorer.calibrated(means(ours)),
    }
    figures.save(figures.predicted_against_rated(rating, panels), path)
