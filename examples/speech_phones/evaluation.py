"""Cross-validation of the scorers: no test speaker has a say in any choice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

import ncd

from .ratings import HIGHEST, deal_folds
from .scorer import Inputs, Scorer, fit_scorer
from .shallow import train_shallow

FOLDS = 5


@dataclass(frozen=True)
class CrossValidation:
    """Five folds of whole people, for one rating."""

    rating: pd.Series
    persons: pd.Series
    seed: int

    @property
    def folds(self) -> pd.Series:
        """Each speaker's fold."""
        return deal_folds(self.rating, self.persons, FOLDS, self.seed)

    def scorers(self, speakers: Inputs) -> dict[str, Scorer]:
        """For each speaker, the scorer that the other folds made. `speakers` has a row for each."""
        folds, fitted = self.folds, []
        for taught in ((folds != fold).to_numpy() for fold in range(FOLDS)):
            own = {kind: rows[taught] for kind, rows in speakers.items()}
            fitted.append(fit_scorer(own, self.rating[taught], self.persons, self.seed))
        return {str(name): fitted[fold] for name, fold in folds.items()}

    def predictions(self, speakers: Inputs) -> pd.Series:
        """Each speaker's score as a test speaker."""
        scores = [
            scorer.raw({kind: rows[[place]] for kind, rows in speakers.items()})[0]
            for place, scorer in enumerate(self.scorers(speakers).values())
        ]
        return pd.Series(scores, self.rating.index).clip(0, HIGHEST)

    def papers_network(
        self, blocks: Mapping[str, np.ndarray], widths: Sequence[int]
    ) -> pd.DataFrame:
        """A row per width, speaker, `set` and second, with its `score` and its `miss`.

        Three folds train. A fourth validates, and so chooses the length of training, and whether
        the width is the `chosen` one. The fifth tests.
        """
        folds, tables = self.folds, []
        for fold in range(FOLDS):
            sets = {"test": folds == fold, "validation": folds == (fold + 1) % FOLDS}
            taught = self.rating[~sets["test"] & ~sets["validation"]]
            own = [blocks[name] for name in taught.index]
            best = []
            for width in widths:
                stops = (
                    pd.concat(
                        pd.DataFrame({"score": network.scores(blocks[name])}).assign(
                            hidden=width, set=label, speaker=name, rated=self.rating[name]
                        )
                        for label, members in sets.items()
                        for name in folds.index[members]
                    )
                    for network in train_shallow(own, taught.tolist(), width, self.seed + fold)
                )
                best.append(min(stops, key=_validation_error))
            chosen = min(best, key=_validation_error)
            tables += [each.assign(chosen=each is chosen) for each in best]
        table = pd.concat(tables, ignore_index=True)
        return table.assign(miss=table["score"] - table["rated"])


def _validation_error(seconds: pd.DataFrame) -> float:
    means = seconds[seconds["set"] == "validation"].groupby("speaker")[["score", "rated"]].mean()
    return float(((means["score"] - means["rated"]) ** 2).mean())


def table2(seconds: pd.DataFrame) -> pd.DataFrame:
    """The errors of the paper's network: per second as in the paper, and per speaker."""
    keys, columns = ["hidden", "set"], {}
    per_speaker = seconds.groupby([*keys, "speaker"])["miss"].mean()
    for unit, miss in (("second", seconds.set_index(keys)["miss"]), ("speaker", per_speaker)):
        columns[f"mae_{unit}"] = miss.abs().groupby(keys).mean()
        columns[f"mse_{unit}"] = (miss**2).groupby(keys).mean()
    return pd.DataFrame(columns).reset_index()


def agreement(
    predictions: pd.DataFrame, rating: pd.Series, persons: pd.Series, groups: Mapping[str, pd.Index]
) -> pd.DataFrame:
    """Per method and group of speakers: r with its 95% interval, MAE, and the pull to the mean.

    `slope` is that of predicted on rated, and 1 without any pull.
    """
    rows = []
    for label, names in groups.items():
        rated = rating[rating.index.intersection(names)]
        for method, predicted in predictions.loc[rated.index].items():
            r = ncd.correlate(predicted, rated, by=persons).iloc[0]
            rows.append(
                {
                    "speakers": label,
                    "method": method,
                    "n": len(rated),
                    "r": r["pearson"],
                    "r_low": r["pearson_low"],
                    "r_high": r["pearson_high"],
                    "mae": (predicted - rated).abs().mean(),
                    "slope": rated.cov(predicted) / rated.var() if rated.var() else np.nan,
                }
            )
    return pd.DataFrame(rows)
