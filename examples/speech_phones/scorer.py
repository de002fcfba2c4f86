"""A rating's scorer: shallow networks, chosen and calibrated on training speakers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from .ratings import HIGHEST, deal_folds
from .shallow import Design, Shallow, train_shallow

WIDTHS = (64, 128, 256)
DESIGNS = tuple(
    Design(pooling, loss, hidden)
    for pooling, loss in (("average", "second"), ("average", "speaker"), ("attentive", "speaker"))
    for hidden in WIDTHS
)
STOPS = (25, 50, 100, 200, 400)
INNER_FOLDS = 4


@dataclass(frozen=True)
class Scorer:
    """The mean of one network per inner fold, stretched by a line.

    The line undoes the pull toward the mean. It is fitted to the scores that speakers got from
    the network that had not heard them, and `error` is the root mean square of what it leaves.
    """

    design: Design
    steps: int
    members: list[Shallow]
    slope: float
    intercept: float
    error: float

    @torch.no_grad()
    def raw(self, blocks: torch.Tensor) -> np.ndarray:
        """A score per block, before calibration."""
        return torch.stack([member(blocks) for member in self.members]).mean(dim=0).numpy()

    def calibrated(self, raw: Any) -> Any:
        """Raw scores, or a mean of them, on the listeners' scale."""
        return np.clip(self.slope * raw + self.intercept, 0, HIGHEST)

    def shapley(self, blocks: torch.Tensor, orders: int) -> tuple[float, np.ndarray]:
        """A base and a value per neuron, which add up to the speaker's score before clipping."""
        parts = [member.shapley(blocks, orders, seed) for seed, member in enumerate(self.members)]
        bases, values = zip(*parts, strict=True)
        base = self.slope * float(np.mean(bases)) + self.intercept
        return base, self.slope * np.mean(values, axis=0)

    def state(self) -> dict[str, Any]:
        """Tensors and plain values, for `torch.save`."""
        members = [member.state_dict() for member in self.members]
        return vars(self) | {"design": asdict(self.design), "members": members}

    @classmethod
    def from_state(cls, state: dict[str, Any], neurons: int) -> Scorer:
        """The reverse of `state`."""
        design = Design(**state["design"])
        members = [Shallow(neurons, design).eval() for _ in state["members"]]
        for member, weights in zip(members, state["members"], strict=True):
            member.load_state_dict(weights)
        return replace(cls(**state), design=design, members=members)


@dataclass(frozen=True)
class Candidate:
    """A scorer, and the raw score per block that each training speaker got while held out."""

    scorer: Scorer
    held_out: dict[str, np.ndarray]


def fit_candidate(
    blocks: Mapping[str, torch.Tensor],
    rating: pd.Series,
    persons: pd.Series,
    design: Design,
    stops: Sequence[int] = STOPS,
    seed: int = 0,
) -> Candidate:
    """Fit a design to the speakers of `rating`, for as many steps as the inner folds favour."""
    inputs = {name: blocks[name] for name in rating.index}
    if design.pooling == "average":
        inputs = {name: own.mean(dim=1, keepdim=True) for name, own in inputs.items()}
    folds = deal_folds(rating, persons, INNER_FOLDS, seed)
    members: dict[int, list[Shallow]] = {steps: [] for steps in stops}
    held_out: dict[int, dict[str, np.ndarray]] = {steps: {} for steps in stops}
    for fold in range(INNER_FOLDS):
        taught = rating[folds != fold]
        own = [inputs[name] for name in taught.index]
        models = train_shallow(own, taught.tolist(), design, stops, seed * INNER_FOLDS + fold)
        for steps, model in zip(stops, models, strict=True):
            members[steps].append(model)
            for name in rating.index[folds == fold]:
                held_out[steps][name] = model(inputs[name]).detach().numpy()
    candidates = []
    for steps in stops:
        means = np.array([held_out[steps][name].mean() for name in rating.index], float)
        scorer = Scorer(design, steps, members[steps], *fit_line(means, rating.to_numpy()))
        candidates.append(Candidate(scorer, held_out[steps]))
    return best(candidates)


def best(candidates: Sequence[Candidate]) -> Candidate:
    """The one with the least error on its held-out training speakers."""
    return min(candidates, key=lambda candidate: candidate.scorer.error)


def fit_line(raw: np.ndarray, rated: np.ndarray) -> tuple[float, float, float]:
    """Slope, intercept and residual error of least squares. The slope is never negative."""
    slope = max(0.0, np.cov(raw, rated)[0, 1] / (raw.var(ddof=1) + 1e-6))
    intercept = rated.mean() - slope * raw.mean()
    residuals = rated - slope * raw - intercept
    return float(slope), float(intercept), float(np.sqrt((residuals**2).sum() / (len(raw) - 2)))
