"""Counts of which class's samples exceed which."""

import numpy as np

from ncd.reduce.kernels.lanes import kernel


@kernel
def wins(values: np.ndarray, order: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
    """Add to `out[i, j]` the pairs in which a sample of class i exceeds one of class j.

    `order` sorts `values`. Tied pairs count for neither class.
    """
    classes = out.shape[0]
    below = np.zeros(classes)
    tied = np.zeros(classes)
    present = np.empty(classes, np.int64)
    start = 0
    while start < order.size:
        stop, kinds = start, 0
        while stop < order.size and values[order[stop]] == values[order[start]]:
            label = labels[order[stop]]
            if tied[label] == 0:
                present[kinds] = label
                kinds += 1
            tied[label] += 1
            stop += 1
        for kind in range(kinds):
            row, times = out[present[kind]], tied[present[kind]]
            for other in range(classes):
                row[other] += times * below[other]
        for kind in range(kinds):
            below[present[kind]] += tied[present[kind]]
            tied[present[kind]] = 0
        start = stop
