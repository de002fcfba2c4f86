"""Brings a dissection that was saved in format 1 up to date. Its own numbers stay."""

import ast
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ncd.analysis.evidence import ChanceTest
from ncd.analysis.random_traits import RandomTraits
from ncd.core.specs import Spec
from ncd.reduce.profile import usable_classes
from ncd.stats.class_nulls import family_draws
from ncd.stats.design import Clusters
from ncd.stats.scoring import Scoring
from ncd.stats.settings import Settings
from ncd.stats.significance import holm

# Format 1 named a plugin that was passed as an object by its repr.
_BUILT_IN = {
    "MedianContrast": "median_contrast",
    "Auroc": "auroc",
    "Pearson": "pearson",
    "MaxScale": "max",
    "QuantileScale": "quantile",
}


def upgraded(parts: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 lacks. The corrected p-values are Holm's, as in its report."""
    evidence, settings = parts["evidence"], parts["settings"]
    for prefix in ("", "concept_"):
        p_values = evidence[f"{prefix}p_value"]
        corrected = holm(p_values.values.ravel()).reshape(p_values.shape)
        evidence[f"{prefix}p_adjusted"] = (p_values.dims, corrected)
    tested = evidence["p_value"].notnull().any("layer").values
    evidence["null"] = ("family", np.where(tested, "classes", "").astype(object))
    specs = {name: _spec(settings[name]) for name in ("method", "scale")}
    settings |= {"by": "item", "null": "classes", "automatic": []}
    settings["uses_scale"] = specs["method"].name not in ("auroc", "pearson")
    extreme = pd.DataFrame(columns=["sample", "label", "item", "position"])
    return parts | {"plugins": specs, "extreme_samples": extreme}


def chance_curve(
    profile: xr.Dataset, scoring: Scoring, scores: xr.DataArray, settings: Settings
) -> xr.Dataset:
    """Format 1 kept no curve, so its random tables are drawn again, on the stored statistics."""
    classes = np.arange(profile.sizes["label"])
    clusters, draws = Clusters("item", classes, classes, classes), settings["permutations"] or 99
    usable, traits = usable_classes(profile), scoring.traits
    tests = family_draws(traits, usable, classes, clusters, "classes", draws, settings["seed"])
    shape = (len(set(profile["layer"].values)), len(traits.families.runs))
    thresholds = np.full(shape, settings["threshold"])
    nulls = RandomTraits(scoring, profile, scores.values.T, tests, None)
    return ChanceTest(nulls, thresholds, None).run()[1]


def _spec(text: str) -> Spec:
    try:
        call = ast.parse(text, mode="eval").body
        if isinstance(call, ast.Call) and (name := ast.unparse(call.func)) in _BUILT_IN:
            parameters = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return Spec(_BUILT_IN[name], parameters)
    except (SyntaxError, ValueError):
        pass
    return Spec(text)
