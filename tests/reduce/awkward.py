"""Units that are hard to profile, and the check of a profile against NumPy."""

import numpy as np

import ncd
from tests import oracle


def mixed_units(random, rows, units):
    """Units of every kind that can trip a median: ties, ReLUs, outliers, constants."""
    kinds = [
        lambda: random.normal(size=rows),
        lambda: np.maximum(random.normal(random.normal(), size=rows), 0),
        lambda: -np.abs(random.normal(size=rows)) - 1,
        lambda: np.zeros(rows),
        lambda: np.full(rows, 3.0),
        lambda: random.integers(0, 21, rows).astype(float),
        lambda: random.integers(-1, 2, rows).astype(float),
        lambda: np.clip(random.normal(5, 4, rows), 0, 6),
        lambda: np.clip(random.standard_cauchy(rows) ** 3, -1e4, 1e4),
        lambda: np.arange(rows, dtype=float),
        lambda: (np.arange(rows) % 2).astype(float),
        lambda: random.normal(size=rows) * 1e-41,
        lambda: 1000 + random.normal(size=rows) * 1e-4,
    ]
    return np.column_stack([kinds[random.integers(len(kinds))]() for _ in range(units)])


def assert_equals_numpy(values, labels, classes, bins=20):
    acts = ncd.from_arrays({"x": values}, labels, classes=range(classes))
    profile = ncd.profile(acts, bins=bins, min_count=1)
    normalised = oracle.normalise(values)
    np.testing.assert_array_equal(
        profile["medians"], oracle.medians(normalised, labels, classes, 1)
    )
    np.testing.assert_array_equal(
        profile["histograms"], oracle.histograms(normalised, labels, classes, bins)
    )
    np.testing.assert_array_equal([profile["low"], profile["high"]], oracle.scale(values))
    np.testing.assert_array_equal(profile["dead"], ~np.asarray(values, float).any(axis=0))
