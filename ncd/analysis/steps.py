"""The method's steps one at a time, on labelled arrays and tables."""

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.scorer import stored
from ncd.concepts import as_concepts
from ncd.core.checks import non_negative
from ncd.core.errors import NcdError
from ncd.core.specs import Spec
from ncd.printing.containers import Frame
from ncd.reduce.block import CLASS_DIMS
from ncd.reduce.profile import dims_of
from ncd.stats.detectors import DetectorSet, Families, Rule
from ncd.stats.overlap import dice_of
from ncd.stats.scoring import Scoring
from ncd.stats.targets import Traits


def score(
    profile: xr.Dataset, concepts: object, method: object = "median_contrast"
) -> xr.DataArray:
    """Score every neuron for every concept.

    Args:
        profile: From `ncd.profile`, with the reducers that `method` needs.
        concepts: `Concepts`, or what it can be read from: a file, a DataFrame, a plugin's name.
        method: `"median_contrast"` (the paper's Eq. 1), `"auroc"`, `"pearson"`, or a plugin.

    Returns:
        `(neuron, concept)`, with concepts by full name and a `family` coordinate. A score is NaN
        if one side of the concept has no class with enough samples.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> scores = ncd.score(ncd.profile(simulation.acts), simulation.concepts)
        >>> dict(scores.sizes)
        {'neuron': 64, 'concept': 3}
    """
    kept = {"counts": ("label",), "dead": ("neuron",)}
    if not isinstance(profile, xr.Dataset) or any(
        name not in profile or profile[name].dims != dims for name, dims in kept.items()
    ):
        raise NcdError(
            "Scores are computed from the Dataset that ncd.profile returns. To narrow it, "
            "use isel or sel with lists, which keep its dimensions."
        )
    if "other_label" in profile.dims and not profile.indexes["other_label"].equals(
        profile.indexes["label"]
    ):
        profile = profile.sel(other_label=profile["label"].values)
    profile = profile.transpose("neuron", *CLASS_DIMS, ..., missing_dims="ignore")
    traits = Traits.of(as_concepts(concepts), profile["label"].values)
    scoring = Scoring(method, traits, dims_of(profile))
    values = scoring.scores(stored(profile))[0]
    return score_array(values, profile, traits.families, Spec.of("scores", method))


def detect(scores: xr.DataArray, threshold: float | xr.DataArray = 0.25) -> pd.DataFrame:
    """List the neurons with `abs(score) > threshold`, each under its top concept per family.

    Args:
        scores: From `ncd.score`. Ties go to the first concept in sorted order.
        threshold: One number, or a DataArray over `layer`, `family` or both.

    Returns:
        A row per detector: `layer, unit, family, concept, sign, score`. `sign` is +1 for a
        detector of the concept's presence, and -1 for one of its absence.

    Example:
        >>> simulation = ncd.testing.simulate()
        >>> scores = ncd.score(ncd.profile(simulation.acts), simulation.concepts)
        >>> len(ncd.detect(scores, threshold=0.25))
        12
    """
    if (
        not isinstance(scores, xr.DataArray)
        or set(scores.dims) != {"neuron", "concept"}
        or not scores.sizes["concept"]
    ):
        raise NcdError("`detect` takes the (neuron, concept) DataArray that ncd.score returns.")
    families, order = Families.sorting(*(scores[k].values.tolist() for k in ("concept", "family")))
    scores = scores.transpose("neuron", "concept").isel(concept=order)
    layer, layers = pd.factorize(scores["layer"].values)
    if not isinstance(threshold, xr.DataArray):
        threshold = xr.DataArray(non_negative("threshold", threshold))
    for dim, names in (("layer", list(layers)), ("family", list(families.runs))):
        has = dim in threshold.dims
        threshold = threshold.sel({dim: names}) if has else threshold.expand_dims({dim: names})
    rule = Rule(families, threshold.transpose("layer", "family").values)
    return detector_table(rule.detect(scores.values.T, layer), scores)


def dice(a: pd.DataFrame, b: pd.DataFrame, *, by_concept: bool = False) -> float:
    """The Dice overlap of two detector tables, as sets of neurons. NaN if both are empty.

    The paper takes it per layer and family: filter the tables first for that. With `by_concept`,
    a neuron matches only if its concept and sign do too.

    Example:
        >>> planted = ncd.testing.simulate(planted=12).planted
        >>> ncd.dice(planted, planted.head(4))
        0.5
    """
    keys = ["layer", "unit", "concept", "sign"] if by_concept else ["layer", "unit"]
    if not all(isinstance(each, pd.DataFrame) and set(keys) <= set(each) for each in (a, b)):
        raise NcdError(f"`dice` takes two tables with the columns {keys}, such as `.detectors`.")
    first, second = (set(each[keys].itertuples(index=False, name=None)) for each in (a, b))
    return float(dice_of(len(first & second), len(first), len(second)))


def score_array(
    values: np.ndarray, profile: xr.Dataset, families: Families, method: Spec
) -> xr.DataArray:
    """Label `concept × neuron` scores."""
    coordinates = {
        "layer": profile["layer"].variable,
        "unit": profile["unit"].variable,
        "concept": np.array(families.concepts, object),
        "family": ("concept", families.of_concepts),
    }
    dims = ("neuron", "concept")
    return xr.DataArray(values.T, coordinates, dims, "score", {"method": str(method)})


def detector_table(detectors: DetectorSet, scores: xr.DataArray) -> pd.DataFrame:
    """A row per member of the set that `scores` gave."""
    neuron, _, concept, side = detectors.members()
    return Frame(
        {
            "layer": scores["layer"].values[neuron].astype(str),
            "unit": scores["unit"].values[neuron],
            "family": scores["family"].values[concept].astype(str),
            "concept": scores["concept"].values[concept].astype(str),
            "sign": 1 - 2 * side.astype(int),
            "score": scores.values[neuron, concept],
        }
    )
