"""`Positions`: what a neuron and a concept share only by favouring the same places in their items.

In photographs of people, hair is near the top. A neuron that fires there overlaps it in any other
photograph too, so random concepts must keep to their places.
"""

import numpy as np
from scipy import sparse

from ncd.stats.annotated.aligned import Totals, variances
from ncd.stats.annotated.sheet import Measured, Sheet, membership

_FEWEST_PER_POSITION = 10
# A concept of which the position explains this share cannot be told from the position.
_FIXED = 0.5


class Positions:
    """The positions of a sheet's rows, which lie in `segments` of one unit and level each.

    Attributes:
        follows: Per concept, whether the position largely fixes it.
        kept: Per concept, whether its random versions keep their positions.
        period: The number of positions, if every item has them all in order. Else 0.
    """

    def __init__(self, sheet: Sheet, positions: np.ndarray, segments: np.ndarray) -> None:
        index, weights = (
            np.unique(positions, return_inverse=True)[1].astype(np.int32),
            sheet.weights,
        )
        self._index, sizes = index, np.bincount(index)
        self.follows = self.kept = np.zeros(len(sheet.concepts), bool)
        self.period = 0
        if not 1 < len(sizes) <= len(index) / _FEWEST_PER_POSITION:
            return
        self.follows = variances(weights, index) <= (1 - _FIXED) * variances(weights, 0 * index)
        self.kept = ~self.follows
        in_order = (index == np.arange(len(index)) % len(sizes)).all()
        self.period = len(sizes) * bool(in_order and not (np.bincount(segments) % len(sizes)).any())
        totals, levels = Totals.of(weights, index), sheet.rows.levels
        means = totals.sums / sizes[totals.groups] * self.kept[totals.columns]
        self._means = sparse.csr_array((means, totals[:2]), shape=(len(self.kept), len(sizes)))
        self._levels = membership(index, len(sizes)) @ membership(levels, levels.max() + 1).T

    def shared(self, measured: Measured) -> np.ndarray:
        """`concept × unit`: the centred product to expect with another item's concept."""
        readings = measured.readings
        if not self.kept.any():
            return np.zeros((len(self.kept), len(readings.scale)))
        sums = readings.sums(self._index, self._levels.shape[0]) * readings.scale
        return np.asarray(self._means @ (sums - self._levels @ measured.means))
