"""A run's trained scorers, and the explained score that they give a speaker."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import ncd

from .blocks import DETECTORS, detector_mask
from .ratings import HIGHEST
from .run import Run
from .scorer import Inputs, Scorer
from .traits import signed

SCORERS = "scorers.json"


@dataclass(frozen=True)
class Scale:
    """What the rated speakers show of a rating: its range, and the end where speech is clear.

    `clear_end` is "higher", "lower", or "" where the speakers do not show it.
    """

    lowest: float
    highest: float
    clear_end: str

    @classmethod
    def of(cls, rating: pd.Series, clarity: pd.Series, persons: pd.Series) -> Scale:
        """The clear end is the one where the network is surer of the phones that it hears."""
        r = ncd.correlate(clarity[rating.index], rating, by=persons).iloc[0]
        end = "higher" if r["pearson_low"] > 0 else "lower" if r["pearson_high"] < 0 else ""
        return cls(float(rating.min()), float(rating.max()), end)


@dataclass(frozen=True)
class Scorers:
    """All that `regress` leaves for `assess`, and the share of narrowband rated speakers."""

    scorers: Mapping[str, Scorer]
    scales: Mapping[str, Scale]
    narrow_share: float

    def save(self, folder: Path, found: ncd.Dissection) -> None:
        """Write them with a digest of their detectors."""
        text = json.dumps(asdict(self) | {"detectors": _digest(found)}, default=np.ndarray.tolist)
        (folder / SCORERS).write_text(text, "utf-8")

    @classmethod
    def of(cls, run: Run) -> Scorers:
        """The run's scorers by rating. There are none before `regress`."""
        if not (folder := run.folder / "regress").exists():
            return cls({}, {}, np.nan)
        saved = json.loads(path.read_bytes()) if (path := folder / SCORERS).exists() else {}
        if saved.get("detectors") != _digest(run.dissection):
            raise ncd.NcdError(
                f"{folder} has no scorers for the run's present detectors. "
                "Run `regress` again, with --overwrite."
            )
        scorers = {}
        for name, own in saved["scorers"].items():
            for key in ("centres", "weights", "scales"):
                own[key] = {kind: np.array(values) for kind, values in own[key].items()}
            scorers[name] = Scorer(**own)
        scales = {name: Scale(**own) for name, own in saved["scales"].items()}
        return cls(scorers, scales, saved["narrow_share"])


@dataclass(frozen=True)
class Score:
    """One speaker on one rating."""

    value: float
    seconds: np.ndarray
    # Standard errors: from the choice of seconds alone, and with the scorer's own error.
    sampling_error: float
    error: float
    # Shapley values, in points: `base` and `parts` add up to `value` before it is kept to 0–10.
    base: float
    parts: pd.Series

    @property
    def quartiles(self) -> np.ndarray:
        """The range of the middle half of the seconds."""
        return np.percentile(self.seconds, [25, 75])

    @property
    def interval(self) -> tuple[float, float]:
        """Where the rating falls about 19 times in 20, for speakers like the rated ones."""
        return max(0, self.value - 2 * self.error), min(HIGHEST, self.value + 2 * self.error)


def explain(scorer: Scorer, blocks: Inputs, found: ncd.Dissection) -> Score:
    """Score a speaker's blocks, and share the score out among the traits and the other inputs."""
    raw = scorer.raw(blocks)
    sampling = raw.std(ddof=1) / np.sqrt(len(raw)) if len(raw) > 1 else np.nan
    values = {kind: each.mean(axis=0) for kind, each in scorer.shapley(blocks).items()}
    neurons = found.profile[["layer", "unit"]].to_dataframe()[detector_mask(found)]
    by_neuron = pd.Series(
        values.pop(DETECTORS), pd.MultiIndex.from_frame(neurons[["layer", "unit"]])
    )
    others = pd.Series({kind: each.sum() for kind, each in values.items()}, dtype=float)
    return Score(
        float(np.clip(raw.mean(), 0, HIGHEST)),
        raw.clip(0, HIGHEST),
        sampling,
        float(np.hypot(scorer.error, sampling)),
        scorer.base,
        pd.concat([per_trait(by_neuron, found.detectors), others]),
    )


def per_trait(values: pd.Series, detectors: pd.DataFrame) -> pd.Series:
    """Sum a value per (layer, unit) by signed trait. A neuron with two gives half to each."""
    neurons = pd.MultiIndex.from_frame(detectors[["layer", "unit"]])
    shares = values[neurons].to_numpy() / neurons.value_counts()[neurons].to_numpy()
    names = list(map(signed, detectors["concept"], detectors["sign"]))
    return pd.Series(shares, names).groupby(level=0).sum()


def _digest(found: ncd.Dissection) -> str:
    neurons = found.detectors[["layer", "unit"]].values.tolist()
    return hashlib.sha256(f"{found.provenance.weights} {neurons}".encode()).hexdigest()
