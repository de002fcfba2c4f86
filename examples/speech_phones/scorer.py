"""A rating's scorer: ridge regression on a speaker's mean block.

It is linear, so the scores of the seconds average to the speaker's, and Shapley values are exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from .blocks import DETECTORS, STATES
from .ratings import deal_folds

PENALTIES = np.logspace(-2, 3, 16)
INNER_FOLDS = 8

# For each kind of input, such as the detectors, an array of `row × input`.
Inputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Scorer:
    """`base` is the mean rating, and `error` the root mean square miss on held-out speakers.

    `reach` is how far the most unusual rated speaker lies from the `centres`, in `scales`.
    """

    base: float
    centres: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    error: float
    scales: dict[str, np.ndarray]
    reach: float

    def is_unusual(self, inputs: Inputs) -> bool:
        """Whether the mean of some rows is unlike every rated speaker."""
        away = [(inputs[k].mean(axis=0) - self.centres[k]) / own for k, own in self.scales.items()]
        return bool(np.linalg.norm(np.concatenate(away)) > self.reach)

    def shapley(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """What each input adds to each row's score, against the mean rated speaker."""
        return {kind: (inputs[kind] - self.centres[kind]) * w for kind, w in self.weights.items()}

    def raw(self, inputs: Inputs) -> np.ndarray:
        """A score per row, which may lie outside the scale."""
        return self.base + np.hstack(list(self.shapley(inputs).values())).sum(axis=1)


def fit_scorer(speakers: Inputs, rating: pd.Series, persons: pd.Series, seed: int) -> Scorer:
    """Fit to a row per speaker of `rating`. Folds of whole people choose the penalty."""
    centres = {kind: rows.mean(axis=0, dtype=float) for kind, rows in speakers.items()}
    scales = {}
    for kind, rows in speakers.items():
        # An input that hardly moves must not be amplified without bound.
        spread = rows.std(axis=0, dtype=float)
        scales[kind] = (spread + 0.1 * spread.mean() + 1e-12) * np.sqrt(rows.shape[1])
    if STATES in scales and DETECTORS in scales:
        # At full weight the detectors cost accuracy. At half, they explain the score for free.
        scales[DETECTORS] *= 2
    table = np.hstack([(rows - centres[kind]) / scales[kind] for kind, rows in speakers.items()])
    # The speakers span few directions, and the fit is the same, and much quicker, within those.
    basis = np.linalg.svd(table, full_matrices=False)[2].T
    table, targets = table @ basis, np.tile(rating.to_numpy()[:, None], len(PENALTIES))
    folds = PredefinedSplit(deal_folds(rating, persons, INNER_FOLDS, seed))
    misses = cross_val_predict(Ridge(PENALTIES, solver="svd"), table, targets, cv=folds) - targets
    errors = np.sqrt((misses**2).mean(axis=0))
    weights = basis @ Ridge(PENALTIES[errors.argmin()], solver="svd").fit(table, rating).coef_
    parts = np.split(weights, np.cumsum([len(each) for each in centres.values()])[:-1])
    by_kind = {kind: part / scales[kind] for kind, part in zip(scales, parts, strict=True)}
    # A new speaker lies farther from the centres than those who made them.
    reach = float(np.linalg.norm(table, axis=1).max() * len(table) / (len(table) - 3))
    return Scorer(float(rating.mean()), centres, by_kind, float(errors.min()), scales, reach)
