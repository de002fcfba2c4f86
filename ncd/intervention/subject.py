"""What is to be removed: a dissection's detectors, a list of units, or directions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ncd.analysis.dissection import Dissection
from ncd.concepts import Concepts
from ncd.core.checks import as_list
from ncd.core.errors import NcdError, listing, unknown
from ncd.core.provenance import Provenance
from ncd.intervention.removal import Units, is_built_in
from ncd.probing.result import Probes
from ncd.store.activations import Activations
from ncd.store.bases import Basis, as_basis
from ncd.store.columns import as_array

# The name of a list of units that names no concept.
UNNAMED = "units"


class SignedConcept(NamedTuple):
    """A concept's presence or absence, and the units that are removed for it."""

    name: str
    sign: int
    units: Units


@dataclass(frozen=True)
class Subject:
    """All that is to be removed.

    Attributes:
        bases: For each layer whose units are features, its basis.
        made: How the activations were made in which the units were found, as far as is known.
        directions: For each layer, the directions that its units count through, if they do.
        faults: What must be allowed explicitly.
        by: For each concept of some probes, the name of its clusters.
    """

    concepts: list[SignedConcept]
    view: Any
    bases: Mapping[str, Any]
    made: Provenance
    found: Dissection | None = None
    directions: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    faults: Mapping[str, str] = field(default_factory=dict)
    by: Mapping[Any, str] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        """The layers from which anything is removed."""
        return list(dict.fromkeys(layer for each in self.concepts for layer in each.units))

    @property
    def has_traits(self) -> bool:
        """Whether the concepts are a dissection's traits of classes."""
        return self.found is not None and isinstance(self.found.concepts, Concepts)

    def units_of(self, neurons: Activations) -> Activations:
        """The neurons or features that the units count through."""
        if lacking := [layer for layer in self.layers if layer not in neurons.layers]:
            raise NcdError(
                f"Layer {lacking[0]!r} is not one layer's exact name. See ncd.list_layers."
            )
        bases = {layer: self.bases.get(layer) for layer in neurons.layers}
        acts = neurons.project(bases) if self.bases else neurons
        for layer in acts.layers:
            width, run = acts.source(layer).units, self.found and self.found.layers[layer]
            if run and width != run.stop - run.start:
                raise NcdError(
                    f"The units of layer {layer!r} in this model are not the dissected ones. "
                    "Ablation needs the same model, and a view that keeps a layer's units."
                )
            last = max(each.units[layer][-1] for each in self.concepts if layer in each.units)
            if last >= width and not self.directions:
                raise NcdError(
                    f"Layer {layer!r} has the units 0 to {width - 1}, and no unit {last}."
                )
        return acts


def subject_of(
    given: Any,
    concepts: Sequence[str] | None,
    layers: Sequence[str] | None,
    bases: Mapping[str, Any] | None,
    view: Any,
) -> Subject:
    """Read the arguments of `ablate` of those names."""
    if not isinstance(bases, Mapping | None):
        raise NcdError("Pass the bases as {layer name: basis}.")
    bases = {layer: basis for layer, basis in (bases or {}).items() if basis is not None}
    if isinstance(given, Dissection | Probes) and view is not None:
        raise NcdError("A dissection or a probe knows its views, so leave `view` out.")
    if isinstance(given, Probes):
        listed, made = subject_of(given.directions, concepts, layers, bases, None), given.provenance
        if projected := made.bases.keys() & listed.layers:
            raise NcdError(
                f"The probes of {listing(projected)} read features, and directions are removed "
                "from neurons. Probe the neurons, or dissect the features."
            )
        views, faults = _views(made, listed.layers)
        by = given.concepts.set_index("concept")["by"].astype(str)
        return replace(listed, view=views, made=made, faults=faults, by=dict(by))
    if isinstance(given, Dissection):
        known = {name: given.evidence[name].values for name in ("concept", "layer")}
        signed = _signed_concepts(given.detectors, known, concept=concepts, layer=layers)
        return _of_dissection(given, signed, bases)
    directions = {}
    if isinstance(given, Mapping) and given:
        if all(isinstance(each, pd.DataFrame) for each in given.values()):
            directions = {str(k): frame.dropna(axis=1, how="all") for k, frame in given.items()}
            rows = [(k, *each) for k, frame in directions.items() for each in enumerate(frame)]
            given = pd.DataFrame(rows, columns=["layer", "unit", "concept"])
        else:
            pairs = [(k, unit) for k, units in given.items() for unit in _listed(k, units)]
            given = pd.DataFrame(pairs, columns=["layer", "unit"])
    if not isinstance(given, pd.DataFrame) or not {"layer", "unit"} <= set(given):
        raise NcdError(
            "Expected a Dissection, Probes, a table with the columns `layer` and `unit`, "
            f"{{layer: units}}, or directions as {{layer: DataFrame}}, not {given!r:.60}."
        )
    if directions and bases:
        raise NcdError("Directions are removed from the neurons themselves, so leave `bases` out.")
    table = pd.DataFrame({"concept": UNNAMED, "sign": 1} | dict(given.reset_index(drop=True)))
    whole = not len(table) or (table["unit"].dtype.kind in "iu" and (table["unit"] >= 0).all())
    if not whole or table[["concept", "layer", "unit"]].isna().any(axis=None):
        raise NcdError(
            "Units must be whole numbers from 0, and no `layer`, `unit` or `concept` may be blank."
        )
    if not table["sign"].isin([1, -1]).all():
        raise NcdError("The column `sign` holds 1 for presence, and -1 for absence.")
    table = table.astype({"concept": str, "layer": str})
    known = {name: table[name].unique() for name in ("concept", "layer")}
    if strangers := [layer for layer in bases if layer not in known["layer"]]:
        raise unknown("listed layer for the basis", strangers[0], known["layer"])
    signed = _signed_concepts(table, known, concept=concepts, layer=layers)
    used = {layer for each in signed for layer in each.units}
    bases = {layer: basis for layer, basis in bases.items() if layer in used}
    unknown_origin = Provenance(labelled=False, check_rows=True)
    return Subject(signed, view, bases, unknown_origin, directions=directions)


def _listed(layer: str, units: Any) -> list[Any]:
    listed = as_array(list(units) if isinstance(units, set | range) else units)
    if listed.ndim > 1:
        raise NcdError(
            f"The units of layer {layer!r} must be a list. Put directions in a DataFrame, with a "
            "row for each unit and a column for each concept."
        )
    return list(listed.ravel().tolist())


def _signed_concepts(
    table: pd.DataFrame, known: Mapping[str, Any], **wanted: Sequence[str] | None
) -> list[SignedConcept]:
    """Those of a table of units, in the rows whose columns have the `wanted` names."""
    for column, names in wanted.items():
        if names is not None:
            if missing := [name for name in as_list(names) if name not in known[column]]:
                raise unknown(f"dissected {column}", missing[0], known[column])
            table = table[table[column].isin(as_list(names))]
    if table.empty:
        raise NcdError(
            "There are no detectors to ablate for these concepts and layers. Choose others, or "
            "name the units yourself, as {layer: units}."
        )
    return [
        SignedConcept(
            str(concept),
            int(rows["sign"].iloc[0]),
            {str(k): np.unique(own["unit"].to_numpy(int)) for k, own in rows.groupby("layer")},
        )
        for (concept, _), rows in table.groupby(["concept", "sign"])
    ]


def _of_dissection(
    found: Dissection, signed: list[SignedConcept], given: dict[str, Any]
) -> Subject:
    made, layers = found.provenance, {layer for each in signed for layer in each.units}
    if strangers := given.keys() - made.bases.keys():
        raise NcdError(
            f"`bases` names {listing(strangers)}, for which the dissection has no basis. Leave "
            "those layers out of `bases`."
        )
    bases: dict[str, Basis] = {}
    views, faults = _views(made, layers)
    for layer in layers & made.bases.keys():
        if (basis := given.get(layer, found._objects.get("bases", {}).get(layer))) is None:
            raise NcdError(
                f"The units of layer {layer!r} are features, and a saved dissection does not hold "
                f"their basis. Pass bases={{{layer!r}: basis}}."
            )
        bases[layer] = as_basis(basis, layer, made.bases[layer].units)
        if bases[layer].fingerprint() != made.bases[layer].fingerprint:
            faults["bases"] = f"The basis of layer {layer!r} is not as it was when dissected."
    return Subject(signed, views, bases, made, found, faults=faults)


def _views(made: Provenance, layers: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The views to read some layers with, and the fault if one of them is a user's own."""
    views: dict[str, Any] = {layer: made.views.get(layer) for layer in layers}
    faults = {}
    for layer, view in views.items():
        if view and not is_built_in(view):
            faults["views"] = (
                f"Layer {layer!r} was recorded with the view {view}, which cannot be inverted: a "
                "unit of the view need not be the layer's unit of that number. That holds only for "
                "a view that does no more than pool positions."
            )
            plain = "positions" if made.grid != () else "mean"
            views[layer] = f"{plain}:{view.layout}" if view.layout else plain
    return views, faults
