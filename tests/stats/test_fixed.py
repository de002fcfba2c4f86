"""`FixedEffects`, against least squares on dummy variables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from ncd.stats.fixed import FixedEffects


@given(seed=st.integers(0, 2**32), levels=st.lists(st.integers(1, 12), max_size=3))
def test_it_leaves_what_least_squares_on_dummies_leaves(seed, levels):
    random = np.random.default_rng(seed)
    groups = [random.permutation(np.arange(60) % count) for count in levels]
    values, edges = random.normal(size=(60, 3)), np.array([0, 7, 30, 60])
    dummies = np.hstack([np.ones((60, 1)), *(np.eye(each.max() + 1)[each] for each in groups)])
    leaving = np.eye(60) - dummies @ np.linalg.pinv(dummies, 1e-10)
    fixed, left, given = FixedEffects(60, groups), leaving @ values, sparse.csc_array(values)
    np.testing.assert_allclose(fixed.residuals(values), left, atol=1e-6)
    np.testing.assert_allclose(fixed.cross(given, given), left.T @ left, atol=1e-6)
    np.testing.assert_allclose(fixed.left(given), (left**2).sum(axis=0), atol=1e-6)
    blocks = [leaving[:, run] @ values[run] for run in map(slice, edges[:-1], edges[1:])]
    expected = (np.array(blocks) ** 2).sum(axis=(0, 1))
    np.testing.assert_allclose(fixed.left_in_blocks(values, edges), expected, atol=1e-6)


@pytest.mark.parametrize("curve", [np.positive, np.tanh, np.cos])
def test_a_covariate_takes_out_any_smooth_curve_and_little_else(curve):
    random = np.random.default_rng(0)
    age, noise = random.normal(size=(2, 1000))
    left = FixedEffects(1000, [age]).residuals(np.c_[curve(age), noise]).var(axis=0)
    assert left[0] < 1e-3
    assert left[1] > 0.97 * noise.var()
