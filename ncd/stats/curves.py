"""Chance against the threshold, kept on a grid of even steps from 0."""

import numpy as np

from ncd.stats.significance import chance_levels, p_values

STEPS = 256
# A curve is drawn from at most this many of the draws.
DRAWS = 1000
MEASURES = ("chance", "chance_low", "chance_high", "p_value")
_ROUND = np.array([1, 2, 2.5, 5, 10])


def step_for(reach: np.ndarray) -> np.ndarray:
    """Round steps, with which the grid ends a little beyond `reach`."""
    least = 1.25 * np.where(reach > 0, reach, 1) / (STEPS - 1)
    power = 10 ** np.floor(np.log10(least))
    return _ROUND[np.searchsorted(_ROUND, (least / power).clip(1, 10))] * power


def count_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many scores exceed each threshold."""
    return scores.size - np.searchsorted(np.sort(scores, axis=None), thresholds, "right")


def beside_chance(steps: np.ndarray, whole: np.ndarray, exact: bool) -> dict[str, np.ndarray]:
    """The measures at each step, from the `draw × step` numbers of scores that end within it."""
    used = np.flatnonzero(steps.any(axis=0)).max(initial=0) + 1
    counts = _from_the_top(steps[:, :used])
    # Twice more gives the squared excess, with each score taken at the middle of its step.
    excess = _from_the_top(counts)
    squares = 2 * _from_the_top(excess) - 2 * excess + counts / 4
    squares[0, whole[:used] == 0] = 0
    found = chance_levels(counts, whole[:used], exact) | {"p_value": p_values(squares)}
    return {
        name: np.pad(values, (0, STEPS - used), constant_values=name == "p_value")
        for name, values in found.items()
    }


def read_off(curve: np.ndarray, step: float, thresholds: np.ndarray, ended: bool) -> np.ndarray:
    """A curve's values at any thresholds. Past its grid they are known only if it has `ended`."""
    places = np.round(thresholds / step, 9)
    return np.interp(places, np.arange(STEPS), curve, right=curve[-1] if ended else np.nan)


def _from_the_top(values: np.ndarray) -> np.ndarray:
    return values[:, ::-1].cumsum(axis=1)[:, ::-1]
