"""`compare`: Dice and ANPS per speaker, and Table 1 of the 2022 paper."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import xarray as xr

import ncd

from . import figures, healthy, traits
from .corpus import Recording, aligned, by_speaker, read_corpus
from .dissect import dissect_segments
from .outputs import new_folder, safe_name
from .ratings import Ratings, deal_folds, read_ratings
from .run import Run
from .split import matching, reference_segments

FOLDS = 5
BEST_SHARE = 0.2
# The last two are no measures of speech. If ratings follow them, they may drive the others.
TABLE_1 = ("accuracy", "log_posterior", "dice", "anps_global", "seconds", "above_background_db")
MEASURES = (*TABLE_1, "concept_dice", "anps")
TRAINING, BEST_RATED = "training corpus", "best rated"

log = logging.getLogger(__name__)


def compare(
    run: Run,
    corpus: Path,
    out: Path,
    *,
    ratings_file: Path | None = None,
    columns: Sequence[str] = (),
    subsets: Sequence[str] = (),
    patterns: Sequence[str] = (),
    best_rated: bool = False,
    overwrite: bool = False,
) -> tuple[pd.DataFrame, list[str]]:
    """Compare each speaker with the reference.

    Returns Table 1, or without ratings the speakers, and what a reader should know beside it.
    """
    found, ranges = run.dissection, healthy.HealthyRange.of(run)
    speakers = run.unheard(_speakers(read_corpus(corpus, run.language), patterns))
    if ratings_file is None and (columns or subsets or best_rated):
        raise ncd.NcdError("--rating, --subset and --best-rated need --ratings.")
    ratings = read_ratings(ratings_file, list(speakers), columns) if ratings_file else None
    groups = ratings.groups(subsets) if ratings else {}
    keeping = run.keeping_states() if best_rated else nullcontext(run)
    with new_folder(out, overwrite) as folder, keeping as run:
        own_reference = _best_rated(run, speakers, ratings) if ratings and best_rated else {}
        results: dict[str, list[xr.Dataset]] = {TRAINING: [], BEST_RATED: []}
        for name, recordings in speakers.items():
            references = [found, own_reference[name]] if name in own_reference else [found]
            utterances = list(run.front_end.utterances(recordings))
            each = traits.compare_speaker(run, name, utterances, references)
            for kept, comparison in zip(results.values(), each, strict=False):
                kept.append(comparison)
        comparisons = {key: traits.joined(each) for key, each in results.items() if each}
        main = comparisons[TRAINING]
        table, judged = traits.speaker_table(main), ranges.judge(main, found)
        ncd.tables.write_csv(table, folder / "speakers.csv")
        ncd.tables.write_csv(traits.anps_table(main).dropna(axis=1, how="all"), folder / "anps.csv")
        ncd.tables.write_csv(judged, folder / "verdicts.csv")
        if BEST_RATED in comparisons:
            best = traits.speaker_table(comparisons[BEST_RATED])
            ncd.tables.write_csv(best, folder / "speakers_best_rated.csv")
        _draw(healthy.with_bands(main, judged), judged, ratings, folder)
        notes = [healthy.in_words(judged, measure) for measure in traits.headline(main)]
        table = table.reset_index()
        if ratings:
            correlations = _correlations(comparisons, ratings, groups)
            ncd.tables.write_csv(correlations, folder / "correlations.csv")
            table = _table1(correlations)
            ncd.tables.write_csv(table, folder / "table1.csv")
            notes += _about_ratings(correlations, ratings)
        (folder / "notes.txt").write_text("\n".join(notes) + "\n", "utf-8")
    return table, notes


def _draw(
    comparison: xr.Dataset, judged: pd.DataFrame, ratings: Ratings | None, folder: Path
) -> None:
    if ratings is None:
        figures.save(figures.trait_heat_map(comparison), folder / "anps.png")
        figures.save(figures.dice_beside_range(comparison, judged), folder / "range.png")
        return
    for column in ratings.scores:
        rating = ratings.scores[column].dropna()
        drawn = {
            "anps": figures.trait_heat_map(comparison, rating),
            "range": figures.dice_beside_range(comparison, judged, rating),
            "dice": figures.dice_against_rating(comparison, rating, ratings.persons),
        }
        for kind, figure in drawn.items():
            figures.save(figure, folder / f"{kind}_{safe_name(str(column))}.png")


def _speakers(recordings: list[Recording], patterns: Sequence[str]) -> dict[str, list[Recording]]:
    """The named speakers with enough phones. Their unaligned recordings count as unplaced."""
    aligned(recordings)
    speakers = by_speaker(recordings)
    named = [name for pattern in patterns for name in matching(list(speakers), pattern)]
    speakers = {name: speakers[name] for name in named or speakers}
    least = traits.LEAST_ALIGNED_SECONDS
    short = [name for name, own in speakers.items() if traits.aligned_seconds(own) < least]
    if len(short) == len(speakers):
        raise ncd.NcdError(f"No speaker has the {least:.0f} s of aligned phones that traits need.")
    if short:
        log.warning(
            "Left out, with under %.0f s of phones (%d): %s",
            least,
            len(short),
            ", ".join(short[:10]),
        )
    return {name: own for name, own in speakers.items() if name not in short}


def _best_rated(
    run: Run, speakers: dict[str, list[Recording]], ratings: Ratings
) -> dict[str, ncd.Dissection]:
    """For each rated speaker, a reference of the best-rated fifth of the other folds."""
    rating = ratings.scores.iloc[:, 0].dropna()
    if ratings.persons[rating.index].nunique() < FOLDS:
        raise ncd.NcdError(f"--best-rated needs at least {FOLDS} rated people.")
    folds = deal_folds(rating, ratings.persons, FOLDS, seed=0)
    threshold = run.dissection.settings["threshold"]
    references: dict[str, ncd.Dissection] = {}
    for fold in range(FOLDS):
        others = rating[folds != fold]
        best = others.nlargest(max(1, round(BEST_SHARE * len(others)))).index
        recordings = [each for name in best for each in speakers[name] if each.segments]
        segments = reference_segments(recordings, run.language, seed=fold, spare_for_training=False)
        found = dissect_segments(run, recordings, segments, threshold)
        references |= dict.fromkeys(rating.index[folds == fold], found)
    return references


def _correlations(
    comparisons: dict[str, xr.Dataset], ratings: Ratings, groups: dict[str, pd.Index]
) -> pd.DataFrame:
    tables = {
        (reference, label): ncd.correlate(
            comparison.sel(group=comparison["group"].isin(names.to_numpy())),
            ratings.scores,
            measures=MEASURES,
            by=ratings.persons,
        )
        for reference, comparison in comparisons.items()
        for label, names in groups.items()
    }
    table = pd.concat(tables, names=["reference", "speakers"]).droplevel(-1).reset_index()
    return table.rename(columns={"units": "people"})


def _table1(correlations: pd.DataFrame) -> pd.DataFrame:
    """Pearson's r and its 95% interval, per rating. They are blank for a constant measure."""
    keys = ["reference", "speakers", "measure", "layer", "family"]
    shown = correlations["measure"].isin(TABLE_1)
    rows = correlations[shown].fillna(dict.fromkeys(keys, "")).set_index(keys)
    names = {"pearson": "r", "pearson_low": "low", "pearson_high": "high", "people": "people"}
    columns = {
        f"{short} {rating}": own[name]
        for rating, own in rows.groupby("rating", sort=False)
        for name, short in names.items()
    }
    return pd.DataFrame(columns, rows.index.unique()).reset_index()


def _about_ratings(correlations: pd.DataFrame, ratings: Ratings) -> list[str]:
    speakers, people = len(ratings.persons), ratings.persons.nunique()
    notes = [
        f"The 95% intervals resample people. The {speakers} rated speakers are {people} people."
    ]
    if people == speakers:
        notes[0] += " If some are one person, give the ratings a column `person`."
    causes = {"seconds": "the length of the speech", "above_background_db": "background noise"}
    rows = correlations[
        (correlations["reference"] == TRAINING) & (correlations["speakers"] == "all")
    ]
    for row in rows[rows["pearson_low"] * rows["pearson_high"] > 0].to_dict("records"):
        if row["measure"] in causes:
            notes.append(
                f"{row['rating']!r} also goes with {causes[row['measure']]} "
                f"(r = {row['pearson']:.2f}), which moves Dice too. Allow for that."
            )
    return notes
