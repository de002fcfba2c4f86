"""Nested cross-validation of the scorers: no test speaker has a say in any choice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import torch

import ncd

from .ratings import HIGHEST, deal_folds
from .scorer import Candidate, Scorer, best, fit_candidate
from .shallow import Design

FOLDS = 5


@dataclass(frozen=True)
class CrossValidation:
    """For each outer fold, every design fitted to the other folds."""

    blocks: Mapping[str, torch.Tensor]
    rating: pd.Series
    folds: pd.Series
    candidates: list[list[Candidate]]

    @classmethod
    def run(
        cls,
        blocks: Mapping[str, torch.Tensor],
        rating: pd.Series,
        persons: pd.Series,
        designs: Sequence[Design],
        stops: Sequence[int],
        seed: int,
    ) -> CrossValidation:
        """Fit all designs in all folds."""
        folds = deal_folds(rating, persons, FOLDS, seed)
        candidates = [
            [
                fit_candidate(blocks, rating[folds != k], persons, each, stops, seed)
                for each in designs
            ]
            for k in range(FOLDS)
        ]
        return cls(blocks, rating, folds, candidates)

    def scorers(self, among: Sequence[Design] | None = None) -> dict[str, Scorer]:
        """For each speaker, the scorer that the other folds chose among some designs."""
        chosen = [
            best([each for each in fold if among is None or each.scorer.design in among]).scorer
            for fold in self.candidates
        ]
        return {str(name): chosen[fold] for name, fold in self.folds.items()}

    def predictions(
        self, among: Sequence[Design] | None = None, calibrated: bool = True
    ) -> pd.Series:
        """Each speaker's score as a test speaker."""
        scores = {}
        for name, scorer in self.scorers(among).items():
            raw = scorer.raw(self.blocks[name]).mean()
            scores[name] = float(scorer.calibrated(raw) if calibrated else raw)
        return pd.Series(scores)

    def table2(self) -> pd.DataFrame:
        """Each design's errors before calibration: per second as in the paper, and per speaker."""
        rows = []
        for fitted in zip(*self.candidates, strict=True):
            design = fitted[0].scorer.design
            scorers = self.scorers([design])
            sets = {
                "validation": [pair for each in fitted for pair in each.held_out.items()],
                "test": [(name, each.raw(self.blocks[name])) for name, each in scorers.items()],
            }
            for label, pairs in sets.items():
                misses = [scores - self.rating[name] for name, scores in pairs]
                row = asdict(design) | {"set": label}
                per = {
                    "second": np.concatenate(misses),
                    "speaker": np.array([*map(np.mean, misses)]),
                }
                for unit, miss in per.items():
                    row |= {f"mae_{unit}": np.abs(miss).mean(), f"mse_{unit}": (miss**2).mean()}
                rows.append(row)
        return pd.DataFrame(rows)


def line_predictions(measure: pd.Series, rating: pd.Series, folds: pd.Series) -> pd.Series:
    """Ratings predicted from one measure, by a line fitted to the other folds."""
    predicted = pd.Series(np.nan, rating.index)
    inputs = np.column_stack([measure[rating.index], np.ones(len(rating))])
    for fold in range(FOLDS):
        test = (folds == fold).to_numpy()
        predicted[test] = inputs[test] @ np.linalg.lstsq(inputs[~test], rating[~test])[0]
    return predicted.clip(0, HIGHEST)


def agreement(
    predictions: pd.DataFrame, rating: pd.Series, groups: Mapping[str, pd.Index]
) -> pd.DataFrame:
    """Per method and group of speakers: r with its 95% interval, MAE, and the pull to the mean.

    `slope` is that of predicted on rated, and 1 without any pull.
    """
    rows = []
    for label, names in groups.items():
        rated = rating[rating.index.intersection(names)]
        for method, predicted in predictions.loc[rated.index].items():
            r = ncd.correlate(predicted, rated).iloc[0]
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
