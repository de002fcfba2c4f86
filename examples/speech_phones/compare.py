"""`compare`: Dice and ANPS per speaker, and Table 1 of the 2022 paper."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import xarray as xr

import ncd

from . import figures, traits
from .corpus import Recording, aligned, by_speaker, read_corpus
from .dissect import dissect_segments
from .features import utterances
from .outputs import new_folder, safe_name
from .ratings import Ratings, deal_folds, read_ratings
from .run import Run
from .split import matching, reference_segments

FOLDS = 5
BEST_SHARE = 0.2
MEASURES = ("accuracy", "dice", "concept_dice", "anps_global", "anps")

log = logging.getLogger(__name__)


def compare(
    run: Run,
    corpus: Path,
    out: Path,
    *,
    ratings_file: Path | None = None,
    columns: Sequence[str] = (),
    subset: str | None = None,
    patterns: Sequence[str] = (),
    best_rated: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Compare each speaker with the reference. Returns Table 1, or without ratings the speakers."""
    found = run.dissection
    speakers = run.unheard(_speakers(aligned(read_corpus(corpus, run.language)), patterns))
    if ratings_file is None and (columns or subset or best_rated):
        raise ncd.NcdError("--rating, --subset and --best-rated need --ratings.")
    ratings = read_ratings(ratings_file, list(speakers), columns) if ratings_file else None
    groups = ratings.groups(subset) if ratings else {}
    with new_folder(out, overwrite) as folder:
        own_reference = _best_rated(run, speakers, ratings) if ratings and best_rated else {}
        results: dict[str, list[xr.Dataset]] = {"training corpus": [], "best rated": []}
        for name, recordings in speakers.items():
            references = [found, own_reference[name]] if name in own_reference else [found]
            each = traits.compare_speaker(run, name, utterances(recordings), references)
            for kept, comparison in zip(results.values(), each, strict=False):
                kept.append(comparison)
        comparisons = {key: traits.joined(each) for key, each in results.items() if each}
        main = comparisons["training corpus"]
        table = speaker_table(main)
        ncd.tables.write_csv(table, folder / "speakers.csv")
        ncd.tables.write_csv(traits.anps_table(main), folder / "anps.csv")
        if "best rated" in comparisons:
            best = speaker_table(comparisons["best rated"])
            ncd.tables.write_csv(best, folder / "speakers_best_rated.csv")
        _draw(main, ratings, folder)
        if ratings is None:
            return table.reset_index()
        correlations = _correlations(comparisons, ratings, groups)
        ncd.tables.write_csv(correlations, folder / "correlations.csv")
        table1 = _table1(correlations)
        ncd.tables.write_csv(table1, folder / "table1.csv")
    return table1


def speaker_table(comparison: xr.Dataset) -> pd.DataFrame:
    """A row per speaker: frames, accuracy, Dice per layer and family, global ANPS per family."""
    columns = {"frames": comparison["samples"], "accuracy": comparison["accuracy"]}
    for family in comparison["family"].values:
        for layer in comparison["layer"].values:
            columns[f"dice {layer} {family}"] = comparison["dice"].sel(layer=layer, family=family)
        columns[f"anps {family}"] = comparison["anps_global"].sel(family=family)
    table = pd.DataFrame({name: values.to_pandas() for name, values in columns.items()})
    return table.rename_axis("speaker")


def _draw(comparison: xr.Dataset, ratings: Ratings | None, folder: Path) -> None:
    if ratings is None:
        figures.save(figures.trait_heat_map(comparison), folder / "anps.png")
        return
    for column in ratings.scores:
        rating = ratings.scores[column].dropna()
        name = safe_name(str(column))
        figures.save(figures.trait_heat_map(comparison, rating), folder / f"anps_{name}.png")
        figures.save(figures.dice_against_rating(comparison, rating), folder / f"dice_{name}.png")


def _speakers(recordings: list[Recording], patterns: Sequence[str]) -> dict[str, list[Recording]]:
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
        recordings = [each for name in best for each in speakers[name]]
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
        )
        for reference, comparison in comparisons.items()
        for label, names in groups.items()
    }
    return pd.concat(tables, names=["reference", "speakers"]).droplevel(-1).reset_index()


def _table1(correlations: pd.DataFrame) -> pd.DataFrame:
    """Pearson's r, with a column per rating."""
    keys = ["reference", "speakers", "measure", "layer", "family"]
    shown = correlations["measure"].isin(["accuracy", "dice", "anps_global"])
    rows = correlations[shown & correlations["pearson"].notna()].fillna(dict.fromkeys(keys, ""))
    table = rows.pivot_table("pearson", keys, "rating", sort=False)
    return table.rename_axis(columns=None).add_prefix("r ").reset_index()
