"""How low a healthy group's contrast can be: the prediction of a random-effects model.

A contrast is the healthy centre, plus its individuals' own departures, plus sampling error. Neither
the spread of the departures nor the weight of their tails is known, so the prediction is averaged
over both, as far as the data support each. With normal tails and groups of one size, that is
Crawford and Howell's test.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ncd.stats import constants

_NODES, _NEGLIGIBLE = 32, 1e-9
# More controls than this would not change a limit, and more groups at once would fill the memory.
_MOST_ROWS = 2048


class Contrasts(NamedTuple):
    """The contrasts of some groups or individuals.

    Attributes:
        variances: Those of their sampling errors.
        shares: The share of one individual's variance that each has: 1/n for n equal ones.
    """

    values: np.ndarray
    variances: np.ndarray
    shares: np.ndarray

    def some(self, rows: np.ndarray | slice) -> "Contrasts":
        """Some of them."""
        return Contrasts(*(each[rows] for each in self))

    def thinned(self) -> "Contrasts":
        """So many of them as a fit needs."""
        return self.some(slice(None, None, 1 + len(self.values) // _MOST_ROWS))


class Prediction(NamedTuple):
    """Models of healthy contrasts. Each array has a row per model, and one column.

    Attributes:
        weights: How far the data support each. They add up to 1.
        spreads: The variance between individuals.
        tails: The inverse of the degrees of freedom of their Student's t.
        centres: The healthy contrast.
        doubts: The variance of that estimate.
    """

    weights: np.ndarray
    spreads: np.ndarray
    tails: np.ndarray
    centres: np.ndarray
    doubts: np.ndarray

    @classmethod
    def without_spread(cls, centre: float, doubt: float) -> "Prediction":
        """For groups that differ from the reference by sampling error alone."""
        return cls(*np.array([1, 0, 0, centre, doubt])[:, None, None])

    @classmethod
    def from_controls(cls, controls: Contrasts) -> "Prediction":
        """With the spread that some healthy individuals show."""
        controls = controls.thinned()
        typical = np.median(controls.variances)

        def fit(spreads: np.ndarray, tails: np.ndarray) -> "Prediction":
            precisions = 1 / (spreads + controls.variances)
            doubts = 1 / precisions.sum(axis=1, keepdims=True)
            centres = doubts * (precisions @ controls.values)[:, None]
            # The prior is flat in the standard deviation under the noise, and in its log above.
            support = np.log(spreads / (spreads + typical) * doubts) / 2
            support += _log_likelihood(controls, centres, spreads, tails)
            return cls(support, spreads, tails, centres, doubts)

        return _averaged(fit, 1e-3)

    @classmethod
    def assumed(cls, groups: Contrasts, centre: float, doubt: float, controls: int) -> "Prediction":
        """With a cautious prior, updated by the groups above the centre, which have lost nothing.

        The centre is the mean of so many `controls`, and has a sampling variance of `doubt`.
        """
        above = groups.some(groups.values > centre).thinned()
        median, width, least = constants.ASSUMED_SPREAD

        def fit(spreads: np.ndarray, tails: np.ndarray) -> "Prediction":
            support = -((np.log(np.sqrt(spreads) / median) / width) ** 2) / 2
            centres = np.full_like(spreads, centre)
            support += _log_likelihood(above, centres, spreads, tails)
            return cls(support, spreads, tails, centres, doubt + spreads / controls)

        return _averaged(fit, least)

    @property
    def centre(self) -> float:
        """The healthy contrast."""
        return float((self.weights * self.centres).sum())

    def p_values(
        self, groups: Contrasts, kept: float, doubts: np.ndarray, freedom: float
    ) -> np.ndarray:
        """The chance that a healthy group has so low a contrast.

        Args:
            groups: The groups.
            kept: The share of the centre that a healthy group is sure to keep.
            doubts: For each group, the least variance of the centre.
            freedom: The degrees of freedom of the sampling variances.
        """
        found = np.zeros(len(groups.values))
        for first in range(0, len(found), _MOST_ROWS):
            rows = slice(first, first + _MOST_ROWS)
            some, doubt = groups.some(rows), np.maximum(self.doubts, doubts[rows])
            scales, tails = _student(some, self.spreads, self.tails, doubt)
            # Without a spread, the doubt about the centre is all sampling error.
            sampled = some.variances + doubt * (self.spreads == 0)
            tails += (
                sampled / (some.variances + doubt + self.spreads * some.shares)
            ) ** 2 / freedom
            distances = (some.values - kept * self.centres) / scales
            found[rows] = (self.weights * special.stdtr(1 / tails, distances)).sum(axis=0)
        return found.clip(0, 1)


def _student(
    groups: Contrasts, spreads: np.ndarray, tails: np.ndarray, doubts: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and inverse degrees of freedom of departure plus error, as one Student's t."""
    between = spreads * groups.shares
    whole = between + groups.variances + doubts
    tails = np.maximum(tails * groups.shares * between / whole, 1e-6)
    return np.sqrt(whole * (1 - 2 * tails)), tails


def _log_likelihood(
    groups: Contrasts, centres: np.ndarray, spreads: np.ndarray, tails: np.ndarray
) -> np.ndarray:
    scales, tails = _student(groups, spreads, tails)
    half = 1 / (2 * tails)
    logs = special.gammaln(half + 0.5) - special.gammaln(half) + np.log(np.sqrt(tails) / scales)
    logs -= (half + 0.5) * np.log1p(tails * ((groups.values - centres) / scales) ** 2)
    return np.asarray(logs.sum(axis=1, keepdims=True))


def _averaged(fit: Callable[[np.ndarray, np.ndarray], Prediction], least: float) -> Prediction:
    """Weigh the models of a grid by the log of their support, which `fit` gives as `weights`.

    The standard deviations start at `least`. A coarse grid finds where a fine one must lie.
    """
    freedoms, priors = np.repeat(constants.TAILS, _NODES, axis=0).T[..., None]
    low, high = least, 30.0
    for _ in range(2):
        deviations = np.geomspace(low, high, _NODES)
        models = fit(np.tile(deviations**2, len(constants.TAILS))[:, None], 1 / freedoms)
        weights = special.softmax(models.weights + np.log(priors))
        matter = np.flatnonzero(weights > _NEGLIGIBLE)
        nodes = matter % _NODES
        low, high = deviations[np.clip([nodes.min() - 1, nodes.max() + 1], 0, _NODES - 1)]
    return Prediction(*(each[matter] for each in models._replace(weights=weights)))
