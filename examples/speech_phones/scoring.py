"""A run's trained scorers, and the explained score that they give a speaker."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import ncd

from .ratings import HIGHEST
from .run import Run
from .scorer import Scorer

SCORERS = "scorers.pt"


@dataclass(frozen=True)
class Score:
    """One speaker on one rating."""

    value: float
    seconds: np.ndarray
    # Standard errors: from the choice of seconds alone, and with the scorer's own error.
    sampling_error: float
    error: float
    # Shapley values, in points: `base` and `traits` add up to `value` before it is kept to 0–10.
    base: float
    traits: pd.Series

    @property
    def quartiles(self) -> np.ndarray:
        """The range of the middle half of the seconds."""
        return np.percentile(self.seconds, [25, 75])

    @property
    def interval(self) -> tuple[float, float]:
        """Where the rating falls about 19 times in 20, for speakers like the rated ones."""
        return max(0, self.value - 2 * self.error), min(HIGHEST, self.value + 2 * self.error)


def explain(scorer: Scorer, blocks: torch.Tensor, detectors: pd.DataFrame, orders: int) -> Score:
    """Score a speaker's blocks, and share the score out among the traits."""
    raw = scorer.raw(blocks).astype(float)
    sampling = scorer.slope * raw.std(ddof=1) / np.sqrt(len(raw)) if len(raw) > 1 else np.nan
    base, values = scorer.shapley(blocks, orders)
    return Score(
        float(scorer.calibrated(raw.mean())),
        scorer.calibrated(raw),
        sampling,
        float(np.hypot(scorer.error, sampling)),
        base,
        per_trait(values, detectors),
    )


def per_trait(values: np.ndarray, detectors: pd.DataFrame) -> pd.Series:
    """Sum a value per embedded neuron by trait. A neuron with two traits gives half to each."""
    neuron = detectors.groupby(["layer", "unit"], sort=False, observed=True).ngroup().to_numpy()
    shares = pd.Series(values[neuron] / np.bincount(neuron)[neuron], dtype=float)
    return shares.groupby(detectors["concept"].astype(str).to_numpy()).sum()


def save_scorers(
    scorers: Mapping[str, Scorer], found: ncd.Dissection, narrow_share: float, folder: Path
) -> None:
    """Write the scorers, a digest of their detectors, and the share of narrowband speakers."""
    states = {rating: scorer.state() for rating, scorer in scorers.items()}
    torch.save(
        {"detectors": _digest(found), "narrow_share": narrow_share, "scorers": states},
        folder / SCORERS,
    )


def load_scorers(run: Run) -> tuple[dict[str, Scorer], float]:
    """The run's scorers by rating (none before `regress`), and their narrowband share."""
    if not (path := run.folder / "regress" / SCORERS).exists():
        return {}, np.nan
    saved = torch.load(path, "cpu", weights_only=True)
    if saved["detectors"] != _digest(run.dissection):
        raise ncd.NcdError(
            f"The detectors of {run.folder} have changed since its scorers were trained. "
            "Run `regress` again, with --overwrite."
        )
    neurons = len(run.dissection.detectors[["layer", "unit"]].drop_duplicates())
    scorers = {name: Scorer.from_state(state, neurons) for name, state in saved["scorers"].items()}
    return scorers, saved["narrow_share"]


def _digest(found: ncd.Dissection) -> str:
    return hashlib.sha256(
        str(found.detectors[["layer", "unit"]].values.tolist()).encode()
    ).hexdigest()
