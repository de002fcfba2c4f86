"""The directions of random concepts, which rival the direction of a probe."""

import numpy as np

from ncd.core import budget
from ncd.store.activations import Activations
from ncd.store.sources import read_cells

# Ridge penalties, in variances of a neuron. The last gives the difference of the sides' means.
_PENALTIES = 10.0 ** np.array([-4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 6])
_VALUES_AT_ONCE = 2**22


def fitted_directions(
    acts: Activations, layer: str, values: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """`draw × unit`: a ridge regression for each row of `values` after the real concept's.

    How much a removal hurts depends on how its direction was fitted. So the penalty, and whether
    neurons are standardised, are those that bring the real concept nearest to its `given` one.
    """
    covariance, products = _moments(acts, layer, values)
    spreads = np.sqrt(covariance.diagonal().clip(0))
    live = spreads > 1e-6 * spreads.max()
    best, directions = -1.0, np.zeros((len(values) - 1, len(live)))
    covariance, products = covariance[np.ix_(live, live)], products[:, live]
    given, spreads = given[live], spreads[live]
    for scale in (spreads, np.full(len(spreads), spreads.mean())) if live.any() else ():
        sizes, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        turned = products / scale @ axes
        for penalty in _PENALTIES:
            real = turned[0] / (sizes + penalty) @ axes.T / scale
            if (cosine := abs(real @ given) / (np.linalg.norm(real) or 1)) > best:
                best, directions[:, live] = cosine, turned[1:] / (sizes + penalty) @ axes.T / scale
    return directions


def _moments(acts: Activations, layer: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The neurons' covariances with each other and with `values`, where those are known."""
    source, known = acts.source(layer), np.flatnonzero(~np.isnan(values[0]))
    units, step = np.arange(source.units), max(_VALUES_AT_ONCE // source.units, 1)
    budget.require(40 * len(units) ** 2, f"Fitting directions to the units of layer {layer!r}")
    targets = values[:, known] - values[:, known].mean(axis=1, keepdims=True)
    origin = read_cells(source, acts.source_rows(known[:1]), units).astype(float)
    squares, sums = np.zeros((len(units), len(units))), np.zeros(len(units))
    products = np.zeros((len(values), len(units)))
    for start in range(0, len(known), step):
        some = slice(start, start + step)
        rows = read_cells(source, acts.source_rows(known[some]), units) - origin
        squares += rows.T @ rows
        sums += rows.sum(axis=0)
        products += targets[:, some] @ rows
    squares -= np.outer(sums, sums / len(known))
    return squares / len(known), products / len(known)
