"""Listeners' ratings: a table with a row per speaker and a column per scale."""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import ncd

from .corpus import clean_name

HIGHEST = 10
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "?", ".")
# A column whose numbers are mostly ratings has typing errors; any other is not a rating at all.
MOSTLY = 0.7
# Column names, in English and French, that settle whether small numbers are ratings.
FACT = re.compile(
    r"\b(person|id|[aâ]ge|sexe?|gender|genre|visite?|session|groupe?|fold|years?|stage)\b", re.I
)
SCALE = re.compile(r"intel|s[eé]v|total|score|rating|accura|fluen|prosod|phon", re.I)
COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
    "==": operator.eq,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ratings:
    """`scores` (speaker × rating, NaN if unrated), and the table's other columns as text."""

    scores: pd.DataFrame
    details: pd.DataFrame

    @property
    def persons(self) -> pd.Series:
        """Who each speaker is: the column `person` joins the visits of one person."""
        own = self.scores.index.to_series()
        for column in self.details:
            if str(column).lower() == "person":
                # Speaker 1 without a person is not person 1.
                named = self.details[column]
                return ("person:" + named.map(_loose)).mask(named == "", "speaker:" + own)
        return own

    def groups(self, conditions: Sequence[str]) -> dict[str, pd.Index]:
        """All speakers, and for each condition such as `age>=18` or `sex=f`, those who meet it."""
        return {"all": self.scores.index} | {each: self._where(each) for each in conditions}

    def _where(self, condition: str) -> pd.Index:
        match = re.fullmatch(r"\s*(.+?)\s*(>=|<=|>|<|==?)\s*(.+?)\s*", condition)
        table = self.details.join(self.scores.astype(str))
        columns = {str(column).lower(): column for column in table}
        if not match or match[1].lower() not in columns:
            raise ncd.NcdError(
                f"Cannot read the subset {condition!r}. Write COLUMN>=NUMBER or COLUMN=TEXT, "
                f"with a column among {list(table)}."
            )
        cells = table[columns[match[1].lower()]]
        value = _numbers(pd.Series([match[3]]))[0]
        if match[2] in COMPARISONS and np.isfinite(value):
            holds = COMPARISONS[match[2]](_numbers(cells), value)
        else:
            holds = (cells.str.casefold() == match[3].casefold()) & (match[2][0] == "=")
        if holds.sum() < 3:
            raise ncd.NcdError(
                f"Only {holds.sum()} rated speaker(s) have {condition}; 3 are needed."
            )
        return table.index[holds]


def read_ratings(path: Path, speakers: Sequence[str], columns: Sequence[str] = ()) -> Ratings:
    """Read the ratings of these speakers: the named columns, or those that are plainly ratings."""
    table = ncd.tables.read_table(path, columns=["speaker"])
    table = table.set_index(_corpus_names(path, table.pop("speaker"), speakers))
    table = table[table.index.notna()].sort_index()
    by_lower = {name.lower(): name for name in table.columns}
    if unknown := [name for name in columns if name.lower() not in by_lower]:
        raise ncd.NcdError(f"{path} has no column {unknown[0]!r}. It has {list(table)}.")
    scores = {}
    for name in [by_lower[name.lower()] for name in columns] or _rating_columns(path, table):
        values = _numbers(table[name])
        valid = values.between(0, HIGHEST)
        wrong = table[name][~valid & ~table[name].str.lower().isin(MISSING)]
        if len(wrong):
            listed = ", ".join(f"{cell!r} for {who}" for who, cell in wrong.head(5).items())
            raise ncd.NcdError(
                f"{path}: {name!r} must hold numbers from 0 to {HIGHEST}, but has {listed}. "
                "Mend them, or name the rating columns with --rating."
            )
        scores[name] = values
    if not scores:
        raise ncd.NcdError(f"{path} has no column of ratings from 0 to {HIGHEST}.")
    rated = pd.DataFrame(scores).dropna(how="all")
    if unrated := sorted(set(speakers) - set(rated.index)):
        log.warning("Speakers without a rating (%d): %s", len(unrated), ", ".join(unrated[:10]))
    return Ratings(rated, table.drop(columns=list(scores)).loc[rated.index])


def deal_folds(rating: pd.Series, persons: pd.Series, count: int, seed: int) -> pd.Series:
    """A fold per speaker. Each fold spans the ratings, and a person is in one fold only."""
    rng = np.random.default_rng(seed)
    ranked = rating.groupby(persons).mean().sort_values(kind="stable").index
    dealt = np.concatenate([rng.permutation(count) for _ in range(0, len(ranked), count)])
    return persons[rating.index].map(dict(zip(ranked, dealt, strict=False)))


def _rating_columns(path: Path, table: pd.DataFrame) -> list[str]:
    found, doubtful = [], []
    for name in table.columns:
        numbers = _numbers(table[name]).dropna()
        in_range = numbers.between(0, HIGHEST).sum() > MOSTLY * len(numbers)
        if not in_range or (FACT.search(name.replace("_", " ")) and not SCALE.search(name)):
            log.info("Column %r is not taken as a rating from 0 to %d", name, HIGHEST)
            continue
        found.append(name)
        if (numbers % 1 == 0).all() and not SCALE.search(name):
            doubtful.append(name)
    if doubtful and len(found) > 1:
        raise ncd.NcdError(
            f"{path}: the whole numbers in {doubtful} could be ratings or codes. "
            "Name the rating columns with --rating."
        )
    return found


def _numbers(cells: pd.Series) -> pd.Series:
    text = cells.str.normalize("NFKC").str.replace(",", ".").str.replace("−", "-")
    return pd.to_numeric(text, errors="coerce").astype(float)


def _loose(name: str) -> str:
    """A name as a spreadsheet or a typist may have changed it: 0006 becomes 6."""
    return re.sub(r"^0*(\d+)(?:\.0+)?$", r"\1", clean_name(name).casefold())


def _corpus_names(path: Path, written: pd.Series, speakers: Sequence[str]) -> pd.Index:
    """The corpus's name for each row's speaker, or None."""
    if len(blank := written.index[written == ""]):
        raise ncd.NcdError(f"{path}: row {blank[0]} is without a speaker. Name one, or remove it.")
    alike: dict[str, list[str]] = {}
    for speaker in speakers:
        alike.setdefault(_loose(speaker), []).append(speaker)
    names: list[str | None] = []
    for name in written:
        found = alike.get(_loose(name), [])
        if name not in found and len(found) > 1:
            raise ncd.NcdError(f"{path}: the speaker {name!r} could be any of {found}.")
        names.append(name if name in found else next(iter(found), None))
    index = pd.Index(names, name="speaker", dtype=object)
    if index.isna().all():
        raise ncd.NcdError(
            f"No speaker of {path} ({', '.join(written[:3])}…) "
            f"is in the corpus ({', '.join(speakers[:3])}…)."
        )
    if len(twice := index[index.duplicated() & index.notna()]):
        raise ncd.NcdError(
            f"{path} rates {twice[0]!r} more than once. Average the raters into one row, "
            "and give each visit its own speaker name."
        )
    if len(absent := written[index.isna()]):
        log.warning(
            "Rated, but left out or not in the corpus (%d): %s", len(absent), ", ".join(absent[:10])
        )
    return index
