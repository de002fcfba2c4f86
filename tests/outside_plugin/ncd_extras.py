"""A plugin on each seam, as another package would write them."""

import numpy as np

import ncd


def energy(values, mask):
    if mask is not None:
        values = values.masked_fill(~mask[..., None], 0)
    return values.square().flatten(1, -2).sum(1)


def firing(block):
    rates = np.full((block.units, len(block.counts)), np.nan)
    for label in np.flatnonzero(block.counts):
        rows = block.values[block.bounds[label] : block.bounds[label + 1]]
        rates[:, label] = (block.normalise(rows) > 0.5).mean(axis=0)
    return {"firing_rate": (("unit", "label"), rates)}


class FiringContrast:
    reducers = ("firing",)

    def __call__(self, profile, present, absent):
        return profile["firing_rate"] @ (present / present.sum(0) - absent / absent.sum(0))


def by_pairs(design, draws, random):
    """Neighbouring classes resemble each other, so they change places in pairs."""
    pairs = np.arange(len(design.classes)).reshape(-1, 2)
    rows = [pairs.ravel(), *(random.permutation(pairs).ravel() for _ in range(draws))]
    return ncd.Draws("pairs", design.equal_classes(), np.array(rows))


def parity():
    return ncd.Concepts.from_sets({"odd": [1, 3]}, classes=range(4))
