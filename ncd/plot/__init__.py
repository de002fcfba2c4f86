"""Plots of dissections, probes, ablations and comparisons.

    ax = ncd.plot.detectors(found)
    ax.figure.savefig("detectors.pdf")

Each function draws on `ax`, or on a new pyplot figure of a fitting size, and returns the Axes.
"""

from ncd.plot.counts import detectors
from ncd.plot.curves import thresholds, track
from ncd.plot.damage import ablation
from ncd.plot.embedding import tsne
from ncd.plot.groups import anps, dice
from ncd.plot.probes import probe_depth, probe_sizes
from ncd.plot.profiles import medians, neuron
from ncd.plot.scatter import ratings

__all__ = [
    "ablation",
    "anps",
    "detectors",
    "dice",
    "medians",
    "neuron",
    "probe_depth",
    "probe_sizes",
    "ratings",
    "thresholds",
    "track",
    "tsne",
]
