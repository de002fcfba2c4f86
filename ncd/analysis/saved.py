"""What a saved dissection needs converted: its concepts, and whatever is in an older format."""

import ast
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ncd.analysis.archive import Archive, Datasets
from ncd.analysis.best_neurons import described
from ncd.analysis.evidence import ChanceTest
from ncd.analysis.random_traits import RandomTraits
from ncd.concepts import Annotations, Concepts
from ncd.concepts.columns import Concept
from ncd.core.names import class_name
from ncd.core.specs import Spec
from ncd.reduce.profile import usable_classes
from ncd.stats.class_nulls import family_draws
from ncd.stats.design import Clusters
from ncd.stats.scoring import Scoring
from ncd.stats.settings import Settings
from ncd.stats.significance import holm

ARCHIVE = Archive("a saved dissection", "ncd_dissection", 3)
# Format 1 named a plugin that was passed as an object by its repr.
_BUILT_IN = {
    "MedianContrast": "median_contrast",
    "Auroc": "auroc",
    "Pearson": "pearson",
    "MaxScale": "max",
    "QuantileScale": "quantile",
}


def packed_concepts(
    concepts: Concepts | Annotations,
) -> tuple[dict[str, Any], Datasets, dict[str, np.ndarray]]:
    """Their entry in the manifest, their datasets, and their other arrays."""
    if isinstance(concepts, Concepts):
        described = {"classes": concepts.classes, "names": concepts.names}
        return described, {}, {"concepts": concepts.matrix}
    # What a recording holds is not saved a second time.
    rows = len(concepts) if concepts.origin == "table" else 0
    values, keys = concepts.values[:rows], concepts.keys[:rows]
    entries = {
        "values": ("entry", values.data),
        "rows": ("entry", values.indices),
        "starts": ("start", values.indptr),
    }
    columns = {}
    for level in range(keys.nlevels):
        key = keys.get_level_values(level)
        key = key if key.dtype.kind in "iufb" else key.map(class_name)
        columns[f"key_{level}"] = ("row", np.asarray(key))
    facts = {name: getattr(concepts, name) for name in ("concepts", "on", "origin", "recording")}
    return facts, {"annotations": xr.Dataset(entries), "keys": xr.Dataset(columns)}, {}


def unpacked_concepts(
    facts: dict[str, Any], datasets: Datasets, array: Callable[[str], np.ndarray]
) -> Concepts | Annotations:
    """The concepts that `packed_concepts` took apart."""
    if "annotations" not in datasets:
        return Concepts(facts["classes"], facts["names"], array("concepts"))
    concepts = [Concept(*each) for each in facts["concepts"]]
    columns = [each.values for each in datasets["keys"].values()]
    levels = pd.MultiIndex.from_arrays(columns, names=facts["on"])
    keys = levels if levels.nlevels > 1 else levels.get_level_values(0)
    entries = tuple(datasets["annotations"][name].values for name in ("values", "rows", "starts"))
    values = sparse.csc_array(entries, shape=(len(keys), len(concepts)))
    values.check_format()  # the kernels trust its indices
    return Annotations._of_parts(
        concepts, values, keys, facts["on"], facts["origin"], facts["recording"]
    )


def upgrade_format1(manifest: dict[str, Any], datasets: Datasets) -> None:
    """Add what format 1 lacks. Its own numbers stay, and p is corrected by Holm's method."""
    evidence, settings = datasets["evidence"], manifest["settings"]
    for prefix in ("", "concept_"):
        p_values = evidence[f"{prefix}p_value"]
        corrected = holm(p_values.values.ravel()).reshape(p_values.shape)
        evidence[f"{prefix}p_adjusted"] = (p_values.dims, corrected)
    tested = evidence["p_value"].notnull().any("layer").values
    evidence["null"] = ("family", np.where(tested, "classes", "").astype(object))
    specs = {name: _spec(settings[name]) for name in ("method", "scale")}
    settings |= {"by": "item", "null": "classes", "automatic": []}
    settings["uses_scale"] = specs["method"].name not in ("auroc", "pearson")
    manifest["plugins"] = {name: asdict(spec) for name, spec in specs.items()}
    columns = ("sample", "label", "item", "position")
    datasets["extreme_samples"] = pd.DataFrame(columns=columns).to_xarray()


def upgrade_format2(manifest: dict[str, Any], datasets: Datasets) -> None:
    """Add what format 2 lacks. Its test held no group fixed that it was not asked to."""
    evidence, settings, known = datasets["evidence"], manifest["settings"], dict[str, Any]()
    if "concept_units" in datasets["profile"]:
        known["concept_carriers"] = datasets["profile"]["concept_units"].values
    groups, settings["exempt"] = settings.pop("passed_over", {}), []
    known["passed_over"] = [groups.get(name, "") for name in evidence["family"].values]
    described(evidence, known)


def format1_curve(
    profile: xr.Dataset, scoring: Scoring, scores: xr.DataArray, settings: Settings
) -> xr.Dataset:
    """Format 1 kept no curve, so its random tables are drawn again, on the stored statistics."""
    classes = np.arange(profile.sizes["label"])
    clusters = Clusters("item", classes, classes, classes)
    draws = settings["permutations"] or 99
    usable, traits = usable_classes(profile), scoring.traits
    tests = family_draws(traits, usable, classes, clusters, "classes", draws, settings["seed"])
    shape = (len(set(profile["layer"].values)), len(traits.families.runs))
    thresholds = np.full(shape, settings["threshold"])
    nulls = RandomTraits(scoring, profile, scores.values.T, tests, None)
    return ChanceTest(nulls, thresholds, None, None).run()[1]


def _spec(text: str) -> Spec:
    try:
        call = ast.parse(text, mode="eval").body
        if isinstance(call, ast.Call) and (name := ast.unparse(call.func)) in _BUILT_IN:
            parameters = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return Spec(_BUILT_IN[name], parameters)
    except (SyntaxError, ValueError):
        pass
    return Spec(text)
