"""The method in plain NumPy, written from its definitions and sharing no code with ncd."""

import numpy as np


def scale(values):
    values = np.asarray(values, float)
    return np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)


def normalise(values, low=None, high=None):
    if low is None:
        low, high = scale(values)
    out = np.zeros(np.shape(values))
    live = high > low
    out[:, live] = (np.asarray(values, float)[:, live] - low[live]) / (high - low)[live]
    return out


def medians(normalised, labels, classes, min_count=5):
    out = np.full((normalised.shape[1], classes), np.nan)
    for label in range(classes):
        if (labels == label).sum() >= min_count:
            out[:, label] = np.median(normalised[labels == label], axis=0)
    return out


def histograms(normalised, labels, classes, bins=20):
    return np.array(
        [
            [np.histogram(unit[labels == label], bins, (0, 1))[0] for label in range(classes)]
            for unit in normalised.T
        ]
    )


def contrast(medians, table):
    """neuron × concept, for a class × concept table of 1, 0 and NaN."""
    usable = ~np.isnan(medians[0])
    out = np.full((len(medians), table.shape[1]), np.nan)
    for concept, cells in enumerate(table.T):
        present, absent = (cells == 1) & usable, (cells == 0) & usable
        if present.any() and absent.any():
            out[:, concept] = medians[:, present].mean(1) - medians[:, absent].mean(1)
    return out


def detectors(scores, threshold=0.25):
    """The set of (unit, concept index, sign) in one family."""
    found = set()
    for unit, row in enumerate(np.nan_to_num(scores)):
        top = int(np.abs(row).round(12).argmax())
        if abs(row[top]) > threshold:
            found.add((unit, top, int(np.sign(row[top]))))
    return found


def dice(a, b):
    return 2 * len(a & b) / (len(a) + len(b)) if a or b else np.nan


def excess(scores, threshold=0.25):
    """Per concept, the summed squared excess of the neurons whose top concept it is."""
    sums = np.zeros(scores.shape[1])
    for unit, concept, _ in detectors(scores, threshold):
        sums[concept] += (abs(scores[unit, concept]) - threshold) ** 2
    return sums
