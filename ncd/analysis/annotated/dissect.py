"""`dissect`, for annotations."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ncd.analysis.annotated.evidence import AnnotationTest
from ncd.analysis.annotated.notes import possible_codes
from ncd.analysis.annotated.passes import Annotated, stray_samples
from ncd.analysis.annotated.units import chosen_units
from ncd.analysis.clusters import Units
from ncd.analysis.compatibility import fingerprints
from ncd.analysis.dissection import Dissection
from ncd.analysis.settings import recorded_choices
from ncd.analysis.steps import score_array
from ncd.concepts import Annotations
from ncd.concepts.annotations import STORED_ROW
from ncd.core.errors import NcdError, listing
from ncd.core.specs import Spec, describe
from ncd.reduce.profile import neuron_coordinates
from ncd.stats.scores import resolve_sample_score
from ncd.store.activations import Activations
from ncd.store.joining import joined

FDR = 0.05


def dissect_annotations(
    acts: Activations,
    annotations: Annotations,
    given: dict[str, Any],
    settings: dict[str, Any],
    executor: Executor | None,
) -> Dissection:
    """`given` has `by`, `method`, `scale` and `null`, and `settings` the other arguments."""
    _check(given)
    method = "pearson" if given["method"] is None else given["method"]
    score, values = resolve_sample_score(method), joined(annotations, acts)
    annotations, stray = _lasting(annotations, acts, values), np.zeros(0, int)
    if given["scale"] is None and score.reads == "values":
        stray = stray_samples(acts, acts.layers, values, acts.codes, executor)
    extreme = acts.rows_of_samples(stray)
    if len(stray):
        acts, values = acts.without(stray), values[np.delete(np.arange(len(acts)), stray)]
    within, least = settings["within"], settings["min_count"]
    annotated = Annotated(acts, annotations.concepts, values, method, within, least, executor)
    families = annotated.families
    names, passed_over = chosen_units(
        acts, annotations, annotated.aligned, by=given["by"], within=within, classes=True
    )

    threshold = score.threshold if settings["threshold"] is None else settings["threshold"]
    fdr = (settings["fdr"] or FDR) if settings["permutations"] else None
    thresholds = np.full((len(acts.layers), len(names)), float(threshold))
    test = AnnotationTest(
        annotated, names, thresholds, fdr, settings["permutations"], settings["seed"]
    )
    evidence = test.run()
    if not (test.per_concept["variance"] > 0).any():
        place = "" if within is None else f" within a level of {within!r}"
        raise NcdError(
            f"No concept can be scored: none of {listing(families.concepts)} varies{place}, with "
            f"at least {least} samples on each side. Record more samples, or lower `min_count`."
        )

    profile = _profile(acts, test, least, stray)
    # Controls and bands need every class on both sides, so they never set classes aside.
    moved = sorted(set(names) - {"label"}) or ["item"]
    units = min((Units.of(acts, name) for name in moved), key=lambda each: len(each.values))
    specs = {"method": Spec.of("scores", method), "scale": Spec("max")}
    settings = settings | {"whole_numbers": possible_codes(annotations), "given_by": given["by"]}
    pairs = zip(families.runs, passed_over, strict=True)
    settings["passed_over"] = {family: group for family, group in pairs if group}
    settings |= {"threshold": float(threshold), "fdr": fdr}
    settings |= recorded_choices(given, specs, units, uses_scale=False)
    return Dissection(
        profile=profile,
        concepts=annotations,
        scores=score_array(test.scores, profile, families, specs["method"]),
        evidence=evidence.table,
        settings=settings,
        provenance=acts.provenance,
        plugins=specs,
        extreme_samples=extreme,
        _curve=evidence.curve,
        _fingerprints=fingerprints(acts, profile, units),
        _objects={"method": method, "bases": acts._bases},
    )


def _check(given: dict[str, Any]) -> None:
    if given["null"] not in (None, "units"):
        raise NcdError(
            f"The null {describe(given['null'])} shuffles classes, and annotations have none. "
            "They are shuffled among independent units: leave `null` out, and name those with `by`."
        )
    if given["scale"] not in (None, "max"):
        raise NcdError(
            "No score of annotations depends on the scale. Leave `scale` out, or pass 'max' to "
            "keep the samples that are extreme for most neurons."
        )


def _lasting(annotations: Annotations, acts: Activations, values: sparse.csc_array) -> Annotations:
    """Key a table by item and position, which another run of the same batches has too."""
    if (
        annotations.on != (STORED_ROW,)
        or annotations.origin != "table"
        or not acts.provenance.model
    ):
        return annotations
    on = ("item", "position")
    keys = pd.MultiIndex.from_arrays([acts.column(name) for name in on], names=on)
    if not keys.is_unique:
        return annotations
    return annotations.changed(keys=keys, on=on, values=values)


def _profile(acts: Activations, test: AnnotationTest, least: int, stray: np.ndarray) -> xr.Dataset:
    variables: dict[str, Any] = {name: ("neuron", each) for name, each in test.per_neuron.items()}
    variables["dead"] = ("neuron", test.per_neuron["high"] <= test.per_neuron["low"])
    variables["contrasts"] = (("neuron", "concept"), test.contrasts.T)
    variables |= {f"concept_{name}": ("concept", each) for name, each in test.per_concept.items()}
    variables["counts"] = ("label", [len(acts)])
    labels = {
        "label": np.array(["all"], object),
        "concept": np.array(test.families.concepts, object),
    }
    facts = {"min_count": least, "scale": "max", "extreme_samples": stray.tolist()}
    return xr.Dataset(variables, neuron_coordinates(acts) | labels, facts)
