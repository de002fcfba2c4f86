"""Recordings simple enough to work out on paper."""

import numpy as np

import ncd


def constant_classes(levels, names="abcd"):
    """Five samples a class. `levels` is unit × class."""
    values = np.array(levels, float).T.repeat(5, axis=0)
    return ncd.from_arrays({"x": values}, np.array(list(names)).repeat(5))
